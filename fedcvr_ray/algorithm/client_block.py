"""A range of a stack's clients: their rows, their state, and the sums of their work."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedcvr_ray.algorithm.attacks import poisoned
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
from fedcvr_ray.training.plan import PrivateSteps, Trainer

CHUNK_BYTES = 512 * 1024
"""Updates are made and summed in chunks that stay in a core's own cache."""

RowSource = Callable[[Integers], ClientRows]
"""The rows of some clients of a block, given by their positions in it."""


def bounded(run: Run, rows: ClientRows) -> ClientRows:
    """The rows with their weights under `bound = "inputs"`."""
    if run.settings.bound != "inputs":
        return rows
    return replace(rows, weights=input_weights(rows, run.mechanism.input_bound))


class Chunk(NamedTuple):
    """Clients who are trained in one call, and all about them that no round changes."""

    positions: Integers
    """Their places in the block, which holds one run's clients after another's."""
    runs: Integers
    ids: Integers
    sizes: Integers
    steps: Integers
    weights: Integers
    factors: Doubles
    """Each update's factor in the exact sum."""
    rows: ClientRows
    private: PrivateSteps | None

    def part(self, at: Integers) -> "Chunk":
        *arrays, _, _ = self
        private = self.private and self.private.of(at)
        return Chunk._make([*(read_only(each[at]) for each in arrays), self.rows.of(at), private])

    def taking(self, steps: Integers) -> "Chunk":
        private = self.private and replace(self.private, steps=steps)
        return self._replace(steps=read_only(steps), private=private)

    @property
    def place(self) -> slice | Integers:
        """Where their state lies in the block's."""
        first, last = self.positions[0], self.positions[-1]
        return slice(first, last + 1) if last - first < len(self.positions) else self.positions


class ClientBlock:
    """The clients `start` to `stop` of each run of a stack.

    `rows` has the first run's clients, then the second's. Only a lone run may have a `RowSource`,
    or a `state` from a checkpoint.
    """

    def __init__(
        self,
        runs: Sequence[Run],
        start: int,
        stop: int,
        rows: ClientRows | RowSource,
        state: Leaves | None = None,
    ) -> None:
        self.runs, self.start, self.stop = runs, start, stop
        self.run = run = runs[0]
        """It stands for the stack in all that `stack_key` holds equal."""
        self.rows: ClientRows | RowSource = (
            poisoned(run, np.arange(start, stop), rows)
            if isinstance(rows, ClientRows)
            else lambda positions: poisoned(run, start + positions, rows(positions))
        )
        self.strategy = run.build_strategy()
        self.trainer = run.model.trainer(*(each.plan for each in runs))
        self.state = self._first_state(run.first_weights)
        for ours, saved in zip(self.state, state or (), strict=state is not None):
            ours[:] = saved
        self._chunk_size = max(1, CHUNK_BYTES // (4 * run.model.size))
        if isinstance(self.rows, ClientRows):
            self._everyone = self._chunk(np.arange(len(self.rows.sizes)), self.rows)
        self._all_chunks: list[Chunk] = []

    def _first_state(self, weights: Callable[[], Floats]) -> Leaves:
        keeps = "client_init" in self.strategy.hooks
        return self.strategy.client_init(weights(), self.stop - self.start) if keeps else []

    def _chunk(self, positions: Integers, rows: ClientRows) -> Chunk:
        """`positions` must hold the same clients of every run."""
        runs, within = np.divmod(positions, self.stop - self.start)
        ids = self.start + within
        each = ids[: len(ids) // len(self.runs)]
        by_run = [run.layout.sizes[each] for run in self.runs]
        private = PrivateSteps.joined(
            [run.mechanism.private_steps(each, n) for run, n in zip(self.runs, by_run, strict=True)]
        )
        sizes = np.concatenate(by_run)
        steps = private.steps if private else self.run.plan.steps(rows.by_row().sizes)
        weights = self.run.mechanism.weighting.of(sizes)
        arrays = positions, runs, ids, sizes, steps, weights, weights / _unit_weight(self.run)
        return Chunk._make([*map(read_only, arrays), rows, private])

    def for_round(self, request: Request) -> "ClientBlock":
        """This block or, in the opening round, the same clients with nothing but their labels."""
        run, rows = self.run, self.rows
        if request.round_number == 0:
            labels: ClientRows | RowSource = (
                opening_rows(run, rows)
                if isinstance(rows, ClientRows)
                else lambda positions: opening_rows(run, rows(positions))
            )
            return ClientBlock(list(map(opening_run, self.runs)), self.start, self.stop, labels)
        if request.round_number == 1 and run.opening:  # The first weights are only known now.
            self.state = self._first_state(lambda: request.weights[0])
        return self

    def new_sums(self, request: Request) -> "Sums":
        return Sums(self, request.round_number)

    def chunks(self, request: Request) -> Iterable[Chunk]:
        """The block's clients among those asked, a few at a time."""
        chunks, schedule = self._asked(request), self.run.schedule
        if not schedule.stragglers:
            return chunks
        return (
            chunk.taking(schedule.steps_taken(request.round_number, chunk.ids, chunk.steps))
            for chunk in chunks
        )

    def _asked(self, request: Request) -> Iterable[Chunk]:
        if request.asked is None and self._all_chunks:
            return self._all_chunks
        positions, size, rows = self._positions(request.asked), self._chunk_size, self.rows
        parts = (positions[at : at + size] for at in range(0, len(positions), size))
        if not isinstance(rows, ClientRows):
            return (self._chunk(part, rows(part)) for part in parts)
        if request.asked is not None:
            return map(self._everyone.part, parts)
        # When everyone takes part, each round has the same chunks, so they are made once.
        self._all_chunks = list(map(self._everyone.part, parts))
        return self._all_chunks

    def _positions(self, asked: Integers | None) -> Integers:
        count = self.stop - self.start
        if asked is None:
            return np.arange(len(self.runs) * count)
        runs, ids = np.divmod(asked, self.run.layout.clients)
        positions: Integers = runs * count + (ids - self.start)
        return positions[(ids >= self.start) & (ids < self.stop)]

    def training(self, chunk: Chunk, request: Request, sums: "Sums") -> "Training":
        return Training(self, chunk, request, sums.counts)

    def state_of(self, chunk: Chunk) -> Leaves:
        return [leaf[chunk.place] for leaf in self.state]

    def keep_state(self, chunk: Chunk, state: Leaves) -> None:
        if state and not isinstance(chunk.place, slice):  # A slice's views changed in place.
            for leaf, own in zip(self.state, state, strict=True):
                leaf[chunk.positions] = own

    def personal_weights(self, weights: Floats, rounds_done: int | None = None) -> Floats:
        """Each client's own model, by default after the last round."""
        done = rounds_done or self.run.settings.rounds
        return self.strategy.personal(weights, self.state, self.stop - self.start, done)

    @cached_property
    def scorer(self) -> Trainer:
        """A trainer that sees each row once, without dropout, and does not move."""
        still = replace(self.run.plan, optimizer="sgd", lr=0.0, dropout=0.0)
        return self.run.model.trainer(replace(still, local_steps=1, batch_size=2**31))


class Training:
    """See `LocalTraining`. Under DP-SGD it holds a strategy to what the guarantee assumed."""

    def __init__(self, block: ClientBlock, chunk: Chunk, request: Request, counts: Doubles) -> None:
        self._block, self._chunk, self._counts, plan = block, chunk, counts, block.run.plan
        self._broadcast = request.broadcast
        self.ids, self.sizes, self.steps = chunk.ids, chunk.sizes, plan.plain_steps(chunk.steps)
        self.round, self.lr = request.round_number, plan.lr
        self.optimizer, self.seed = plan.optimizer, plan.seed
        self._passes = 0
        self._losses: Doubles | None = None

    def as_clients(self) -> Clients:
        """What the strategy gets to work with."""
        return Clients(self, self._block.run.model.size, self._broadcast)

    def train(
        self,
        starts: Floats,
        linear: Floats | None = None,
        pulls: Doubles | None = None,
        lr: float | None = None,
        by_run: bool = False,
    ) -> Floats:
        """With `by_run`, `starts` has a row for each run of the stack."""
        chunk, private = self._chunk, self._chunk.private
        if private and self._passes:
            if self._passes >= self._block.run.traits.passes:
                raise self._untried("trains more often")
            keys = tuple(derive_key(key, "pass", self._passes) for key in private.keys)
            private = replace(private, keys=keys)
        runs = chunk.runs if by_run else None
        if decay := self._block.run.plan.weight_decay:
            # The trainers pull towards the start, and the start's own decay is a constant.
            constant = np.float32(decay) * (starts[chunk.runs] if by_run else starts)
            shape = len(self.ids), starts.shape[-1]
            linear = np.broadcast_to(constant, shape) if linear is None else linear + constant
            pulls = np.full(len(self.ids), decay) if pulls is None else pulls + decay
        results = self._block.trainer.train(
            starts, chunk.rows, self.ids, self.round, linear, private, pulls, lr, runs, chunk.steps
        )
        self._passes, self._losses = self._passes + 1, results.losses
        add_training(
            self._counts, chunk.runs, self.sizes, results.losses, chunk.steps, results.seen,
            results.clipped,
        )  # fmt: skip
        return results.updates

    def losses(self) -> Doubles:
        self._check_may_read_losses()
        if self._losses is None:
            raise ValueError("there are no losses until clients.train() has been called")
        return self._losses

    def losses_at(self, weights: Floats) -> Doubles:
        self._check_may_read_losses()
        return self._block.scorer.train(weights, self._chunk.rows, self.ids, self.round).losses

    def mean_steps(self) -> float:
        return self._block.run.mean_steps

    def _check_may_read_losses(self) -> None:
        if self._chunk.private and Use.LOSSES not in self._block.run.traits.uses:
            raise self._untried("reads the losses")

    def _untried(self, action: str) -> FedCVRError:
        return _untried(self._block, self.round, action)


class Sums:
    """A block's reply to one request, as it is added up."""

    def __init__(self, block: ClientBlock, round_number: int) -> None:
        self._block, self._round = block, round_number
        runs, size, hooks = len(block.runs), block.run.model.size, block.strategy.hooks
        self.counts = np.zeros((runs, len(Counts._fields)))
        self._updates, self._magnitudes = np.zeros((runs, size)), np.zeros(runs)
        self._reweighted = np.zeros((1, size)) if "reweight" in hooks else None
        self._has_rule = "aggregate" in hooks
        self._singles: list[Singles] = []

    def add(
        self, chunk: Chunk, sent: dict[str, Any], updates: Floats, clipped: NDArray[np.bool_]
    ) -> None:
        add_clients(self.counts, chunk.runs, chunk.weights, clipped)
        if not self._has_rule:
            add_updates(self._updates, self._magnitudes, chunk.runs, updates, chunk.factors)
        if self._reweighted is not None:
            steps = self._block.run.plan.plain_steps(chunk.steps)
            second = self._block.strategy.reweight(chunk.weights.astype(float), steps)
            factors = read_only(second / _unit_weight(self._block.run))
            add_updates(self._reweighted, np.zeros(1), chunk.runs, updates, factors)
        if sent.keys() != set(self._block.run.traits.sends):
            raise _untried(self._block, self._round, "sends other values")
        if self._has_rule or sent:
            own = updates if self._has_rule else None
            self._singles.append(Singles(chunk.ids, own, sent))

    def reply(self) -> Reply:
        reweighted = 0.0 if self._reweighted is None else self._reweighted[0]
        return Reply(self._updates, self._magnitudes, self.counts, reweighted, tuple(self._singles))


def _unit_weight(run: Run) -> float:
    return run.mechanism.expected_weight * SUM_UNIT


def _untried(block: ClientBlock, round_number: int, action: str) -> FedCVRError:
    return FedCVRError(
        f"{block.strategy.label}: in round {round_number} it {action}, unlike in the first two "
        "rounds, by which its privacy was judged. Make it do so from the first round."
    )
