"""An event that happens or not: one logit, cross-entropy, and metrics of the predicted risks."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from fedcvr_ray.arrays import Doubles, Floats, Integers
from fedcvr_ray.datasets.sites import Dataset
from fedcvr_ray.evaluation.risk import risks
from fedcvr_ray.measures import CALIBRATION, METRICS
from fedcvr_ray.settings import Settings
from fedcvr_ray.tasks.base import OwnLoss
from fedcvr_ray.tasks.ridge import alone_penalty, ridge_logistic
from fedcvr_ray.training.loss_table import tabulate
from fedcvr_ray.training.model import LocalPlan, Model

if TYPE_CHECKING:
    from fedcvr_ray.evaluation.evaluator import Evaluator


@dataclass(frozen=True)
class Binary:
    """See `Task`."""

    metrics: tuple[str, ...] = (*METRICS, *CALIBRATION)
    loss_name: str = "Brier score"

    def plan(self, settings: Settings, loss: OwnLoss | None) -> LocalPlan:
        plan = LocalPlan.from_settings(settings)
        if loss is None:
            return plan
        return replace(plan, loss_table=tabulate(loss, settings.positive_weight, settings.strategy))

    def first_intercept(self, mean_label: float, settings: Settings) -> float:
        """A model that tells patients apart needs an intercept beyond the prevalence's logit."""
        prevalence = min(max(mean_label, 0.02), 0.98)
        return 1.1 * math.log(prevalence / (1 - prevalence)) + math.log(settings.positive_weight)

    def evaluator(
        self, dataset: Dataset, settings: Settings, model: Model, validating: bool
    ) -> "Evaluator":
        from fedcvr_ray.evaluation.evaluator import Evaluator

        return Evaluator(dataset, settings, model, validating)

    def row_losses(self, outputs: Floats, labels: Floats) -> Doubles:
        return (risks(outputs) - labels) ** 2

    def train_alone(self, features: Floats, labels: Floats) -> Callable[[Floats], Floats]:
        weights = ridge_logistic(features, labels, alone_penalty(features.shape[1]))
        return lambda rows: (rows @ weights[:-1] + weights[-1]).astype(np.float32)

    def row_classes(self, labels: Floats) -> Integers:
        return labels.astype(np.int64)
