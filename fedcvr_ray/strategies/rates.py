"""Each built-in strategy's server rate in a private run, from public numbers alone."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from fedcvr_ray.strategies.base import Strategy
from fedcvr_ray.strategies.recipes import FedAdagrad, FedAdam, FedAvg, FedAvgM, FedCVR, Personal


class RateFacts(NamedTuple):
    """The public numbers from which a private run's server rate is chosen."""

    rounds: int
    inputs: int
    weights: int
    noise: float
    """Its deviation in each coordinate of the mean update."""
    stable: float
    """The rate at which plain steps still converge."""
    pull: float
    """How far `mu` moves a client towards the global weights in a round, as a share of the way."""

    @property
    def stride(self) -> float:
        """A step that noise can take in every round without carrying the weights far."""
        return float(1 / (math.sqrt(self.rounds * self.inputs) * self.weights**0.25))

    def plain(self, share_of_stable: float, strides: float) -> float:
        noisy = strides * self.stride / self.noise if self.noise else math.inf
        return min(share_of_stable * self.stable, noisy)


RATE_RULES: dict[type[Strategy], Callable[[RateFacts], float]] = {
    FedAvg: lambda run: run.plain(1, 2.5),
    Personal: lambda run: min(run.plain(1, 2.5), max(1, 1 / run.pull) if run.pull else math.inf),
    FedAvgM: lambda run: run.plain(0.15, 0.25),
    FedAdagrad: lambda run: 1.1 * run.stride * math.sqrt(run.rounds),
    FedAdam: lambda run: 1.6 * run.stride,
    FedCVR: lambda run: 2.25 * run.stride,
}
"""The constants were chosen on validation rows, by one procedure for all (docs/method.md)."""


def rate_rule(definition: Any) -> Callable[[RateFacts], float] | None:
    """A subclass takes its parent's rule, unless it declares a `server_lr` of its own."""
    for each in getattr(definition, "__mro__", ()):
        if each in RATE_RULES or "server_lr" in vars(each):
            return RATE_RULES.get(each)
    return None
