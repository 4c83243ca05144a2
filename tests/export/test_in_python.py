"""From a DataFrame to a model and a report, without a command."""

import html
import pickle
import shutil

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics as sk
from torch import nn

import fedcvr_ray

SCHEMA = {
    "public": True,
    "label": {"name": "event", "negative": [0], "positive": [1]},
    "features": {"age": {"centre": 60, "scale": 10}, "marker": {}},
}


class Net(nn.Sequential):
    def __init__(self, features, width=4):
        super().__init__(nn.Linear(features, width), nn.Tanh(), nn.Linear(width, 1))


@pytest.fixture(scope="module")
def frame():
    """Its index is no count, some labels are missing, and one row is blank."""
    random = np.random.default_rng(0)
    rows = pd.DataFrame({"age": random.integers(40, 80, 900), "marker": random.normal(size=900)})
    rows["event"] = (rows["marker"] + random.logistic(size=900) > 0.5).astype(float)
    rows["hospital"] = random.choice(["north", "<b>south", "west"], 900)
    rows.loc[::40, "event"], rows.loc[3] = np.nan, np.nan
    return rows.set_axis(random.permutation(900) + 1000)


def given(frame):
    return {"sites": frame, "site_column": "hospital", "schema": SCHEMA, "rounds": 4}


def assert_gives_the_metrics(model, frame, tested, row):
    rows = frame.iloc[tested["row"] - 1]
    assert list(rows["hospital"]) == list(tested["site"])
    assert list(rows["event"]) == list(tested["label"])
    scored = model.predict(rows)
    assert scored.index.equals(rows.index)
    np.testing.assert_array_equal(scored["risk"], tested["risk"])
    for name, metric, column in [
        ("auc", sk.roc_auc_score, "risk"),
        ("brier", sk.brier_score_loss, "risk"),
        ("f1", sk.f1_score, "predicted"),
    ]:
        assert metric(rows["event"], scored[column]) == pytest.approx(row[name], abs=1e-12)


@pytest.mark.parametrize(
    "more",
    [
        {"mechanism": "secure", "epsilon_patient": 2},
        {"threshold": "tuned", "holdout": "west"},
        {"strategy": "pooled-logistic"},
        {"model": Net, "width": 3},
    ],
    ids=["secure", "tuned", "baseline", "module"],
)
def test_a_runs_model_gives_its_metrics_also_after_saving(frame, more, tmp_path):
    results = fedcvr_ray.run(**given(frame), **more)
    assert not results.model().privacy["nominal"]
    saved = results.model().save(tmp_path / "model.safetensors")
    assert saved.with_suffix(".card.md").read_text("utf-8") == results.model().card
    for model in (results.model(), fedcvr_ray.load_model(saved, more.get("model"))):
        assert_gives_the_metrics(model, frame, results.predictions(), results.runs.iloc[0])


def test_a_folder_made_from_objects_gives_its_model_after_a_move(frame, tmp_path):
    options = {"wandb": "disabled", "report": False, "actors": 1}
    study = given(frame) | {"model": Net, "seed": [1, 2]}
    results = fedcvr_ray.sweep(study, tmp_path / "here", **options)
    row = results.runs.iloc[1]
    tested = results.predictions(row["run_id"][:6])
    assert_gives_the_metrics(results.model(row["run_id"]), frame, tested, row)
    moved = fedcvr_ray.load(shutil.move(tmp_path / "here", tmp_path / "there"))
    assert_gives_the_metrics(moved.model(row["run_id"], Net), frame, tested, row)
    assert moved.report().save(tmp_path / "there").exists()
    with pytest.raises(fedcvr_ray.InputError, match="have 2 runs"):
        moved.model()
    with pytest.raises(fedcvr_ray.InputError, match="module="):
        moved.model(row["run_id"]).predict(frame)
    with pytest.raises(fedcvr_ray.InputError, match="stores no patient's row"):
        moved.predictions(row["run_id"])
    again = fedcvr_ray.sweep(study, tmp_path / "there", **options)
    pd.testing.assert_frame_equal(again.predictions(row["run_id"]), tested)


def test_a_blank_row_shifts_no_other_rows_risk(frame):
    model = fedcvr_ray.run(**given(frame)).model()
    risks = frame.assign(risk=model.predict(frame)["risk"])["risk"]
    assert np.isnan(risks.iloc[3]) and risks.iloc[9] == model.predict(frame[9:10])["risk"].item()


def test_a_pickled_copy_of_the_results_holds_no_rows(frame):
    results = fedcvr_ray.run(**given(frame))
    copy = pickle.loads(pickle.dumps(results))
    pd.testing.assert_frame_equal(copy.runs, results.runs)
    with pytest.raises(fedcvr_ray.InputError, match="only the tables"):
        copy.predictions()


def test_a_report_in_a_notebook_stays_inside_its_frame(frame):
    report = fedcvr_ray.run(**given(frame)).report()
    opening, page, closing = report._repr_html_().partition(html.escape(report.page))
    assert page and opening.startswith("<iframe sandbox") and closing == '"></iframe>'
    assert all(each._repr_png_().startswith(b"\x89PNG") for each in report.figures.values())
    assert report.figures and "<b>south" not in report.page


def test_a_row_with_no_feature_is_warned_of(frame, capsys):
    rows = frame.dropna()[:5].copy()
    rows.iloc[2, :2] = np.nan
    fedcvr_ray.run(**given(frame)).model().predict(rows)
    assert "every feature is a gap in 1 of 5 rows, first in row 3" in capsys.readouterr().err
