"""The standard errors by which a summary over held-out sites weights them.

A patient's rows are summed first, since they are not independent.
"""

import math
from itertools import pairwise

import numpy as np

from fedcvr_ray.arrays import Doubles, Floats, Integers
from fedcvr_ray.datasets.held_out import HeldOut


def standard_errors(logits: Floats, test: HeldOut) -> dict[str, Doubles]:
    """The errors at each site, and last those of all rows together."""
    patients = np.arange(len(logits)) if test.patients is None else test.patients
    spans = [slice(*ends) for ends in pairwise(test.bounds)] + [slice(None)]
    positive = test.labels > 0
    return {
        "auc_error": np.array([auc_error(logits[s], positive[s], patients[s]) for s in spans]),
        "events_error": np.array([events_error(positive[s], patients[s]) for s in spans]),
    }


def events_error(positive: np.ndarray, patients: Integers) -> float:
    """Of the log of the number of events. With one row each, it is √(1/events - 1/rows)."""
    if not positive.any():
        return math.nan
    return _summed_by_patient(positive - positive.mean(), patients) / int(positive.sum())


def auc_error(scores: Floats, positive: np.ndarray, patients: Integers) -> float:
    """DeLong's error."""
    influence = np.zeros(len(scores))
    for own, sign in ((positive, 1), (~positive, -1)):
        if (people := len(np.unique(patients[own]))) < 2 or own.all():
            return math.nan
        others = np.sort(scores[~own])
        below = others.searchsorted(scores[own]) + others.searchsorted(scores[own], "right")
        placements = sign * below / (2 * len(others))
        correction = math.sqrt(people / (people - 1))
        influence[own] = (placements - placements.mean()) / len(placements) * correction
    return _summed_by_patient(influence, patients)


def _summed_by_patient(influence: Doubles, patients: Integers) -> float:
    by_patient = np.bincount(np.unique(patients, return_inverse=True)[1], influence)
    return math.sqrt(by_patient @ by_patient)
