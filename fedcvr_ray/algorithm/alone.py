"""Learners that each train on their own rows and share nothing, as a strategy in the one round."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fedcvr_ray.algorithm.client_block import ClientBlock
from fedcvr_ray.algorithm.round import rounds_in_process
from fedcvr_ray.algorithm.run import Run
from fedcvr_ray.algorithm.server import RoundResult, Server
from fedcvr_ray.arrays import ClientRows, Floats, joined
from fedcvr_ray.datasets.clients.layout import Layout
from fedcvr_ray.privacy.mechanisms.base import Mechanism
from fedcvr_ray.privacy.schedule import Schedule, Weighting
from fedcvr_ray.strategies.base import Strategy
from fedcvr_ray.strategies.choice import StrategyChoice
from fedcvr_ray.strategies.clients import Clients
from fedcvr_ray.strategies.traits import Traits


class TrainAlone(Strategy):
    """A client's state is its own model, and it sends the server nothing."""

    def __init__(self, start: Floats) -> None:
        self.start = start

    def client_init(self, weights: Floats) -> Floats:
        return self.start

    def client_step(self, clients: Clients, weights: Floats, state: Floats) -> tuple[Floats, Any]:
        return np.zeros_like(state), state + clients.train(state)

    def personal(self, weights: Floats, state: Floats) -> Floats:
        return state


def train_alone(
    run: Run, learners: Sequence[ClientRows], start: Floats, rounds: range
) -> Iterator[tuple[Floats, dict[str, float]]]:
    """Trains by the run's plan. After each round, yields each learner's weights and diagnostics."""
    rows, count = joined(learners), len(learners)
    sites = tuple(map(str, range(count)))
    run = replace(
        run,
        settings=replace(run.settings, rounds=rounds[-1], clip=None, measure_snr=False),
        layout=Layout(sites, rows.sizes, np.arange(count + 1), int(rows.sizes.sum())),
        strategy=StrategyChoice("training alone", lambda: TrainAlone(start)),
        traits=Traits(),
        mechanism=Mechanism(
            schedule=Schedule(b"", count, 1.0, rounds[-1]),
            weighting=Weighting.named("rows", rows.sizes),
            key=b"",
        ),
        opening=None,
    )
    server, block = Server(run), ClientBlock([run], 0, count, rows.of)
    first = server.first_state()._replace(rounds_done=rounds[0] - 1)
    for result in rounds_in_process(server, block, first):
        assert isinstance(result, RoundResult), "The server is sent only zeros."
        yield block.personal_weights(start), result.diagnostics
