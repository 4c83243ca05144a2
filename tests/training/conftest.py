"""Made-up clients, and an independent trainer on torch's autograd and optimisers."""

import numpy as np
import pytest
import torch
from torch.nn.functional import binary_cross_entropy_with_logits

from fedcvr_ray.arrays import ClientRows
from fedcvr_ray.training.batches import seed_key, shuffled_batch
from fedcvr_ray.training.noise import Moment
from fedcvr_ray.usercode.definition import UserCode

GOLDEN = 0x9E3779B9


@pytest.fixture(scope="session", autouse=True)
def one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="session")
def make_rows():
    def make(features, *sizes, seed=0):
        generator, total = np.random.default_rng(seed), sum(sizes) + 3
        values = generator.normal(size=(total, features)).astype(np.float32)
        labels = (values[:, 0] + generator.normal(size=total) > 0).astype(np.float32)
        sizes = np.array(sizes, np.int64)
        starts = np.cumsum(sizes) - sizes
        return ClientRows(values, labels, generator.permutation(total), starts, sizes)

    return make


@pytest.fixture(scope="session")
def make_weights():
    """Biases too are drawn, since zeros would hide a misplaced one."""

    def make(model, seed=0):
        jitter = np.random.default_rng(seed).normal(0, 0.05, model.size).astype(np.float32)
        jitter[model.trainable :] = 0
        return model.initial_weights(seed) + jitter

    return make


@pytest.fixture(scope="session")
def user_code(tmp_path_factory):
    def write(source):
        path = tmp_path_factory.mktemp("model") / "net.py"
        path.write_text(f"import torch\nfrom torch import nn\n{source}\n")
        return UserCode.from_reference(f"{path}:Net")

    return write


def split_mix(key, position):
    bits = (key + (position + 1) * 0x9E3779B97F4A7C15) % 2**64
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB % 2**64
    return bits ^ bits >> 31


def scramble(words):
    words = (words % 2**32).astype(np.uint32)
    words = (words ^ words >> 16) * np.uint32(0x7FEB352D)
    return ((words ^ words >> 15) * np.uint32(0x846CA68B)).astype(np.int64)


def dropout_mask(plan, moment, positions, layer, width):
    key = seed_key(plan.seed, "dropout")
    for part in (moment.client, moment.round_number, moment.step):
        key = split_mix(key, part)
    rows = scramble(key % 2**32 + positions * GOLDEN)
    words = scramble(rows[:, None] + layer * GOLDEN + np.arange(width))
    return torch.tensor((words >= int(plan.dropout * 2**32)) / (1 - plan.dropout))


class Autograd:
    """The built-in model in float64, on the kernel's batches and masks."""

    mask = staticmethod(dropout_mask)

    @staticmethod
    def logits(widths, flat, values, mask=lambda layer, width: 1):
        for layer, outputs in enumerate(widths[1:]):
            size = (widths[layer] + 1) * outputs
            matrix, flat = flat[:size].view(-1, outputs), flat[size:]
            values = values @ matrix[:-1] + matrix[-1]
            if len(flat):
                values = values.relu() * mask(layer, outputs)
        return values[:, 0]

    @classmethod
    def losses(cls, widths, plan, flat, rows, k, positions, moment):
        chosen = rows.index[rows.starts[k] + positions]
        features, labels = (torch.tensor(x[chosen]).double() for x in (rows.features, rows.labels))
        logits = cls.logits(
            widths, flat, features, lambda *at: cls.mask(plan, moment, positions, *at)
        )
        weight = torch.tensor(plan.positive_weight, dtype=torch.float64)
        return binary_cross_entropy_with_logits(logits, labels, pos_weight=weight, reduction="none")

    @classmethod
    def train(cls, widths, plan, weights, rows, k, client, round_number, correction=None, pull=0):
        """The update, the mean loss and the rows seen of the k-th client in `rows`."""
        start = torch.tensor(weights).double()
        flat, size, seen = start.clone().requires_grad_(), int(rows.sizes[k]), []
        optimiser = {"adam": torch.optim.Adam, "sgd": torch.optim.SGD}[plan.optimizer](
            [flat], plan.lr
        )
        steps = plan.local_steps or plan.local_epochs * -(-size // plan.batch_size)
        order, key = np.empty(size, np.int64), seed_key(plan.seed, "batches")
        for step in range(steps):
            moment = Moment(round_number, client, step)
            at, count = shuffled_batch(order, size, plan.batch_size, steps, key, moment)
            losses = cls.losses(widths, plan, flat, rows, k, order[at : at + count], moment)
            objective = losses.mean() + pull / 2 * (flat - start).square().sum()
            if correction is not None:
                objective = objective + flat @ torch.tensor(correction).double()
            optimiser.zero_grad()
            objective.backward()
            optimiser.step()
            seen += losses.tolist()
        return (flat - start).detach().numpy(), np.mean(seen), len(seen)


@pytest.fixture(scope="session")
def autograd():
    return Autograd
