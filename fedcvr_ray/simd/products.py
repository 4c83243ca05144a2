"""Matrix products in register tiles, dot products and transposition. Rows are whole vectors."""

from collections.abc import Callable

from fedcvr_ray.simd.flow import Variable, advance, loop, when, zeros
from fedcvr_ray.simd.memory import Array, Matrix
from fedcvr_ray.simd.target import LANES, REGISTERS
from fedcvr_ray.simd.values import FLOAT, Value, constant, fma, shuffle, sum_lanes, where

_TILE_VECTORS = (4, 2, 1) if REGISTERS >= 32 else (2, 1)
_MOST_ROWS = 8  # each row of a tile also takes an address register


def multiply(
    left: Matrix,
    right: Matrix,
    shape: tuple[Value, Value, Value],
    finish: Callable[[Value, Value, Value], None],
) -> None:
    """Call `finish(row, column, sums)` on each piece of `left @ right`, which is never stored.

    `shape` is (rows, depth, columns). Each sum runs in order of depth, whatever the tile.
    """
    rows, depth, columns = shape
    next_column = Variable(0)
    for vectors in _TILE_VECTORS:
        lanes = vectors * LANES
        # Besides its sums, a tile holds a row of `right`, an element of `left` and a product.
        tallest = min(_MOST_ROWS, (REGISTERS - vectors - 2) // vectors)
        tile = Matrix(Array.on_stack(tallest * lanes), lanes)
        for column in advance(next_column, columns + (LANES - 1), lanes):
            for top in loop(rows, step=tallest):
                bottom = where(top + tallest < rows, top + tallest, rows)
                next_row = Variable(top)
                for height in (tallest, 4, 2, 1):
                    with when(next_row.value + height <= bottom):
                        row = next_row.value
                        sums = _tile(left, right, row, height, column, lanes, depth)
                        for offset, total in enumerate(sums):
                            tile.row(row - top + offset)[0] = total
                        next_row.value = row + height
                # Going through `tile` lets all heights share one copy of `finish`.
                for row in loop(bottom, start=top):
                    finish(row, column, tile.row(row - top).vector(0, lanes))


def _tile(
    left: Matrix, right: Matrix, top: Value, height: int, column: Value, lanes: int, depth: Value
) -> list[Value]:
    sums = [Variable(constant(0, FLOAT, lanes)) for _ in range(height)]
    for inner in loop(depth):
        shared = right.row(inner).vector(column, lanes)
        for offset, total in enumerate(sums):
            total.value = fma(left[top + offset, inner], shared, total.value)
    return [total.value for total in sums]


def dot(left: Array, right: Array, count: Value) -> Value:
    """The dot product of the first `count` elements, rounded up to whole vectors."""
    position = Variable(0)

    def accumulate(total: Variable, lanes: int) -> None:
        for at in advance(position, count + (LANES - 1), lanes):
            total.value = fma(left.vector(at, lanes), right.vector(at, lanes), total.value)

    result = Variable(constant(0, FLOAT))
    with when(count > 8 * LANES):  # several sums at once hide the latency of a long row
        wide = Variable(constant(0, FLOAT, 4 * LANES))
        accumulate(wide, 4 * LANES)
        result.value = sum_lanes(wide.value)
    narrow = zeros()
    accumulate(narrow, LANES)
    return result.value + sum_lanes(narrow.value)


def row_dots(
    left: Callable[[Value], Array], right: Callable[[Value], Array], top: Value, count: Value
) -> Value:
    """`dot` for each of a vector's worth of rows from `top` on, with a row's result in its lane."""
    totals = [zeros() for _ in range(LANES)]
    for at in loop(count, step=LANES):
        for offset, total in enumerate(totals):
            first, second = (side(top + offset).vector(at, LANES) for side in (left, right))
            total.value = fma(first, second, total.value)
    vectors, half = [total.value for total in totals], LANES // 2
    while half:
        # Two vectors at a time add the upper half of each row's lanes to the lower.
        low = [lane for lane in range(2 * LANES) if not lane & half]
        high = [lane + half for lane in low]
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors, half = [shuffle(*pair, low) + shuffle(*pair, high) for pair in pairs], half // 2
    return vectors[0]


def transpose(source: Matrix, target: Matrix, rows: Value, columns: Value) -> None:
    """Write the transpose of `source` to `target`, in squares of a vector's length."""
    for top in loop(rows, step=LANES):
        for column in loop(columns, step=LANES):
            square = [source.row(top + row).vector(column, LANES) for row in range(LANES)]
            for row, vector in enumerate(transposed_square(square)):
                target.row(column + row)[top] = vector


def transposed_square(square: list[Value]) -> list[Value]:
    for bit in (2**power for power in range(LANES.bit_length() - 1)):
        # Exchange this bit of the row's number with the same bit of the lane's.
        low = [LANES + lane - bit if lane & bit else lane for lane in range(LANES)]
        high = [pick + bit for pick in low]
        square = [
            shuffle(square[row & ~bit], square[row | bit], high if row & bit else low)
            for row in range(LANES)
        ]
    return square
