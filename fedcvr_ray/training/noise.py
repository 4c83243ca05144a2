"""The random draws that a privacy guarantee rests on: Gaussian noise and Poisson batches.

Both come from Threefry-4x32-20 (Salmon et al., "Parallel random numbers: as easy as 1, 2, 3",
SC 2011). Its 128-bit key derives from the privacy key and the purpose, and its counter is
(block, step, client, round), so no draw depends on any other.
"""

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedcvr_ray.arrays import Floats, Integers
from fedcvr_ray.compiled import jit
from fedcvr_ray.simd.elementary import log, sin_cos
from fedcvr_ray.simd.flow import Variable, advance, loop, when
from fedcvr_ray.simd.memory import Array
from fedcvr_ray.simd.target import LANES
from fedcvr_ray.simd.tracing import traced
from fedcvr_ray.simd.values import Value, fma, lane_numbers, repeat, shuffle, sqrt, where
from fedcvr_ray.streams import derive_key
from fedcvr_ray.training.inputs import frozen

Words = NDArray[np.uint32]
BLOCKS = 16  # drawn at once; fixed, so that every CPU draws the same words
WORDS = 4 * BLOCKS
_SIDE_BY_SIDE = 3 if LANES == BLOCKS else 1
"""A draw that fits in one register waits on its own steps, so several are made at once."""
_ROTATIONS = ((10, 26), (11, 21), (13, 27), (23, 5), (6, 20), (17, 11), (25, 10), (18, 20))
_KEY_PARITY = 0x1BD11BDA


class Moment(NamedTuple):
    """When a draw is made, and for whom."""

    round_number: Any
    client: Any
    step: Any


@lru_cache(maxsize=64)
def key_words(key: bytes, purpose: str) -> Words:
    return np.frombuffer(derive_key(key, purpose), "<u4")


def step_keys(key: bytes) -> tuple[Words, Words]:
    """DP-SGD's keys: for its batches, and for its noise."""
    return key_words(key, "record batches"), key_words(key, "record noise")


def threefry(key: Array, counter: list[Value]) -> list[Value]:
    keys = [key[0], key[1], key[2], key[3]]
    keys.append(keys[0] ^ keys[1] ^ keys[2] ^ keys[3] ^ _KEY_PARITY)
    state = [word + keys[at] for at, word in enumerate(counter)]
    for number in range(20):
        pairs = ((0, 3), (2, 1)) if number % 2 else ((0, 1), (2, 3))
        for (left, right), bits in zip(pairs, _ROTATIONS[number % 8], strict=True):
            state[left] += state[right]
            state[right] = (state[right] << bits | state[right] >> 32 - bits) ^ state[left]
        if number % 4 == 3:
            injection = number // 4 + 1
            added = [keys[(injection + at) % 5] for at in range(4)]
            added[3] += injection
            state = [word + addend for word, addend in zip(state, added, strict=True)]
    return state


def _draw(key: Array, moment: Moment, first_word: Value, count: int = BLOCKS) -> list[Value]:
    blocks = lane_numbers(count) + (first_word >> 2).to_word()
    return threefry(key, [blocks, *(repeat(part.to_word(), count) for part in reversed(moment))])


def box_muller(first: Value, second: Value) -> tuple[Value, Value]:
    """Two standard normals from two words. The radius takes 40 bits, and so reaches 7.5."""
    high, low = first >> 8, (first & 0xFF) << 8 | second & 0xFF
    uniform = fma(high.to_float(), 2.0**-24, (low.to_float() + 0.5) * 2.0**-40)
    radius = sqrt(abs(log(uniform) * 2))
    # 23 bits choose an angle on the right half of the circle, and one bit the half.
    sine, cosine = sin_cos(((second >> 9).to_float() - (2**22 - 0.5)) * (math.pi / 2**23))
    return radius * sine, radius * where((second & 0x100) > 0, cosine, -cosine)


def _normals(key: Array, moment: Moment, start: Value, draws: int) -> Iterator[tuple[Value, Value]]:
    """Each vector of so many draws in a row, and where it belongs."""
    words = _draw(key, moment, start, draws * BLOCKS)
    for number, normals in enumerate([*box_muller(*words[:2]), *box_muller(*words[2:])]):
        for draw in range(draws):
            own = shuffle(normals, normals, range(draw * BLOCKS, (draw + 1) * BLOCKS))
            yield start + draw * WORDS + number * BLOCKS, own


@traced
def _add_normals(values: Array, deviation: Value, key: Array, moment: Moment) -> None:
    position = Variable(0)
    for start in advance(position, values.size, _SIDE_BY_SIDE * WORDS):
        for at, normal in _normals(key, moment, start, _SIDE_BY_SIDE):
            values[at] = fma(normal, deviation, values.vector(at, BLOCKS))
    for start in loop(values.size, position.value, WORDS):
        for at, normal in _normals(key, moment, start, 1):
            with when(at < values.size):
                noised = fma(normal, deviation, values.read_up_to_end(at, BLOCKS))
                values.write_up_to_end(at, noised)


@traced
def _fill_words(words: Array, key: Array, moment: Moment, first_word: Value) -> None:
    for number, vector in enumerate(_draw(key, moment, first_word)):
        words[number * BLOCKS] = vector


@jit(_nrt=False)
def add_gaussian(values: Floats, deviation: float, key: Words, moment: Moment) -> None:
    _add_normals(values, deviation, key, moment)


@jit(_nrt=False)
def poisson_batch(
    batch: Integers, size: int, rate: float, key: Words, moment: Moment, scratch: Words
) -> int:
    """Put each of `size` positions in `batch` with chance `rate`, and return how many went in.

    The gaps between them are geometric, so the cost is that of the batch, not of the client.
    `scratch` holds `WORDS` words.
    """
    if rate >= 1:
        for position in range(size):
            batch[position] = position
        return size
    log_miss = math.log1p(-rate)
    count, position = 0, -1
    while True:
        at = 2 * count % WORDS
        if at == 0:
            _fill_words(scratch, key, moment, 2 * count)
        uniform = (scratch[at] + (scratch[at + 1] + 0.5) * 2.0**-32) * 2.0**-32
        gap = math.log(uniform) / log_miss
        if not 0 <= gap < size - 1 - position:
            return count
        position += 1 + int(gap)
        batch[count] = position
        count += 1


@jit(_nrt=False)
def _add_to_rows(
    rows: Floats, deviation: float, key: Words, clients: Integers, round_number: int
) -> None:
    for row in range(len(rows)):
        add_gaussian(rows[row], deviation, key, Moment(round_number, clients[row], 0))


def add_noise(
    rows: Floats, deviation: float, key: bytes, clients: Integers, round_number: int
) -> None:
    """Add each client's own N(0, deviation²) noise for this round to its row, in place."""
    if rows.dtype != np.float32 or rows.ndim != 2 or len(rows) != len(clients):
        raise ValueError("add_noise needs a float32 matrix with one row for each client.")
    noised = np.ascontiguousarray(rows)
    words = key_words(key, "client noise")
    _add_to_rows(noised, float(deviation), words, frozen(clients, np.int64), int(round_number))
    if noised is not rows:
        rows[:] = noised
