"""Random streams, each named by what it is for, so that no draw depends on where or when it ran."""

import hashlib
from typing import Any

import numpy as np
from numpy.random.bit_generator import ISeedSequence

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
