"""Permutation importance: the AUC that a site loses when one input is shuffled among its rows."""

from collections.abc import Callable, Sequence

import numpy as np

from fedcvr_ray.arrays import Doubles, Floats, Integers, spans
from fedcvr_ray.datasets.held_out import HeldOut
from fedcvr_ray.datasets.schema import Input
from fedcvr_ray.evaluation.metrics import aucs, tally
from fedcvr_ray.evaluation.patients import count_patients, group_numbers

MOST_FEATURES = 512
"""The cost grows with the square of the width, so wider data gets no importance."""
MOST_SITES = 30
"""Of more sites, the small ones' figures would be noise, and most of a results folder."""
MOST_CELLS = 2**24
"""Rows are sampled so that all sites' shuffled copies together hold about this many values."""
CELLS_AT_ONCE = 2**22
ENOUGH_ROWS = 100
"""A site keeps this many rows whatever the cost, and a smaller one is shuffled several times."""
MOST_REPEATED_ROWS = 2000
"""Among many small sites, each is shuffled fewer times."""

CopyScorer = Callable[[Floats, Integers], Floats]
"""Takes features by copy, row and input, and the sites' bounds. Gives logits by copy and row."""


def largest_sites(test: HeldOut) -> HeldOut:
    """The sites that get importances, with their rows."""
    if len(test.sites) <= MOST_SITES:
        return test
    chosen = np.sort(np.argsort(-np.diff(test.bounds), kind="stable")[:MOST_SITES])
    rows, sizes = spans(test.bounds[chosen], test.bounds[chosen + 1])
    return HeldOut(
        test.features[rows],
        test.labels[rows],
        tuple(test.sites[site] for site in chosen),
        np.append(0, np.cumsum(sizes)),
        {},
        None if test.patients is None else test.patients[rows],
    )


def auc_drops(logits_of: CopyScorer, test: HeldOut, rng: np.random.Generator) -> Doubles:
    """The drop for each site and input. It is NaN where the site has no AUC."""
    sites, width = len(test.sites), test.features.shape[1]
    drops = np.full((sites, width), np.nan)
    index, sizes, repeats = _rows_to_shuffle(test, rng)
    if not len(index):
        return drops
    features, labels = test.features[index], test.labels[index]
    site_bounds = np.append(0, np.cumsum(sizes * repeats))
    bounds = np.append(0, np.cumsum(np.repeat(sizes, repeats)))
    shuffled = features[np.argsort(group_numbers(bounds) + rng.random(len(index)))]
    changed = np.logical_or.reduceat(shuffled != features, bounds[:-1])

    def group_aucs(copies: Floats) -> Doubles:
        return aucs(tally(logits_of(copies, site_bounds), labels, bounds, threshold=0.5))[:, :-1]

    unshuffled, losses = group_aucs(features[None]), np.zeros(changed.shape)
    varying, at_once = np.flatnonzero(changed.any(axis=0)), max(1, CELLS_AT_ONCE // features.size)
    for start in range(0, len(varying), at_once):
        columns = varying[start : start + at_once]
        copies = np.tile(features, (len(columns), 1, 1))
        copies[np.arange(len(columns)), :, columns] = shuffled[:, columns].T
        losses[:, columns] = (unshuffled - group_aucs(copies)).T
    times = repeats[repeats > 0]
    totals = np.add.reduceat(np.where(changed, losses, 0), np.cumsum(times) - times)
    drops[repeats > 0] = totals / times[:, None]
    return drops


def patients_behind(test: HeldOut, inputs: Sequence[Input]) -> Integers:
    """The number of patients on whom each site's drop for each input rests.

    They are those whose value is not the site's median or, if fewer, those who have the code.
    """
    sizes, columns = np.diff(test.bounds), np.array(test.features.T, np.float32, order="C")
    # Read as sign and magnitude, a float's bits order like the float. The site comes first.
    bits = columns.view(np.int32)
    keys = group_numbers(test.bounds) * 2**32 + np.where(bits < 0, -(bits & 0x7FFFFFFF), bits)
    medians = np.sort(keys, axis=1)[:, np.repeat(test.bounds[:-1] + sizes // 2, sizes)]
    counts = count_patients(test.patients, test.bounds, keys != medians)
    # Scaling leaves a code above zero, and a gap at most zero.
    coded = np.array([one.level is not None for one in inputs])
    with_code = count_patients(test.patients, test.bounds, columns[coded] > 0)
    counts[coded] = np.minimum(counts[coded], with_code)
    return counts.T


def _rows_to_shuffle(
    test: HeldOut, rng: np.random.Generator
) -> tuple[Integers, Integers, Integers]:
    """The rows, site by site; the size of each site's sample; and how often it is repeated."""
    sites, width = len(test.sites), test.features.shape[1]
    sizes, starts = np.diff(test.bounds), test.bounds[:-1]
    positives = count_patients(None, test.bounds, test.labels > 0)
    has_auc = (positives > 0) & (positives < sizes)
    most = max(ENOUGH_ROWS, MOST_CELLS // (sites * width**2))
    order = np.arange(len(test.labels))
    for site in np.flatnonzero(has_auc & (sizes > most)):
        # Prevalence does not affect an AUC, so each class gets up to half of the sample.
        rows = rng.permutation(sizes[site]) + starts[site]
        kept = np.concatenate([rows[test.labels[rows] == label][: most // 2] for label in (0, 1)])
        order[starts[site] : starts[site] + len(kept)], sizes[site] = kept, len(kept)
    wanted = min(ENOUGH_ROWS, MOST_REPEATED_ROWS // sites)
    repeats = has_auc * np.maximum(1, wanted // np.maximum(1, sizes))
    lengths = np.repeat(sizes, repeats)
    shifts = np.repeat(starts, repeats) - (np.cumsum(lengths) - lengths)
    return order[np.arange(lengths.sum()) + np.repeat(shifts, lengths)], sizes, repeats
