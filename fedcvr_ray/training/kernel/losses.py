"""Each row's loss and its gradient at the outputs, as traced code. A vector holds several rows."""

from collections.abc import Callable

from fedcvr_ray.simd.elementary import log
from fedcvr_ray.simd.flow import Variable, loop, zeros
from fedcvr_ray.simd.memory import Matrix
from fedcvr_ray.simd.target import LANES
from fedcvr_ray.simd.values import (
    FLOAT,
    Value,
    constant,
    fma,
    lane_numbers,
    sum_lanes,
    where,
)
from fedcvr_ray.training.kernel.activations import decay
from fedcvr_ray.training.kernel.workspace import (
    DELTAS,
    LABELS,
    LOGITS,
    LOSSES,
    ROW_SCALES,
    Workspace,
)
from fedcvr_ray.training.loss_table import HALF, POINTS, SPREAD
from fedcvr_ray.training.objective import Loss


def _binary(logit: Value, positive: Value, negative: Value) -> tuple[Value, Value]:
    """The cross-entropy and its slope, given the weight of each outcome."""
    above, odds = logit > 0, decay(logit)
    likely = 1 / (1 + odds)
    risk, safety = where(above, likely, odds * likely), where(above, odds * likely, likely)
    wrong_side = where(above, negative, positive) * abs(logit)
    return (positive + negative) * log(1 + odds) + wrong_side, negative * risk - positive * safety


def cross_entropy(space: Workspace, rows: Value, positive_weight: Value, scale: Value) -> None:
    """Each row's loss, and `scale` times its gradient at the logit."""
    for at in loop(rows, step=LANES):
        logit, label = _vectors(space, at, LOGITS, LABELS)
        loss, slope = _binary(logit, label * positive_weight, 1 - label)
        space.per_row(LOSSES)[at], space.per_row(DELTAS)[at] = loss, slope * scale


def _look_up(table: Matrix, labels: Value | int, label: Value, argument: Value) -> list[Value]:
    """The loss and its slope, from a table of `loss_table` for so many `labels`."""
    position = (argument / (abs(argument) + SPREAD) + 1) * HALF
    last = constant(POINTS - 2, FLOAT)
    # A NaN fails both comparisons, so it reads entry 0 and still makes the result NaN.
    index = where(position < last, position, where(position > 0, last, 0)).to_index()
    return [
        fma(values[index + 1] - values[index], position - index.to_float(), values[index])
        for values in (table.row(label), table.row(label + labels))
    ]


def tabulated_loss(space: Workspace, rows: Value, table: Matrix, scale: Value) -> None:
    """As `cross_entropy`, for a user's loss."""
    for row in loop(rows):
        label = where(space.per_row(LABELS)[row] > 0, 1, 0)
        loss, slope = _look_up(table, 2, label, space.per_row(LOGITS)[row])
        space.per_row(LOSSES)[row], space.per_row(DELTAS)[row] = loss, slope * scale


def tabulated_classes(space: Workspace, rows: Value, table: Matrix) -> None:
    """Turns the softmax's cross-entropy into a user's function of it, by the chain rule."""
    layer = space.last_layer()
    for row in loop(rows):
        label, losses = space.per_row(LABELS)[row].to_index(), space.per_row(LOSSES)
        losses[row], slope = _look_up(table, layer.width, label, losses[row])
        for each in loop(layer.width):
            space.matrix(layer.deltas).row(each)[row] *= slope


def _vectors(space: Workspace, at: Value, *names: int) -> list[Value]:
    return [space.per_row(name).vector(at, LANES) for name in names]


def _squared_error(space: Workspace, _bank: Value, rows: Value) -> None:
    for at in loop(rows, step=LANES):
        output, label, scale = _vectors(space, at, LOGITS, LABELS, ROW_SCALES)
        error = output - label
        space.per_row(LOSSES)[at], space.per_row(DELTAS)[at] = error * error * 0.5, error * scale


def _softmax(space: Workspace, _bank: Value, rows: Value) -> None:
    layer = space.last_layer()
    logits, deltas = space.matrix(layer.values), space.matrix(layer.deltas)
    for at in loop(rows, step=LANES):
        label, scale = _vectors(space, at, LABELS, ROW_SCALES)
        highest, own, total = Variable(logits.row(0).vector(at, LANES)), zeros(), zeros()
        for each in loop(layer.width):
            logit = logits.row(each).vector(at, LANES)
            highest.value = where(logit > highest.value, logit, highest.value)
            own.value = where(label.equals(each.to_float()), logit, own.value)
        for each in loop(layer.width):
            deltas.row(each)[at] = odds = decay(logits.row(each).vector(at, LANES) - highest.value)
            total.value += odds
        space.per_row(LOSSES)[at] = log(total.value) + (highest.value - own.value)
        share = scale / total.value
        for each in loop(layer.width):
            observed = where(label.equals(each.to_float()), scale, 0)
            deltas.row(each)[at] = deltas.row(each).vector(at, LANES) * share - observed


def _hazards(space: Workspace, bank: Value, rows: Value) -> None:
    layer = space.last_layer()
    intercepts, deltas = space.matrix(layer.weights, bank).row(0), space.matrix(layer.deltas)
    for at in loop(rows, step=LANES):
        score, label, scale = _vectors(space, at, LOGITS, LABELS, ROW_SCALES)
        losses, slopes = zeros(), zeros()
        for each in loop(layer.width):
            start, end = space.times[each], space.times[each + 1]
            passed = (abs(label) - start) * (1 / (end - start))
            event = where((label > start) & (label <= end), 1, constant(0, FLOAT))
            survived = where(passed > 1, 1, where(passed > 0, passed, 0))
            loss, slope = _binary(score + intercepts[each], event, survived * (1 - event))
            deltas.row(each)[at] = slope * scale
            losses.value, slopes.value = losses.value + loss, slopes.value + slope
        space.per_row(LOSSES)[at], space.per_row(DELTAS)[at] = losses.value, slopes.value * scale


OTHER_LOSSES: dict[Loss, Callable[[Workspace, Value, Value], None]] = {
    Loss.SQUARED: _squared_error,
    Loss.SOFTMAX: _softmax,
    Loss.HAZARDS: _hazards,
}
"""Each takes the weights' bank and the rows, and scales a row's gradient by its ROW_SCALES."""


def sum_intercepts(space: Workspace, rows: Value, clipped: Value) -> None:
    """Makes the block's gradient at the intercepts the one row of their layer's `right`."""
    layer = space.last_layer()
    space.matrix(layer.left).row(0)[0] = constant(1, FLOAT)
    for each in loop(layer.width):
        deltas, total = space.matrix(layer.deltas).row(each), zeros()
        for at in loop(rows, step=LANES):
            factor = where(clipped, space.per_row(ROW_SCALES).vector(at, LANES), 1)
            used = (lane_numbers(LANES) < (rows - at).to_word()) & (factor > 0)
            total.value += where(used, deltas.vector(at, LANES) * factor, 0)
        space.matrix(layer.right).row(0)[each] = sum_lanes(total.value)
