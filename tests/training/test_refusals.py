import numpy as np
import pytest

from fedcvr_ray.errors import InputError
from fedcvr_ray.settings import Settings
from fedcvr_ray.training.model import LocalPlan, PrivateSteps, build_model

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
        ("return self.head(self.body(x).sin_())", "", "Opacus cannot.*line 11"),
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


@pytest.mark.parametrize(
    ("forward", "setup", "reason", "mended_forward", "mended_setup"),
    [
        *(
            (
                "return self.head(self.cell(x[:, None])[0][:, -1])",
                f"self.cell = nn.{kind}(n, n, batch_first=True)",
                rf"its layer cell \({kind}\) with opacus.layers.DP{kind}",
                None,
                f"self.cell = layers.DP{kind}(n, n, batch_first=True)",
            )
            for kind in ("LSTM", "GRU", "RNN")
        ),
        (
            "x = torch.stack([x, x * x], 1); return self.head(self.mix(x, x, x)[0].mean(1))",
            "self.mix = nn.MultiheadAttention(n, 1, batch_first=True)",
            r"its layer mix \(MultiheadAttention\) with opacus.layers.DPMultiheadAttention",
            None,
            "self.mix = layers.DPMultiheadAttention(n, 1, batch_first=True)",
        ),
        (
            "return self.head(self.bag((x > 0).long()))",
            "self.bag = nn.EmbeddingBag(2, n)",
            r"its layer bag \(EmbeddingBag\) with nn.Embedding",
            "return self.head(self.bag((x > 0).long()).mean(1))",
            "self.bag = nn.Embedding(2, n)",
        ),
        (
            "return self.head(nn.functional.dropout(x * self.gain, 0.2, self.training))",
            "self.gain = nn.Parameter(torch.ones(n))",
            "Move the parameter gain into a small module",
            "return self.head(nn.functional.dropout(self.scale(x), 0.2, self.training))",
            "self.scale = type('Scale', (nn.Module,), {'forward': lambda own, x: x * own.gain})(); "
            "self.scale.gain = nn.Parameter(torch.ones(n))",
        ),
        *(
            (
                "return self.head(self.body(x))",
                f"nn.utils.{function}(self.body)",
                "the spectral norm of its layer body .* use nn.utils.parametrizations.weight_norm",
                None,
                "nn.utils.parametrizations.weight_norm(self.body)",
            )
            for function in ("parametrizations.spectral_norm", "spectral_norm")
        ),
    ],
)
def test_a_refusal_under_record_names_a_replacement_that_trains(
    build, make_rows, forward, setup, reason, mended_forward, mended_setup
):
    with pytest.raises(InputError, match=reason):
        build(forward, setup, "record")
    model = build(mended_forward or forward, f"from opacus import layers; {mended_setup}", "record")
    private = PrivateSteps((b"key",), 1.0, np.zeros(1), np.ones(1), np.ones(1, int))
    weights, trainer = model.initial_weights(0), model.trainer(LocalPlan("sgd", 1.0))
    results = trainer.train(weights, make_rows(13, 9), np.array([0]), 1, None, private)
    assert 0 < np.linalg.norm(results.updates) <= 1


def test_an_error_during_training_shows_the_users_line(build, make_rows):
    model = build("assert len(x) != 9, 'nine'; return self.head(x)")
    trainer = model.trainer(LocalPlan())
    with pytest.raises(InputError, match=r"net\.py, line 11: .*AssertionError: nine"):
        trainer.train(model.initial_weights(0), make_rows(13, 9), np.array([0]), 1)
