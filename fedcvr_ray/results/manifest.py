"""The study as last asked for: which stored runs its tables show, and under which labels."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from fedcvr_ray.errors import InputError
from fedcvr_ray.results.packing import write_atomically
from fedcvr_ray.version import RESULTS_VERSION

FORMAT_VERSION = 2
MANIFEST = "manifest.json"
FORMAT = "fedcvr-ray results"
PART = " / "
"""In an arm's name, this separates the whole from one of its parts."""


@dataclass(frozen=True)
class StudyInfo:
    """What a report needs to know beside the tables. It holds no path and no secret."""

    name: str
    axes: list[str]
    """The swept settings, without those whose runs are replicates."""
    compare: list[dict[str, Any]]
    """The study's [[compare]] entries, each with `arms` and `metrics`."""
    credits: list[str]
    public_data: bool
    versions: dict[str, str]
    command: str
    """The command that repeats the study."""
    names: dict[str, str] = field(default_factory=dict)
    """What the report calls some of the strategies and arms."""


@dataclass(frozen=True)
class Entry:
    """One row of `runs`."""

    run_id: str
    labels: dict[str, Any]
    """The columns that come from the study and not from the run, such as `arm` and `cell`."""
    group: str
    """A name for the run's cell that stays the same when the study grows."""
    search: list[dict[str, Any]] = field(default_factory=list)
    """The candidates that this run's settings were chosen from."""


@dataclass(frozen=True)
class Manifest:
    info: StudyInfo
    cells: list[dict[str, Any]]
    entries: list[Entry]
    results_version: int = RESULTS_VERSION
    format_version: int = FORMAT_VERSION

    def write(self, folder: Path) -> None:
        content = {
            "format": FORMAT,
            "format_version": self.format_version,
            "results_version": self.results_version,
            "info": asdict(self.info),
            "cells": self.cells,
            "entries": [vars(entry) for entry in self.entries],
        }
        write_atomically(folder / MANIFEST, json.dumps(content).encode())

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        try:
            content = json.loads((folder / MANIFEST).read_bytes())
        except (OSError, ValueError):
            content = None
        if not isinstance(content, dict) or content.get("format") != FORMAT:
            raise InputError(
                f"{folder} is not a results folder: it has no readable {MANIFEST} of ours. "
                "Give the folder that `fedcvr tune` wrote, or for a new study a new or empty one."
            )
        try:
            version = content["format_version"]
            if version <= FORMAT_VERSION:
                info = StudyInfo(**content["info"])
                entries = [Entry(**entry) for entry in content["entries"]]
                results_version = 1 if version == 1 else content["results_version"]
                return cls(info, content["cells"], entries, results_version, version)
        except (KeyError, TypeError):
            raise InputError(
                f"{folder / MANIFEST} is damaged. Restore it from a copy, or make the study again "
                "with another --out."
            ) from None
        raise InputError(
            f"{folder} has format {version}, and this version of fedcvr-ray reads up to "
            f"{FORMAT_VERSION}. Upgrade fedcvr-ray."
        )
