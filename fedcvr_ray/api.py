"""The Python interface: `draft_schema`, `run`, `sweep`, `load` and `load_model`."""

import sys
from collections.abc import Iterable, Mapping
from dataclasses import fields, replace
from os import PathLike
from pathlib import Path
from typing import Any

from fedcvr_ray.datasets.reading.formats import Source
from fedcvr_ray.datasets.schema import Schema, Value
from fedcvr_ray.errors import InputError
from fedcvr_ray.export.prediction import RiskModel
from fedcvr_ray.results.folder import read_tables
from fedcvr_ray.study.reading import study_from
from fedcvr_ray.workflow.in_process import run_study
from fedcvr_ray.workflow.options import Options
from fedcvr_ray.workflow.origin import Origin
from fedcvr_ray.workflow.requests import study_and_folder
from fedcvr_ray.workflow.results import Results

__all__ = ["Results", "RiskModel", "draft_schema", "load", "load_model", "run", "sweep"]


def draft_schema(
    sites: Source | Mapping[str, Source] | Iterable[Source],
    *,
    label: str | None = None,
    kind: str | None = None,
    time: str | None = None,
    horizon: float | None = None,
    positive: Value | Iterable[Value] = (),
    missing: Value | Iterable[Value] = (),
    features: str | Iterable[str] = (),
    exclude: str | Iterable[str] = (),
    site_column: str | None = None,
    patient: str | None = None,
    public: bool = False,
) -> Schema:
    """Drafts a schema for `run` and `sweep`, and prints its notes. As `fedcvr data schema`.

    >>> schema = draft_schema(frame, label="event", site_column="hospital", public=True)

    `sites` is a DataFrame, a file or a folder, or several. `print(schema)` shows it as TOML.
    """
    from fedcvr_ray.datasets.reading import drafting

    if isinstance(sites, Mapping):
        sites = list(sites.values())
    draft = drafting.draft_schema(
        [sites] if isinstance(sites, Source) else _each(sites),
        label=None if label is None else str(label),
        kind=kind,
        time=None if time is None else str(time),
        horizon=horizon,
        positive=_each(positive),
        missing=_each(missing),
        features=[str(name) for name in _each(features)],
        exclude=[str(name) for name in _each(exclude)],
        site_column=site_column,
        patient=patient,
        public=public,
    )
    print("\n".join(draft.notes), file=sys.stderr)
    return draft.schema


def _each(given: Any) -> list[Any]:
    return list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]


def run(**settings: Any) -> Results:
    """Makes one run in this process, without Ray, and stores nothing.

    >>> run(strategy="fedavg", clients=50, sigma=0.8).runs[["auc", "epsilon"]]

    `holdout="each"` and `search={...}` work as in a study. Bad settings raise `InputError`.
    """
    study = replace(study_from({}, settings, "run()"), name="run")
    for name, values in study.top.values.items():
        if len(values) > 1:
            raise InputError(f"run(): {name} has {len(values)} values. Use sweep() for a list.")
    return run_study(study)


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
    path = Path(folder).expanduser()
    return Results.of(read_tables(path), Origin(path.absolute()))


def load_model(path: str | PathLike[str], module: Any = None) -> RiskModel:
    """A model that was saved or exported. `module` is your torch module, if the run had one."""
    return RiskModel.read(Path(path).expanduser(), module)
