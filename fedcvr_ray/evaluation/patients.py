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
    """The number of patients in each group who have a `chosen` row."""
    groups = group_numbers(bounds)[chosen]
    if patients is not None:
        groups = np.unique(groups << 32 | patients[chosen]) >> 32
    return np.bincount(groups, minlength=len(bounds) - 1)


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


def patient_totals(test: HeldOut) -> dict[str, int]:
    """The number of patients, and the most rows that any four of them have together."""
    if test.patients is None:
        return {"test_patients": len(test.labels), "four_patients_rows": 4}
    visits = np.sort(np.unique(test.patients, return_counts=True)[1])
    return {"test_patients": len(visits), "four_patients_rows": int(visits[-4:].sum())}
