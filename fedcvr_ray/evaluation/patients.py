"""Counts the people behind the held-out rows, since one patient may have many rows."""

import numpy as np
from numpy.typing import NDArray

from fedcvr_ray.arrays import Integers, Table
from fedcvr_ray.datasets.held_out import HeldOut

ENOUGH_OF_EACH_CLASS = 10
"""A site with fewer positive or negative patients has an AUC too noisy to call it the worst."""


def group_numbers(bounds: Integers) -> Integers:
    """The group of each row, where group `g` owns the rows `bounds[g]:bounds[g + 1]`."""
    return np.repeat(np.arange(len(bounds) - 1), np.diff(bounds))


def count_patients(
    patients: Integers | None, bounds: Integers, chosen: NDArray[np.bool_]
) -> Integers:
    """The number of patients in each group who have a `chosen` row, for each row of `chosen`."""
    if patients is not None:
        groups = group_numbers(bounds)
        people, person = np.unique(groups << 32 | patients, return_inverse=True)
        order = np.argsort(person, kind="stable")
        firsts = np.searchsorted(person[order], np.arange(len(people)))
        chosen = np.logical_or.reduceat(chosen[..., order], firsts, axis=-1)
        bounds = np.searchsorted(people >> 32, np.arange(len(bounds)))
    before = np.zeros((*chosen.shape[:-1], chosen.shape[-1] + 1), np.int64)
    np.cumsum(chosen, axis=-1, out=before[..., 1:])
    return before[..., bounds[1:]] - before[..., bounds[:-1]]


def group_counts(test: HeldOut, index: Integers | slice, bounds: Integers) -> Table:
    """The rows and patients of each group. `index` lists the rows of one group after another."""
    positive = test.labels[index] > 0
    patients = None if test.patients is None else test.patients[index]
    return {
        "rows": np.diff(bounds),
        "positives": count_patients(None, bounds, positive),
        "patients": count_patients(patients, bounds, np.ones_like(positive)),
        "positive_patients": count_patients(patients, bounds, positive),
        "negative_patients": count_patients(patients, bounds, ~positive),
    }


def large_sites(test: HeldOut) -> NDArray[np.bool_]:
    """Which sites are large enough to judge."""
    counts = group_counts(test, slice(None), test.bounds)
    fewest = np.minimum(counts["positive_patients"], counts["negative_patients"])
    return fewest >= ENOUGH_OF_EACH_CLASS


def total_counts(test: HeldOut) -> dict[str, int]:
    """The positive rows, the patients, and the most rows that any four patients have together."""
    patients, busiest = len(test.labels), 4
    if test.patients is not None:
        visits = np.sort(np.unique(test.patients, return_counts=True)[1])
        patients, busiest = len(visits), int(visits[-4:].sum())
    return {
        "test_positives": int(np.count_nonzero(test.labels)),
        "test_patients": patients,
        "four_patients_rows": busiest,
    }
