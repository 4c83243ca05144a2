"""What a model's outputs are, and the loss that trains them. Plain data, without numba or torch."""

import math
from enum import IntEnum, auto
from typing import NamedTuple

import numpy as np

from fedcvr_ray.arrays import Floats

_FIRST_RISK = 0.2


class Loss(IntEnum):
    """`datasets.labels` says what a label is under each."""

    BINARY = auto()
    SQUARED = auto()
    """Half the squared error."""
    SOFTMAX = auto()
    HAZARDS = auto()
    """Cross-entropy over the intervals at risk. One cut short by censoring counts by its share."""


class Objective(NamedTuple):
    loss: Loss = Loss.BINARY
    width: int = 1
    """The network's outputs for each row."""
    ends: tuple[float, ...] = ()
    """The intervals' ends. Each interval adds an intercept of its own to the network's output."""

    def first_intercepts(self) -> Floats:
        """Equal hazards that make a usual risk. At zero, nearly everyone would have the event."""
        odds = math.expm1(-math.log1p(-_FIRST_RISK) / max(len(self.ends), 1))
        return np.full(len(self.ends), math.log(odds), np.float32)

    def made_up_labels(self, rows: int) -> Floats:
        labels = np.arange(rows, dtype=np.float32) % max(self.width, 2)
        if self.ends:
            return (2 * labels - 1) * np.linspace(self.ends[-1], 0, rows, False, dtype=np.float32)
        return labels


BINARY = Objective()
