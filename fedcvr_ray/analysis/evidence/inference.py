"""Intervals and paired t-tests over replicates, which are not all independent."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from scipy.special import stdtr, stdtrit

from fedcvr_ray.measures import METRICS
from fedcvr_ray.results.disclosure import trains_on_a_draw

Row = dict[str, Any]
ALPHA = 0.05
_USUAL_TEST_TO_TRAIN = 0.2 / 0.8
_ROUNDING_ERROR = 1e-12
_RANGES = dict.fromkeys(METRICS, (0.0, 1.0)) | {
    "log_loss": (0.0, math.inf),
    "c_index": (0.0, 1.0),
    "r2": (-math.inf, 1.0),
    **dict.fromkeys(["calibration_slope", "mean_residual"], (-math.inf, math.inf)),
}


@dataclass(frozen=True)
class Estimate:
    """A mean over units, each a held-out site (fold), a split or a seed."""

    unit: str = "seed"
    n: int = 0
    mean: float | None = None
    std: float | None = None
    error: float | None = None
    """The mean's standard error, with the Nadeau-Bengio correction where units share rows."""
    low: float | None = None
    high: float | None = None
    runs: int = 0
    """The number of runs in which the metric is defined."""

    def negated(self) -> "Estimate":
        mean, low, high = (end and -end for end in (self.mean, self.high, self.low))
        return replace(self, mean=mean, low=low, high=high)


@dataclass(frozen=True)
class PairedTest:
    """A two-sided test of a − b. Without two units that differ, `t` and `p` are None."""

    mean_a: float | None
    mean_b: float | None
    difference: Estimate
    t: float | None = None
    p: float | None = None
    p_plain: float | None = None
    """As if the units were independent."""
    effect_size: float | None = None

    def corrected(self, family: int) -> float | None:
        """Bonferroni's p among `family` tests."""
        return None if self.p is None else min(1.0, self.p * family)

    def significant(self, family: int) -> bool:
        return self.p is not None and self.p * family < ALPHA


def estimate(runs: Sequence[Row], metric: str) -> Estimate:
    """The mean of a metric with its 95% interval, over the runs where it is defined."""
    defined = [run for run in runs if run.get(metric) is not None]
    bounds = _RANGES.get(metric, (0.0, math.inf))
    if metric == "brier" and any(run.get("label_kind") == "classes" for run in defined):
        bounds = (0.0, 2.0)
    return _estimate(defined, [run[metric] for run in defined], bounds)


def paired_test(a: Sequence[Row], b: Sequence[Row], metric: str) -> PairedTest:
    """Test the differences between runs that share their seed, split and fold."""
    partners = {_replicate(run): run.get(metric) for run in b}
    runs = [
        run
        for run in a
        if run.get(metric) is not None and partners.get(_replicate(run)) is not None
    ]
    ours = [run[metric] for run in runs]
    theirs: list[Any] = [partners[_replicate(run)] for run in runs]
    means = _estimate(runs, ours).mean, _estimate(runs, theirs).mean
    gap = _estimate(runs, [x - y for x, y in zip(ours, theirs, strict=True)])
    if gap.mean is None or gap.std is None or gap.error is None or gap.std < _ROUNDING_ERROR:
        return PairedTest(*means, gap)
    t, effect_size = gap.mean / gap.error, gap.mean / gap.std
    p, p_plain = (2 * float(stdtr(gap.n - 1, -abs(x))) for x in (t, effect_size * gap.n**0.5))
    return PairedTest(*means, gap, t, p, p_plain, effect_size)


def _replicate(run: Row) -> tuple[Any, ...]:
    return run["seed"], run["split_seed"], run["holdout"]


def _estimate(
    runs: Sequence[Row],
    values: Sequence[float],
    bounds: tuple[float, float] = (-math.inf, math.inf),
) -> Estimate:
    if not runs:
        return Estimate()
    unit, column = _unit(runs)
    # Runs of one fold or split share their test rows, so they count once.
    within = defaultdict(list)
    for run, value in zip(runs, values, strict=True):
        within[run[column]].append(value)
    means = [math.fsum(group) / len(group) for group in within.values()]
    n = len(means)
    mean = math.fsum(means) / n
    if n == 1:
        return Estimate(unit, n, mean, runs=len(runs))
    std = math.sqrt(math.fsum((value - mean) ** 2 for value in means) / (n - 1))
    error = std * math.sqrt(1 / n + (0 if unit == "seed" else _test_to_train(runs)))
    half = float(stdtrit(n - 1, 1 - ALPHA / 2)) * error
    low, high = max(bounds[0], mean - half), min(bounds[1], mean + half)
    return Estimate(unit, n, mean, std, error, low, high, len(runs))


def _unit(runs: Sequence[Row]) -> tuple[str, str]:
    """The coarsest thing that varies among the runs, and its column."""
    if len({run["holdout"] for run in runs}) > 1:
        return "fold", "holdout"
    # A published split is the same whatever the split's seed.
    fixed = runs[0].get("sites") == "flamby" or runs[0].get("split_column")
    if len({run["split_seed"] for run in runs}) > 1 and not fixed:
        return "split", "split_seed"
    return "seed", "seed"


def _test_to_train(runs: Sequence[Row]) -> float:
    """Nadeau and Bengio's measure of how much the units overlap."""
    holdouts = {run["holdout"] for run in runs}
    if len(holdouts) == 1 and None not in holdouts:
        return 0.0  # The test rows are one whole site, whatever the split.
    withheld = not all(run.get("training_rows") and run.get("test_rows") for run in runs)
    # Synthetic rows, however many, are worth only the real rows that they were drawn from.
    # A draw of sites or rows is made anew for each unit, so its small size is no overlap.
    if withheld or any(run.get("rows_per_client") or trains_on_a_draw(run) for run in runs):
        return 1 / (len(holdouts) - 1) if len(holdouts) > 1 else _USUAL_TEST_TO_TRAIN
    return sum(run["test_rows"] for run in runs) / sum(run["training_rows"] for run in runs)
