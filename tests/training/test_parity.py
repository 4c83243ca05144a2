"""The kernel against torch. test_targets.py runs this file again for other CPUs."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from fedcvr_ray.settings import Settings
from fedcvr_ray.training.dense import DenseModel
from fedcvr_ray.training.model import build_model
from fedcvr_ray.training.modules import gradients
from fedcvr_ray.training.noise import WORDS, Moment, poisson_batch, step_keys
from fedcvr_ray.training.plan import LocalPlan, PrivateSteps

ONE_STEP = LocalPlan("sgd", lr=1.0, local_epochs=None, local_steps=1, batch_size=1000)
SHAPES = [(13, 1), (13, 64, 32, 1), (7, 33, 17, 5, 1), (16, 15, 16, 1), (1, 1, 1), (200, 128, 1)]
widths = st.builds(
    lambda features, hidden: (features, *hidden, 1),
    st.integers(1, 70),
    st.lists(st.integers(1, 70) | st.sampled_from([127, 128, 160]), max_size=3),
)


def private_steps(count, clip=1.0, sigma=0.0, rate=1.0, steps=1):
    return PrivateSteps((b"key",), clip, *(np.full(count, each) for each in (sigma, rate, steps)))


@settings(max_examples=40)
@given(widths, st.integers(1, 220), st.sampled_from([0, 0.3]), st.sampled_from([1, 2.5]))
def test_gradients(make_rows, make_weights, autograd, widths, size, dropout, positive_weight):
    model, rows = DenseModel(widths), make_rows(widths[0], size)
    plan, weights = (
        replace(ONE_STEP, dropout=dropout, positive_weight=positive_weight),
        make_weights(model),
    )
    results = model.trainer(plan).train(weights, rows, np.array([9]), 4)
    update, loss, _ = autograd.train(widths, plan, weights, rows, 0, 9, 4)
    assert_allclose(results.updates[0], update, rtol=0, atol=1e-6 * max(1, np.abs(update).max()))
    assert_allclose(results.losses[0], loss, rtol=1e-5)


@pytest.mark.parametrize("widths", SHAPES, ids=str)
@pytest.mark.parametrize(
    ("size", "corrected", "plan"),
    [
        (70, False, {"dropout": 0.3}),
        (33, True, {"pull": 0.5, "positive_weight": 3.0}),
        (7, True, {"optimizer": "sgd", "lr": 0.03, "batch_size": 5, "pull": 0.1, "dropout": 0.2}),
        (260, True, {"batch_size": 250}),
        (260, False, {"optimizer": "sgd", "lr": 0.05, "batch_size": 193}),
        (150, False, {"local_steps": None, "local_epochs": 10}),
    ],
    ids=["adam", "adam-proximal", "sgd-short", "adam-blocks", "sgd-blocks", "epochs"],
)
def test_weights_after_50_steps(make_rows, make_weights, autograd, widths, size, corrected, plan):
    model, rows = DenseModel(widths), make_rows(widths[0], 20, size)
    plan = {"local_steps": 50} | plan
    pulls = np.array([9, plan.pop("pull", 0)])
    plan, weights = LocalPlan(**plan), make_weights(model)
    corrections = np.random.default_rng(1).normal(0, 0.01, (2, model.size)).astype(np.float32)
    results = model.trainer(plan).train(
        weights, rows, np.array([2, 5]), 3, corrections if corrected else None, None, pulls
    )
    update, loss, seen = autograd.train(
        widths, plan, weights, rows, 1, 5, 3, corrections[1] if corrected else None, pulls[1]
    )
    assert np.abs(update).max() > 0.01
    assert_allclose(results.updates[1], update, rtol=0, atol=1e-5)
    assert_allclose(results.losses[1], loss, rtol=1e-4)
    assert (results.seen[1], results.clipped[1]) == (seen, 0)


@settings(max_examples=15)
@given(widths, st.integers(1, 250), st.sampled_from([0.2, 1.0]))
def test_clipped_gradients_with_dropout(make_rows, make_weights, autograd, widths, size, rate):
    model, rows = DenseModel(widths), make_rows(widths[0], size)
    plan, weights = replace(ONE_STEP, dropout=0.3, positive_weight=2.0), make_weights(model)
    private, moment = private_steps(1, clip=2.0, rate=rate), Moment(2, 3, 0)
    results = model.trainer(plan).train(weights, rows, np.array([3]), 2, None, private)

    order, key = np.empty(size, np.int64), step_keys(private.keys[0])[0]
    count = poisson_batch(order, size, rate, key, moment, np.empty(WORDS, np.uint32))
    flat, total, clipped = torch.tensor(weights).double().requires_grad_(), 0.0, 0
    for loss in autograd.losses(widths, plan, flat, rows, 0, order[:count], moment):
        gradient = torch.autograd.grad(loss, flat, retain_graph=True)[0].numpy()
        total += gradient * min(1, 2 / np.linalg.norm(gradient))
        clipped += np.linalg.norm(gradient) > 2
    assert_allclose(results.updates[0], -total / (rate * size), rtol=0, atol=1e-5)
    assert (results.seen[0], results.clipped[0]) == (count, clipped)


TORCH_TWIN = """
def Net(features):
    return nn.Sequential(nn.Linear(features, 9), nn.ReLU(), nn.Linear(9, 1))
"""


@pytest.mark.parametrize("trainer", ["built in", "listed", "torch"])
@settings(max_examples=8)
@example([1, 0, 2, 0, 1, 0], 1.0)
@example([0, 0], 1.0)
@given(st.lists(st.sampled_from([0, 1, 1, 2, 5, 230]), min_size=2, max_size=12), st.floats(0.3, 1))
def test_a_patients_rows_are_sampled_and_clipped_together(
    make_rows, make_weights, user_code, trainer, counts, rate
):
    code = user_code(TORCH_TWIN) if trainer != "built in" else None
    model = build_model(Settings(model="mlp-9", mechanism="record"), 6, code, by_patient=True)
    if trainer == "torch":
        model = replace(model, program=None)
    rows, weights, size = make_rows(6, sum(counts)), make_weights(model), len(counts) - 1
    bounds = np.cumsum([0, *counts])
    rows = replace(rows, index=rows.index[: bounds[-1]])
    rows = replace(rows, starts=np.array([1]), sizes=np.array([size]), visits=bounds)
    private = private_steps(1, clip=2.0, rate=rate)
    with mock.patch.object(gradients, "_BLOCK_FLOATS", 100 * model.size):
        results = model.trainer(ONE_STEP).train(weights, rows, np.array([3]), 2, None, private)

    order, key = np.empty(size, np.int64), step_keys(private.keys[0])[0]
    count = poisson_batch(order, size, rate, key, Moment(2, 3, 0), np.empty(WORDS, np.uint32))
    module = torch.nn.Sequential(torch.nn.Linear(6, 9), torch.nn.ReLU(), torch.nn.Linear(9, 1))

    def flat(vector):
        return np.concatenate([part.ravel() for part in model.state_dict(vector).values()])

    torch.nn.utils.vector_to_parameters(torch.tensor(flat(weights)), module.parameters())
    total, clipped = np.zeros(model.size), 0
    for patient in 1 + order[:count]:
        own = rows.index[bounds[patient] : bounds[patient + 1]]
        logits = module(torch.tensor(rows.features[own]))[:, 0]
        loss = torch.nn.BCEWithLogitsLoss(reduction="sum")(logits, torch.tensor(rows.labels[own]))
        gradient = torch.cat([g.ravel() for g in torch.autograd.grad(loss, module.parameters())])
        total += gradient.numpy() * 2 / max(2, gradient.norm().item())
        clipped += gradient.norm().item() > 2
    assert_allclose(flat(results.updates[0]), -total / (rate * size), rtol=0, atol=1e-5)
    seen = np.count_nonzero(np.take(counts, 1 + order[:count]))
    assert (results.seen[0], results.clipped[0]) == (seen, clipped)


@pytest.mark.parametrize("trainer", ["kernel", "torch"])
def test_a_client_without_rows_follows_the_strategys_term_alone(
    make_rows, make_weights, user_code, trainer
):
    code = user_code(TORCH_TWIN) if trainer == "torch" else None
    model = build_model(Settings(model="mlp-9"), 6, code)
    rows = replace(make_rows(6, 1, 1), visits=np.array([0, 4, 4]))
    linear = np.ones((2, model.size), np.float32)
    results = model.trainer(ONE_STEP).train(make_weights(model), rows, np.arange(2), 1, linear)
    assert_allclose(results.updates[1], -linear[1], atol=1e-6)
    assert results.seen.tolist() == [4, 0] and results.losses[1] == 0


@settings(max_examples=20)
@given(widths, st.integers(0, 120))
def test_logits(make_rows, make_weights, autograd, widths, size):
    model, features = DenseModel(widths), make_rows(widths[0], size).features
    weights = np.stack([np.full(model.size, np.nan, np.float32), make_weights(model)])
    logits = model.logits(weights, features)[1]
    expected = autograd.logits(widths, *(torch.tensor(x).double() for x in (weights[1], features)))
    assert_allclose(logits, expected.numpy(), rtol=0, atol=1e-5)
    assert_array_equal(model.logits(weights[1:], features[:0:-1])[0], logits[:0:-1])


@settings(max_examples=60)
@given(
    widths,
    st.sampled_from(["adam", "sgd"]),
    st.sampled_from([5, 150]),
    st.booleans(),
    st.sampled_from(["features", "corrections"]),
    st.sampled_from([np.nan, np.inf, 3e38]),
)
def test_a_client_that_overflows_leaves_nothing_behind(
    make_rows, make_weights, widths, optimizer, batch_size, private, place, poison
):
    model, rows = DenseModel(widths), make_rows(widths[0], 200, 1, 0, 9, 130)
    plan = LocalPlan(optimizer, 0.01, None, 3, batch_size, dropout=0.3)
    weights, corrections = make_weights(model), np.zeros((5, model.size), np.float32)
    if place == "features":
        rows.features[rows.index[:200]] *= np.float32(0)
        rows.features[rows.index[:200]] += np.float32(poison)
    else:
        corrections[0] = poison

    def train(trainer, clients):
        own = replace(rows, starts=rows.starts[clients], sizes=rows.sizes[clients])
        steps = private_steps(len(clients), sigma=1.0, rate=0.9, steps=3) if private else None
        results = trainer.train(
            weights, own, clients, 1, corrections[clients], steps, 0.1 + clients
        )
        return np.column_stack([results.updates, results.losses, results.clipped, results.seen])

    used = model.trainer(plan)
    together = train(used, np.arange(5))
    assert np.isfinite(together[1:]).all()
    for client in range(1, 5):
        train(used, np.array([0]))
        for trainer in (used, model.trainer(plan)):
            assert_array_equal(train(trainer, np.array([client]))[0], together[client])


@pytest.mark.parametrize("widths", SHAPES, ids=str)
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_row_with_no_finite_gradient_counts_as_zero(make_rows, make_weights, widths, poison):
    model, rows = DenseModel(widths), make_rows(widths[0], 10)
    trainer, weights, client = model.trainer(ONE_STEP), make_weights(model), np.array([0])
    rows.features[rows.index[9]] = poison
    with_it = trainer.train(weights, rows, client, 1, None, private_steps(1)).updates.copy()
    rest = replace(rows, sizes=np.array([9]))
    without = trainer.train(weights, rest, client, 1, None, private_steps(1)).updates
    assert_allclose(10 * with_it, 9 * without, rtol=0, atol=1e-5, equal_nan=False)
