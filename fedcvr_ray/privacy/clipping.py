"""Bounds on influence: clipping whole updates, and weighting rows by the size of their inputs."""

import math

import numpy as np
from numpy.typing import NDArray

from fedcvr_ray.arrays import ClientRows, Doubles, Floats, Integers
from fedcvr_ray.compiled import jit
from fedcvr_ray.training.inputs import frozen

# The factor and each product are rounded to float32. This keeps the norm under the bound anyway.
_MARGIN = 1 - 2.0**-22


@jit(fastmath={"reassoc", "contract"})
def _norm(row: Floats) -> float:
    """In float64, where no float32 can overflow. The order of the sum is fixed at compile time."""
    squares = 0.0
    for i in range(len(row)):
        squares += np.float64(row[i]) * np.float64(row[i])
    return math.sqrt(squares)


@jit
def clip_updates(rows: Floats, clips: Doubles) -> NDArray[np.bool_]:
    """Scales each row down to its own clip in place, and zeroes any that is not finite.

    Returns which were scaled.
    """
    clipped = np.zeros(len(rows), np.bool_)
    size = rows.shape[1]
    for k in range(rows.shape[0]):
        row, clip = rows[k], clips[k]
        norm = _norm(row)
        if not np.isfinite(norm):
            row[:] = 0
        elif norm > clip:
            clipped[k] = True
            factor = _MARGIN * clip / norm
            if factor > 1e-30 and clip > 1e-30:
                narrow = np.float32(factor)
                for i in range(size):
                    row[i] *= narrow
            else:  # too near float32's smallest numbers for the margin to hold
                for i in range(size):
                    scaled = row[i] * factor
                    row[i] = scaled if abs(scaled) > 1e-37 else 0.0
    return clipped


def input_weights(rows: ClientRows, bound: float) -> Floats:
    """A weight for each row that keeps a linear model's gradient, for each patient, within `bound`.

    That gradient is the inputs times a residual of at most 1. Unlike clipping, the weight reads no
    label, so it leaves the fit calibrated.
    """
    visits = np.arange(len(rows.index) + 1) if rows.visits is None else rows.visits
    weights = np.zeros(len(rows.labels), np.float32)
    _weigh(
        frozen(rows.features, np.float32),
        frozen(rows.index, np.int64),
        frozen(visits, np.int64),
        bound,
        weights,
    )
    return weights


@jit
def _weigh(
    features: Floats, index: Integers, visits: Integers, bound: float, weights: Floats
) -> None:
    for patient in range(len(visits) - 1):
        own, total = index[visits[patient] : visits[patient + 1]], 0.0
        for row in own:
            total += math.hypot(_norm(features[row]), 1.0)  # The bias has an input of 1.
        for row in own:
            weights[row] = min(1.0, bound / total)
