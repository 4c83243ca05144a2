"""The Python interface: `run`, `sweep` and `load`."""

from collections.abc import Mapping
from dataclasses import fields, replace
from os import PathLike
from pathlib import Path
from typing import Any

from fedcvr_ray.errors import InputError
from fedcvr_ray.results.folder import read_tables
from fedcvr_ray.study.reading import study_from
from fedcvr_ray.workflow.in_process import run_study
from fedcvr_ray.workflow.options import Options
from fedcvr_ray.workflow.requests import study_and_folder
from fedcvr_ray.workflow.results import Results


def run(**settings: Any) -> Results:
    """Makes one run in this process, without Ray, and stores nothing.

    >>> run(strategy="fedavg", clients=50, sigma=0.8).runs[["auc", "epsilon"]]

    `holdout="each"` and `search={...}` work as in a study. Bad settings raise `InputError`.
    """
    study = replace(study_from({}, settings, "run()"), name="run")
    for name, values in study.top.values.items():
        if len(values) > 1:
            raise InputError(f"run(): {name} has {len(values)} values. Use sweep() for a list.")
    return Results.of(run_study(study))


def sweep(
    study: Mapping[str, Any] | str | PathLike[str] | None = None,
    out: str | PathLike[str] | None = None,
    **settings_and_options: Any,
) -> Results:
    """Makes, on Ray, the runs of a study that `out` lacks. The same as `fedcvr tune`.

    >>> sweep({"strategy": ["fedavg", "fedcvr"], "seed": [1, 2, 3]}, out="results/mine").summary

    `study` is a study file, or a dict of the same shape. Keywords are settings, which override the
    study's, or the options `address`, `cpus`, `oversubscribe`, `actors`, `wandb`, `project`,
    `entity`, `share_diagnostics` and `report`. A failed run has the status "failed" in `runs`.
    """
    from fedcvr_ray.workflow.sweep import Sweep

    settings = dict(settings_and_options)
    names = {option.name for option in fields(Options)} & settings.keys()
    options = Options(**{name: settings.pop(name) for name in names})
    return Sweep(*study_and_folder(study, settings, out, "sweep()"), options).complete().results


def load(folder: str | PathLike[str]) -> Results:
    """The tables of a results folder."""
    return Results.of(read_tables(Path(folder).expanduser()))
