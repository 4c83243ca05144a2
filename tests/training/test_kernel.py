from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from opacus import GradSampleModule
from opacus.optimizers import DPOptimizer
from scipy import stats
from torch import nn

from fedcvr_ray.arrays import ClientRows
from fedcvr_ray.errors import InputError
from fedcvr_ray.settings import Settings
from fedcvr_ray.training.dense import DenseModel
from fedcvr_ray.training.kernel.local_training import train_clients
from fedcvr_ray.training.model import LocalPlan, PrivateSteps, build_model
from fedcvr_ray.training.noise import Moment

MODEL = DenseModel((13, 64, 32, 1))
DESCENT = LocalPlan("sgd", lr=1.0)


def sequential(widths):
    layers = [
        each for pair in pairwise(widths) for each in (nn.Linear(*pair), nn.ReLU(), nn.Dropout(0))
    ]
    return nn.Sequential(*layers[:-2])


@pytest.mark.filterwarnings("ignore:.*backward hook")
@pytest.mark.parametrize("widths", [(13, 1), (13, 64, 32, 1), (7, 33, 17, 5, 1)], ids=str)
@pytest.mark.parametrize("size", [5, 130])
def test_the_clipped_sum_is_that_of_opacus(make_rows, make_weights, widths, size):
    model, rows = DenseModel(widths), make_rows(widths[0], size)
    weights, module = make_weights(model), sequential(widths)
    module.load_state_dict({k: torch.tensor(v) for k, v in model.state_dict(weights).items()})
    logits = GradSampleModule(module, loss_reduction="sum")(
        torch.tensor(rows.features[rows.index[:size]])
    )
    labels = torch.tensor(rows.labels[rows.index[:size], None])
    nn.BCEWithLogitsLoss(reduction="sum")(logits, labels).backward()
    norms = torch.cat([each.grad_sample.flatten(1) for each in module.parameters()], 1).norm(dim=1)
    clip = norms.quantile(0.4).item()
    DPOptimizer(
        torch.optim.SGD(module.parameters()),
        noise_multiplier=0,
        max_grad_norm=clip,
        expected_batch_size=size,
    ).clip_and_accumulate()

    private = PrivateSteps((b"key",), clip, np.zeros(1), np.ones(1), np.ones(1, int))
    plan = replace(DESCENT, lr=size)
    results = model.trainer(plan).train(weights, rows, np.array([0]), 1, None, private)
    found = model.state_dict(-results.updates[0])
    for name, parameter in module.named_parameters():
        assert_allclose(found[name], parameter.summed_grad.numpy(), rtol=1e-6, atol=1e-5)
    assert results.clipped[0] == (norms > clip).sum()


def test_an_empty_poisson_batch_is_still_a_noised_step(make_rows, make_weights):
    rows, rate, steps = make_rows(13, 10, 10, 10), 1e-6, np.array([1, 4, 4])
    private = PrivateSteps((b"key",), 2.0, np.array([1.5, 1.5, 0.5]), np.full(3, rate), steps)
    trainer, weights = MODEL.trainer(DESCENT), make_weights(MODEL)
    results = trainer.train(weights, rows, np.arange(3), 1, None, private)
    assert not results.seen.any()
    assert not results.losses.any()
    scores = results.updates / (private.sigmas * 2.0 * steps**0.5 / (rate * 10))[:, None]
    assert_allclose(scores.std(axis=1), 1, rtol=0.05)
    assert stats.kstest(scores.ravel(), "norm").pvalue > 0.001
    later = trainer.train(weights, rows, np.arange(3), 2, None, private).updates
    assert np.abs(np.corrcoef(scores, later) - np.eye(6)).max() < 0.08


@pytest.mark.parametrize("private", [False, True])
@pytest.mark.parametrize("cuts", [(0, 1, 2, 3, 4, 5, 6), (0, 4, 6), (0, 0, 1, 6)])
def test_results_do_not_depend_on_how_clients_are_grouped(make_rows, make_weights, cuts, private):
    rows, weights = make_rows(13, 200, 1, 33, 0, 97, 8), make_weights(MODEL)
    clients, trainer = np.arange(6) * 3, MODEL.trainer(LocalPlan(dropout=0.3))
    numbers = np.linspace(0.5, 1, 6), np.linspace(1, 0.2, 6), np.arange(1, 7)

    def train(part):
        own = replace(rows, starts=rows.starts[part], sizes=rows.sizes[part])
        steps = PrivateSteps((b"key",), 1.0, *(each[part] for each in numbers)) if private else None
        results = trainer.train(weights, own, clients[part], 2, None, steps, numbers[0][part])
        return np.column_stack([results.updates, results.losses, results.clipped, results.seen])

    backwards = [train(slice(*pair)) for pair in reversed(list(pairwise(cuts)))]
    assert_array_equal(np.vstack(backwards[::-1]), train(slice(None)))


def test_dropout_drops_its_share_afresh_for_each_row_unit_and_step(autograd):
    plan, moments = LocalPlan(dropout=0.3), [(1, 0, 0), (1, 0, 1), (1, 1, 0), (2, 0, 0)]
    masks = [
        autograd.mask(plan, Moment(*moment), np.arange(1000), layer, 64).numpy() == 0
        for moment in moments
        for layer in (0, 1)
    ]
    masks += [np.roll(masks[0], 1, axis) for axis in (0, 1)]
    flat = np.reshape(masks, (len(masks), -1))
    assert_allclose(flat.mean(axis=1), 0.3, atol=0.008)
    assert np.abs(np.corrcoef(flat) - np.eye(len(flat))).max() < 0.02


def test_inputs_of_any_layout_share_one_compiled_kernel(make_rows, make_weights):
    rows, weights, trainer = make_rows(13, 40, 9), make_weights(MODEL), MODEL.trainer(LocalPlan())
    expected = trainer.train(weights, rows, np.arange(2), 1).updates.copy()
    awkward = ClientRows(
        np.asfortranarray(rows.features, float),
        np.frombuffer(rows.labels.tobytes(), np.float32),
        np.repeat(rows.index, 2)[::2],
        rows.starts.astype(np.int32),
        rows.sizes.astype(np.uint8),
    )
    found = trainer.train(weights.astype(float), awkward, np.arange(2, dtype=np.int32), np.int32(1))
    assert_array_equal(found.updates, expected)
    assert len(train_clients.signatures) == 1


def test_a_wrong_shape_never_reaches_the_kernel(make_rows, make_weights):
    rows, weights, trainer = make_rows(13, 40, 9), make_weights(MODEL), MODEL.trainer(LocalPlan())
    given = {"weights": weights, "rows": rows, "clients": np.arange(2), "round_number": 1}
    for name, change in {
        "weights": {"weights": weights[1:]},
        "features": {"rows": make_rows(12, 40, 9)},
        "labels": {"rows": replace(rows, labels=rows.labels[:, None])},
        "starts": {"clients": np.arange(3)},
        "linear": {"linear": np.zeros((1, MODEL.size))},
        "rates": {"private": PrivateSteps((b"",), 1, np.ones(2), np.ones(1), np.ones(2, int))},
    }.items():
        with pytest.raises(ValueError, match=f"{name} has shape"):
            trainer.train(**given | change)


@pytest.mark.parametrize(("name", "widths"), [("logistic", (13, 1)), ("mlp-9-4", (13, 9, 4, 1))])
def test_torch_initialisation_is_that_of_linear_after_manual_seed(name, widths):
    model, before = build_model(Settings(model=name, init="torch"), 13), torch.get_rng_state()
    state = model.state_dict(model.initial_weights(43))
    assert torch.equal(torch.get_rng_state(), before)
    torch.manual_seed(43)
    for key, tensor in sequential(widths).state_dict().items():
        assert_array_equal(state[key], tensor.numpy())


def test_xavier_initialisation_is_uniform_with_zero_biases():
    for name, values in MODEL.state_dict(MODEL.initial_weights(42)).items():
        if name.endswith("bias"):
            assert not values.any()
        else:
            bound = (6 / sum(values.shape)) ** 0.5
            assert stats.kstest(values.ravel(), stats.uniform(-bound, 2 * bound).cdf).pvalue > 0.001


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("logistc", "Did you mean logistic"),
        ("mlp-0", "widths of 1 or more"),
        ("mlp-9999-9999", "the limit is"),
        ("mlp" + "-2" * 101, "at most 100"),
    ],
)
def test_an_impossible_model_is_refused(name, reason):
    with pytest.raises(InputError, match=reason):
        build_model(Settings(model=name), 13)
