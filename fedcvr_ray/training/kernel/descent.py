"""The weights' gradient and the optimiser's step, fused so that the gradient is never stored."""

import math
from functools import partial
from typing import Any, NamedTuple

from fedcvr_ray.compiled import jit
from fedcvr_ray.simd.flow import Variable, either, loop, when
from fedcvr_ray.simd.products import multiply
from fedcvr_ray.simd.values import FLOAT, Value, constant, fma, sqrt, where
from fedcvr_ray.training.kernel.workspace import (
    FIRST_MOMENTS,
    SECOND_MOMENTS,
    START,
    WEIGHTS,
    Place,
    Workspace,
)
from fedcvr_ray.training.plan import BETA1, BETA2, EPSILON

NO_BANK = -1
_TINY = 1e-30  # an idle unit's moments would decay to subnormal numbers, which many CPUs crawl on


class Descent(NamedTuple):
    """What to do with the gradient of one block."""

    source: Any
    """The bank with the current weights: START on a client's first step, then WEIGHTS."""
    addend: Any
    """The bank to add to the gradient (a linear term, noise, earlier blocks), or NO_BANK."""
    ends_batch: Any
    target: Any
    """The bank that keeps the gradient so far, unless the batch ends."""
    adam: Any
    momentum: Any
    pull: Any
    rate: Any
    epsilon: Any


@jit(_nrt=False)
def adam_constants(lr: float, beta1_power: float, beta2_power: float) -> tuple[float, float]:
    """Adam's rate and epsilon, with the bias corrections and both (1 - beta) folded in."""
    root = math.sqrt((1 - beta2_power) / (1 - BETA2))
    return lr * root * (1 - BETA1) / (1 - beta1_power), EPSILON * root


def descend(space: Workspace, rows: Value, descent: Descent) -> None:
    for number in loop(space.layers, start=1):
        layer = space.layer(number)
        left, right = space.matrix(layer.left), space.matrix(layer.right)
        finish = partial(_apply, space, layer.weights, descent)
        depth = where(number < space.heads_end, rows, 1)  # The intercepts' rows are summed already.
        multiply(left.T, right, (layer.rows, depth, layer.columns), finish)


def _apply(
    space: Workspace, place: Place, descent: Descent, row: Value, column: Value, sums: Value
) -> None:
    def read(bank: Any) -> Value:
        return space.matrix(place, bank).row(row).vector(column, sums.lanes)

    def write(bank: Any, value: Value) -> None:
        space.matrix(place, bank).row(row)[column] = value

    def adam(gradient: Value) -> Value:
        first, second = (Variable(constant(0, FLOAT, sums.lanes)) for _ in range(2))
        with when(descent.source.equals(WEIGHTS)):  # so a new client needs no reset
            first.value, second.value = read(FIRST_MOMENTS), read(SECOND_MOMENTS)
        mean = fma(first.value, BETA1, gradient)
        square = fma(second.value, BETA2, fma(gradient, gradient, _TINY))
        write(FIRST_MOMENTS, where(abs(mean) < _TINY, 0, mean))
        write(SECOND_MOMENTS, square)
        return mean / (sqrt(square) + descent.epsilon)

    def heavy_ball(gradient: Value) -> Value:
        velocity = Variable(gradient)
        with when(descent.source.equals(WEIGHTS)):
            velocity.value = fma(read(FIRST_MOMENTS), descent.momentum, gradient)
        write(FIRST_MOMENTS, where(abs(velocity.value) < _TINY, 0, velocity.value))
        return velocity.value

    direction = Variable(sums)
    with when(descent.addend > NO_BANK):
        direction.value += read(descent.addend)
    with either(descent.ends_batch) as (step, postpone):
        with postpone:
            write(descent.target, direction.value)
        with step:
            weights = read(descent.source)
            with when(abs(descent.pull) > 0):
                direction.value = fma(weights - read(START), descent.pull, direction.value)
            with when(descent.adam):
                direction.value = adam(direction.value)
            with when(descent.momentum > 0):
                direction.value = heavy_ball(direction.value)
            write(WEIGHTS, fma(direction.value, -descent.rate, weights))
