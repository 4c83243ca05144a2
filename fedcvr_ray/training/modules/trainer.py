"""The trainer of a user's module. It takes the same batches and noise as the kernel."""

from collections.abc import Callable, Iterator
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.optim.adam import adam

from fedcvr_ray.arrays import ClientRows, Doubles, Floats, Integers, spans
from fedcvr_ray.streams import derive_key
from fedcvr_ray.training.batches import seed_key, shuffled_batch
from fedcvr_ray.training.modules.gradients import Batch, RowGradients, mean_gradient
from fedcvr_ray.training.modules.network import Network
from fedcvr_ray.training.noise import WORDS, Moment, add_gaussian, poisson_batch, step_keys
from fedcvr_ray.training.plan import BETA1, BETA2, EPSILON, LocalPlan, LocalResults, PrivateSteps
from fedcvr_ray.training.torch_state import isolated, reseed

Gather = Callable[[Integers], Batch]
Steps = Iterator[tuple[float, int, int]]
"""Each item leaves a gradient in the network, and gives its summed loss, rows clipped and rows."""


class TorchTrainer:
    """See `Trainer`."""

    def __init__(self, build: Callable[[], Network], plan: LocalPlan) -> None:
        self._build, self._plan = build, plan
        self._order_key = seed_key(plan.seed, "batches")

    @cached_property
    def _plain(self) -> Network:
        return self._build()

    @cached_property
    def _by_row(self) -> RowGradients:
        return RowGradients(self._build())

    def train(
        self,
        weights: Floats,
        rows: ClientRows,
        clients: Integers,
        round_number: int,
        linear: Floats | None = None,
        private: PrivateSteps | None = None,
        pulls: Doubles | None = None,
        lr: float | None = None,
        runs: Integers | None = None,
        steps: Integers | None = None,
    ) -> LocalResults:
        if runs is not None:
            (weights,) = weights  # Runs on torch are never stacked.
        updates, tallies = (
            np.empty((len(clients), weights.shape[-1]), np.float32),
            np.zeros((len(clients), 3)),
        )
        if private is None:
            rows = rows.by_row()
        counts = self._plan.steps(rows.sizes) if steps is None else steps
        with isolated():
            network = self._plain if private is None else self._by_row.network
            for k, client in enumerate(clients.tolist()):
                size, first = int(rows.sizes[k]), Moment(int(round_number), client, 0)
                gather = self._gatherer(rows, int(rows.starts[k]))
                if private is None:
                    taken = self._plain_steps(gather, size, first, int(counts[k]))
                else:
                    taken = self._private_steps(gather, size, first, private, k)
                with network.code.user_errors():
                    network.load(weights[k] if weights.ndim > 1 else weights)
                    start = network.flatten()
                    if size or private is None:
                        own = None if linear is None else linear[k]
                        pull = 0.0 if pulls is None else float(pulls[k])
                        rate = self._plan.lr if lr is None else float(lr)
                        tallies[k] = self._descend(network, taken, own, pull, rate)
                    with np.errstate(all="ignore"):
                        np.subtract(network.flatten(), start, out=updates[k])
        clipped, seen = tallies.T[1:].astype(np.int64, order="C")
        return LocalResults(updates, tallies[:, 0] / np.maximum(seen, 1), clipped, seen)

    def _gatherer(self, rows: ClientRows, start: int) -> Gather:
        weight = self._plan.positive_weight
        positive_weight = None if weight == 1 else _tensor(weight)

        def gather(positions: Integers) -> Batch:
            places, patients = start + positions, None
            if rows.visits is not None:
                places, counts = spans(rows.visits[places], rows.visits[places + 1])
                counts = counts[counts > 0]
                patients = torch.from_numpy(np.repeat(np.arange(len(counts)), counts))
            chosen = rows.index[places]
            features, labels = _tensor(rows.features[chosen]), _tensor(rows.labels[chosen])
            weights = None if rows.weights is None else _tensor(rows.weights[chosen])
            return Batch(
                features, labels, positive_weight, patients, self._plan.loss_table, weights
            )

        return gather

    def _plain_steps(self, gather: Gather, size: int, first: Moment, steps: int) -> Steps:
        plan, order = self._plan, np.empty(size, np.int64)
        _seed_module(plan.seed, first)
        for step in range(steps):
            moment = first._replace(step=step)
            at, count = shuffled_batch(order, size, plan.batch_size, steps, self._order_key, moment)
            yield mean_gradient(self._plain, gather(order[at : at + count])), 0, count

    def _private_steps(
        self, gather: Gather, size: int, first: Moment, private: PrivateSteps, k: int
    ) -> Steps:
        order, scratch = np.empty(size, np.int64), np.empty(WORDS, np.uint32)
        batch_key, noise_key = step_keys(private.keys[0])
        rate, gradient = float(private.rates[k]), self._by_row.network.gradient
        scale = 1 / (rate * size)
        deviation = float(private.sigmas[k] * private.clip * scale)
        for step in range(private.steps[k]):
            moment = first._replace(step=step)
            # torch deals dropout masks by place in the batch, so they must be as secret as it is.
            _seed_module(private.keys[0], moment)
            count = poisson_batch(order, size, rate, batch_key, moment, scratch)
            batch = gather(order[:count])
            total, loss, clipped = self._by_row.clipped_sum(batch, private.clip)
            torch.mul(total, scale, out=gradient)
            add_gaussian(gradient.numpy(), deviation, noise_key, moment)
            yield loss, clipped, count if batch.patients is None else len(batch.patients.unique())

    def _descend(
        self, network: Network, steps: Steps, linear: Floats | None, pull: float, lr: float
    ) -> list[float]:
        """A fresh optimiser takes each step on the whole flat vector. Returns the steps' totals."""
        plan, weights, gradient = self._plan, network.weights, network.gradient
        start, taken = weights.clone(), _tensor(0.0)
        means, squares = torch.zeros_like(weights), torch.zeros_like(weights)
        addend = None if linear is None else _tensor(linear[: network.trainable])
        totals = [0.0, 0.0, 0.0]
        for tally in steps:
            totals = [total + part for total, part in zip(totals, tally, strict=True)]
            if addend is not None:
                gradient.add_(addend)
            if pull:
                gradient.add_(weights - start, alpha=pull)
            if plan.optimizer == "adam":
                adam(
                    [weights], [gradient], [means], [squares], [], [taken], fused=True,
                    lr=lr, beta1=BETA1, beta2=BETA2, eps=EPSILON,
                    amsgrad=False, weight_decay=0.0, maximize=False,
                )  # fmt: skip
            elif plan.momentum:
                weights.sub_(means.mul_(plan.momentum).add_(gradient) * lr)
            else:
                weights.sub_(gradient * lr)
        return totals


def _tensor(values: Floats | float) -> Tensor:
    """A copy in torch's own memory: BLAS may round differently at another alignment."""
    return torch.from_numpy(np.array(values, np.float32)).clone()


def _seed_module(key: bytes | int, moment: Moment) -> None:
    reseed(int.from_bytes(derive_key(key, "module", *moment)[:8], "little"))
