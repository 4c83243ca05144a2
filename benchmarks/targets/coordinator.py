"""The work of a sweep that one process does for all cores: accounting, scheduling and W&B."""

import math

import numpy as np

from benchmarks.harness import product
from benchmarks.harness.bench import Bench
from benchmarks.harness.page import at_least, at_most, number, table
from benchmarks.harness.processes import ONE_CORE
from benchmarks.harness.product import JOB

STRATEGIES = ["fedavg", "fedavgm", "fedprox", "fedadam", "fedyogi", "fedadagrad", "fedcvr"]
MECHANISMS: dict[str, dict[str, object]] = {
    "`record`, sampling rate 0.2": {"mechanism": "record", "sampling_rate": 0.2},
    "`central`, 500 clients, participation 0.1": {
        "mechanism": "central",
        "clients": 500,
        "participation": 0.1,
    },
}
LIGHT = JOB | {"model": "logistic", "local_steps": 1}
RELEASED_MILLISECONDS = 16
"""What the coordinator of version 0.1.0 spent on a run, on the machine of docs/performance.md."""
SLEEPER = """
import os, sys, time
from fedcvr_ray import FedAvg

class Sleeper(FedAvg):
    def client_step(self, clients, weights, state):
        if "default_worker" in sys.argv[0]:
            start = time.time()
            time.sleep(0.03 * len(clients.sizes))
            with open({log!r}, "a") as file:
                print(os.getpid(), start, time.time(), file=file)
        return clients.train(weights), state
"""


def accounting(bench: Bench) -> str:
    grid = {"epsilon": [1, 2, 4], "strategy": STRATEGIES, "seed": list(range(5))}
    grid |= bench.size({}, {"epsilon": 1, "seed": 0, "rounds": 2})
    rows = []
    for title, mechanism in MECHANISMS.items():
        finished = product.sweep(bench, bench.folder(), grid | mechanism)
        whole, spent = finished.seconds, finished.answer["accounting"]
        added = at_most(100 * spent / (whole - spent), 10, "%")
        rows.append([title, number(whole, " s"), number(spent, " s"), added])
    return table(["Mechanism", "The sweep", "Its accounting", "Adds (target)"], rows)


def throughput(bench: Bench) -> str:
    """The coordinator's CPU time, from planning to the tables, less that of a sweep of one run."""

    def cpu_seconds(runs: int) -> float:
        # Two axes, because a command's argument could not hold 50,000 seeds.
        axes = {
            "seed": list(range(min(runs, 500))),
            "sigma": [1 + i for i in range(runs // 500 or 1)],
        }
        study = LIGHT | axes | {"rounds": 1, "actors": 1, "wandb": "disabled", "report": False}
        return float(product.sweep(bench, bench.folder(), study).answer["coordinator"])

    fixed, rows = cpu_seconds(1), []
    for runs in bench.size((500, 50_000), (50,)):
        each = 1000 * (cpu_seconds(runs) - fixed) / (runs - 1)
        rows.append([f"{runs:,} runs", at_most(each, RELEASED_MILLISECONDS / 10, " ms")])
    return table(["", "The coordinator's CPU time for a run (target)"], rows)


def occupancy(bench: Bench) -> str:
    """The share of many logical CPUs that sleep in a run, while every group has work."""
    cpus, runs, rounds = bench.size((32, 192, 10), (4, 8, 2))
    folder = bench.folder()
    (folder / "sleeper.py").write_text(SLEEPER.format(log=str(folder / "naps")))
    study = LIGHT | {"strategy": f"{folder}/sleeper.py:Sleeper", "rounds": rounds}
    study |= {"seed": range(runs), "clients": 40, "rows_per_client": 20}
    options = "--cpus", cpus, "--oversubscribe", "--actors", 4, "--wandb", "disabled", "--no-report"
    product.tune(bench, study, *options)
    if not (folder / "naps").exists():
        return table(["", "Busy (target)"], [[f"{cpus} logical CPUs", number(math.nan)]])
    process, starts, ends = np.loadtxt(folder / "naps").T
    first = max(starts[process == each].min() for each in set(process))
    last = min(ends[process == each].max() for each in set(process))
    busy = (ends.clip(first, last) - starts.clip(first, last)).sum() / (cpus * (last - first))
    return table(["", "Busy (target)"], [[f"{cpus} logical CPUs", at_least(100 * busy, 90, "%")]])


def costs(bench: Bench) -> str:
    """Each cost is the slope between two sweeps, so that start-up drops out."""
    few, many = bench.size((20, 320), (2, 42))
    before, after = _serial_seconds(bench, few), _serial_seconds(bench, many)
    run = product.run_seconds(bench, JOB, bench.repeats)
    rows = []
    for title in before:
        each = (after[title] - before[title]) / (many - few)
        rows.append([title, number(1000 * each, " ms"), number(run / each)])
    header = ["", "For each run", f"Cores it can keep busy with runs of {number(run, ' s')}"]
    return table(header, rows)


def _serial_seconds(bench: Bench, runs: int) -> dict[str, float]:
    out = bench.folder()
    study = LIGHT | {"seed": list(range(runs))}
    made = product.sweep(bench, out, study | {"wandb": "disabled", "report": False})
    # The runs are stored by now, so these two commands differ only by the logging.
    without, logging = (
        product.tune(bench, study, "--no-report", "--wandb", mode, out=out, cores=ONE_CORE).seconds
        for mode in ("disabled", "offline")
    )
    return {"The coordinator": made.answer["coordinator"], "W&B, offline": logging - without}
