"""Shared noise under `secure`, and the private defaults against the recipe written out."""

import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from scipy import stats
from scipy.special import expit, logit

import fedcvr_ray
from fedcvr_ray import InputError
from fedcvr_ray.algorithm.client_block import ClientBlock
from fedcvr_ray.algorithm.messages import SUM_UNIT, Request
from fedcvr_ray.algorithm.round import client_round
from fedcvr_ray.arrays import ClientRows

OWN_MODEL = f"{Path(__file__).parents[2]}/examples/own_model.py:WideAndDeep"
SECURE = {"mechanism": "secure", "sigma": 3, "clip": 0.5, "clients": 40, "strategy": "fedavg"}


def summed_gradient(run, clients):
    """What these clients' messages add up to in one round, on made-up rows."""
    sizes, random = run.layout.sizes, np.random.default_rng(0)
    features = random.normal(size=(sizes.sum(), 13)).astype(np.float32)
    index = np.arange(sizes.sum())
    rows = ClientRows(
        features, np.zeros(len(index), np.float32), index, sizes.cumsum() - sizes, sizes
    )
    request = Request(1, run.first_weights()[None], np.array([math.inf]), clients, None)
    reply = client_round(ClientBlock([run], 0, len(sizes), rows), request)
    total = reply.updates[0] * SUM_UNIT * run.mechanism.expected_weight
    return total * run.settings.sampling_rate / -run.settings.client_lr


@pytest.mark.parametrize(
    ("given", "honest"),
    [
        ({}, 32),
        ({"honest_share": 1}, 39),
        ({"clients": 5, "sampling_rate": 0.5}, 4),
        ({"client_dropout": 0.25}, int(0.8 * stats.binom.ppf(0.01, 40, 0.75))),
        ({"participation": 0.5, "client_dropout": 0.2}, int(0.8 * stats.binom.ppf(0.01, 40, 0.4))),
        ({"model": OWN_MODEL, "width": 1000, "clients": 5, "sampling_rate": 0.05}, 4),
    ],
)
def test_the_honest_clients_noise_alone_has_the_variance_that_is_accounted(planned, given, honest):
    (run,) = planned(**SECURE | {"model": "mlp-128-128"} | given).runs
    assert run.mechanism.honest == honest
    clients = np.arange(run.layout.clients)[-honest:]
    silent = replace(run, mechanism=replace(run.mechanism, sigma=0))
    noise = summed_gradient(run, clients) - summed_gradient(silent, clients)
    assert stats.kstest(noise, stats.norm(0, 3 * 0.5).cdf).pvalue > 0.001
    assert noise.std() == pytest.approx(3 * 0.5, rel=0.02)


def test_epsilon_is_that_of_record_at_the_same_sigma(planned):
    given = SECURE | {"sampling_rate": 0.3, "participation": 0.5, "init": "xavier"}
    secure, record = (planned(**given | {"mechanism": m}).runs[0] for m in ("secure", "record"))
    assert secure.guarantee.epsilon_patient == record.guarantee.epsilon_patient


def test_a_round_short_of_the_quorum_moves_nothing_and_is_counted():
    given = SECURE | {"client_dropout": 0.5, "rounds": 700, "strategy": "fedcvr", "average_last": 0}
    results = fedcvr_ray.run(**given)
    short = results.rounds["participants"] < stats.binom.ppf(0.01, 40, 0.5)
    assert 0 < short.sum() == results.runs["rounds_withheld"].item() < 15
    assert ((results.rounds["log_loss"].diff() == 0) == short)[1:].all()


@pytest.mark.parametrize(
    "given",
    [
        {"local_steps": 2},
        {"local_epochs": 1, "sampling_rate": 0.5},
        {"client_optimizer": "adam"},
        {"weighting": "equal"},
        {"finetune_epochs": 1},
        {"strategy": "scaffold"},
    ],
    ids=str,
)
def test_secure_refuses_what_is_built_from_one_message(planned, given):
    with pytest.raises(InputError, match="only their sum is private"):
        planned(**SECURE | given)


@pytest.mark.parametrize("mechanism", ["record", "secure", "central"])
def test_the_default_recipe_without_noise(planned, mechanism):
    given = {"mechanism": mechanism, "sigma": 0, "clip_without_noise": True, "rounds": 8}
    plan = planned(**given, strategy="fedavg", server_lr=7, clients=12, partition="quantity")
    rows, clip = plan.client_rows(), plan.runs[0].settings.clip
    sizes = np.array([len(y) for _, y in rows])
    cap = int(sizes.mean()) if mechanism == "central" else sizes.max()
    shares, visited = np.minimum(sizes, cap) / cap, []
    weights = np.zeros(14)
    weights[-1] = 1.1 * logit(np.average([y.mean() for _, y in rows], weights=shares))
    for _ in range(8):
        total = 0
        for (x, y), share in zip(rows, shares, strict=True):
            residuals = (expit(x @ weights) - y) * np.minimum(1, 2 / np.linalg.norm(x, axis=1))
            update = -0.1 * share * x.T @ residuals / len(y)
            total += update * (min(1, clip / np.linalg.norm(update)) if cap < sizes.max() else 1)
        weights = weights + 7 * total / shares.sum()
        visited.append(weights)
    np.testing.assert_allclose(plan.records()[0].weights, np.mean(visited[4:], 0), atol=1e-5)


@pytest.mark.parametrize(
    ("mechanism", "draws", "units"),
    [("record", 8, 4125), ("secure", 8 / 6, 4125), ("central", 1, 8), ("local", 8, 8)],
)
def test_the_prevalence_has_the_noise_that_is_accounted(planned, mechanism, draws, units):
    given = {"mechanism": mechanism, "model": "logistic", "init": "prevalence", "clients": 8}
    given |= {"sigma": 20 if units > 8 else 0.05, "rounds": 1, "server_lr": 1e-12}
    given |= {"local_steps": 1} | ({"weighting": "equal"} if units == 8 else {})
    plan = planned(**given)
    (run,) = plan.runs
    keys = [bytes([at]) for at in range(150)]
    runs = [replace(run, run_id=key.hex(), opening=replace(run.opening, key=key)) for key in keys]
    estimates = expit([record.weights[-1] / 1.1 for record in plan.records(runs=runs)])
    expected = 0.5 * run.guarantee.ledger.opening * math.sqrt(draws) / units
    assert np.std(estimates) == pytest.approx(expected, rel=0.17)


def test_a_named_model_or_rate_is_used_as_given():
    given = {"mechanism": "secure", "epsilon_patient": 1, "rounds": 2}
    row = fedcvr_ray.run(**given, model="mlp-4", server_lr=0.123).runs.iloc[0]
    assert row[["model", "server_lr", "bound"]].tolist() == ["mlp-4", 0.123, "gradient"]
    default = fedcvr_ray.run(**given).runs["server_lr"].item()
    searched = fedcvr_ray.run(**given, search={"server_lr": "grid"}).search["server_lr"]
    assert searched.median() == default
