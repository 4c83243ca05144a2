"""What is shared shows no one. The checks count people afresh, from the rows themselves."""

import re
import tomllib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import expit

import fedcvr_ray
from fedcvr_ray.analysis.report import write_report
from fedcvr_ray.datasets.held_out import HeldOut
from fedcvr_ray.datasets.schema import Input
from fedcvr_ray.evaluation.conclusion import conclude
from fedcvr_ray.export.card import model_card
from fedcvr_ray.results.assembly import run_records
from fedcvr_ray.results.disclosure import shareable_record, shareable_tables, withholds_mean
from fedcvr_ray.results.record import RunRecord
from fedcvr_ray.settings import Settings
from fedcvr_ray.study.reading import study_from
from fedcvr_ray.workflow.in_process import run_study

SCHEMA = """
public = true
patient = "person"
sex = "sex"
[label]
name = "died"
positive = [1]
negative = [0]
[features.score]
[features.sex]
kind = "code"
codes = { female = 0, male = 1, intersex = 2 }
[features.diagnosis]
kind = "category"
codes = ["asthma", "angina", "kuru"]
centre = 0.5
scale = 0.5
"""
PATIENTS = {"north": 900, "south": 500, "east": 300, "clinic": 5, "practice": 1}


def evaluated(sizes, visits, prevalence, seed):
    rng = np.random.default_rng(seed)
    patients = np.repeat(np.arange(sum(sizes)), rng.integers(1, visits + 1, sum(sizes)))
    labels = (rng.random(sum(sizes)) < prevalence)[patients].astype(np.float32)
    has_code = (rng.random(sum(sizes)) < 0.05)[patients]
    features = np.c_[rng.normal(labels - 0.5), has_code - 0.5].astype(np.float32)
    groups = {("code", "rare"): has_code, ("code", "common"): ~has_code}
    sites, bounds = tuple(map(str, range(len(sizes)))), np.cumsum([0, *sizes])
    test = HeldOut(features, labels, sites, np.searchsorted(patients, bounds), groups, patients)
    inputs = [Input("x", 0), Input("code=rare", 1, 1.0)]
    found = conclude(test, lambda _, rows: rows.sum(axis=1), Settings(), inputs, False, True)
    return test, RunRecord("run", found.summary, found.tables)


@settings(derandomize=True, deadline=None, max_examples=80)
@given(
    st.lists(st.sampled_from([0, 1, 3, 8, 20, 60, 200]), min_size=1, max_size=6).filter(any),
    st.sampled_from([1, 6]),
    st.sampled_from([0.03, 0.4]),
    st.integers(0, 99),
)
def test_no_figure_nor_any_total_less_the_shown_rests_on_few(sizes, visits, prevalence, seed):
    test, record = evaluated(sizes, visits, prevalence, seed)
    shared = shareable_record(record, benchmark=False)
    positive, logits = test.labels > 0, test.features.sum(axis=1)
    site_of = np.repeat(test.sites, np.diff(test.bounds))

    def safe(rows, by=True):
        parts = [rows & (positive == a) & (by == b) for a in (0, 1) for b in (0, 1)]
        return not any(0 < len(set(test.patients[part])) < 5 for part in parts)

    everyone = np.ones_like(positive)
    if shared.summary["brier"] is None:
        assert not shared.tables and set(shared.summary.values()) <= {None, 0.5}
        assert not safe(everyone) or visits > 1
        return
    assert safe(everyone)
    assert shared.summary["precision"] is None or safe(everyone, logits >= 0)

    sites, groups = (pd.DataFrame(shared.tables[name]) for name in ("sites", "subgroups"))
    for column, by in (("rows", True), ("log_loss", True), ("accuracy", logits >= 0)):
        shown = sites.site[sites[column].notna()]
        assert all(safe(site_of == site, by) for site in shown)
        assert shown.empty or safe(~np.isin(site_of, shown), by)
    if shared.summary["within_auc"] is not None:
        behind = sites.site[np.isfinite(record.tables["sites"]["auc"]) & sites.auc.isna()]
        assert safe(np.isin(site_of, behind))
    for group in groups.itertuples():
        members = test.subgroups["code", group.group]
        assert len(set(test.patients[members])) >= 5
        assert np.isnan(group.rows) or (safe(members) and safe(~members))
    for row in pd.DataFrame(shared.tables["importance"]).itertuples():
        holders = test.patients[(site_of == row.site) & test.subgroups["code", "rare"]]
        assert safe(site_of == row.site) and (row.feature == "x" or len(set(holders)) >= 5)

    curves = pd.DataFrame(shared.tables["curves"]).dropna(subset="y")
    bins = curves[curves.curve == "calibration"].drop_duplicates()
    assert bins.rows.sum() == len(positive)
    bin_of = np.repeat(range(len(bins)), bins.rows.astype(int))[logits.argsort().argsort()]
    for number, row in enumerate(bins.itertuples()):
        inside = bin_of == number
        assert safe(inside)
        expected = expit(logits[inside]).mean(), positive[inside].mean()
        assert (row.x, row.y) == pytest.approx(expected, abs=1e-5)


def test_a_shared_roc_curve_has_no_step_of_one_patient_and_keeps_its_area():
    test, record = evaluated([400], 1, 0.1, 0)
    events = test.labels.sum()

    def events_in_each_rise(record):
        curves = record.tables["curves"]
        roc = curves["y"][curves["curve"] == "roc"]
        assert roc.mean() == pytest.approx(record.summary["auc"], abs=0.02)
        levels = roc[1:][np.diff(roc) < 1e-9]
        return [rise for rise in np.diff([0, *levels, 1]).round(6) * events if rise]

    assert min(events_in_each_rise(record)) < 1.01
    assert min(events_in_each_rise(shareable_record(record, False))) > 4


def test_what_the_rule_does_not_know_is_withheld_unless_the_data_are_a_benchmark():
    _, record = evaluated([300, 300], 1, 0.4, 0)
    record.summary.update(new=3, strength=0.1, own_settings="strength")
    record.tables["new"] = {"new": np.ones(1)}
    record.tables["rounds"] = {"round": np.ones(1)}
    for table in record.tables.values():
        table["new"] = np.ones(len(next(iter(table.values()))))
    shared = shareable_record(record, benchmark=False)
    assert not any("new" in part for part in (shared.summary, shared.tables))
    assert not any("new" in table for table in shared.tables.values())
    assert shared.summary["strength"] == 0.1
    assert shareable_record(record, benchmark=True) is record


@pytest.mark.parametrize(
    ("positives", "known_in", "withheld"),
    [(2.5, 2, True), (38, 2, True), (9, 1, True), (9, 2, False)],
)
def test_a_mean_brings_back_no_small_count(positives, known_in, withheld):
    means = {"rows": 40, "positives": positives, "runs": 2, "rows_runs": known_in}
    assert withholds_mean(means) == withheld


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """Everyone has three visits. One patient has kuru, and two are intersex."""
    folder, rng, count = tmp_path_factory.mktemp("own"), np.random.default_rng(0), 1706
    people = pd.DataFrame(
        {
            "person": range(count),
            "hospital": np.repeat(list(PATIENTS), list(PATIENTS.values())),
            "score": (score := rng.normal(size=count).round(2)),
            "sex": ["intersex"] * 2 + [*rng.choice(["female", "male"], count - 2)],
            "diagnosis": ["kuru", *rng.choice(["asthma", "angina"], count - 1)],
            "died": (rng.random(count) < expit(score)).astype(int),
        }
    )
    people.loc[people.index.repeat(3)].to_csv(folder / "visits.csv", index=False)
    (folder / "schema.toml").write_text(SCHEMA)
    data = {"sites": str(folder / "visits.csv"), "schema": str(folder / "schema.toml")}
    data |= {"site_column": "hospital", "model": "logistic", "strategy": "fedavg", "rounds": 3}

    def run(**more):
        return run_study(study_from(None, data | {"client_lr": 0.01, "seed": [1, 2]} | more))

    return run


def shared_text(tables, folder):
    write_report([tables], folder)
    card = model_card(
        run_records(tables)[0],
        sites=["all"],
        label="died",
        features=["score", "sex", "diagnosis"],
        credits=[],
        benchmark=bool(tables.runs.benchmark_data[0]),
        scaled_by_site=False,
        diagnostics=True,
    )
    files = [folder / "report.html", *folder.glob("tables/*")]
    page = "".join(file.read_text("utf-8") for file in files)
    return card + re.sub('base64,[^"]*', "", page)


def test_the_report_and_card_show_no_small_site_or_rare_code(study, tmp_path):
    tables = study(clients=12)
    text = shared_text(tables, tmp_path)
    assert not [word for word in ("kuru", "intersex", "| clinic", "practice") if word in text]
    assert "diagnosis=angina" in text and "| north" in text
    assert "diagnosis=kuru" in set(tables.importance.feature)
    files = {file.stem: pd.read_csv(file) for file in tmp_path.glob("tables/*.csv")}
    assert "clinic" not in {*files["sites"].site, *files["importance"].site}
    trained = tables.partition[tables.partition.run_id == tables.runs.run_id[0]]
    assert trained.groupby("site").rows.first().sum() - files["partition"].rows.sum() >= 5
    assert files["partition"].client_rows_min.min() >= 5

    shared = shareable_tables(tables)
    assert shared.runs.auc.equals(tables.runs.auc) and shared.rounds.auc.equals(tables.rounds.auc)
    # A new column of a run is withheld until the rule, or this list, names it.
    assert set(tables.runs) - set(shared.runs) == {"four_patients_rows"}
    assert set(tables.rounds) == set(shared.rounds)


def test_a_benchmark_shows_them(study, tmp_path):
    text = shared_text(study(benchmark_data=True, sigma=1), tmp_path)
    assert "kuru" in text and "intersex" in text and "practice" in text
    assert "This model protects nobody" in text


def test_a_run_that_is_tested_on_the_clinic_alone_shares_no_figure(study, tmp_path):
    tables = study(holdout=["clinic", "east"], seed=1)
    shared = shareable_tables(tables)
    clinic = tables.runs.run_id[tables.runs.holdout == "clinic"]
    assert tables.runs.brier.notna().all()
    assert shared.runs.brier.isna().tolist() == [True, False]
    assert shared.runs.training_rows.isna().all()
    assert shared.rounds.brier.isna().equals(shared.rounds.run_id.isin(clinic))
    assert not any(each.run_id.isin(clinic).any() for each in (shared.sites, shared.curves))
    assert "withheld in 1 of 2 finished runs" in shared_text(tables, tmp_path)


def test_a_study_of_thirty_patients_has_a_report_and_a_card_without_figures(tmp_path):
    rows = pd.DataFrame({"person": range(30), "score": range(30), "died": [0, 1] * 15})
    rows.assign(sex="male", diagnosis="angina").to_csv(tmp_path / "few.csv", index=False)
    (tmp_path / "schema.toml").write_text(SCHEMA)
    data = {"sites": str(tmp_path / "few.csv"), "schema": str(tmp_path / "schema.toml")}
    sweep = {"sigma": [0, 1], "clients": [1, 10], "seed": [1, 2], "rounds": 2}
    text = shared_text(run_study(study_from(data | sweep, {})), tmp_path)
    assert "No run gave a pooled AUC that rests on enough people to share" in text
    assert "| brier | – |" in text


@pytest.mark.parametrize(("people", "shown"), [(4, "withheld"), (5, "15")])
def test_rows_without_a_label_are_counted_unless_few_people_have_them(people, shown, tmp_path):
    person = np.arange(600) // 3
    rows = pd.DataFrame({"person": person, "score": person % 7, "died": person % 2})
    rows = rows.assign(sex="male", diagnosis="angina", died=rows.died.mask(person < people))
    tables = run_study(
        study_from({"sites": rows, "schema": tomllib.loads(SCHEMA), "rounds": 2}, {})
    )
    text = shared_text(tables, tmp_path)
    assert f"were not used: {shown}." in text and f"nor tested on: {shown}." in text
    assert tables.runs.unlabelled_rows[0] == 3 * people
    assert shareable_tables(tables).runs.training_patients.isna().all()


def test_a_released_folder_of_own_data_is_shared_by_the_same_rule(tmp_path):
    old = fedcvr_ray.load(Path(__file__).parents[1] / "fixtures/results-1")
    own = replace(old, info=replace(old.info, public_data=False))
    shared = shareable_tables(own)
    assert shared.runs.auc.equals(old.runs.auc)
    assert shared.sites.rows[shared.sites.site == "switzerland"].isna().all()
    assert shareable_tables(old).sites is old.sites
    assert (
        "switzerland"
        not in write_report([own], tmp_path).with_name("tables").joinpath("sites.csv").read_text()
    )
