"""Studies of each kind: on Ray, in the report, and in W&B."""

import pandas as pd
import pytest

import fedcvr_ray
from fedcvr_ray.errors import InputError
from fedcvr_ray.results.assembly import run_records
from fedcvr_ray.study.reading import study_from
from fedcvr_ray.tracking.content import Listing, run_content
from fedcvr_ray.workflow.in_process import run_study

ARMS = [{"name": "secure", "mechanism": "secure", "sigma": 5}, {"name": "plain", "model": "linear"}]
OWN = {
    "number": ("residuals", "R²", "r2"),
    "classes": ("confusion", "AUC", "auc"),
    "survival": ("survival", "concordance", "c_index"),
}


def test_a_report_and_wandb_have_the_outcomes_own_figures(data, kind):
    study = {"arm": ARMS, "compare": [{"arms": ["secure", "plain"]}]}
    results = run_study(study_from(study, data(kind) | {"seed": [1, 2], "rounds": 20}))
    report, (figure, name, metric) = results.report(), OWN[kind]
    assert {figure, "gain"} <= report.figures.keys() and f"{figure}.csv" in report.tables
    assert f"Its {name} is {results.summary[f'{metric}_mean'][0]:.3f}" in report.page
    assert ">F1<" not in report.page and "f1_mean" not in results.summary
    assert results.comparisons.metric.tolist() == [metric]

    record = run_records(results)[0]
    content = run_content(record, Listing(record.run_id, "group", {}), results.info, False)
    assert content.summary[metric] == list(content.history)[-1][metric] == results.runs[metric][0]


def test_a_comparison_on_another_kinds_metric_is_refused(data):
    study = {"arm": ARMS, "compare": [{"arms": ["secure", "plain"], "metrics": ["auc"]}]}
    with pytest.raises(InputError, match="stay is a number, which has no such metric"):
        run_study(study_from(study, data("number")))


def test_all_kinds_share_a_study_on_ray_with_the_bits_of_one_process(data, tmp_path):
    arms = [{"name": kind, "schema": data(kind)["schema"]} for kind in OWN]
    shared = {"mechanism": "secure", "sigma": 5, "rounds": 5, "clients": 9, "benchmark_data": True}
    shared |= {"sites": data("number")["sites"], "site_column": "site"}
    spread = fedcvr_ray.sweep({"arm": arms}, tmp_path, **shared, actors=2, wandb="disabled")
    together = run_study(study_from({"arm": arms}, shared))
    columns = ["label_kind", "weights_sha256", "mse", "log_loss"]
    pd.testing.assert_frame_equal(spread.runs[columns], together.runs[columns], check_dtype=False)
    assert spread.comparisons.empty  # Different outcomes are no rivals.
    figures = {path.stem for path in tmp_path.glob("figures/*.png")}
    assert {"residuals_1", "confusion_2", "survival_3"} <= figures
    assert len(fedcvr_ray.load(tmp_path).confusion) == 9
