"""An event that happens or not: one logit, cross-entropy, and metrics of the predicted risks."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from fedcvr_ray.arrays import Doubles, Floats, Table
from fedcvr_ray.evaluation.risk import risks
from fedcvr_ray.settings import Settings
from fedcvr_ray.tasks.base import NEEDS_CLASSES, Task
from fedcvr_ray.tasks.ridge import ridge_logistic
from fedcvr_ray.training.loss_table import OwnLoss, tabulate
from fedcvr_ray.training.objective import BINARY, Objective

if TYPE_CHECKING:
    from fedcvr_ray.evaluation.evaluator import Evaluator


@dataclass(frozen=True)
class Binary(Task):
    """See `Task`."""

    noun = "binary"
    loss_name = "Brier score"
    curvature = 0.25
    linear_name, linear_init = "logistic", "xavier"  # as in the paper
    allowed = tuple(NEEDS_CLASSES)

    @property
    def objective(self) -> Objective:
        return BINARY

    def loss_table(self, loss: OwnLoss, settings: Settings) -> Floats:
        return tabulate(loss, settings.positive_weight, settings.strategy)

    def evaluator_class(self) -> "type[Evaluator]":
        from fedcvr_ray.evaluation.evaluator import Evaluator

        return Evaluator

    def opening_rows(self, labels: Floats, counting: float) -> tuple[Floats, Floats]:
        """The intercept's step is the prevalence less a half, and the one input counts the labels.

        The input has the residual's sign, so its gradient is the same for every labelled row.
        """
        return (counting * (2 * labels[:, None] - 1)).astype(np.float32), labels

    def first_intercepts(
        self, step: Doubles, noise: float, counting: float, settings: Settings
    ) -> Doubles:
        counted, shift = step * math.hypot(counting, 1)
        if counting:
            # Most files have all their labels, so only a shortfall beyond the noise is believed.
            shift /= min(max((counted + 2 * noise) / (counting / 2), 0.05), 1)
        prevalence = min(max(0.5 + float(shift), 0.02), 0.98)
        # A model that tells patients apart needs an intercept beyond the prevalence's logit.
        logit = 1.1 * math.log(prevalence / (1 - prevalence))
        return np.array([logit + math.log(settings.positive_weight)])

    def predicted(self, outputs: Floats, threshold: float | None) -> Table:
        risk = risks(outputs)
        flagged = (risk >= (threshold or 0.5)).astype(int)
        return {"risk": risk, "predicted": flagged, "logit": outputs.astype(np.float64)}

    def observed(self, labels: Floats) -> Table:
        return {"label": labels.astype(int)}

    def flipped(self, labels: Floats) -> Floats:
        return 1 - labels

    def row_losses(self, outputs: Floats, labels: Floats) -> Doubles:
        return (risks(outputs) - labels) ** 2

    def linear_fit(self, features: Floats, labels: Floats, penalty: float) -> Doubles:
        return ridge_logistic(features, labels, penalty)
