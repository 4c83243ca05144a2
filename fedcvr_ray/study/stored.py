"""Finds a stored run again, with the description of its data and model."""

import tomllib
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fedcvr_ray.arrays import Floats
from fedcvr_ray.datasets.held_out import held_out
from fedcvr_ray.datasets.sites import Dataset
from fedcvr_ray.datasets.splits import split_site
from fedcvr_ray.errors import InputError
from fedcvr_ray.evaluation.risk import risks
from fedcvr_ray.results.earlier import earlier_folders
from fedcvr_ray.results.folder import STUDY_FILE
from fedcvr_ray.results.manifest import Manifest
from fedcvr_ray.results.record import RunRecord
from fedcvr_ray.results.store import Store
from fedcvr_ray.settings import Settings, is_built_in_model
from fedcvr_ray.study.planner import Planner
from fedcvr_ray.study.sources import Sources
from fedcvr_ray.study.trained import Describer, TrainedModel, model_name
from fedcvr_ray.training.model import Model, build_model

_READ_FROM_ROW = (
    "sites", "site_column", "schema", "heterogeneity", "benchmark_data", "preprocessing", "holdout",
    "seed", "split_seed", "strategy", "model", "mechanism",
)  # fmt: skip
"""With the split and `clip`, all that decides a format-1 run's inputs and its model's layout."""
_SCORE_TOLERANCE = 1e-6
"""Another kind of CPU rounds the logits differently, by less than this."""


class StoredRun(NamedTuple):
    folder: Path
    """The results folder that holds it: the one that was named, or an earlier one inside it."""
    record: RunRecord


def stored_run(folder: Path, prefix: str) -> StoredRun:
    """The run whose id starts with `prefix`, even if the folder's study now leaves it out."""
    manifests = {each: Manifest.read(each) for each in (*earlier_folders(folder), folder)}
    stored = {run_id: each for each in manifests for run_id in Store(each).run_ids()}
    labels = {entry.run_id: entry.labels for each in manifests.values() for entry in each.entries}
    # Runs in the tables come first, so that a search's candidates make no prefix ambiguous.
    found = [run_id for run_id in labels if run_id.startswith(prefix)]
    found = found or [run_id for run_id in stored if run_id.startswith(prefix)]
    if len(found) != 1:
        raise InputError(
            f"{folder}: {len(found) or 'no'} runs have an id that starts with {prefix!r}. "
            "Take one from the run_id column of runs.parquet."
        )
    (run_id,) = found
    home = stored.get(run_id, folder)
    store = Store(home)
    if store.is_damaged(run_id):
        raise InputError(
            f"{store.folder}: the file of run {run_id} is damaged. Restore it from a copy, or run "
            f"its study again with `fedcvr tune --out {folder}` and export the run that this makes."
        )
    if not store.has(run_id):
        raise InputError(f"{folder}: run {run_id} has no result. Run `fedcvr tune --out {folder}`.")
    record = store.read(run_id)
    record.summary.update(labels.get(run_id, {}))
    record.summary.setdefault("benchmark_data", manifests[home].info.public_data)
    return StoredRun(home, record)


def trained_model(run: StoredRun, weights: Floats) -> TrainedModel:
    """A run of format 1 stored no description, so it needs the study's files as they were."""
    folder, record = run
    if record.description:
        return TrainedModel.unpack(record.description)
    place = f"{folder}: run {record.run_id} was stored without its schema and scaling, so it needs"
    way_out = (
        f"Restore them, or correct their paths in {folder / STUDY_FILE}. Runs that this version "
        "makes need no other file."
    )
    settings = _format_1_settings(record.summary)
    try:
        sources = _sources(folder / STUDY_FILE)
        dataset = Planner(sources, b"").dataset(settings)
        code = sources.code("model", settings.model)
        if code is None and not is_built_in_model(settings.model):
            raise InputError(f"{STUDY_FILE} names no file for {settings.model}.")
        model = build_model(settings, len(dataset.feature_names), code)
    except (InputError, OSError, tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{place} its data, schema and model files. {way_out}\n{error}") from None
    if not _scores_as_stored(record, weights, dataset, settings, model):
        raise InputError(
            f"{place} its data, schema and model files, and one of them has changed: the weights "
            f"no longer give the stored results. {way_out}"
        )
    settings = replace(settings, benchmark_data=settings.benchmark_data or dataset.public)
    return Describer().describe(dataset, settings, model, weights)


def _format_1_settings(row: dict[str, Any]) -> Settings:
    given = {name: row[name] for name in _READ_FROM_ROW if row[name] is not None}
    flamby = {"split": "flamby", "preprocessing": "flamby"}
    given |= flamby if row["sites"] == "flamby" else {"split": "stratified"}
    settings = Settings(**given, clip="adaptive" if row["adaptive_clip"] else row["clip"])
    return replace(settings, model=model_name(settings))


def _sources(study_file: Path) -> Sources:
    """Only the files that the study names, since its other settings may mean nothing today."""
    document, sources = tomllib.loads(study_file.read_text(encoding="utf-8")), Sources()
    for level in (document, *document.get("arm", [])):
        for name in ("sites", "schema", "model"):
            values = level.get(name, [])
            for value in values if isinstance(values, list) else [values]:
                with suppress(InputError):  # It was an object in Python; other runs may not be.
                    sources.add(name, value, study_file.parent, str(study_file))
    return sources


def _scores_as_stored(
    record: RunRecord, weights: Floats, dataset: Dataset, settings: Settings, model: Model
) -> bool:
    """Whether the rows are as many as they were, and have the stored Brier scores."""
    row, stored = record.summary, record.tables["sites"]
    names = [site.name for site in dataset.sites]
    if model.size != len(weights) or not {*stored["site"]} <= {*names}:
        return False
    training = sum(len(split_site(site, settings, False).training) for site in dataset.sites)
    test = held_out(dataset, settings, False)
    if (row["rows_per_client"] is None and training != row["training_rows"]) or (
        np.diff(test.bounds).tolist() != stored["rows"].tolist()
    ):
        return False
    errors = (risks(model.logits(weights[None], test.features)[0]) - test.labels) ** 2
    by_site = [own.mean() for own in np.split(errors, test.bounds[1:-1])]
    differences = np.abs([errors.mean() - row["brier"], *(by_site - stored["brier"])])
    # A very small site has no stored score, so its difference is NaN and passes.
    return bool(np.isfinite(errors).all() and not (differences > _SCORE_TOLERANCE).any())
