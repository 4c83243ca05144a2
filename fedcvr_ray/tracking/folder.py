"""The `wandb/` folder of a study: its offline runs, and where its runs and report last went."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from fedcvr_ray.results.manifest import StudyInfo
from fedcvr_ray.results.packing import write_atomically

DEFAULT_PROJECT = "fedcvr-ray"
SHARING = "sharing.json"
"""The file beside a run's log that says what the log was allowed to hold."""


class WandbFolder:
    def __init__(self, study_folder: Path) -> None:
        self.root = study_folder.absolute() / "wandb"

    def _run_folder(self, run_id: str) -> Path:
        return self.root / f"offline-run-{run_id}"

    def is_logged(self, run_id: str, info: StudyInfo, diagnostics: bool) -> bool:
        """A log that was written under other rules of sharing does not count."""
        return _read(self._run_folder(run_id) / SHARING) == _sharing(info, diagnostics)

    def add(self, run_id: str, staged: Path, info: StudyInfo, diagnostics: bool) -> None:
        """Moves a finished log into place by one rename, so that it is never half there."""
        # wandb says nothing of a full disk, but this write fails on one.
        write_atomically(staged / SHARING, json.dumps(_sharing(info, diagnostics)).encode())
        shutil.rmtree(staged / "logs", ignore_errors=True)  # They name this machine's paths.
        with suppress(FileNotFoundError):
            self._run_folder(run_id).rename(staged.with_name(f"replaced-{run_id}"))
        staged.rename(self._run_folder(run_id))

    @contextmanager
    def staging(self) -> Iterator[Path]:
        """A folder for unfinished logs, deep enough for `wandb sync` to overlook them."""
        try:
            yield Path(tempfile.mkdtemp(prefix=".staging-", dir=self.root))
        finally:
            self.clear_staging()

    def clear_staging(self) -> None:
        for staging in self.root.glob(".staging-*"):
            shutil.rmtree(staging, ignore_errors=True)

    def destination(self, project: str | None, entity: str | None) -> tuple[str, str | None]:
        """The project and entity: as given, else as last time, else from W&B's variables."""
        path = self.root / "destination.json"
        last = _read(path)
        usual = last or {key: os.getenv(f"WANDB_{key.upper()}") for key in ("project", "entity")}
        project = project or usual.get("project") or DEFAULT_PROJECT
        entity = entity or usual.get("entity") or None
        if (chosen := {"project": project, "entity": entity}) != last:
            self.root.mkdir(exist_ok=True)
            write_atomically(path, json.dumps(chosen).encode())
        return project, entity

    def report_id(self, project_url: str) -> str | None:
        return _read(self.root / "reports.json").get(project_url)

    def keep_report_id(self, project_url: str, report_id: str) -> None:
        path = self.root / "reports.json"
        write_atomically(path, json.dumps(_read(path) | {project_url: report_id}).encode())


def _sharing(info: StudyInfo, diagnostics: bool) -> dict[str, bool]:
    return {"small_counts": info.public_data, "diagnostics": diagnostics}


def _read(path: Path) -> dict[str, Any]:
    """These files can all be made again, so a missing or damaged one counts as empty."""
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads(path.read_bytes()))
    return {}
