"""An event that happens or not: one logit, cross-entropy, and metrics of the predicted risks."""

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from fedcvr_ray.datasets.sites import Dataset
from fedcvr_ray.measures import CALIBRATION, METRICS
from fedcvr_ray.settings import Settings
from fedcvr_ray.tasks.base import OwnLoss
from fedcvr_ray.training.loss_table import tabulate
from fedcvr_ray.training.model import LocalPlan, Model

if TYPE_CHECKING:
    from fedcvr_ray.evaluation.evaluator import Evaluator


@dataclass(frozen=True)
class Binary:
    """See `Task`."""

    metrics: tuple[str, ...] = (*METRICS, *CALIBRATION)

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
