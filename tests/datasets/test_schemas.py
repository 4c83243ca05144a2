import argparse
import json
import tomllib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.datasets import load_breast_cancer

import fedcvr_ray
from fedcvr_ray.cli import data
from fedcvr_ray.datasets.loading import load_dataset
from fedcvr_ray.datasets.reading.schema_file import load_schema, parse_schema
from fedcvr_ray.datasets.scaling import measurements
from fedcvr_ray.datasets.schema import Feature, Label, Schema, name_key, schema_text
from fedcvr_ray.errors import InputError
from fedcvr_ray.study.reading import study_from

EXAMPLE = Path(__file__).parents[2] / "data" / "example-schema.toml"
LABEL = '[label]\nname = "y"\nabove = 0\n'


def fedcvr_data(*words):
    parser = argparse.ArgumentParser()
    data.add_arguments(parser)
    return data.main(parser.parse_args(map(str, words)))


def test_the_example_schema_reads_its_task():
    rows = pd.DataFrame(
        {
            "Age": [80, -99],
            "gender": ["F", "male"],
            "creatinine": [0, 2],
            "admission": ["Emergency", "unknown"],
            "readmitted 30d": ["YES", "no"],
        }
    )
    dataset = load_dataset(rows, EXAMPLE)
    assert dataset.feature_names[3:] == ["admission=urgent", "admission=emergency"]
    assert dataset.sites[0].features.tolist() == [[1, -1, 0, -1, 1], [0, 1, 2, 0, 0]]
    assert dataset.sites[0].labels.tolist() == [1, 0]
    with pytest.raises(InputError, match="is not one of elective"):
        load_dataset(rows.assign(admission=[1, 2]), EXAMPLE)


def test_a_label_may_be_a_threshold():
    schema = parse_schema(LABEL + "[features.x]")
    (site,) = load_dataset(pd.DataFrame({"x": [1, 2, 3], "y": [-1, 0, 0.5]}), schema).sites
    assert site.labels.tolist() == [0, 0, 1]


def test_limits_apply_after_gaps_and_stand_ins():
    keys = "limits = [1, 5]\nnot_measured = [0]\nstand_in = 'z'"
    schema = parse_schema(f"{LABEL}[features.x]\n{keys}")
    raw = np.array([[-3, 2], [0, 2], [4, 2], [9, 2], [np.nan, 7]], np.float32)
    np.testing.assert_equal(measurements(raw, schema, "fixed")[:, 0], [1, np.nan, 4, 5, np.nan])
    np.testing.assert_equal(measurements(raw, schema, "site")[:, 0], [1, 1, 4, 5, 5])


def test_a_written_schema_reads_back():
    for schema in (load_schema(), load_schema(EXAMPLE), load_dataset("flamby").schema):
        assert repr(parse_schema(schema_text(schema))) == repr(schema)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[label", "not valid TOML"),
        (LABEL, "features is missing"),
        (LABEL + "[features.x]\ncenter = 1", "Did you mean centre"),
        (LABEL + "[features.x]\nscale = 0", "features.x.scale"),
        (LABEL + "[features.x]\ncentre = nan", "features.x.centre"),
        (LABEL + "[features.x]\npublic = true", "not a key"),
        (LABEL + "[features.x]\nkind = 'code'", "Give both"),
        (LABEL + "[features.x]\nrange = [2, 1]", "lowest, highest"),
        (LABEL + "[features.y]", "both the label and a feature"),
        (LABEL + "[features.x]\nother_names = ['Y']", "same column name"),
        (LABEL + "positive = [1]\n[features.x]", "or else the number"),
        ("public = 'yes'\n" + LABEL + "[features.x]", "true or false"),
        ("patient = 'X'\n" + LABEL + "[features.x]", "cannot be a feature"),
        ("patient_per_site = true\n" + LABEL + "[features.x]", "needs `patient`"),
        (LABEL + "[features.x]\nlimits = [2, 1]", "low below high"),
        ("label = {name='y', positive=[1], negative=[0], missing=['1']}\n[features.x]", "one list"),
        (LABEL + "[features.x]\nother = true", 'needs kind = "category"'),
        ("age = 'z'\n" + LABEL + "[features.x]", "must name a feature"),
    ],
)
def test_schema_mistakes_are_named(text, message):
    with pytest.raises(InputError, match=message):
        parse_schema(text)


@pytest.mark.parametrize("public", [False, True])
def test_a_draft_scales_the_breast_cancer_data(public, tmp_path):
    frame = load_breast_cancer(as_frame=True).frame
    for i in range(3):
        frame[i::3].to_csv(tmp_path / f"site{i}.csv")
    out = tmp_path / "schema.toml"
    fedcvr_data("schema", tmp_path, "--out", out, *["--public"] * public)
    dataset = load_dataset(tmp_path, out)
    features = np.concatenate([site.features for site in dataset.sites])
    assert features.shape == (569, 30) and not dataset.warnings
    assert abs(features.mean(axis=0)).max() < 0.6 and abs(features.std(axis=0) - 1).max() < 0.5
    assert sum(site.labels.sum() for site in dataset.sites) == frame.target.sum()
    assert dataset.schema.public == public
    with pytest.raises(InputError, match="new file"):
        fedcvr_data("schema", tmp_path, "--out", out)


def test_a_draft_leaves_out_identifiers_and_asks_what_is_positive(saved, capsys):
    rows = [
        f"{i},Patient {i},{'ab'[i % 2]},{i * i - 9 * (i == 0)},{['dead', 'alive'][i > 2]}"
        for i in range(12)
    ]
    path = saved("\n".join(["PatientID,name,ward,dose,state", *rows]))
    with pytest.raises(InputError, match="--positive"):
        fedcvr_data("schema", path)
    fedcvr_data("schema", path, "--positive", "Dead")
    schema = parse_schema(capsys.readouterr().out)
    assert list(schema.features) == ["ward", "dose"]
    assert schema.features["dose"].missing[0] == -9 and schema.label.positive == ("dead",)


def test_check_counts_patients(saved, capsys):
    path = saved("pid,x,y\n" + "".join(f"{i // 2},{i % 3},{i % 2}\n" for i in range(8)))
    for keys, said in (("", 'Set patient = "pid"'), ("patient = 'pid'\n", "patients    4")):
        fedcvr_data("check", path, "--schema", saved(keys + LABEL + "[features.x]", "s.toml"))
        assert said in "".join(capsys.readouterr())


def test_check_reports_what_was_read(cleveland, saved, capsys):
    rows = pd.concat([cleveland, cleveland[:2]]).rename(columns={"chol": "chol (mg/dL)"})
    path = saved(rows.to_csv(index=False))
    fedcvr_data("check", path, "--json")
    (site,) = json.loads(capsys.readouterr().out)
    assert (site["rows"], site["positives"], site["duplicates"]) == (305, 140, 2)
    assert (site["absent"], site["ignored"], site["missing"]["ca"]) == (
        ["chol"],
        ["chol (mg/dL)"],
        4,
    )
    assert "rename the column" in site["warnings"][0]
    fedcvr_data("check")
    assert "switzerland: 123 rows, 115 positive (93.5%)" in capsys.readouterr().out


def test_check_sums_up_many_sites_and_says_each_warning_once(cleveland, saved, capsys):
    rows = cleveland.assign(site=np.arange(303) // 3, num=cleveland.num.where(cleveland.index > 6))
    path = saved(rows.rename(columns={"sex": "gender"}).to_csv(index=False))
    fedcvr_data("check", path, "--site-column", "site")
    out, err = capsys.readouterr()
    assert f"101 sites: 296 rows, {(rows.num > 0).sum()} positive" in out and "unlabelled  7" in out
    assert len(out.splitlines()) < 10 and len(err.splitlines()) == 4
    assert err.count("has the same label") == err.count("'gender' is ignored") == 1


@settings(max_examples=50)
@given(st.text(min_size=1).filter(lambda name: name_key(name) != "y"), st.text())
def test_any_name_or_code_survives_writing(name, code):
    schema = Schema(Label("y", above=0.0), {name: Feature("code", codes={code: 1e-7})})
    assert parse_schema(str(schema)) == schema


def test_a_schema_may_be_an_object_or_a_dict(cleveland, saved, capsys):
    rows = cleveland.assign(site=np.arange(303) % 2)
    schema = fedcvr_ray.draft_schema(
        rows, label="num", positive=range(1, 5), exclude="thal", site_column="site", public=True
    )
    assert "Positive: 1, 2, 3, 4" in capsys.readouterr().err and len(schema.features) == 12
    forms = [schema, tomllib.loads(str(schema)), saved(str(schema), "schema.toml")]
    data = {"sites": str(saved(rows.to_csv(index=False))), "site_column": "site", "rounds": 2}
    assert len({fedcvr_ray.run(**data, schema=form).runs.run_id[0] for form in forms}) == 1

    stored = saved(study_from(data | {"schema": schema}, {}).to_toml(), "study.toml")
    assert schema in study_from(stored, {}).sources.given.values()
    with pytest.raises(InputError, match=r"run\(\), schema: features.age.center is not a key"):
        fedcvr_ray.run(**data, schema=forms[1] | {"features": {"age": {"center": 50}}})
