"""How well a model tells several classes apart."""

from functools import cached_property

import numpy as np

from fedcvr_ray.arrays import Floats, Table
from fedcvr_ray.datasets.schema import spelled
from fedcvr_ray.evaluation.grouped import GroupedEvaluator, Groups
from fedcvr_ray.evaluation.metrics import ratio
from fedcvr_ray.evaluation.ranking import Ranking
from fedcvr_ray.evaluation.risk import class_log_chances


class ClassGroups(Groups):
    @cached_property
    def members(self) -> np.ndarray:
        """Whether each row is of each class, with a row for each class."""
        return np.arange(len(self.label.codes))[:, None] == self.labels

    def metrics(self, logits: Floats) -> Table:
        """The AUC is the mean, over the classes that a group has, of each against the rest."""
        logs, own = class_log_chances(logits), self.labels.astype(np.int64)
        aucs = np.array(
            [
                Ranking.of(logs[:, each], self.bounds).aucs(1.0 - members, 1.0 * members)
                for each, members in enumerate(self.members)  # It ranks by the size of the log.
            ]
        )
        return {
            "accuracy": self.means(logits.argmax(axis=1) == own),
            "log_loss": -self.means(logs[:, own, np.arange(len(own))]),
            "auc": ratio(np.nansum(aucs, axis=0), np.isfinite(aucs).sum(axis=0)),
            "brier": self.means(np.square(np.exp(logs) - self.members).sum(axis=1)),
        }

    def details(self, _logits: Floats) -> Table:
        return {"rarest_patients": self.fewest(*self.members)}

    def tables(self, logits: Floats) -> dict[str, Table]:
        names, count = np.array(list(map(spelled, self.label.codes))), len(self.label.codes)
        cells = self.labels.astype(np.int64) * count + logits.argmax(axis=0)
        sizes = np.bincount(cells, minlength=count**2)
        groups, _ = self.of(np.split(np.argsort(cells), sizes.cumsum()[:-1]))
        confusion = {
            "observed": np.repeat(names, count),
            "predicted": np.tile(names, count),
            "rows": sizes,
            "patients": groups.people(np.ones(len(cells), bool)),
        }
        return {"confusion": confusion}


class ClassEvaluator(GroupedEvaluator):
    kind = ClassGroups
