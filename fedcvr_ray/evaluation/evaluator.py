"""The one place beside the held-out rows that turns weights into metrics."""

from collections.abc import Iterable, Mapping

import numpy as np

from fedcvr_ray.arrays import Floats, Integers, Table
from fedcvr_ray.datasets.held_out import held_out
from fedcvr_ray.datasets.sites import Dataset
from fedcvr_ray.evaluation.conclusion import Evaluation, Scorer, conclude, conclude_logits
from fedcvr_ray.evaluation.metrics import Tally, group_metrics, run_metrics, tally
from fedcvr_ray.evaluation.patients import group_counts, large_sites
from fedcvr_ray.evaluation.risk import logits_of, risks
from fedcvr_ray.measures import METRICS
from fedcvr_ray.settings import Settings
from fedcvr_ray.training.model import Model

LOGITS_AT_ONCE = 2**15
"""Rounds are scored in blocks of about this many logits, which stay in the cache."""
SUMS_AT_ONCE = 2**12
"""The tallies of about this many sites and rounds become metrics together."""

__all__ = ["Evaluation", "Evaluator"]


class Evaluator:
    """Scores a run's weights on its test rows, or on its validation rows while validating."""

    def __init__(self, dataset: Dataset, settings: Settings, model: Model, validating: bool):
        self.dataset = dataset
        self.settings = settings
        self.model = model
        self.validating = validating
        self.test = held_out(dataset, settings, validating)
        self.large = large_sites(self.test)

    def score(self, weights: Floats) -> Table:
        """The metrics of each row of `weights`."""
        block = max(1, LOGITS_AT_ONCE // len(self.test.labels))
        blocks = [weights[start : start + block] for start in range(0, len(weights), block)]
        together, tables = max(1, SUMS_AT_ONCE // (block * len(self.test.sites))), []
        for first in range(0, len(blocks), together):
            parts = [
                self._tally(self.model.logits(each, self.test.features))
                for each in blocks[first : first + together]
            ]
            sums = Tally._make(map(np.concatenate, zip(*parts, strict=True)))
            tables.append(run_metrics(sums, self.large))
        return {name: np.concatenate([[], *(part[name] for part in tables)]) for name in METRICS}

    def score_logits(self, logits: Floats) -> Table:
        """The metrics of each row of `logits`."""
        return run_metrics(self._tally(logits), self.large)

    def _tally(self, logits: Floats) -> Tally:
        """A threshold that is still to be tuned is 0.5."""
        threshold = 0.5 if self.settings.threshold == "tuned" else self.settings.threshold
        return tally(logits, self.test.labels, self.test.bounds, threshold)

    def mean_logits(self, logits: Iterable[Floats], count: int) -> Floats:
        """The logits of `count` models together: those of their mean risk."""
        return logits_of(np.asarray(sum(map(risks, logits))) / count)

    def conclude(self, weights: Floats, personal: Mapping[str, Floats] | None = None) -> Evaluation:
        """The final evaluation. A site that has personal weights is scored with those."""
        own = personal or {}
        return self.conclude_scores(
            lambda site, rows: self.model.logits(own.get(site, weights)[None], rows)[0],
            one_model=not personal,
        )

    def conclude_scores(self, scorer: Scorer, one_model: bool = False) -> Evaluation:
        """The final evaluation of anything that gives logits. `one_model` serves every site."""
        inputs = self.dataset.schema.inputs
        return conclude(self.test, scorer, self.settings, inputs, self.validating, one_model)

    def conclude_logits(self, logits: Floats) -> Evaluation:
        """The final evaluation from each held-out row's logits, which cannot give importances."""
        return conclude_logits(self.test, logits, self.settings, self.validating)

    def by_group(self, logits: Floats, index: Integers, bounds: Integers) -> Table:
        """The counts and metrics of groups. `index` lists one group's rows after another's."""
        assert self.settings.threshold != "tuned"
        sums = tally(logits[None, index], self.test.labels[index], bounds, self.settings.threshold)
        metrics = {name: values[0, :-1] for name, values in group_metrics(sums).items()}
        return group_counts(self.test, index, bounds) | metrics
