"""Makes the run of a baseline. Clients and partitions play no part in one."""

import numpy as np

from fedcvr_ray.algorithm.run import Run
from fedcvr_ray.baselines.common import BaselineResult, real_rows, site_logits
from fedcvr_ray.baselines.networks import train_networks
from fedcvr_ray.baselines.score import score_logits
from fedcvr_ray.baselines.task_fits import task_baseline
from fedcvr_ray.datasets.sites import Dataset
from fedcvr_ray.evaluation.conclusion import conclude_logits
from fedcvr_ray.evaluation.evaluator import Evaluator
from fedcvr_ray.evaluation.risk import logits_of
from fedcvr_ray.settings import score_column
from fedcvr_ray.tasks.binary import Binary

__all__ = ["BaselineResult", "run_baseline"]


def run_baseline(dataset: Dataset, run: Run) -> BaselineResult:
    settings = run.settings
    evaluator = run.task.evaluator(dataset, settings, run.model, run.validating)
    if settings.strategy in ("pooled", "site-only"):
        return train_networks(run, evaluator, pooled=settings.strategy == "pooled")
    if not isinstance(run.task, Binary):
        return task_baseline(run.task, evaluator)
    if settings.strategy == "site-prevalence":
        return _site_prevalence(evaluator)
    if column := score_column(settings.strategy):
        logits = score_logits(dataset, settings, column, run.validating)
        return BaselineResult(conclude_logits(evaluator.test, logits, settings, run.validating))
    # Importing scikit-learn takes over a second, so only these two pay for it.
    from fedcvr_ray.baselines.classical import pooled_boosting, pooled_logistic

    fit = {"pooled-logistic": pooled_logistic, "pooled-boosting": pooled_boosting}
    return fit[settings.strategy](evaluator)


def _site_prevalence(evaluator: Evaluator) -> BaselineResult:
    """A row's risk is its site's share of positives, each counted `positive_weight` times."""
    shares = {}
    for site, (_, labels) in real_rows(evaluator).items():
        positives = np.count_nonzero(labels)
        weighted = positives * evaluator.settings.positive_weight
        shares[site] = weighted / (weighted + len(labels) - positives)
    evaluation = evaluator.conclude_scores(
        lambda site, rows: site_logits(
            evaluator, shares, site, lambda share: logits_of(np.full(len(rows), share))
        )
    )
    return BaselineResult(evaluation)
