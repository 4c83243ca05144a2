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
