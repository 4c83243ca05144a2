"""The server's step for all the runs of a stack. Arrays have a row for each run."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedcvr_ray.algorithm.messages import Failure, attempt
from fedcvr_ray.algorithm.run import Run
from fedcvr_ray.arrays import Doubles
from fedcvr_ray.strategies.state import mapped

Steps = tuple[Doubles, list[Any], dict[int, Failure]]
"""The steps, the next states, and the runs whose strategy failed."""


class OneByOne:
    """Each run has a strategy and a state of its own."""

    def __init__(self, runs: Sequence[Run]) -> None:
        self.strategies = [run.build_strategy() for run in runs]
        self._as_built = [strategy.fingerprint() for strategy in self.strategies]

    def init(self, weights: Doubles) -> list[Any]:
        return [each.init(own) for each, own in zip(self.strategies, weights, strict=True)]

    def step(self, updates: Doubles, states: list[Any], moving: NDArray[np.bool_]) -> Steps:
        """A run that is not `moving` keeps its state, and its update is its step."""
        steps, states, failures = updates.copy(), list(states), {}
        for run in moving.nonzero()[0].tolist():
            answer = attempt(self.strategies[run].step, updates[run].copy(), states[run])
            if isinstance(answer, Failure):
                failures[run] = answer
            else:
                steps[run], states[run] = answer
        return steps, states, failures

    def state_of(self, states: list[Any], run: int) -> list[Any] | None:
        """As it would be if the run were alone. None if its strategy keeps more on `self`."""
        unchanged = self.strategies[run].fingerprint() == self._as_built[run]
        return [states[run]] if unchanged else None


class AllAtOnce:
    """A built-in optimiser treats each weight by itself, so one call steps every run."""

    def __init__(self, runs: Sequence[Run]) -> None:
        rates: Any = np.array([[run.settings.server_lr] for run in runs])
        settings = replace(runs[0].settings, server_lr=rates)
        self.strategies = [replace(runs[0], settings=settings).build_strategy()]

    def init(self, weights: Doubles) -> list[Any]:
        return [self.strategies[0].init(weights)]

    def step(self, updates: Doubles, states: list[Any], moving: NDArray[np.bool_]) -> Steps:
        """Only a run that has diverged is not `moving`, and its row no longer matters."""
        steps, state = self.strategies[0].step(updates, states[0])
        return np.where(moving[:, None], steps, updates), [state], {}

    def state_of(self, states: list[Any], run: int) -> list[Any]:
        return [mapped(lambda leaf: leaf[run] if np.ndim(leaf) else leaf, states[0])]


def optimisers_of(runs: Sequence[Run]) -> OneByOne | AllAtOnce:
    strategy = runs[0].strategy
    assert strategy is not None
    # If some clients may not answer, one run's round can be withheld while the others step.
    if len(runs) == 1 or strategy.is_users or not runs[0].schedule.is_full:
        return OneByOne(runs)
    constants = [strategy.values(run.settings) | {"server_lr": None} for run in runs]
    return AllAtOnce(runs) if constants.count(constants[0]) == len(runs) else OneByOne(runs)
