import os
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import settings

ROOT = Path(__file__).parents[1]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and not os.environ.get("FEDCVR_TEST_SCRIPTS"):
        pytest.skip("slow; set FEDCVR_TEST_SCRIPTS=1")


@pytest.fixture(autouse=True)
def no_outside_settings(monkeypatch):
    """A developer's own W&B or Ray settings must not send a test's runs anywhere."""
    for name in list(os.environ):
        if name.startswith("WANDB_") or name == "RAY_ADDRESS":
            monkeypatch.delenv(name)
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")


@pytest.fixture(scope="session")
def fedcvr():
    """Runs the command in a process of its own, as a user would."""

    def run(*words, cwd=None, env=None, status=0, timeout=300):
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("WANDB_")}
        done = subprocess.run(
            [sys.executable, "-m", "fedcvr_ray", *map(str, words)],
            cwd=cwd,
            env=inherited | {"PYTHONPATH": str(ROOT)} | (env or {}),
            capture_output=True,
            text=True,
            timeout=timeout,
        )
        assert done.returncode == status, done.stdout + done.stderr
        assert "Traceback" not in done.stderr, done.stderr
        return done

    return run
