"""A head and two workers, each in a network namespace. The workers see none of the user's files."""

import secrets
import socket
from pathlib import Path

import pandas as pd
import psutil
import pytest

import fedcvr_ray
from fedcvr_ray.results.folder import read_secret
from fedcvr_ray.results.store import MemoryStore
from fedcvr_ray.study.plan import StudyPlan
from fedcvr_ray.study.reading import study_from

PACKAGE = Path(fedcvr_ray.__file__).parent
ADDRESS = "10.77.0.1:6379"
BRIDGE = (
    "ip link set lo up && ip link add lan type bridge"
    " && ip address add 10.77.0.1/24 dev lan && ip link set lan up"
)
OWN_PROCESSES = ("--pid", "--fork", "--kill-child", "--mount-proc")
NODE = ("ray", "start", "--block", "--object-store-memory", 200_000_000)
MODEL = """
from torch import nn

class Net(nn.Module):
    def __init__(self, features):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(features, 4), nn.Tanh(), nn.Linear(4, 1))

    def forward(self, rows):
        return self.layers(rows)
"""
STUDY = """
sites = "patients.csv"
site_column = "hospital"
model = "net.py:Net"
sigma = 0.1
rounds = 40
local_epochs = 2

[search]
server_lr = [0.01, 0.03]
"""


class Cluster:
    def __init__(self, desk, namespace):
        self.desk = desk
        self.env = {
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "none",
        }
        desk.write("ray_bootstrap_config.yaml", "{}")
        self.on_head = self._network(namespace)
        desk.finish(desk.start(*self.on_head, "sh", "-c", BRIDGE))
        head = desk.start(
            *self.on_head, *NODE, "--head", "--node-ip-address", "10.77.0.1", "--num-cpus", 0,
            "--include-dashboard", "false", "--temp-dir", desk.temporary,
            env=self.env | {"HOME": str(desk.folder), "RAY_health_check_period_ms": "500"},
        )  # fmt: skip
        desk.wait(lambda: "Ray runtime started" in head.said(), head)

    def _network(self, words):
        """Holds a new network namespace open, and returns the words that enter it."""
        holder = self.desk.start(*words, "sleep", "inf")
        self.desk.wait(lambda: psutil.Process(holder.pid).name() == "sleep", holder)
        return ["nsenter", "--preserve-credentials", "--user", "--net", "--target", holder.pid]

    def add_worker(self, number, hidden):
        desk, address = self.desk, f"10.77.0.{number}"
        on_worker = self._network([*self.on_head, "unshare", "--net"])
        cable = f"ip link add to{number} type veth peer name lan netns {on_worker[-1]}"
        plug = f"{cable} && ip link set to{number} master lan up"
        desk.finish(desk.start(*self.on_head, "sh", "-c", plug))
        steps = [
            f"ip link set lo up && ip address add {address}/24 dev lan && ip link set lan up",
            *(f"mount -t tmpfs tmpfs {folder}" for folder in (*hidden, PACKAGE, desk.temporary)),
            'exec "$@"',
        ]
        return desk.start(
            *on_worker, "unshare", "--mount", *OWN_PROCESSES, "sh", "-c", " && ".join(steps), "sh",
            *NODE, "--address", ADDRESS, "--node-ip-address", address, "--num-cpus", 1,
            env=self.env,
        )  # fmt: skip

    def tune(self, desk, *words, env=None):
        words = (*words, "--address", ADDRESS, *desk.QUICK)
        return desk.tune(*words, within=self.on_head, env=self.env | (env or {}))


@pytest.fixture(scope="module")
def cluster(new_desk, unshare):
    check = f"{BRIDGE} && ip link add one type veth peer name two && nsenter --version"
    unshare("--net", "--mount", *OWN_PROCESSES, check=check)
    desk = new_desk()
    yield Cluster(desk, unshare("--net", check="true"))
    desk.clear()


def busy(worker):
    titles = ("".join(p.cmdline()[:1]) for p in psutil.Process(worker.pid).children(recursive=True))
    return any(title.startswith("ray::WorkerActor") for title in titles)


def test_workers_need_no_files_and_one_may_die(cluster, desk, hashes, monkeypatch):
    patients = pd.read_csv(PACKAGE / "datasets/bundled/cleveland.csv")
    patients["hospital"] = ["north", "south", "south"] * (len(patients) // 3)
    patients.to_csv(desk.folder / "patients.csv", index=False)
    desk.write("net.py", MODEL)
    study = desk.write("study.toml", STUDY)
    workers = [cluster.add_worker(number, [desk.folder]) for number in (2, 3)]
    for worker in workers:
        desk.wait(lambda worker=worker: "Ray runtime started" in worker.said(), worker)

    often = {"FEDCVR_CHECKPOINT_SECONDS": "0.05"}
    command = cluster.tune(desk, "study.toml", "--actors", 1, env=often)
    desk.wait(lambda: desk.checkpoints(), command)
    next(filter(busy, workers)).kill()
    said = desk.finish(command)

    secret = read_secret(desk.out)
    monkeypatch.setattr("fedcvr_ray.workflow.in_process.read_secret", lambda _: secret)
    assert hashes(desk.runs()) == hashes(desk.in_process("study.toml"))
    assert "3 made" in said
    assert "was lost" in said
    assert desk.leftovers() == []

    plan = StudyPlan(study_from(study, {}), MemoryStore(), secret)
    keys = [secret, *(run.mechanism.key for run in plan.missing_candidates())]
    (survivor,) = (worker for worker in workers if worker.poll() is None)
    its_root = Path(f"/proc/{survivor.pid}/root")
    for folder in (cluster.desk.temporary, its_root / cluster.desk.temporary.relative_to("/")):
        files = [path for path in folder.rglob("*") if path.is_file()]
        assert files
        for path in files:
            content = path.read_bytes()
            for key in keys:
                assert key not in content and key.hex().encode() not in content, path


@pytest.mark.slow
def test_one_large_run_spreads_over_the_nodes(cluster, desk, hashes):
    desk.write("study.toml", "clients = 20000\nrows_per_client = 20\nrounds = 10\nsigma = 1")
    workers = [cluster.add_worker(number, [desk.folder]) for number in (4, 5)]
    for worker in workers:
        desk.wait(lambda worker=worker: "Ray runtime started" in worker.said(), worker)

    command = cluster.tune(desk, "study.toml")
    desk.wait(lambda: all(map(busy, workers)), command)
    desk.finish(command)

    assert hashes(desk.runs()) == hashes(desk.in_process("study.toml"))


def assert_refused(desk, command, cause):
    assert cause in desk.finish(command, status=2, seconds=30)
    assert not desk.out.exists()
    assert desk.leftovers() == []


def test_a_wrong_token_is_named(cluster, desk):
    command = cluster.tune(desk, "--rounds", 1, env={"RAY_AUTH_TOKEN": "0" * 64})
    assert_refused(desk, command, "did not accept the token")


def test_another_version_of_ray_is_named(cluster, desk):
    (desk.folder / "site").mkdir()
    desk.write("site/sitecustomize.py", "import ray\nray.__version__ = '2.0.0'")
    path = {"PYTHONPATH": f"{PACKAGE.parent}:{desk.folder / 'site'}"}
    assert_refused(desk, cluster.tune(desk, "--rounds", 1, env=path), "Version mismatch")


def test_a_closed_port_is_named(desk):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        command = desk.tune("--rounds", 1, "--address", f"127.0.0.1:{closed.getsockname()[1]}")
        assert_refused(desk, command, "cannot be reached")
