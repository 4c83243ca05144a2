"""What was once stored must open in every later version. The fixtures are never made again."""

import contextlib
import io
import itertools
import json
import os
import shutil
from pathlib import Path

import pandas as pd
import pytest
from safetensors import safe_open

import fedcvr_ray
from fedcvr_ray import load_model
from fedcvr_ray.cli.main import main
from fedcvr_ray.datasets.reading.schema_file import BUNDLED
from fedcvr_ray.export.exporting import export_run
from fedcvr_ray.results.store import Store
from fedcvr_ray.workflow.options import Options
from fedcvr_ray.workflow.requests import study_and_folder
from fedcvr_ray.workflow.sweep import Sweep

FIXTURES = Path(__file__).parents[1] / "fixtures"
FIRST_RUN = "e526862209a4d335"
OWN = FIXTURES / "own-study-1"
RELEASED_RISKS = pd.read_csv(OWN / "risks.csv")
"""By arm, what version 0.1.0 exported and predicted for the first rows of its data."""


@pytest.fixture
def folder(tmp_path):
    return Path(shutil.copytree(FIXTURES / "results-1", tmp_path / "bundled"))


def test_a_results_folder_opens_whole_and_gets_its_report(folder):
    results = fedcvr_ray.load(folder)
    first = results.runs.set_index("run_id").loc[FIRST_RUN]
    assert first[["auc", "epsilon"]].tolist() == [0.7148470814306226, 3.991458220081911]
    assert [len(results[name]) for name in ("runs", "rounds", "sites", "search")] == [4, 12, 20, 8]
    assert Store(folder).read(FIRST_RUN).weights.shape == (61,)
    assert main(["report", str(folder)]) == 0


def test_its_tables_can_be_built_again_from_its_runs(folder):
    stored = fedcvr_ray.load(folder)
    (folder / "runs.parquet").unlink()
    rebuilt = fedcvr_ray.load(folder)
    for name in ("runs", "rounds", "sites", "curves"):
        assert rebuilt[name][list(stored[name])].to_csv() == stored[name].to_csv()


def test_an_exported_model_gives_the_same_risks(capsys):
    assert main(["predict", f"{FIXTURES}/model-1.safetensors", f"{BUNDLED}/cleveland.csv"]) == 0
    risks = pd.read_csv(io.StringIO(capsys.readouterr().out))["risk"][:3]
    assert risks.tolist() == pytest.approx([0.5818371, 0.9718906, 0.9274105], abs=1e-6)


@pytest.fixture
def own(tmp_path):
    """A format-1 folder of a user's own data, whose study file names the copied files."""
    shutil.copytree(OWN, tmp_path, dirs_exist_ok=True)
    edit(tmp_path / "results" / "study.toml", "/tmp/own-study", str(tmp_path))
    return tmp_path / "results"


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def run_ids(folder):
    return fedcvr_ray.load(folder).runs.set_index("arm")["run_id"]


def assert_predicts_as_released(model, arm):
    rows, site = OWN / "patients.csv", "south"
    if arm == "flamby":
        rows, site = BUNDLED / "cleveland.csv", "cleveland"
    risks = load_model(model, f"{OWN}/net.py:Net" if arm == "module" else None).predict(rows, site)[
        "risk"
    ]
    assert risks[:20].tolist() == pytest.approx(RELEASED_RISKS[arm].tolist(), abs=1e-6)


@pytest.mark.parametrize("arm", ["site", "search"])
def test_exports_of_own_data_give_the_same_risks(arm):
    assert_predicts_as_released(OWN / "exports" / f"{arm}.safetensors", arm)


@pytest.mark.parametrize("arm", RELEASED_RISKS)
def test_an_old_run_exports_as_it_did(own, arm):
    assert_predicts_as_released(export_run(own, run_ids(own)[arm])[0], arm)


def test_an_old_epsilon_is_kept_and_called_nominal(own, folder):
    for place, run_id in ((own, run_ids(own)["search"]), (folder, FIRST_RUN)):
        model, card = export_run(place, run_id)
        row = Store(place).read(run_id).summary
        with safe_open(model, "numpy") as file:
            privacy = json.loads(file.metadata()["privacy"])
            assert float(file.metadata()["threshold"]) == row["threshold"]
        assert privacy["epsilon"] == row["epsilon"] and privacy["nominal"]
        assert "ε is nominal" in card.read_text()


@pytest.mark.parametrize(
    ("arm", "file", "old", "new"),
    [
        ("search", "schema.toml", "centre = 60", "centre = 61"),
        ("site", "patients.csv", "north,60,", "north,65,"),
        ("holdout", "patients.csv", "north,60,", "west,60,"),
        ("logistic", "patients.csv", "west,", "east,"),
        ("module", "net.py", "Tanh", "ReLU"),
        ("module", "net.py", "3", "4"),
    ],
)
def test_an_old_run_is_refused_if_its_files_changed(own, arm, file, old, new):
    edit(own.parent / file, old, new)
    with pytest.raises(fedcvr_ray.InputError, match="has changed"):
        export_run(own, run_ids(own)[arm])


def test_an_old_run_says_which_file_it_misses(own):
    (own.parent / "patients.csv").unlink()
    with pytest.raises(fedcvr_ray.InputError, match=r"(?s)correct their paths.*patients\.csv"):
        export_run(own, run_ids(own)["site"])


def test_damage_to_an_old_folder_is_noticed(own, capsys):
    before, table = fedcvr_ray.load(own), own / "sites.parquet"
    table.write_bytes(table.read_bytes()[:-20])
    assert fedcvr_ray.load(own).sites[list(before.sites)].to_csv() == before.sites.to_csv()
    assert "sites.parquet is damaged" in capsys.readouterr().err
    run_id = run_ids(own)["site"]
    path, weights = own / "runs" / f"{run_id}.safetensors", Store(own).read(run_id).weights
    path.write_bytes(path.read_bytes().replace(weights.tobytes(), bytes(weights.nbytes)))
    with pytest.raises(fedcvr_ray.InputError, match=r"is damaged.*fedcvr tune"):
        export_run(own, run_id)
    assert run_id not in set(fedcvr_ray.load(own).sites["run_id"])
    assert "are left out" in capsys.readouterr().err


def test_tune_keeps_the_old_results_and_makes_the_runs_again(own, fedcvr):
    before = fedcvr_ray.load(own).runs
    options = ("--wandb", "disabled", "--cpus", 1, "--actors", 1, "--no-report")
    done = fedcvr("tune", "--out", own, "--model", "logistic", "--strategy", "fedavg", *options)
    assert "made again" in done.stderr and str(own / "earlier-1") in done.stderr
    assert " made, 0 reused, 0 stored but left out" in done.stdout
    assert not set(run_ids(own)) & set(before["run_id"])
    pd.testing.assert_frame_equal(fedcvr_ray.load(own / "earlier-1").runs, before)
    assert main(["report", str(own / "earlier-1")]) == 0
    assert_predicts_as_released(export_run(own, run_ids(own / "earlier-1")["site"])[0], "site")


class Killed(BaseException):
    pass


def test_a_kill_while_old_results_are_put_aside_loses_nothing(own, tmp_path_factory, monkeypatch):
    run_id = run_ids(own)["site"]
    study, _ = study_and_folder({"rounds": 1}, {}, own, "test")

    def begin(folder):
        Sweep(study, folder, Options(wandb="disabled"))._begin()

    def dying(function, steps):
        def step(*arguments, **keywords):
            if next(steps) == 0:
                raise Killed
            return function(*arguments, **keywords)

        return step

    for last_step in itertools.count():
        folder = Path(shutil.copytree(own, tmp_path_factory.mktemp("killed") / "results"))
        steps = itertools.count(last_step, -1)
        with monkeypatch.context() as patch, contextlib.suppress(Killed):
            for name in ("replace", "rename"):
                patch.setattr(os, name, dying(getattr(os, name), steps))
            begin(folder)
        assert_predicts_as_released(export_run(folder, run_id)[0], "site")
        begin(folder)
        assert [path.name for path in folder.glob("earlier*")] == ["earlier-1"]
        for path in own.rglob("*.*"):
            assert (folder / "earlier-1" / path.relative_to(own)).read_bytes() == path.read_bytes()
        if next(steps) >= 0:
            break
    assert last_step > 12


def test_format_2_loads_reports_tunes_exports_and_predicts(tmp_path, fedcvr, capsys):
    fixture, folder = FIXTURES / "own-study-2", tmp_path / "results"
    shutil.copytree(fixture / "results", folder)
    stored = run_ids(folder)
    assert main(["report", str(folder)]) == 0
    assert "damaged" not in capsys.readouterr().err
    (tmp_path / "other.toml").write_text('rounds = 1\nmodel = "logistic"')
    options = ("--wandb", "disabled", "--cpus", 1, "--actors", 1, "--no-report")
    fedcvr("tune", tmp_path / "other.toml", "--out", folder, *options)
    for arm, expected in pd.read_csv(fixture / "risks.csv").items():
        module = f"{OWN}/net.py:Net" if arm == "module" else None
        for model in (fixture / f"exports/{arm}.safetensors", export_run(folder, stored[arm])[0]):
            risks = load_model(model, module).predict(OWN / "patients.csv", "south")["risk"]
            assert risks[:20].tolist() == pytest.approx(expected.tolist(), abs=1e-6)
