"""DP-SGD's clipping of each patient's gradient."""

import math
from collections.abc import Iterator

from fedcvr_ray.simd.flow import Variable, loop, when, zeros
from fedcvr_ray.simd.memory import Array
from fedcvr_ray.simd.products import dot, row_dots
from fedcvr_ray.simd.target import LANES
from fedcvr_ray.simd.tracing import traced
from fedcvr_ray.simd.values import (
    FLOAT,
    Value,
    constant,
    fma,
    lane_numbers,
    sqrt,
    sum_lanes,
    where,
)
from fedcvr_ray.training.kernel.workspace import (
    DELTAS,
    LOSSES,
    PATIENT,
    PENDING,
    ROW_SCALES,
    Layer,
    Place,
    Workspace,
)


def clip_row_gradients(space: Workspace, rows: Value, clip: Value, scale: Value) -> Value:
    """Scale each row's deltas so that its gradient is `scale` times its clipped gradient.

    No gradient is ever formed. Returns the number of rows that were clipped.
    """
    scales, logit_deltas = space.per_row(ROW_SCALES), space.per_row(DELTAS)
    clipped, broken = (zeros() for _ in range(2))
    for top in loop(rows, step=LANES):
        norm, used = sqrt(_squared_norms(space, top)), lane_numbers(LANES) < (rows - top).to_word()
        clipped.value += where(used, where(norm <= clip, 0, constant(1, FLOAT)), 0)
        broken.value += where(used, where(norm < math.inf, 0, constant(1, FLOAT)), 0)
        factor = where(norm <= clip, scale, scale * clip / norm)
        scales[top] = where(norm < math.inf, factor, math.nan)
        logit_deltas[top] = logit_deltas.vector(top, LANES) * factor
    with when(sum_lanes(broken.value) > 0):
        for row in loop(rows):
            with when((scales[row] < math.inf).equals(False)):
                _erase(space, row)
    for layer in _weighted(space, 1, space.first_head):
        for row in loop(rows):
            deltas, factor = space.matrix(layer.right).row(row), scales[row]
            for at in loop(layer.columns, step=LANES):
                deltas[at] = deltas.vector(at, LANES) * factor
    return sum_lanes(clipped.value)


@traced
def add_patient_gradient(space: Workspace, clip: Value, scale: Value, tally: Array) -> None:
    """Adds `scale` times the clipped PATIENT bank to PENDING. `tally[1]` is 1 if it was clipped."""
    squares = Variable(constant(0, FLOAT))
    for layer in _weighted(space, 1, space.layers):
        gradient = space.matrix(layer.weights, PATIENT).array
        squares.value += dot(gradient, gradient, gradient.size)
    norm = sqrt(squares.value)
    tally[1] = where(norm <= clip, 0, 1).to_float()
    factor = where(norm <= clip, scale, scale * clip / norm)
    with when(norm < math.inf):  # a gradient that is not finite counts as zero
        for layer in _weighted(space, 1, space.layers):
            place = layer.weights
            gradient, total = (space.matrix(place, bank).array for bank in (PATIENT, PENDING))
            for at in loop(total.size, step=LANES):
                total[at] = fma(gradient.vector(at, LANES), factor, total.vector(at, LANES))


def _weighted(space: Workspace, start: Value | int, stop: Value) -> Iterator[Layer]:
    """The layers of this range that have weights."""
    for number in loop(stop, start):
        layer = space.layer(number)
        with when(layer.rows > 0):
            yield layer


def _squared_norms(space: Workspace, top: Value) -> Value:
    """Those of a vector's worth of rows' gradients.

    A row's gradient at a layer is an outer product, so the norms of its factors multiply.
    """

    def squared(place: Place, count: Value) -> Value:
        return row_dots(space.matrix(place).row, space.matrix(place).row, top, count)

    squares, delta = zeros(), space.per_row(DELTAS).vector(top, LANES)
    for head in _weighted(space, space.first_head, space.heads_end):
        squares.value += squared(head.right, head.columns) * delta * delta
    for layer in _weighted(space, 1, space.first_head):
        squares.value += squared(layer.left, layer.rows) * squared(layer.right, layer.columns)
    for intercepts in _weighted(space, space.heads_end, space.layers):
        for each in loop(intercepts.width):
            own = space.matrix(intercepts.deltas).row(each).vector(top, LANES)
            squares.value = fma(own, own, squares.value)
    return squares.value


def _erase(space: Workspace, row: Value) -> None:
    """A row whose gradient is not finite counts as zero. Scaling it by zero would give NaN."""
    zero = constant(0, FLOAT)
    space.per_row(ROW_SCALES)[row] = space.per_row(LOSSES)[row] = zero
    for layer in _weighted(space, 1, space.heads_end):
        for place in (layer.left, layer.right):
            for at in loop(place.stride):
                space.matrix(place).row(row)[at] = zero
