"""On a user's own file, one patient's data move nothing but that patient's clipped contribution."""

import itertools
import math

import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from scipy.special import expit

import fedcvr_ray
from fedcvr_ray.datasets.held_out import held_out
from fedcvr_ray.datasets.splits import split_site
from fedcvr_ray.study import planner

SCHEMA = """
public = true
age = "age"
label = { name = "event", negative = [0], positive = [1] }
features = { age = { centre = 60, scale = 10 }, a = {}, b = {}, c = {} }
"""
ONE_STEP = {
    "strategy": "fedavg", "server_lr": 1, "rounds": 1, "local_steps": 1, "client_optimizer": "sgd",
    "client_lr": 1, "model": "mlp-8", "dropout": 0.3, "clip": 0.05, "sigma": 1,
    "average_last": 0,
}  # fmt: skip
PARTITIONS = ("iid", "quantity", "label", "feature")
BY_PATIENT = ("record", "secure")
MECHANISMS = ("local", "central", "record", "secure")


def visits_of(random, patients, hospitals, counts):
    rows = pd.DataFrame({"mrn": np.repeat(patients, counts), "site": np.repeat(hospitals, counts)})
    rows[["a", "b", "c"]] = random.normal(size=(len(rows), 3))
    return rows.assign(
        age=random.integers(30, 90, len(rows)), event=random.integers(0, 2, len(rows))
    )


def cohort(random, most_visits, patients=240):
    hospitals = random.choice(["north", "south", "west"], patients)
    counts = random.integers(1, most_visits + 1, patients)
    rows = visits_of(random, np.arange(patients), hospitals, counts)
    return rows.sample(frac=1, random_state=0)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """The settings that read a table of visits, or of patients with one row each."""
    folder = tmp_path_factory.mktemp("schemas")
    (folder / "rows.toml").write_text(SCHEMA)
    (folder / "patients.toml").write_text('patient = "mrn"' + SCHEMA)

    def given_as(rows, by_patient=True):
        schema = folder / ("patients.toml" if by_patient else "rows.toml")
        rows = rows if by_patient else rows.drop(columns="mrn")
        return {"sites": rows, "site_column": "site", "schema": schema}

    return given_as


def neighbour(random, rows, by_patient):
    """The same roster, with all that is known of one patient drawn anew."""
    patient, hospital = rows.iloc[random.integers(len(rows))][["mrn", "site"]]
    count = random.choice([1, 2, 7, 150]) if by_patient else 1
    new = visits_of(random, [patient], [hospital], [count])
    new["event"] = 1 - rows["event"][rows["mrn"] == patient].max()
    if by_patient:
        return pd.concat([new, rows[rows["mrn"] != patient]])
    changed = rows.copy()
    changed.loc[rows["mrn"] == patient] = new[rows.columns].to_numpy()
    return changed


@pytest.mark.parametrize("mechanism", MECHANISMS)
@settings(max_examples=4, suppress_health_check=list(HealthCheck))
@given(seed=st.integers(0, 2**31), by_patient=st.booleans())
def test_the_clipped_sum_moves_by_at_most_the_sensitivity(
    planned, data, monkeypatch, mechanism, seed, by_patient
):
    # With one key for both files, the noise and the sampling are the same and cancel.
    monkeypatch.setattr(planner, "derive_key", lambda *_: bytes(16))
    random, stated, largest = np.random.default_rng(seed), 0, 0.0
    rows = cohort(random, 5 if by_patient else 1)
    files = rows, neighbour(random, rows, by_patient)
    for partition, split, clients in itertools.product(
        PARTITIONS, ("random", "stratified"), (3, 24)
    ):
        chosen = ONE_STEP | {"mechanism": mechanism, "partition": partition, "split": split}
        chosen |= {"clients": clients, "seed": seed % 1000, "weighting": "equal"}
        if mechanism in BY_PATIENT:
            chosen |= {"sampling_rate": 0.9, "weighting": "rows"}
        plans = [planned(**chosen, **data(file, by_patient)) for file in files]
        before, after = (plan.runs[0] for plan in plans)
        if math.isinf(before.guarantee.epsilon):
            assert "lets one patient's" in before.guarantee.note
            continue
        stated += 1
        for name in ("sigma", "delta", "epsilon", "epsilon_patient"):
            assert getattr(before.guarantee, name) == getattr(after.guarantee, name)
        np.testing.assert_array_equal(before.layout.sizes, after.layout.sizes)
        first, second = (plan.records()[0].weights for plan in plans)
        denominator = 0.9 * before.layout.sizes.sum() if mechanism in BY_PATIENT else clients
        largest = max(largest, np.linalg.norm(first - second) * denominator)
    assert stated == (6 if mechanism in BY_PATIENT else 10)
    assert largest <= 2 * ONE_STEP["clip"] * 1.001


@pytest.mark.parametrize("mechanism", MECHANISMS)
@pytest.mark.parametrize("seed", range(3))
def test_one_patient_moves_the_prevalence_by_one_bounded_term(
    planned, data, monkeypatch, mechanism, seed
):
    monkeypatch.setattr(planner, "derive_key", lambda *_: bytes(16))
    random = np.random.default_rng(seed)
    rows = cohort(random, 5)
    chosen = {"mechanism": mechanism, "sigma": 1, "model": "logistic", "init": "prevalence"}
    chosen |= {"rounds": 1, "server_lr": 1e-12, "clients": 24, "local_steps": 1}
    plans = [planned(**chosen, **data(file)) for file in (rows, neighbour(random, rows, True))]
    first, second = (expit(plan.records()[0].weights[-1] / 1.1) for plan in plans)
    sizes = plans[0].runs[0].layout.sizes
    assert (
        abs(first - second) <= 1.001 * (1 if mechanism in BY_PATIENT else sizes.max()) / sizes.sum()
    )
    assert first == pytest.approx(rows["event"].mean(), abs=0.45)


@pytest.mark.parametrize("mechanism", MECHANISMS)
def test_a_calibrated_sigma_reads_only_the_roster(planned, data, mechanism):
    random = np.random.default_rng(1)
    rows = cohort(random, 5)
    chosen = {"mechanism": mechanism, "epsilon_patient": 2, "rounds": 5, "participation": 0.5}
    chosen |= {"batch_size": 60, "local_steps": 1}
    guarantees = [
        planned(**chosen, **data(file)).runs[0].guarantee
        for file in (rows, neighbour(random, rows, True))
    ]
    assert guarantees[0].sigma == guarantees[1].sigma


@settings(max_examples=25, suppress_health_check=list(HealthCheck))
@given(
    st.integers(0, 2**31),
    st.sampled_from(["random", "stratified", "flamby"]),
    st.sampled_from([None, "west"]),
    st.booleans(),
)
def test_nobody_is_on_both_sides_of_a_split(planned, data, seed, split, holdout, travelling):
    random = np.random.default_rng(seed)
    rows = cohort(random, 4, patients=90)
    if travelling:
        rows.loc[random.random(len(rows)) < 0.2, "site"] = "west"
    plan = planned(**data(rows), split=split, holdout=holdout, seed=seed)
    dataset, chosen = plan.dataset, plan.runs[0].settings

    def training(validating):
        parts = ((site, split_site(site, chosen, validating)) for site in dataset.sites)
        return {patient for site, part in parts for patient in site.patients[part.training]}

    test, validation = (set(held_out(dataset, chosen, each).patients) for each in (False, True))
    assert test and validation and training(True)
    assert not test & training(False) and not validation & training(True)
    assert validation | training(True) == training(False)


@pytest.mark.parametrize("mechanism", MECHANISMS)
@pytest.mark.parametrize("by_patient", [False, True])
def test_a_blanked_label_takes_away_one_contribution_and_moves_nobody(
    planned, data, monkeypatch, mechanism, by_patient
):
    monkeypatch.setattr(planner, "derive_key", lambda *_: bytes(16))
    rows = cohort(np.random.default_rng(5), 3 if by_patient else 1)
    rows["a"] = rows["mrn"] / 100  # This tells whose a row is.
    chosen = ONE_STEP | {"mechanism": mechanism, "clients": 24, "weighting": "equal"}
    if mechanism in BY_PATIENT:
        chosen |= {"sampling_rate": 1.0, "weighting": "rows"}

    def members(plan):
        test = held_out(plan.dataset, plan.runs[0].settings, False).features
        parts = [features for features, _ in plan.client_rows()] + [test]
        return [np.rint(100 * part[:, 1]).tolist() for part in parts]

    whole = planned(**chosen, **data(rows, by_patient))
    blanked = members(whole)[7][0]
    gapped = rows.assign(event=rows["event"].mask(rows["mrn"] == blanked))
    plans = whole, planned(**chosen, **data(gapped, by_patient))
    assert members(plans[1]) == [[n for n in part if n != blanked] for part in members(whole)]
    before, after = (plan.records()[0] for plan in plans)
    for name in ("sigma", "delta", "epsilon", "epsilon_patient", "training_patients"):
        assert before.summary[name] == after.summary[name]
    assert after.summary["unlabelled_rows"] == (rows["mrn"] == blanked).sum()
    # Under DP-SGD one clipped term goes. Otherwise one client's clipped update changes.
    share = 1 / after.summary["training_patients"] if mechanism in BY_PATIENT else 2 / 24
    assert 0 < np.linalg.norm(before.weights - after.weights) <= 1.001 * share * ONE_STEP["clip"]


@pytest.mark.parametrize(
    "chosen",
    [
        {"strategy": "scaffold", "clients": 100},
        {"strategy": "site-only", "preprocessing": "site", "split": "stratified"},
        {"partition": "label", "clients": 30, "resample": "smote-tomek", "finetune_epochs": 1},
        {"mechanism": "secure", "epsilon_patient": 2, "partition": "quantity", "clients": 30},
    ],
    ids=str,
)
def test_clients_and_sites_may_have_no_label_at_all(data, chosen):
    rows = cohort(np.random.default_rng(6), 1)
    rows["event"] = rows["event"].mask((rows["site"] == "south") | (rows["mrn"] % 3 == 0))
    results = fedcvr_ray.run(**data(rows, by_patient=False), **chosen, rounds=3)
    row = results.runs.iloc[0]
    assert row["status"] == "ok" and row["unlabelled_rows"] == rows["event"].isna().sum()
    assert row["training_rows"] + row["test_rows"] == rows["event"].count()
    assert sorted(results.sites["site"]) == ["north", "west"]


def test_visits_are_counted_by_patient(data):
    rows = cohort(np.random.default_rng(2), 5)
    row = fedcvr_ray.run(**data(rows), mechanism="record", epsilon=1, rounds=2).runs.iloc[0]
    patients = rows.groupby("site")["mrn"].nunique()
    assert row["training_patients"] == (patients - np.ceil(patients / 5)).sum()
    assert row["training_rows"] + row["test_rows"] == len(rows)
    assert row["privacy_unit"] == "patient"


def test_a_patient_at_two_sites_or_an_unexplained_identifier_gets_no_epsilon(data):
    rows, asked = cohort(np.random.default_rng(3), 3), {"epsilon_patient": 1, "mechanism": "local"}
    moved = pd.concat([rows, rows[rows["site"] == "north"][:1].assign(site="south")])
    with pytest.raises(fedcvr_ray.InputError, match="rows at two sites"):
        fedcvr_ray.run(**data(moved), **asked)
    with pytest.raises(fedcvr_ray.InputError, match='Set patient = "mrn"'):
        fedcvr_ray.run(**data(rows, by_patient=False) | {"sites": rows}, **asked)


@pytest.mark.parametrize("strategy", ["fedcvr", "site-only", "site-prevalence"])
@pytest.mark.parametrize("split", ["random", "stratified"])
def test_a_site_of_one_patient_trains_and_has_no_test_rows(data, strategy, split):
    rows = cohort(np.random.default_rng(4), 1)
    rows.loc[rows["mrn"] == 0, "site"] = "clinic"
    chosen = {"strategy": strategy, "split": split, "rounds": 2, "threshold": "tuned"}
    results = fedcvr_ray.run(**data(rows, by_patient=False), **chosen)
    assert results.runs[["training_rows", "test_rows"]].to_numpy().sum() == len(rows)
    assert sorted(results.sites["site"]) == ["north", "south", "west"]
