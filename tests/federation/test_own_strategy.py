"""A user's strategy in the real round: the manual's recipes, written out, and privacy."""

import math
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import stats
from scipy.special import expit

import fedcvr_ray
from fedcvr_ray import FedAvg, FedCVRError, InputError
from fedcvr_ray.datasets.held_out import held_out

MANUAL = Path(__file__).parents[2] / "docs" / "extending.md"
STEPS, LR = 3, 0.2
DESCENT = {
    "model": "logistic", "client_optimizer": "sgd", "client_lr": LR, "batch_size": 5000,
    "local_steps": STEPS, "rounds": 6, "clients": 9, "participation": 0.6,
}  # fmt: skip
QUICK = {"model": "logistic", "rounds": 3, "local_steps": 2}


@pytest.fixture(scope="module")
def manual(tmp_path_factory):
    """The manual's classes as one file, and a function that names each."""
    blocks = re.findall(r"```python\n(.*?)```", MANUAL.read_text(encoding="utf-8"), re.S)
    assert all(len(block.splitlines()) <= 25 for block in blocks)
    path = tmp_path_factory.mktemp("manual") / "recipes.py"
    path.write_text(re.sub(r"^print.*$", "", "\n".join(blocks), flags=re.M))
    return lambda name: f"{path}:{name}"


def descend(rows, start, extra=lambda local: 0):
    (x, y), local = rows, start.copy()
    for _ in range(STEPS):
        local -= LR * (x.T @ (expit(x @ local) - y) / len(y) + extra(local))
    return local - start


def written_out(plan, client, combine=None):
    """`client(rows, weights, state)` gives one client's update and next state."""
    run, rows = plan.runs[0], plan.client_rows()
    weights = run.first_weights().astype(float)
    states = [None] * len(rows)
    for number in range(1, run.settings.rounds + 1):
        updates, cohort = [], run.schedule.asked(number)
        for k in cohort:
            update, states[k] = client(rows[k], weights, states[k])
            updates.append(update)
        sizes = [len(rows[k][1]) for k in cohort]
        weights += combine(updates) if combine else np.average(updates, axis=0, weights=sizes)
    return weights, states


def assert_runs_as(plan, expected):
    (here,), (spread,) = plan.records(), plan.records(actors=4)
    np.testing.assert_allclose(here.weights, expected, atol=3e-6)
    np.testing.assert_array_equal(here.weights, spread.weights)


def test_a_client_side_method_with_state(planned, manual):
    def client(rows, weights, state):
        state = 0 if state is None else state
        update = descend(rows, weights, lambda local: 0.7 * (local - weights) - state)
        return update, state - 0.7 * update

    plan = planned(**DESCENT, strategy=manual("Dynamic"), strength=0.7)
    assert_runs_as(plan, written_out(plan, client)[0])


def test_a_rule_over_single_updates(planned, manual):
    plan = planned(**DESCENT, strategy=manual("Median"))
    expected, _ = written_out(
        plan, lambda rows, weights, _: (descend(rows, weights), None), lambda u: np.median(u, 0)
    )
    assert_runs_as(plan, expected)


def test_top_k_with_error_feedback(planned, manual):
    def client(rows, weights, error):
        wanted = descend(rows, weights) + (0 if error is None else error)
        sent, top = np.zeros_like(wanted), np.argsort(-np.abs(wanted))[:4]
        sent[top] = wanted[top]
        return sent, wanted - sent

    plan = planned(**DESCENT, strategy=manual("TopK"), kept_share=0.3)
    assert_runs_as(plan, written_out(plan, client)[0])


def test_a_loss_of_ones_own(planned, manual):
    plan = planned(**DESCENT, strategy=manual("Focal"), gamma=1.5, positive_weight=2, tau=1e-3)
    run, rows = plan.runs[0], [map(torch.tensor, each) for each in plan.client_rows()]
    rows = [(x, y.double()) for x, y in rows]
    weights = torch.tensor(run.first_weights()).double().requires_grad_()
    server = torch.optim.Adam([weights], 0.01, eps=1e-3)
    for number in range(1, 7):
        cohort, weights.grad = run.schedule.asked(number), torch.zeros_like(weights)
        for x, y in (rows[k] for k in cohort):
            local = weights.detach().clone().requires_grad_()
            for _ in range(STEPS):
                right = torch.where(y > 0, (x @ local).sigmoid(), 1 - (x @ local).sigmoid())
                loss = (-(1 + y) * (1 - right) ** 1.5 * right.log()).mean()
                local = local - LR * torch.autograd.grad(loss, local)[0]
            weights.grad += (weights - local).detach() * len(y) / run.layout.sizes[cohort].sum()
        server.step()
    assert_runs_as(plan, weights.detach().numpy())


def test_each_site_is_scored_with_its_personal_model(planned, manual):
    plan = planned(**DESCENT | {"clients": 5, "participation": 1}, strategy=manual("Ditto"), mu=0.5)

    def client(rows, weights, own):
        own = weights.copy() if own is None else own
        return descend(rows, weights), own + descend(rows, own, lambda w: 0.5 * (w - weights))

    weights, models = written_out(plan, client)
    assert_runs_as(plan, weights)
    test = held_out(plan.dataset, plan.runs[0].settings, False)
    own = np.repeat(models, np.diff(test.bounds), axis=0)
    risk = expit((test.features * own[:, :-1]).sum(axis=1) + own[:, -1])
    brier = plan.records(actors=3)[0].summary["brier"]
    assert brier == pytest.approx(np.mean((risk - test.labels) ** 2), abs=1e-6)


@dataclass(frozen=True)
class ByLoss(fedcvr_ray.FedAvgM):
    """Clients follow the server's momentum, and those with a higher loss count for more."""

    def broadcast(self, state):
        return {"momentum": state}

    def client_step(self, clients, weights, state):
        updates = clients.train(weights, linear=-clients.broadcast["momentum"])
        clients.send(loss=clients.losses)
        return updates, state

    def aggregate(self, updates, weights, loss):
        return np.average(updates, axis=0, weights=weights * loss)


def test_the_servers_state_goes_down_and_further_values_come_up(planned):
    plan = planned(**DESCENT | {"local_steps": 1}, strategy=ByLoss)
    run, rows = plan.runs[0], plan.client_rows()
    weights = run.first_weights().astype(float)
    momentum = np.zeros_like(weights)
    for number in range(1, 7):
        cohort = [rows[k] for k in run.schedule.asked(number)]
        gradients = [x.T @ (expit(x @ weights) - y) / len(y) for x, y in cohort]
        losses = [np.logaddexp(0, (1 - 2 * y) * (x @ weights)).sum() for x, y in cohort]
        momentum = 0.9 * momentum - LR * (np.average(gradients, 0, losses) - momentum)
        weights += momentum
    assert_runs_as(plan, weights)


def test_a_strategy_with_state_resumes_from_a_checkpoint(planned, manual):
    plan = planned(**DESCENT, strategy=manual("TopK"), sigma=0.1)
    batch = plan.batch(actors=3)
    for _ in range(3):
        batch.advance(0)
    saved = batch.checkpoints()
    assert plan.batch(saved=saved).shares_done() == dict.fromkeys(saved, 0.5) != {}
    resumed = plan.records(actors=2, saved=saved)[0].weights
    np.testing.assert_array_equal(resumed, plan.records()[0].weights)


@dataclass(frozen=True)
class OneClient(FedAvg):
    which: int = 0

    def client_step(self, clients, weights, state):
        return np.zeros((len(clients), len(weights))), state

    def aggregate(self, updates, weights):
        return updates[self.which]


def test_under_local_a_rule_sees_each_clients_own_noise(planned):
    plan = planned(strategy=OneClient, which=[0, 1, 4], sigma=2, clip=0.5, rounds=1)
    noise = np.array([record.weights - plan.runs[0].first_weights() for record in plan.records()])
    assert stats.kstest(noise.ravel(), stats.norm(0, 2 * 0.5).cdf).pvalue > 0.01
    assert np.abs(np.corrcoef(noise) - np.eye(3)).max() < 0.08


@pytest.mark.parametrize(
    ("name", "holds_under"),
    [
        ("Dynamic", "local central record"),
        ("TopK", "local central record"),
        ("Focal", "local central record secure"),
        ("Median", "local record"),
        ("Ditto", "record"),
    ],
)
@pytest.mark.parametrize("mechanism", ["local", "central", "record", "secure"])
def test_the_manuals_table_of_guarantees(manual, name, holds_under, mechanism):
    given = QUICK | {"strategy": manual(name), "mechanism": mechanism, "epsilon": 2}
    given["local_steps"] = 1
    if mechanism in holds_under:
        row = fedcvr_ray.run(**given).runs.iloc[0]
        assert row["status"] == "ok" and 1.99 < row["epsilon"] <= 2
    else:
        with pytest.raises(
            InputError, match=r"single updates carry none|personal models|only their sum"
        ):
            fedcvr_ray.run(**given)


@pytest.mark.parametrize("mechanism", ["local", "record"])
def test_sending_further_values_gets_no_epsilon_and_is_told_why(mechanism):
    row = fedcvr_ray.run(**QUICK, strategy=ByLoss, mechanism=mechanism, sigma=5).runs.iloc[0]
    assert row["epsilon"] == row["epsilon_patient"] == math.inf
    assert "beside its update, outside the mechanism" in row["privacy_note"]


@dataclass(frozen=True)
class Twice(FedAvg):
    first_round: int = 1

    def client_step(self, clients, weights, state):
        updates = clients.train(weights)
        return updates - (clients.train(weights) if clients.round >= self.first_round else 0), state


def test_under_record_each_pass_is_charged_and_has_its_own_noise(planned):
    given = {"mechanism": "record", "sigma": 9, "init": "xavier"}
    twice = planned(**given, strategy=Twice, rounds=4)
    longer = planned(**given, strategy="fedavg", rounds=8)
    assert twice.runs[0].guarantee.epsilon == longer.runs[0].guarantee.epsilon
    assert twice.records()[0].tables["rounds"]["update_norm"].min() > 0
    with pytest.raises(FedCVRError, match="round 3 it trains more often"):
        fedcvr_ray.run(**given, strategy=Twice, first_round=3)


def test_under_central_client_state_forgoes_amplification(planned, manual):
    given = {"mechanism": "central", "sigma": 3, "participation": 0.2, "clients": 50}
    given |= {"init": "xavier"}
    stateful, plain = (planned(**given, strategy=s).runs[0] for s in (manual("TopK"), "fedavg"))
    as_local = planned(**given | {"mechanism": "local"}).runs[0]
    assert stateful.guarantee.epsilon == as_local.guarantee.epsilon > 2 * plain.guarantee.epsilon


@pytest.mark.parametrize("mechanism", ["local", "central", "record"])
def test_a_subclass_that_changes_nothing_is_its_parent(mechanism):
    class Same(fedcvr_ray.FedCVR):
        pass

    given = QUICK | {"mechanism": mechanism, "sigma": 1}
    rows = [fedcvr_ray.run(**given, strategy=each).runs.iloc[0] for each in (Same, "fedcvr")]
    assert rows[0]["weights_sha256"] == rows[1]["weights_sha256"]
