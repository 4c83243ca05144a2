"""Users' modules on the kernel against torch. test_targets.py runs this again for other CPUs."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from torch.nn.functional import binary_cross_entropy_with_logits

from fedcvr_ray.settings import Settings
from fedcvr_ray.training.loss_table import tabulate
from fedcvr_ray.training.model import LocalPlan, PrivateSteps, build_model
from fedcvr_ray.training.noise import Moment

ACTIVATIONS = [
    "nn.ReLU()", "nn.LeakyReLU(0.2)", "nn.GELU()", "nn.GELU('tanh')", "nn.SiLU()", "nn.ELU(0.7)",
    "nn.Tanh()", "nn.Sigmoid()", "nn.Softplus()", "nn.Softplus(2, 1)",
]  # fmt: skip
EVERYTHING = """
F = nn.functional

class Net(nn.Module):
    def __init__(self, n, width=19):
        super().__init__()
        self.wide, self.last = nn.Linear(n, 1), nn.Linear(2 * width + n, 1, bias=False)
        self.first, self.inner = nn.Linear(n, width), nn.Linear(width, width, bias=False)
        self.norms = nn.ModuleList([nn.LayerNorm(width), nn.LayerNorm(width, eps=0.01)])
        self.narrow = nn.Linear(width, 1)

    def forward(self, x):
        a = self.norms[0](self.first(F.layer_norm(x, [13]))).relu()
        b = a + self.inner(F.gelu(self.norms[1](a)))
        joined = torch.cat([torch.tanh(b + b), x, F.silu(a)], dim=1)
        terms = self.wide(x), self.last(joined), F.elu(self.narrow(b))
        return sum(terms).view(x.size(0))
"""


def on_kernel(code, features=13):
    model = build_model(Settings(clip=None), features, code)
    assert not model.trains_in_torch, model.note
    return model


def private_steps(count, sigma, steps):
    return PrivateSteps((b"key",), 1.5, *(np.full(count, each) for each in (sigma, 0.7, steps)))


def by_autograd(module, rows):
    """Each row's logit and gradient, in float64."""
    chosen = rows.index[: rows.sizes[0]]
    features, labels = (torch.tensor(x[chosen]).double() for x in (rows.features, rows.labels))
    logits = module.double()(features).ravel()
    losses = binary_cross_entropy_with_logits(logits, labels, reduction="none")
    parts = [torch.autograd.grad(each, module.parameters(), retain_graph=True) for each in losses]
    return logits.detach(), np.array([torch.cat([x.ravel() for x in row]) for row in parts])


def loaded(model, weights):
    module = model.code.load()(model.features)
    torch.nn.utils.vector_to_parameters(torch.tensor(weights), module.parameters())
    return module


def assert_gradients_agree(model, weights, rows, by_row, plan):
    norms = np.linalg.norm(by_row, axis=1, keepdims=True)
    clip, trainer = 0.9 * np.median(norms), model.trainer(plan)
    private = PrivateSteps((b"key",), clip, np.zeros(1), np.ones(1), np.ones(1, int))
    for steps, parts in ((None, by_row), (private, by_row * clip / np.maximum(norms, clip))):
        update = trainer.train(weights, rows, np.array([3]), 2, None, steps).updates[0]
        assert_allclose(-update, parts.mean(0), rtol=0, atol=2e-5 * max(1, np.abs(parts).max()))


@st.composite
def graphs(draw):
    """The source of a module whose each step reads any earlier results, and its features."""
    sizes = st.integers(3, 40) | st.sampled_from([16, 32, 128])
    widths, layers, lines = [draw(sizes)], [], []

    def call(layer, source):
        layers.append(layer)
        return f"self.layers[{len(layers) - 1}](v[{source}])"

    for kind in draw(st.lists(st.sampled_from("llnaasc"), max_size=7)):
        last, width, bias = len(widths) - 1, widths[-1], draw(st.booleans())
        if kind == "l":
            width = draw(sizes)
            line = call(f"nn.Linear({widths[-1]}, {width}, {bias})", last)
        elif kind == "n":
            line = call(f"nn.LayerNorm({width}, 0.1, {draw(st.booleans())}, {bias})", last)
        elif kind == "a":
            line = call(draw(st.sampled_from(["nn.ReLU()"] * 4 + ACTIVATIONS)), last)
        elif kind == "s":
            other = draw(st.sampled_from([at for at, each in enumerate(widths) if each == width]))
            line = f"v[{other}] + v[{last}]"
        else:
            other = draw(st.integers(0, last))
            line, width = f"torch.cat([v[{last}], v[{other}]], -1)", width + widths[other]
        widths.append(width)
        lines.append(f"v.append({line})")
    ends = [len(widths) - 1, *draw(st.lists(st.integers(0, len(widths) - 1), max_size=2))]
    heads = [call(f"nn.Linear({widths[at]}, 1, {draw(st.booleans())})", at) for at in ends]
    source = f"""
class Net(nn.Module):
    def __init__(self, n):
        super().__init__()
        self.layers = nn.ModuleList([{", ".join(layers)}])

    def forward(self, x):
        {"; ".join(["v = [x]", *lines])}
        return {" + ".join(heads)}
"""
    return source, widths[0]


@settings(max_examples=25)
@given(graphs(), st.sampled_from([1, 9, 21, 110]))
def test_any_graph_of_the_parts(user_code, make_rows, make_weights, graph, size):
    model, rows = on_kernel(user_code(graph[0]), graph[1]), make_rows(graph[1], size)
    weights = make_weights(model)
    logits, by_row = by_autograd(loaded(model, weights), rows)
    found = model.logits(weights[None], rows.features[rows.index[:size]])[0]
    assert_allclose(found, logits, rtol=1e-5, atol=1e-5)
    assert_gradients_agree(model, weights, rows, by_row, LocalPlan("sgd", 1.0, None, 1, 1000))


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_an_activation_over_its_whole_range(user_code, activation):
    source = f"def Net(n): return nn.Sequential(nn.Linear(1, 1), {activation}, nn.Linear(1, 1))"
    model, weights = on_kernel(user_code(source), 1), np.array([1, 0, 1, 0], np.float32)
    far = np.geomspace(8, 1e12, 50)
    x = np.concatenate([np.linspace(-8, 8, 1001), far, -far], dtype=np.float32)[:, None]
    expected = loaded(model, weights).double()(torch.tensor(x).double()).detach().numpy()
    errors = np.abs(model.logits(weights[None], x) - expected.T) / np.maximum(1, np.abs(x.T))
    assert errors.max() < 5e-7


DROPPING = """
def Net(n):
    return nn.Sequential(
        nn.Dropout(0.1), nn.Linear(n, 20), nn.LayerNorm(20), nn.ReLU(), nn.Dropout(0.2),
        nn.Linear(20, 17), nn.GELU(), nn.Dropout(0.3), nn.Linear(17, 9), nn.Dropout(0.4),
        nn.Linear(9, 1),
    )
"""


def test_dropout_wherever_it_stands(user_code, make_rows, make_weights, autograd):
    model, rows = on_kernel(user_code(DROPPING)), make_rows(13, 40)
    weights, plan = make_weights(model), LocalPlan("sgd", 1.0, None, 1, 1000)
    numbers = iter([0, 2, 4, 6])  # The operations after the input that the dropouts are part of.

    def masked(values, rate, *_):
        own = replace(plan, dropout=rate)
        return values * autograd.mask(
            own, Moment(2, 3, 0), np.arange(40), next(numbers), values.shape[1]
        )

    with mock.patch("torch.nn.functional.dropout", masked):
        _, by_row = by_autograd(loaded(model, weights), rows)
    assert_gradients_agree(model, weights, rows, by_row, plan)


@pytest.mark.parametrize("private", [None, private_steps(3, 0.5, 8)], ids=["plain", "record"])
@pytest.mark.parametrize("own_loss", [False, True])
def test_a_whole_round_agrees_with_the_torch_trainer(
    user_code, make_rows, make_weights, private, own_loss
):
    model, generator = on_kernel(user_code(EVERYTHING)), np.random.default_rng(0)
    table = tabulate(lambda x, y: (x - y) ** 2, 2.0, "squared") if own_loss else None
    plan = LocalPlan("sgd" if own_loss else "adam", 0.002, 2, loss_table=table)
    bounds = np.cumsum([0, *generator.choice([1, 1, 3], 30), 100])
    rows = make_rows(13, bounds[-1])
    factors = generator.uniform(0.5, 2, len(rows.labels)).astype(np.float32)
    starts, sizes = np.array([0, 20, 20]), np.array([20, 0, 11])
    rows = replace(rows, starts=starts, sizes=sizes, visits=bounds, weights=factors)
    linear = generator.normal(0, 0.01, (3, model.size)).astype(np.float32)
    arguments = make_weights(model) + linear[::-1], rows, np.array([1, 4, 5]), 3, linear, private
    found, expected = (
        each.trainer(plan).train(*arguments, np.array([0.3, 1, 0]))
        for each in (model, replace(model, program=None))
    )
    assert np.abs(expected.updates).max() > 0.003
    assert_allclose(found.updates, expected.updates, rtol=0, atol=1e-5)
    assert_allclose(found.losses, expected.losses, rtol=1e-4)
    assert_array_equal([found.clipped, found.seen], [expected.clipped, expected.seen])


@pytest.mark.parametrize("source", [EVERYTHING, DROPPING], ids=["everything", "dropping"])
@pytest.mark.parametrize("private", [False, True])
@pytest.mark.parametrize("poison", [np.nan, np.inf, 3e38])
def test_a_client_does_not_depend_on_one_that_overflowed_before_it(
    user_code, make_rows, make_weights, source, private, poison
):
    model, rows = on_kernel(user_code(source)), make_rows(13, 130, 9)
    weights, trainer = make_weights(model), model.trainer(LocalPlan(local_steps=3, batch_size=200))

    def last_update(clients, linear):
        steps = private_steps(len(clients), 1.0, 3) if private else None
        return trainer.train(weights, rows.of(clients), clients, 1, linear, steps).updates[-1]

    linear = np.zeros((2, model.size), np.float32)
    alone = last_update(np.array([1]), linear[1:])
    assert np.isfinite(alone).all()
    rows.features[rows.index[:130]] = linear[0] = poison
    assert_array_equal(last_update(np.arange(2), linear), alone)


@pytest.mark.parametrize("source", [EVERYTHING, DROPPING], ids=["everything", "dropping"])
@pytest.mark.parametrize("poison", [np.nan, np.inf, -np.inf, 3e38, 1e19, 1e9])
def test_no_row_moves_the_sum_by_more_than_the_clip(
    user_code, make_rows, make_weights, source, poison
):
    model, rows = on_kernel(user_code(source)), make_rows(13, 10)
    trainer, weights = model.trainer(LocalPlan("sgd", 1.0)), make_weights(model)
    private = PrivateSteps((b"key",), 1.0, np.zeros(1), np.ones(1), np.ones(1, int))
    rows.features[rows.index[9], ::3] = poison
    sums = [
        size * trainer.train(weights, own, np.array([0]), 1, None, private).updates[0]
        for size, own in ((10, rows), (9, replace(rows, sizes=np.array([9]))))
    ]
    assert np.linalg.norm(sums[0] - sums[1]) < 1.0001
