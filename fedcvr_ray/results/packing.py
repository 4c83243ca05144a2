"""Files that are whole or absent: plain bytes, and safetensors with checksums."""

import hashlib
import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from itertools import accumulate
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


def to_bytes(packed: Packed, **metadata: str) -> bytes:
    arrays = {name: np.asarray(array, order="C") for name, array in packed.arrays.items()}
    header = json.dumps(packed.header, default=lambda number: number.item())
    return safetensors.numpy.save(arrays, {"header": header, **metadata})


def from_bytes(content: bytes) -> Packed:
    """Raises ValueError for bytes that `to_bytes` did not make."""
    try:
        # The library reads metadata only from a file. It is in the JSON that follows its length.
        listed = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
        return Packed(json.loads(listed["__metadata__"]["header"]), safetensors.numpy.load(content))
    except (safetensors.SafetensorError, LookupError, TypeError) as error:
        raise ValueError(error) from None


def write_packed(path: Path, packed: Packed) -> None:
    content = to_bytes(packed, sha256=_BLANK)
    write_atomically(path, _with_checksum(content, hashlib.sha256(content).hexdigest()))


def read_packed(path: Path) -> Packed | None:
    """Returns None if the file is not as `write_packed` wrote it."""
    content = path.read_bytes()
    stated = _CHECKSUM.search(content)
    actual = hashlib.sha256(_with_checksum(content, _BLANK)).hexdigest()
    return from_bytes(content) if stated and stated[1].decode() == actual else None


def _with_checksum(content: bytes, checksum: str) -> bytes:
    return _CHECKSUM.sub(f'"sha256":"{checksum}"'.encode(), content, count=1)


def write_bundle(path: Path, parts: Mapping[str, bytes]) -> None:
    """Writes many parts as one file. Each has its own checksum, so damage to one spares others."""
    arrays = {name: np.frombuffer(part, np.uint8) for name, part in parts.items()}
    checksums = {name: hashlib.sha256(part).hexdigest() for name, part in parts.items()}
    write_atomically(path, safetensors.numpy.save(arrays, checksums))


class Part(NamedTuple):
    """Where some bytes lie in a file, and their checksum."""

    path: Path
    start: int
    size: int
    sha256: str | None

    def read(self) -> bytes:
        with self.path.open("rb") as file:
            file.seek(self.start)
            return file.read(self.size)


def bundle_parts(path: Path) -> dict[str, Part]:
    """Reads only a bundle's list of contents. Raises DamagedFileError if that is not sound."""
    try:
        with safetensors.safe_open(path, "numpy") as file:
            checksums = file.metadata()
            sizes = {name: file.get_slice(name).get_shape()[0] for name in file.offset_keys()}
    except (safetensors.SafetensorError, IndexError):
        raise DamagedFileError(path) from None
    if not checksums or checksums.keys() != sizes.keys():
        raise DamagedFileError(path)
    starts = accumulate(sizes.values(), initial=path.stat().st_size - sum(sizes.values()))
    return {
        name: Part(path, start, size, checksums[name])
        for (name, size), start in zip(sizes.items(), starts, strict=False)
    }
