"""The private baselines. tests/federation/test_pairings.py checks their ε."""

import numpy as np
import pandas as pd
import pytest

import fedcvr_ray
from fedcvr_ray.privacy.statement import methods_paragraph

SCHEMA = {"label": {"name": "event", "above": 0}, "features": {"x": {"centre": 0, "scale": 1}}}
FAINT = {"mechanism": "record", "sigma": 1e-6, "server_lr": 5, "rounds": 8}


def hospital(seed, rows, shift):
    random = np.random.default_rng(seed)
    x = random.normal(size=rows)
    return pd.DataFrame({"x": x, "event": (x + random.logistic(size=rows) > shift).astype(int)})


def test_pooled_is_fedavg_on_full_batches_but_for_the_noise():
    pooled, federated = (fedcvr_ray.run(**FAINT, strategy=s) for s in ("pooled", "fedavg"))
    np.testing.assert_allclose(pooled.rounds["brier"], federated.rounds["brier"], rtol=1e-4)


def test_a_site_alone_is_a_federation_of_one_and_reads_no_other_site():
    def first_site(strategy, **sites):
        sites = {"a": hospital(0, 300, 1)} | sites
        results = fedcvr_ray.run(**FAINT, strategy=strategy, sites=sites, schema=SCHEMA)
        return results.sites["log_loss"][0]

    alone = first_site("site-only", b=hospital(1, 500, -2))
    assert alone == pytest.approx(first_site("fedavg"), rel=1e-4)
    assert alone != pytest.approx(first_site("fedavg", b=hospital(1, 500, -2)), rel=0.01)


def test_the_noise_of_a_site_alone_is_that_of_its_own_size():
    def spread(strategy):
        given = {"mechanism": "record", "epsilon": 1, "strategy": strategy, "split_seed": 1}
        runs = [fedcvr_ray.run(**given, rounds=10, seed=seed).sites for seed in range(6)]
        return pd.concat(runs).groupby("site")["log_loss"].std()

    alone = spread("site-only")
    assert alone["cleveland"] > 3 * alone["framingham"] > 0
    assert alone["cleveland"] > 3 * spread("pooled")["cleveland"]


def test_the_paragraph_says_who_trained():
    results = fedcvr_ray.run(mechanism="record", epsilon=1, strategy="site-only", rounds=2)
    text = methods_paragraph(results.runs.iloc[0].to_dict())
    assert "Each site trained alone for 2 rounds" in text and "(ε = 1, δ" in text
    assert results.rounds["epsilon"].iloc[-1] == results.runs["epsilon"].item()
