"""The server: its state, and the steps that its half of a round is made of."""

import math
from typing import Any, NamedTuple

import numpy as np

from fedcvr_ray.algorithm.messages import EXACT_BELOW, LOSS_UNIT, SUM_UNIT, Counts, Reply
from fedcvr_ray.algorithm.run import Run
from fedcvr_ray.algorithm.snr import SnrAverages, measure_snr
from fedcvr_ray.arrays import Doubles, Floats
from fedcvr_ray.privacy.mechanisms.base import CohortTotals, Release
from fedcvr_ray.privacy.schedule import Cohort
from fedcvr_ray.strategies.base import Replies

LARGEST_WEIGHT = 2.0**24
"""Past this, a float32 weight cannot register a step of 1: the run has diverged."""


class ServerState(NamedTuple):
    """All that the server carries from one round to the next."""

    rounds_done: int
    weights: Floats
    strategy_state: Any
    clip: float
    snr: SnrAverages | None
    average: Doubles | None = None
    """The mean of the weights so far in the rounds that are averaged, once those have begun."""

    @property
    def model(self) -> Floats:
        """The weights that are scored, and kept at the end."""
        return self.weights if self.average is None else self.average.astype(np.float32)


class RoundResult(NamedTuple):
    state: ServerState
    diagnostics: dict[str, float]
    """Empty for the opening round."""


class Diverged(NamedTuple):
    round_number: int


class Server:
    def __init__(self, run: Run) -> None:
        self.run, self.strategy = run, run.build_strategy()
        self._as_built = self.strategy.fingerprint()
        self._bytes_down = 4 * run.model.size + run.traits.bytes_down
        self._bytes_up = 4 * run.model.size + run.traits.bytes_up

    def keeps_no_state(self) -> bool:
        """Whether the strategy has left itself unchanged, so that `ServerState` is all there is."""
        return self.strategy.fingerprint() == self._as_built

    def first_state(self, intercepts: Doubles | None = None) -> ServerState:
        """A run that opens by estimating the prevalence starts a round early, at round 0."""
        run, weights = self.run, self.run.first_weights()
        if intercepts is not None:
            weights[-len(intercepts) :] = intercepts
        strategy_state = self.strategy.init(weights[: run.model.trainable].astype(np.float64))
        snr = SnrAverages(*np.zeros((2, run.model.size))) if run.settings.measure_snr else None
        done = -1 if run.opening and intercepts is None else 0
        return ServerState(done, weights, strategy_state, run.mechanism.first_clip, snr)

    def aggregate(self, reply: Reply, cohort: Cohort, round_number: int, clip: float) -> Release:
        """The round's update. It is NaN where the sum could not be made."""
        run, counts = self.run, reply.counts
        if "aggregate" in self.strategy.hooks and reply.singles:
            # A mechanism that allows a rule has noised each update already, and adds nothing here.
            weights, sent = self._weights(cohort), self._sent(reply)
            update = self.strategy.aggregate(_in_order(reply, "updates"), weights, sent)
            return Release(update, update, clip)
        unit = (
            SUM_UNIT * run.mechanism.expected_weight if reply.magnitude < EXACT_BELOW else math.nan
        )
        clients, clipped = int(counts.clients), int(counts.updates_clipped)
        totals = CohortTotals(clients, counts.weight, counts.squared_weight, clipped)
        return run.mechanism.release(reply.update * unit, totals, round_number, clip)

    def receive(self, reply: Reply, cohort: Cohort, round_number: int, strategy_state: Any) -> Any:
        if "receive" not in self.strategy.hooks:
            return strategy_state
        run, second, chance = self.run, "reweight" in self.strategy.hooks, 1.0
        # A second sum or sent values give the real cohort away, and such a run has no ε.
        if not (run.mechanism.shows_cohorts or second or run.traits.sends):
            cohort, chance = Cohort(0, np.arange(run.layout.clients)), run.schedule.rate
        if not len(cohort.clients):
            return strategy_state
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
        return self.strategy.receive(replies, strategy_state)

    def step(self, mean: Release, strategy_state: Any) -> tuple[Doubles, Any]:
        update, trainable = mean.update, self.run.model.trainable
        if mean.withheld:
            return update, strategy_state
        if not math.isfinite(
            update.dot(update)
        ):  # The run has diverged, whatever the strategy does.
            return np.full_like(update, math.nan), strategy_state
        step, strategy_state = self.strategy.step(update[:trainable].copy(), strategy_state)
        if trainable < len(update):
            # Buffers, such as BatchNorm's statistics, are averaged and not optimised.
            step = np.concatenate([step, update[trainable:]])
        return step, strategy_state

    def conclude(
        self,
        state: ServerState,
        cohort: Cohort,
        reply: Reply,
        mean: Release,
        weights: Floats,
        strategy_state: Any,
    ) -> RoundResult | Diverged:
        """The next state, and the round's row of diagnostics."""
        number, snr = state.rounds_done + 1, state.snr
        if not np.maximum.reduce(np.abs(weights)) < LARGEST_WEIGHT:
            return Diverged(number)
        row = self._diagnostics(reply.counts, cohort.asked, mean.update)
        if snr is not None:
            ratios, snr = measure_snr(snr, mean, self.run.settings.beta1, number)
            row |= ratios
        row["withheld"], average = mean.withheld, state.average
        count = number - (self.run.settings.rounds - self.run.averaged_rounds)
        if count > 0 and self.run.averaged_rounds > 1:
            average = (
                weights.astype(np.float64)
                if average is None
                else average + (weights - average) / count
            )
        after = ServerState(number, weights, strategy_state, mean.next_clip, snr, average)
        return RoundResult(after, row)

    def _weights(self, cohort: Cohort) -> Doubles:
        sizes = self.run.layout.sizes[cohort.clients]
        return self.run.mechanism.weighting.of(sizes).astype(np.float64)

    def _sent(self, reply: Reply) -> dict[str, Any]:
        return {name: _in_order(reply, "sent", name) for name in self.run.traits.sends}

    def _diagnostics(self, counts: Counts, asked: int, update: Doubles) -> dict[str, float]:
        run = self.run
        if run.settings.clip is None:
            clipped_share = 0.0
        elif run.mechanism.by_patient:
            clipped_share = _ratio(counts.gradients_clipped, counts.seen)
        else:
            clipped_share = _ratio(counts.updates_clipped, counts.clients)
        return {
            "train_loss": _ratio(counts.loss * LOSS_UNIT, counts.loss_weight),
            "update_norm": math.sqrt(np.add.reduce(update * update)),
            "clipped_share": clipped_share,
            "participants": counts.clients,
            "local_steps": counts.steps,
            "bytes_sent": asked * self._bytes_down + counts.clients * self._bytes_up,
        }


def _in_order(reply: Reply, field: str, name: str | None = None) -> Any:
    """One field of the clients' own messages, in the clients' order whichever came first."""
    parts = [getattr(each, field) for each in sorted(reply.singles, key=lambda s: s.clients[0])]
    return np.concatenate(parts if name is None else [part[name] for part in parts])


def _ratio(part: float, whole: float) -> float:
    return part / whole if whole else math.nan
