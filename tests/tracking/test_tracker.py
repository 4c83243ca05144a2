import getpass
import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress

import numpy as np
import psutil
import pytest

from fedcvr_ray.errors import InputError
from fedcvr_ray.measures import METRICS
from fedcvr_ray.results.record import DIAGNOSTICS, RunRecord
from fedcvr_ray.results.store import Store
from fedcvr_ray.results.tables import StudyInfo
from fedcvr_ray.settings import Settings
from fedcvr_ray.tracking.content import Listing, run_content
from fedcvr_ray.tracking.tracker import PATIENCE, Tracker, check_wandb


def store_runs(folder, count, rounds=30):
    rng = np.random.default_rng(0)
    for seed in range(count):
        table = {name: rng.random(rounds) for name in (*METRICS, "train_loss", "clipped_share")}
        table |= {"round": np.arange(1, rounds + 1), "epsilon": np.full(rounds, np.inf)}
        table["precision"][0] = np.nan
        summary = Settings(seed=seed).flat() | {name: table[name][-1] for name in METRICS}
        summary |= {"status": "ok", "epsilon": float("inf"), "f1": float("nan")}
        Store(folder).write(RunRecord(f"r{seed}", summary, {"rounds": table}))
    return [f"r{seed}" for seed in range(count)]


def info(public=True):
    return StudyInfo("study", [], [], [], public, {}, "fedcvr tune")


def tracker(folder, mode="offline", public=True, share=False, project=None):
    return Tracker(folder, mode, project, None, info(public), share)


def listing(run_id, group="fedcvr", **labels):
    return Listing(run_id, group, {"arm": "a, b", "cell": "cell"} | labels)


def track(folder, run_ids, *arguments, **options):
    with tracker(folder, *arguments, **options) as tracking:
        for run_id in run_ids:
            tracking.submit(listing(run_id))
    return tracking


def logged(folder):
    return sorted((folder / "wandb").glob("offline-run-*"))


def clients_at_work(folder):
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error, FileNotFoundError):  # It is ending just now.
            if str(folder) in process.cwd():
                found.append(process)
    return found


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def numbers(history):
    return [{key: value for key, value in row.items() if key[0] != "_"} for row in history]


def stored_history(folder, run_id):
    table = Store(folder).read(run_id).tables["rounds"]
    return [
        {name: column[i] for name, column in table.items() if np.isfinite(column[i])}
        for i in range(len(table["round"]))
    ]


def test_a_hundred_runs_are_each_logged_once_and_whole(tmp_path, read_back, server):
    run_ids = store_runs(tmp_path, 100)
    environment = dict(os.environ)
    assert not track(tmp_path, run_ids * 2).unfinished
    assert len(list(tmp_path.rglob("*.wandb"))) == 100
    for run_id in run_ids[::9]:
        run = read_back(tmp_path / "wandb" / f"offline-run-{run_id}")
        assert numbers(run["history"]) == stored_history(tmp_path, run_id)
        assert run["summary"]["auc"] == run["history"][-1]["auc"]
        assert run["summary"]["f1"] is None
        assert (run["run_id"], run["run_group"]) == (run_id, "fedcvr")
        assert (run["config"]["seed"], run["config"]["arm"]) == (int(run_id[1:]), "a, b")
        assert run["types"].count("exit") == 1
    assert not server.received
    assert dict(os.environ) == environment
    assert not clients_at_work(tmp_path)


def test_nothing_starts_when_nothing_is_new(tmp_path, monkeypatch):
    run_ids = store_runs(tmp_path, 2)
    track(tmp_path, run_ids)
    monkeypatch.setattr(subprocess, "Popen", None)
    assert not track(tmp_path, run_ids).unfinished
    track(tmp_path / "absent", ["other"], "disabled")
    assert not (tmp_path / "absent").exists()


def test_auto_leaves_the_rest_after_its_time_and_offline_does_not(tmp_path, monkeypatch, capsys):
    run_ids = store_runs(tmp_path, 10, rounds=500)
    monkeypatch.setitem(PATIENCE, "auto", 0.2)
    left = track(tmp_path, run_ids, "auto").unfinished
    assert len(left) == 10 - len(logged(tmp_path)) > 0
    said = capsys.readouterr().err
    assert f"{len(left)} run(s) were not logged (--wandb auto waits 0.2 s" in said
    assert "fedcvr sync" in said
    eventually(lambda: not clients_at_work(tmp_path))
    assert not track(tmp_path, run_ids, "offline").unfinished
    assert len(list(tmp_path.rglob("*.wandb"))) == 10


def test_a_damaged_run_or_folder_is_reported_and_stops_nothing_else(tmp_path, capsys):
    run_ids = store_runs(tmp_path, 2)
    (tmp_path / "wandb").write_text("a file in the way")
    assert track(tmp_path, run_ids).unfinished == {"r0", "r1"}
    (tmp_path / "wandb").unlink()
    (tmp_path / "runs" / "batch-00000001.safetensors").write_text("damaged")
    assert track(tmp_path, run_ids).unfinished == {"r0"}
    assert "batch-00000001.safetensors" in capsys.readouterr().err


@pytest.mark.parametrize("named", [{}, {"own_settings": "strength"}])
def test_settings_and_labels_make_the_config_and_all_else_the_summary(named):
    row = Settings(strategy_settings={"strength": 2}).flat() | {"status": "ok", "new_metric": 0.5}
    content = run_content(
        RunRecord("r", row | named), listing("r", strategy="mine.py:Mine"), info(), True
    )
    assert (content.config["strength"], content.config["strategy"]) == (2, "mine.py:Mine")
    assert content.config["run_id"] == "r"
    assert set(row) - set(content.config) == {"status", "new_metric"}
    assert content.summary["new_metric"] == 0.5
    assert "strength" not in content.summary


def test_long_names_are_shortened_and_stay_distinct():
    record = RunRecord("r", {"seed": 7, "status": "ok"})
    groups = ["x" * 128, "x" * 129, *("é" * 200 + middle + "é" * 200 for middle in "ab")]
    contents = [run_content(record, listing("r", group), info(), True) for group in groups]
    assert contents[0].group == groups[0]
    assert len({each.group for each in contents}) == len({each.name for each in contents}) == 4
    assert {len(name) for each in contents for name in (each.group, each.name)} == {128}
    assert all(each.name.endswith(" seed 7") for each in contents)


def test_diagnostics_of_private_data_are_sent_only_when_asked_for(tmp_path, read_back, server):
    run_ids = store_runs(tmp_path, 1)
    track(tmp_path, run_ids, public=False, share=True)
    assert "train_loss" in read_back(*logged(tmp_path))["history"][0]
    track(tmp_path, run_ids, "online", public=False)
    track(tmp_path, run_ids, public=False)
    assert "train_loss" not in read_back(*logged(tmp_path))["history"][0]
    assert len(server.runs["r0"]["history"]) == 30
    assert not any(name in "".join(server.received) for name in DIAGNOSTICS)


def test_online_uploads_during_the_study_and_nothing_personal(tmp_path, server, monkeypatch):
    monkeypatch.setenv("WANDB_NOTES", "a private note")
    monkeypatch.setenv("WANDB_RUN_ID", "one-id-for-all")
    run_ids = store_runs(tmp_path, 3)
    with tracker(tmp_path, "online", project="hearts") as tracking:
        for run_id in run_ids:
            tracking.submit(listing(run_id))
        eventually(lambda: server.runs.get("r0", {}).get("finished"))
    assert not tracking.unfinished
    assert sorted(server.runs) == run_ids
    for run_id, run in server.runs.items():
        assert numbers(run["history"]) == stored_history(tmp_path, run_id)
        assert (run["project"], run["groupName"], run["finished"]) == ("hearts", "fedcvr", 1)
        assert run["summary"]["auc"] == run["history"][-1]["auc"]
        assert run["summary"].get("f1") is None
        assert json.loads(run["config"])["strategy"]["value"] == "fedcvr"
    sent = "".join(server.received)
    personal = [str(tmp_path), sys.prefix, os.environ["WANDB_API_KEY"], "a private note"]
    personal += [f'"{name}' for name in (socket.gethostname(), getpass.getuser())]
    assert [detail for detail in personal if detail in sent] == []


@pytest.mark.parametrize("failure", [429, 500, 400, "gone"])
def test_an_outage_loses_nothing(tmp_path, server, monkeypatch, capsys, failure):
    run_ids = store_runs(tmp_path, 2)
    with socket.socket() as deaf, monkeypatch.context() as patch:
        deaf.bind(("127.0.0.1", 0))
        if failure == "gone":
            patch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{deaf.getsockname()[1]}")
        else:
            server.failure = failure
            server.failing_path = "/" if failure == 429 else "/file_stream"
        patch.setitem(PATIENCE, "online", 2)
        assert track(tmp_path, run_ids, "online").unfinished == set(run_ids)
    assert "fedcvr sync" in capsys.readouterr().err
    eventually(lambda: not clients_at_work(tmp_path))
    server.failure = None
    assert not track(tmp_path, run_ids, "online").unfinished
    assert {name: len(run["history"]) for name, run in server.runs.items()} == {"r0": 30, "r1": 30}


def test_an_interrupt_leaves_no_process_and_the_rest_for_later(tmp_path):
    run_ids = store_runs(tmp_path, 40, rounds=500)
    with pytest.raises(KeyboardInterrupt), tracker(tmp_path) as tracking:
        for run_id in run_ids:
            tracking.submit(listing(run_id))
        eventually(lambda: logged(tmp_path))
        eventually(lambda: len(clients_at_work(tmp_path)) == 2)
        raise KeyboardInterrupt
    eventually(lambda: not clients_at_work(tmp_path))
    assert 0 < len(tracking.unfinished) == 40 - len(logged(tmp_path))


@pytest.mark.parametrize("client_too", [False, True])
def test_each_run_is_logged_once_after_a_kill(tmp_path, read_back, client_too):
    run_ids = store_runs(tmp_path, 12, rounds=500)
    script = f"import runpy, pathlib; runpy.run_path({__file__!r})['track']"
    script += f"(pathlib.Path({str(tmp_path)!r}), {run_ids})"
    command = subprocess.Popen([sys.executable, "-c", script])
    eventually(lambda: logged(tmp_path))
    parent = psutil.Process(command.pid)
    for process in [parent, *(parent.children(recursive=True) if client_too else [])]:
        with suppress(psutil.NoSuchProcess):  # wandb-core ends after each batch.
            process.send_signal(signal.SIGKILL)
    command.wait()
    track(tmp_path, run_ids)
    eventually(lambda: not clients_at_work(tmp_path))
    assert len(list(tmp_path.rglob("*.wandb"))) == 12
    for run in map(read_back, logged(tmp_path)):
        assert (len(run["history"]), run["types"].count("exit")) == (500, 1)


def test_a_missing_key_is_found_without_asking_the_server(monkeypatch, server):
    check_wandb("online", "hearts", None)
    monkeypatch.delenv("WANDB_API_KEY")
    check_wandb("offline", None, None)
    with pytest.raises(InputError, match="wandb login"):
        check_wandb("online", "hearts", None)
    assert not server.received


@pytest.mark.parametrize(
    "arguments",
    [("ofline", "p", None), ("offline", "a/b", None), ("offline", "", None), ("online", "p", "a:")],
)
def test_bad_names_are_refused(arguments):
    with pytest.raises(InputError, match="Use "):
        check_wandb(*arguments)
