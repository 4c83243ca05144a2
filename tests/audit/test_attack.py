import json
import math
from dataclasses import replace

import pytest

import fedcvr_ray
from fedcvr_ray.audit.attack import audit, canary_run
from fedcvr_ray.cli.main import main
from fedcvr_ray.privacy.mechanisms import MECHANISMS, Central, Local, Record
from fedcvr_ray.privacy.mechanisms.base import Mechanism
from fedcvr_ray.study.planner import Planner
from fedcvr_ray.study.resolver import resolve
from fedcvr_ray.study.sources import Sources
from fedcvr_ray.training.kernel.trainer import KernelTrainer

CASES = {
    "local": {"mechanism": "local", "rounds": 20},
    "local, sampled": {"mechanism": "local", "participation": 0.2, "rounds": 40},
    "local, each message": {"mechanism": "local", "strategy": "scaffold"},
    "central": {"mechanism": "central", "rounds": 20},
    "central, sampled": {"mechanism": "central", "participation": 0.1},
    "central, adaptive": {"mechanism": "central", "participation": 0.1, "clip": "adaptive"},
    "secure": {"mechanism": "secure", "rounds": 10},
    "secure, dropouts": {"mechanism": "secure", "rounds": 10, "client_dropout": 0.2},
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
        loose = replace(
            mechanism, gradient_clip=mechanism.gradient_clip * 1e4, sigma=mechanism.sigma / 1e4
        )
        run = replace(run, mechanism=loose)
    else:
        monkeypatch.setattr(
            "fedcvr_ray.privacy.clipping.clip_updates", lambda rows, clips: clips < 0
        )
    assert audit(run).epsilon > 1


# With dropouts, other clients' shares make up each round's noise, so it would not repeat.
@pytest.mark.parametrize("case", [case for case in CASES if "dropouts" not in case])
def test_the_same_noise_each_round_is_caught_by_the_differences(case, monkeypatch):
    change_argument(monkeypatch, Local, "protect", 3, 1)
    for mechanism in (Local, Central):
        change_argument(monkeypatch, mechanism, "release", 2, 1)
    change_argument(monkeypatch, KernelTrainer, "train", 3, 1)
    assert audit(planted(case, 1)).on_differences.epsilon > 1


def test_the_command_reports_each_setting_and_fails_on_a_fault(capsys, monkeypatch):
    words = ["audit", "--mechanism", "local", "--epsilon", "1", "4", "--rounds", "20"]
    assert main([*words, "--json"]) == 0
    rows = json.loads(capsys.readouterr().out)
    assert [row["epsilon"] for row in rows] == pytest.approx([1, 4], rel=1e-5)
    assert 0.5 < rows[1]["lower_bound"] < 4
    change_argument(monkeypatch, Local, "release", 2, 1)
    assert main(words) == 1
    assert "violated" in capsys.readouterr().out


@pytest.mark.parametrize("mechanism", MECHANISMS)
def test_the_command_fails_once_a_run_has_lost_its_noise(mechanism, monkeypatch, capsys):
    """The fault is shown to be on an ordinary run's path, by that run's weights."""
    given = {"mechanism": mechanism, "rounds": 5, "clip": 1, "model": "logistic", "init": "xavier"}
    kind, original = MECHANISMS[mechanism], MECHANISMS[mechanism].private_steps
    monkeypatch.setattr(kind, "release", Mechanism.release)
    if kind.by_patient:

        def silent(*args):
            steps = original(*args)
            return replace(steps, sigmas=0 * steps.sigmas)

        monkeypatch.setattr(kind, "private_steps", silent)
    given |= {"server_lr": 0.05}
    hashes = {
        fedcvr_ray.run(**given, sigma=sigma).runs["weights_sha256"].item() for sigma in (1, 9)
    }
    assert len(hashes) == 1
    assert main(["audit", "--mechanism", mechanism, "--epsilon", "1", "--rounds", "5"]) == 1


@pytest.mark.parametrize("mechanism", ["local", "central", "record"])
def test_without_noise_every_guess_is_right(capsys, mechanism):
    assert main(["audit", "--mechanism", mechanism, "--sigma", "0", "--rounds", "2", "--json"]) == 0
    row = json.loads(capsys.readouterr().out)
    assert float(row["epsilon"]) == math.inf and row["right_guesses"] == "600/600"


def test_a_baseline_is_refused(capsys):
    assert main(["audit", "--strategy", "pooled"]) == 2
    assert "no mechanism" in capsys.readouterr().err
