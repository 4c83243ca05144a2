"""What the baselines share: their rows, their result, and the rule for a site that has no model."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np

from fedcvr_ray.arrays import ClientRows, Floats, Table
from fedcvr_ray.datasets.held_out import site_training_rows
from fedcvr_ray.evaluation.evaluator import Evaluation, Evaluator
from fedcvr_ray.streams import stream

Fitted = TypeVar("Fitted")


@dataclass(frozen=True)
class BaselineResult:
    """`weights` is None unless the baseline ends in one network for all sites."""

    evaluation: Evaluation
    rounds: Table = field(default_factory=dict)
    weights: Floats | None = None
    local_steps_total: int = 0
    diverged_round: int | None = None


def as_one_client(features: Floats, labels: Floats) -> ClientRows:
    rows = len(labels)
    return ClientRows(features, labels, np.arange(rows), np.array([0]), np.array([rows]))


def real_rows(evaluator: Evaluator) -> dict[str, tuple[Floats, Floats]]:
    """The features and labels of each site that trains."""
    dataset, settings = evaluator.dataset, evaluator.settings
    parts = {
        site.name: site_training_rows(site, dataset.schema, settings, evaluator.validating)
        for site in dataset.sites
    }
    return {name: part for name, part in parts.items() if len(part[1])}


def learners(evaluator: Evaluator, pooled: bool) -> dict[str, ClientRows]:
    """Each model's training rows, resampled if asked: one model for each site, or one for all."""
    settings, parts = evaluator.settings, real_rows(evaluator)
    if pooled:
        features, labels = map(np.concatenate, zip(*parts.values(), strict=True))
        parts = {"pooled": (features, labels)}
    rows = {name: as_one_client(*part) for name, part in parts.items()}
    if settings.resample is None:
        return rows
    from fedcvr_ray.datasets.clients.resampling import smote_tomek

    seed = settings.training_seed(evaluator.validating)
    return {name: smote_tomek(rows[name], stream(seed, "resample", name)) for name in rows}


def site_logits(
    evaluator: Evaluator,
    models: Mapping[str, Fitted],
    site: str,
    logits: Callable[[Fitted], Floats],
) -> Floats:
    """A site uses its own model. One that has none takes the mean of the models."""
    usable = [models[site]] if site in models else list(models.values())
    if len(usable) == 1:
        return logits(usable[0])
    return evaluator.mean_logits(map(logits, usable), len(usable))
