"""The standard error of an AUC, which a summary over held-out sites weights them by."""

import math
from itertools import pairwise

import numpy as np

from fedcvr_ray.arrays import Doubles, Floats, Integers
from fedcvr_ray.datasets.held_out import HeldOut


def auc_errors(logits: Floats, test: HeldOut) -> Doubles:
    """The error at each site, and last that of all rows together."""
    patients = np.arange(len(logits)) if test.patients is None else test.patients
    spans = [slice(*ends) for ends in pairwise(test.bounds)] + [slice(None)]
    return np.array([auc_error(logits[own], test.labels[own] > 0, patients[own]) for own in spans])


def auc_error(scores: Floats, positive: np.ndarray, patients: Integers) -> float:
    """DeLong's error. A patient's rows are summed first, since they are not independent."""
    influence = np.zeros(len(scores))
    for own, sign in ((positive, 1), (~positive, -1)):
        if (people := len(np.unique(patients[own]))) < 2 or own.all():
            return math.nan
        others = np.sort(scores[~own])
        below = others.searchsorted(scores[own]) + others.searchsorted(scores[own], "right")
        placements = sign * below / (2 * len(others))
        correction = math.sqrt(people / (people - 1))
        influence[own] = (placements - placements.mean()) / len(placements) * correction
    by_patient = np.bincount(np.unique(patients, return_inverse=True)[1], influence)
    return math.sqrt(by_patient @ by_patient)
