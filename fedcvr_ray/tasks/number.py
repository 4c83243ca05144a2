"""A number: one output, and half the squared error of the scaled label."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from fedcvr_ray.arrays import Doubles, Floats, Integers, Table
from fedcvr_ray.tasks.base import BOOSTING, Outputs, Task
from fedcvr_ray.training.objective import Loss, Objective

if TYPE_CHECKING:
    from fedcvr_ray.evaluation.evaluator import Evaluator

_REACH = 4.0
"""The opening round counts a label further than this many scales from the centre as this far."""


@dataclass(frozen=True)
class Number(Task):
    """See `Task`."""

    noun = "a number"
    loss_name = "mean squared error"
    report_metric, search_metric = "r2", "mse"
    curvature = 1.0

    @property
    def objective(self) -> Objective:
        return Objective(Loss.SQUARED)

    def evaluator_class(self) -> "type[Evaluator]":
        from fedcvr_ray.evaluation.numbers import NumberEvaluator

        return NumberEvaluator

    def cells(self, labels: Floats) -> Floats:
        high = (1 + labels.clip(-_REACH, _REACH) / _REACH) / 2
        return np.column_stack([1 - high, high])

    def intercepts_from(self, shares: Doubles, noise: float) -> Doubles:
        """The centre is already a good guess, so a noisy mean is drawn towards it."""
        low, high = shares
        return np.array([_REACH * (high - low) / (1 + 2 * (_REACH * noise) ** 2)])

    def predicted(self, outputs: Floats, threshold: float | None) -> Table:
        return {"predicted": self._in_own_units(outputs)}

    def observed(self, labels: Floats) -> Table:
        # Float32 holds about seven digits, and rounding to them gives back a value such as 151.
        digits = 6 - int(np.ceil(np.log10(self.label.scale * np.abs(labels).max(initial=1))))
        return {"label": self._in_own_units(labels).round(digits)}

    def _in_own_units(self, scaled: Floats) -> Doubles:
        return self.label.centre + self.label.scale * scaled.astype(np.float64)

    def flipped(self, labels: Floats) -> Floats:
        return -labels

    def row_losses(self, outputs: Floats, labels: Floats) -> Doubles:
        return (self._in_own_units(outputs) - self._in_own_units(labels)) ** 2

    def row_classes(self, labels: Floats) -> Integers:
        return np.zeros(len(labels), np.int64)

    def linear_fit(self, features: Floats, labels: Floats, penalty: float) -> Doubles:
        centre = features.mean(axis=0, dtype=np.float64)
        rows = features - centre
        weights = np.linalg.solve(rows.T @ rows + penalty * np.eye(len(centre)), labels @ rows)
        return np.append(weights, labels.mean(dtype=np.float64) - centre @ weights)

    def boosted(self, features: Floats, labels: Floats, seed: int) -> Outputs:
        from sklearn.ensemble import HistGradientBoostingRegressor

        trees = HistGradientBoostingRegressor(**BOOSTING, random_state=seed).fit(features, labels)
        return trees.predict
