import pickle
import random
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from torch import nn

import fedcvr_ray
from fedcvr_ray.settings import Settings
from fedcvr_ray.training.dense import DenseModel
from fedcvr_ray.training.loss_table import tabulate
from fedcvr_ray.training.model import LocalPlan, PrivateSteps, build_model
from fedcvr_ray.training.modules import gradients
from fedcvr_ray.usercode.definition import UserCode

# The built-in mlp-9-5, with the same flat vector.
TWIN = """
class Net(nn.Module):
    def __init__(self, features):
        super().__init__()
        self.first = nn.Parameter(torch.randn(features + 1, 9))
        self.second = nn.Parameter(torch.randn(10, 5))
        self.head = nn.Parameter(torch.randn(6, 1))

    def forward(self, x):
        for layer in (self.first, self.second):
            x = (x @ layer[:-1] + layer[-1]).relu()
        return x @ self.head[:-1] + self.head[-1]
"""
NORMED = """
def Net(features):
    layers = nn.Linear(features, 4), nn.BatchNorm1d(4), nn.Dropout(0.3), nn.Linear(4, 1)
    return nn.Sequential(*layers)
"""
RESTLESS = """
import random
import numpy as np

class Net(nn.Module):
    def __init__(self, features):
        super().__init__()
        self.calls, self.dropout = 0, nn.Dropout(0.3)
        self.body = nn.Sequential(nn.Linear(features, 8), nn.ReLU(inplace=True), nn.Linear(8, 1))
        self.unused = nn.Linear(2, 2)

    def forward(self, x):
        self.calls += 1
        shift = np.random.rand() + random.random() + self.calls / 10
        return self.body(self.dropout(x) + shift).squeeze()
"""
CONSTANTS = """
class Net(nn.Module):
    def __init__(self, features):
        super().__init__()
        self.frozen, self.head = nn.Linear(features, 6).requires_grad_(False), nn.Linear(6, 1)
        self.register_buffer("scale", torch.rand(6))
        self.register_buffer("floor", torch.tensor(-torch.inf))

    def forward(self, x):
        return self.head(self.frozen(x).maximum(self.floor) * self.scale)
"""
PLAIN = Settings(clip=None)


def under(mechanism):
    return Settings(mechanism=mechanism, sigma=1.0) if mechanism else PLAIN


def private_steps(count, sigma=0.5):
    return PrivateSteps(
        (b"key",), 0.8, np.full(count, sigma), np.full(count, 0.2), np.full(count, 12)
    )


@pytest.mark.parametrize("private", [None, private_steps(4)], ids=["plain", "record"])
@pytest.mark.parametrize(
    "plan",
    [
        LocalPlan(local_steps=50, positive_weight=2.0),
        LocalPlan("sgd", 0.02, local_epochs=2, batch_size=5),
        LocalPlan("sgd", 0.02, 2, loss_table=tabulate(lambda x, y: (x - y) ** 4, 2.0, "quartic")),
    ],
    ids=["adam", "sgd", "own loss"],
)
def test_the_torch_trainer_agrees_with_the_kernel(
    user_code, make_rows, make_weights, monkeypatch, plan, private
):
    monkeypatch.setattr(gradients, "_BLOCK_FLOATS", 1000)
    kernel = DenseModel((13, 9, 5, 1))
    twin = build_model(under(private and "record"), 13, user_code(TWIN), bool(private))
    rows, weights = make_rows(13, 65, 2, 0, 20), make_weights(kernel)
    if private:
        rows.features[rows.index[:3]] = np.nan
    corrections = np.random.default_rng(0).normal(0, 0.01, (4, kernel.size)).astype(np.float32)
    starts, pulls = weights + corrections[::-1], np.array([0.3, 0, 1, 0.1])
    expected, found = (
        model.trainer(plan).train(
            starts, rows, np.array([1, 4, 5, 7]), 3, corrections, private, pulls, plan.lr / 2
        )
        for model in (kernel, twin)
    )
    assert_allclose(found.updates, expected.updates, rtol=0, atol=1e-5, equal_nan=False)
    assert_allclose(found.losses, expected.losses, rtol=1e-5)
    assert_array_equal([found.clipped, found.seen], [expected.clipped, expected.seen])
    scores = (model.logits(weights[None], rows.features) for model in (kernel, twin))
    assert_allclose(*scores, rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("source", "mechanism"), [(NORMED, None), (RESTLESS, None), (RESTLESS, "record")]
)
def test_a_client_repeats_whatever_ran_before(user_code, make_rows, source, mechanism):
    model, rows = build_model(under(mechanism), 13, user_code(source)), make_rows(13, 33, 33)
    weights, plan = model.initial_weights(1), LocalPlan(local_epochs=2)

    def train(trainer, first=0, round_number=1):
        own = replace(rows, starts=rows.starts[first:], sizes=rows.sizes[first:])
        private = private_steps(2 - first) if mechanism else None
        return trainer.train(weights, own, np.arange(first, 2), round_number, None, private).updates

    used = model.trainer(plan)
    expected = train(used)[1]
    assert np.isfinite(expected).all()
    assert not np.array_equal(train(used, 1, 2)[0], expected)
    torch.rand(1), np.random.rand(), random.random()
    with torch.no_grad():
        assert_array_equal(train(used, 1)[0], expected)
    assert_array_equal(train(model.trainer(plan), 1)[0], expected)


def test_the_callers_threads_and_generators_are_left_alone(user_code, make_rows):
    def state():
        numpy_state = np.random.get_state()
        generators = torch.get_rng_state().tolist(), numpy_state[1].tolist(), random.getstate()
        return torch.get_num_threads(), numpy_state[2:], generators

    torch.set_num_threads(3)
    before, rows = state(), make_rows(13, 9)
    model = build_model(PLAIN, 13, user_code(RESTLESS))
    weights = model.initial_weights(1)
    model.trainer(LocalPlan()).train(weights, rows, np.array([0]), 1)
    model.logits(weights[None], rows.features)
    after = state()
    torch.set_num_threads(1)
    assert after == before


def test_batch_norm_keeps_its_statistics_at_the_end(user_code, make_rows):
    code, rows = user_code(NORMED), make_rows(13, 20, 1)
    model = build_model(PLAIN, 13, code)
    weights = model.initial_weights(5)
    assert (model.trainable, model.size) == (69, 77)
    corrections = np.ones((2, model.size), np.float32)
    updates = (
        model.trainer(LocalPlan(local_steps=1))
        .train(weights, rows, np.arange(2), 1, corrections)
        .updates
    )

    torch.manual_seed(5)
    module = code.load()(13)
    module(torch.tensor(rows.features[rows.index[:20]]))
    statistics = torch.cat([module[1].running_mean, module[1].running_var])
    assert_allclose((weights + updates[0])[69:], statistics.numpy(), atol=1e-6)
    assert updates[1, :69].all()
    assert not updates[1, 69:].any()

    weights += updates[0]
    weights[-1] = -1e-3
    state = model.state_dict(weights)
    assert state["1.running_var"].min() == 0
    module.load_state_dict({name: torch.tensor(values) for name, values in state.items()})
    expected = module.eval()(torch.tensor(rows.features)).detach().numpy()
    assert_allclose(model.logits(weights[None], rows.features), expected.T, rtol=1e-5)


def test_a_logit_does_not_depend_on_what_is_scored_with_it(user_code, make_rows):
    model, features = build_model(PLAIN, 13, user_code(NORMED)), make_rows(13, 600).features
    weights = np.stack([model.initial_weights(seed) for seed in (1, 2)])
    logits = model.logits(weights, features)
    assert not np.array_equal(*logits)
    for part in (slice(0, 1), slice(599, 2, -7), slice(0, 0)):
        assert_array_equal(model.logits(weights[1:], features[part]), logits[1:, part])


@pytest.mark.parametrize("mechanism", [None, "local", "record"])
def test_constants_stay_as_they_were_built(user_code, make_rows, mechanism):
    code = user_code(CONSTANTS)
    model, private = build_model(under(mechanism), 13, code), private_steps(1)
    weights, trainer = model.initial_weights(3), model.trainer(LocalPlan())
    private = private if mechanism == "record" else None
    update = trainer.train(weights, make_rows(13, 30), np.array([0]), 1, None, private).updates[0]
    noise = 1 if mechanism else 0
    trained = model.state_dict(weights + update + noise)
    open_model = build_model(PLAIN, 13, code)
    for name, built in open_model.state_dict(open_model.initial_weights(3)).items():
        assert np.array_equal(trained[name], built) != name.startswith("head")


class Fixed(nn.Sequential):
    def __init__(self, hidden=3):
        super().__init__(nn.LazyLinear(hidden), nn.Linear(hidden, 1), nn.Flatten(0))


@pytest.mark.parametrize(
    "given", [Fixed, nn.Sequential(nn.Linear(13, 3), nn.Linear(3, 1)).double()]
)
def test_a_class_without_arguments_or_an_instance_will_do(make_rows, given):
    model = build_model(PLAIN, 13, UserCode.from_object(given))
    weights = model.initial_weights(0)
    assert weights.shape == (46,)
    assert weights.dtype == np.float32
    assert (
        model.trainer(LocalPlan()).train(weights, make_rows(13, 9), np.array([0]), 1).updates.all()
    )


def test_a_used_model_unpickles_without_torch_or_numba(user_code, make_rows):
    model = build_model(PLAIN, 13, user_code(NORMED))
    model.logits(model.initial_weights(0)[None], make_rows(13, 1).features)
    script = (
        "import pickle, sys; model = pickle.load(sys.stdin.buffer); "
        "print(model.size, model.row_flops > 0, {'torch', 'numba'} & set(sys.modules))"
    )
    printed = subprocess.check_output([sys.executable, "-c", script], input=pickle.dumps(model))
    assert printed.split() == [b"77", b"True", b"set()"]


def test_a_run_with_batch_norm_learns(user_code):
    module = user_code(NORMED).load()(13)
    run = fedcvr_ray.run(model=module, rounds=10, local_steps=2, server_lr=0.1).runs.iloc[0]
    assert run.auc > 0.7


def test_a_module_that_insists_on_float32_is_scored_in_it(user_code, make_rows):
    source = "class Net(nn.Linear):\n    def __init__(self, n): super().__init__(n, 1)\n"
    code = user_code(source + "    def forward(self, x): return super().forward(x.float())")
    model, features = build_model(PLAIN, 13, code), make_rows(13, 5000).features
    weights = model.initial_weights(0)
    expected = features @ weights[:-1] + weights[-1]
    assert_allclose(model.logits(weights[None], features)[0], expected, atol=1e-6)
