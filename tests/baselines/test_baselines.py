from dataclasses import replace

import numpy as np
import pytest
from scipy.special import expit
from sklearn.linear_model import LogisticRegression

import fedcvr_ray
from fedcvr_ray.baselines import networks
from fedcvr_ray.baselines.run import run_baseline
from fedcvr_ray.datasets.held_out import held_out, site_training_rows
from fedcvr_ray.datasets.loading import load_dataset
from fedcvr_ray.measures import METRICS
from fedcvr_ray.settings import BASELINES, Settings
from fedcvr_ray.study.planner import Planner
from fedcvr_ray.study.sources import Sources
from fedcvr_ray.training.model import build_model

DESCENT = Settings(
    model="logistic", dropout=None, clip=None, split_seed=42, rounds=3, local_epochs=2,
    client_optimizer="sgd", client_lr=0.5, batch_size=5000, positive_weight=2.0,
)  # fmt: skip

PLAIN_DESCENT = ("model", "client_optimizer", "client_lr", "batch_size", "positive_weight")


@pytest.fixture(scope="module")
def dataset():
    return load_dataset("cardio5")


def run(dataset, settings, validating=False):
    planner = Planner(Sources(), b"")
    planner.dataset = lambda _: dataset
    return run_baseline(dataset, planner.plan(planner.identify(settings, validating)))


def training_rows(dataset, settings):
    sites = [site for site in dataset.sites if site.name != settings.holdout]
    return {site.name: site_training_rows(site, dataset.schema, settings, False) for site in sites}


def pooled_rows(dataset, settings):
    return map(np.concatenate, zip(*training_rows(dataset, settings).values(), strict=True))


def descend(features, labels, seed=DESCENT.seed):
    inputs = np.c_[features, np.ones(len(labels))]
    weights = build_model(DESCENT, 13, None).initial_weights(seed).astype(float)
    for _ in range(6):
        weights -= (
            0.5 * inputs.T @ ((expit(inputs @ weights) - labels) * (1 + labels)) / len(labels)
        )
    return weights


def test_pooled_is_gradient_descent_on_all_rows(dataset):
    settings = replace(DESCENT, strategy="pooled")
    result = run(dataset, settings)
    assert result.weights == pytest.approx(descend(*pooled_rows(dataset, settings)), abs=1e-5)
    assert (result.local_steps_total, list(result.rounds["round"])) == (6, [1, 2, 3])


@pytest.mark.parametrize("holdout", [None, "hungarian"])
@pytest.mark.parametrize("strategy", ["site-only", "site-prevalence"])
def test_a_site_uses_its_own_model_or_the_mean_risk_of_the_others(dataset, strategy, holdout):
    settings = replace(DESCENT, strategy=strategy, holdout=holdout)
    test, risks = held_out(dataset, settings, False), {}
    for site, (features, labels) in training_rows(dataset, settings).items():
        weights = descend(features, labels, settings.training_seed(False))
        risks[site] = expit(test.features @ weights[:-1] + weights[-1])
        if strategy == "site-prevalence":
            risks[site][:] = np.average(labels, weights=1 + labels)
    owners = np.repeat(test.sites, np.diff(test.bounds))
    mean = np.mean(list(risks.values()), axis=0)
    risk = np.array([risks.get(site, mean)[row] for row, site in enumerate(owners)])
    result = run(dataset, settings)
    brier = np.mean((risk - test.labels) ** 2)
    assert result.evaluation.summary["brier"] == pytest.approx(brier, abs=1e-6)
    assert result.weights is None


@pytest.mark.parametrize("strategy", ["pooled", "site-only"])
def test_rounds_end_in_the_summary_whatever_the_block(dataset, strategy, monkeypatch):
    settings = Settings(strategy=strategy, rounds=5, local_epochs=1, clip=None, split_seed=42)
    whole = run(dataset, settings)
    monkeypatch.setattr(networks, "VALUES_AT_ONCE", 7000)
    np.testing.assert_equal(run(dataset, settings).rounds, whole.rounds)
    assert all(whole.rounds[name][-1] == whole.evaluation.summary[name] for name in METRICS)


def test_pooled_logistic_is_scikit_learns_fit(dataset):
    settings = replace(DESCENT, strategy="pooled-logistic", model="mlp-8", preprocessing="site")
    fitted = LogisticRegression(class_weight={0: 1, 1: 2}).fit(*pooled_rows(dataset, settings))
    test = held_out(dataset, settings, False)
    brier = np.mean((fitted.predict_proba(test.features)[:, 1] - test.labels) ** 2)
    assert run(dataset, settings).evaluation.summary["brier"] == pytest.approx(brier, abs=1e-4)


@pytest.mark.parametrize(
    ("strategy", "auc"),
    [("pooled-logistic", 0.80), ("pooled-boosting", 0.81), ("site-prevalence", 0.68)],
)
def test_baselines_reach_their_known_auc(dataset, strategy, auc):
    results = [run(dataset, Settings(strategy=strategy, split_seed=seed)) for seed in range(42, 47)]
    aucs = [result.evaluation.summary["auc"] for result in results]
    assert np.mean(aucs) == pytest.approx(auc, abs=0.02)


@pytest.mark.parametrize("strategy", BASELINES[:4])
def test_resampling_raises_recall(dataset, strategy):
    settings = replace(DESCENT, strategy=strategy, positive_weight=1.0, rounds=20)
    plain, balanced = (
        run(dataset, replace(settings, resample=resample), validating=True).evaluation.summary
        for resample in (None, "smote-tomek")
    )
    assert balanced["recall"] > plain["recall"] + 0.05


@pytest.mark.parametrize("strategy", ["pooled", "site-only"])
def test_an_overflow_is_reported_with_its_round(dataset, strategy):
    settings = replace(DESCENT, strategy=strategy, model="mlp-8-8", dropout=0.0, client_lr=1e30)
    result = run(dataset, settings)
    assert (result.diverged_round, result.weights) == (1, None)


def test_fine_tuning_is_gradient_descent_on_each_sites_own_rows(dataset):
    given = {"strategy": "fedprox", "mu": 1.0, "server_lr": 1e-12, "rounds": 1, "local_epochs": 2}
    given |= {name: getattr(DESCENT, name) for name in PLAIN_DESCENT}
    test, expected = held_out(dataset, DESCENT, False), []
    for at, (features, labels) in enumerate(training_rows(dataset, DESCENT).values()):
        weights, rows = descend(features, labels), slice(*test.bounds[at : at + 2])
        risk = expit(test.features[rows] @ weights[:-1] + weights[-1])
        expected.append(np.mean((risk - test.labels[rows]) ** 2))
    found = fedcvr_ray.run(**given, finetune_epochs=6).sites["brier"]
    assert found.tolist() == pytest.approx(expected, abs=1e-5)


def test_a_held_out_site_is_not_fine_tuned():
    given = {"holdout": "cleveland", "rounds": 1, "model": "logistic"}
    tuned, plain = (fedcvr_ray.run(**given, finetune_epochs=n).runs["brier"][0] for n in (3, 0))
    assert tuned == plain
