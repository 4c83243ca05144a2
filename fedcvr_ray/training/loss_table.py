"""A user's loss as a table over the logit, which the kernel can read where it cannot run torch.

With a binary label, a row's loss is one of two functions of its logit. Each is tabulated with its
slope, densely near zero and ever more thinly towards infinity, and read by linear interpolation.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from fedcvr_ray.arrays import Floats
from fedcvr_ray.errors import InputError

HALF, SPREAD = 4096, 8.0
"""A logit x lies at position HALF * (1 + x / (SPREAD + |x|)) of a row of the table."""
POINTS = 2 * HALF + 1
LOSS, SLOPE = 0, 2
"""The first of the two rows, for the labels 0 and 1, that hold each."""
_SURELY_REACHED = 15.0


def _grid() -> np.ndarray:
    shares = np.clip(np.arange(POINTS) / HALF - 1, 0.5 / HALF - 1, 1 - 0.5 / HALF)
    return SPREAD * shares / (1 - np.abs(shares))


def tabulate(loss: Callable[[Any, Any], Any], positive_weight: float, label: str) -> Floats:
    """`loss` takes torch tensors of logits and labels. `label` names it in errors."""
    import torch

    from fedcvr_ray.training.torch_state import isolated

    def evaluated(logits: np.ndarray, labels: np.ndarray, seed: int) -> np.ndarray:
        with isolated(seed):
            given = torch.tensor(logits, requires_grad=True)
            losses = loss(given, torch.tensor(labels))
            if not (getattr(losses, "requires_grad", False) and losses.shape == given.shape):
                raise InputError(
                    f"{label}: loss() must return a tensor with one loss for each row, computed "
                    'from the logits. Give torch\'s losses reduction="none".'
                )
            (slopes,) = torch.autograd.grad(losses.sum(), given)
        return np.array([losses.detach().numpy(), slopes.numpy()], np.float64)

    grid = _grid()
    logits, labels = np.tile(grid, 2), np.repeat([0.0, 1.0], POINTS)
    table, some = evaluated(logits, labels, 0), slice(HALF, POINTS + 2 * HALF // 3, 7)
    if not np.allclose(evaluated(logits[some], labels[some], 1), table[:, some], equal_nan=True):
        raise InputError(
            f"{label}: a row's loss depends on the other rows of its batch, or on chance. "
            "Compute each from its own logit and label alone."
        )
    table = table.reshape(4, POINTS)
    for row in table:
        # Formulas overflow far out, where the nearest finite value will do.
        finite = np.abs(row) < 1e30
        if not finite[np.abs(grid) < _SURELY_REACHED].all():
            at = grid[~finite][np.abs(grid[~finite]).argmin()]
            raise InputError(
                f"{label}: loss() or its gradient is not finite at a logit of {at:.3g}. "
                "Make both finite for every logit."
            )
        row[~finite] = np.interp(grid[~finite], grid[finite], row[finite])
    table[1::2] *= positive_weight
    return table.astype(np.float32)


def look_up(table: Floats, logits: Floats, labels: Floats) -> tuple[Floats, Floats]:
    """Each row's loss and its slope."""
    with np.errstate(invalid="ignore"):
        positions = HALF * (1 + logits / (SPREAD + np.abs(logits, dtype=np.float64)))
    positions += POINTS * (labels > 0)
    loss, slope = (
        np.interp(positions, np.arange(2 * POINTS), pair.ravel()).astype(np.float32)
        for pair in (table[LOSS:SLOPE], table[SLOPE:])
    )
    return loss, slope
