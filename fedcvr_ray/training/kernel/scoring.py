"""The logits of many weight vectors on the same rows."""

import numpy as np

from fedcvr_ray.arrays import Floats
from fedcvr_ray.compiled import jit
from fedcvr_ray.simd.flow import loop
from fedcvr_ray.simd.memory import Matrix
from fedcvr_ray.simd.target import LANES
from fedcvr_ray.simd.tracing import traced
from fedcvr_ray.simd.values import Value, where
from fedcvr_ray.training.inputs import check_shape, frozen
from fedcvr_ray.training.kernel.banks import load_bank
from fedcvr_ray.training.kernel.passes import copy_row, forward
from fedcvr_ray.training.kernel.workspace import LOGITS, START, Workspace, allocate
from fedcvr_ray.training.program import Kind, Program

_BLOCK_ROWS = 48


def logits(program: Program, weights: Floats, features: Floats) -> Floats:
    """See `Model.logits`."""
    width, intervals = program.objective.width, len(program.objective.ends)
    check_shape("weights", weights, len(weights), program.size)
    check_shape("features", features, len(features), program.features)
    result = np.empty((len(weights) * width, len(features)), np.float32)
    space = allocate(program, _BLOCK_ROWS)
    _score(space, frozen(weights, np.float32), frozen(features, np.float32), result)
    if intervals:
        return result[:, None] + weights[:, -intervals:, None].astype(np.float32)
    return result if width == 1 else result.reshape(len(weights), width, len(features))


@traced
def _score_block(
    space: Workspace, features: Matrix, result: Matrix, start: Value, rows: Value
) -> None:
    inputs = space.matrix(space.layer(0).values)
    for row in loop(rows):
        copy_row(features.row(start + row), inputs.row(row))
    forward(space, START, rows, training=False)
    last = space.last_layer()
    wide = last.kind.equals(Kind.OUTPUTS)
    first = where(wide, last.values.start, space.row_vectors + LOGITS * space.block_rows)
    for each in loop(where(wide, last.width, 1)):
        source = space.memory.part(first + each * space.block_rows, space.block_rows)
        target = result.row(each).part(start, rows)
        for at in loop(rows, step=LANES):
            target.write_up_to_end(at, source.vector(at, LANES))


@jit(_nrt=False)
def _score(space: Workspace, weights: Floats, features: Floats, result: Floats) -> None:
    for number in range(len(weights)):
        load_bank(space, START, weights[number])
        width = len(result) // len(weights)
        own = result[number * width : (number + 1) * width]
        for start in range(0, len(features), space.block_rows):
            _score_block(space, features, own, start, min(space.block_rows, len(features) - start))
