"""Finds a stored run again, with the data and the model that made it."""

from pathlib import Path
from typing import NamedTuple

from fedcvr_ray.datasets.sites import Dataset
from fedcvr_ray.errors import InputError
from fedcvr_ray.federation.run import Run
from fedcvr_ray.results.folder import STUDY_FILE, read_secret
from fedcvr_ray.results.manifest import Manifest
from fedcvr_ray.results.record import RunRecord
from fedcvr_ray.results.store import Store
from fedcvr_ray.study.plan import StudyPlan
from fedcvr_ray.study.reading import study_from


class StoredRun(NamedTuple):
    run: Run
    dataset: Dataset
    record: RunRecord


def stored_run(folder: Path, prefix: str) -> StoredRun:
    """The run of the folder's study whose id starts with `prefix`."""
    store, entries = Store(folder), Manifest.read(folder).entries
    found = {entry.run_id: entry for entry in entries if entry.run_id.startswith(prefix)}
    if len(found) != 1:
        raise InputError(
            f"{folder}: {len(found) or 'no'} runs have an id that starts with {prefix!r}. "
            "Take one from the run_id column of runs.parquet."
        )
    ((run_id, entry),) = found.items()
    if not store.has(run_id):
        raise InputError(f"{folder}: run {run_id} has no result. Run `fedcvr tune --out {folder}`.")
    plan = StudyPlan(study_from(folder / STUDY_FILE, {}), store, read_secret(folder))
    identity = next((slot.final for slot in plan.slots if slot.final.run_id == run_id), None)
    if identity is None:
        raise InputError(
            f"{folder}: the data, schema or code of run {run_id} has changed since it was made. "
            f"Restore those files, or run `fedcvr tune --out {folder}` to make it anew."
        )
    record = store.read(run_id)
    record.summary.update(entry.labels)
    return StoredRun(plan.planned(identity), plan.planner.dataset(identity.settings), record)
