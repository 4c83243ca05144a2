"""How well a model predicts the time to an event, allowing for censoring."""

from functools import cached_property

import numpy as np

from fedcvr_ray.arrays import Doubles, Floats, Integers, Table, stacked
from fedcvr_ray.compiled import jit
from fedcvr_ray.datasets.labels import by_interval, follow_up
from fedcvr_ray.evaluation.calibration import weighted_slopes
from fedcvr_ray.evaluation.grouped import GroupedEvaluator, Groups, curve
from fedcvr_ray.evaluation.metrics import ratio
from fedcvr_ray.evaluation.patients import group_numbers
from fedcvr_ray.evaluation.ranking import Ranking
from fedcvr_ray.evaluation.risk import interval_hazards, logits_of, risks_from_hazards


def censoring_weights(labels: Floats, horizon: float, bounds: Integers) -> Doubles:
    """One over each row's chance of not yet being censored, by Kaplan-Meier within its group.

    A row that was censored before the horizon gets 0, and those who went on stand in for it.
    """
    # At equal times the events come first: whoever is censored then was still at risk of them.
    order = np.lexsort((labels <= 0, follow_up(labels), group_numbers(bounds)))
    censored, weights = (labels <= 0) & (labels > -np.float32(horizon)), np.zeros(len(labels))
    _weigh(order, censored, np.array(bounds, np.int64), weights)
    return weights


@jit
def _weigh(order: Integers, censored: np.ndarray, bounds: Integers, weights: Doubles) -> None:
    for group in range(len(bounds) - 1):
        end, uncensored = bounds[group + 1], 1.0
        for at in range(bounds[group], end):
            if censored[order[at]]:
                uncensored *= 1 - 1 / (end - at)
            else:
                weights[order[at]] = 1 / uncensored


class SurvivalGroups(Groups):
    @cached_property
    def events(self) -> np.ndarray:
        return self.labels > 0

    @cached_property
    def event_free(self) -> np.ndarray:
        """Who is known to have reached the horizon without an event."""
        return self.labels == -np.float32(self.label.interval_ends[-1])

    @cached_property
    def weights(self) -> Doubles:
        """NaN in a group whose last patient is censored early, since nobody stands in for them."""
        weights = censoring_weights(self.labels, self.label.interval_ends[-1], self.bounds)
        return np.where(np.repeat(self.means(weights) > 1 - 1e-9, self.sizes), weights, np.nan)

    @cached_property
    def _outlived(self) -> Integers:
        times = follow_up(self.labels)
        return np.unique(times[self.events]).searchsorted(times, "right") - self.events

    @cached_property
    def _intervals(self) -> tuple[Floats, Floats]:
        return by_interval(self.labels, self.label.interval_ends)

    def metrics(self, logits: Floats) -> Table:
        hazards, (happened, at_risk) = interval_hazards(logits), self._intervals
        total = hazards.sum(axis=1)
        ranking, errors = Ranking.of(total, self.bounds), risks_from_hazards(total) - self.events
        losses = np.einsum("skr,kr->sr", hazards, at_risk)
        losses -= np.einsum("skr,kr->sr", logits, happened)
        return {
            "c_index": ranking.concordances(self.events, self._outlived),
            "auc": ranking.aucs(self.weights * self.events, self.weights * self.event_free),
            "brier": self.means(self.weights * errors**2),
            "log_loss": self.means(losses),
        }

    def details(self, logits: Floats) -> Table:
        risk = risks_from_hazards(interval_hazards(logits).sum(axis=0))
        observed, expected = self.means(self.weights * self.events), self.means(risk)
        slopes = weighted_slopes(logits_of(risk), self.events, self.weights, self.bounds)
        return {
            "calibration_slope": slopes,
            "observed_expected": ratio(observed, expected),
            "observed_risk": observed,
            "mean_risk": expected,
        }

    def parts(self) -> dict[str, np.ndarray]:
        return {"positives": self.events, "negatives": ~self.events, "event_free": self.event_free}

    def tables(self, logits: Floats) -> dict[str, Table]:
        """Kaplan-Meier's risk and the mean predicted one: by tenth of the rows, and by time."""
        if np.isnan(self.weights).any():
            return {}
        risks, ends = (
            risks_from_hazards(interval_hazards(logits).cumsum(0)),
            self.label.interval_ends,
        )
        bins, index = self.tenths(risks[-1])
        # A bin of high risks may follow nobody to the horizon. It keeps its last estimate.
        observed = bins.means(
            censoring_weights(bins.labels, ends[-1], bins.bounds) * (bins.labels > 0)
        )
        happened = self._intervals[0] > 0
        by_bin = bins.counts()
        by_time = dict.fromkeys(by_bin, np.full(len(ends), np.nan))
        by_time["positives"] = happened.sum(axis=1)
        curves = [
            curve("risk_bins", bins.means(risks[-1, index]), observed, by_bin),
            curve("observed_risk", ends, (self.weights * happened).mean(1).cumsum(), by_time),
            curve("mean_risk", ends, risks.mean(axis=1), by_time),
        ]
        return {"curves": stacked(curves)}


class SurvivalEvaluator(GroupedEvaluator):
    kind = SurvivalGroups
