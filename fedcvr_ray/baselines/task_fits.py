"""The classical baselines of classes, numbers and times to an event, which their task fits."""

import numpy as np
from threadpoolctl import threadpool_limits

from fedcvr_ray.baselines.common import BaselineResult, learners, real_rows, site_logits
from fedcvr_ray.evaluation.evaluator import Evaluator
from fedcvr_ray.settings import Settings
from fedcvr_ray.tasks.base import Task
from fedcvr_ray.training.model import build_model

PENALTY = 1.0
"""As scikit-learn's linear models have by default."""


def task_baseline(task: Task, evaluator: Evaluator) -> BaselineResult:
    settings = evaluator.settings
    if settings.strategy == "site-prevalence":
        return _knowing_only_the_site(task, evaluator)
    (rows,) = learners(evaluator, pooled=True).values()
    with threadpool_limits(1):
        if settings.strategy == "pooled-boosting":
            trees = task.boosted(rows.features, rows.labels, settings.seed)
            return BaselineResult(evaluator.conclude_scores(lambda _, own: trees(own), True))
        weights = task.linear_fit(rows.features, rows.labels, PENALTY).astype(np.float32)
    model = build_model(Settings(model="linear"), rows.features.shape[1], objective=task.objective)
    evaluation = evaluator.conclude_scores(lambda _, own: model.logits(weights[None], own)[0], True)
    return BaselineResult(evaluation, weights=weights)


def _knowing_only_the_site(task: Task, evaluator: Evaluator) -> BaselineResult:
    """Each site's linear model without any feature: its mean, its classes' shares, its hazards."""
    models = {
        site: task.linear_outputs(task.linear_fit(features[:, :0], labels, PENALTY))
        for site, (features, labels) in real_rows(evaluator).items()
    }
    return BaselineResult(
        evaluator.conclude_scores(
            lambda site, rows: site_logits(evaluator, models, site, lambda own: own(rows[:, :0]))
        )
    )
