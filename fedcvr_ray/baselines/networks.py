"""The study's own model trained with nothing to aggregate: `pooled`, `site-only`, fine-tuning."""

from dataclasses import replace

import numpy as np

from fedcvr_ray.algorithm.alone import train_alone
from fedcvr_ray.algorithm.run import Run
from fedcvr_ray.arrays import Floats, Table
from fedcvr_ray.baselines.common import (
    BaselineResult,
    as_one_client,
    learners,
    real_rows,
    site_logits,
)
from fedcvr_ray.evaluation.conclusion import site_slices
from fedcvr_ray.evaluation.evaluator import Evaluation, Evaluator

Networks = dict[str, Floats]
"""Weights by the name of their site, with a row for each round."""

VALUES_AT_ONCE = 2**20
"""Rounds are scored when their weights, or their logits, would come to about this many."""


def train_networks(run: Run, evaluator: Evaluator, pooled: bool) -> BaselineResult:
    """Each round starts a fresh optimiser, as a client does."""
    rows, all_rounds = learners(evaluator, pooled), range(1, run.settings.rounds + 1)
    block = max(1, VALUES_AT_ONCE // max(len(rows) * run.model.size, len(evaluator.test.labels)))

    losses: list[float] = []
    unscored, scores, steps, diverged = [], [], 0, None
    for weights, diagnostics in train_alone(run, [*rows.values()], run.first_weights(), all_rounds):
        if not np.isfinite(weights).all():
            diverged = len(losses) + 1
            break
        losses.append(diagnostics["train_loss"])
        steps += int(diagnostics["local_steps"])
        unscored.append(weights)
        if len(unscored) == block:
            scores.append(_score(evaluator, list(rows), unscored))
            unscored = []
    if unscored:
        scores.append(_score(evaluator, list(rows), unscored))

    rounds: Table = {}
    if scores:
        rounds = {"round": np.arange(1, len(losses) + 1), "train_loss": np.array(losses)}
        rounds |= {name: np.concatenate([part[name] for part in scores]) for name in scores[0]}
    if diverged:
        return BaselineResult(Evaluation({}), rounds, None, steps, diverged)
    if pooled:
        return BaselineResult(evaluator.conclude(weights[0]), rounds, weights[0], steps)
    final = dict(zip(rows, weights[:, None], strict=True))
    evaluation = evaluator.conclude_scores(
        lambda site, features: _logits(evaluator, final, site, features)[0]
    )
    return BaselineResult(evaluation, rounds, None, steps)


def fine_tuned(run: Run, evaluator: Evaluator, weights: Floats) -> dict[str, Floats]:
    """Each training site's own copy of the final model, after one more round alone."""
    rows = {site: as_one_client(*own) for site, own in real_rows(evaluator).items()}
    plan = replace(run.plan, local_epochs=run.settings.finetune_epochs, local_steps=None)
    further = range(run.settings.rounds + 1, run.settings.rounds + 2)
    ((personal, _),) = train_alone(replace(run, plan=plan), [*rows.values()], weights, further)
    return dict(zip(rows, personal, strict=True))


def _logits(evaluator: Evaluator, networks: Networks, site: str, features: Floats) -> Floats:
    return site_logits(networks, site, lambda weights: evaluator.model.logits(weights, features))


def _score(evaluator: Evaluator, names: list[str], rounds: list[Floats]) -> Table:
    networks, test = dict(zip(names, np.stack(rounds, axis=1), strict=True)), evaluator.test
    logits = [
        _logits(evaluator, networks, site, test.features[rows])
        for site, rows in site_slices(test).items()
    ]
    return evaluator.score_logits(np.concatenate(logits, axis=1))
