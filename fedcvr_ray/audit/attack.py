"""Runs a mechanism on canaries, through the round of any other run."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from fedcvr_ray.algorithm.client_block import ClientBlock
from fedcvr_ray.algorithm.round import rounds_in_process
from fedcvr_ray.algorithm.run import Run
from fedcvr_ray.algorithm.server import Server
from fedcvr_ray.arrays import Doubles, Floats, Integers
from fedcvr_ray.audit.bound import Bound, lower_bound
from fedcvr_ray.audit.canaries import CANARIES, FLIPPING, STEADY, Canaries
from fedcvr_ray.datasets.clients.layout import Layout
from fedcvr_ray.errors import InputError
from fedcvr_ray.privacy.conditions import DataFacts
from fedcvr_ray.privacy.planning import plan_privacy
from fedcvr_ray.settings import Settings
from fedcvr_ray.strategies.base import Strategy
from fedcvr_ray.strategies.choice import StrategyChoice
from fedcvr_ray.strategies.clients import Clients
from fedcvr_ray.strategies.traits import Traits, Use
from fedcvr_ray.training.dense import DenseModel

CONFIDENCE = 0.95
ROWS_A_CLIENT = 30
_KEPT = (
    "mechanism", "sigma", "epsilon", "epsilon_patient", "clip", "clip_without_noise", "rounds",
    "client_dropout", "honest_share", "seed",
)  # fmt: skip


class Finding(NamedTuple):
    """The bound from each kind of canary. Both hold together at `CONFIDENCE`."""

    on_sums: Bound
    on_differences: Bound

    @property
    def epsilon(self) -> float:
        return max(self).epsilon


def canary_run(run: Run) -> Run:
    """A federation of canaries with this run's noise, sampling and rounds, planned like any other.

    Its noise is added wherever the run's own is, which can depend on the run's strategy.
    """
    given, by_patient = run.settings, run.mechanism.by_patient
    if run.strategy is None and not by_patient:
        raise InputError(
            f"{given.strategy} is a baseline and has no mechanism to audit. Leave strategy out."
        )
    each = ROWS_A_CLIENT if by_patient else 1
    clients = np.array([0, CANARIES // each])
    layout = Layout(("canaries",), np.array([CANARIES]), clients, CANARIES, seed=given.seed)
    smallest = run.mechanism.private_steps(np.zeros(1, np.int64), run.layout.sizes.min()[None])
    steps = int(smallest.steps[0]) if smallest else 1
    settings = Settings(
        **{name: getattr(given, name) for name in _KEPT},
        delta=run.guarantee.delta,
        clients=layout.clients,
        participation=run.schedule.rate,
        sampling_rate=float(smallest.rates[0]) if smallest else None,
        local_steps=steps,
        local_epochs=None,
        strategy="the audit",
        client_optimizer="sgd",
        # Several steps are so slow that the weights stay at zero, for which the canaries are made.
        client_lr=1 / _clip(run) if steps == 1 else 1e-9 / max(_clip(run), 1) ** 2,
    )
    # The attacker reads each message if it is meant to be private, and else only the release.
    reads_each = run.mechanism.noises_messages
    uses = {Use.SINGLE_UPDATES} if reads_each else run.traits.uses & {Use.CLIENT_STATE}
    traits, key = Traits(frozenset(uses), run.traits.passes), run.mechanism.key
    mechanism, guarantee, _ = plan_privacy(
        settings, layout.sizes, key, run.layout.seed, DataFacts(), traits, CANARIES
    )
    return replace(
        run,
        settings=settings,
        layout=layout,
        model=DenseModel((each if reads_each else CANARIES, 1)),
        traits=traits,
        plan=run.task.plan(settings, None),
        mechanism=mechanism.audited(),
        opening=None,
        guarantee=guarantee,
    )


def audit(run: Run) -> Finding:
    """`run` comes from `canary_run`."""
    reads_each = Use.SINGLE_UPDATES in run.traits.uses
    width, each = run.model.size - 1, CANARIES // run.layout.clients
    canaries = Canaries(run.settings.seed, _clip(run), each, width)
    attacker: Callable[..., Strategy] = _MessageReader if reads_each else _ReleaseReader
    run = replace(run, strategy=StrategyChoice("the audit", lambda: attacker(run, canaries)))
    server, block = Server([run]), ClientBlock([run], 0, run.layout.clients, canaries.rows)
    for _ in rounds_in_process(server, block, server.first_state()):
        canaries.next_round()

    scores, error = canaries.scores(), (1 - CONFIDENCE) / 2
    return Finding._make(
        lower_bound(scores[kind], canaries.present[kind], run.guarantee.delta, error)
        for kind in (STEADY, FLIPPING)
    )


def _clip(run: Run) -> float:
    return 1.0 if math.isinf(run.mechanism.unit_clip) else run.mechanism.unit_clip


class _Planter(Strategy):
    """Clients answer with their canaries: as rows for DP-SGD to train on, or as whole updates."""

    def __init__(self, run: Run, canaries: Canaries) -> None:
        self._run, self._canaries = run, canaries

    def client_step(self, clients: Clients, weights: Floats, state: Any) -> tuple[Floats, Any]:
        if not self._run.mechanism.by_patient:
            return self._canaries.updates(clients.ids), state
        passes = range(max(1, self._run.traits.passes))
        return np.sum([clients.train(np.zeros_like(weights)) for _ in passes], axis=0), state

    def step(self, update: Doubles, state: Any) -> tuple[Doubles, Any]:
        return np.zeros_like(update), state

    def _in_view(self) -> Integers:
        """The canaries that may have taken part in this round, for all that the server knows."""
        if self._run.mechanism.hides_cohorts:
            return np.arange(CANARIES)
        clients, each = self._run.schedule.cohort(self._canaries.round).clients, self._canaries.each
        return (each * clients[:, None] + np.arange(each)).ravel()


class _MessageReader(_Planter):
    def aggregate(self, updates: Floats, weights: Doubles, **sent: Any) -> Doubles:
        self._canaries.observe(self._in_view(), updates[:, :-1].ravel())
        return np.zeros(updates.shape[1])


class _ReleaseReader(_Planter):
    def step(self, update: Doubles, state: Any) -> tuple[Doubles, Any]:
        # An adaptive clip changes the release's size from round to round.
        size = np.linalg.norm(update) if self._run.settings.clip == "adaptive" else 1
        in_view = self._in_view()
        self._canaries.observe(in_view, update[in_view] / (size or 1))
        return super().step(update, state)
