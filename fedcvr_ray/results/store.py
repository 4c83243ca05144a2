"""The runs of a results folder. Runs that end together share a file, and each is checked alone."""

import hashlib
import re
import threading
from collections.abc import Mapping, Sequence
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fedcvr_ray.arrays import Floats, Table, text_column
from fedcvr_ray.results.packing import (
    DamagedFileError,
    Packed,
    Part,
    bundle_parts,
    from_bytes,
    read_packed,
    to_bytes,
    write_bundle,
    write_packed,
)
from fedcvr_ray.results.record import RunRecord

RUNS = "runs"
_BATCH, _SUFFIX = "batch-", ".safetensors"
_FAILED, _DESCRIPTION, _CHECKPOINT = ".failed", ".description", ".checkpoint"
"""What follows a run's id in the name of a part or of a file."""


class PackedRecord(NamedTuple):
    """A record as it will be stored. Drivers pack them, which spares the coordinator that work."""

    run_id: str
    failed: bool
    content: bytes
    weights: Floats | None

    @classmethod
    def of(cls, record: RunRecord) -> "PackedRecord":
        failed = record.summary["status"] == "failed"
        return cls(record.run_id, failed, to_bytes(_packed(record)), record.weights)


class Store:
    """A damaged run counts as absent. One store checks each run once.

    A run that was stored several times is read from the latest file that has it.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder / RUNS
        self._files: set[str] = set()
        self._parts: dict[str, Part] = {}
        self._sound: dict[str, bool] = {}
        self._unreadable: list[Path] = []
        self._last_number = 0
        self._refreshing = threading.Lock()
        self.refresh()

    def refresh(self) -> None:
        """Finds the files that have been written since this store last looked."""
        with self._refreshing:
            if not self.folder.is_dir():  # It is new, or an earlier version's was moved away.
                self._files, self._parts, self._sound, self._unreadable = set(), {}, {}, []
                return
            for name in sorted({path.name for path in self.folder.iterdir()} - self._files):
                self._add_file(self.folder / name)

    def _add_file(self, path: Path) -> None:
        self._files.add(path.name)
        if numbered := re.fullmatch(rf"{_BATCH}(\d+)", path.stem):
            self._last_number = max(self._last_number, int(numbered[1]))
        if path.suffix != _SUFFIX or path.stem.endswith(_CHECKPOINT):
            return
        try:
            if numbered:
                parts = bundle_parts(path)
            else:  # Format 1 has a file for each run, and no checksum.
                parts = {path.stem: Part(path, 0, path.stat().st_size, None)}
        except DamagedFileError:
            self._unreadable.append(path)
            return
        for name in parts:
            self._sound.pop(name, None)
            self._parts.pop(name + _DESCRIPTION, None)
        self._parts |= parts

    def _is_sound(self, name: str) -> bool:
        if name not in self._sound and name in self._parts:
            parts = filter(None, [self._parts[name], self._parts.get(name + _DESCRIPTION)])
            self._sound[name] = all(map(_is_as_written, parts))
        return self._sound.get(name, False)

    def has(self, run_id: str) -> bool:
        """Whether the run has a result. A failed run has none, so it is tried again."""
        return self._is_sound(run_id)

    def has_failed(self, run_id: str) -> bool:
        return self._is_sound(run_id + _FAILED) and not self.has(run_id)

    def is_damaged(self, run_id: str) -> bool:
        """Also true of any missing run while there is a file whose contents cannot be listed."""
        return not self.has(run_id) and (run_id in self._parts or bool(self._unreadable))

    def set_aside_unreadable(self) -> list[Path]:
        """Renames the files whose contents cannot be listed. Returns the paths that they had."""
        paths, self._unreadable = self._unreadable, []
        for path in paths:
            path.replace(path.with_suffix(".damaged"))
        return paths

    def run_ids(self) -> set[str]:
        """The runs that have a stored result, whether or not it is sound."""
        return {name for name in self._parts if "." not in name}

    def write(self, record: RunRecord) -> None:
        described = {record.run_id: record.description} if record.description else {}
        self.write_batch([PackedRecord.of(record)], described)

    def write_batch(
        self, records: Sequence[PackedRecord], descriptions: Mapping[str, Packed]
    ) -> None:
        """Stores the records in one new file, which is on the disk when this returns."""
        parts = {each.run_id + _FAILED * each.failed: each.content for each in records}
        described = {name + _DESCRIPTION: to_bytes(each) for name, each in descriptions.items()}
        self.folder.mkdir(exist_ok=True)
        path = self._next_path()
        write_bundle(path, parts | described)
        self._add_file(path)
        self._sound |= dict.fromkeys(parts, True)
        for record in records:
            checkpoint = record.run_id + _CHECKPOINT + _SUFFIX
            if checkpoint in self._files and not record.failed:
                (self.folder / checkpoint).unlink(missing_ok=True)

    def _next_path(self) -> Path:
        paths = (self.folder / f"{_BATCH}{n:08}{_SUFFIX}" for n in count(self._last_number + 1))
        return next(path for path in paths if not path.exists())

    def read(self, run_id: str, described: bool = True) -> RunRecord:
        """Also finds a run that another process has stored since this store was opened."""
        if not self.has(run_id) and not self.has_failed(run_id):
            self.refresh()
        for name in (run_id, run_id + _FAILED):
            if self._is_sound(name):
                part = self._parts.get(name + _DESCRIPTION) if described else None
                description = from_bytes(part.read()) if part else None
                return _record(run_id, from_bytes(self._parts[name].read()), description)
        known = [self._parts[run_id].path] if run_id in self._parts else self._unreadable
        raise DamagedFileError(known[0] if known else self.folder)

    def write_checkpoint(self, run_id: str, saved: Packed) -> None:
        self.folder.mkdir(exist_ok=True)
        name = run_id + _CHECKPOINT + _SUFFIX
        write_packed(self.folder / name, saved)
        self._files.add(name)

    def read_checkpoint(self, run_id: str) -> Packed | None:
        """None if there is no sound one, so that the run starts from its first round."""
        name = run_id + _CHECKPOINT + _SUFFIX
        found = name in self._files and (self.folder / name).exists()
        return read_packed(self.folder / name) if found else None


def _packed(record: RunRecord) -> Packed:
    arrays: Table = {} if record.weights is None else {"weights": record.weights}
    # Each column is listed in order. One of text has its distinct values there, and its array
    # says which of them each row has.
    columns: dict[str, dict[str, list[str] | None]] = {}
    for table_name, table in record.tables.items():
        columns[table_name] = dict.fromkeys(table)
        for name, column in table.items():
            if column.dtype.kind in "UO":
                texts = column.tolist()
                codes = {text: code for code, text in enumerate(dict.fromkeys(texts))}
                columns[table_name][name] = list(codes)
                column = np.fromiter(map(codes.get, texts), np.min_scalar_type(len(codes)))
            arrays[f"{table_name}/{name}"] = column
    return Packed({"summary": record.summary, "tables": columns}, arrays)


def _record(run_id: str, packed: Packed, description: Packed | None = None) -> RunRecord:
    header, arrays = packed

    def column(name: str, texts: list[str] | None) -> Any:
        # Format 1 lists every row's text, and has no array for it.
        return arrays[name] if texts is None else text_column(texts)[arrays.get(name, ...)]

    tables = {
        table: {name: column(f"{table}/{name}", texts) for name, texts in columns.items()}
        for table, columns in header["tables"].items()
    }
    return RunRecord(run_id, header["summary"], tables, arrays.get("weights"), description)


def _is_as_written(part: Part) -> bool:
    if part.sha256:
        return hashlib.sha256(part.read()).hexdigest() == part.sha256
    try:  # In format 1, the run's row holds the hash of its weights.
        record = _record(part.path.name.partition(".")[0], from_bytes(part.read()))
        row, weights = record.summary, record.weights
        return row["run_id"] == record.run_id and (
            weights is None or row["weights_sha256"] == hashlib.sha256(weights.data).hexdigest()
        )
    except (ValueError, AttributeError, LookupError, TypeError):
        return False


class MemoryStore(Store):
    """Holds the records of a run that is made without a folder."""

    def __init__(self) -> None:
        self.records: dict[str, RunRecord] = {}

    def has(self, run_id: str) -> bool:
        return run_id in self.records

    def write(self, record: RunRecord) -> None:
        self.records[record.run_id] = record

    def read(self, run_id: str, described: bool = True) -> RunRecord:  # noqa: ARG002
        return self.records[run_id]
