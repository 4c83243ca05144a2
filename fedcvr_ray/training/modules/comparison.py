"""Checks the kernel against torch on a user's module, before the kernel is trusted with it."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from fedcvr_ray.arrays import ClientRows, Floats
from fedcvr_ray.training.kernel.scoring import logits
from fedcvr_ray.training.kernel.trainer import KernelTrainer
from fedcvr_ray.training.modules.gradients import Batch, mean_gradient
from fedcvr_ray.training.modules.listing import Unsupported
from fedcvr_ray.training.modules.network import Network
from fedcvr_ray.training.plan import LocalPlan, PrivateSteps
from fedcvr_ray.training.program import Program

_ROW_WEIGHT = 1e4
"""It makes the gradients large, so that a hook which caps them shows, as no trace would show it."""
_TOLERANCE = 1e-3


def compare(program: Program, network: Network, batch: Batch) -> None:
    """Compares the logits, the gradient, and the gradient with each row's norm made the same."""
    network.reset()
    network.module.eval()
    count, weights, features = len(batch.labels), network.flatten(), batch.features.numpy()
    expected = network.logits(batch.features.clone()).detach().numpy().T
    _require_equal("logits", logits(program, weights[None], features)[0], expected)

    factors = torch.full((count,), _ROW_WEIGHT)
    by_row = np.stack([_gradient(network, batch, factors, row) for row in range(count)])
    norms = np.linalg.norm(by_row, axis=1, keepdims=True)
    clip = float(norms.max()) / 100
    clipped = by_row * (clip / np.maximum(norms, clip))

    steady = tuple(each._replace(dropout=0.0) for each in program.operations)
    plan = LocalPlan("sgd", local_steps=1, batch_size=count)
    trainer = KernelTrainer(program._replace(operations=steady), plan)
    client, one = np.zeros(1, np.int64), np.ones(1, np.int64)
    rows = ClientRows(features, batch.labels.numpy(), np.arange(count), client, one * count)
    rows = replace(rows, weights=factors.numpy())
    private = PrivateSteps((b"",), clip, sigmas=np.zeros(1), rates=np.ones(1), steps=one)
    for name, steps, parts in (("gradients", None, by_row), ("rows' norms", private, clipped)):
        update = trainer.train(weights, rows, client, 1, private=steps, lr=1.0).updates[0]
        _require_equal(name, -update, parts.mean(0))


def _gradient(network: Network, batch: Batch, factors: Tensor, row: int) -> Floats:
    one = slice(row, row + 1)
    mean_gradient(
        network, Batch(batch.features[one].clone(), batch.labels[one], weights=factors[one])
    )
    return network.gradient.numpy().copy()


def _require_equal(name: str, found: Floats, expected: Floats) -> None:
    if not np.allclose(found, expected, 0, _TOLERANCE * np.abs(expected).max()):
        raise Unsupported(f"the kernel's {name} differ from torch's on made-up rows")
