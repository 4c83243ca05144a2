import io
import re

import numpy as np
import pandas as pd
import pytest

import fedcvr_ray
from fedcvr_ray.analysis.charts.sweep_charts import error_by_attackers, sweep_charts
from fedcvr_ray.analysis.evidence.contrasts import against_no_privacy
from fedcvr_ray.analysis.evidence.standings import standings
from fedcvr_ray.analysis.evidence.study import Evidence
from fedcvr_ray.analysis.report import make_report
from fedcvr_ray.analysis.tables.method_tables import client_spread, methods
from fedcvr_ray.analysis.tables.table_files import as_csv, as_latex
from fedcvr_ray.results.disclosure import shareable_tables
from fedcvr_ray.study.reading import study_from
from fedcvr_ray.workflow.in_process import run_study
from tests import cohorts

SMALL = {"model": "logistic", "rounds": 3, "seed": [1, 2]}


def study(**given):
    return run_study(study_from(SMALL | given, {}))


@pytest.mark.parametrize(("gain", "bold"), [(0.1, 2), (0, 0)])
def test_the_best_is_bold_only_beyond_noise(made_up, gain, bold):
    strategies = ["fedavg", "fedcvr", "pooled-logistic"]
    tables = made_up(strategy=strategies, sigma=[0, 1], gain={"fedcvr": gain}, seed=[*range(8)])
    evidence = Evidence(tables)
    table = methods(evidence, standings(evidence))
    frame = pd.read_csv(io.StringIO(as_csv(table)), index_col="method")
    assert list(frame.index) == ["FedAvg", "FedCVR", "pooled-logistic"]
    expected = tables.runs.query("strategy == 'fedcvr' and sigma == 1")["auc"].mean()
    assert frame.loc["FedCVR", "σ = 1"] == pytest.approx(expected)
    (line,) = [line for line in as_latex(table).splitlines() if line.startswith("FedCVR")]
    assert line.count(r"\textbf") == as_latex(table).count(r"\textbf") == bold


def test_arms_that_repeat_the_methods_are_columns_and_say_what_privacy_costs():
    arms = [{"name": "plain", "sigma": 0}, {"name": "private", "epsilon": 8}]
    search = {"client_lr": [0.01, 0.3]}
    results = study(strategy=["fedavg", "fedcvr"], mechanism="record", arm=arms, search=search)
    report = results.report()
    frame = pd.read_csv(io.BytesIO(report.tables["methods.csv"]), index_col="method")
    means = results.runs.groupby(["arm", "strategy"])["auc"].mean()
    assert list(frame.index) == ["FedAvg", "FedCVR"]
    assert frame["plain: no noise"].tolist() == pytest.approx(means["plain"].tolist())
    assert frame["private: ε = 8"].tolist() == pytest.approx(means["private"].tolist())
    costs = [-each.gain for each in against_no_privacy(Evidence(results))]
    assert costs == pytest.approx((means["plain"] - means["private"]).tolist())


def test_an_infinite_epsilon_is_the_same_training_without_noise():
    swept = study(mechanism="secure", epsilon_patient=[1, "inf"])
    quiet = swept.runs.query("sigma == 0")
    assert set(quiet["run_id"]) == set(study(mechanism="secure", sigma=0).runs["run_id"])
    assert "With secure aggregation, it costs" in swept.report().page
    assert "without a run that has no noise" in study(mechanism="secure", epsilon=1).report().page


class Mine(fedcvr_ray.FedAvg):
    pass


def test_a_misspelt_name_of_ones_own_strategy_is_refused_with_the_right_one():
    results = study(strategy=["fedcvr", Mine])
    for wrong in ("Mine", "python:Mien"):
        with pytest.raises(fedcvr_ray.InputError, match="Your own are called python:Mine"):
            results.report(names={wrong: "Ours"})
    assert b"Ours" in results.report(names={"python:Mine": "Ours"}).tables["methods.tex"]


def test_no_mean_is_made_of_the_replicates_that_were_too_good_to_withhold():
    rows = cohorts.made_up(400, 300)
    rows["grade"] = np.where(rows.marker > 0, "mild", "severe")
    given = cohorts.settings_for(rows, cohorts.LABELS["classes"] | {"codes": ["mild", "severe"]})
    results = study(
        **given, strategy="pooled-logistic", seed=[*range(12)], report_metric="accuracy"
    )
    wrong = ((1 - results.runs["accuracy"]) * results.runs["test_rows"]).round()
    assert (wrong == 0).any() and wrong.between(1, 4).any()
    assert shareable_tables(results).runs["accuracy"].isna().all()
    assert "set benchmark_data = true" in results.report().page


def test_names_metric_and_width_reach_the_report_as_text():
    names = {"fedavg": "A & <b>", "wide": "Arm 100%"}
    arms = [{"name": "two", "strategy": ["fedavg", "fedcvr"]}, {"name": "wide", "clients": 9}]
    results = study(names=names, arm=arms)
    report = make_report([results], "brier", 7, {"fedcvr": "Ours"})
    frame = pd.read_csv(io.BytesIO(report.tables["methods.csv"]), index_col="method")
    assert list(frame.index) == ["A & <b>", "Ours", "Arm 100%"]
    assert frame["Brier score"].tolist() == pytest.approx(results.summary["brier_mean"].tolist())
    assert "A &amp; &lt;b&gt;" in report.page and rb"Arm 100\%" in report.tables["methods.tex"]
    assert all(re.search(rb"MediaBox \[ 0 0 504 ", each.pdf) for each in report.figures.values())
    for wrong in ({"metric": "mse"}, {"width": 0}, {"names": {"fedavgg": "x"}}):
        with pytest.raises(fedcvr_ray.InputError):
            results.report(**wrong)


@pytest.mark.parametrize(
    ("given", "ticks", "unit"),
    [
        ({"mechanism": "central", "epsilon": [1, 4]}, (1, 4), "client added or removed"),
        ({"mechanism": "record", "epsilon": [1, 4], "sampling_rate": 0.5}, (1, 4), "or removed"),
        ({"mechanism": "central", "epsilon_patient": [1, 4]}, (1, 4), "one patient replaced"),
        (
            {"mechanism": "record", "epsilon": [1, 4], "site_epsilon": "cleveland=2"},
            (2, 4),
            "removed",
        ),
    ],
)
def test_the_epsilon_axis_has_what_was_asked_and_names_its_unit(given, ticks, unit):
    (chart,) = [c for c in sweep_charts(Evidence(study(**given))) if c.name == "by_epsilon"]
    assert chart.panels[0].x.ticks == ticks and chart.panels[0].x.label.endswith(unit)


def test_each_rule_has_a_line_of_error_against_attackers():
    results = study(aggregator=["mean", "krum"], attack="sign-flip", attackers=[0, 0.2, 0.4])
    (chart,) = error_by_attackers(Evidence(results))
    lines = {series.label: series.y for series in chart.panels[0].series}
    means = results.runs.groupby(["aggregator", "attackers"])["brier"].mean()
    np.testing.assert_allclose(lines["FedCVR"], means["mean"])
    np.testing.assert_allclose(lines["FedCVR + Krum"], means["krum"])


def test_the_spread_is_over_clients_where_sites_are_divided_and_else_over_sites():
    results = study(clients=[5, 30], score_clients=True, report_metric="brier")
    rows = [row for row in client_spread(Evidence(results)).rows if row["metric"] == "brier"]
    for row, table, worst in zip(rows, (results.sites, results.clients), (1, 3), strict=True):
        own = results.runs.loc[results.runs["clients"] == row["clients"], "run_id"]
        by_run = table[table["run_id"].isin(own)].groupby("run_id")["brier"]
        assert row["scored_clients"] == row["clients"]
        assert row["std"] == pytest.approx(by_run.std(ddof=0).mean())
        assert row["worst_tenth"] == pytest.approx(by_run.nlargest(worst).mean())


@pytest.mark.parametrize(("partition", "warned"), [("label", True), ("iid", False)])
def test_personal_models_that_can_tell_the_label_from_the_client_are_pointed_out(partition, warned):
    results = study(strategy=["fedavg", "ditto"], clients=20, partition=partition, sigma=0)
    assert ("chosen by their label" in make_report([results]).page) == warned
