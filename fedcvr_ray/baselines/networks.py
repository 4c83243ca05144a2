"""`pooled` and `site-only`: the study's own model and local work, with nothing to aggregate."""

from dataclasses import replace

import numpy as np

from fedcvr_ray.arrays import Floats, Table
from fedcvr_ray.baselines.common import BaselineResult, learners, site_logits
from fedcvr_ray.evaluation.conclusion import site_slices
from fedcvr_ray.evaluation.evaluator import Evaluation, Evaluator
from fedcvr_ray.training.model import LocalPlan

Networks = dict[str, Floats]
"""Weights by the name of their site, with a row for each round."""

VALUES_AT_ONCE = 2**20
"""Rounds are scored when their weights, or their logits, would come to about this many."""


def train_networks(evaluator: Evaluator, pooled: bool) -> BaselineResult:
    """Each round starts a fresh optimiser, as a client does."""
    settings, model = evaluator.settings, evaluator.model
    seed = settings.training_seed(evaluator.validating)
    plan = LocalPlan.from_settings(replace(settings, mu=None), seed)
    trainer, rows = model.trainer(plan), learners(evaluator, pooled)
    sizes = np.concatenate([own.sizes for own in rows.values()])
    weights = np.tile(model.initial_weights(seed), (len(rows), 1))
    block = max(1, VALUES_AT_ONCE // max(weights.size, len(evaluator.test.labels)))

    losses, unscored, scores, diverged = [], [], [], None
    for round_number in range(1, settings.rounds + 1):
        loss = np.empty(len(rows))
        for number, own in enumerate(rows.values()):
            results = trainer.train(weights[number], own, np.array([number]), round_number)
            with np.errstate(over="ignore", invalid="ignore"):
                weights[number] += results.updates[0]
            loss[number] = results.losses[0]
        if not np.isfinite(weights).all():
            diverged = round_number
            break
        losses.append(np.average(loss, weights=sizes))
        unscored.append(weights.copy())
        if len(unscored) == block:
            scores.append(_score(evaluator, list(rows), unscored))
            unscored = []
    if unscored:
        scores.append(_score(evaluator, list(rows), unscored))

    rounds: Table = {}
    if scores:
        rounds = {"round": np.arange(1, len(losses) + 1), "train_loss": np.array(losses)}
        rounds |= {name: np.concatenate([part[name] for part in scores]) for name in scores[0]}
    steps = len(losses) * int(plan.steps(sizes).sum())
    if diverged:
        return BaselineResult(Evaluation({}), rounds, None, steps, diverged)
    if pooled:
        return BaselineResult(evaluator.conclude(weights[0]), rounds, weights[0], steps)
    final = dict(zip(rows, weights[:, None], strict=True))
    evaluation = evaluator.conclude_scores(
        lambda site, features: _logits(evaluator, final, site, features)[0]
    )
    return BaselineResult(evaluation, rounds, None, steps)


def _logits(evaluator: Evaluator, networks: Networks, site: str, features: Floats) -> Floats:
    return site_logits(networks, site, lambda weights: evaluator.model.logits(weights, features))


def _score(evaluator: Evaluator, names: list[str], rounds: list[Floats]) -> Table:
    networks, test = dict(zip(names, np.stack(rounds, axis=1), strict=True)), evaluator.test
    logits = [
        _logits(evaluator, networks, site, test.features[rows])
        for site, rows in site_slices(test).items()
    ]
    return evaluator.score_logits(np.concatenate(logits, axis=1))
