"""A mistake in a user's strategy is named before any work, and never changes a result unseen."""

import textwrap

import pytest

import fedcvr_ray

OPENING = """
from dataclasses import dataclass
import numpy as np
import torch
import fedcvr_ray

@dataclass(frozen=True)
class Mine(fedcvr_ray.FedAvg):
"""
STEP = "def client_step(self, clients, weights, state):\n    "


@pytest.fixture
def run(tmp_path):
    def with_body(body, opening=OPENING, **settings):
        (tmp_path / "mine.py").write_text(opening + textwrap.indent(body, "    ") + "\n")
        given = {"model": "logistic", "rounds": 4, "local_steps": 1} | settings
        return fedcvr_ray.run(strategy=f"{tmp_path}/mine.py:Mine", **given).runs.iloc[0]

    return with_body


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("mu: float = 0.1", r"nothing reads its setting mu.*pull=self\.mu"),
        ("control_variates = True", "nothing reads its attribute control_variates"),
        ("def __init__(self, rate=0.1):\n    self.kept = rate  # plain", "its attribute kept"),
        ("def __init__(self, rate=0.1):\n    pass  # plain", "its setting rate"),
        ("server_lr = 0.5  # plain", "@dataclass"),
        ("def agregate(self, updates, weights): ...", r"Did you mean aggregate\?"),
        ("def client_update(self, clients): ...", r"Did you mean client_step\?"),
        ("def ClientInit(self, weights): ...", r"Did you mean client_init\?"),
        ("def client_loss(self, logits, labels): ...", r"Did you mean loss\?"),
        (STEP + "return clients.train(weights)", r"line 9: client_step\(\) must return \(updates"),
        (STEP + "return clients.train(weights[1:]), state", r"line 10: .*weights of shape \(14,\)"),
        (STEP + "return clients.train(weights), weights", r"client_init\(\) made it None"),
        (STEP + "weights += 1", "line 10: .*read-only"),
        (STEP + "u = clients.train(weights)\n    return u - u.mean(0), state", "other clients"),
        ("def reweight(self, weights, steps): return weights / weights.sum()", "other clients"),
        (STEP + "return np.random.rand(len(clients), 14), state", "unseeded draw"),
        (
            STEP + "self._last = clients.train(weights)\n    return self._last, state  # plain",
            "changes itself",
        ),
        (
            STEP + "clients.send(n=clients.sizes)\n    return clients.train(weights), state",
            "nothing reads it at the server",
        ),
        ("def aggregate(self, updates, weights): return updates", r"one update, of shape \(14,\)"),
        ("def loss(self, logits, labels): return logits.mean()", "one loss for each row"),
        ("def loss(self, logits, labels): return logits * labels.mean()", "the other rows"),
        ("def loss(self, logits, labels): return logits.log()", "not finite at a logit"),
        ("run_defaults = {'sigma': 0}", "cannot set sigma"),
    ],
)
def test_a_mistake_is_refused(run, body, message):
    opening = OPENING.replace("@dataclass(frozen=True)", "") if "# plain" in body else OPENING
    with pytest.raises(fedcvr_ray.InputError, match=message):
        run(body, opening)


@pytest.mark.parametrize(
    ("body", "warning"),
    [
        ("name = 'mine'", "nothing reads its name"),
        ("def step(self, update, state): return update, state", "nothing reads its server_lr"),
        ("def describe(self): ...", "describe is no hook"),
        (
            "mu: float = 0.5\ndef step(self, u, state): return self.mu * self.server_lr * u, state",
            "mu does not reach the clients",
        ),
        (
            "rate: float = 0.5\ndef _scale(self): return getattr(self, 'rate')\n"
            "def step(self, update, state): return super().step(self._scale() * update, state)",
            None,
        ),
        (
            STEP + "noise = np.array([g.normal(size=14) for g in clients.generators()])\n"
            "    return clients.train(weights) + noise / 100, state",
            None,
        ),
    ],
)
def test_what_is_harmless_runs_with_at_most_a_warning(run, capsys, body, warning):
    assert run(body)["status"] == "ok"
    said = capsys.readouterr().err
    assert warning in said if warning else "Warning" not in said


def test_a_wrong_shape_in_a_late_round_names_the_hook(run):
    body = STEP + "return clients.train(weights)[:, : 14 - clients.round // 4], state"
    with pytest.raises(fedcvr_ray.FedCVRError, match=r"line 9: client_step.*shape \(5, 13\)"):
        run(body)


def test_run_defaults_give_way_to_a_setting(run):
    body = "run_defaults = {'client_lr': 0.5}"
    assert [run(body)["client_lr"], run(body, client_lr=0.1)["client_lr"]] == [0.5, 0.1]


def test_a_strategy_that_reads_another_file_is_run_again_when_that_changes(run, tmp_path):
    body = f"""
def step(self, update, state):
    return self.server_lr * np.loadtxt({str(tmp_path / "factor.txt")!r}) * update, state
"""
    ids = []
    for factor in ("0.5", "0.5", "0.7"):
        (tmp_path / "factor.txt").write_text(factor)
        ids.append(run(body)["run_id"])
    assert ids[0] == ids[1] != ids[2]


def test_under_central_the_server_learns_only_of_the_expected_cohort(run):
    body = """
def receive(self, replies, state):
    return replies.weight / replies.total_weight

def step(self, update, state):
    return np.full_like(update, self.server_lr * (state or 0)), 0.0
"""
    given = {"sigma": 1, "participation": 0.25, "init": "zeros", "server_lr": 1}
    for mechanism, same in (("central", True), ("record", False)):
        rows = [run(body, mechanism=mechanism, seed=seed, **given) for seed in (1, 2)]
        assert (rows[0]["weights_sha256"] == rows[1]["weights_sha256"]) == same
        assert rows[0]["epsilon"] < 100
