"""Random streams, each named by what it is for, so that no draw depends on where or when it ran."""

import hashlib
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.random.bit_generator import ISeedSequence
from numpy.typing import NDArray

_DRAWS_AT_ONCE = 1024
"""A new generator costs about as much as this many draws, so a small model's rounds share one."""
_FIRST_COUNTER = np.zeros(4, np.uint64)
"""Philox's default, which it is slow to make for itself."""


def derive_key(*parts: bytes | str | int) -> bytes:
    """A 128-bit key that is independent for each distinct sequence of parts."""
    joined = b""
    for part in parts:
        data = b"b" + part if isinstance(part, bytes) else f"t{part}".encode()
        joined += len(data).to_bytes(8, "little") + data
    return hashlib.blake2b(joined, digest_size=16).digest()


class _Key(ISeedSequence):
    """Philox's key as its seed. `Philox(key=)` gives the same draws, but reads the OS's entropy."""

    def __init__(self, key: bytes) -> None:
        self._key = key

    def generate_state(self, n_words: int, dtype: Any = np.uint32) -> Any:
        return np.frombuffer(self._key, dtype, n_words)


def stream(key: bytes | int, purpose: str, *position: str | int) -> np.random.Generator:
    """The generator for one purpose at one position (a site, a round, a client).

    `key` is a seed, or the privacy key for whatever a guarantee rests on.
    """
    seed: Any = _Key(derive_key(key, purpose, *position))
    return np.random.Generator(np.random.Philox(seed, _FIRST_COUNTER))


def round_normals(key: bytes, purpose: str, round_number: int, size: int) -> NDArray[np.float64]:
    """One round's standard normal draws, which no other round, purpose or size shares."""
    if (rounds := _DRAWS_AT_ONCE // size) < 2:
        return stream(key, purpose, size, round_number).standard_normal(size)
    block, row = divmod(round_number, rounds)
    draws: NDArray[np.float64] = _normals(key, purpose, size, block)[row]
    return draws


@lru_cache(maxsize=512)
def _normals(key: bytes, purpose: str, size: int, block: int) -> NDArray[np.float64]:
    draws = stream(key, purpose, size, block).standard_normal((_DRAWS_AT_ONCE // size, size))
    draws.flags.writeable = False
    return draws
