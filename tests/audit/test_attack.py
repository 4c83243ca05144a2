import json
import math
from dataclasses import replace

import pytest

from fedcvr_ray.audit.attack import audit, canary_run
from fedcvr_ray.cli.main import main
from fedcvr_ray.privacy.mechanisms import Central, Local, Record
from fedcvr_ray.study.planner import Planner
from fedcvr_ray.study.resolver import resolve
from fedcvr_ray.study.sources import Sources
from fedcvr_ray.training.kernel.trainer import KernelTrainer

CASES = {
    "local": {"mechanism": "local"},
    "local, sampled": {"mechanism": "local", "participation": 0.2},
    "central": {"mechanism": "central", "rounds": 20},
    "central, sampled": {"mechanism": "central", "participation": 0.1},
    "central, adaptive": {"mechanism": "central", "participation": 0.1, "clip": "adaptive"},
    "record": {"mechanism": "record"},
    "record, small clip": {"mechanism": "record", "clip": 0.001},
    "record, epochs": {"mechanism": "record", "batch_size": 32, "local_epochs": 1, "rounds": 25},
}
each_case = pytest.mark.parametrize("case", CASES)


def planted(case, epsilon):
    planner = Planner(Sources(), b"")
    settings = resolve(CASES[case] | {"epsilon": epsilon}, planner.sources)
    return canary_run(planner.plan(planner.identify(settings)))


def change_argument(patch, owner, method, position, value):
    original = getattr(owner, method)

    def changed(self, *args):
        return original(self, *args[:position], value, *args[position + 1 :])

    patch.setattr(owner, method, changed)


@each_case
@pytest.mark.parametrize(("epsilon", "least"), [(1, 0), (4, 0.5)])
def test_a_sound_mechanism_stays_under_its_epsilon(case, epsilon, least):
    run = planted(case, epsilon)
    assert least <= audit(run).epsilon < run.guarantee.epsilon <= epsilon


@each_case
def test_a_tenth_of_the_noise_is_caught(case):
    run = planted(case, 1)
    weakened = replace(run.mechanism, sigma=run.mechanism.sigma / 10)
    assert audit(replace(run, mechanism=weakened)).epsilon > 1


@each_case
def test_missing_clipping_is_caught(case, monkeypatch):
    run = planted(case, 1)
    if isinstance(mechanism := run.mechanism, Record):
        # The same noise, under a bound that no canary reaches.
        loose = replace(mechanism, row_clip=mechanism.row_clip * 1e4, sigma=mechanism.sigma / 1e4)
        run = replace(run, mechanism=loose)
    else:
        monkeypatch.setattr("fedcvr_ray.privacy.clipping.clip_rows", lambda rows, clip: 0)
    assert audit(run).epsilon > 1


@each_case
def test_the_same_noise_each_round_is_caught_by_the_differences(case, monkeypatch):
    change_argument(monkeypatch, Local, "protect", 2, 1)
    change_argument(monkeypatch, Central, "aggregate", 2, 1)
    change_argument(monkeypatch, KernelTrainer, "train", 3, 1)
    assert audit(planted(case, 1)).on_differences.epsilon > 1


def test_the_command_reports_each_setting_and_fails_on_a_fault(capsys, monkeypatch):
    words = ["audit", "--mechanism", "local", "--epsilon", "1", "4"]
    assert main([*words, "--json"]) == 0
    rows = json.loads(capsys.readouterr().out)
    assert [row["epsilon"] for row in rows] == pytest.approx([1, 4], rel=1e-5)
    assert 0.5 < rows[1]["lower_bound"] < 4
    change_argument(monkeypatch, Local, "protect", 2, 1)
    assert main(words) == 1
    assert "violated" in capsys.readouterr().out


@pytest.mark.parametrize("mechanism", ["local", "central", "record"])
def test_without_noise_every_guess_is_right(capsys, mechanism):
    assert main(["audit", "--mechanism", mechanism, "--sigma", "0", "--rounds", "2", "--json"]) == 0
    row = json.loads(capsys.readouterr().out)
    assert float(row["epsilon"]) == math.inf and row["right_guesses"] == "600/600"


def test_a_baseline_is_refused(capsys):
    assert main(["audit", "--strategy", "pooled"]) == 2
    assert "no mechanism" in capsys.readouterr().err
