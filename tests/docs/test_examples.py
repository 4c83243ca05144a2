"""Runs the code blocks of the README and the docs, each page in an empty folder."""

import re
import shlex
import shutil
import tomllib
from pathlib import Path

import pandas as pd
import pytest

import fedcvr_ray
from fedcvr_ray.cli.main import main
from fedcvr_ray.study.reading import study_from

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
STORED = ROOT / "tests" / "fixtures" / "results-1"
CANNOT_RUN = ("# needs a cluster", "# needs an account", "# needs the peers")
MAKE_THEIR_FILES = ("feasibility.md", "your-method.md", "data.md", "outcomes.md")
"""Their Python makes the files that their commands read."""
SET_UP = "python3 -m venv .venv && . .venv/bin/activate && pip install -e "


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


def commands(page):
    lines = [line for block in blocks(page, "sh") for line in block.splitlines()]
    return [line for line in lines if line.strip() and not line.endswith(CANNOT_RUN)]


def prepare(page):
    """Provides what a page takes for granted."""
    for name in ("experiments", "examples"):
        Path(name).symlink_to(ROOT / name)
    if page.name == "report.md":
        for name in ("default", "before", "after"):
            shutil.copytree(STORED, f"results/{name}")
    if page.name == "feasibility.md":
        study = blocks(page, "toml")[0].replace("[1, 2, 3, 4, 5, 6, 7, 8, 9, 10]", "[1, 2]")
        Path("board.toml").write_text(study)
    if page.name == "your-method.md":
        Path("guided.py").write_text(blocks(page, "python")[1])
        Path("paper.toml").write_text(blocks(page, "toml")[0])
    if page.name == "export.md":
        fedcvr_ray.sweep({"rounds": 2}, "results/mine", wandb="disabled", report=False, actors=1)
        shutil.copy(ROOT / "fedcvr_ray" / "datasets" / "bundled" / "cleveland.csv", "new-rows.csv")


def run_command(line):
    if line.startswith(SET_UP):
        line = line.rpartition("&&")[2]
    words = shlex.split(line.replace("python -m fedcvr_ray.tune", "fedcvr tune"), comments=True)
    if words == ["pytest"] or words[:2] == ["python", "-m"]:
        return  # This is that test run; and the benchmarks have tests of their own.
    assert words[0] == "fedcvr", f"mark `{line}` with one of {CANNOT_RUN}"
    if words[1] == "tune" and "--rounds" not in words:
        words += ["--rounds", "2"]
    if words[1] == "tune" and "fedcvr tune" in line:
        # Actors are slow to start and change no result. The README's main job keeps its own.
        words += ["--actors", "1"]
    if words[1] == "export":
        words[3] = pd.read_parquet(f"{words[2]}/runs.parquet")["run_id"][0][:4]
    assert main(words[1:]) == 0, line


def run_python(page):
    namespace = {"__name__": "__main__"}
    for block in blocks(page, "python"):
        exec(block, namespace)


def has_examples(page):
    return bool(commands(page) or blocks(page, "python") or blocks(page, "toml"))


@pytest.mark.parametrize("page", list(filter(has_examples, PAGES)), ids=lambda page: page.name)
def test_a_pages_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("WANDB_MODE", "disabled")
    prepare(page)
    for text in blocks(page, "toml"):
        if "[[compare]]" not in text or "[[arm]]" in text:
            study_from(tomllib.loads(text), {})
    if page.name in MAKE_THEIR_FILES:
        run_python(page)
    for line in commands(page):
        run_command(line)
    if page.name not in MAKE_THEIR_FILES:
        run_python(page)


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CONTRIBUTING.md"], ids=lambda page: page.name)
def test_a_pages_links_lead_somewhere_and_its_blocks_name_their_language(page):
    text = page.read_text("utf-8")
    for target in re.findall(r"\]\((?!http|#)([^)#]+)", text):
        assert (page.parent / target).exists(), target
    openings = re.findall(r"^```(\w*)", text, re.M)[::2]
    assert set(openings) <= {"sh", "python", "toml", "text"}
