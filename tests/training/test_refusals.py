import numpy as np
import pytest

from fedcvr_ray.errors import InputError
from fedcvr_ray.settings import Settings
from fedcvr_ray.training.model import LocalPlan, build_model

TEMPLATE = """
class Net(nn.Module):
    def __init__(self, n):
        super().__init__()
        self.body, self.head = nn.Linear(n, n), nn.Linear(n, 1)
        {setup}

    def forward(self, x):
        {forward}
"""
MECHANISMS = [None, "local", "central", "record"]


@pytest.fixture
def build(user_code):
    def build(forward, setup="", mechanism=None):
        settings = Settings(mechanism=mechanism, sigma=1.0) if mechanism else Settings(clip=None)
        code = user_code(TEMPLATE.format(setup=setup, forward=forward))
        return build_model(settings, 13, code, by_patient=mechanism == "record")

    return build


@pytest.mark.parametrize(
    ("forward", "setup", "reason"),
    [
        ("return self.head(x).sigmoid()", "", "ends in a sigmoid"),
        (
            "return self.last(self.head(x)).squeeze(1)",
            "self.last = nn.Sigmoid()",
            "ends in a sigmoid",
        ),
        ("y = self.head(x); return y if self.training else y.sigmoid()", "", "ends in a sigmoid"),
        ("return self.body(x).softmax(1)[:, 1]", "", "ends in a softmax"),
        ("return self.body(x)", "", r"shape \[7, 13\] for 7 rows"),
        ("return self.head(x).T", "", r"shape \[1, 7\]"),
        ("return self.head(x), x", "", "returns a tuple"),
        ("return self.head(x).detach()", "", "no gradient leads"),
        ("return self.head(x)", "self.requires_grad_(False)", "no parameters to train"),
        ("return self.head(x - x.mean(0))", "", "even in eval mode"),
        ("return self.head(x) / len(x)", "", "even in eval mode"),
        ("self.head.bias.data = self.head.bias.data / 2; return self.head(x)", "", "replaces a"),
        (
            "self.seen.append(1); return self.head(x * (len(self.seen) if self.training else 1))",
            "self.seen = []",
            "not repeat",
        ),
        ("return self.head(x[:, :5])", "", r"net.py, line 11: `return self.head.*RuntimeError"),
        ("return self.head(x)", "1 / 0", "net.py, line 8: `1 / 0`: ZeroDivisionError"),
    ],
)
def test_a_module_that_cannot_be_trained_is_refused(build, forward, setup, reason):
    with pytest.raises(InputError, match=reason):
        build(forward, setup)


def test_what_is_no_module_is_refused(user_code):
    with pytest.raises(InputError, match="gives a list"):
        build_model(Settings(), 13, user_code("def Net(features): return []"))


@pytest.mark.parametrize("mechanism", MECHANISMS)
def test_a_sigmoid_inside_is_allowed(build, mechanism):
    assert build("return self.head(self.body(x).sigmoid())", "", mechanism).size == 196


@pytest.mark.parametrize("mechanism", MECHANISMS[1:])
@pytest.mark.parametrize(
    ("forward", "setup"),
    [
        ("return self.head(self.norm(x))", "self.norm = nn.BatchNorm1d(n)"),
        ("self.top = x.max(); return self.head(x)", "self.register_buffer('top', torch.zeros(()))"),
    ],
)
def test_a_buffer_that_changes_is_refused_under_privacy(build, forward, setup, mechanism):
    build(forward, setup)
    with pytest.raises(InputError, match=f"changes in training.*mechanism = {mechanism}"):
        build(forward, setup, mechanism)


@pytest.mark.parametrize(
    ("forward", "setup", "reason"),
    [
        ("return self.head(x - x.mean(0) * self.training)", "self.head.weight.data *= 0", "mixes"),
        ("return self.head(x + x.roll(2, 0) * self.training)", "", "mixes the rows"),
        ("return x @ self.head.weight.T", "", "do not add up"),
        ("return self.head(self.body(x).relu_())", "", "Opacus cannot.*line 11"),
        (
            "return self.head(self.each(x.reshape(-1, 1)).view_as(x))",
            "self.each = nn.Linear(1, 1)",
            "Opacus cannot",
        ),
    ],
)
def test_record_refuses_what_has_no_gradient_for_each_row(build, forward, setup, reason):
    build(forward, setup, "central")
    with pytest.raises(InputError, match=reason):
        build(forward, setup, "record")


def test_an_error_during_training_shows_the_users_line(build, make_rows):
    model = build("assert len(x) != 9, 'nine'; return self.head(x)")
    trainer = model.trainer(LocalPlan())
    with pytest.raises(InputError, match=r"net\.py, line 11: .*AssertionError: nine"):
        trainer.train(model.initial_weights(0), make_rows(13, 9), np.array([0]), 1)
