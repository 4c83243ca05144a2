"""One of several classes: a logit for each, and the softmax's cross-entropy."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from fedcvr_ray.arrays import Doubles, Floats, Table
from fedcvr_ray.datasets.schema import spelled
from fedcvr_ray.evaluation.risk import class_log_chances
from fedcvr_ray.settings import Settings
from fedcvr_ray.tasks.base import BOOSTING, Outputs, Task
from fedcvr_ray.tasks.ridge import INTERCEPT_DEVIATION, ridge_fit
from fedcvr_ray.training.loss_table import OwnLoss, tabulate_classes
from fedcvr_ray.training.objective import Loss, Objective

if TYPE_CHECKING:
    from fedcvr_ray.evaluation.evaluator import Evaluator


@dataclass(frozen=True)
class Classes(Task):
    """See `Task`."""

    noun = "classes"
    loss_name = "Brier score"
    curvature = 0.5
    allowed = ("resample",)

    @property
    def objective(self) -> Objective:
        return Objective(Loss.SOFTMAX, len(self.label.codes))

    def loss_table(self, loss: OwnLoss, settings: Settings) -> Floats:
        return tabulate_classes(loss, len(self.label.codes), settings.strategy)

    def evaluator_class(self) -> "type[Evaluator]":
        from fedcvr_ray.evaluation.classes import ClassEvaluator

        return ClassEvaluator

    def cells(self, labels: Floats) -> Floats:
        return (labels[:, None] == np.arange(len(self.label.codes))).astype(np.float32)

    def intercepts_from(self, shares: Doubles, noise: float) -> Doubles:
        logs = np.log(shares + noise)
        return logs - logs.mean()

    def predicted(self, outputs: Floats, threshold: float | None) -> Table:
        chances = np.exp(class_log_chances(outputs))
        return {"predicted": self._codes(outputs.argmax(axis=0))} | {
            f"probability_{spelled(code)}": own
            for code, own in zip(self.label.codes, chances, strict=True)
        }

    def observed(self, labels: Floats) -> Table:
        return {"label": self._codes(labels.astype(np.int64))}

    def _codes(self, positions: np.ndarray) -> np.ndarray:
        """As numbers if all are, so that they equal those of the user's own column."""
        codes = np.array(self.label.codes)
        if codes.dtype.kind == "U":
            codes = np.array(list(map(spelled, self.label.codes)))
        elif (codes == codes.round()).all():
            codes = codes.astype(np.int64)
        return codes[positions]

    def flipped(self, labels: Floats) -> Floats:
        return (labels + 1) % len(self.label.codes)

    def row_losses(self, outputs: Floats, labels: Floats) -> Doubles:
        return np.square(np.exp(class_log_chances(outputs)) - self.cells(labels).T).sum(axis=0)

    def linear_fit(self, features: Floats, labels: Floats, penalty: float) -> Doubles:
        observed, count = self.cells(labels).T, len(self.label.codes)

        def loss(scores: Doubles, intercepts: Doubles) -> tuple[Any, ...]:
            logs = class_log_chances(scores + intercepts[:, None])
            slopes = np.exp(logs) - observed
            return -np.vdot(logs, observed), slopes, slopes.sum(axis=1)

        prior = np.eye(count) / INTERCEPT_DEVIATION**2
        start = self.intercepts_from(observed.sum(axis=1, dtype=np.float64), 0.5)
        return np.append(*ridge_fit(features, count, loss, penalty, prior, start))

    def boosted(self, features: Floats, labels: Floats, seed: int) -> Outputs:
        from sklearn.ensemble import HistGradientBoostingClassifier

        trees = HistGradientBoostingClassifier(**BOOSTING, random_state=seed).fit(features, labels)
        seen = trees.classes_.astype(np.int64)

        def outputs(rows: Floats) -> Floats:
            # A class that no training row has gets the chance of half a row.
            chances = np.full((len(self.label.codes), len(rows)), 0.5 / len(labels), np.float32)
            chances[seen] = trees.predict_proba(rows).T[: len(seen)]
            return np.log(chances.clip(1e-30))

        return outputs
