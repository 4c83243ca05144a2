"""Time and peak memory of every feature, command and Python call, against the plain run."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import pairwise

import numpy as np

from benchmarks.harness import product
from benchmarks.harness.bench import Bench, Finished, parser_for, sitting
from benchmarks.harness.page import ROOT, number, table
from benchmarks.harness.product import JOB, Values
from benchmarks.peers.workload import EPOCHS, LAYERS, ROUNDS, SITE_ROWS, job_flops
from fedcvr_ray.results.store import Store
from fedcvr_ray.settings import BASELINES, Settings
from fedcvr_ray.strategies.recipes import BUILT_IN

CLIENTS = (7, 100, 730)
TORCH_ROUNDS = 1
LIMIT = 1.5
GROUP, SEEDS = 8, 8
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
WEIGHTS = sum((inputs + 1) * outputs for inputs, outputs in pairwise(LAYERS))
UNITS = {"Time": " s", "Memory": " GB"}
Figures = Mapping[str, Sequence[float]]
"""Those of `UNITS` that were measured, at each size."""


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


def flops_ratio(bench: Bench, change: Values, clients: int) -> float:
    """The feature's arithmetic over the plain run's, and 1 where it has no more."""
    fitted = 1 - Settings().validation_share
    if "search" in change:
        return 1 + fitted * len(change["search"]["server_lr"])
    if change.keys() & {"sites", "resample"}:  # With batches of one, the steps count the rows.
        counted = JOB | dict(change, clients=clients, rounds=1, local_epochs=1, batch_size=1)
        return product.time_runs(bench, [counted])[0].steps / sum(SITE_ROWS)
    ratios = {
        ("strategy", "ditto"): 2,
        ("strategy", "qfedavg"): 1 + 1 / (3 * EPOCHS),  # A forward pass measures the loss.
        ("aggregator", "krum"): 1 + ROUNDS * clients**2 * WEIGHTS / job_flops(),
        ("threshold", "tuned"): 1 + fitted,
    }
    return max(ratios.get(setting, 1) for setting in change.items())


def _cases(bench: Bench, change: Values, sizes: Sequence[int]) -> list[dict[str, object]]:
    job = JOB | {"rounds": bench.size(ROUNDS, 1)} | dict(change)
    if job["strategy"] in BASELINES or any(name.startswith("epsilon") for name in job):
        del job["sigma"]
    return [job | {"clients": size} for size in sizes]


def _groups(bench: Bench, only: Sequence[str]) -> Iterator[dict[str, Values]]:
    """A few features at a time. Each group times the plain run anew, since machines drift."""
    chosen = [each for each in features(bench) if any(text in each[0] for text in only or [""])]
    for first in range(0, len(chosen), GROUP):
        yield dict(chosen[first : first + GROUP])


def run_table(bench: Bench, sizes: Sequence[int], only: Sequence[str]) -> str:
    def measure(change: Values) -> Figures:
        timings = product.time_runs(bench, _cases(bench, change, sizes), bench.repeats)
        return {"Time": [t.seconds for t in timings], "Memory": [t.peak for t in timings]}

    short, plain, rows = measure({"rounds": TORCH_ROUNDS}), {}, []
    for group in _groups(bench, only):
        plain = measure({})
        for title, change in group.items():
            base, flops = short if "rounds" in change else plain, _flops(bench, change, sizes)
            rows.append(_row(title, measure(change), base, flops))
    return _table("Through `run`", sizes, "The plain run", plain, rows)


def tune_table(bench: Bench, sizes: Sequence[int], only: Sequence[str]) -> str:
    seeds, plain, rows = {"seed": list(range(bench.size(SEEDS, 2)))}, {}, []
    for group in _groups(bench, only):
        # The torch trainer's rows make one round, all of which would count as start-up.
        changes = {title: change for title, change in group.items() if "rounds" not in change}
        cases = [case | seeds for c in ({}, *changes.values()) for case in _cases(bench, c, sizes)]
        seconds = np.reshape(product.sweep_seconds(bench, cases), (-1, len(sizes)))
        plain, *others = ({"Time": each} for each in seconds)
        for (title, change), figures in zip(changes.items(), others, strict=True):
            rows.append(_row(title, figures, plain, _flops(bench, change, sizes)))
    return _table("Through `tune`", sizes, f"{SEEDS} plain runs", plain, rows)


def _flops(bench: Bench, change: Values, sizes: Sequence[int]) -> list[float]:
    return [flops_ratio(bench, change, size) for size in sizes]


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
    figures = {
        title: {
            "Time": [done[title].seconds for done in by_size],
            "Memory": [done[title].memory.pss for done in by_size],
        }
        for title in by_size[0]
    }
    (first, plain), *others = figures.items()
    rows = [_row(title, own, plain, [1] * len(sizes)) for title, own in others]
    return _table("Command or call", sizes, first, plain, rows)


def _table(
    title: str, sizes: Sequence[int], first: str, plain: Figures, rows: Sequence[list[str]]
) -> str:
    header = [f"{what}, {size:,} clients" for what in plain for size in sizes]
    cells = [number(value, UNITS[what]) for what in plain for value in plain[what]]
    return table([title, *header, "Missed"], [[first, *cells, ""], *rows])


def _row(title: str, figures: Figures, plain: Figures, flops: Sequence[float]) -> list[str]:
    """A ratio of FLOPs that is worth showing follows the time, in brackets."""
    cells, missed = [], {}
    for what in plain:
        ratios = np.divide(figures[what], plain[what])
        for ratio, work in zip(ratios, flops if what == "Time" else [1] * len(flops), strict=True):
            shown = f" ({work:.2f}x)" if work >= 1.005 else ""
            cells.append("n/a" if math.isnan(ratio) else f"{ratio:.2f}x{shown}")
            if ratio > LIMIT * work:
                missed[what] = f"**{what.lower()}**"
    return [title, *cells, ", ".join(missed.values())]


def main() -> None:
    parser = parser_for("matrix", __doc__)
    add = parser.add_argument
    add("part", nargs="?", choices=["features", "sweeps", "commands"], help="(default: all)")
    add("--clients", nargs="+", type=int, default=CLIENTS, metavar="N", help="(default: 7 100 730)")
    add("--only", nargs="+", metavar="TEXT", help="only the features whose title has such a text")
    args = parser.parse_args()
    sizes = sorted(args.clients)
    ends = sorted({sizes[0], sizes[-1]})
    with sitting(args) as bench:
        if args.part in (None, "features"):
            bench.show("features", run_table(bench, sizes, args.only))
        if args.part in (None, "sweeps"):
            bench.show("sweeps", tune_table(bench, ends, args.only))
        if args.part in (None, "commands") and not args.only:
            bench.show("commands", command_table(bench, ends))


if __name__ == "__main__":
    main()
