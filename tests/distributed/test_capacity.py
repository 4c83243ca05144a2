"""Processes and memory follow the machine's cores and the data, not the number of sites."""

import os
import sys
import tracemalloc

import numpy as np
import pandas as pd
import pytest

from fedcvr_ray import FedAvg
from fedcvr_ray.distributed.capacity import Capacity, check_memory, fit, this_machine
from fedcvr_ray.distributed.connection import object_store_bytes
from fedcvr_ray.distributed.trials import settings_covered
from fedcvr_ray.errors import InputError
from fedcvr_ray.federation.cost import run_bytes
from fedcvr_ray.results.folder import read_secret
from fedcvr_ray.results.store import MemoryStore
from fedcvr_ray.study.plan import StudyPlan
from fedcvr_ray.study.reading import study_from
from fedcvr_ray.workflow.in_process import run_study

SCHEMA = """
public = true
label = { name = "ill", negative = [0], positive = [1] }
features.dose = { centre = 0, scale = 1 }
"""
STUDY = """
sites = "patients.csv"
site_column = "hospital"
schema = "schema.toml"
strategy = ["fedavg", "scaffold"]
sigma = 0.1
rounds = 30
"""


def test_many_sites_share_as_many_actors_as_there_are_cores(desk, hashes, monkeypatch):
    random = np.random.default_rng(0)
    hospitals = np.repeat([f"h{number}" for number in range(150)], random.integers(8, 40, 150))
    dose = random.standard_normal(len(hospitals))
    ill = (dose + random.standard_normal(len(dose)) > 0).astype(int)
    patients = pd.DataFrame({"hospital": hospitals, "dose": dose, "ill": ill})
    patients.to_csv(desk.folder / "patients.csv", index=False)
    desk.write("schema.toml", SCHEMA)
    desk.write("study.toml", STUDY)
    cores, actors = this_machine().cores, set()

    def ended():
        actors.update(desk.processes("ray::WorkerActor"))
        return command.poll() is not None

    command = desk.tune("study.toml", "--cpus", cores + 30, *desk.QUICK)
    desk.wait(ended)

    assert f"Using {cores} of the {cores + 30} cores" in desk.finish(command)
    assert 2 <= len(actors) <= 2 * cores
    monkeypatch.setattr(
        "fedcvr_ray.workflow.in_process.read_secret", lambda _: read_secret(desk.out)
    )
    assert hashes(desk.runs()) == hashes(desk.in_process("study.toml"))


def test_only_oversubscribing_gives_more_cores_than_the_machine_has():
    too_many = os.cpu_count() + 1

    assert this_machine(1).cores == 1
    assert this_machine(too_many).cores == this_machine().cores < too_many
    assert this_machine(too_many, oversubscribe=True).cores == too_many


@pytest.mark.parametrize("platform", ["darwin", "linux"])
@pytest.mark.parametrize("data_bytes", [10**5, 30 * 10**9])
def test_ray_accepts_the_object_store_on_a_large_machine(
    platform, data_bytes, monkeypatch, tmp_path
):
    """Ray's own check decides, on a Mac and in a container with Docker's 64 MiB of /dev/shm."""
    from ray._private.services import determine_plasma_store_config

    memory = 512 * 2**30
    monkeypatch.setattr("ray._common.utils.get_system_memory", lambda: memory)
    monkeypatch.setattr("ray._private.utils.get_shared_memory_bytes", lambda: 64 * 2**20)
    monkeypatch.setattr(sys, "platform", platform)
    size = object_store_bytes(data_bytes, memory)

    assert determine_plasma_store_config(size, str(tmp_path))[2] == size
    with pytest.raises(ValueError, match="exceeds"):
        determine_plasma_store_config(memory // 8, str(tmp_path))


GROUPS = {
    "0::/job/step": {
        "job/cpu.max": "150000 100000",
        "job/memory.max": "9000",
        "job/memory.stat": "anon 1000\nfile 5000",
        "job/step/cpu.max": "max 100000",
        "job/step/memory.max": "max",
        "job/step/memory.stat": "anon 1000",
    },
    "4:memory:/job/step\n1:cpu,cpuacct:/job\n0::/": {
        "cpu/cpu.cfs_quota_us": "-1",
        "cpu/cpu.cfs_period_us": "100000",
        "cpu/job/cpu.cfs_quota_us": "100000",
        "cpu/job/cpu.cfs_period_us": "100000",
        "memory/job/memory.limit_in_bytes": "9000",
        "memory/job/memory.stat": "total_rss 1000\ntotal_cache 5000",
    },
}


@pytest.mark.parametrize("membership", GROUPS, ids=["version 2", "version 1"])
def test_the_limits_of_a_nested_control_group_are_seen(membership, tmp_path, monkeypatch):
    for name, text in (GROUPS[membership] | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr("fedcvr_ray.distributed.limits.MOUNT", tmp_path)
    monkeypatch.setattr("fedcvr_ray.distributed.limits.MEMBERSHIP", tmp_path / "membership")

    assert (this_machine().cores, this_machine().memory) == (1, 8000)


def test_the_memory_of_synthetic_rows_is_estimated_within_a_third_and_named():
    settings = {"clients": 38, "rounds": 1, "local_steps": 1}
    run_study(study_from(None, settings | {"rows_per_client": 4}))  # Imports must not count.
    study = study_from(None, settings | {"rows_per_client": 30_000})
    plan = StudyPlan(study, MemoryStore(), bytes(32))
    (run,), features = plan.missing_runs(), len(plan.planner.datasets[0].feature_names)
    tracemalloc.start()
    try:
        run_study(study)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()

    assert sum(run_bytes(run, features).values()) == pytest.approx(peak, rel=1 / 3)
    with pytest.raises(InputError, match=r"synthetic rows.*smaller rows_per_client"):
        check_memory(run, features, peak // 2)


def test_a_trial_shows_the_settings_that_its_runs_cover():
    study = study_from(None, {"seed": [1, 2], "rounds": 3, "strategy": "fedavg"})

    shown = settings_covered(StudyPlan(study, MemoryStore(), bytes(32)).missing_runs())

    assert (shown["seed"], shown["rounds"], shown["strategy"]) == ([1, 2], 3, "fedavg")
    assert "mu" not in shown


class OwnStep(FedAvg):
    def client_step(self, clients, weights, state):
        return clients.train(weights), state


@pytest.mark.parametrize(("strategy", "groups"), [("fedavg", 1), (OwnStep, 8)])
def test_a_users_client_step_gets_all_the_cores_since_its_time_is_unknown(strategy, groups):
    study = study_from(None, {"strategy": strategy, "rounds": 2, "seed": [*range(20)]})
    runs = StudyPlan(study, MemoryStore(), bytes(32)).missing_runs()
    allocation = fit(runs, {runs[0].data_digest: 13}, Capacity([32], 2**36, 32, 32), "auto")
    assert allocation.groups == groups
