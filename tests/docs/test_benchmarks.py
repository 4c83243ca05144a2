"""Each benchmark that the performance page names still runs. No figure is looked at."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs" / "performance.md").read_text("utf-8")
COMMANDS = re.findall(r"python (-m benchmarks\.[\w -]+?)(?:`|$)", PAGE, re.MULTILINE)
QUICK = ("shapes", "loading")
SHORTENED = {"-m benchmarks.loading": ["--rows", "10000"], "-m benchmarks.report": []}


@pytest.mark.parametrize(
    "command",
    [
        pytest.param(command, marks=[pytest.mark.slow] * (not command.endswith(QUICK)))
        for command in dict.fromkeys(COMMANDS)
    ],
)
def test_a_benchmark_runs(command):
    words = [sys.executable, *command.split(), *SHORTENED.get(command, ["--tiny"])]
    done = subprocess.run(words, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
