"""The server's two halves of a round: whom to ask, and what to do with the answers."""

import math
from typing import Any, NamedTuple

import numpy as np

from fedcvr_ray.arrays import Doubles, Floats
from fedcvr_ray.federation.messages import EXACT_BELOW, GRID, LOSS_GRID, Reply, Request
from fedcvr_ray.federation.run import Run
from fedcvr_ray.federation.snr import SnrAverages, measure_snr
from fedcvr_ray.privacy.mechanisms import CohortTotals
from fedcvr_ray.streams import stream
from fedcvr_ray.usercode.fingerprint import fingerprint

LARGEST_WEIGHT = 2.0**24
"""Past this, a float32 weight cannot register a step of 1: the run has diverged."""


class ServerState(NamedTuple):
    """All that the server carries from one round to the next."""

    rounds_done: int
    weights: Floats
    optimiser: Any
    clip: float
    control: Doubles | None
    snr: SnrAverages | None


class Diverged(NamedTuple):
    round_number: int


class Server:
    def __init__(self, run: Run) -> None:
        assert run.strategy is not None
        self.run = run
        self.user_errors = run.strategy.user_errors
        self.strategy = run.strategy.build(run.settings)
        self._as_built = fingerprint(self.strategy)

    def keeps_no_state(self) -> bool:
        """Whether the strategy has left itself unchanged, so that `ServerState` is all there is."""
        return fingerprint(self.strategy) == self._as_built

    def first_state(self) -> ServerState:
        run = self.run
        weights, zeros = run.model.initial_weights(run.layout.seed), np.zeros(run.model.size)
        with self.user_errors():
            optimiser = self.strategy.init(weights[: run.model.trainable].astype(np.float64))
        control = zeros if run.control_variates else None
        snr = SnrAverages(zeros, zeros) if run.settings.measure_snr else None
        return ServerState(0, weights, optimiser, run.mechanism.first_clip, control, snr)

    def request(self, state: ServerState) -> tuple[Request, int]:
        """The request for the clients that will answer, and the number that were asked."""
        run, round_number = self.run, state.rounds_done + 1
        clients = asked = run.mechanism.cohort(round_number)
        if run.settings.client_dropout:
            # Luck goes by place in the cohort, so it must be as secret as the cohort is.
            luck = stream(run.mechanism.schedule.key, "client dropout", round_number).random(
                len(clients)
            )
            clients = clients[luck >= run.settings.client_dropout]
        control = None if state.control is None else state.control.astype(np.float32)
        request = Request(run.run_id, round_number, state.weights, clients, state.clip, control)
        return request, len(asked)

    def step(
        self, state: ServerState, reply: Reply, asked: int
    ) -> tuple[ServerState, dict[str, float]] | Diverged:
        """The next state, and the round's row of diagnostics."""
        run, round_number = self.run, state.rounds_done + 1
        if not reply.magnitude < EXACT_BELOW:
            return Diverged(round_number)
        cohort = CohortTotals(
            int(reply.clients),
            reply.weight,
            reply.squared_weight,
            reply.updates_clipped,
            run.expected_weight,
        )
        total = reply.update * (GRID * run.expected_weight)
        mean = run.mechanism.aggregate(total, cohort, round_number, state.clip)
        row = self._diagnostics(reply, asked, mean.update)
        snr = state.snr
        if snr is not None:
            ratios, snr = measure_snr(snr, mean, run.settings.beta1, round_number)
            row |= ratios
        weights, optimiser = self._descend(state, mean.update)
        if not np.abs(weights).max() < LARGEST_WEIGHT:
            return Diverged(round_number)
        control = None if state.control is None else self._next_control(state.control, reply)
        return ServerState(round_number, weights, optimiser, mean.next_clip, control, snr), row

    def _descend(self, state: ServerState, update: Doubles) -> tuple[Floats, Any]:
        trainable = self.run.model.trainable
        with self.user_errors():
            step, optimiser = self.strategy.step(update[:trainable], state.optimiser)
        if trainable < len(update):
            # Buffers, such as BatchNorm's statistics, are averaged and not optimised.
            step = np.concatenate([step, update[trainable:]])
        return (state.weights + step).astype(np.float32), optimiser

    def _next_control(self, control: Doubles, reply: Reply) -> Doubles:
        """Keeps SCAFFOLD's control variate at the weighted mean of all clients' own."""
        run = self.run
        gradients = reply.update_per_step * (-GRID * run.expected_weight / run.settings.client_lr)
        return control + (gradients - reply.weight * control) / run.total_weight

    def _diagnostics(self, reply: Reply, asked: int, update: Doubles) -> dict[str, float]:
        settings = self.run.settings
        if settings.clip is None:
            clipped_share = 0.0
        elif settings.mechanism == "record":
            clipped_share = _ratio(reply.rows_clipped, reply.rows_seen)
        else:
            clipped_share = _ratio(reply.updates_clipped, reply.clients)
        # Weights go down and an update comes up; control variates double both.
        message_bytes = 4 * self.run.model.size * (2 if self.run.control_variates else 1)
        return {
            "train_loss": _ratio(reply.loss * LOSS_GRID, reply.rows),
            "update_norm": math.sqrt(np.square(update).sum()),
            "clipped_share": clipped_share,
            "participants": reply.clients,
            "local_steps": reply.steps,
            "bytes_sent": (asked + reply.clients) * message_bytes,
        }


def _ratio(part: float, whole: float) -> float:
    return part / whole if whole else math.nan
