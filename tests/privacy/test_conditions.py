import math

import numpy as np
import pandas as pd
import pytest

from fedcvr_ray.errors import InputError
from fedcvr_ray.privacy import conditions
from fedcvr_ray.privacy.statement import methods_paragraph
from fedcvr_ray.rounding import format_epsilon
from fedcvr_ray.settings import Settings

ALL = ("local", "central", "record")
BY_CLIENT = ("local", "central")
DIVIDED, PUBLIC = {"whole_sites": False}, {"benchmark_data": True}
SMOTE = {"resample": "smote-tomek"}

# Settings; the mechanisms whose epsilon holds; those whose epsilon_patient holds.
PAIRINGS = [
    ({}, ALL, ALL),
    ({"partition": "label", "holdout": "cleveland", "positive_weight": 5}, ALL, ALL),
    ({"client_dropout": 0.3, "strategy": "fedprox", "threshold": "tuned"}, ALL, ALL),
    ({"weighting": "capped", "average_last": 0.5, "init": "prevalence"}, ALL, ALL),
    (PUBLIC | {"strategy": "scaffold"}, ("local", "record"), ("local", "record")),
    ({"strategy": "scaffold"}, ("record",), ("record",)),
    ({"preprocessing": "site"}, ("local", "central"), ("local", "central")),
    ({"preprocessing": "site", "whole_sites": False}, (), ()),
    ({"public_schema": False}, (), ()),
    ({"split": "stratified"}, BY_CLIENT, BY_CLIENT),
    ({"split": "flamby", "preprocessing": "flamby"}, BY_CLIENT, BY_CLIENT),
    ({"split": "stratified"} | DIVIDED, (), ()),
    ({"partition": "label"} | DIVIDED, (), ()),
    ({"partition": "feature"} | DIVIDED, (), ()),
    ({"partition": "dirichlet"} | DIVIDED, (), ()),
    ({"partition": "quantity", "by_patient": True} | DIVIDED, ALL, ALL),
    (PUBLIC | DIVIDED | {"partition": "label", "split": "stratified"}, ALL, ALL),
    (PUBLIC | {"split": "flamby", "preprocessing": "flamby", "public_schema": False}, ALL, ALL),
    ({"patient_at_two_sites": True}, BY_CLIENT, ()),
    (PUBLIC | {"repeating_identifier": "mrn"}, BY_CLIENT, ()),
    ({"by_patient": True, "strategy": "scaffold"}, ("record",), ("record",)),
    (SMOTE, ("local", "central"), ("local", "central")),
    (SMOTE | {"strategy": "scaffold"}, (), ()),
    (SMOTE | {"strategy": "scaffold", "local_steps": 3}, ("local",), ("local",)),
    ({"rows_per_client": 20}, ALL, ()),
    ({"finetune_epochs": 1}, ("record",), ("record",)),
    ({"finetune_epochs": 1} | DIVIDED, (), ()),
    ({"stragglers": 0.5, "weight_decay": 0.1, "attack": "label-flip", "attackers": 0.2}, ALL, ALL),
    ({"strategy": "site-only"}, ("record",), ("record",)),
    ({"strategy": "pooled-logistic"}, (), ()),
]


@pytest.mark.parametrize("mechanism", ALL)
@pytest.mark.parametrize(("given", "unit_holds", "patient_holds"), PAIRINGS)
def test_a_guarantee_holds_or_says_why_not(plan, given, unit_holds, patient_holds, mechanism):
    given = given | {"mechanism": mechanism, "sampling_rate": 1.0}
    _, guarantee = plan(sigma=5.0, **given)
    assert bool(guarantee.note) == (mechanism not in patient_holds)
    assert np.isfinite(guarantee.epsilon_by_round).all() == (mechanism in unit_holds)
    for name, holds in (("epsilon", unit_holds), ("epsilon_patient", patient_holds)):
        assert math.isfinite(getattr(guarantee, name)) == (mechanism in holds)
        if mechanism in holds:
            assert getattr(plan(**given, **{name: 1})[1], name) <= 1
        else:
            with pytest.raises(InputError, match=f"{name} = 1 cannot be guaranteed"):
                plan(**given, **{name: 1})


@pytest.mark.parametrize("mechanism", ALL)
def test_clipping_alone_guarantees_nothing(plan, mechanism):
    _, guarantee = plan(mechanism=mechanism, clip_without_noise=True)
    assert guarantee.epsilon == guarantee.epsilon_patient == math.inf
    assert "no noise" in guarantee.note


@pytest.mark.parametrize("given", [{"clip": "adaptive"}, {"clip": None}])
def test_a_clip_that_the_mechanism_cannot_use_is_refused(plan, given):
    with pytest.raises(InputError, match="clip"):
        plan(sigma=1.0, **given)


def test_printed_epsilons_are_rounded_up():
    printed = [format_epsilon(value) for value in (1.000001, 130.5767, 4.0, math.inf)]
    assert printed == ["1.0001", "130.58", "4", "∞"]


def test_the_stated_delta_is_rounded_up(plan):
    given = {"sigma": 1.0, "delta": 0.1 / 12_345}  # 8.1004e-06
    _, guarantee = plan(**given)
    row = Settings(clients=5, **given).flat() | vars(guarantee) | {"privacy_note": ""}
    assert "δ = 8.11e-06" in methods_paragraph(row)


@pytest.mark.parametrize("null", [None, math.nan, pd.NA])
@pytest.mark.parametrize(
    ("given", "phrases"),
    [
        ({"sigma": 0.8}, ["ε = 130.58, δ = 1e-05", "ε = 418.2 ", "nobody is trusted", "exact"]),
        ({"sigma": 0.0}, ["not differentially private", "no noise"]),
        ({"sigma": 1.0, "rows_per_client": 9}, ["No guarantee for a patient"]),
        (
            {"mechanism": "central", "weighting": "equal", "sigma": 1.0, "participation": 0.1},
            ["trusted server", "probability 0.1", "dp-accounting", "lie outside"],
        ),
        ({"mechanism": "record", "sigma": 9.0, "sampling_rate": 0.5}, ["5 epochs", "rate 0.5"]),
    ],
)
def test_the_paragraph_states_the_run(plan, given, phrases, null):
    _, guarantee = plan(**given)
    row = Settings(clients=5, **given).flat() | guarantee.columns()
    text = methods_paragraph({name: null if row[name] is None else row[name] for name in row})
    assert [phrase for phrase in phrases if phrase not in text] == []


@pytest.mark.parametrize("mechanism", ALL)
def test_a_setting_that_no_one_has_reviewed_voids_the_guarantee(plan, mechanism, monkeypatch):
    monkeypatch.setattr(conditions, "REVIEWED", conditions.REVIEWED - {"positive_weight"})
    assert math.isfinite(plan(mechanism=mechanism, sigma=5.0)[1].epsilon)
    assert "positive_weight = 2" in plan(mechanism=mechanism, sigma=5.0, positive_weight=2)[1].note
