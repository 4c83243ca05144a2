import json
import os
import re
import shutil

import pytest

from fedcvr_ray import load
from fedcvr_ray.analysis.prose.answer import opening_answer, privacy_statement
from fedcvr_ray.cli.main import main
from fedcvr_ray.datasets.reading.schema_file import BUNDLED
from fedcvr_ray.errors import FedCVRError
from fedcvr_ray.measures import METRICS
from fedcvr_ray.results.manifest import Manifest
from fedcvr_ray.results.record import DIAGNOSTICS
from fedcvr_ray.tracking import sync

STUDY = """
rounds = 3
model = "logistic"
sites = {cleveland = "bundled", mine = "mine.csv"}
seed = [1, 2]
[[arm]]
name = "<b>50% | $x_1$</b>"
sigma = [0, 1.5]
clients = [2, 8]
[[arm]]
name = "slow"
client_lr = 1e-4
[[arm]]
name = "floor"
strategy = "site-prevalence"
"""


@pytest.fixture(scope="module")
def study(tmp_path_factory, fedcvr):
    place = tmp_path_factory.mktemp("study")
    shutil.copy(BUNDLED / "hungarian.csv", place / "mine.csv")
    (place / "study.toml").write_text(STUDY)
    fedcvr("tune", "study.toml", "--out", "out", "--project", "hearts", "--cpus", 1, cwd=place)
    return place / "out"


@pytest.fixture
def folder(study, tmp_path):
    return shutil.copytree(study, tmp_path / "out")


def test_offline_runs_hold_the_numbers_in_the_tables(study, read_back):
    tables = load(study)
    groups = set()
    for row in tables.runs.to_dict("records"):
        run = read_back(study / "wandb" / f"offline-run-{row['run_id']}")
        rounds = tables.rounds[tables.rounds["run_id"] == row["run_id"]]
        for name in ("auc", "brier", "f1"):
            assert run["summary"][name] == row[name]
            assert [step[name] for step in run["history"]] == list(rounds[name])
        for name in ("strategy", "seed", "sigma", "arm", "sites"):
            assert run["config"][name] == row[name]
        assert not set(METRICS) & set(run["config"])
        groups.add((run["run_group"], row["cell"]))
    assert len(groups) == len(dict(groups)) == len(tables.cells)


def test_the_report_names_only_what_the_runs_have(folder, server, capsys):
    assert main(["sync", str(folder)]) == 0
    assert re.fullmatch(r"http\S+/lab/hearts/reports/\S+--view0\n", capsys.readouterr().out)
    tables, (report,) = load(folder), server.reports.values()
    assert set(server.runs) == set(tables.runs["run_id"])
    blocks = json.loads(report["spec"])["blocks"]
    paragraphs = [block["children"][0]["text"] for block in blocks if block["type"] == "paragraph"]
    assert {*opening_answer(tables), *privacy_statement(tables)} <= set(paragraphs)
    (table,) = [block["content"] for block in blocks if block["type"] == "markdown-block"]
    assert r"\<b\>50% \| \$x_1\$\</b\>" in table
    assert f"{tables.summary['auc_mean'][0]:.3f} ±" in table

    run = next(run for run in server.runs.values() if "sigma=1.5" in run["groupName"])
    config, kinds = json.loads(run["config"]), set()
    for grid in [block["metadata"] for block in blocks if block["type"] == "panel-grid"]:
        (runset,) = grid["runSets"]
        assert all(run_id in json.dumps(runset["filters"]) for run_id in server.runs)
        if keys := [key["name"].removesuffix(".value") for key in runset["grouping"]]:
            configs = [json.loads(each["config"]) for each in server.runs.values()]
            groups = {(str([each.get(key) for key in keys]), str(each["cell"])) for each in configs}
            assert keys[:3] == ["strategy", "sigma", "clients"]
            assert len(groups) == len(dict(groups)) == len(tables.cells)
        for panel in grid["panelBankSectionConfig"]["panels"]:
            kinds.add(panel["viewType"])
            named = panel["config"]
            if "metrics" in named:
                assert {named["xAxis"], *named["metrics"]} <= set(run["history"][0])
                continue
            accessors = [column["accessor"] for column in named.get("columns", [])]
            for accessor in accessors or [named["xAxis"], named["yAxis"]]:
                section, key = accessor.removesuffix(".value").split(":")
                assert config[key]["value"] if section == "config" else run["summary"][key]
    assert len(kinds) == 3

    sent, secret = "".join(server.received), (folder / "secret.key").read_bytes().hex()
    for private in (secret, os.environ["WANDB_API_KEY"], str(folder.parent.parent), *DIAGNOSTICS):
        assert private not in sent


def test_syncing_a_grown_study_duplicates_nothing(folder, server):
    whole = Manifest.read(folder)
    Manifest(whole.info, whole.cells, whole.entries[:2]).write(folder)
    (folder / "runs.parquet").rename(folder / "later")
    url = sync.sync(folder, None, "team", False)
    assert len(server.runs) == 2
    whole.write(folder)
    (folder / "later").rename(folder / "runs.parquet")
    assert sync.sync(folder, None, None, False) == url
    assert [(run["finished"], run["entity"]) for run in server.runs.values()] == [(1, "team")] * 12
    (report,) = server.reports.values()
    assert all(run_id in report["spec"] for run_id in server.runs)


def test_a_report_that_was_deleted_is_made_again(folder, server):
    sync.sync(folder, None, None, False)
    server.reports.clear()
    sync.sync(folder, None, None, False)
    assert len(server.reports) == 1


def test_sync_says_so_when_the_server_fails_and_goes_on_later(folder, server, monkeypatch):
    server.failure = 500
    with monkeypatch.context() as patch, pytest.raises(FedCVRError, match="same command again"):
        patch.setattr(sync, "PATIENCE", 1)
        sync.sync(folder, "other", None, True)
    server.failure = None
    assert "/other/" in sync.sync(folder, None, None, True)
    assert all(run["finished"] == 1 for run in server.runs.values())
    assert "train_loss" in "".join(server.received)


def test_bad_input_is_refused_before_anything_is_sent(folder, server, tmp_path, monkeypatch):
    assert main(["sync", str(tmp_path)]) == 2
    assert main(["sync", str(folder), "--project", "a/b"]) == 2
    monkeypatch.delenv("WANDB_API_KEY")
    assert main(["sync", str(folder)]) == 2
    assert not server.received
