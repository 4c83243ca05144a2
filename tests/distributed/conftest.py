import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import pandas as pd
import psutil
import pytest

from fedcvr_ray.results.store import Store
from fedcvr_ray.study.reading import study_from
from fedcvr_ray.workflow.in_process import run_study

ROOT = Path(__file__).parents[2]
PATIENCE = 400


class Desk:
    """A user's folder, with a temporary folder of its own, and the commands started there."""

    TUNE = (sys.executable, "-m", "fedcvr_ray.tune")
    QUICK = ("--no-report", "--wandb", "disabled")

    def __init__(self, folder, temporary):
        self.folder, self.temporary, self.out = folder, temporary, folder / "out"
        self.commands = []

    def start(self, *words, env=None):
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("WANDB_", "RAY_"))}
        own = {
            "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "TMPDIR": str(self.temporary),
        }
        # A file, unlike a pipe, does not make us wait for whoever inherited it.
        log = self.folder / f"command-{len(self.commands)}.log"
        with log.open("w") as file:
            command = subprocess.Popen(
                list(map(str, words)),
                cwd=self.folder,
                env=inherited | own | (env or {}),
                stdout=file,
                stderr=file,
                start_new_session=True,
            )
        command.said = log.read_text
        self.commands.append(command)
        return command

    def tune(self, *words, within=(), env=None):
        return self.start(*within, *self.TUNE, "--out", self.out, *words, env=env)

    def finish(self, command, status=0, seconds=PATIENCE):
        assert command.wait(seconds) == status, command.said()
        assert "Traceback" not in command.said(), command.said()
        return command.said()

    def wait(self, condition, command=None, seconds=PATIENCE):
        deadline = time.monotonic() + seconds
        while not (found := condition()):
            assert command is None or command.poll() is None, command.said()
            assert time.monotonic() < deadline, self.leftovers()
            time.sleep(0.05)
        return found

    def processes(self, title=""):
        """All that was started here, orphans too: they inherit the working folder."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error, FileNotFoundError):
                here = Path(process.cwd()).is_relative_to(self.folder)
                if here and re.search(title, "".join(process.cmdline()[:1])):
                    found.append(process)
        return found

    def leftovers(self):
        return [*self.processes(), *self.temporary.iterdir()]

    def stored(self):
        return Store(self.out).run_ids()

    def checkpoints(self):
        return list(self.out.glob("runs/*.checkpoint.safetensors"))

    def runs(self):
        return pd.read_parquet(self.out / "runs.parquet")

    def in_process(self, study_file):
        return run_study(study_from(self.folder / study_file, {})).runs

    def write(self, name, text):
        (self.folder / name).write_text(text)
        return self.folder / name

    def clear(self):
        for command in self.commands:
            if command.poll() is None:
                os.killpg(command.pid, signal.SIGKILL)
                command.wait()
        for process in self.processes():
            with suppress(psutil.Error):
                process.kill()


@pytest.fixture(scope="session")
def new_desk(tmp_path_factory):
    def make():
        temporary = Path(tempfile.mkdtemp(dir="/tmp"))  # Short, for the sake of Ray's sockets.
        desks.append(Desk(tmp_path_factory.mktemp("desk").resolve(), temporary))
        return desks[-1]

    desks = []
    yield make
    for desk in desks:
        desk.clear()
        shutil.rmtree(desk.temporary, ignore_errors=True)


@pytest.fixture
def desk(new_desk):
    desk = new_desk()
    yield desk
    desk.clear()


@pytest.fixture(scope="session")
def hashes():
    def of(runs):
        assert set(runs["status"]) == {"ok"}, list(runs["error"])
        return dict(zip(runs["run_id"], runs["weights_sha256"], strict=True))

    return of


@pytest.fixture(scope="session")
def unshare():
    """Makes the words that run a command in new namespaces, or skips if `check` fails there."""

    def words(*kinds, check):
        prefix = ["unshare", "--user", "--map-root-user", *kinds]
        if not shutil.which("unshare"):
            pytest.skip("needs Linux namespaces, and there is no unshare command")
        tried = subprocess.run([*prefix, "sh", "-c", check], capture_output=True, text=True)
        if tried.returncode:
            pytest.skip(f"needs namespaces in which `{check}` works: {tried.stderr.strip()}")
        return prefix

    return words


@pytest.fixture(scope="session")
def offline(unshare):
    """The words that run a command with no way out, and 10.77.0.1 as its LAN address."""
    # The route leads to the namespace's own device. Without one, Ray would find no LAN address.
    set_up = (
        "ip link set lo up && ip address add 10.77.0.1/24 dev lo"
        " && ip route add default dev lo src 10.77.0.1"
    )
    return [*unshare("--net", check=set_up), "sh", "-c", f'{set_up} && exec "$@"', "sh"]
