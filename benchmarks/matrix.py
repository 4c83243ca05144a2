"""Time and peak memory of every feature, command and Python call, against the plain run."""

import json
import math
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from benchmarks.harness import product
from benchmarks.harness.bench import Bench, Finished, parser_for, sitting
from benchmarks.harness.page import ROOT, number, table
from benchmarks.harness.product import JOB, Values
from benchmarks.peers.workload import ROUNDS
from fedcvr_ray.results.store import Store
from fedcvr_ray.settings import BASELINES
from fedcvr_ray.strategies.recipes import BUILT_IN

CLIENTS = (7, 100, 730)
TORCH_ROUNDS = 1
LIMIT = 1.5
SITE_FILE = ROOT / "fedcvr_ray" / "datasets" / "bundled" / "framingham.csv"
SINGLE_SETTINGS: dict[str, list[object]] = {
    "strategy": [name for name in (*BUILT_IN, *BASELINES) if name != JOB["strategy"]],
    "mechanism": ["central", "record", "secure"],
    "sigma": [0],
    "aggregator": ["median", "trimmed-mean", "krum"],
    "partition": ["dirichlet", "label", "quantity", "feature"],
    "participation": [0.3],
    "client_dropout": [0.3],
    "stragglers": [0.5],
    "row_share": [0.5],
    "rows_per_client": [6],
    "sites": ["synthetic"],
    "preprocessing": ["site"],
    "resample": ["smote-tomek"],
    "holdout": ["cleveland"],
    "model": ["logistic"],
    "client_optimizer": ["sgd"],
    "local_steps": [5],
    "weight_decay": [0.01],
    "weighting": ["equal"],
    "average_last": [0.5],
    "score_clients": [True],
    "positive_weight": [3],
    "finetune_epochs": [5],
    "threshold": ["tuned"],
    "measure_snr": [True],
}
Figures = tuple[Sequence[float], Sequence[float]]
"""Seconds, and peak GB, at each size."""


def features(bench: Bench) -> Iterator[tuple[str, Values]]:
    """Each feature's title, and how its settings differ from the plain run's."""
    changes: list[Values] = [
        *({name: value} for name, values in SINGLE_SETTINGS.items() for value in values),
        {"client_optimizer": "sgd", "client_momentum": 0.9},
        *({"attack": attack, "attackers": 0.2} for attack in ("label-flip", "sign-flip")),
        {"mechanism": "central", "clip": "adaptive"},
        {"mechanism": "central", "participation": 0.3, "epsilon": 2},
        {"mechanism": "record", "epsilon": 2},
        {"mechanism": "record", "epsilon": 2, "site_epsilon": "cleveland=4"},
        {"mechanism": "record", "epsilon": 2, "strategy": "site-only"},
        {"mechanism": "local", "epsilon_patient": 2},
    ]
    for change in changes:
        yield ", ".join(f"`{name} = {value}`" for name, value in change.items()), change
    yield "A search of two rates", {"search": {"server_lr": [0.003, 0.01]}}
    yield "A user's strategy", {"strategy": f"{ROOT / 'examples' / 'own_strategy.py'}:MyAdam"}
    torch = {"model": product.torch_model(bench), "rounds": TORCH_ROUNDS}
    yield "The torch trainer", torch
    yield "The torch trainer, `mechanism = record`", torch | {"mechanism": "record"}


def feature_table(bench: Bench, sizes: Sequence[int], only: str) -> str:
    def measure(change: Values) -> Figures:
        job = JOB | {"rounds": bench.size(ROUNDS, 1)} | dict(change)
        if job["strategy"] in BASELINES or any(name.startswith("epsilon") for name in job):
            del job["sigma"]
        cases = [job | {"clients": size} for size in sizes]
        timings = product.time_runs(bench, cases, bench.repeats)
        return [timing.seconds for timing in timings], [timing.peak for timing in timings]

    plain, short = measure({}), measure({"rounds": TORCH_ROUNDS})
    rows = [_plain_row("The plain run", plain)]
    for title, change in features(bench):
        if only in title:
            rows.append(_row(title, measure(change), short if "rounds" in change else plain))
    return table(_header("Feature", sizes), rows)


def commands(bench: Bench, clients: int) -> dict[str, Finished]:
    """The first is the plain one. Later ones read what earlier ones wrote."""
    job, out = JOB | {"clients": clients, "rounds": bench.size(ROUNDS, 1)}, bench.folder()
    python = partial(bench.python, "-c", watch_memory=True)
    fedcvr = partial(product.fedcvr, bench, watch_memory=True)
    tune = partial(product.tune, bench, job, watch_memory=True)
    call, model = f"(**{json.dumps(job)})", out.with_suffix(".safetensors")
    done = {"`fedcvr tune`": tune(out=out)}
    run_id = min(Store(out).run_ids(), default="missing")
    return done | {
        "`fedcvr tune --actors 3`": tune("--actors", 3),
        "`fedcvr tune --dry-run`": tune("--dry-run"),
        "`fedcvr report`": fedcvr("report", out),
        "`fedcvr privacy`": fedcvr("privacy", *product.flags(job)),
        "`fedcvr audit`": fedcvr("audit", *product.flags(job)),
        "`fedcvr data check`": fedcvr("data", "check"),
        "`fedcvr data schema`": fedcvr("data", "schema", SITE_FILE),
        "`fedcvr export`": fedcvr("export", out, run_id, "--out", model),
        "`fedcvr predict`": fedcvr("predict", model, SITE_FILE),
        "`run()`": python(f"from fedcvr_ray import run; run{call}"),
        "`sweep()`": product.sweep(bench, bench.folder(), job, watch_memory=True),
        "`load()`": python(f"from fedcvr_ray import load; load({str(out)!r}).summary"),
    }


def command_table(bench: Bench, sizes: Sequence[int]) -> str:
    by_size = [commands(bench, size) for size in sizes]
    (first, plain), *others = (
        (title, ([d[title].seconds for d in by_size], [d[title].memory.pss for d in by_size]))
        for title in by_size[0]
    )
    rows = [_plain_row(first, plain), *(_row(title, figures, plain) for title, figures in others)]
    return table(_header("Command or call", sizes), rows)


def _header(title: str, sizes: Sequence[int]) -> list[str]:
    columns = [f"{what}, {size:,} clients" for what in ("Time", "Memory") for size in sizes]
    return [title, *columns, f"Over {LIMIT}x"]


def _plain_row(title: str, plain: Figures) -> list[str]:
    seconds, peaks = plain
    return [title, *(number(s, " s") for s in seconds), *(number(p, " GB") for p in peaks), ""]


def _row(title: str, figures: Figures, plain: Figures) -> list[str]:
    ratios = np.divide(figures, plain)
    over = [
        what for what, each in zip(("time", "memory"), ratios, strict=True) if max(each) > LIMIT
    ]
    cells = ["n/a" if math.isnan(ratio) else f"{ratio:.2f}x" for ratio in ratios.flat]
    return [title, *cells, ", ".join(f"**{what}**" for what in over)]


def main() -> None:
    parser = parser_for("matrix", __doc__)
    add = parser.add_argument
    add("part", nargs="?", choices=["features", "commands"], help="(default: both)")
    add("--clients", nargs="+", type=int, default=CLIENTS, metavar="N", help="(default: 7 100 730)")
    add("--only", default="", metavar="TEXT", help="only the features whose title has this text")
    args = parser.parse_args()
    sizes = sorted(args.clients)
    with sitting(args) as bench:
        if args.part != "commands":
            bench.show("features", feature_table(bench, sizes, args.only))
        if args.part != "features" and not args.only:
            bench.show("commands", command_table(bench, sorted({sizes[0], sizes[-1]})))


if __name__ == "__main__":
    main()
