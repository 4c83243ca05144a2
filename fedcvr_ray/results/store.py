"""One file for each run, written as the run ends, and checked before it is used."""

import hashlib
from pathlib import Path

import numpy as np

from fedcvr_ray.arrays import Table
from fedcvr_ray.results.packing import (
    DamagedFileError,
    Packed,
    checksum_holds,
    read_packed,
    write_packed,
)
from fedcvr_ray.results.record import RunRecord

RUNS = "runs"
_DESCRIPTION = "description:"
"""Starts the name of each of the description's arrays."""


class Store:
    """A damaged file counts as absent. One store checks each file once."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder / RUNS
        self._sound: dict[Path, bool] = {}

    def _path(self, run_id: str, kind: str = "") -> Path:
        return self.folder / f"{run_id}{kind}.safetensors"

    def _is_sound(self, path: Path) -> bool:
        if path not in self._sound and path.exists():
            self._sound[path] = checksum_holds(path) or _is_sound_in_format_1(path)
        return self._sound.get(path, False)

    def has(self, run_id: str) -> bool:
        """Whether the run has a result. A failed run has none, so it is tried again."""
        return self._is_sound(self._path(run_id))

    def has_failed(self, run_id: str) -> bool:
        return self._is_sound(self._path(run_id, ".failed"))

    def is_damaged(self, run_id: str) -> bool:
        return not self.has(run_id) and self._path(run_id) in self._sound

    def run_ids(self) -> set[str]:
        """The runs that have a result's file, whether or not it is sound."""
        return {path.stem for path in self.folder.glob("*.safetensors") if "." not in path.stem}

    def write(self, record: RunRecord) -> None:
        failed = record.summary["status"] == "failed"
        path = self._path(record.run_id, ".failed" if failed else "")
        self.folder.mkdir(exist_ok=True)
        write_packed(path, _packed(record))
        self._sound[path] = True
        for kind in ("",) if failed else (".failed", ".checkpoint"):
            outdated = self._path(record.run_id, kind)
            outdated.unlink(missing_ok=True)
            self._sound.pop(outdated, None)

    def read(self, run_id: str) -> RunRecord:
        for path in (self._path(run_id), self._path(run_id, ".failed")):
            if self._is_sound(path):
                return _record(run_id, read_packed(path))
        raise DamagedFileError(self._path(run_id))

    def write_checkpoint(self, run_id: str, saved: Packed) -> None:
        self.folder.mkdir(exist_ok=True)
        write_packed(self._path(run_id, ".checkpoint"), saved)

    def read_checkpoint(self, run_id: str) -> Packed | None:
        """None if there is no sound one, so that the run starts from its first round."""
        path = self._path(run_id, ".checkpoint")
        return read_packed(path) if path.exists() and checksum_holds(path) else None


def _packed(record: RunRecord) -> Packed:
    arrays: Table = {} if record.weights is None else {"weights": record.weights}
    # Each column is listed in order: as its text, or as None if it is among the arrays.
    columns: dict[str, dict[str, list[str] | None]] = {}
    for table_name, table in record.tables.items():
        columns[table_name] = dict.fromkeys(table)
        for name, column in table.items():
            if column.dtype.kind in "UO":
                columns[table_name][name] = column.tolist()
            else:
                arrays[f"{table_name}/{name}"] = column
    description, described = record.description or (None, {})
    arrays |= {_DESCRIPTION + name: array for name, array in described.items()}
    header = {"summary": record.summary, "tables": columns, "description": description}
    return Packed(header, arrays)


def _record(run_id: str, packed: Packed) -> RunRecord:
    header, arrays = packed
    tables = {
        table: {
            name: arrays[f"{table}/{name}"] if text is None else np.array(text, dtype=str)
            for name, text in columns.items()
        }
        for table, columns in header["tables"].items()
    }
    described = {
        name.removeprefix(_DESCRIPTION): array
        for name, array in arrays.items()
        if name.startswith(_DESCRIPTION)
    }
    description = Packed(header["description"], described) if header.get("description") else None
    return RunRecord(run_id, header["summary"], tables, arrays.get("weights"), description)


def _is_sound_in_format_1(path: Path) -> bool:
    """Such a file has no checksum of its own, but its row holds the hash of its weights."""
    try:
        packed = read_packed(path)
        if set(packed.header) != {"summary", "tables"}:
            return False
        record = _record(path.name.partition(".")[0], packed)
        row, weights = record.summary, record.weights
        return row["run_id"] == record.run_id and (
            weights is None or row["weights_sha256"] == hashlib.sha256(weights.data).hexdigest()
        )
    except (DamagedFileError, AttributeError, LookupError, TypeError):
        return False


class MemoryStore(Store):
    """Holds the records of a run that is made without a folder."""

    def __init__(self) -> None:
        self.records: dict[str, RunRecord] = {}

    def has(self, run_id: str) -> bool:
        return run_id in self.records

    def write(self, record: RunRecord) -> None:
        self.records[record.run_id] = record

    def read(self, run_id: str) -> RunRecord:
        return self.records[run_id]
