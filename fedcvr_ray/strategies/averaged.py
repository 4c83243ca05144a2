"""`average_last` for personal models, so that they are smoothed like the server's."""

from typing import Any

import numpy as np

from fedcvr_ray.arrays import Floats
from fedcvr_ray.strategies.checked import CheckedStrategy
from fedcvr_ray.strategies.clients import Clients
from fedcvr_ray.strategies.state import Leaves


class AveragedStrategy(CheckedStrategy):
    """Each personal model is its mean over the rounds in `window`.

    A client's state gains the sum of its earlier models, and the round that made its present one.
    A model is added when it is replaced, so that those who sit a round out cost nothing.
    """

    def __init__(self, *args: Any, window: range) -> None:
        super().__init__(*args)
        self.hooks |= {"client_init", "client_step"}
        self._window = window

    def client_init(self, weights: Floats, count: int) -> Leaves:
        added: Leaves = [np.zeros((count, len(weights))), np.zeros(count, np.int64)]
        return super().client_init(weights, count) + added

    def client_step(self, clients: Clients, weights: Floats, state: Leaves) -> Floats:
        if clients.round > self._window.start:
            state[-2][:] = self._sum_before(clients.round, weights, state)
        state[-1][:] = clients.round
        return super().client_step(clients, weights, state[:-2])

    def client_finish(self, clients: Clients, updates: Floats, state: Leaves) -> None:
        super().client_finish(clients, updates, state[:-2])

    def personal(self, weights: Floats, state: Leaves, count: int, done: int) -> Floats:
        if done < self._window.start:
            return super().personal(weights, state[:-2], count, done)
        rounds = done + 1 - self._window.start
        mean: Floats = (self._sum_before(done + 1, weights, state) / rounds).astype(np.float32)
        return mean

    def _sum_before(self, number: int, weights: Floats, state: Leaves) -> Any:
        *own, earlier, made = state
        held = number - np.maximum(made, self._window.start)
        return earlier + held[:, None] * super().personal(weights, own, len(made), number - 1)
