"""The server of a stack: its state, and the steps that its half of a round is made of.

Arrays have a row for each run. A run whose strategy has hooks beyond `init` and `step` is alone.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedcvr_ray.algorithm.diagnostics import RoundLog
from fedcvr_ray.algorithm.messages import EXACT_BELOW, SUM_UNIT, Counts, Failure, Reply
from fedcvr_ray.algorithm.optimisers import Steps, optimisers_of
from fedcvr_ray.algorithm.run import Run
from fedcvr_ray.algorithm.snr import SnrAverages, measure_snr
from fedcvr_ray.arrays import Doubles, Floats, Integers
from fedcvr_ray.privacy.mechanisms.base import CohortTotals, Release
from fedcvr_ray.privacy.schedule import Cohort
from fedcvr_ray.strategies.base import Replies

LARGEST_WEIGHT = 2.0**24
"""Past this, a float32 weight cannot register a step of 1: the run has diverged."""


class ServerState(NamedTuple):
    """All that the server carries from one round to the next."""

    rounds_done: int
    weights: Floats
    strategy_states: list[Any]
    clips: Doubles
    snr: SnrAverages | None
    average: Doubles | None = None
    """The mean of the weights so far in the rounds that are averaged, once those have begun."""

    @property
    def models(self) -> Floats:
        """The weights that are scored, and kept at the end."""
        return self.weights if self.average is None else self.average.astype(np.float32)


class Diverged(NamedTuple):
    round_number: int


class RoundResult(NamedTuple):
    state: ServerState
    log: RoundLog | None
    """None for the opening round."""
    stopped: dict[int, Diverged | Failure]
    """The runs that have gone wrong. Their rows stay in the stack, and mean nothing from now on."""


class Cohorts(NamedTuple):
    first: Cohort
    """That of the first run."""
    sizes: Integers
    """How many each run asked."""
    clients: Integers | None
    """As `Request.asked`."""


class Means(NamedTuple):
    """Each run's `Release`."""

    updates: Doubles
    next_clips: Doubles
    withheld: NDArray[np.bool_]
    first: Release


class Server:
    def __init__(self, runs: Sequence[Run]) -> None:
        self.runs, self.optimisers = runs, optimisers_of(runs)
        self.run, self.strategy = runs[0], self.optimisers.strategies[0]
        """They stand for the stack in all that `stack_key` holds equal."""
        self._everyone: Cohorts | None = None

    def first_state(self, intercepts: Sequence[Doubles] = ()) -> ServerState:
        """Runs that open by estimating the prevalence start a round early, at round 0."""
        run, weights = self.run, np.array([run.first_weights() for run in self.runs])
        for own, last in zip(weights, intercepts, strict=False):
            own[-len(last) :] = last
        states = self.optimisers.init(weights[:, : run.model.trainable].astype(np.float64))
        clips = np.array([each.mechanism.first_clip for each in self.runs])
        snr = SnrAverages(*np.zeros((2, run.model.size))) if run.settings.measure_snr else None
        return ServerState(-1 if run.opening and not intercepts else 0, weights, states, clips, snr)

    def state_of(self, state: ServerState, run: int) -> ServerState | None:
        """One run's state, as if it were alone. None if that is not all there is to it."""
        strategy_states, row = self.optimisers.state_of(state.strategy_states, run), [run]
        if strategy_states is None:
            return None
        average = None if state.average is None else state.average[row]
        weights, clips = state.weights[row], state.clips[row]
        return ServerState(state.rounds_done, weights, strategy_states, clips, state.snr, average)

    def cohorts(self, round_number: int) -> Cohorts:
        if self._everyone:
            return self._everyone
        each = [run.schedule.cohort(round_number) for run in self.runs]
        sizes = np.array([cohort.asked for cohort in each])
        if self.run.schedule.is_full:
            self._everyone = Cohorts(each[0], sizes, None)
            return self._everyone
        clients = [own.clients + run * self.run.layout.clients for run, own in enumerate(each)]
        return Cohorts(each[0], sizes, np.concatenate(clients))

    def broadcast(self, state: ServerState) -> Any:
        return self.strategy.broadcast(state.strategy_states[0])

    def aggregate(self, reply: Reply, cohort: Cohort, round_number: int, clips: Doubles) -> Means:
        """The round's updates. One is NaN where its sum could not be made."""
        if "aggregate" in self.strategy.hooks and reply.singles:
            # A mechanism that allows a rule has noised each update already, and adds nothing here.
            weights, sent = self._weights(cohort), self._sent(reply)
            update = self.strategy.aggregate(_in_order(reply, "updates"), weights, sent)
            releases = [Release(update, update, clips[0])]
        else:
            unit = SUM_UNIT * self.run.mechanism.expected_weight
            totals = reply.updates * np.where(reply.magnitudes < EXACT_BELOW, unit, np.nan)[:, None]
            sums = Counts._make(reply.counts.T.tolist())
            cohorts = map(
                CohortTotals, sums.clients, sums.weight, sums.squared_weight, sums.updates_clipped
            )
            releases = [
                run.mechanism.release(total, own, round_number, clip)
                for run, total, own, clip in zip(
                    self.runs, totals, cohorts, clips.tolist(), strict=True
                )
            ]
        updates, _, next_clips, withheld = zip(*releases, strict=True)
        return Means(np.array(updates), np.array(next_clips), np.array(withheld), releases[0])

    def receive(
        self, reply: Reply, cohort: Cohort, round_number: int, states: list[Any]
    ) -> list[Any]:
        if "receive" not in self.strategy.hooks:
            return states
        run, second, chance = self.run, "reweight" in self.strategy.hooks, 1.0
        # A second sum or sent values give the real cohort away, and such a run has no ε.
        if not (run.mechanism.shows_cohorts or second or run.traits.sends):
            cohort, chance = Cohort(0, np.arange(run.layout.clients)), run.schedule.rate
        if not len(cohort.clients):
            return states
        weights = chance * self._weights(cohort)
        replies = Replies(
            weight=float(weights.sum()),
            total_weight=run.mechanism.weighting.total,
            client_lr=run.plan.lr,
            reweighted=np.multiply(reply.reweighted, SUM_UNIT * run.mechanism.expected_weight)
            if second
            else None,
            weights=weights,
            sent=self._sent(reply),
            steps=run.public_steps(round_number, cohort.clients),
            mean_steps=run.mean_steps,
        )
        return [self.strategy.receive(replies, states[0])]

    def step(self, means: Means, states: list[Any]) -> Steps:
        """An update that is not finite ends its run, whatever the strategy would make of it."""
        updates, trainable = means.updates, self.run.model.trainable
        moving = np.logical_and.reduce(np.isfinite(updates), axis=1) & ~means.withheld
        steps, states, failures = self.optimisers.step(updates[:, :trainable], states, moving)
        if trainable < updates.shape[1]:
            # Buffers, such as BatchNorm's statistics, are averaged and not optimised.
            steps = np.hstack([steps, updates[:, trainable:]])
        return steps, states, failures

    def conclude(
        self,
        state: ServerState,
        cohorts: Cohorts,
        reply: Reply,
        means: Means,
        weights: Floats,
        strategy_states: list[Any],
        failures: dict[int, Failure],
    ) -> RoundResult:
        """The next state, and what the round leaves for the tables."""
        run, number = self.run, state.rounds_done + 1
        sound = np.maximum.reduce(np.abs(weights), axis=1) < LARGEST_WEIGHT
        diverged = dict.fromkeys((~sound).nonzero()[0].tolist(), Diverged(number))
        ratios, snr, average = dict[str, float](), state.snr, state.average
        if snr is not None:
            ratios, snr = measure_snr(snr, means.first, run.settings.beta1, number)
        count = number - (run.settings.rounds - run.averaged_rounds)
        if count > 0 and run.averaged_rounds > 1:
            average = (
                weights.astype(np.float64)
                if average is None
                else average + (weights - average) / count
            )
        squared_norms = np.add.reduce(np.square(means.updates), axis=1)
        return RoundResult(
            ServerState(number, weights, strategy_states, means.next_clips, snr, average),
            RoundLog(reply.counts, cohorts.sizes, squared_norms, means.withheld, ratios),
            {**diverged, **failures},
        )

    def _weights(self, cohort: Cohort) -> Doubles:
        sizes = self.run.layout.sizes[cohort.clients]
        return self.run.mechanism.weighting.of(sizes).astype(np.float64)

    def _sent(self, reply: Reply) -> dict[str, Any]:
        return {name: _in_order(reply, "sent", name) for name in self.run.traits.sends}


def _in_order(reply: Reply, field: str, name: str | None = None) -> Any:
    """One field of the clients' own messages, in the clients' order whichever came first."""
    parts = [getattr(each, field) for each in sorted(reply.singles, key=lambda s: s.clients[0])]
    return np.concatenate(parts if name is None else [part[name] for part in parts])
