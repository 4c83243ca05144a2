import json
import re
import signal
from importlib.metadata import distribution, requires
from pathlib import Path

import jsonschema
import pytest
import yaml
from packaging.requirements import Requirement
from ray.autoscaler._private.util import prepare_config

ROOT = Path(__file__).parents[2]
SRUN = """#!/usr/bin/env bash
# Starts the one task on this machine.
while [[ $1 == --* ]]; do shift; done
exec "$@"
"""
STUDY = ("--actors", 1, "--no-report", "--wandb", "disabled", "--out", "out")


def test_the_on_premises_file_meets_rays_schema():
    schema = distribution("ray").locate_file("ray/autoscaler/ray-schema.json")
    config = yaml.safe_load((ROOT / "cluster/on-premises.yaml").read_text())

    jsonschema.validate(prepare_config(config), json.loads(schema.read_text()))
    for commands in ("head_start_ray_commands", "worker_start_ray_commands"):
        assert "RAY_AUTH_MODE=token" in config[commands][-1]


def test_the_kuberay_job_has_a_token_and_keeps_its_results_on_the_volume():
    claim, job = yaml.safe_load_all((ROOT / "cluster/kuberay.yaml").read_text())
    cluster = job["spec"]["rayClusterSpec"]
    head = cluster["headGroupSpec"]["template"]["spec"]

    assert cluster["authOptions"] == {"mode": "token"}
    (ray,) = [each for each in map(Requirement, requires("fedcvr-ray")) if each.name == "ray"]
    image = re.search(r"rayproject/ray:([\d.]+)", (ROOT / "cluster/Dockerfile").read_text())
    assert cluster["rayVersion"] in ray.specifier and image[1] in ray.specifier
    assert head["volumes"][0]["persistentVolumeClaim"]["claimName"] == claim["metadata"]["name"]
    mount = head["containers"][0]["volumeMounts"][0]["mountPath"]
    words = job["spec"]["entrypoint"].split()
    assert Path(words[words.index("--out") + 1]).is_relative_to(mount)


@pytest.mark.slow
def test_the_local_script_makes_the_same_run_and_leaves_nothing(desk, offline, hashes):
    desk.write("study.toml", "rounds = 2")

    desk.finish(desk.start(*offline, ROOT / "cluster/local.sh", "study.toml", *STUDY))

    assert hashes(desk.runs()) == hashes(desk.in_process("study.toml"))
    desk.wait(lambda: not desk.leftovers(), seconds=10)


@pytest.mark.slow
def test_a_slurm_job_stops_at_its_time_limit_and_goes_on_when_submitted_again(
    desk, offline, hashes
):
    desk.write("study.toml", "rounds = 1000")
    desk.write("srun", SRUN).chmod(0o755)
    desk.write("hostname", "#!/bin/sh\necho 10.77.0.1").chmod(0o755)
    job = {
        "SLURM_SUBMIT_DIR": str(ROOT),
        "SLURM_JOB_NUM_NODES": "2",
        "SLURM_CPUS_PER_TASK": "1",
        "SLURM_MEM_PER_CPU": "2048",
        "FEDCVR_CHECKPOINT_SECONDS": "0.2",
    }
    with_stand_ins = ["sh", "-c", 'PATH=$PWD:$PATH exec "$@"', "sh"]
    submit = [*offline, *with_stand_ins, ROOT / "cluster/slurm.sbatch", "study.toml", *STUDY]

    first = desk.start(*submit, env=job)
    desk.wait(lambda: desk.checkpoints(), first)
    first.send_signal(signal.SIGTERM)
    assert "Interrupted" in desk.finish(first, status=130, seconds=30)
    desk.wait(lambda: not desk.leftovers(), seconds=10)
    desk.finish(desk.start(*submit, env=job))

    assert hashes(desk.runs()) == hashes(desk.in_process("study.toml"))
