"""With nothing set but a mechanism and an ε, a model is nearly as good as without privacy."""

from functools import cache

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
