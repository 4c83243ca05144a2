"""Files that are whole or absent: plain bytes, and safetensors with a header and checksum."""

import hashlib
import json
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors
import safetensors.numpy

from fedcvr_ray.arrays import Table
from fedcvr_ray.errors import FedCVRError

PARTIAL = ".partial"
_CHECKSUM = re.compile(rb'"sha256":"([0-9a-f]{64})"')
_BLANK = "0" * 64
"""A file's checksum is that of its own bytes, with this in the checksum's place."""


class DamagedFileError(FedCVRError):
    """A stored file is not as it was written."""

    def __init__(self, path: Path) -> None:
        super().__init__(f"{path} is damaged.")


class Packed(NamedTuple):
    header: Any
    arrays: Table


def write_atomically(path: Path, content: bytes, mode: int = 0o666) -> None:
    partial = path.with_name(path.name + PARTIAL)
    try:
        partial.unlink(missing_ok=True)
        with open(partial, "wb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise FedCVRError(
            f"{path}: cannot be written: {error.strerror}. What was stored before is intact. "
            "Free some space or mend the folder, and run the same command again."
        ) from None
    finally:
        with suppress(OSError):
            partial.unlink()


def write_packed(path: Path, packed: Packed) -> None:
    arrays = {name: np.asarray(array, order="C") for name, array in packed.arrays.items()}
    header = json.dumps(packed.header, default=lambda number: number.item())
    content = safetensors.numpy.save(arrays, {"header": header, "sha256": _BLANK})
    checksum = hashlib.sha256(content).hexdigest()
    write_atomically(path, _with_checksum(content, checksum))


def checksum_holds(path: Path) -> bool:
    """False also for a file that has no checksum."""
    content = path.read_bytes()
    stated = _CHECKSUM.search(content)
    blanked = _with_checksum(content, _BLANK)
    return stated is not None and stated[1].decode() == hashlib.sha256(blanked).hexdigest()


def _with_checksum(content: bytes, checksum: str) -> bytes:
    return _CHECKSUM.sub(f'"sha256":"{checksum}"'.encode(), content, count=1)


def read_packed(path: Path) -> Packed:
    """Parses the file. Call `checksum_holds` first."""
    try:
        with safetensors.safe_open(path, "numpy") as file:
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            return Packed(json.loads(file.metadata()["header"]), arrays)
    except (safetensors.SafetensorError, LookupError, TypeError, ValueError):
        raise DamagedFileError(path) from None
