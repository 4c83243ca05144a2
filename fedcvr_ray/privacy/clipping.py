"""Clipping of whole updates."""

import math

import numpy as np

from fedcvr_ray.arrays import Floats
from fedcvr_ray.compiled import jit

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
def clip_updates(rows: Floats, clip: float) -> int:
    """Scales each row down to norm `clip` in place, and zeroes any that is not finite.

    Returns how many were scaled.
    """
    clipped = 0
    size = rows.shape[1]
    for k in range(rows.shape[0]):
        row = rows[k]
        norm = _norm(row)
        if not np.isfinite(norm):
            row[:] = 0
        elif norm > clip:
            clipped += 1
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
