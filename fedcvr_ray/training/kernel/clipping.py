"""DP-SGD's clipping of each patient's gradient."""

import math

from fedcvr_ray.training.kernel.workspace import LOSSES, PATIENT, PENDING, ROW_SCALES, Workspace
from fedcvr_ray.training.simd.flow import Variable, loop, when
from fedcvr_ray.training.simd.memory import Array
from fedcvr_ray.training.simd.products import dot
from fedcvr_ray.training.simd.target import LANES
from fedcvr_ray.training.simd.tracing import traced
from fedcvr_ray.training.simd.values import FLOAT, Value, constant, fma, sqrt, where


def clip_row_gradients(space: Workspace, rows: Value, clip: Value, scale: Value) -> Value:
    """Scale each row's deltas so that its gradient is `scale` times its clipped gradient.

    No gradient is ever formed. Returns the number of rows that were clipped.
    """
    scales, head_deltas = space.per_row(ROW_SCALES), space.matrix(space.head.deltas).array
    _squared_norms(space, rows, scales)
    clipped = Variable(0)
    for row in loop(rows):
        norm = sqrt(scales[row])
        clipped.value += where(norm <= clip, 0, 1)
        scales[row] = where(norm <= clip, scale, scale * clip / norm)
        head_deltas[row] *= scales[row]
        with when((norm < math.inf).equals(False)):
            _erase(space, row)
    for number in loop(space.layers - 1):
        layer = space.layer(number)
        for row in loop(rows):
            deltas, factor = space.matrix(layer.deltas).row(row), scales[row]
            for at in loop(layer.outputs, step=LANES):
                deltas[at] = deltas.vector(at, LANES) * factor
    return clipped.value


@traced
def add_patient_gradient(space: Workspace, clip: Value, scale: Value, tally: Array) -> None:
    """Adds `scale` times the clipped PATIENT bank to PENDING. `tally[1]` is 1 if it was clipped."""
    squares = Variable(constant(0, FLOAT))
    for number in loop(space.layers):
        gradient = space.matrix(space.layer(number).weights, PATIENT).array
        squares.value += dot(gradient, gradient, gradient.size)
    norm = sqrt(squares.value)
    tally[1] = where(norm <= clip, 0, 1).to_float()
    factor = where(norm <= clip, scale, scale * clip / norm)
    with when(norm < math.inf):  # a gradient that is not finite counts as zero
        for number in loop(space.layers):
            place = space.layer(number).weights
            gradient, total = (space.matrix(place, bank).array for bank in (PATIENT, PENDING))
            for at in loop(total.size, step=LANES):
                total[at] = fma(gradient.vector(at, LANES), factor, total.vector(at, LANES))


def _squared_norms(space: Workspace, rows: Value, squares: Array) -> None:
    """A layer's gradient is the outer product of inputs and deltas, so their norms multiply."""
    head = space.head
    for row in loop(rows):
        inputs, delta = space.matrix(head.activations).row(row), space.matrix(head.deltas)[row, 0]
        squares[row] = dot(inputs, inputs, head.columns) * delta * delta
    for number in loop(space.layers - 1):
        layer = space.layer(number)
        for row in loop(rows):
            inputs, deltas = (space.matrix(at).row(row) for at in (layer.activations, layer.deltas))
            squares[row] += dot(inputs, inputs, layer.rows) * dot(deltas, deltas, layer.columns)


def _erase(space: Workspace, row: Value) -> None:
    """A row whose gradient is not finite counts as zero. Scaling it by zero would give NaN."""
    zero = constant(0, FLOAT)
    space.per_row(ROW_SCALES)[row] = space.per_row(LOSSES)[row] = zero
    for number in loop(space.layers):
        layer = space.layer(number)
        for place in (layer.activations, layer.deltas):
            for at in loop(place.stride):
                space.matrix(place).row(row)[at] = zero
