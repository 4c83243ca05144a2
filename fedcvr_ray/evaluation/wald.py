"""Wald's standard errors of a logistic model's weights, where they mean what they seem to."""

import numpy as np

from fedcvr_ray.arrays import Doubles, Floats
from fedcvr_ray.datasets.held_out import site_training_rows
from fedcvr_ray.datasets.sites import Dataset
from fedcvr_ray.evaluation.risk import risks
from fedcvr_ray.results.small_counts import is_small
from fedcvr_ray.settings import Settings

MOST_INPUTS = 200
NEAR_THE_MAXIMUM = 0.25
"""In standard errors. An interval that is off by this much still covers in 94% of cases."""


def wald_errors(dataset: Dataset, settings: Settings, weights: Floats) -> Doubles | None:
    """Each weight's error, the intercept's last. None unless the weights maximise the likelihood.

    A private fit gets none: they would ignore its noise, and they read the rows without any.
    """
    schema, inputs = dataset.schema, len(dataset.feature_names)
    if schema.label.kind != "binary":
        return None
    if settings.sigma != 0 or schema.patient or not len(weights) - 1 == inputs <= MOST_INPUTS:
        return None
    parts = [site_training_rows(site, schema, settings, False) for site in dataset.sites]
    features, labels = map(np.concatenate, zip(*parts, strict=True))
    rows = np.c_[features, np.ones(len(labels))]
    risk, varies = risks(rows @ weights), np.append(np.ptp(features, axis=0) > 0, True)
    rows = rows[:, varies]
    information = (rows.T * (risk * (1 - risk))) @ rows
    if np.linalg.matrix_rank(information, hermitian=True) < len(information):
        return None
    covariance, errors = np.linalg.inv(information), np.full(len(weights), np.nan)
    errors[varies] = np.sqrt(abs(covariance.diagonal()))
    if not (abs(covariance @ ((labels - risk) @ rows)) < NEAR_THE_MAXIMUM * errors[varies]).all():
        return None
    if not settings.benchmark_data:
        errors[:-1][_rest_on_few(features, labels)] = np.nan
    return errors


def _rest_on_few(features: Floats, labels: Floats) -> np.ndarray:
    """The inputs whose usual value, or any other, few patients of one class have."""
    unusual = features != np.median(features, axis=0)
    counts = [side[labels == label].sum(axis=0) for side in (unusual, ~unusual) for label in (0, 1)]
    two_valued = ((features == features.min(axis=0)) | (features == features.max(axis=0))).all(0)
    return is_small(np.array(counts[:2])).any(0) | (two_valued & is_small(np.array(counts)).any(0))
