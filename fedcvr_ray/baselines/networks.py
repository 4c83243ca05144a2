"""The study's own model trained with nothing to aggregate: `pooled`, `site-only`, fine-tuning."""

from dataclasses import replace

import numpy as np

from fedcvr_ray.algorithm.alone import first_weights, train_alone
from fedcvr_ray.algorithm.client_block import bounded
from fedcvr_ray.algorithm.run import Run
from fedcvr_ray.arrays import ClientRows, Floats, Table, joined
from fedcvr_ray.baselines.common import (
    BaselineResult,
    as_one_client,
    learners,
    real_rows,
    site_logits,
)
from fedcvr_ray.datasets.clients.site_clients import SiteClients
from fedcvr_ray.evaluation.conclusion import site_slices
from fedcvr_ray.evaluation.evaluator import Evaluation, Evaluator
from fedcvr_ray.privacy.mechanisms.base import Mechanism

Networks = dict[str, Floats]
"""Weights by the name of their site, with a row for each round."""

VALUES_AT_ONCE = 2**20
"""Rounds are scored when their weights, or their logits, would come to about this many."""


def train_networks(run: Run, evaluator: Evaluator, pooled: bool) -> BaselineResult:
    """Each round starts a fresh optimiser, as a client does."""
    if run.mechanism.by_patient:
        names, rows = list(run.layout.sites), _patients(run, evaluator)
        if pooled:
            whole = rows.sizes.sum(keepdims=True)
            names, rows = ["pooled"], replace(rows, starts=np.zeros_like(whole), sizes=whole)
    else:
        by_name = learners(evaluator, pooled)
        names, rows = list(by_name), joined(list(by_name.values()))
    all_rounds = range(1, run.settings.rounds + 1)
    block = max(1, VALUES_AT_ONCE // max(len(names) * run.model.size, len(evaluator.test.labels)))

    losses: list[float] = []
    unscored, scores, steps, diverged = [], [], 0, None
    for weights, diagnostics in train_alone(run, rows, first_weights(run, rows), all_rounds):
        if not np.isfinite(weights).all():
            diverged = len(losses) + 1
            break
        losses.append(diagnostics["train_loss"])
        steps += int(diagnostics["local_steps"])
        unscored.append(weights)
        if len(unscored) == block:
            scores.append(_score(evaluator, names, unscored))
            unscored = []
    if unscored:
        scores.append(_score(evaluator, names, unscored))

    rounds: Table = {}
    if scores:
        rounds = {"round": np.arange(1, len(losses) + 1), "train_loss": np.array(losses)}
        rounds |= {name: np.concatenate([part[name] for part in scores]) for name in scores[0]}
    if diverged:
        return BaselineResult(Evaluation({}), rounds, None, steps, diverged)
    if pooled:
        return BaselineResult(evaluator.conclude(weights[0]), rounds, weights[0], steps)
    final = dict(zip(names, weights[:, None], strict=True))
    evaluation = evaluator.conclude_scores(
        lambda site, features: _logits(evaluator, final, site, features)[0]
    )
    return BaselineResult(evaluation, rounds, None, steps)


def fine_tuned(run: Run, evaluator: Evaluator, weights: Floats) -> dict[str, Floats]:
    """Each training site's own copy of the final model, after one more round alone."""
    settings, layout, mechanism = run.settings, run.layout, run.mechanism.for_finetuning()
    if mechanism.by_patient and layout.clients == len(layout.sites) and not layout.rows_per_client:
        names, rows = list(layout.sites), _patients(run, evaluator)
    else:
        mechanism, by_name = Mechanism.for_finetuning(mechanism), real_rows(evaluator)
        names, rows = list(by_name), joined([as_one_client(*own) for own in by_name.values()])
    run = replace(
        run,
        settings=replace(settings, server_lr=None, average_last=0.0),
        plan=replace(run.plan, local_epochs=settings.finetune_epochs, local_steps=None),
        mechanism=mechanism,
    )
    further = range(settings.rounds + 1, settings.rounds + 2)
    ((personal, _),) = train_alone(run, rows, weights, further)
    return dict(zip(names, personal, strict=True))


def _patients(run: Run, evaluator: Evaluator) -> ClientRows:
    """Each site as the one client that it is in a federation, with every patient on its roster."""
    dataset, layout = evaluator.dataset, run.layout
    sites = {site.name: site for site in dataset.sites}
    parts = [
        SiteClients(sites[name], dataset.schema, run.settings, layout, run.validating).rows(own)
        for name, own in zip(layout.sites, np.arange(layout.clients)[:, None], strict=True)
    ]
    return bounded(run, joined(parts))


def _logits(evaluator: Evaluator, networks: Networks, site: str, features: Floats) -> Floats:
    score = evaluator.model.logits
    return site_logits(evaluator, networks, site, lambda weights: score(weights, features))


def _score(evaluator: Evaluator, names: list[str], rounds: list[Floats]) -> Table:
    networks, test = dict(zip(names, np.stack(rounds, axis=1), strict=True)), evaluator.test
    logits = [
        _logits(evaluator, networks, site, test.features[rows])
        for site, rows in site_slices(test).items()
    ]
    return evaluator.score_logits(np.concatenate(logits, axis=-1))
