"""Which trainer a user's module takes, and what the user is told about it."""

import pickle
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_allclose

import fedcvr_ray
from fedcvr_ray.settings import Settings
from fedcvr_ray.training.model import LocalPlan, build_model
from fedcvr_ray.training.modules import inspection
from fedcvr_ray.training.program import Function

TEMPLATE = """
import random
F = nn.functional

class Net(nn.Module):
    def __init__(self, n):
        super().__init__()
        self.body, self.head = nn.Linear(n, n), nn.Linear(n, 1)
        {setup}

    def forward(self, x, unused=None):
        h = self.body(x)
        {forward}
"""


@pytest.fixture
def code(user_code):
    return lambda forward, setup="": user_code(TEMPLATE.format(setup=setup, forward=forward))


@pytest.mark.parametrize(
    "forward",
    [
        *(
            f"return self.head({each})"
            for each in [
                "F.relu(h)", "torch.relu(h)", "h.relu()", "F.relu(h, inplace=True) + h",
                "F.leaky_relu(h, 0.3)", "F.gelu(h, approximate='tanh')", "F.silu(h)",
                "F.elu(h, alpha=2.0)", "F.tanh(h)", "torch.sigmoid(h)", "F.softplus(h, beta=3)",
                "F.dropout(h, 0.2, self.training)", "F.dropout(h) if self.training else h",
                "torch.add(h, x)", "h.view(h.shape[0], -1)", "h.flatten(1).contiguous()",
            ]
        ),
        *(
            f"return self.head(h){each}"
            for each in [".squeeze()", ".squeeze(-1)", "[:, 0]", "[..., -1]", ".reshape(-1)"]
        ),
        "h += x; h.tanh_(); return torch.flatten(self.head(h))",
        "return F.linear(h, self.head.weight, self.head.bias).tanh()",
    ],
)  # fmt: skip
def test_the_usual_spellings_run_on_the_kernel(code, forward):
    model = build_model(Settings(mechanism="record", sigma=1.0), 13, code(forward), True)
    assert model.note.startswith("net.py:Net runs on the compiled kernel")


@pytest.mark.parametrize(
    ("forward", "setup", "obstacle"),
    [
        ("return self.head(self.a(h))", "self.a = nn.Mish()", "its layer a (Mish) uses `mish`"),
        ("return self.head(self.a(h))", "self.a = nn.BatchNorm1d(n)", "layer a (BatchNorm1d)"),
        ("return self.head(h * x)", "", "its forward uses `mul`"),
        ("return self.head(torch.add(h, x, alpha=2))", "", "uses `add`"),
        ("return self.head(h + 1)", "", "does not come from the rows"),
        ("return self.head(h[:, :1] + x)", "", "uses `getitem`"),
        ("return self.head(h if x.sum() < 1e9 else x)", "", "torch.fx cannot trace its forward"),
        ("return self.head(self.body(h))", "", "body.weight is used more than once"),
        ("return self.head(h)", "self.a = nn.Linear(2, 2)", "a.weight is not used"),
        ("return self.head(h)", "self.body.requires_grad_(False)", "frozen or computed"),
        ("return self.head(h)", "self.register_buffer('a', torch.ones(1))", "it has buffers"),
        ("return self.head(F.dropout(h))", "", "eval mode does more"),
        ("return self.head(h if self.training else h.relu())", "", "eval mode does more"),
        ("return self.head(h if random.random() < 0.999 else x)", "", "draws random numbers"),
        ("self.n += 1; return self.head(h if self.n < 999 else x)", "self.n = 0", "its own attr"),
        (
            "[each.data.clamp_(-9, 9) for each in self.parameters()]; return self.head(h)",
            "",
            "its own attributes or weights",
        ),
        (
            "return self.head(h)",
            "self.body.register_forward_hook(lambda _, x, y: y.clamp(-99, 99))",
            "its layer body (Linear) uses `clamp`",
        ),
        (
            "return self.head(h)",
            "self.body.weight.register_hook(lambda gradient: gradient.clamp(-9, 9))",
            "gradients differ from torch's",
        ),
        ("kept = h; h += x; return self.head(h + kept)", "", "logits differ from torch's"),
    ],
)
def test_any_other_module_is_told_why_it_is_slow(code, forward, setup, obstacle):
    model = build_model(Settings(clip=None), 13, code(forward, setup))
    assert model.trains_in_torch
    assert obstacle in model.note


def test_the_comparison_sees_a_wrong_function_and_a_wrong_norm(code):
    listed = inspection.list_operations

    def changed(**fields):
        def list_wrongly(*arguments):
            program = listed(*arguments)
            operations = tuple(each._replace(**fields) for each in program.operations)
            return program._replace(operations=operations)

        setup = f"self.head = nn.Linear(n, 1, bias=False)  # Each case is a new file: {fields}"
        given = code("return self.head(h.tanh())", setup)
        with mock.patch.object(inspection, "list_operations", list_wrongly):
            return build_model(Settings(clip=None), 13, given).note

    assert "logits differ" in changed(function=Function.SIGMOID)
    assert "norms differ" in changed(feeds_bias=True)


def test_the_papers_network_trains_as_the_built_in_one(user_code, make_rows, make_weights):
    layers = "nn.Linear(n, 64), *after, nn.Linear(64, 32), *after, nn.Linear(32, 1)"
    source = f"after = nn.ReLU(), nn.Dropout(0.3)\ndef Net(n): return nn.Sequential({layers})"
    built_in, own = (
        build_model(Settings(model="mlp-64-32"), 13, x) for x in (None, user_code(source))
    )

    def in_torchs_order(vector):
        return np.concatenate([each.ravel() for each in built_in.state_dict(vector).values()])

    weights, arguments = make_weights(built_in), (make_rows(13, 70), np.array([0]), 1)
    expected = built_in.trainer(LocalPlan(dropout=0.3)).train(weights, *arguments).updates[0]
    found = own.trainer(LocalPlan()).train(in_torchs_order(weights), *arguments).updates[0]
    assert np.array_equal(found, in_torchs_order(expected))


def test_a_worker_needs_no_torch(code, make_rows):
    model = build_model(Settings(), 13, code("return self.head(h.tanh())"))
    script = """
import pickle, sys
model, plan, rows = pickle.load(sys.stdin.buffer)
start = model.initial_weights(5)
update = model.trainer(plan).train(start, rows, rows.starts, 1).updates
print(model.logits(start + update, rows.features).sum(), start.sum(), "torch" in sys.modules)
"""
    sent = pickle.dumps((model.prepared_for(5), LocalPlan(), make_rows(13, 9)))
    _, total, imported = subprocess.check_output([sys.executable, "-c", script], input=sent).split()
    assert_allclose(float(total), model.initial_weights(5).sum(), rtol=1e-6)
    assert imported == b"False"


def test_a_run_tells_the_path_once(code, capsys):
    module = code("return self.head(h * h)").load()
    fedcvr_ray.run(model=module, rounds=1, local_steps=1, sigma=0)
    assert capsys.readouterr().err.count("Net runs on the torch trainer") == 1
