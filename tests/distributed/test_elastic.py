"""Clusters that grow, or that another job shares. Each lives in a network namespace of its own."""

import sys

import pytest

ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "none",
    "RAY_worker_niceness": "0",
    "AUTOSCALER_UPDATE_INTERVAL_S": "1",
}
HOLDER = '''
import os, time
from pathlib import Path

import ray
from fedcvr_ray import FedAvg


class Holder(FedAvg):
    """On Ray, a run notes its node and then holds it, so that the next needs another."""

    def init(self, weights):
        if ray.is_initialized() and ray.get_runtime_context().get_actor_id():
            nodes = Path(os.environ["NODES"])
            (nodes / ray.get_runtime_context().get_node_id()).touch()
            time.sleep(1000)
        return super().init(weights)
'''
AUTOSCALING = """
cluster_name: growing
max_workers: 2
idle_timeout_minutes: 10
upscaling_speed: 1.0
provider:
  type: fake_multinode
  use_node_id_as_ip: true
  disable_node_updaters: true
  disable_launch_config_check: true
head_node_type: ray.head.default
available_node_types:
  ray.head.default: {resources: {CPU: 0}, node_config: {}, max_workers: 0}
  worker:
    resources: {CPU: 1, object_store_memory: 200000000}
    node_config: {}
    min_workers: 0
    max_workers: 2
auth: {}
docker: {}
file_mounts: {}
cluster_synced_files: []
initialization_commands: []
setup_commands: []
head_setup_commands: []
worker_setup_commands: []
head_start_ray_commands: []
worker_start_ray_commands: []
"""
# Ray's own AutoscalingCluster is not used, because it stops every Ray on the machine.
GROWING = """
import os, subprocess, sys

head = "ray start --head --num-cpus 0 --include-dashboard false --object-store-memory 200000000"
fake = os.environ | {"RAY_FAKE_CLUSTER": "1", "RAY_enable_autoscaler_v2": "0"}
subprocess.run([*head.split(), "--autoscaling-config", "autoscaling.yaml"], env=fake, check=True)
sys.exit(subprocess.call([*sys.argv[1:], "--address", "10.77.0.1:6379"]))
"""
SHARED = """
import subprocess, sys, time
from pathlib import Path
import ray

ray.init(num_cpus=2, include_dashboard=False, object_store_memory=200_000_000)
held = [ray.util.placement_group([{"CPU": 1}]) for _ in range(2)]
assert all(each.wait(60) for each in held)
command = subprocess.Popen([*sys.argv[1:], "--address", ray.get_runtime_context().gcs_address])
while not Path("release").exists():
    time.sleep(0.1)
ray.util.remove_placement_group(held[0])
sys.exit(command.wait())
"""


def start(desk, offline, script, *words, env=None):
    desk.write("ray_bootstrap_config.yaml", "{}")
    own = {"HOME": str(desk.folder), "RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "a" * 64}
    tune = (*desk.TUNE, "--out", desk.out, "--actors", 1, *desk.QUICK, *words)
    own |= ENVIRONMENT | (env or {})
    return desk.start(*offline, sys.executable, "-c", script, *tune, env=own)


def test_a_sweep_says_what_it_waits_for_and_uses_the_one_cpu_that_comes_free(desk, offline):
    command = start(desk, offline, SHARED, "--rounds", 2)
    desk.wait(lambda: "other jobs hold all 2" in command.said(), command)

    desk.write("release", "")

    assert "1 made" in desk.finish(command)


@pytest.mark.slow
def test_a_sweep_grows_a_cluster_from_zero_and_uses_a_node_that_joins_midway(desk, offline):
    desk.write("holder.py", HOLDER)
    desk.write("autoscaling.yaml", AUTOSCALING)
    (nodes := desk.folder / "nodes").mkdir()
    study = ("--strategy", "holder.py:Holder", "--rounds", 700, 701)  # Two batches.
    command = start(desk, offline, GROWING, *study, env={"NODES": str(nodes)})

    desk.wait(lambda: len(list(nodes.iterdir())) == 2, command)

    assert "no node with one" in command.said()
