"""The logits of many weight vectors on the same rows."""

import numpy as np

from fedcvr_ray.arrays import Floats
from fedcvr_ray.compiled import jit
from fedcvr_ray.training.inputs import check_shape, frozen
from fedcvr_ray.training.kernel.banks import load_bank
from fedcvr_ray.training.kernel.passes import copy_row, forward
from fedcvr_ray.training.kernel.workspace import LOGITS, START, Workspace, allocate
from fedcvr_ray.training.program import Program
from fedcvr_ray.training.simd.flow import loop
from fedcvr_ray.training.simd.memory import Array, Matrix
from fedcvr_ray.training.simd.tracing import traced

_BLOCK_ROWS = 48


def logits(program: Program, weights: Floats, features: Floats) -> Floats:
    check_shape("weights", weights, len(weights), program.size)
    check_shape("features", features, len(features), program.features)
    result = np.empty((len(weights), len(features)), np.float32)
    space = allocate(program, _BLOCK_ROWS)
    _score(space, frozen(weights, np.float32), frozen(features, np.float32), result)
    return result


@traced
def _score_block(space: Workspace, features: Matrix, result: Array) -> None:
    inputs = space.matrix(space.layer(0).values)
    for row in loop(result.size):
        copy_row(features.row(row), inputs.row(row))
    forward(space, START, result.size, training=False)
    for row in loop(result.size):
        result[row] = space.per_row(LOGITS)[row]


@jit(_nrt=False)
def _score(space: Workspace, weights: Floats, features: Floats, result: Floats) -> None:
    for number in range(len(weights)):
        load_bank(space, START, weights[number])
        for start in range(0, len(features), space.block_rows):
            stop = start + space.block_rows
            _score_block(space, features[start:stop], result[number][start:stop])
