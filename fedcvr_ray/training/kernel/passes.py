"""The forward and backward passes over one block of rows, as traced code."""

from functools import partial
from typing import Any, NamedTuple

from fedcvr_ray.training.kernel.workspace import LABELS, LOGITS, LOSSES, ROW_KEYS, Workspace
from fedcvr_ray.training.loss_table import HALF, LOSS, POINTS, SLOPE, SPREAD
from fedcvr_ray.training.simd.elementary import exp, log
from fedcvr_ray.training.simd.flow import Variable, loop, when
from fedcvr_ray.training.simd.memory import Array, Matrix
from fedcvr_ray.training.simd.products import dot, multiply, transpose
from fedcvr_ray.training.simd.target import LANES
from fedcvr_ray.training.simd.values import FLOAT, WORD, Value, constant, fma, lane_numbers, where

_GOLDEN = 0x9E3779B9
_SATURATED = 40.0  # beyond this logit, gradients would only become slow subnormal numbers


class Dropout(NamedTuple):
    """A unit is dropped if its hash, a 32-bit word, is below `cut`; the rest grow by `gain`."""

    cut: Any
    gain: Any


def _scramble(word: Value) -> Value:
    """The lowbias32 hash, less its last shift, which changes only the low bits."""
    word = (word ^ word >> 16) * 0x7FEB352D
    return (word ^ word >> 15) * 0x846CA68B


def row_key(step_key: Value, position: Value) -> Value:
    """What a row's dropout masks come from: its place in the client, never in the batch.

    Otherwise one row would shift the masks of the others, and change more than its own gradient.
    """
    return _scramble(step_key.to_word() + position.to_word() * _GOLDEN).bits_as(FLOAT)


def copy_row(source: Array, target: Array) -> None:
    for at in loop(source.size, step=LANES):
        target[at] = source.read_up_to_end(at, LANES)
    target[source.size] = constant(1, FLOAT)


def _fill_column(matrix: Matrix, rows: Value, column: Value, number: float) -> None:
    for row in loop(rows):
        matrix.row(row)[column] = constant(number, FLOAT)


def forward(space: Workspace, bank: Any, rows: Value, dropout: Dropout | None) -> None:
    """From the first layer's activations to the logits."""
    keys = space.per_row(ROW_KEYS)

    def activate(number: Value, outputs: Matrix, row: Value, column: Value, sums: Value) -> None:
        active = Variable(where(sums <= 0, 0, sums))
        if dropout:
            with when(dropout.cut > 0):
                first_unit = keys[row].bits_as(WORD) + (number * _GOLDEN + column).to_word()
                dropped = _scramble(first_unit + lane_numbers(sums.lanes)) < dropout.cut.to_word()
                active.value = where(dropped, 0, active.value * dropout.gain)
        outputs.row(row)[column] = active.value

    for number in loop(space.layers - 1):
        layer = space.layer(number)
        inputs, weights = space.matrix(layer.activations), space.matrix(layer.weights, bank)
        outputs = space.matrix(space.layer(number + 1).activations)
        shape = rows, layer.rows, layer.columns
        multiply(inputs, weights, shape, partial(activate, number, outputs))
        _fill_column(outputs, rows, layer.outputs, 1)
    head = space.head
    inputs, weights = space.matrix(head.activations), space.matrix(head.weights, bank)
    for row in loop(rows):
        space.per_row(LOGITS)[row] = dot(inputs.row(row), weights.row(0), head.columns)


def cross_entropy(space: Workspace, rows: Value, positive_weight: Value, scale: Value) -> None:
    """Each row's loss, and `scale` times its gradient at the logit."""
    deltas = space.matrix(space.head.deltas).array
    for at in loop(rows, step=LANES):
        logit, label = (space.per_row(name).vector(at, LANES) for name in (LOGITS, LABELS))
        positive, negative, above = label * positive_weight, 1 - label, logit > 0
        odds = exp(-where(abs(logit) > _SATURATED, _SATURATED, abs(logit)))
        likely = 1 / (1 + odds)
        risk, safety = where(above, likely, odds * likely), where(above, odds * likely, likely)
        deltas[at] = (negative * risk - positive * safety) * scale
        wrong_side = where(above, negative, positive) * abs(logit)
        space.per_row(LOSSES)[at] = (positive + negative) * log(1 + odds) + wrong_side


def tabulated_loss(space: Workspace, rows: Value, table: Matrix, scale: Value) -> None:
    """As `cross_entropy`, for a loss from `loss_table`."""
    for row in loop(rows):
        logit, label = space.per_row(LOGITS)[row], where(space.per_row(LABELS)[row] > 0, 1, 0)
        position = (logit / (abs(logit) + SPREAD) + 1) * HALF
        last = constant(POINTS - 2, FLOAT)
        # A NaN fails both comparisons, so it reads entry 0 and still makes the result NaN.
        at = where(position < last, position, where(position > 0, last, 0))
        index = at.to_index()
        loss, slope = (
            fma(values[index + 1] - values[index], position - index.to_float(), values[index])
            for values in (table.row(label + LOSS), table.row(label + SLOPE))
        )
        space.per_row(LOSSES)[row] = loss
        space.matrix(space.head.deltas).array[row] = slope * scale


def backward(space: Workspace, bank: Value, rows: Value, dropout: Dropout) -> None:
    """From the head's deltas to those of every other layer."""

    def gate(activations: Matrix, deltas: Matrix, row: Value, column: Value, sums: Value) -> None:
        active = activations.row(row).vector(column, sums.lanes) > 0
        deltas.row(row)[column] = where(active, sums * dropout.gain, 0)

    for above in loop(space.layers - 1):
        number = space.layers - 1 - above
        layer = space.layer(number)
        weights = space.matrix(layer.weights, bank)
        with when(above > 0):  # the head is kept transposed
            transpose(weights, space.matrix(layer.transposed), layer.inputs, layer.outputs)
        transposed = space.matrix(
            layer.transposed.unless(above.equals(0), layer.weights), where(above > 0, 0, bank)
        )
        below = space.matrix(space.layer(number - 1).deltas)
        finish = partial(gate, space.matrix(layer.activations), below)
        shape = rows, layer.outputs, layer.inputs
        multiply(space.matrix(layer.deltas), transposed, shape, finish)
        _fill_column(below, rows, layer.inputs, 0)  # the constant input is no unit
