import numpy as np
import pandas as pd
import pytest

import fedcvr_ray
from fedcvr_ray.results.store import MemoryStore
from fedcvr_ray.study.plan import StudyPlan
from fedcvr_ray.study.reading import study_from


@pytest.fixture(scope="module")
def own():
    random = np.random.default_rng(0)
    columns = {"age": (30, 70), "sex": (0, 2), "trestbps": (100, 170), "chol": (150, 300)}
    columns |= {"fbs": (0, 2), "thalach": (90, 190), "exang": (0, 2), "num": (0, 2)}
    return {"mine": pd.DataFrame({n: random.integers(*span, 80) for n, span in columns.items()})}


def keys(secret, **settings):
    plan = StudyPlan(study_from(settings, {}), MemoryStore(), secret)
    return [slot.final.key for slot in plan.slots]


def test_public_data_pairs_the_noise_by_seed():
    swept = {"sigma": [1, 2], "strategy": ["fedavg", "fedcvr"], "seed": [1, 2]}
    assert len({*keys(b"one", **swept), *keys(b"two", **swept)}) == 2


def test_no_two_runs_on_own_data_share_a_key_and_the_secret_decides_it(own):
    swept = {"sites": own, "sigma": [1, 2], "strategy": ["fedavg", "fedcvr"], "rounds": [1, 2]}
    assert keys(b"one", **swept) == keys(b"one", **swept)
    assert len({*keys(b"one", **swept), *keys(b"two", **swept)}) == 16


def test_run_draws_fresh_noise_on_own_data_and_repeats_without_noise(own):
    def weights(sigma):
        settings = {"sites": own, "clients": 4, "participation": 0.9, "rounds": 3}
        return fedcvr_ray.run(**settings, sigma=sigma).runs["weights_sha256"].item()

    assert weights(1) != weights(1)
    assert weights(0) == weights(0)


def identities(**settings):
    plan = StudyPlan(study_from(settings, {}), MemoryStore(), b"one")
    return [each for slot in plan.slots for each in (*slot.trials[:1], slot.final)]


@pytest.mark.parametrize(
    ("swept", "count"),
    [
        ({"split_seed": [1, 2, 3, 42]}, 4),
        ({"holdout": "each"}, 5),
        ({"search": {"server_lr": [0.1, 1]}}, 2),
        ({"threshold": "tuned", "seed": [1, 2]}, 4),
    ],
)
def test_replicates_share_no_noise_or_start_and_rivals_share_both(swept, count):
    runs = identities(sigma=1, strategy=["fedavg", "fedcvr"], **swept)
    assert len(runs) == 2 * count
    assert len({run.key for run in runs}) == len({run.layout.seed for run in runs}) == count


def test_benchmark_data_decides_whether_the_seed_gives_the_noise(own):
    assert keys(b"one", sites=own, sigma=1, benchmark_data=True) == keys(b"two", sigma=1)
    assert keys(b"one", sigma=1, benchmark_data=False) != keys(
        b"two", sigma=1, benchmark_data=False
    )


@pytest.mark.parametrize(
    ("settings", "distinct"),
    [
        ({"local_steps": 1}, 1),
        ({"local_epochs": 1, "batch_size": 4000}, 1),
        ({"mechanism": "record", "sigma": 1}, 1),
        ({"local_steps": 1, "participation": 0.5}, 2),
        ({"local_steps": 1, "sigma": 1}, 2),
        ({"local_steps": 2}, 3),
    ],
)
def test_a_strategy_that_repeats_fedavg_shares_its_run(settings, distinct):
    strategies = {"strategy": ["fedavg", "fedprox", "scaffold"], "client_optimizer": "sgd"}
    study = study_from(settings | strategies | {"client_lr": 0.1}, {})
    plan = StudyPlan(study, MemoryStore(), b"one")
    assert len(plan.missing_runs()) == distinct
    assert len(plan.warnings()) == 3 - distinct
    labels = [entry.labels["strategy"] for entry in plan.manifest().entries]
    assert labels == strategies["strategy"]
