"""ROC, precision-recall, calibration and decision curves, and the F1-best threshold."""

import numpy as np

from fedcvr_ray.arrays import Doubles, Floats, Integers, Table
from fedcvr_ray.evaluation.calibration import risk_bins
from fedcvr_ray.evaluation.metrics import ratio
from fedcvr_ray.evaluation.risk import risks

CURVE_POINTS = np.arange(101) / 100


def operating_points(scores: Floats | Doubles, labels: Floats) -> tuple[Doubles, Doubles, Integers]:
    """Each distinct score, highest first, with the positives and all rows that reach it."""
    order = np.argsort(scores)[::-1]
    ranked = scores[order].astype(np.float64)
    last = np.flatnonzero(np.append(ranked[1:] != ranked[:-1], True))
    return ranked[last], np.cumsum(labels[order], dtype=np.float64)[last], last + 1


def best_threshold(logits: Floats, labels: Floats) -> float:
    """A threshold with the highest F1. It is the roundest such number, so no patient's risk."""
    if not labels.any() or not np.isfinite(logits).all():
        return 0.5
    levels, hits, flagged = operating_points(risks(logits), labels)
    best = np.argmax(hits / (flagged + hits[-1]))
    above, below = float(levels[best]), float(np.append(levels, 0.0)[best + 1])
    middle = (above + below) / 2
    rounded = (float(f"{middle:.{digits}e}") for digits in range(17))
    threshold = next((value for value in rounded if below < value < above), above)
    return min(max(threshold, 1e-300), 1 - 2**-53)


def curve_table(logits: Floats, labels: Floats) -> Table:
    """The three curves, one below the other."""
    _, hits, flagged = operating_points(logits, labels)
    rows, positives, expected = risk_bins(logits, labels)
    points = len(CURVE_POINTS)
    return {
        "curve": np.repeat(["roc", "precision_recall", "calibration"], [points, points, len(rows)]),
        "x": np.concatenate([CURVE_POINTS, CURVE_POINTS, ratio(expected, rows)]),
        "y": np.concatenate(
            [_roc(hits, flagged), _precision(hits, flagged), ratio(positives, rows)]
        ),
        "rows": np.concatenate([np.full(2 * points, np.nan), rows]),
    }


def net_benefit_table(logits: Floats, labels: Floats) -> Table:
    """The decision curve (Vickers and Elkin 2006). A patient is treated from the threshold up."""
    thresholds, risk = CURVE_POINTS[1:-1], risks(logits)
    hits, alarms = (
        len(own) - np.searchsorted(np.sort(own), thresholds)
        for own in (risk[labels > 0], risk[labels == 0])
    )
    odds, prevalence = thresholds / (1 - thresholds), np.count_nonzero(labels) / len(labels)
    return {
        "threshold": thresholds,
        "net_benefit": (hits - alarms * odds) / len(labels),
        "treat_all": prevalence - (1 - prevalence) * odds,
        "true_positives": hits,
        "false_positives": alarms,
    }


def _roc(hits: Doubles, flagged: Integers) -> Doubles:
    alarms = flagged - hits
    if not (hits[-1] and alarms[-1]):
        return np.full(len(CURVE_POINTS), np.nan)
    return np.interp(CURVE_POINTS, np.append(0, alarms / alarms[-1]), np.append(0, hits / hits[-1]))


def _precision(hits: Doubles, flagged: Integers) -> Doubles:
    """The precision where each recall is first reached: the steps that `auprc` sums."""
    if not hits[-1]:
        return np.full(len(CURVE_POINTS), np.nan)
    reached = np.searchsorted(hits / hits[-1], np.maximum(CURVE_POINTS, 1e-12))
    return ratio(hits, flagged)[reached]
