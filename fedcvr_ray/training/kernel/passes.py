"""The forward and backward passes over one block of rows, as traced code."""

from collections.abc import Callable
from functools import reduce
from operator import or_
from typing import Any

from fedcvr_ray.training.kernel import layers
from fedcvr_ray.training.kernel.activations import decay
from fedcvr_ray.training.kernel.layers import Visit
from fedcvr_ray.training.kernel.workspace import DELTAS, LABELS, LOGITS, LOSSES, Workspace
from fedcvr_ray.training.loss_table import HALF, LOSS, POINTS, SLOPE, SPREAD
from fedcvr_ray.training.program import Kind
from fedcvr_ray.training.simd.elementary import log
from fedcvr_ray.training.simd.flow import loop, when
from fedcvr_ray.training.simd.memory import Array, Matrix
from fedcvr_ray.training.simd.target import LANES
from fedcvr_ray.training.simd.tracing import call_apart
from fedcvr_ray.training.simd.values import FLOAT, Value, constant, fma, where

Code = dict[Callable[[Visit], None], list[Kind]]
_FORWARD: Code = {
    layers.linear: [Kind.LINEAR],
    layers.head: [Kind.HEAD],
    layers.norm: [Kind.NORM],
    layers.activation: [Kind.ACTIVATION],
    layers.join: [Kind.SUM, Kind.CONCATENATION],
    layers.output: [Kind.OUTPUT],
}
_BACKWARD: Code = {
    layers.linear_backward: [Kind.LINEAR, Kind.HEAD],
    layers.norm_backward: [Kind.NORM],
    layers.activation_backward: [Kind.ACTIVATION],
    layers.join_backward: [Kind.SUM, Kind.CONCATENATION],
    layers.output_backward: [Kind.OUTPUT],
}


def copy_row(source: Array, target: Array) -> None:
    for at in loop(source.size, step=LANES):
        target[at] = source.read_up_to_end(at, LANES)
    target[source.size] = constant(1, FLOAT)


def _run(
    code: Code, space: Workspace, bank: Any, rows: Value, number: Value, training: bool
) -> None:
    kind = space.layer(number).kind
    for function, kinds in code.items():
        with when(reduce(or_, map(kind.equals, kinds))):
            call_apart(function, Visit(space, space.layer(number), bank, rows, number, training))


def forward(space: Workspace, bank: Any, rows: Value, training: bool) -> None:
    """From the input's values to the logits. Without `training`, there is no dropout."""
    for number in loop(space.layers, start=1):
        _run(_FORWARD, space, bank, rows, number, training)
        layer = space.layer(number)
        with when(number < space.first_head):
            for row in loop(rows):
                space.matrix(layer.values).row(row)[layer.width] = layer.ending


def cross_entropy(space: Workspace, rows: Value, positive_weight: Value, scale: Value) -> None:
    """Each row's loss, and `scale` times its gradient at the logit."""
    deltas = space.per_row(DELTAS)
    for at in loop(rows, step=LANES):
        logit, label = (space.per_row(name).vector(at, LANES) for name in (LOGITS, LABELS))
        positive, negative, above = label * positive_weight, 1 - label, logit > 0
        odds = decay(logit)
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
        space.per_row(DELTAS)[row] = slope * scale


def backward(space: Workspace, bank: Value, rows: Value) -> None:
    """From the deltas at the logits to those of every layer."""
    for later in loop(space.layers, start=1):
        number = space.layers - later
        with when(space.layer(number).learns > 0):
            _run(_BACKWARD, space, bank, rows, number, True)
