"""A time to an event, with censoring: one risk score, and an intercept for each interval.

Their sum is the logit of the interval's hazard. Unlike Cox's, this loss is a sum over rows, so each
patient's gradient can be clipped.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from fedcvr_ray.arrays import Doubles, Floats, Integers, Table
from fedcvr_ray.datasets.labels import by_interval, follow_up, signed_times
from fedcvr_ray.datasets.schema import spelled
from fedcvr_ray.evaluation.risk import interval_hazards, logits_of, risks_from_hazards
from fedcvr_ray.tasks.base import BOOSTING, Outputs, Task
from fedcvr_ray.tasks.ridge import INTERCEPT_DEVIATION, ridge_fit
from fedcvr_ray.training.objective import Loss, Objective

if TYPE_CHECKING:
    from fedcvr_ray.evaluation.evaluator import Evaluator


@dataclass(frozen=True)
class Survival(Task):
    """See `Task`."""

    noun = "a time to an event"
    loss_name = "Brier score"
    report_metric = "c_index"
    curvature = 0.5

    @property
    def objective(self) -> Objective:
        return Objective(Loss.HAZARDS, ends=self.label.interval_ends)

    def evaluator_class(self) -> "type[Evaluator]":
        from fedcvr_ray.evaluation.survival import SurvivalEvaluator

        return SurvivalEvaluator

    def cells(self, labels: Floats) -> Floats:
        """An event in each interval; then none, after surviving 0, 1, 2 ... intervals."""
        happened, at_risk = by_interval(labels, self.label.interval_ends)
        survived = -np.diff(at_risk, axis=0, prepend=np.float32(1), append=np.float32(0))
        return np.vstack([happened, survived * (labels <= 0)]).T

    def intercepts_from(self, shares: Doubles, noise: float) -> Doubles:
        """Where an interval's events are few beside the noise, it takes the others' hazard."""
        events, survived = np.split(shares, [len(self.label.interval_ends)])
        at_risk = (events + survived[1:])[::-1].cumsum()[::-1]
        usual = (events.sum() + noise) / (at_risk.sum() + 2 * noise)
        hazards = (events + noise) / (at_risk + noise / usual)
        return logits_of(hazards.clip(1e-4, 0.9)).astype(np.float64)

    def predicted(self, outputs: Floats, threshold: float | None) -> Table:
        risks = risks_from_hazards(interval_hazards(outputs).cumsum(axis=0))
        names = [f"risk_{spelled(end)}" for end in self.label.interval_ends]
        return {"risk": risks[-1]} | dict(zip(names, risks, strict=True))

    def observed(self, labels: Floats) -> Table:
        return {"label": self.row_classes(labels), "time": follow_up(labels)}

    def flipped(self, labels: Floats) -> Floats:
        return signed_times(labels <= 0, follow_up(labels), self.label.interval_ends[-1])

    def row_losses(self, outputs: Floats, labels: Floats) -> Doubles:
        from fedcvr_ray.evaluation.survival import SurvivalGroups

        everyone = SurvivalGroups(self.label, labels, None, np.array([0, len(labels)]))
        return everyone.weights * (self.predicted(outputs, None)["risk"] - everyone.events) ** 2

    def row_classes(self, labels: Floats) -> Integers:
        return (labels > 0).astype(np.int64)

    def linear_fit(self, features: Floats, labels: Floats, penalty: float) -> Doubles:
        happened, at_risk = by_interval(labels, self.label.interval_ends)

        def loss(scores: Doubles, intercepts: Doubles) -> tuple[Any, ...]:
            logits = scores + intercepts[:, None]
            softplus = np.logaddexp(0, logits)
            slopes = at_risk * np.exp(logits - softplus) - happened
            total = np.vdot(at_risk, softplus) - np.vdot(happened, logits)
            return total, slopes.sum(axis=0, keepdims=True), slopes.sum(axis=1)

        # The intercepts share a vague level, from which each may stray by about 1.
        prior = np.linalg.inv(np.eye(len(happened)) + INTERCEPT_DEVIATION**2)
        start = self.intercepts_from(self.cells(labels).sum(axis=0, dtype=np.float64), 0.5)
        weights, intercepts = ridge_fit(features, 1, loss, penalty, prior, start)
        return np.concatenate([weights[:, 0], [0], intercepts])

    def boosted(self, features: Floats, labels: Floats, seed: int) -> Outputs:
        """A row for each interval that a patient was at risk in for at least half of."""
        from sklearn.ensemble import HistGradientBoostingClassifier

        happened, at_risk = by_interval(labels, self.label.interval_ends)
        intervals, patients = np.nonzero(at_risk >= 0.5)
        trees = HistGradientBoostingClassifier(**BOOSTING, random_state=seed)
        trees.fit(np.c_[features[patients], intervals], happened[intervals, patients])
        return lambda rows: np.array(
            [
                trees.decision_function(np.c_[rows, np.full(len(rows), each)])
                for each in range(len(happened))
            ]
        )
