import os
import re
import subprocess
import sys

import pandas as pd
import pytest

import fedcvr_ray
from fedcvr_ray.cli.flags import flag
from fedcvr_ray.cli.main import main
from fedcvr_ray.measures import METRICS
from fedcvr_ray.settings import DECLARED
from tests.cohorts import made_up

STUDY = """
rounds = 3
strategy = ["fedavg", "fedcvr"]
seed = [1, 2]
[[arm]]
name = "private"
sigma = 0.8
[[arm]]
name = "plain"
[[arm]]
name = "plain again"
clip = 5
"""
QUICK = ("--wandb", "disabled", "--no-report")


@pytest.fixture(scope="module")
def made(fedcvr, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tune")
    (folder / "mine.toml").write_text(STUDY)
    return folder / "results" / "mine", fedcvr("tune", "mine.toml", *QUICK, cwd=folder)


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_the_tables_have_the_promised_shape(made):
    out, done = made
    runs, rounds, sites = (
        pd.read_parquet(out / f"{n}.parquet") for n in ("runs", "rounds", "sites")
    )
    assert (len(runs), runs["run_id"].nunique(), len(rounds), len(sites)) == (12, 8, 24, 40)
    assert {*DECLARED, *METRICS, "privacy_note", "weights_sha256", "train_seconds"} < set(runs)
    assert {*METRICS, "train_loss", "update_norm", "clipped_share", "epsilon"} < set(rounds)
    last = rounds[rounds["round"] == 3].merge(runs, on="run_id")
    assert last["auc_x"].equals(last["auc_y"]) and last["epsilon_x"].equals(last["epsilon_y"])
    assert fedcvr_ray.load(out)["runs"].equals(runs)
    auc = runs.query("arm == 'private' and strategy == 'fedcvr'")["auc"]
    assert f"{auc.mean():.3f} ± {auc.std():.3f}" in done.stdout
    assert "8 made, 0 reused" in done.stdout and "not tuned" in done.stdout


def test_the_folder_goes_on_with_its_study_and_shows_only_what_was_last_asked(made, fedcvr, capsys):
    out, _ = made
    before = fedcvr_ray.load(out).runs
    assert "4 made, 4 reused, 4 stored but left out" in (
        fedcvr("tune", "--out", out, "--seed", 2, 3, *QUICK).stdout
    )
    assert set(fedcvr_ray.load(out).runs["seed"]) == {2, 3}
    code = (
        "import sys; from fedcvr_ray.cli.main import main; main(); assert 'ray' not in sys.modules"
    )
    again = [sys.executable, "-c", code, "tune", "--out", out, "--seed", "1", "2", *QUICK]
    assert b"0 made, 8 reused" in subprocess.run(again, capture_output=True, check=True).stdout
    assert fedcvr_ray.load(out).runs.equals(before)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--sigam 1", "Did you mean sigma"),
        ("--sigma -1", "at least 0"),
        ("--mechanism local --sigma 1 --epsilon 1", "two ways"),
        ("--clients 5000", "4,125"),
        ("--clients 3", "5"),
        ("--holdout atlantis", "atlantis"),
        ("--mechanism record --epsilon 1 --preprocessing site --benchmark-data false", "site"),
        ("--actors none", "auto, client"),
        ("--actors client --clients 4000", "--actors auto"),
        ("--cpus 0", "at least 1"),
        (
            "--strategy scaffold --local-steps 2 --model mlp-512-512 --clients 1000000 "
            "--rows-per-client 5",
            "GB",
        ),
        ("missing.toml", "missing.toml"),
    ],
)
def test_bad_input_exits_2_and_touches_nothing(made, capsys, words, message):
    out, _ = made
    before = files(out)
    assert main(["tune", *words.split(), "--out", str(out)]) == 2
    assert message in capsys.readouterr().err
    assert files(out) == before


def test_broken_toml_and_unusable_folders_are_refused(tmp_path, capsys):
    (tmp_path / "study.toml").write_text("rounds = 3\nstrategy = fedavg\n")
    for words, message in [
        ([os.devnull], "is empty"),
        ([tmp_path / "study.toml"], "line 2"),
        (["--out", tmp_path], "not a results folder"),
        (["--out", tmp_path / "study.toml" / "below"], "is not a folder"),
    ]:
        assert main(["tune", *map(str, words)]) == 2
        assert message in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["study.toml"]


def test_a_dry_run_prints_the_runs_and_their_epsilon_and_writes_nothing(tmp_path, capsys):
    assert main(["tune", "--dry-run", "--out", str(tmp_path / "new")]) == 0
    printed = capsys.readouterr().out
    assert all(
        text in printed for text in ("make: 220.", "130.58", "418.20", "49.89", "Expected time")
    )
    assert not (tmp_path / "new").exists()


def test_a_locale_without_greek_letters_still_gets_its_table(fedcvr, tmp_path):
    done = fedcvr(
        "tune", "--sigma", 0.8, "--dry-run", cwd=tmp_path, env={"PYTHONIOENCODING": "ascii"}
    )
    assert "130.58" in done.stdout


def test_help_shows_every_setting_without_loading_the_heavy_libraries():
    code = (
        "import atexit, sys; from fedcvr_ray.cli.main import main;"
        "atexit.register(lambda: print({'ray', 'numba', 'pandas', 'torch'} & set(sys.modules)));"
        "main(['tune', '--help'])"
    )
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout
    assert all(f"{flag(name)} " in printed for name in DECLARED)
    assert printed.count("(default:") >= len(DECLARED) and printed.endswith("set()\n")


def test_the_terminal_gives_the_reports_verdicts_and_a_command_that_exports(fedcvr, tmp_path):
    made_up(*[25, 30, 60, 120] * 5).assign(region=lambda rows: rows.site.str[-1]).to_csv(
        tmp_path / "rows.csv", index=False
    )
    data = ("--site-column", "site")
    fedcvr(
        *[
            "data",
            "schema",
            "rows.csv",
            "--label",
            "died",
            "--features",
            "age",
            "marker",
            "--out",
            "s.toml",
        ],
        *data,
        cwd=tmp_path,
    )
    words = "tune --sites rows.csv --schema s.toml --holdout-by region --model logistic --rounds 3"
    options = "--actors", 1, "--wandb", "disabled", "--out", "out"
    said = " ".join(fedcvr(*words.split(), *data, *options, cwd=tmp_path).stdout.split())
    (verdict,) = re.findall(r"At a new hospital.*?predicted\.", said)
    assert verdict in (tmp_path / "out" / "report.html").read_text("utf-8")
    fedcvr(*re.findall("`fedcvr (export .*?)`", said)[0].split(), cwd=tmp_path)
