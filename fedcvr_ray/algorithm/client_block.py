"""A range of one run's clients: their rows, their state, and the sums of their work."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from fedcvr_ray.algorithm.exact_sum import add_clients, add_training, add_updates
from fedcvr_ray.algorithm.messages import SUM_UNIT, Counts, Reply, Request, Singles
from fedcvr_ray.algorithm.run import Run
from fedcvr_ray.arrays import ClientRows, Doubles, Floats, Integers
from fedcvr_ray.errors import FedCVRError
from fedcvr_ray.privacy.clipping import input_weights
from fedcvr_ray.strategies.clients import Clients
from fedcvr_ray.strategies.state import Leaves, read_only
from fedcvr_ray.strategies.traits import Use
from fedcvr_ray.streams import derive_key

CHUNK_BYTES = 512 * 1024
"""Updates are made and summed in chunks that stay in a core's own cache."""

RowSource = Callable[[Integers], ClientRows]
"""The rows of some clients of a block, given by their positions in it."""


def bounded(run: Run, rows: ClientRows) -> ClientRows:
    """The rows with their weights under `bound = "inputs"`."""
    if run.settings.bound != "inputs":
        return rows
    return replace(rows, weights=input_weights(rows, run.mechanism.input_bound))


class ClientBlock:
    """The clients `start` to `stop`. `state` is theirs from a checkpoint, if the run resumes."""

    def __init__(
        self, run: Run, start: int, stop: int, rows: RowSource, state: Leaves | None = None
    ) -> None:
        self.run, self.start, self.stop, self.rows = run, start, stop, rows
        self.strategy, self.trainer = run.build_strategy(), run.model.trainer(run.plan)
        self.sizes = run.layout.sizes
        self.state = self._first_state(run.first_weights)
        for ours, saved in zip(self.state, state or (), strict=state is not None):
            ours[:] = saved
        self._chunk = max(1, CHUNK_BYTES // (4 * run.model.size))

    def _first_state(self, weights: Callable[[], Floats]) -> Leaves:
        keeps = "client_init" in self.strategy.hooks
        return self.strategy.client_init(weights(), self.stop - self.start) if keeps else []

    def for_round(self, request: Request) -> "ClientBlock":
        """This block or, in the opening round, the same clients with nothing but their labels."""
        if request.round_number == 0:
            return ClientBlock(self.run.opening_run(), self.start, self.stop, self._labels_only)
        if request.round_number == 1 and self.run.opening:  # The first weights are only known now.
            self.state = self._first_state(lambda: request.weights)
        return self

    def _labels_only(self, positions: Integers) -> ClientRows:
        rows = self.rows(positions)
        rows = replace(rows, features=np.zeros((len(rows.labels), 1), np.float32), weights=None)
        # Under DP-SGD a patient's visits are summed, so they are weighted to make a mean.
        return (
            replace(rows, weights=input_weights(rows, 1.0))
            if self.run.mechanism.by_patient
            else rows
        )

    def new_sums(self) -> "Sums":
        return Sums(self)

    def chunks(self, request: Request, sums: "Sums") -> Iterator[tuple[Clients, Leaves]]:
        """The block's clients among those asked, with their state, whose changes are kept."""
        first, last = request.clients.searchsorted((self.start, self.stop))
        for at in range(first, last, self._chunk):
            ids = request.clients[at : min(at + self._chunk, last)]
            positions = ids - self.start
            training = _Training(self, ids, self.rows(positions), request.round_number, sums.counts)
            clients = Clients(training, self.run.model.size, request.broadcast)
            if positions[-1] - positions[0] < len(
                ids
            ):  # A slice is a view, which saves two copies.
                yield clients, [leaf[positions[0] : positions[-1] + 1] for leaf in self.state]
            else:
                state = [leaf[positions] for leaf in self.state]
                yield clients, state
                for leaf, own in zip(self.state, state, strict=True):
                    leaf[positions] = own

    def personal_weights(self, weights: Floats) -> Floats:
        return self.strategy.personal(weights, self.state, self.stop - self.start)


class _Training:
    """See `LocalTraining`. Under DP-SGD it holds a strategy to what the guarantee assumed."""

    def __init__(
        self,
        block: ClientBlock,
        ids: Integers,
        rows: ClientRows,
        round_number: int,
        counts: Doubles,
    ) -> None:
        self._block, self._rows, self._counts, plan = block, rows, counts, block.run.plan
        self.ids, self.sizes, self.round = read_only(ids), read_only(block.sizes[ids]), round_number
        self.lr, self.optimizer, self.seed = plan.lr, plan.optimizer, plan.seed
        self._private = private = block.run.mechanism.private_steps(ids, self.sizes)
        self.steps = plan.steps(rows.by_row().sizes) if private is None else private.steps
        self._passes = 0
        self._losses: Doubles | None = None

    def train(
        self, starts: Floats, linear: Floats | None, pulls: Doubles | None, lr: float | None
    ) -> Floats:
        private = self._private
        if private and self._passes:
            if self._passes >= self._block.run.traits.passes:
                raise self._untried("trains more often")
            private = replace(private, key=derive_key(private.key, "pass", self._passes))
        results = self._block.trainer.train(
            starts, self._rows, self.ids, self.round, linear, private, pulls, lr
        )
        self._passes, self._losses = self._passes + 1, results.losses
        add_training(
            self._counts, self.sizes, results.losses, self.steps, results.seen, results.clipped
        )
        return results.updates

    def losses(self) -> Doubles:
        if self._private and Use.LOSSES not in self._block.run.traits.uses:
            raise self._untried("reads the losses")
        if self._losses is None:
            raise ValueError("there are no losses until clients.train() has been called")
        return self._losses

    def _untried(self, action: str) -> FedCVRError:
        return _untried(self._block, self.round, action)


class Sums:
    """A block's reply to one request, as it is added up."""

    def __init__(self, block: ClientBlock) -> None:
        self._block, size, hooks = block, block.run.model.size, block.strategy.hooks
        self.counts = np.zeros(len(Counts._fields))
        self._update, self._magnitude = np.zeros(size), 0.0
        self._reweighted = np.zeros(size) if "reweight" in hooks else None
        self._has_rule = "aggregate" in hooks
        self._singles: list[Singles] = []

    def add(self, clients: Clients, updates: Floats, clipped: int) -> None:
        run = self._block.run
        weights = run.mechanism.weighting.of(clients.sizes)
        add_clients(self.counts, weights, clipped)
        factors = weights / (run.mechanism.expected_weight * SUM_UNIT)
        if not self._has_rule:
            self._magnitude += add_updates(self._update, updates, factors)
        if self._reweighted is not None:
            second = self._block.strategy.reweight(factors, clients.steps)
            add_updates(self._reweighted, updates, second)
        if clients.sent.keys() != set(run.traits.sends):
            raise _untried(self._block, clients.round, "sends other values")
        if self._has_rule or clients.sent:
            own = updates if self._has_rule else None
            self._singles.append(Singles(clients.ids, own, clients.sent))

    def reply(self) -> Reply:
        return Reply(
            update=self._update,
            reweighted=0.0 if self._reweighted is None else self._reweighted,
            magnitude=self._magnitude,
            counts=self.counts,
            singles=tuple(self._singles),
        )


def _untried(block: ClientBlock, round_number: int, action: str) -> FedCVRError:
    return FedCVRError(
        f"{block.strategy.label}: in round {round_number} it {action}, unlike in the first two "
        "rounds, by which its privacy was judged. Make it do so from the first round."
    )
