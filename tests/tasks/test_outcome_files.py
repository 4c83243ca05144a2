"""Drafting and reading labels of each kind."""

import numpy as np
import pytest
from sklearn import datasets

import fedcvr_ray
from fedcvr_ray.cli.main import main
from fedcvr_ray.datasets.labels import follow_up
from fedcvr_ray.datasets.loading import load_dataset
from fedcvr_ray.datasets.reading.schema_file import load_schema, parse_schema
from fedcvr_ray.errors import InputError

FLAGS = {
    "number": ["--label", "stay", "--kind", "number"],
    "classes": ["--label", "grade", "--kind", "classes"],
    "survival": ["--label", "died", "--time", "days", "--horizon", "30"],
}


def test_a_draft_reads_its_own_file(cohort, kind, tmp_path, capsys):
    rows, out = str(tmp_path / "rows.csv"), str(tmp_path / "schema.toml")
    cohort.to_csv(rows, index=False, sep=";", decimal=",")
    features = ["--features", "age", "sex", "marker", "--site-column", "site"]
    assert main(["data", "schema", rows, *FLAGS[kind], *features, "--out", out]) == 0
    assert main(["data", "check", rows, "--schema", out, "--site-column", "site"]) == 0
    first, printed = cohort[cohort.site == "h0"], capsys.readouterr().out
    events = ((first.died == 1) & (first.days <= 30)).sum()
    censored = ((first.died == 0) & (first.days < 30)).sum()
    assert {
        "number": f"500 rows, mean label {first.stay.mean():.4g}",
        "classes": f"mild ({(first.grade == 'mild').sum()})",
        "survival": f"500 rows, {events} events by the horizon, {censored} censored before it",
    }[kind] in printed
    assert parse_schema(str(load_schema(out))) == load_schema(out)


@pytest.mark.parametrize("name", ["time", "futime", "OS_MONTHS", "Follow-up (days)"])
def test_the_length_of_follow_up_is_never_drafted_as_a_feature(cohort, name, capsys):
    rows = cohort[["age", "marker", "days", "died"]].rename(columns={"days": name})
    assert list(fedcvr_ray.draft_schema(rows, label="died").features) == ["age", "marker"]
    assert "use --time and --horizon" in capsys.readouterr().err


def test_a_column_that_gives_a_class_or_a_number_away_is_left_out(cohort):
    rows = cohort.assign(cost=cohort.stay * 300, ventilated=cohort.grade == "severe")
    assert "cost" not in fedcvr_ray.draft_schema(rows, label="stay", kind="number").features
    assert "ventilated" not in fedcvr_ray.draft_schema(rows, label="grade", kind="classes").features
    iris = datasets.load_iris(as_frame=True).frame
    assert "petal length (cm)" in fedcvr_ray.draft_schema(iris, kind="classes").features


@pytest.mark.parametrize(
    ("name", "kind", "metric"), [("digits", "classes", "accuracy"), ("diabetes", "number", "r2")]
)
def test_scikit_learns_data_need_only_a_draft(name, kind, metric):
    rows = getattr(datasets, f"load_{name}")(as_frame=True).frame
    given = {"sites": rows, "schema": fedcvr_ray.draft_schema(rows, kind=kind)}
    ours, pooled = (
        fedcvr_ray.run(**given, **own).runs[metric][0]
        for own in ({"model": "linear"}, {"strategy": "pooled-logistic"})
    )
    assert ours == pytest.approx(pooled, abs=0.03)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"label": "grade"}, "--kind classes"),
        ({"label": "stay"}, "--kind number"),
        ({"label": "marker", "kind": "classes"}, "Use --kind number"),
        ({"label": "grade", "kind": "number"}, "does not hold numbers"),
        ({"label": "died", "kind": "survival", "time": "days"}, "needs --time.*and --horizon"),
        ({"label": "died", "time": "days", "horizon": -1}, "above 0"),
        ({"label": "died", "time": "day", "horizon": 9}, "Did you mean days"),
        ({"label": "stay", "kind": "number", "horizon": 9}, "go with --kind survival"),
        ({"label": "grade", "kind": "classes", "positive": "mild"}, "Leave --positive out"),
        ({"kind": "count"}, "binary, classes, number, survival"),
    ],
    ids=str,
)
def test_a_wrong_argument_stops_a_draft(cohort, arguments, message):
    with pytest.raises(InputError, match=message):
        fedcvr_ray.draft_schema(cohort, **arguments)


@pytest.mark.parametrize(
    ("kind", "columns", "label", "message"),
    [
        ("survival", {"died": 0}, {}, "everyone is censored"),
        ("survival", {}, {"horizon": 5000}, "Choose an earlier horizon"),
        ("survival", {"days": -1}, {}, "column days: '-1' is not a length of time"),
        ("survival", {"days": "2020-01-05"}, {}, "is not a length of time"),
        ("survival", {}, {"time": "weeks"}, "no column weeks"),
        ("survival", {}, {"time": "age"}, "age is both the label and a feature"),
        ("survival", {}, {"intervals": [10, 3]}, "rising list"),
        ("survival", {}, {"intervals": [10, 31]}, "up to the horizon"),
        ("survival", {}, {"horizon": None}, "needs `time`"),
        ("classes", {"grade": "mild"}, {}, "the same grade"),
        ("classes", {"grade": "fatal"}, {}, "'fatal' is not one of mild, moderate, severe"),
        ("classes", {}, {"codes": ["mild", "Mild"]}, "twice"),
        ("classes", {}, {"codes": ["mild"]}, "2 to 200 classes"),
        ("classes", {}, {"scale": 2}, 'scale goes with kind = "number"'),
        ("number", {"stay": 4}, {}, "the same stay"),
        ("number", {"stay": "long"}, {}, "'long' is not a number"),
        ("number", {}, {"range": [0, 25]}, "is not a number from 0 to 25"),
    ],
    ids=str,
)
def test_labels_that_cannot_be_used_are_refused(data, cohort, kind, columns, label, message):
    with pytest.raises(InputError, match=message):
        load_dataset(**data(kind, cohort.assign(**columns), **label))


def test_times_of_zero_and_of_the_horizon_keep_their_meaning(data, cohort):
    rows = cohort[:8].assign(died=[1, 0, 1, 0, 1, 0, None, 1], days=[0, 0, 30, 30, 31, 9, 5, None])
    (site,) = load_dataset(**data("survival", rows)).sites
    assert site.strata.tolist() == [1, 0, 1, 0, 0, 0]
    assert follow_up(site.labels).tolist() == [0, 0, 30, 30, 30, 9]
    assert site.unlabelled_rows == 2


def test_a_wild_number_is_named(data, cohort):
    rows = cohort.assign(stay=cohort.stay.mask(cohort.index == 7, 2200))
    (warning,) = load_dataset(**data("number", rows)).warnings
    assert "row 8" in warning and "column stay" in warning and "2200" not in warning


def test_the_stroke_trials_other_outcomes_have_the_published_counts():
    recovery, survival = (
        np.concatenate([site.labels for site in load_dataset("ist", name).sites])
        for name in ("ist-recovery", "ist-survival")
    )
    assert np.bincount(recovery.astype(int)).tolist() == [4241, 7884, 3864, 3296]
    assert (len(survival), (survival > 0).sum()) == (19_433, 4222)
    assert ((survival <= 0) & (survival > -180)).sum() == 2950
