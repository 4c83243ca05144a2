import shutil

import pytest

MOMENTUM = '''
import os, re, time
from pathlib import Path

import psutil


def first_time(name):
    new = not Path(name).exists()
    Path(name).touch()
    return new


class Momentum:
    """On Ray it notes each round, and meets with the trouble that its setting names."""

    def __init__(self, trouble: str = "no"):
        self.trouble = trouble

    def init(self, weights):
        return {"velocity": 0 * weights, "rounds": 0}

    def step(self, update, state):
        number = state["rounds"] + 1
        if psutil.Process().cmdline()[0].startswith("ray::") and not Path("mended").exists():
            self.on_ray(number)
        velocity = 0.5 * state["velocity"] + update
        return velocity, {"velocity": velocity, "rounds": number}

    def on_ray(self, number):
        if self.trouble == "deaths":
            with open("rounds", "a") as file:
                print(number, file=file)
            time.sleep(0.03)
            if number == 10 and first_time("driver"):
                os.kill(os.getpid(), 9)
            if number == 20 and first_time("institutions"):
                for sibling in psutil.Process().parent().children():
                    if "".join(sibling.cmdline()[:1]).startswith("ray::WorkerActor"):
                        sibling.kill()
        elif self.trouble == "exit":
            os._exit(1)
        elif self.trouble == "hang" and number == 2:
            re.fullmatch("(a+)+b", "a" * 100)  # It never ends, and holds the GIL.
        elif self.trouble == "error":
            raise ValueError("out of ideas")
'''

DEATHS = """
clients = 12
rounds = 30
local_epochs = 1
sigma = 0.3

[[arm]]
name = "own"
strategy = "momentum.py:Momentum"
trouble = "deaths"

[[arm]]
name = "scaffold"
strategy = "scaffold"
"""


def test_dead_actors_are_replaced_and_runs_go_on_from_their_checkpoints(desk, hashes):
    desk.write("momentum.py", MOMENTUM)
    desk.write("study.toml", DEATHS)
    often = {"FEDCVR_CHECKPOINT_SECONDS": "0.02"}
    command = desk.tune("study.toml", "--actors", 2, "--cpus", 1, *desk.QUICK, env=often)

    desk.wait(lambda: len(desk.checkpoints()) == 2, command)
    assert "was lost" in desk.finish(command)

    assert hashes(desk.runs()) == hashes(desk.in_process("study.toml"))
    assert (desk.folder / "driver").exists() and (desk.folder / "institutions").exists()
    rounds = (desk.folder / "rounds").read_text().split()
    assert rounds.count("10") == 2
    assert rounds.count("1") == rounds.count("15") == 1
    assert desk.checkpoints() == []


def test_a_run_that_raises_or_ends_its_process_fails_alone_and_is_tried_again(desk):
    desk.write("momentum.py", MOMENTUM)
    study = ["--strategy", "momentum.py:Momentum", "--trouble", "no", "error", "exit"]
    words = [*study, "--rounds", 2, "--actors", 1, "--cpus", 1, *desk.QUICK]

    said = desk.finish(desk.tune(*words), status=1)

    runs = desk.runs().set_index("trouble")
    assert runs["status"].to_dict() == {"no": "ok", "error": "failed", "exit": "failed"}
    assert "out of ideas" in runs.loc["error", "error"]
    assert "process died" in runs.loc["exit", "error"]
    assert "1 made" in said and "2 failed" in said

    desk.write("mended", "")
    assert "2 made, 1 reused" in desk.finish(desk.tune(*words))
    assert desk.runs()["weights_sha256"].nunique() == 1


def test_a_full_disk_is_named_and_damages_nothing(desk, unshare):
    disk = desk.folder / "disk"
    disk.mkdir()
    mount = f"mount -t tmpfs -o size=300k tmpfs {disk}"
    then_keep = f'{mount} && "$@"; status=$?; cp -r {disk}/out kept; exit $status'
    within = [*unshare("--mount", check=mount), "sh", "-c", then_keep, "sh"]
    words = ["--rounds", *range(1, 21), "--actors", 1, "--no-report"]

    said = desk.finish(desk.start(*within, *desk.TUNE, *words, "--out", disk / "out"), status=1)

    assert "No space left on device" in said
    assert desk.leftovers() == []
    shutil.move(desk.folder / "kept", desk.out)
    assert list(desk.out.rglob("*.partial")) == []
    stored = len(desk.stored())
    assert 0 < stored < 20
    assert f"{stored} reused" in desk.finish(desk.tune(*words))
    assert desk.runs()["weights_sha256"].nunique() == 20


@pytest.mark.slow
def test_a_run_that_hangs_is_named_and_the_rest_of_its_batch_is_stored(desk):
    desk.write("momentum.py", MOMENTUM)
    study = ["--strategy", "momentum.py:Momentum", "--trouble", "hang", "no", "--rounds", 3]
    impatient = {"FEDCVR_STALL_SECONDS": "4"}
    command = desk.tune(*study, "--actors", 1, "--cpus", 1, *desk.QUICK, env=impatient)

    desk.wait(lambda: desk.stored() and "trouble = hang" in command.said(), command)

    assert "seems to be stuck" in command.said()
    assert len(desk.stored()) == 1


@pytest.mark.parametrize("vital", ["raylet", "gcs_server"])
def test_the_death_of_ray_itself_is_named_promptly(desk, vital):
    command = desk.tune("--rounds", 10_000, "--actors", 1, "--cpus", 1, *desk.QUICK)
    desk.wait(lambda: desk.processes("ray::WorkerActor"), command)

    (process,) = desk.processes(f"/{vital}$")
    process.kill()

    desk.finish(command, status=1, seconds=15)
    desk.wait(lambda: not desk.leftovers(), seconds=20)
    assert vital in command.said() and "run the same command again" in command.said()


@pytest.mark.slow
def test_a_full_temporary_folder_is_named(desk, unshare):
    mount = f"mount -t tmpfs -o size=100k tmpfs {desk.temporary}"
    within = [*unshare("--mount", check=mount), "sh", "-c", f'{mount} && "$@"', "sh"]

    said = desk.finish(desk.tune("--rounds", 1, *desk.QUICK, within=within), status=1)

    assert f"The temporary folder {desk.temporary} is full" in said
