"""An existing risk score in the file, as a baseline."""

import numpy as np

from fedcvr_ray.arrays import Floats
from fedcvr_ray.datasets.held_out import held_out_rows
from fedcvr_ray.datasets.members import holds_risks
from fedcvr_ray.datasets.sites import Dataset
from fedcvr_ray.datasets.splits import split_site
from fedcvr_ray.evaluation.risk import logits_of
from fedcvr_ray.settings import Settings
from fedcvr_ray.tasks.ridge import ridge_logistic


def score_logits(dataset: Dataset, settings: Settings, column: str, validating: bool) -> Floats:
    """The logit of each held-out row. A row without a score gets the training rows' prevalence.

    Points become risks by a logistic fit on the training rows.
    """
    training, labels = [], []
    for site in dataset.sites:
        split = split_site(site, settings, validating)
        training.append(site.scores[column][split.training])
        labels.append(site.labels[split.training])
    scores, outcomes = np.concatenate(training), np.concatenate(labels)
    parts = held_out_rows(dataset, settings, validating)
    test = np.concatenate([site.scores[column][rows] for site, rows in parts])
    prevalence = (outcomes.sum() + 0.5) / (len(outcomes) + 1)
    if holds_risks(dataset, column):
        return logits_of(np.nan_to_num(test, nan=prevalence))
    logits = np.full(len(test), np.nan)
    if (known := ~np.isnan(scores)).any():
        centre, scale = scores[known].mean(), scores[known].std() or 1.0
        slope, intercept = ridge_logistic(((scores - centre) / scale)[known, None], outcomes[known])
        logits = intercept + slope * (test - centre) / scale
    return np.nan_to_num(logits, nan=np.log(prevalence / (1 - prevalence))).astype(np.float32)
