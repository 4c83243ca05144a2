import json
import os
import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from fedcvr_ray import load
from fedcvr_ray.analysis.prose.answer import opening_answer, privacy_statement
from fedcvr_ray.cli.main import main
from fedcvr_ray.datasets.reading.schema_file import BUNDLED
from fedcvr_ray.errors import FedCVRError
from fedcvr_ray.measures import METRICS
from fedcvr_ray.results.disclosure import shareable_tables
from fedcvr_ray.results.manifest import Manifest
from fedcvr_ray.results.record import DIAGNOSTICS
from fedcvr_ray.results.store import Store
from fedcvr_ray.tracking.tracker import PATIENCE, sync

STUDY = """
rounds = 3
model = "logistic"
measure_snr = true
sites = {cleveland = "bundled", mine = "mine.csv"}
seed = [1, 2]
[[arm]]
name = "<b>50% | $x_1$</b>"
sigma = [0, 1.5]
clients = [2, 8]
[[arm]]
name = "slowLONG"
client_lr = 1e-4
[[arm]]
name = "floor"
strategy = "site-prevalence"
""".replace("LONG", ", with a long name" * 8)


@pytest.fixture(scope="module")
def study(tmp_path_factory, fedcvr):
    place = tmp_path_factory.mktemp("study")
    shutil.copy(BUNDLED / "hungarian.csv", place / "mine.csv")
    (place / "study.toml").write_text(STUDY)
    fedcvr(
        "tune",
        "study.toml",
        "--out",
        "out",
        "--project",
        "hearts",
        "--cpus",
        1,
        "--actors",
        1,
        "--no-report",
        "--wandb",
        "offline",
        cwd=place,
    )
    return place / "out"


@pytest.fixture
def folder(study, tmp_path):
    return shutil.copytree(study, tmp_path / "out")


def panel_grids(server):
    (report,) = server.reports.values()
    blocks = json.loads(report["spec"])["blocks"]
    return [block["metadata"] for block in blocks if block["type"] == "panel-grid"]


def selected(server):
    """The ids of the runs that the report's panels show."""
    filters = [grid["runSets"][0]["filters"] for grid in panel_grids(server)]
    assert all(each == filters[0] for each in filters)
    ((condition,),) = [group["filters"] for group in filters[0]["filters"]]
    assert (condition["key"], condition["op"]) == ({"section": "run", "name": "name"}, "IN")
    return set(condition["value"])


def run_ids(server):
    return sorted(json.loads(run["config"])["run_id"]["value"] for run in server.runs.values())


def test_offline_runs_hold_the_numbers_in_the_tables(study, read_back):
    tables = shareable_tables(load(study))
    groups = set()
    for row in tables.runs.to_dict("records"):
        run = read_back(study / "wandb" / f"offline-run-{row['run_id']}")
        rounds = tables.rounds[tables.rounds["run_id"] == row["run_id"]]
        for name in ("auc", "brier", "log_loss"):
            assert run["summary"][name] == row[name]
            assert [step[name] for step in run["history"]] == list(rounds[name])
        for name in ("strategy", "seed", "sigma", "arm", "sites"):
            assert run["config"][name] == row[name]
        assert not {*METRICS, "training_rows", "train_seconds", "status"} & set(run["config"])
        assert len(run["run_group"]) <= 128
        groups.add((run["run_group"], row["cell"]))
    assert len(groups) == len(dict(groups)) == len(tables.cells)


def test_the_report_names_only_what_the_runs_have(folder, server, capsys):
    assert main(["sync", str(folder)]) == 0
    assert re.fullmatch(r"http\S+/lab/hearts/reports/\S+--view0\n", capsys.readouterr().out)
    tables, (report,) = load(folder), server.reports.values()
    assert set(server.runs) == set(tables.runs["run_id"])
    blocks = json.loads(report["spec"])["blocks"]
    paragraphs = [block["children"][0]["text"] for block in blocks if block["type"] == "paragraph"]
    shared = shareable_tables(tables)
    assert "signal-to-noise" in " ".join(opening_answer(shared))
    shared = replace(shared, rounds=shared.rounds.drop(columns=[*DIAGNOSTICS]))
    assert {*opening_answer(shared), *privacy_statement(shared)} <= set(paragraphs)
    assert "signal-to-noise" not in " ".join(paragraphs)
    (table,) = [block["content"] for block in blocks if block["type"] == "markdown-block"]
    assert r"\<b\>50% \| \$x_1\$\</b\>" in table
    assert "within" in table and "site" not in table.splitlines()[0]
    assert f"{tables.summary['auc_mean'][0]:.3f} ±" in table

    run = next(run for run in server.runs.values() if "sigma=1.5" in run["groupName"])
    config, kinds = json.loads(run["config"]), set()
    assert selected(server) == set(server.runs)
    for grid in panel_grids(server):
        (runset,) = grid["runSets"]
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
    url = sync(folder, None, "team", False)
    assert len(server.runs) == 2
    whole.write(folder)
    (folder / "later").rename(folder / "runs.parquet")
    assert sync(folder, None, None, False) == url
    assert [(run["finished"], run["entity"]) for run in server.runs.values()] == [(1, "team")] * 12
    (report,) = server.reports.values()
    assert all(run_id in report["spec"] for run_id in server.runs)


def test_a_deleted_run_goes_up_again_under_an_id_that_then_stays(folder, server):
    url = sync(folder, None, None, False)
    whole, gone = run_ids(server), next(iter(server.runs))
    server.delete(gone)
    assert sync(folder, None, None, False) == url
    (new,) = set(server.runs) - set(whole)
    assert new.startswith(gone)
    assert (run_ids(server), selected(server)) == (whole, set(server.runs))
    shutil.rmtree(folder / "wandb")
    server.reports.clear()
    sync(folder, "hearts", None, False)
    assert new in selected(server)
    assert [run["finished"] for run in server.runs.values()] == [1] * len(whole)


def test_an_emptied_project_gets_every_run_and_the_report_again(folder, server):
    sync(folder, None, None, False)
    whole = run_ids(server)
    server.delete(*whole)
    server.reports.clear()
    assert "--view0" in sync(folder, None, None, False)
    assert (run_ids(server), selected(server)) == (whole, set(server.runs))
    assert all(run["state"] == "finished" for run in server.runs.values())


def test_grouped_charts_average_more_than_a_hundred_runs(folder, server):
    manifest, store = Manifest.read(folder), Store(folder)
    entry = manifest.entries[0]
    record = store.read(entry.run_id)
    for seed in range(120):
        row = record.summary | {"run_id": f"r{seed}", "seed": seed}
        store.write(replace(record, run_id=f"r{seed}", summary=row))
        if seed >= 10:  # The server has most of them already, on several pages.
            server.runs[f"r{seed}"] = {"project": "hearts", "state": "finished", "finished": 0}
    entries = [replace(entry, run_id=f"r{seed}") for seed in range(120)]
    Manifest(manifest.info, manifest.cells[:1], entries).write(folder)
    (folder / "runs.parquet").unlink()
    sync(folder, None, None, False)
    assert sum(run["finished"] for run in server.runs.values()) == 10
    assert len(selected(server)) == 120
    curves = panel_grids(server)[0]["panelBankSectionConfig"]["panels"]
    assert {curve["config"]["groupRunsLimit"] for curve in curves} == {120}


def test_figures_that_rest_on_a_few_patients_reach_neither_runs_nor_report(folder, server):
    store = Store(folder)
    for run_id in store.run_ids():
        record = store.read(run_id)
        sites = {name: record.tables["sites"][name] for name in ("site", "rows", "auc")}
        sites["positives"] = np.array([2, 1])
        row = record.summary | {"auc": 0.987654}
        store.write(replace(record, summary=row, tables=record.tables | {"sites": sites}))
    (folder / "runs.parquet").unlink()
    sync(folder, None, None, True)
    assert len(server.runs) == 12
    assert all(run["summary"].get("auc") is None for run in server.runs.values())
    assert not any("auc" in row for run in server.runs.values() for row in run["history"])
    assert not re.search(r"0\.987654|0\.988\b", "".join(server.received))


def test_a_released_folder_syncs_from_its_store_whatever_its_logs_hold(tmp_path, server):
    folder = shutil.copytree(Path(__file__).parents[1] / "fixtures/results-1", tmp_path / "old")
    runs = load(folder).runs
    for run_id in runs["run_id"]:
        (log := folder / "wandb" / f"offline-run-{run_id}").mkdir(parents=True)
        (log / f"run-{run_id}.wandb").write_text("small counts")
        (log / f"run-{run_id}.wandb.synced").touch()
    last = {"project": "old hearts", "entity": None, "host": None}
    (folder / "wandb" / "destination.json").write_text(json.dumps(last))
    assert "/lab/old%20hearts/reports/" in sync(folder, None, None, False)
    sent = {name: run["summary"]["auc"] for name, run in server.runs.items()}
    assert sent == dict(zip(runs["run_id"], runs["auc"], strict=True))
    assert selected(server) == set(sent)


def test_sync_says_so_when_the_server_fails_and_goes_on_later(folder, server, monkeypatch):
    server.failure = 500
    with monkeypatch.context() as patch, pytest.raises(FedCVRError, match="same command again"):
        patch.setitem(PATIENCE, "sync", 1)
        sync(folder, "other", None, True)
    server.failure = None
    assert "/other/" in sync(folder, None, None, True)
    assert all(run["finished"] == 1 for run in server.runs.values())
    assert "train_loss" in "".join(server.received)


def test_bad_input_is_refused_before_anything_is_sent(folder, server, tmp_path, monkeypatch):
    assert main(["sync", str(tmp_path)]) == 2
    assert main(["sync", str(folder), "--project", "a/b"]) == 2
    monkeypatch.delenv("WANDB_API_KEY")
    assert main(["sync", str(folder)]) == 2
    assert not server.received
