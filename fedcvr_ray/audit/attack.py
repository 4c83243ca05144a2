"""Runs a mechanism on canaries, through the server and the institution of any other run."""

import math
from dataclasses import replace
from typing import Any, NamedTuple, cast

import numpy as np

from fedcvr_ray.arrays import Doubles, Floats, Integers
from fedcvr_ray.audit.bound import Bound, lower_bound
from fedcvr_ray.audit.canaries import (
    CANARIES,
    FLIPPING,
    STEADY,
    Canaries,
    PlantedRows,
    PlantedUpdates,
)
from fedcvr_ray.datasets.clients.layout import Layout
from fedcvr_ray.errors import InputError
from fedcvr_ray.federation.institution import ShardWork
from fedcvr_ray.federation.placement import Shard
from fedcvr_ray.federation.run import Run
from fedcvr_ray.federation.server import Diverged, Server
from fedcvr_ray.privacy.conditions import DataFacts
from fedcvr_ray.privacy.mechanisms import Aggregate, CohortTotals, Mechanism
from fedcvr_ray.privacy.planning import plan_privacy
from fedcvr_ray.settings import Settings
from fedcvr_ray.strategies.choice import StrategyChoice
from fedcvr_ray.training.dense import DenseModel

CONFIDENCE = 0.95
ROWS_A_CLIENT = 30
SITE = "canaries"


class Finding(NamedTuple):
    """The bound from each kind of canary. Both hold together at `CONFIDENCE`."""

    on_sums: Bound
    on_differences: Bound

    @property
    def epsilon(self) -> float:
        return max(self).epsilon


def canary_run(run: Run) -> Run:
    """A federation of canaries with this run's noise, sampling and rounds, planned like any other.

    A strategy only post-processes, so FedAvg stands in for all.
    """
    given, by_row = run.settings, run.settings.mechanism == "record"
    if run.strategy is None:
        raise InputError(
            f"{given.strategy} is a baseline and has no mechanism to audit. Leave strategy out."
        )
    each = ROWS_A_CLIENT if by_row else 1
    layout = Layout(
        (SITE,), np.array([CANARIES]), np.array([0, CANARIES // each]), CANARIES, seed=given.seed
    )
    smallest = run.mechanism.private_steps(np.zeros(1, np.int64), run.layout.sizes.min()[None])
    kept = ("mechanism", "sigma", "epsilon", "epsilon_patient", "clip", "clip_without_noise")
    settings = Settings(
        **{name: getattr(given, name) for name in (*kept, "rounds", "client_dropout", "seed")},
        delta=run.guarantee.delta,
        clients=layout.clients,
        participation=run.mechanism.schedule.rate,
        sampling_rate=float(smallest.rates[0]) if smallest else None,
        local_steps=int(smallest.steps[0]) if smallest else 1,
        local_epochs=None,
        strategy="fedavg",
        server_lr=1.0,
        weighting="equal",
        client_optimizer="sgd",
        # So slow that the weights stay at zero, and each step's gradient is the planted one.
        client_lr=1e-9 / max(_clip(run), 1) ** 2,
    )
    mechanism, guarantee = plan_privacy(
        settings,
        layout.sizes,
        run.mechanism.key,
        run.layout.seed,
        DataFacts(whole_sites=False),
        control_variates=False,
        real_patients=CANARIES,
    )
    return replace(
        run,
        settings=settings,
        layout=layout,
        # Only under `central` do all canaries share one message.
        model=DenseModel((CANARIES if given.mechanism == "central" else each, 1)),
        strategy=StrategyChoice("fedavg"),
        mechanism=replace(mechanism, noises_each_client=True),
        guarantee=guarantee,
    )


def audit(run: Run) -> Finding:
    """`run` comes from `canary_run`."""
    settings, clients = run.settings, run.layout.clients
    canaries = Canaries(settings.seed, _clip(run), CANARIES // clients)
    tap = _Tap(run.mechanism, canaries, at_server=settings.mechanism == "central")
    run = replace(run, mechanism=cast(Mechanism, tap))
    server, work = Server(run), ShardWork(run, Shard(SITE, 0, clients), cast(Any, canaries))
    by_row = settings.mechanism == "record"
    work.trainer = cast(
        Any, PlantedRows(canaries, work.trainer) if by_row else PlantedUpdates(canaries)
    )
    state = server.first_state()
    for _ in range(settings.rounds):
        request, asked = server.request(state)
        outcome = server.step(state, work.train(request, request.clients), asked)
        if isinstance(outcome, Diverged):
            break
        state, _ = outcome
    scores, error = canaries.scores(), (1 - CONFIDENCE) / 2
    return Finding._make(
        lower_bound(scores[kind], canaries.present[kind], run.guarantee.delta, error)
        for kind in (STEADY, FLIPPING)
    )


def _clip(run: Run) -> float:
    clip = run.settings.clip
    return _unit(run.mechanism.first_clip) if clip is None or isinstance(clip, str) else clip


def _unit(clip: float) -> float:
    return 1.0 if math.isinf(clip) else clip


class _Tap:
    """A mechanism whose protected messages are overheard: the server's, or each client's."""

    def __init__(self, mechanism: Mechanism, canaries: Canaries, *, at_server: bool) -> None:
        self.mechanism, self.canaries, self.at_server = mechanism, canaries, at_server

    def __getattr__(self, name: str) -> Any:
        return getattr(self.mechanism, name)

    def protect(self, updates: Floats, clients: Integers, round_number: int, clip: float) -> int:
        clipped = self.mechanism.protect(updates, clients, round_number, clip)
        if not self.at_server:
            each = self.canaries.each
            held = (each * clients[:, None] + np.arange(each)).ravel()
            self.canaries.observe(held, updates[:, :each].ravel(), round_number)
        return clipped

    def aggregate(
        self, total: Doubles, cohort: CohortTotals, round_number: int, clip: float
    ) -> Aggregate:
        mean = self.mechanism.aggregate(total, cohort, round_number, clip)
        if self.at_server:
            self.canaries.observe(slice(None), mean.update[:CANARIES] / _unit(clip), round_number)
        return mean
