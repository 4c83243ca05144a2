"""What `privacy` and `audit` share: the runs that their flags mean, and a row printed for each."""

import argparse
import json
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from fedcvr_ray.cli.flags import add_setting_flags, given_settings
from fedcvr_ray.errors import InputError
from fedcvr_ray.rounding import format_delta, format_epsilon

if TYPE_CHECKING:
    from fedcvr_ray.algorithm.run import Run

Row = dict[str, Any]
_SHOWN = ("mechanism", "clients", "rounds")


def add_json_and_settings(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON: a list if it is a sweep")
    add_setting_flags(parser)


def planned_runs(args: argparse.Namespace) -> list[tuple[Row, "Run"]]:
    """Each run that `tune` would make with these flags, and the settings that tell it apart."""
    from fedcvr_ray.results.folder import read_secret
    from fedcvr_ray.study.cells import REPLICATE_SETTINGS, expand
    from fedcvr_ray.study.planner import Planner
    from fedcvr_ray.study.reading import study_from

    if not (flags := given_settings(args)):
        raise InputError(
            "Give a noise level, such as --sigma 0.8 or --mechanism record --epsilon 1."
        )
    study = study_from(None, flags)
    planner = Planner(study.sources, read_secret(None), study.named_columns())
    expansion = expand(study, planner)
    runs = [
        planner.plan(planner.identify(replicate.candidates[0]))
        for cell in expansion.cells
        for replicate in cell.replicates.values()
    ]
    flat = [run.settings.flat() for run in runs]
    swept = [name for name in REPLICATE_SETTINGS if len(flags.get(name, ())) > 1]
    folds = ["holdout"] if "holdout" in flags else []
    names = [*_SHOWN, *expansion.axes, *swept, *folds]
    return [
        ({n: values.get(n) for n in names}, run) for values, run in zip(flat, runs, strict=True)
    ]


def print_rows(rows: Sequence[Mapping[str, Any]], *, as_json: bool) -> None:
    if as_json:
        # JSON has no infinity, and null could be read as "not computed".
        valid = [{k: "inf" if v == math.inf else v for k, v in row.items()} for row in rows]
        print(json.dumps(valid[0] if len(valid) == 1 else valid, indent=2, allow_nan=False))
        return
    lines = [list(rows[0]), *([_text(*item) for item in row.items()] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(map(str.rjust, line, widths)))


def _text(name: str, value: Any) -> str:
    if name.startswith("epsilon"):
        return format_epsilon(value)
    if name == "delta":
        return format_delta(value)
    return f"{value:.5g}" if isinstance(value, float) else "-" if value is None else str(value)
