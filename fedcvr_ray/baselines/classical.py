"""Logistic regression and gradient boosting on all rows, from scikit-learn."""

import numpy as np
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegression
from threadpoolctl import threadpool_limits

from fedcvr_ray.arrays import Doubles, Floats
from fedcvr_ray.baselines.common import BaselineResult, learners
from fedcvr_ray.errors import FedCVRError
from fedcvr_ray.evaluation.evaluator import Evaluator
from fedcvr_ray.settings import Settings
from fedcvr_ray.tasks.base import BOOSTING
from fedcvr_ray.training.model import build_model


def pooled_logistic(evaluator: Evaluator) -> BaselineResult:
    """The fit becomes the weights of the built-in `logistic` model, so it can be exported."""
    with threadpool_limits(1):
        fitted = LogisticRegression(max_iter=1000).fit(*_weighted_rows(evaluator))
    weights = np.append(fitted.coef_, fitted.intercept_).astype(np.float32)
    model = build_model(Settings(model="logistic", dropout=None), fitted.n_features_in_, None)
    evaluation = evaluator.conclude_scores(lambda _, rows: model.logits(weights[None], rows)[0])
    return BaselineResult(evaluation, weights=weights)


def pooled_boosting(evaluator: Evaluator) -> BaselineResult:
    trees = HistGradientBoostingClassifier(**BOOSTING, random_state=evaluator.settings.seed)
    with threadpool_limits(1):
        trees.fit(*_weighted_rows(evaluator))
        return BaselineResult(
            evaluator.conclude_scores(lambda _, rows: trees.decision_function(rows))
        )


def _weighted_rows(evaluator: Evaluator) -> tuple[Doubles, Floats, Doubles | None]:
    (rows,) = learners(evaluator, pooled=True).values()
    settings = evaluator.settings
    if rows.labels.all() or not rows.labels.any():
        raise FedCVRError(
            f"{settings.strategy} needs both classes among its training rows, and they hold one. "
            "Hold out another site, or check the label's rule."
        )
    weights = np.where(rows.labels > 0, settings.positive_weight, 1.0)
    weighted = settings.positive_weight != 1  # boosting bins its features slowly when weighted
    return rows.features.astype(np.float64), rows.labels, weights if weighted else None
