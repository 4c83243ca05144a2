"""The forward and backward passes over one block of rows, as traced code."""

from collections.abc import Callable
from functools import reduce
from operator import or_
from typing import Any

from fedcvr_ray.simd.flow import loop, when
from fedcvr_ray.simd.memory import Array
from fedcvr_ray.simd.target import LANES
from fedcvr_ray.simd.tracing import call_apart
from fedcvr_ray.simd.values import FLOAT, Value, constant
from fedcvr_ray.training.kernel import layers
from fedcvr_ray.training.kernel.layers import Visit
from fedcvr_ray.training.kernel.workspace import Workspace
from fedcvr_ray.training.program import Kind

Code = dict[Callable[[Visit], None], list[Kind]]
_FORWARD: Code = {
    layers.linear: [Kind.LINEAR],
    layers.head: [Kind.HEAD],
    layers.norm: [Kind.NORM],
    layers.activation: [Kind.ACTIVATION],
    layers.join: [Kind.SUM, Kind.CONCATENATION],
    layers.output: [Kind.OUTPUT],
    layers.outputs: [Kind.OUTPUTS],
}
_BACKWARD: Code = {
    layers.linear_backward: [Kind.LINEAR, Kind.HEAD],
    layers.norm_backward: [Kind.NORM],
    layers.activation_backward: [Kind.ACTIVATION],
    layers.join_backward: [Kind.SUM, Kind.CONCATENATION],
    layers.output_backward: [Kind.OUTPUT],
    layers.outputs_backward: [Kind.OUTPUTS],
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


def backward(space: Workspace, bank: Value, rows: Value) -> None:
    """From the deltas at the logits to those of every layer."""
    for later in loop(space.layers, start=1):
        number = space.layers - later
        with when(space.layer(number).learns > 0):
            _run(_BACKWARD, space, bank, rows, number, True)
