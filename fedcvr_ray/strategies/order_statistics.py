"""Each column's mean without its extremes, for a whole vector of columns at a time.

Nothing is sorted. The lowest and the highest value that stay are found bit by bit, by counting the
values below a guess, which takes time in proportion to the rows.
"""

import numpy as np

from fedcvr_ray.arrays import Doubles, Floats
from fedcvr_ray.compiled import jit
from fedcvr_ray.simd.flow import Variable, advance, loop, when
from fedcvr_ray.simd.memory import Array, Matrix
from fedcvr_ray.simd.target import LANES
from fedcvr_ray.simd.tracing import traced
from fedcvr_ray.simd.values import FLOAT, WORD, Value, constant, where

_SIGN, _ALL = 0x80000000, 0xFFFFFFFF
_TALLIES = 4  # One tally alone would wait for its own last addition.


def _key(value: Value) -> Value:
    """Words that order as the floats do, with NaN on top."""
    bits = value.bits_as(WORD)
    return where(value.equals(value), where(bits >= _SIGN, bits ^ _ALL, bits | _SIGN), _ALL)


def _value(key: Value) -> Value:
    return where(key >= _SIGN, key ^ _SIGN, key ^ _ALL).bits_as(FLOAT)


def _count_below(keys: Matrix, rows: Value, guess: Value) -> Value:
    tallies, position = [Variable(constant(0, WORD, LANES)) for _ in range(_TALLIES)], Variable(0)
    for step in (_TALLIES, 1):
        for top in advance(position, rows, step):
            for offset, tally in enumerate(tallies[:step]):
                below = keys.row(top + offset).vector(0, LANES) < guess
                tally.value = where(below, tally.value + 1, tally.value)
    return sum((tally.value for tally in tallies[1:]), tallies[0].value)


def _ranked(keys: Matrix, rows: Value, rank: Value) -> Value:
    """In each lane, the key that would stand at `rank` if the rows were sorted."""
    found = Variable(constant(0, WORD, LANES))
    for place in loop(32):
        guess = found.value | (constant(_SIGN, WORD) >> place.to_word())
        found.value = where(_count_below(keys, rows, guess) <= rank.to_word(), guess, found.value)
    return found.value


def _following(keys: Matrix, rows: Value, rank: Value, key: Value) -> Value:
    """`_ranked` for `rank + 1`, given the `key` at `rank`, in two passes."""
    above = Variable(constant(_ALL, WORD, LANES))
    for row in loop(rows):
        own = keys.row(row).vector(0, LANES)
        larger = where(own > key, own, _ALL)
        above.value = where(larger < above.value, larger, above.value)
    repeated = _count_below(keys, rows, above.value) > (rank + 1).to_word()
    return where(repeated, key, above.value)


@traced
def _find_bounds(
    table: Matrix, rows: Value, dropped: Value, keys: Matrix, lows: Array, highs: Array
) -> None:
    for column in loop(table.stride, step=LANES):
        for row in loop(rows):
            keys.row(row)[0] = _key(table.row(row).read_up_to_end(column, LANES))
        low, kept = _ranked(keys, rows, dropped), rows - 2 * dropped
        high = Variable(low)
        with when(kept.equals(2)):
            high.value = _following(keys, rows, dropped, low)
        with when(kept > 2):
            high.value = _ranked(keys, rows, rows - 1 - dropped)
        lows.write_up_to_end(column, _value(low))
        highs.write_up_to_end(column, _value(high.value))


@jit
def mean_without_extremes(table: Floats, dropped: int) -> Doubles:
    """Leaves out the `dropped` lowest and highest values of each column."""
    rows, columns = table.shape
    lows, highs = np.empty(columns, np.float32), np.empty(columns, np.float32)
    room = np.empty((rows + 1) * LANES, np.uint32)
    first = -(np.int64(room.ctypes.data) // 4) % LANES  # No vector may straddle two cache lines.
    keys = room[first : first + rows * LANES].reshape(rows, LANES)
    _find_bounds(table, rows, dropped, keys, lows, highs)
    ends, kept = lows.astype(np.float64) + highs, rows - 2 * dropped
    if kept <= 2:
        return ends / 2
    # Each extreme is added as the bound that it passed, and then taken off again.
    totals = -dropped * ends
    for row in range(rows):
        for i in range(columns):
            value = table[row, i] if table[row, i] < highs[i] else highs[i]
            totals[i] += value if value > lows[i] else lows[i]
    return totals / kept
