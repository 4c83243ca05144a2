"""Exports of a study that was made from objects, of data with rare codes and a tiny clinic."""

import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from safetensors import safe_open

from fedcvr_ray import InputError, load, load_model
from fedcvr_ray.datasets.held_out import site_scaler
from fedcvr_ray.datasets.loading import load_dataset
from fedcvr_ray.export.exporting import export_run
from fedcvr_ray.export.plain_torch import PLAIN_TORCH
from fedcvr_ray.results.manifest import Manifest
from fedcvr_ray.results.store import Store
from fedcvr_ray.settings import Settings
from fedcvr_ray.training.model import build_model

SCHEMA = """
patient = "person"
[label]
name = "outcome"
negative = ["well"]
positive = ["stroke", "shark bite"]
[features]
age = {centre = 60, scale = 10, limits = [45, 75]}
diagnosis = {kind = "category", codes = ["alkaptonuria", "angina", "kuru", "ulcer"], scale = 0.5}
drug = {kind = "category", codes = [11, 7777, 12], other = true, centre = 0.5}
stage = {kind = "code", codes = ["early", "exotic", "late"]}
flag = {kind = "code", codes = [0, 1]}
assay = {centre = 4321, scale = 50}
weight = {centre = 80, scale = 10}
"""
MODULE = """
from torch import nn

class Net(nn.Sequential):
    def __init__(self, features):
        super().__init__(nn.Linear(features, 3), nn.BatchNorm1d(3), nn.Linear(3, 1))
"""
SWEEP = """
import pandas as pd, fedcvr_ray
study = dict(sites=pd.read_csv("rows.csv"), site_column="site", schema="schema.toml", model="mlp-4")
options = dict(out="out", rounds=2, local_epochs=1, cpus=1, wandb="disabled", report=False)
arms = [
    dict(name="fixed"),
    dict(name="site", preprocessing="site"),
    dict(name="benchmark", preprocessing="site", benchmark_data=True),
    dict(name="module", model=Net, batch_size=512),
]
fedcvr_ray.sweep(study | {"arm": arms}, **options)
"""


@pytest.fixture(scope="module")
def rows():
    rng, count = np.random.default_rng(0), 126
    frame = pd.DataFrame(
        {
            "site": ["big"] * 60 + ["small"] * 60 + ["tiny"] * 6,
            "person": [*range(120), 200, 200, 200, 201, 201, 202],
            "age": rng.normal(60, 15, count).round(),
            "diagnosis": rng.choice(["angina", "ulcer"], count).astype(object),
            "drug": rng.choice([11, 12, 13], count),
            "stage": rng.choice(["early", "late"], count).astype(object),
            "flag": "no",
            "assay": np.nan,
            "weight": rng.normal(80, 10, count).round(),
            "outcome": rng.choice(["well", "stroke"], count).astype(object),
        }
    )
    frame.loc[120:, "diagnosis"] = "kuru"  # Six rows, but three people.
    rare = ["alkaptonuria", 7777, "exotic", "yes", 4321.0, "shark bite"]
    frame.loc[0, ["diagnosis", "drug", "stage", "flag", "assay", "outcome"]] = rare
    frame.loc[60:119, "weight"] = [123.0] * 4 + [np.nan] * 56
    return frame


@pytest.fixture(scope="module")
def folder(tmp_path_factory, rows):
    """The results, moved away from a place that is then deleted."""
    place = tmp_path_factory.mktemp("study")
    rows.to_csv(place / "rows.csv", index=False)
    (place / "schema.toml").write_text(SCHEMA)
    (place / "make.py").write_text(MODULE + SWEEP)
    root = str(Path(__file__).parents[2])
    subprocess.run(
        [sys.executable, "make.py"], cwd=place, env=os.environ | {"PYTHONPATH": root}, check=True
    )
    moved = shutil.move(place / "out", tmp_path_factory.mktemp("moved"))
    shutil.rmtree(place)
    return Path(moved)


@pytest.fixture(scope="module")
def run_ids(folder):
    return load(folder).runs.set_index("arm")["run_id"]


def preprocessing_of(model):
    with safe_open(model, "numpy") as file:
        return json.loads(file.metadata()["preprocessing"])


def logits_in_the_run(folder, run_id, rows, tmp_path):
    """Those of the first site's rows, from the full schema."""
    (tmp_path / "schema.toml").write_text(SCHEMA)
    dataset, record = (
        load_dataset(rows, tmp_path / "schema.toml", "site"),
        Store(folder).read(run_id),
    )
    settings = Settings(model="mlp-4", preprocessing=record.summary["preprocessing"])
    site = dataset.sites[0]
    inputs = site_scaler(site, dataset.schema, settings, False).apply(site.values)
    return build_model(settings, inputs.shape[1]).logits(record.weights[None], inputs)[0]


@pytest.mark.parametrize("arm", ["fixed", "site"])
def test_rare_codes_are_withheld_and_other_rows_keep_their_risks(
    folder, run_ids, rows, tmp_path, arm
):
    model, card = export_run(folder, run_ids[arm], tmp_path)
    with safe_open(model, "numpy") as file:
        text = file.metadata()["schema"] + json.dumps(preprocessing_of(model)) + card.read_text()
    assert not re.search(r"(?<![\d.])(alkaptonuria|kuru|7777|exotic|shark|4321)", text)
    assert "does not list counts as a gap" in card.read_text()
    found = load_model(model).predict(rows[:60].drop(columns="person"), "big")["logit"]
    expected = logits_in_the_run(folder, run_ids[arm], rows, tmp_path)
    np.testing.assert_array_equal(found[1:], expected[1:])


def test_an_unlisted_code_is_a_gap_or_is_pooled(folder, run_ids, rows, tmp_path, capsys):
    model, _ = export_run(folder, run_ids["fixed"], tmp_path)
    risks = load_model(model).predict(rows)["risk"]
    assert "diagnosis has a code that this export does not list in 7 of" in capsys.readouterr().err
    blanked = rows.copy()
    blanked.loc[0, ["diagnosis", "stage", "flag", "assay", "drug"]] = [None, None, None, np.nan, 13]
    assert load_model(model).predict(blanked)["risk"][0] == risks[0]


def test_a_wild_value_and_an_absent_feature_are_flagged(folder, run_ids, rows, tmp_path, capsys):
    model, _ = export_run(folder, run_ids["fixed"], tmp_path)
    load_model(model).predict(rows[1:2].assign(age=75, weight=250))
    assert "Check the value" not in capsys.readouterr().err
    load_model(model).predict(rows[1:2].assign(age=700, weight=8000).drop(columns="stage"))
    said = capsys.readouterr().err
    assert "age is outside 45 to 75 in 1 of 1 rows" in said and "weight is outside" in said
    assert "no row has a value of stage" in said


def test_statistics_of_a_few_people_are_withheld(folder, run_ids, rows, tmp_path):
    model, _ = export_run(folder, run_ids["site"], tmp_path)
    scalers = preprocessing_of(model)["scalers"]
    assert list(scalers) == ["big", "small"]
    assert [scalers["small"][name][-1] for name in ("fill", "centre", "scale")] == [80, 80, 10]
    with pytest.raises(InputError, match="statistics for: big, small"):
        load_model(model).predict(rows, "tiny")


def test_nothing_is_withheld_from_a_benchmark(folder, run_ids, rows, tmp_path):
    model, _ = export_run(folder, run_ids["benchmark"], tmp_path)
    assert b"kuru" in model.read_bytes()
    assert preprocessing_of(model)["scalers"]["small"]["fill"][-1] == 123
    expected = logits_in_the_run(folder, run_ids["benchmark"], rows, tmp_path)
    np.testing.assert_array_equal(load_model(model).predict(rows[:60], "big")["logit"], expected)


@pytest.mark.parametrize("arm", ["fixed", "site", "benchmark", "module"])
def test_torch_alone_honours_limits_and_unlisted_codes(folder, run_ids, rows, tmp_path, arm):
    model, _ = export_run(folder, run_ids[arm], tmp_path)
    (tmp_path / "net.py").write_text(MODULE)
    rows, code = rows.assign(flag=(rows["flag"] == "yes").astype(int)), {}
    exec(MODULE + PLAIN_TORCH, code)
    site, own = "big" if arm in ("site", "benchmark") else "", arm == "module"
    dicts = [row.dropna().to_dict() for _, row in rows.iterrows()]
    plain = code["risks"](model, dicts, site, code["Net"](11) if own else None)
    found = load_model(model, f"{tmp_path}/net.py:Net" if own else None).predict(rows, site)["risk"]
    assert plain.numpy() == pytest.approx(found.to_numpy(), abs=1e-6)


def test_a_run_that_the_study_leaves_out_is_exported(folder, run_ids, rows, tmp_path):
    copy = Path(shutil.copytree(folder, tmp_path / "copy"))
    replace(Manifest.read(copy), entries=[]).write(copy)
    left_out, listed = (export_run(each, run_ids["fixed"][:8])[0] for each in (copy, folder))
    pd.testing.assert_frame_equal(
        load_model(left_out).predict(rows), load_model(listed).predict(rows)
    )
