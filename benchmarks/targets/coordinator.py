"""The work of a sweep that one process does for all cores: accounting, scheduling and W&B."""

import math
from collections.abc import Sequence

from benchmarks.harness import product
from benchmarks.harness.bench import Bench
from benchmarks.harness.page import at_least, at_most, number, table
from benchmarks.harness.processes import ONE_CORE
from benchmarks.harness.product import JOB
from fedcvr_ray.strategies.recipes import BUILT_IN

MECHANISMS: dict[str, dict[str, object]] = {
    "`record`": {"mechanism": "record"},
    "`central`, 500 clients, participation 0.1": {
        "mechanism": "central",
        "clients": 500,
        "participation": 0.1,
        "strategy": [name for name in BUILT_IN if name != "scaffold"],  # It has no ε here.
    },
}
LIGHT = JOB | {"model": "logistic", "local_steps": 1}


def accounting(bench: Bench) -> str:
    grid = {"epsilon": [1, 2, 4], "strategy": list(BUILT_IN), "seed": list(range(5))}
    grid |= bench.size({}, {"epsilon": 1, "seed": 0, "rounds": 2})
    rows = []
    for title, mechanism in MECHANISMS.items():
        finished = product.sweep(bench, bench.folder(), grid | mechanism)
        whole, spent = finished.seconds, finished.answer["accounting"]
        added = at_most(100 * spent / (whole - spent), 10, "%")
        rows.append([title, number(whole, " s"), number(spent, " s"), added])
    return table(["Mechanism", "The sweep", "Its accounting", "Adds (target)"], rows)


def throughput(bench: Bench) -> str:
    early, late, reach = bench.size((500, 5000, 400), (50, 100, 49))
    out, runs = bench.folder(), late + reach
    options = "--cpus", 8, "--oversubscribe", "--wandb", "disabled", "--no-report"
    finished = product.tune(bench, LIGHT | {"rounds": 1, "seed": range(runs)}, *options, out=out)
    stored = sorted(path.stat().st_mtime for path in out.glob("runs/*.safetensors"))
    rates = {at: _rate(stored[at - reach : at + reach], 2 * reach) for at in (early, late)}
    rows = [[f"At the {at:,}th run", at_least(rate, 30, "")] for at, rate in rates.items()]
    rows.append([f"The whole command, {runs:,} runs", number(runs / finished.seconds)])
    return table(["", "Runs a second (target)"], rows)


def _rate(times: Sequence[float], expected: int) -> float:
    return (expected - 1) / (times[-1] - times[0]) if len(times) == expected else math.nan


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
