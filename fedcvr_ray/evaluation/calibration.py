"""Whether a final model's risks can be taken at face value."""

import math

import numpy as np

from fedcvr_ray.arrays import Doubles, Floats, Integers, Table
from fedcvr_ray.compiled import jit
from fedcvr_ray.evaluation.metrics import ratio
from fedcvr_ray.evaluation.patients import group_numbers
from fedcvr_ray.evaluation.risk import risks

BINS = 10
MOST_STEPS = 200


def risk_bins(logits: Floats, labels: Floats) -> tuple[Doubles, Doubles, Doubles]:
    """The rows, positives and summed risk of each tenth of the rows, from the lowest risk.

    Equal risks share a bin, so ties can leave a bin empty.
    """
    risk = risks(logits)
    bins = np.searchsorted(np.quantile(risk, np.arange(1, BINS) / BINS), risk)
    rows, positives, expected = (
        np.bincount(bins, weights, BINS).astype(np.float64) for weights in (None, labels, risk)
    )
    return rows, positives, expected


def calibration_gaps(logits: Floats, labels: Floats) -> dict[str, float]:
    """The expected calibration error over the bins, and the mean risk less the prevalence."""
    _, positives, expected = risk_bins(logits, labels)
    excess = (expected - positives) / len(labels)
    return {
        "calibration_error": float(np.abs(excess).sum()),
        "calibration_bias": float(excess.sum()),
    }


def calibration_by_group(
    logits: Floats, labels: Floats, bounds: Integers, together: bool = True
) -> Table:
    """The slope and observed/expected of each group of rows, and last of all rows `together`."""
    groups = len(bounds) - 1
    slopes = np.full(groups + together, np.nan)
    starts, ends = np.append(bounds[:-1], 0), np.append(bounds[1:], len(labels))
    _fit_slopes(np.array([logits, labels, np.ones(len(labels))], np.float64), starts, ends, slopes)
    group = group_numbers(bounds)
    observed, expected = (
        np.append(sums := np.bincount(group, values, groups), sums.sum())
        for values in (labels, risks(logits))
    )
    ratios = ratio(observed, expected)[: len(slopes)]
    return {"calibration_slope": slopes, "observed_expected": ratios}


def weighted_slopes(
    logits: Floats, labels: np.ndarray, weights: Doubles, bounds: Integers
) -> Doubles:
    """Each group's slope, when each row counts by its weight."""
    kept, slopes = np.flatnonzero(weights > 0), np.full(len(bounds) - 1, np.nan)
    rows, ends = np.array([logits[kept], labels[kept], weights[kept]]), kept.searchsorted(bounds)
    _fit_slopes(rows, ends[:-1], ends[1:], slopes)
    return slopes


@jit
def _fit_slopes(rows: Doubles, starts: Integers, ends: Integers, slopes: Doubles) -> None:
    """`rows` holds the logits, the labels and the weights."""
    for group in range(len(slopes)):
        own = slice(starts[group], ends[group])
        if _classes_overlap(rows[0][own], rows[1][own]):
            slopes[group] = _slope(rows[0][own], rows[1][own], rows[2][own])


@jit
def _classes_overlap(x: Doubles, y: Doubles) -> bool:
    """The fit has a finite slope only if each class has a logit above one of the other's."""
    lowest_positive = lowest_negative = math.inf
    highest_positive = highest_negative = -math.inf
    for row in range(len(x)):
        if y[row]:
            lowest_positive = min(lowest_positive, x[row])
            highest_positive = max(highest_positive, x[row])
        else:
            lowest_negative = min(lowest_negative, x[row])
            highest_negative = max(highest_negative, x[row])
    return lowest_positive < highest_negative and lowest_negative < highest_positive


@jit
def _slope(x: Doubles, y: Doubles, counts: Doubles) -> float:
    """Logistic regression of y on x by Newton's method, which halves a step that does harm."""
    centre = 0.0
    for row in range(len(x)):
        centre += x[row] / len(x)
    intercept = slope = intercept_step = slope_step = 0.0
    best = math.inf
    for _ in range(MOST_STEPS):
        loss = residual = residual_x = weight = weight_x = weight_xx = 0.0
        for row in range(len(x)):
            centred = x[row] - centre
            logit = intercept + intercept_step + (slope + slope_step) * centred
            odds = math.exp(-abs(logit))
            error = counts[row] * (y[row] - (1.0 if logit > 0 else odds) / (1 + odds))
            variance = counts[row] * odds / (1 + odds) ** 2
            loss += counts[row] * (max(0.0, (1 - 2 * y[row]) * logit) + math.log1p(odds))
            residual += error
            residual_x += error * centred
            weight += variance
            weight_x += variance * centred
            weight_xx += variance * centred**2
        determinant = weight * weight_xx - weight_x**2
        if loss > best * (1 + 1e-9) or determinant <= 0:
            intercept_step, slope_step = intercept_step / 2, slope_step / 2
            continue
        best, intercept, slope = loss, intercept + intercept_step, slope + slope_step
        intercept_step = (weight_xx * residual - weight_x * residual_x) / determinant
        slope_step = (weight * residual_x - weight_x * residual) / determinant
        if residual * intercept_step + residual_x * slope_step < 1e-15 * loss:
            return slope + slope_step
    return math.nan
