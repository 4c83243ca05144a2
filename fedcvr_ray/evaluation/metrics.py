"""The metrics of many sets of logits at once: one sort and one pass for each set."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedcvr_ray.arrays import Doubles, Floats, Integers, Table
from fedcvr_ray.compiled import jit
from fedcvr_ray.evaluation.patients import group_numbers
from fedcvr_ray.evaluation.risk import risks


class Tally(NamedTuple):
    """Sums over rows. Each has a row per set of logits, and a column per group and one for all."""

    positives: Doubles
    negatives: Doubles
    true_positives: Doubles
    false_positives: Doubles
    squared_error: Doubles
    log_loss: Doubles
    ordered_pairs: Doubles
    precision_sum: Doubles


POSITIVES, NEGATIVES, TRUE_POSITIVES, FALSE_POSITIVES, SQUARED, LOSS, PAIRS, PRECISION = range(8)


@jit
def _add_errors(
    logits: Floats, risk: Doubles, tags: Integers, bounds: Integers, threshold: float, sums: Doubles
) -> None:
    """Adds the sums that need no order. A tag is twice the row's group, plus its label."""
    for i in range(len(risk)):
        for group in range(len(bounds) - 1):
            flagged = hits = 0
            squared, loss, product = 0.0, 0.0, 1.0
            for row in range(bounds[group], bounds[group + 1]):
                label, chance = tags[row] & 1, risk[i, row]
                flagged += chance >= threshold
                hits += label * (chance >= threshold)
                squared += (chance - label) ** 2
                # A row's log loss is the size of its logit if that has the wrong sign, less the
                # log of the likelier outcome's chance. Hundreds of rows share one logarithm.
                loss += max(0.0, (1 - 2 * label) * logits[i, row])
                product *= max(chance, 1 - chance)
                if product < 1e-200:
                    loss, product = loss - math.log(product), 1.0
            sums[i, group, TRUE_POSITIVES] = hits
            sums[i, group, FALSE_POSITIVES] = flagged - hits
            sums[i, group, SQUARED] = squared
            sums[i, group, LOSS] = loss - math.log(product)
            for column in range(TRUE_POSITIVES, LOSS + 1):
                sums[i, -1, column] += sums[i, group, column]


@jit
def _sort_keys(bits: NDArray[np.int32], tags: Integers, keys: Integers) -> None:
    """Packs each logit above its tag, so that a plain integer sort ranks the highest first."""
    for i in range(len(bits)):
        for row in range(len(tags)):
            # Read as sign and magnitude, a float's bits order like the float, and -0.0 ties 0.0.
            magnitude = bits[i, row] & 0x7FFFFFFF
            keys[i, row] = (magnitude if bits[i, row] < 0 else -magnitude) * 2**32 + tags[row]


@jit
def _close_tie(sums: Doubles, positives: float, negatives: float) -> None:
    """Counts rows of equal score, which rank below all that are counted so far."""
    sums[PAIRS] += negatives * (sums[POSITIVES] + positives / 2)
    sums[POSITIVES] += positives
    sums[NEGATIVES] += negatives
    sums[PRECISION] += positives * sums[POSITIVES] / (sums[POSITIVES] + sums[NEGATIVES])


@jit
def _rank(keys: Integers, sums: Doubles) -> None:
    """Adds the sums that depend on order. Keys are sorted by falling score, then by group."""
    rows = keys.shape[1]
    for i in range(len(keys)):
        tied = tied_positives = in_group = group_positives = 0
        for row in range(rows):
            key = keys[i, row]
            following = keys[i, row + 1] if row + 1 < rows else ~key
            in_group += 1
            group_positives += key & 1
            if following >> 1 == key >> 1:
                continue
            group = (key & 0xFFFFFFFF) >> 1
            _close_tie(sums[i, group], group_positives, in_group - group_positives)
            tied += in_group
            tied_positives += group_positives
            in_group = group_positives = 0
            if following >> 32 != key >> 32:
                _close_tie(sums[i, -1], tied_positives, tied - tied_positives)
                tied = tied_positives = 0


def tally(logits: Floats, labels: Floats, bounds: Integers, threshold: float) -> Tally:
    """Group `g` owns rows `bounds[g]:bounds[g + 1]`. Non-finite logits make a set's sums NaN."""
    groups = len(bounds) - 1
    tags = 2 * group_numbers(bounds) + labels.astype(np.int64)
    logits = np.array(logits, np.float32, order="C")
    keys = np.empty(logits.shape, np.int64)
    sums = np.zeros((len(logits), groups + 1, len(Tally._fields)))
    _add_errors(logits, risks(logits), tags, np.array(bounds, np.int64), float(threshold), sums)
    _sort_keys(logits.view(np.int32), tags, keys)
    keys.sort(axis=1)
    _rank(keys, sums)
    sums[~np.isfinite(logits).all(axis=1)] = np.nan
    return Tally(*sums.transpose(2, 0, 1))


def ratio(above: NDArray[Any], below: NDArray[Any]) -> Doubles:
    """`above / below`, and NaN where `below` is zero."""
    return above / np.where(below > 0, below, np.nan)


def aucs(sums: Tally) -> Doubles:
    return ratio(sums.ordered_pairs, sums.positives * sums.negatives)


def _accuracies(sums: Tally) -> Doubles:
    right = sums.true_positives + sums.negatives - sums.false_positives
    return ratio(right, sums.positives + sums.negatives)


def group_metrics(sums: Tally) -> Table:
    """Each metric of one group of rows, shaped like the sums."""
    rows = sums.positives + sums.negatives
    flagged = sums.true_positives + sums.false_positives
    return {
        "auc": aucs(sums),
        "auprc": ratio(sums.precision_sum, sums.positives),
        "f1": ratio(2 * sums.true_positives, flagged + sums.positives),
        "precision": ratio(sums.true_positives, flagged),
        "recall": ratio(sums.true_positives, sums.positives),
        "accuracy": _accuracies(sums),
        "brier": ratio(sums.squared_error, rows),
        "log_loss": ratio(sums.log_loss, rows),
    }


def run_metrics(sums: Tally, large: NDArray[np.bool_]) -> Table:
    """A run's metrics, from the tally of its sites. Only a `large` site can be the worst."""
    sites = Tally(*(values[:, :-1] for values in sums))
    site_aucs = aucs(sites)
    return group_metrics(Tally(*(values[:, -1] for values in sums))) | {
        "within_auc": _mean_where_defined(site_aucs, sites.positives + sites.negatives),
        "site_auc": _mean_where_defined(site_aucs),
        "worst_site_auc": np.fmin.reduce(site_aucs[:, large], axis=1, initial=np.nan),
        "site_accuracy": _mean_where_defined(_accuracies(sites)),
    }


def _mean_where_defined(values: Doubles, weights: Doubles | float = 1.0) -> Doubles:
    return ratio(np.nansum(values * weights, axis=1), (np.isfinite(values) * weights).sum(axis=1))
