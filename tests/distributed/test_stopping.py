"""Set FEDCVR_TEST_KILLS to the number of random moments at which to kill the command."""

import os
import random
import signal
import sys
import time

import pandas as pd
import psutil
import pytest

STUDY = ("--strategy", "fedcvr", "scaffold", "--sigma", 0.5, "--rounds", 10, 60, "--actors", 2)
OFTEN = {"FEDCVR_CHECKPOINT_SECONDS": "0.05"}
NOTEBOOK = """
import fedcvr_ray, signal, time
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits SIG_IGN.
try:
    fedcvr_ray.sweep({"rounds": 10_000}, "out", wandb="disabled", report=False)
except KeyboardInterrupt:
    print("back at the prompt", flush=True)
    time.sleep(1000)
"""
KILLS = int(os.environ.get("FEDCVR_TEST_KILLS", "1"))
STUBBORN = """
import ctypes, signal, sys
from fedcvr_ray.cli import data, main

def work(_):
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    print("stuck", flush=True)
    ctypes.CDLL(None).sleep(1000)

data.main = work
sys.exit(main.main(["data", "check"]))
"""


@pytest.fixture(scope="module")
def unbroken(new_desk):
    desk = new_desk()
    desk.in_process(desk.write("warm.toml", "rounds = 1"))  # Compiling must not count as its time.
    started = time.monotonic()
    desk.finish(desk.tune(*STUDY, "--no-report", env=OFTEN))
    desk.seconds = time.monotonic() - started
    return desk


def assert_like(unbroken, desk):
    for path in unbroken.out.glob("*.parquet"):
        ours, theirs = (
            pd.read_parquet(out / path.name).drop(columns="train_seconds", errors="ignore")
            for out in (desk.out, unbroken.out)
        )
        pd.testing.assert_frame_equal(ours, theirs, check_exact=True, obj=path.name)
    logs = sorted(path.name for path in desk.out.rglob("*.wandb"))
    assert logs == sorted(f"run-{run_id}.wandb" for run_id in unbroken.runs()["run_id"])


def stop(desk, command, send, number):
    send(command.pid, number)
    said = desk.finish(command, status=130, seconds=5)
    assert said.endswith("Interrupted. The same command goes on from what is stored.\n"), said
    assert desk.leftovers() == []


def test_a_signal_at_any_stage_stops_the_command_and_loses_nothing(desk, unbroken):
    command = desk.tune(*STUDY, env={"NUMBA_CACHE_DIR": str(desk.folder / "cold")})
    desk.wait(lambda: "Compiling" in command.said(), command)
    stop(desk, command, os.kill, signal.SIGINT)

    command = desk.tune(*STUDY)
    desk.wait(lambda: desk.processes("raylet"), command)
    stop(desk, command, os.kill, signal.SIGTERM)

    command = desk.tune(*STUDY, env=OFTEN)
    desk.wait(lambda: desk.checkpoints(), command)
    stop(desk, command, os.killpg, signal.SIGTERM)

    command = desk.tune(*STUDY)
    desk.wait((desk.out / "runs.parquet").exists, command)
    stop(desk, command, os.killpg, signal.SIGINT)
    assert not (desk.out / "report.html").exists()

    desk.finish(desk.tune(*STUDY, "--no-report"))
    assert_like(unbroken, desk)


def test_ctrl_c_while_a_notebook_starts_ray_leaves_only_the_notebook(desk):
    notebook = desk.start(sys.executable, "-c", NOTEBOOK)
    desk.wait(lambda: desk.processes("gcs_server"), notebook)

    notebook.send_signal(signal.SIGINT)

    desk.wait(lambda: "back at the prompt" in notebook.said(), notebook)
    assert desk.leftovers() == [psutil.Process(notebook.pid)]


def test_a_command_that_is_stuck_in_compiled_code_still_stops(desk):
    command = desk.start(sys.executable, "-c", STUBBORN)
    desk.wait(lambda: "stuck" in command.said(), command)
    stop(desk, command, os.kill, signal.SIGTERM)


def test_a_second_command_on_the_same_folder_is_refused(desk):
    first = desk.tune("--rounds", 10_000, *desk.QUICK)
    desk.wait((desk.out / "study.toml").exists, first)
    study = (desk.out / "study.toml").read_text()

    assert "in use by another" in desk.finish(desk.tune("--rounds", 1, *desk.QUICK), status=2)

    assert (desk.out / "study.toml").read_text() == study
    stop(desk, first, os.killpg, signal.SIGINT)


@pytest.mark.parametrize("number", range(KILLS))
def test_the_same_command_after_a_kill_gives_an_unbroken_study(desk, unbroken, number):
    command = desk.tune(*STUDY, "--no-report", env=OFTEN)
    time.sleep(unbroken.seconds * (number + random.Random(number).random()) / KILLS)
    command.kill()
    command.wait()

    desk.finish(desk.tune(*STUDY, "--no-report"))

    assert_like(unbroken, desk)
    desk.wait(lambda: not desk.leftovers(), seconds=20)
