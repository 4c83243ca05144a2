"""A user's loss as a table, which the kernel can read where it cannot run torch.

A row's loss must be, for each label, a function of one number: the logit of a binary label, or the
cross-entropy of classes. Each function is tabulated with its slope, densely near zero and ever more
thinly towards infinity, and read by linear interpolation. The table has a row of losses for each
label, and then a row of slopes for each.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from fedcvr_ray.arrays import Floats
from fedcvr_ray.errors import InputError
from fedcvr_ray.streams import stream

HALF, SPREAD = 4096, 8.0
"""A number x lies at position HALF * (1 + x / (SPREAD + |x|)) of a row of the table."""
POINTS = 2 * HALF + 1
_SURELY_REACHED = 15.0
_SMALLEST_CROSS_ENTROPY = 1e-6
_TRIES_FOR_A_CLASS = 32
OwnLoss = Callable[[Any, Any], Any]
"""A strategy's loss for each row, from torch tensors of outputs and labels."""


def _grid() -> np.ndarray:
    shares = np.clip(np.arange(POINTS) / HALF - 1, 0.5 / HALF - 1, 1 - 0.5 / HALF)
    return SPREAD * shares / (1 - np.abs(shares))


def tabulate(loss: OwnLoss, positive_weight: float, name: str) -> Floats:
    """For a binary label. `name` is that of the strategy, for errors."""
    logits, labels = np.tile(_grid(), 2), np.repeat([0.0, 1.0], POINTS)
    table = np.array(_evaluated(loss, logits, labels, name))
    some = slice(HALF, POINTS + 2 * HALF // 3, 7)
    again = _evaluated(loss, logits[some], labels[some], name, seed=1)
    if not np.allclose(again, table[:, some], equal_nan=True):
        raise InputError(
            f"{name}: a row's loss depends on the other rows of its batch, or on chance. "
            "Compute each from its own logit and label alone."
        )
    table = _made_finite(table.reshape(4, POINTS), "logit", name)
    table[1::2] *= positive_weight
    return table.astype(np.float32)


def tabulate_classes(loss: OwnLoss, classes: int, name: str) -> Floats:
    """For a loss that depends only on a row's class, and on the probability that this is given."""
    entropies = np.maximum(np.abs(_grid()), _SMALLEST_CROSS_ENTROPY)
    misses = -np.expm1(-entropies)
    table = np.empty((2, classes, POINTS))
    for own in range(classes):
        logits = np.tile((np.log(misses / (classes - 1)))[:, None], classes)
        logits[:, own] = -entropies
        losses, gradients = _evaluated(loss, logits, np.full(POINTS, own), name)
        table[:, own] = losses, gradients[:, own] / -misses
    found = _made_finite(table.reshape(-1, POINTS), "cross-entropy", name).astype(np.float32)
    _check_classes(loss, found, name)
    return found


def _check_classes(loss: OwnLoss, table: Floats, name: str) -> None:
    """The table was made from even logits, so it is tried on uneven ones."""
    classes, rng = len(table) // 2, stream(0, "tried logits")
    labels = np.arange(classes).repeat(_TRIES_FOR_A_CLASS)
    right = np.eye(classes)[labels]
    logits = rng.normal(0, 2, right.shape) + right * rng.uniform(0, 8, (len(labels), 1))
    chances = np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)
    losses, slopes = look_up(table, -np.log(chances[right > 0]), labels)
    expected = np.c_[losses, slopes[:, None] * (chances - right)]
    found = np.column_stack(_evaluated(loss, logits, labels, name, seed=1))
    agree = np.isclose(found, expected, 1e-2, 1e-3 * np.abs(expected).mean()).all(axis=1)
    # A kink is rounded off, so a row that lies at one may differ.
    if agree.reshape(classes, -1).mean(axis=1).min() < 0.8:
        raise InputError(
            f"{name}: for classes, a row's loss must depend only on its label and on the "
            "probability that the softmax gives that label, as a focal or a class-weighted loss "
            "does. Write it in that form, or remove loss()."
        )


def _evaluated(
    loss: OwnLoss, logits: np.ndarray, labels: np.ndarray, name: str, seed: int = 0
) -> tuple[np.ndarray, np.ndarray]:
    """Each row's loss, and its gradient at the logits."""
    import torch

    from fedcvr_ray.training.torch_state import isolated

    with isolated(seed):
        given = torch.tensor(logits, requires_grad=True)
        losses = loss(given, torch.tensor(labels))
        if not (getattr(losses, "requires_grad", False) and losses.shape == labels.shape):
            raise InputError(
                f"{name}: loss() must return a tensor with one loss for each row, computed "
                'from the logits. Give torch\'s losses reduction="none".'
            )
        (gradients,) = torch.autograd.grad(losses.sum(), given)
    return losses.detach().double().numpy(), gradients.numpy()


def _made_finite(table: np.ndarray, argument: str, name: str) -> np.ndarray:
    """Formulas overflow far out, where the nearest finite value will do."""
    grid = _grid()
    for row in table:
        finite = np.abs(row) < 1e30
        if not finite[np.abs(grid) < _SURELY_REACHED].all():
            at = min(grid[~finite][::-1], key=abs)
            raise InputError(
                f"{name}: loss() or its gradient is not finite at a {argument} of {at:.3g}. "
                "Make both finite for every logit."
            )
        row[~finite] = np.interp(grid[~finite], grid[finite], row[finite])
    return table


def look_up(table: Floats, arguments: Floats, labels: np.ndarray) -> tuple[Floats, Floats]:
    """Each row's loss and its slope."""
    with np.errstate(invalid="ignore"):
        positions = HALF * (1 + arguments / (SPREAD + np.abs(arguments, dtype=np.float64)))
    at, own = np.nan_to_num(positions).clip(0, POINTS - 2).astype(np.int64), labels.astype(np.int64)
    loss, slope = (
        (rows[own, at] + (positions - at) * (rows[own, at + 1] - rows[own, at])).astype(np.float32)
        for rows in np.split(table, 2)
    )
    return loss, slope
