"""With nothing set but a mechanism and an ε, a model is nearly as good as without privacy."""

from functools import cache

import numpy as np
import pandas as pd
import pytest

from fedcvr_ray.study.reading import study_from
from fedcvr_ray.workflow.in_process import run_study


@cache
def means(**settings):
    runs = run_study(study_from(settings | {"seed": list(range(42, 62))}, {})).runs
    return runs[["auc", "observed_expected", "calibration_slope"]].mean()


@pytest.mark.parametrize(
    ("data", "flags", "most_lost"),
    [
        ({}, {"mechanism": "record"}, 0.012),
        ({}, {"mechanism": "central", "clients": 500}, 0.015),
        ({}, {"mechanism": "secure", "clients": 5}, 0.006),
        ({}, {"mechanism": "secure", "clients": 500}, 0.006),
        ({}, {"mechanism": "secure", "clients": 50, "strategy": "fedavg"}, 0.006),
        ({"sites": "ist"}, {"mechanism": "secure"}, 0.003),
        ({"sites": "ist", "schema": "ist-early-death"}, {"mechanism": "secure"}, 0.009),
    ],
    ids=str,
)
def test_patient_epsilon_1_costs_little_and_leaves_risks_calibrated(data, flags, most_lost):
    private = means(**data, **flags, epsilon_patient=1)
    assert means(**data, strategy="pooled-logistic")["auc"] - private["auc"] <= most_lost
    assert 0.9 <= private["observed_expected"] <= 1.1
    assert 0.85 <= private["calibration_slope"] <= 1.15


def test_patients_without_a_label_leave_risks_calibrated():
    random = np.random.default_rng(0)
    rows = pd.DataFrame(random.normal(size=(20_000, 12))).add_prefix("x")
    schema = {"public": True, "features": {name: {} for name in rows}}
    schema["label"] = {"name": "event", "negative": [0], "positive": [1]}
    events = random.logistic(size=len(rows)) < rows.iloc[:, :4].sum(axis=1) / 2 - 3
    rows["event"] = events.astype(float).mask(random.random(len(rows)) < 0.5)
    study = {"sites": rows, "schema": schema, "clients": 40, "benchmark_data": True}
    study |= {"mechanism": "secure", "epsilon_patient": 1, "seed": list(range(10))}
    runs = run_study(study_from(study, {})).runs
    assert 0.9 <= runs["observed_expected"].mean() <= 1.1
    assert 0.85 <= runs["calibration_slope"].mean() <= 1.15
