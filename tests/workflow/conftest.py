"""Simulated hospitals whose true risk is known."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

from fedcvr_ray.study.reading import study_from
from fedcvr_ray.workflow.in_process import run_study

SCHEMA = {
    "public": True,
    "sex": "sex",
    "age": "age",
    "label": {"name": "died", "positive": [1], "negative": [0]},
    "features": {
        "age": {"centre": 65, "scale": 12},
        "pressure": {"centre": 140, "scale": 20},
        "sex": {"kind": "code", "codes": ["F", "M"], "centre": 0.5, "scale": 0.5},
        "stage": {"kind": "category", "codes": ["I", "II", "III", "IV"], "centre": 0.3},
    },
}


def simulate(sizes, seed=0):
    rng, site = np.random.default_rng(seed), np.repeat(range(len(sizes)), sizes)
    rows = pd.DataFrame(
        {
            "hospital": [f"H{number:02}" for number in site],
            "region": [f"R{number % 3}" for number in site],
            "age": rng.normal(65, 12, len(site)).round(),
            "pressure": rng.normal(140, 20, len(site)).round(),
            "sex": rng.choice(["F", "M"], len(site)),
            "stage": rng.choice(["I", "II", "III", "IV"], len(site)),
        }
    )
    logits = 0.07 * (rows.age - 75) + 0.02 * (rows.pressure - 140) + 0.5 * (rows.sex == "M")
    rows["truth"] = expit(logits + 0.8 * (rows.stage == "IV"))
    return rows.assign(died=(rng.random(len(rows)) < rows.truth).astype(int))


@pytest.fixture(scope="session")
def hospitals():
    return simulate


@pytest.fixture(scope="session")
def study():
    def results(rows, schema=(), **settings):
        data = {"sites": rows, "site_column": "hospital", "schema": SCHEMA | dict(schema)}
        return run_study(study_from(data | {"strategy": "pooled-logistic"} | settings, {}))

    return results
