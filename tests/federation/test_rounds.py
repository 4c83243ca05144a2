"""The round loop against a federation written out in plain numpy."""

import gc
import tracemalloc

import numpy as np
import pytest
from scipy import stats
from scipy.special import expit

import fedcvr_ray

FULL_BATCH = {
    "model": "logistic", "client_optimizer": "sgd", "client_lr": 0.2, "batch_size": 5000,
    "local_epochs": 3, "rounds": 6, "clients": 9,
}  # fmt: skip


def reference_weights(plan):
    run, clients = plan.runs[0], plan.client_rows()
    settings = run.settings
    shares = np.array([len(y) if settings.weighting == "rows" else 1 for _, y in clients], float)
    weights = run.model.initial_weights(settings.seed).astype(float)
    own_controls = np.zeros((len(clients), len(weights)))
    for round_number in range(1, settings.rounds + 1):
        cohort, updates = run.mechanism.schedule.asked(round_number), []
        control = np.average(own_controls, axis=0, weights=shares)
        for client in cohort:
            (x, y), local = clients[client], weights.copy()
            for _ in range(settings.local_epochs):
                gradient = x.T @ (expit(x @ local) - y) / len(y)
                gradient += (settings.mu or 0) * (local - weights) + control - own_controls[client]
                local -= settings.client_lr * gradient
            update = local - weights
            if settings.clip:
                update *= min(1, settings.clip / np.linalg.norm(update))
            if settings.strategy == "scaffold":
                own_controls[client] -= control + update / (3 * settings.client_lr)
            updates.append(update)
        if len(cohort):
            weights += np.average(updates, axis=0, weights=shares[cohort])
    return weights


@pytest.mark.parametrize(
    "settings",
    [
        {"strategy": "fedavg"},
        {"strategy": "fedavg", "weighting": "equal", "participation": 0.4},
        {"strategy": "fedavg", "clip": 0.05, "clip_without_noise": True},
        {"strategy": "fedprox", "mu": 0.5},
        {"strategy": "scaffold"},
        {"strategy": "scaffold", "participation": 0.5, "partition": "quantity"},
    ],
)
def test_a_run_equals_the_algorithm_written_out(planned, settings):
    plan = planned(**FULL_BATCH | settings)
    np.testing.assert_allclose(plan.records()[0].weights, reference_weights(plan), atol=2e-6)


@pytest.mark.parametrize("strategy", ["fedavg", "scaffold"])
def test_local_noise_has_the_stated_variance_in_the_mean(planned, strategy):
    settings = {
        "strategy": strategy,
        "rounds": 1,
        "clients": 12,
        "model": "mlp-128-128",
        "clip": 0.5,
    }
    plan = planned(**settings, sigma=[0, 2], clip_without_noise=True)
    clean, noised = plan.records()
    shares = plan.runs[0].layout.sizes / plan.runs[0].layout.training_rows
    deviation = 2 * 0.5 * np.linalg.norm(shares)
    assert stats.kstest((noised.weights - clean.weights) / deviation, "norm").pvalue > 0.01


def test_an_overflowing_rate_diverges_and_its_neighbours_go_on(planned):
    plan = planned(strategy="fedavg", server_lr=[1, 1e30], rounds=5)
    sound, wrecked = plan.records()
    assert (wrecked.summary["status"], wrecked.summary["diverged_round"]) == ("diverged", 1)
    assert wrecked.summary["auc"] is None and wrecked.weights is None
    assert sound.summary == plan.records(runs=plan.runs[:1])[0].summary | {
        "train_seconds": sound.summary["train_seconds"]
    }


def test_overflowing_clients_diverge_but_count_as_zero_under_a_mechanism():
    settings = {"client_optimizer": "sgd", "client_lr": 1e30, "rounds": 3}
    assert fedcvr_ray.run(**settings).runs["status"].item() == "diverged"
    assert fedcvr_ray.run(**settings, sigma=1).runs["status"].item() == "ok"


def test_dropout_thins_the_cohort_and_bytes_count_both_directions():
    results = fedcvr_ray.run(clients=400, clients_per_round=100, client_dropout=0.25, rounds=60)
    rounds = results.rounds
    asked = rounds["bytes_sent"] / (4 * 3009) - rounds["participants"]
    assert asked.mean() == pytest.approx(100, rel=0.05)
    assert rounds["participants"].sum() / asked.sum() == pytest.approx(0.75, abs=0.02)
    assert results.runs["bytes_sent"].item() == rounds["bytes_sent"].sum()


def test_an_empty_cohort_still_gets_the_servers_noise():
    rounds = fedcvr_ray.run(mechanism="central", sigma=1, participation=0.05, rounds=20).rounds
    empty = rounds[rounds["participants"] == 0]
    assert len(empty) > 5 and (empty["update_norm"] > 0).all()


def test_extreme_label_skew_trains():
    runs = fedcvr_ray.run(clients=500, partition="label", alpha=0.01, rounds=20).runs
    assert runs["status"].item() == "ok" and runs["auc"].item() > 0.6


def test_local_steps_are_counted():
    batches = sum(-(-rows // 32) for rows in (3390, 242, 235, 98, 160))
    assert fedcvr_ray.run(rounds=2).runs["local_steps_total"].item() == 2 * 5 * batches


def test_the_first_moment_gains_the_snr_of_a_moving_average_of_independent_noise():
    steady = {"strategy": "fedcvr", "server_lr": 1e-9, "dropout": 0, "batch_size": 5000}
    rounds = fedcvr_ray.run(**steady, sigma=1, measure_snr=True, rounds=80).rounds.tail(20)
    gain = (rounds["moment_snr"] / rounds["update_snr"]).mean()
    assert gain == pytest.approx((1 + 0.9) / (1 - 0.9), rel=0.1)


def test_memory_grows_only_with_the_rounds_table(planned):
    def peak(rounds):
        plan = planned(rounds=rounds, local_steps=1)
        gc.collect()
        tracemalloc.start()
        plan.records()
        try:
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(1)
    assert peak(2000) - peak(500) < 1500 * 1000  # A round's weights alone are 12,000 bytes.


def test_fedcvr_without_noise_learns():
    aucs = [fedcvr_ray.run(seed=seed).runs["auc"].item() for seed in range(42, 52)]
    assert 0.77 <= np.mean(aucs) < 0.83


def test_scaffold_refuses_adam_at_the_clients(planned):
    with pytest.raises(fedcvr_ray.InputError, match="needs client_optimizer = sgd"):
        planned(strategy="scaffold", client_optimizer="adam")
