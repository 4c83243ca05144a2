"""Learners that each train on their own rows and share nothing, as a strategy in the one round."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from fedcvr_ray.algorithm.client_block import ClientBlock
from fedcvr_ray.algorithm.diagnostics import diagnostics
from fedcvr_ray.algorithm.round import rounds_in_process
from fedcvr_ray.algorithm.run import Run
from fedcvr_ray.algorithm.server import Server
from fedcvr_ray.arrays import ClientRows, Floats, Integers
from fedcvr_ray.datasets.clients.layout import Layout
from fedcvr_ray.privacy.mechanisms.base import Mechanism
from fedcvr_ray.privacy.schedule import Schedule, Weighting
from fedcvr_ray.strategies.base import Strategy
from fedcvr_ray.strategies.choice import StrategyChoice
from fedcvr_ray.strategies.clients import Clients
from fedcvr_ray.strategies.traits import Traits
from fedcvr_ray.streams import derive_key


class TrainAlone(Strategy):
    """A client's state is its own model, and it sends the server nothing.

    The model moves by `rate` times its update, as it would in a federation of one.
    """

    def __init__(self, rate: float) -> None:
        self.rate = rate

    def client_init(self, weights: Floats) -> Floats:
        return weights

    def client_step(self, clients: Clients, weights: Floats, state: Floats) -> tuple[Floats, Any]:
        return np.zeros_like(state), state + self.rate * clients.train(state)

    def personal(self, weights: Floats, state: Floats) -> Floats:
        return state


def train_alone(
    run: Run, rows: ClientRows, starts: Floats, rounds: range
) -> Iterator[tuple[Floats, dict[str, float]]]:
    """Trains by the run's plan and mechanism. Yields each round's models and diagnostics.

    `starts` is one vector for all the learners, or a row for each.
    """
    run = replace(_apart(run, rows.sizes, rounds[-1]), opening=None)
    server, block = Server([run]), ClientBlock([run], 0, len(rows.sizes), rows)
    block.state[0][:] = starts
    first = server.first_state()._replace(rounds_done=rounds[0] - 1)
    for number, result in zip(rounds, rounds_in_process(server, block, first), strict=True):
        assert result.log and not result.stopped, "The server is sent only zeros."
        row = {name: values.item() for name, values in diagnostics(run, [result.log]).items()}
        yield block.personal_weights(first.weights[0], number), row


def first_weights(run: Run, rows: ClientRows) -> Floats:
    """Where the learners start. If the run has an opening round, each makes its own."""
    if run.opening is None:
        return run.first_weights()
    starts = []
    for learner in range(len(rows.sizes)):
        own = rows.of(np.array([learner]))
        # Each is client 0 of its own run, and noise that two of them shared could be cancelled.
        key = derive_key(run.opening.key, "learner", learner)
        opening = _for_everyone(replace(run.opening, key=key), own.sizes, 0)
        lone = replace(_apart(run, own.sizes, 0), opening=opening)
        server = Server([lone])
        block = ClientBlock([lone], 0, 1, _only_its_rows(own))
        (result,) = rounds_in_process(server, block, server.first_state())
        assert not result.stopped, "Clipped labels cannot overflow."
        starts.append(result.state.weights[0])
    return np.array(starts)


def _only_its_rows(rows: ClientRows) -> ClientRows:
    """One client without the matrix that it shares, so that work on all rows is work on its own."""
    (first,), (size,) = rows.starts, rows.sizes
    visits = None if rows.visits is None else rows.visits[first : first + size + 1]
    own = rows.index[first : first + size] if visits is None else rows.index[visits[0] : visits[-1]]
    return ClientRows(
        rows.features[own], rows.labels[own], np.arange(len(own)), np.zeros(1, np.int64),
        rows.sizes, None if visits is None else visits - visits[0],
    )  # fmt: skip


def _apart(run: Run, sizes: Integers, rounds: int) -> Run:
    sites, rate = tuple(map(str, range(len(sizes)))), run.settings.server_lr or 1.0
    return replace(
        run,
        settings=replace(run.settings, rounds=rounds, clip=None, measure_snr=False, attack=None),
        layout=Layout(
            sites, sizes, np.arange(len(sizes) + 1), int(sizes.sum()), seed=run.layout.seed
        ),
        strategy=StrategyChoice("training alone", lambda: TrainAlone(rate)),
        traits=Traits(),
        mechanism=_for_everyone(run.mechanism, sizes, rounds),
    )


def _for_everyone(mechanism: Mechanism, sizes: Integers, rounds: int) -> Mechanism:
    schedule = Schedule(b"", len(sizes), 1.0, rounds)
    return replace(mechanism, schedule=schedule, weighting=Weighting.named("rows", sizes))
