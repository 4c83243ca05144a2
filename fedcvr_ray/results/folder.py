"""A results folder: who may write to it, its secret, and its Parquet tables."""

import hashlib
import io
import os
import secrets
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import FileLock, Timeout

from fedcvr_ray.errors import InputError
from fedcvr_ray.results.manifest import MANIFEST, Manifest
from fedcvr_ray.results.packing import PARTIAL, write_atomically
from fedcvr_ray.results.store import RUNS, Store

if TYPE_CHECKING:
    import pandas as pd

    from fedcvr_ray.results.tables import Tables

STUDY_FILE = "study.toml"
SECRET_FILE = "secret.key"
LOCK_FILE = ".lock"
CHECKSUMS = "tables.sha256"
"""Written after the tables, in the form that `sha256sum --check` reads."""
SECRET_BYTES = 32
TABLE_NAMES = (
    "rounds", "sites", "curves", "subgroups", "importance", "partition", "search", "cells", "runs",
    "net_benefit", "confusion", "clients",
)  # fmt: skip
STUDY_TABLES = ("gains", "cohort", "coefficients")
"""Tables that are computed from the rows, so that the stored runs alone cannot give them again."""
_OPTIONAL = ("net_benefit", "confusion", "clients", *STUDY_TABLES)
"""A folder may lack these: an earlier version made it, or it was made without a report."""
STATISTICS = ("summary", "comparisons")
"""Tables that are computed from the others. They are written for users, and never read back."""
ALL_TABLES = (*TABLE_NAMES, *STUDY_TABLES, *STATISTICS)


def check_usable(folder: Path) -> None:
    """Refuses a folder that is someone else's or cannot be written to. Changes nothing."""
    existing = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    if not existing.is_dir():
        raise InputError(f"--out {folder}: {existing} is not a folder. Choose another place.")
    if not os.access(existing, os.R_OK | os.W_OK | os.X_OK):
        raise InputError(f"--out {folder}: {existing} cannot be written to. Choose another place.")
    leftovers = {LOCK_FILE, MANIFEST + PARTIAL, ".DS_Store"}
    if existing == folder and {path.name for path in folder.iterdir()} - leftovers:
        Manifest.read(folder)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """The system drops this lock with the process, so even a kill leaves none behind."""
    lock = FileLock(folder / LOCK_FILE, timeout=0)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise InputError(
            f"{folder} is in use by another fedcvr command. Wait for it, or choose another --out."
        ) from None
    except OSError as error:
        raise InputError(f"--out {folder}: {error.strerror}. Choose another place.") from None
    try:
        for partial in (*folder.glob(f"*{PARTIAL}"), *folder.glob(f"{RUNS}/*{PARTIAL}")):
            partial.unlink()  # A killed command was writing it.
        yield
    finally:
        lock.release()


def read_secret(folder: Path | None) -> bytes:
    """The folder's secret, or a fresh one."""
    if folder is None or not (folder / SECRET_FILE).exists():
        return secrets.token_bytes(SECRET_BYTES)
    secret = (folder / SECRET_FILE).read_bytes()
    if len(secret) != SECRET_BYTES:
        raise InputError(
            f"{folder / SECRET_FILE} is damaged. Restore it, or delete it to make the private "
            "runs again with new noise."
        )
    return secret


def keep_secret(folder: Path, secret: bytes) -> None:
    if not (folder / SECRET_FILE).exists():
        write_atomically(folder / SECRET_FILE, secret, mode=0o600)
    elif read_secret(folder) != secret:
        raise InputError(f"{folder} was begun by another command just now. Run this one again.")


def table_path(folder: Path, name: str) -> Path:
    return folder / f"{name}.parquet"


def withdraw_tables(folder: Path) -> None:
    """Removes what was derived for an earlier study, so that it is not taken for this one's."""
    tables = [table_path(folder, name) for name in ALL_TABLES]
    for path in (folder / CHECKSUMS, *tables, folder / "report.html"):
        path.unlink(missing_ok=True)


def write_tables(folder: Path, frames: "Mapping[str, pd.DataFrame]") -> None:
    """Any table that is in the folder and not among `frames` must be sound."""
    for name, frame in frames.items():
        write_atomically(table_path(folder, name), frame.to_parquet(index=False))
    paths = [table_path(folder, name) for name in ALL_TABLES]
    lines = [_checksum_line(path, path.read_bytes()) for path in paths if path.exists()]
    write_atomically(folder / CHECKSUMS, b"".join(lines))


def _checksum_line(path: Path, content: bytes) -> bytes:
    return f"{hashlib.sha256(content).hexdigest()}  {path.name}\n".encode()


def stored_tables(store: Store, manifest: Manifest) -> "Tables":
    """The tables of the runs that have ended, from the store."""
    from fedcvr_ray.results.assembly import assemble

    run_ids = {entry.run_id for entry in manifest.entries}
    ended = [run_id for run_id in run_ids if store.has(run_id) or store.has_failed(run_id)]
    return assemble(manifest, {run_id: store.read(run_id, described=False) for run_id in ended})


def read_tables(folder: Path) -> "Tables":
    """A study's tables. Those of an unfinished study hold the runs that have ended."""
    return read_or_rebuild_tables(folder)[0]


def read_or_rebuild_tables(folder: Path) -> "tuple[Tables, list[str]]":
    """Also names the damaged tables that were built again in full. Nothing is written."""
    from fedcvr_ray.results.tables import Tables

    manifest, store = Manifest.read(folder), Store(folder)
    # In format 1 there are no checksums, and `runs` was the last table to be written.
    last = table_path(folder, "runs") if manifest.format_version == 1 else folder / CHECKSUMS
    finished = last.exists()
    sound = _sound_tables(folder, manifest) if finished else {}
    damaged = [name for name in ALL_TABLES if finished and name not in sound]
    for name in damaged:
        remedy = "It is built again from the runs."
        if name in STUDY_TABLES:
            remedy = f"It is left empty until you run `fedcvr tune --out {folder}`."
        _warn(f"{table_path(folder, name)} is damaged or missing. {remedy}")
    frames = {name: sound[name] for name in TABLE_NAMES if name in sound}
    of_study = {name: sound[name] for name in STUDY_TABLES if name in sound}
    if len(frames) == len(TABLE_NAMES):
        return Tables(manifest.info, **frames, study_tables=of_study), damaged
    tables = replace(stored_tables(store, manifest), study_tables=of_study)
    lost = [
        run_id
        for run_id in dict.fromkeys(entry.run_id for entry in manifest.entries)
        if store.is_damaged(run_id) or (finished and not store.has(run_id))
        if not store.has_failed(run_id)
    ]
    if lost:
        _warn(
            f"{len(lost):,} run(s) in {store.folder} are damaged or missing, such as {lost[0]}, "
            f"and are left out. `fedcvr tune --out {folder}` makes them again."
        )
    if tables.runs.empty:
        raise InputError(f"{folder} has no finished run yet. Run `fedcvr tune --out {folder}`.")
    return tables, [] if lost else damaged


def _sound_tables(folder: Path, manifest: Manifest) -> "dict[str, Any]":
    import pandas as pd
    import pyarrow as pa

    checksums = None if manifest.format_version == 1 else (folder / CHECKSUMS).read_bytes()
    frames = {}
    for name in ALL_TABLES:
        path = table_path(folder, name)
        if name in _OPTIONAL and f"  {path.name}\n".encode() not in (checksums or b""):
            frames[name] = pd.DataFrame()
            continue
        with suppress(pa.ArrowException, OSError, LookupError, TypeError, ValueError):
            content = path.read_bytes()
            if checksums is None or _checksum_line(path, content) in checksums:
                frames[name] = pd.read_parquet(io.BytesIO(content))
    return frames


def _warn(message: str) -> None:
    print(f"Warning: {message}", file=sys.stderr)
