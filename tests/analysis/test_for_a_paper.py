import io
import re

import numpy as np
import pandas as pd
import pytest

import fedcvr_ray
from fedcvr_ray.analysis.charts.sweep_charts import error_by_attackers, sweep_charts
from fedcvr_ray.analysis.evidence.standings import standings
from fedcvr_ray.analysis.evidence.study import Evidence
from fedcvr_ray.analysis.report import make_report
from fedcvr_ray.analysis.tables.method_tables import client_spread, methods
from fedcvr_ray.analysis.tables.table_files import as_csv, as_latex
from fedcvr_ray.study.reading import study_from
from fedcvr_ray.workflow.in_process import run_study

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
        ({"mechanism": "central", "epsilon": [1, 4]}, (1, 4), "one client"),
        ({"mechanism": "record", "epsilon": [1, 4], "sampling_rate": 0.5}, (1, 4), "one patient"),
        ({"mechanism": "central", "epsilon_patient": [1, 4]}, (1, 4), "one patient replaced"),
        ({"mechanism": "record", "epsilon": [1, 4], "site_epsilon": "cleveland=2"}, (2, 4), "t"),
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
