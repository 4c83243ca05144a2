"""Finds a column that gives the outcome away, as one that was recorded afterwards does."""

import math

import numpy as np

from fedcvr_ray.arrays import Doubles, Integers

AUC, BALANCED_ACCURACY = 0.98, 0.94
"""A column that reaches either alone gives the label away.

True predictors come close: a tumour's size reaches 0.975 and 0.92 in the Wisconsin cancer data.
"""
GAPS_ACCURACY = 0.85
"""The same for where the column's gaps are, which should say little."""
FEW_CODES = 5
FEWEST_OF_A_CLASS = 10
CODE_IMPURITY, GAPS_IMPURITY = 0.02, 0.05
"""A group has one class if the other's share in it is at most this part of its share in all."""
RARE_SURPRISE, COMMON_SURPRISE = 25, 100
"""How unlikely, as -log(chance), such a group must be: of the rarer class, or of the other."""
_SAMPLED_ROWS, _MOST_BINS = 100_000, 64
_ALONE = "alone it nearly gives the label"


def giveaway(values: Doubles, labels: Doubles, kind: str = "binary") -> str | None:
    """How the column gives the label away, if it does. Both arrays have NaN for a gap."""
    rows = np.flatnonzero(np.isfinite(labels))
    rows = np.random.default_rng(0).permutation(rows)[:_SAMPLED_ROWS]
    values, labels = values[rows], labels[rows]
    if kind == "number" and len(rows):
        return _of_two_sides(values, labels > np.median(labels), pure_groups=False)
    if kind != "classes":
        return _of_two_sides(values, labels > 0)
    found = [_of_two_sides(values, labels == each) for each in np.unique(labels)]
    # A measurement may well set one class apart, as a petal's length does for one kind of iris.
    measured = len(np.unique(values)) > FEW_CODES and not all(found)
    return next((how for how in found if how and not (measured and how == _ALONE)), None)


def _of_two_sides(values: Doubles, positive: np.ndarray, pure_groups: bool = True) -> str | None:
    if min(positive.sum(), (~positive).sum()) < FEWEST_OF_A_CLASS:
        return None
    gaps = np.isnan(values)
    distinct = np.unique(values[~gaps])
    bins = _bins(values, distinct)
    for scores in (np.nan_to_num(values, nan=-np.inf), _prevalences(bins, positive)):
        auc, accuracy = _separation(scores, positive)
        if auc >= AUC or accuracy >= BALANCED_ACCURACY:
            return _ALONE
    if not pure_groups:  # A strong predictor of a number may well have all its rows on one side.
        return None
    if _separation(gaps, positive)[1] >= GAPS_ACCURACY or _has_pure_group(
        gaps * 1, positive, GAPS_IMPURITY
    ):
        return "whether it is filled in gives the label away"
    if len(distinct) <= FEW_CODES and _has_pure_group(bins, positive, CODE_IMPURITY):
        return "one of its values goes with one outcome only"
    return None


def _bins(values: Doubles, distinct: Doubles) -> Integers:
    """A bin for each value if they are few, else for each quantile. Gaps have the last."""
    count = min(_MOST_BINS, max(FEW_CODES, len(values) // 10))
    edges = distinct if len(distinct) <= count else np.nanquantile(values, np.linspace(0, 1, count))
    return edges.searchsorted(values)


def _separation(scores: np.ndarray, positive: np.ndarray) -> tuple[float, float]:
    """The AUC, and the balanced accuracy of the best threshold, in the better direction."""
    levels = np.unique(scores, return_inverse=True)[1]
    hits, alarms = (
        np.r_[0, np.bincount(levels, side).cumsum() / side.sum()] for side in (positive, ~positive)
    )
    return float(0.5 + abs(np.trapezoid(hits, alarms) - 0.5)), float(
        0.5 + abs(hits - alarms).max() / 2
    )


def _prevalences(bins: Integers, positive: np.ndarray) -> Doubles:
    """Each half of the rows is scored by the other's bins, so that many bins cannot overfit."""
    scores, first = np.empty(len(bins)), np.arange(len(bins)) % 2 == 0
    for own in (first, ~first):
        rows, positives = _counts(bins[~own], positive[~own])
        scores[own] = ((positives + positive.mean()) / (rows + 1))[bins[own]]
    return scores


def _counts(bins: Integers, positive: np.ndarray) -> tuple[Doubles, Doubles]:
    rows, positives = (np.bincount(bins, w, _MOST_BINS + 1) for w in (None, positive))
    return rows.astype(float), positives.astype(float)


def _has_pure_group(bins: Integers, positive: np.ndarray, impurity: float) -> bool:
    """Such as the rows with a cause of death, all of which are dead."""
    rows, positives = _counts(bins, positive)
    for counts, share in ((positives, positive.mean()), (rows - positives, 1 - positive.mean())):
        pure = rows - counts <= impurity * (1 - share) * rows
        surprise = -math.log(share) * counts
        if (pure & (surprise >= (RARE_SURPRISE if share < 0.5 else COMMON_SURPRISE))).any():
            return True
    return False
