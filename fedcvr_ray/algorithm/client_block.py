"""A range of one run's clients: their rows, their state, and the sums of their work."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from fedcvr_ray.algorithm.exact_sum import add_clients, add_training, add_updates
from fedcvr_ray.algorithm.messages import SUM_UNIT, Counts, Reply, Request, Singles
from fedcvr_ray.algorithm.opening import opening_rows, opening_run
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


class Chunk:
    """Clients who are trained in one call, and all about them that no round changes."""

    def __init__(self, block: "ClientBlock", ids: Integers) -> None:
        run, positions = block.run, ids - block.start
        self.ids, self.sizes = read_only(ids), read_only(run.layout.sizes[ids])
        self.rows = block.rows(positions)
        adjacent = positions[-1] - positions[0] < len(ids)
        self.place = slice(positions[0], positions[-1] + 1) if adjacent else positions
        """Where their state lies in the block's."""
        self.private = run.mechanism.private_steps(ids, self.sizes)
        self.steps = read_only(
            self.private.steps if self.private else run.plan.steps(self.rows.by_row().sizes)
        )
        self.weights = run.mechanism.weighting.of(self.sizes)
        self.factors = self.weights / _unit_weight(run)
        """Each update's factor in the exact sum."""


class ClientBlock:
    """The clients `start` to `stop`. `state` is theirs from a checkpoint, if the run resumes."""

    def __init__(
        self,
        run: Run,
        start: int,
        stop: int,
        rows: ClientRows | RowSource,
        state: Leaves | None = None,
    ) -> None:
        self.run, self.start, self.stop = run, start, stop
        self.rows = rows.of if isinstance(rows, ClientRows) else rows
        self._stored = isinstance(rows, ClientRows)
        self._all_chunks: list[Chunk] = []
        self.strategy, self.trainer = run.build_strategy(), run.model.trainer(run.plan)
        self.state = self._first_state(run.first_weights)
        for ours, saved in zip(self.state, state or (), strict=state is not None):
            ours[:] = saved
        self._chunk_size = max(1, CHUNK_BYTES // (4 * run.model.size))

    def _first_state(self, weights: Callable[[], Floats]) -> Leaves:
        keeps = "client_init" in self.strategy.hooks
        return self.strategy.client_init(weights(), self.stop - self.start) if keeps else []

    def for_round(self, request: Request) -> "ClientBlock":
        """This block or, in the opening round, the same clients with nothing but their labels."""
        if request.round_number == 0:
            run, rows = self.run, self.rows
            return ClientBlock(
                opening_run(run), self.start, self.stop, lambda at: opening_rows(run, rows(at))
            )
        if request.round_number == 1 and self.run.opening:  # The first weights are only known now.
            self.state = self._first_state(lambda: request.weights)
        return self

    def new_sums(self, request: Request) -> "Sums":
        return Sums(self, request.round_number)

    def chunks(self, request: Request) -> Iterable[Chunk]:
        """The block's clients among those asked, a few at a time."""
        first, last = request.clients.searchsorted((self.start, self.stop))
        asked, size = request.clients[first:last], self._chunk_size
        chunks = (Chunk(self, asked[at : at + size]) for at in range(0, len(asked), size))
        if not self._stored or len(asked) < self.stop - self.start:
            return chunks
        # When everyone takes part, each round has the same chunks, so they are made once.
        self._all_chunks = self._all_chunks or list(chunks)
        return self._all_chunks

    def clients(self, chunk: Chunk, request: Request, sums: "Sums") -> Clients:
        """What the strategy gets to work with."""
        training = _Training(self, chunk, request.round_number, sums.counts)
        return Clients(training, self.run.model.size, request.broadcast)

    def state_of(self, chunk: Chunk) -> Leaves:
        return [leaf[chunk.place] for leaf in self.state]

    def keep_state(self, chunk: Chunk, state: Leaves) -> None:
        if not isinstance(chunk.place, slice):  # A slice gave views, which changed in place.
            for leaf, own in zip(self.state, state, strict=True):
                leaf[chunk.place] = own

    def personal_weights(self, weights: Floats) -> Floats:
        return self.strategy.personal(weights, self.state, self.stop - self.start)


class _Training:
    """See `LocalTraining`. Under DP-SGD it holds a strategy to what the guarantee assumed."""

    def __init__(
        self, block: ClientBlock, chunk: Chunk, round_number: int, counts: Doubles
    ) -> None:
        self._block, self._counts, plan = block, counts, block.run.plan
        self._rows, self._private = chunk.rows, chunk.private
        self.ids, self.sizes, self.steps = chunk.ids, chunk.sizes, chunk.steps
        self.round, self.lr = round_number, plan.lr
        self.optimizer, self.seed = plan.optimizer, plan.seed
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

    def __init__(self, block: ClientBlock, round_number: int) -> None:
        self._round = round_number
        self._block, size, hooks = block, block.run.model.size, block.strategy.hooks
        self.counts = np.zeros(len(Counts._fields))
        self._update, self._magnitude = np.zeros(size), 0.0
        self._reweighted = np.zeros(size) if "reweight" in hooks else None
        self._has_rule = "aggregate" in hooks
        self._singles: list[Singles] = []

    def add(self, chunk: Chunk, sent: dict[str, Any], updates: Floats, clipped: int) -> None:
        add_clients(self.counts, chunk.weights, clipped)
        if not self._has_rule:
            self._magnitude += add_updates(self._update, updates, chunk.factors)
        if self._reweighted is not None:
            second = self._block.strategy.reweight(chunk.weights.astype(float), chunk.steps)
            add_updates(self._reweighted, updates, second / _unit_weight(self._block.run))
        if sent.keys() != set(self._block.run.traits.sends):
            raise _untried(self._block, self._round, "sends other values")
        if self._has_rule or sent:
            own = updates if self._has_rule else None
            self._singles.append(Singles(chunk.ids, own, sent))

    def reply(self) -> Reply:
        return Reply(
            update=self._update,
            reweighted=0.0 if self._reweighted is None else self._reweighted,
            magnitude=self._magnitude,
            counts=self.counts,
            singles=tuple(self._singles),
        )


def _unit_weight(run: Run) -> float:
    return run.mechanism.expected_weight * SUM_UNIT


def _untried(block: ClientBlock, round_number: int, action: str) -> FedCVRError:
    return FedCVRError(
        f"{block.strategy.label}: in round {round_number} it {action}, unlike in the first two "
        "rounds, by which its privacy was judged. Make it do so from the first round."
    )
