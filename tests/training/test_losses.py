"""The losses of numbers, classes and times to an event, on both trainers, against torch."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from opacus import GradSampleModule
from opacus.optimizers import DPOptimizer
from torch import nn
from torch.nn import functional

from fedcvr_ray.datasets.labels import signed_times
from fedcvr_ray.errors import InputError
from fedcvr_ray.settings import Settings
from fedcvr_ray.training.dense import DenseModel
from fedcvr_ray.training.loss_table import tabulate_classes
from fedcvr_ray.training.model import build_model
from fedcvr_ray.training.objective import Loss, Objective
from fedcvr_ray.training.plan import LocalPlan, PrivateSteps

ONE_STEP = LocalPlan("sgd", lr=1.0, local_epochs=None, local_steps=1, batch_size=1000)
ONE = np.zeros(1, np.int64)
OBJECTIVES = {
    "number": Objective(Loss.SQUARED),
    "2 classes": Objective(Loss.SOFTMAX, 2),
    "16 classes": Objective(Loss.SOFTMAX, 16),
    "21 classes": Objective(Loss.SOFTMAX, 21),
    "1 interval": Objective(Loss.HAZARDS, ends=(6.0,)),
    "3 intervals": Objective(Loss.HAZARDS, ends=(1.0, 4.0, 10.0)),
    "18 intervals": Objective(Loss.HAZARDS, ends=tuple(k / 2 for k in range(1, 19))),
}
each_objective = pytest.mark.parametrize("objective", OBJECTIVES.values(), ids=OBJECTIVES)


def labelled(rows, objective):
    """The rows with the objective's labels, and those labels as a textbook would hold them."""
    rng, count = np.random.default_rng(3), len(rows.labels)
    if objective.loss == Loss.HAZARDS:  # Whole times: zeros, ties and the intervals' very ends.
        targets = np.c_[rng.integers(0, 13, count), rng.integers(0, 2, count)].astype(float)
        labels = signed_times(targets[:, 1], targets[:, 0], objective.ends[-1])
    elif objective.loss == Loss.SOFTMAX:
        labels = targets = rng.integers(0, objective.width, count)
    else:
        labels = targets = rng.normal(0, 2, count).astype(np.float32)
    return replace(rows, labels=labels.astype(np.float32)), torch.tensor(targets)


def textbook_losses(objective, logits, targets):
    if objective.loss == Loss.SQUARED:
        return functional.mse_loss(logits[:, 0], targets.double(), reduction="none") / 2
    if objective.loss == Loss.SOFTMAX:
        return functional.cross_entropy(logits, targets, reduction="none")
    happened, at_risk = torch.zeros_like(logits), torch.zeros_like(logits)
    for row, (time, event) in enumerate(targets.tolist()):
        for k, (start, end) in enumerate(zip((0, *objective.ends), objective.ends, strict=False)):
            ends_here = time <= end
            happened[row, k] = ends_here and event
            at_risk[row, k] = (time - start) / (end - start) if ends_here and not event else 1
            if ends_here:
                break
    return functional.binary_cross_entropy_with_logits(
        logits, happened, at_risk, reduction="none"
    ).sum(1)


class Twin(nn.Module):
    """The built-in model in float64. The intercepts are a layer that is fed ones."""

    def __init__(self, model, weights):
        super().__init__()
        state = {name: torch.tensor(each) for name, each in model.state_dict(weights).items()}
        layers = []
        for shape in zip(model.widths, model.widths[1:], strict=False):
            layers += [nn.Linear(*shape), nn.ReLU(), nn.Identity()]
        self.network, self.intercepts = nn.Sequential(*layers[:-2]), None
        if "intercepts" in state:
            self.intercepts = nn.Linear(1, len(state["intercepts"]), bias=False)
            self.intercepts.weight.data = state.pop("intercepts")[:, None]
        self.network.load_state_dict(state)
        self.double()

    def forward(self, rows):
        outputs = self.network(rows)
        return (
            outputs + self.intercepts(rows.new_ones(len(rows), 1)) if self.intercepts else outputs
        )

    def gradient(self):
        layers = [torch.vstack([each.weight.grad.T, each.bias.grad]) for each in self.network[::3]]
        layers += [self.intercepts.weight.grad] if self.intercepts else []
        return torch.cat([each.ravel() for each in layers]).numpy()


@each_objective
@pytest.mark.filterwarnings("ignore:.*backward hook")
@settings(max_examples=6)
@given(st.integers(1, 40), st.lists(st.integers(1, 40), max_size=2), st.integers(1, 220))
def test_gradients_equal_torchs_and_clipped_sums_opacuss(
    make_rows, make_weights, objective, features, hidden, size
):
    model = DenseModel((features, *hidden, objective.width), objective=objective)
    (rows, targets), weights = labelled(make_rows(features, size), objective), make_weights(model)
    chosen = rows.index[:size]
    inputs, twin = torch.tensor(rows.features[chosen]).double(), Twin(model, weights)
    logits = twin(inputs)
    scored = model.logits(weights[None], rows.features[chosen])[0]
    assert_allclose(np.atleast_2d(scored), logits.detach().T, atol=1e-5)

    loss = textbook_losses(objective, logits, targets[chosen]).mean()
    loss.backward()
    results = model.trainer(ONE_STEP).train(weights, rows, ONE, 1)
    assert_allclose(-results.updates[0], twin.gradient(), rtol=1e-5, atol=2e-6)
    assert_allclose(results.losses[0], loss.item(), rtol=1e-5)

    hooked = GradSampleModule(twin)
    optimiser = DPOptimizer(
        torch.optim.SGD(hooked.parameters(), 1.0),
        noise_multiplier=0,
        max_grad_norm=1.5,
        expected_batch_size=size,
    )
    optimiser.zero_grad()
    textbook_losses(objective, hooked(inputs), targets[chosen]).mean().backward()
    optimiser.pre_step()
    private = PrivateSteps((b"key",), 1.5, np.zeros(1), np.ones(1), np.ones(1, np.int64))
    results = model.trainer(ONE_STEP).train(weights, rows, ONE, 1, None, private)
    assert_allclose(-results.updates[0], twin.gradient(), rtol=0, atol=2e-6)


MODULE = """
class Net(nn.Module):
    def __init__(self, features, outputs):
        super().__init__()
        self.wide = nn.Linear(features, outputs)
        self.deep = nn.Sequential(nn.Linear(features, 9), nn.Tanh(), nn.Linear(9, outputs))

    def forward(self, rows):
        return self.wide(rows) + self.deep(rows)
"""


@pytest.mark.parametrize("name", ["number", "21 classes", "3 intervals"])
@pytest.mark.parametrize("private", [False, True], ids=["plain", "private"])
def test_a_module_trains_alike_on_both_trainers(make_rows, make_weights, user_code, name, private):
    objective = OBJECTIVES[name]
    given = Settings(mechanism="record", sigma=1.0)
    model = build_model(given, 6, user_code(MODULE), True, objective)
    assert not model.trains_in_torch
    on_torch, weights = replace(model, program=None), make_weights(model)
    rows, _ = labelled(make_rows(6, 150), objective)
    visits = np.cumsum([0, *[1, 0, 3, 1, 1] * 5, 120])
    factors = np.random.default_rng(0).random(len(rows.labels), np.float32)
    rows = replace(rows, sizes=np.array([26]), visits=visits, weights=factors)
    steps = PrivateSteps((b"key",), 0.8, np.ones(1), np.full(1, 0.9), np.full(1, 4))
    plan = LocalPlan("sgd", lr=0.3, local_epochs=2)
    ours, theirs = (
        each.trainer(plan).train(weights, rows, ONE, 1, None, steps if private else None)
        for each in (model, on_torch)
    )
    assert np.abs(ours.updates[0, -1]) > 1e-4
    assert_allclose(ours.updates, theirs.updates, atol=1e-5)
    assert_allclose(ours.losses, theirs.losses, rtol=1e-4)
    assert ours.clipped == theirs.clipped
    logits = [each.logits(weights[None], rows.features) for each in (model, on_torch)]
    assert_allclose(*logits, atol=1e-5)


def entropy(logits, labels, **options):
    return functional.cross_entropy(logits, labels, reduction="none", **options)


OWN_LOSSES = {
    "focal": lambda logits, labels: (
        (1 - (-entropy(logits, labels)).exp()) ** 2 * entropy(logits, labels)
    ),
    "weighted": lambda logits, labels: entropy(
        logits, labels, weight=torch.linspace(0.2, 3, logits.shape[1]).double()
    ),
    "bounded": lambda logits, labels: 1 - logits.softmax(1)[range(len(labels)), labels] ** 0.7,
}


@pytest.mark.parametrize("loss", OWN_LOSSES.values(), ids=OWN_LOSSES)
@pytest.mark.parametrize("name", ["2 classes", "21 classes"])
def test_a_users_loss_for_classes_trains_as_in_torch(
    make_rows, make_weights, user_code, name, loss
):
    objective = OBJECTIVES[name]
    plan = replace(ONE_STEP, loss_table=tabulate_classes(loss, objective.width, "Own"))
    model = DenseModel((6, 9, objective.width), objective=objective)
    (rows, targets), weights = labelled(make_rows(6, 150), objective), make_weights(model)
    twin, chosen = Twin(model, weights), rows.index[:150]
    expected = loss(twin(torch.tensor(rows.features[chosen]).double()), targets[chosen]).mean()
    expected.backward()
    results = model.trainer(plan).train(weights, rows, ONE, 1)
    assert_allclose(-results.updates[0], twin.gradient(), atol=1e-5)
    assert_allclose(results.losses[0], expected.item(), rtol=1e-5)

    module = build_model(
        Settings(mechanism="record", sigma=1.0), 6, user_code(MODULE), True, objective
    )
    private = PrivateSteps((b"key",), 0.8, np.ones(1), np.full(1, 0.9), np.full(1, 2))
    ours, theirs = (
        each.trainer(plan).train(make_weights(module), rows, ONE, 1, None, private).updates
        for each in (module, replace(module, program=None))
    )
    assert_allclose(ours, theirs, atol=1e-5)


@pytest.mark.parametrize(
    "loss",
    [
        lambda logits, labels: entropy(logits, labels, label_smoothing=0.1),
        lambda logits, labels: entropy(logits + torch.arange(20.0) / 19, labels),
        lambda logits, labels: entropy(logits / 2, labels),
        lambda logits, labels: entropy(logits, labels) + 0.01 * logits.square().sum(1),
        lambda logits, labels: entropy(logits, labels) / entropy(logits, labels).mean(),
        lambda logits, labels: entropy(logits, labels) + (labels == 3) * logits[:, 0].square(),
    ],
    ids=["smoothed", "adjusted", "tempered", "penalised", "by batch", "for one class"],
)
def test_a_loss_for_classes_that_no_table_can_hold_is_refused(loss):
    with pytest.raises(InputError, match="must depend only on its label and on the probability"):
        tabulate_classes(loss, 20, "Own")


@pytest.mark.parametrize("name", ["number", "2 classes", "3 intervals"])
@pytest.mark.parametrize("wild", [1e6, 3e38])
def test_one_wild_row_moves_the_sum_by_at_most_the_clip(make_rows, make_weights, name, wild):
    objective = OBJECTIVES[name]
    model = DenseModel((5, objective.width), objective=objective)
    (rows, _), weights = labelled(make_rows(5, 40), objective), make_weights(model)
    private = PrivateSteps((b"key",), 1.0, np.zeros(1), np.ones(1), np.ones(1, np.int64))

    def total(count):
        own = replace(rows, sizes=np.array([count]))
        return count * model.trainer(ONE_STEP).train(weights, own, ONE, 1, None, private).updates[0]

    rows.features[rows.index[39]] = wild
    assert np.linalg.norm(total(40) - total(39)) <= 1 + 1e-4


def test_a_module_with_one_output_is_refused_for_classes(user_code):
    code = user_code("def Net(features): return nn.Linear(features, 1)")
    with pytest.raises(InputError, match=r"a logit for each class.*\[7, 16\].*`outputs`"):
        build_model(Settings(), 6, code, objective=OBJECTIVES["16 classes"])
