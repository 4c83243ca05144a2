"""The product as a user runs it, each time in a new process."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.harness.bench import Bench, Finished
from benchmarks.harness.page import ROOT
from benchmarks.harness.processes import ALL_CORES, ONE_CORE
from benchmarks.peers.workload import SIGMA
from fedcvr_ray.cli.flags import flag

Values = Mapping[str, Any]
JOB = {"strategy": "fedcvr", "sigma": SIGMA}
"""With the defaults, this is the job of peers/workload.py."""
PLAIN = ("--no-report", "--wandb", "disabled")
"""The peers log nothing, so a comparison with them leaves these out."""


class Timing(NamedTuple):
    seconds: float
    steps: float
    peak: float


def time_runs(bench: Bench, cases: Sequence[Values], repeats: int = 1) -> list[Timing]:
    """Warm calls of `fedcvr_ray.run`, all in one process on one core."""
    answer = _probe(bench, "run", {"cases": cases, "repeats": repeats}, cores=ONE_CORE).answer
    return [Timing(*(answer[f"{name} {i}"] for name in Timing._fields)) for i in range(len(cases))]


def run_seconds(bench: Bench, settings: Values, repeats: int = 1) -> float:
    return time_runs(bench, [settings], repeats)[0].seconds


def sweep(bench: Bench, out: Path, arguments: Values, **how: Any) -> Finished:
    return _probe(bench, "sweep", {"out": str(out), **arguments}, **how)


def sweep_seconds(bench: Bench, cases: Sequence[Values]) -> list[float]:
    """Sweeps on all cores, each without its start-up, W&B and the report."""
    answer = _probe(bench, "sweeps", {"cases": cases}).answer
    return [answer[f"seconds {i}"] for i in range(len(cases))]


def _probe(bench: Bench, name: str, arguments: Values, **how: Any) -> Finished:
    return bench.python("-m", "benchmarks.harness.probe", name, json.dumps(arguments), **how)


def fedcvr(bench: Bench, *words: object, **how: Any) -> Finished:
    return bench.python("-m", "fedcvr_ray", *words, **how)


def flags(settings: Values) -> list[object]:
    words: list[object] = []
    for name, value in settings.items():
        words += [flag(name), *(value if isinstance(value, (list, range)) else [value])]
    return words


def tune(
    bench: Bench,
    settings: Values,
    *options: object,
    out: Path | None = None,
    cores: Sequence[int] = ALL_CORES,
    watch_memory: bool = False,
) -> Finished:
    """`fedcvr tune`, into a new folder unless one is given."""
    words = ["tune", "--out", out or bench.folder(), "--cpus", len(cores), *options]
    finished = fedcvr(bench, *words, *flags(settings), cores=cores, watch_memory=watch_memory)
    # Trouble with W&B does not fail the command, but it would make it look quick.
    return bench.fail(finished.output) if "were not logged" in finished.output else finished


def tune_seconds(bench: Bench, settings: Values, cores: Sequence[int] = ALL_CORES) -> float:
    return tune(bench, settings, *PLAIN, cores=cores).seconds


def start_up_seconds(bench: Bench, settings: Values, cores: Sequence[int] = ALL_CORES) -> float:
    return tune_seconds(bench, {**settings, "seed": 0, "rounds": 1}, cores)


def torch_model(bench: Bench, hidden: Sequence[int] = (64, 32)) -> str:
    """The peers' network with these hidden layers, as a model file for the torch trainer."""
    source = (ROOT / "benchmarks" / "peers" / "network.py").read_text()
    source = source.replace("[:, 0]", "[:, 0].clone()")  # The kernel does not run `clone`.
    path = bench.folder() / "network.py"
    path.write_text(f"{source}\nHIDDEN = {tuple(hidden)}\n")
    return f"{path}:Network"
