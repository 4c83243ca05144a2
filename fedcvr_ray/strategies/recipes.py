"""The built-in strategies. Each field is a setting of the same name, with its default."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from fedcvr_ray.arrays import Doubles, Floats, Integers
from fedcvr_ray.errors import InputError
from fedcvr_ray.strategies.base import Replies, Strategy
from fedcvr_ray.strategies.clients import Clients


class Moments(NamedTuple):
    m: Doubles
    v: Doubles
    steps: int


def moving_average(average: Doubles, value: Doubles, decay: float) -> Doubles:
    return decay * average + (1 - decay) * value


def debias(average: Doubles, decay: float, steps: int) -> Doubles:
    """Undoes the pull of a moving average towards the zero that it started from."""
    return average * (1 / (1 - decay**steps))


@dataclass(frozen=True)
class FedAvg(Strategy):
    """The mean update itself (McMahan et al., 2017)."""

    server_lr: float = 1.0

    def step(self, update: Doubles, state: Any) -> tuple[Doubles, Any]:
        return self.server_lr * update, state


@dataclass(frozen=True)
class FedProx(FedAvg):
    """FedAvg whose clients are pulled towards the global weights by `mu` (Li et al., 2020)."""

    mu: float = 0.01

    def client_step(self, clients: Clients, weights: Floats, state: Any) -> tuple[Floats, Any]:
        return clients.train(weights, pull=self.mu), state


@dataclass(frozen=True)
class Scaffold(FedAvg):
    """FedAvg whose clients correct their drift (Karimireddy et al., 2020, option II).

    A client's state is its control variate, and the server's is the weighted mean of them all.
    Both are worked out from the updates as they were sent, so they spend no privacy.
    """

    run_defaults: ClassVar[Mapping[str, Any]] = {"client_optimizer": "sgd", "client_lr": 0.01}

    def init(self, weights: Doubles) -> Any:
        return 0.0

    def client_init(self, weights: Floats) -> Floats:
        return np.zeros_like(weights)

    def broadcast(self, state: Doubles) -> Floats:
        return np.asarray(state, np.float32)

    def client_step(self, clients: Clients, weights: Floats, state: Floats) -> tuple[Floats, Any]:
        if clients.optimizer != "sgd":
            raise InputError(
                "scaffold needs client_optimizer = sgd, because its control variates are averages "
                "of plain gradients. Leave client_optimizer out, or give it an [[arm]] of its own."
            )
        return clients.train(weights, linear=clients.broadcast - state), state

    def client_finish(self, clients: Clients, updates: Floats, state: Floats) -> Floats:
        updates *= (-1 / (clients.steps * clients.lr)).astype(np.float32)[:, None]
        state -= clients.broadcast
        state += updates
        return state

    def reweight(self, weights: Doubles, steps: Integers) -> Doubles:
        return weights / steps

    def receive(self, replies: Replies, state: Doubles) -> Doubles:
        assert replies.reweighted is not None
        gradients = replies.reweighted / -replies.client_lr
        return state + (gradients - replies.weight * state) / replies.total_weight


@dataclass(frozen=True)
class FedAvgM(Strategy):
    """Heavy-ball momentum on the server (Hsu et al., 2019)."""

    server_lr: float = 1.0
    beta1: float = 0.9

    def init(self, weights: Doubles) -> Doubles:
        return np.zeros_like(weights)

    def step(self, update: Doubles, state: Doubles) -> tuple[Doubles, Doubles]:
        momentum = self.beta1 * state + update
        return self.server_lr * momentum, momentum


@dataclass(frozen=True)
class FedAdagrad(Strategy):
    """Steps scaled by the root of all squared updates so far (Reddi et al., 2021)."""

    server_lr: float = 0.01
    beta1: float = 0.0
    tau: float = 1e-3

    def init(self, weights: Doubles) -> Moments:
        return Moments(np.zeros_like(weights), np.zeros_like(weights), 0)

    def step(self, update: Doubles, state: Moments) -> tuple[Doubles, Moments]:
        moments = Moments(
            moving_average(state.m, update, self.beta1),
            self.second_moment(state.v, update**2),
            state.steps + 1,
        )
        m, v = self.estimates(moments)
        return self.server_lr * m / (np.sqrt(v) + self.tau), moments

    def second_moment(self, v: Doubles, squared: Doubles) -> Doubles:
        return v + squared

    def estimates(self, moments: Moments) -> tuple[Doubles, Doubles]:
        return moments.m, moments.v


@dataclass(frozen=True)
class FedAdam(FedAdagrad):
    """Adam on the server, without bias correction (Reddi et al., 2021)."""

    beta1: float = 0.9
    beta2: float = 0.99

    def second_moment(self, v: Doubles, squared: Doubles) -> Doubles:
        return moving_average(v, squared, self.beta2)


@dataclass(frozen=True)
class FedYogi(FedAdam):
    """FedAdam whose second moment moves additively (Reddi et al., 2021)."""

    def second_moment(self, v: Doubles, squared: Doubles) -> Doubles:
        return v - (1 - self.beta2) * squared * np.sign(v - squared)


@dataclass(frozen=True)
class FedCVR(FedAdam):
    """Bias-corrected Adam on the server (Tertulino, Almeida and Alencar)."""

    beta2: float = 0.999
    tau: float = 1e-8

    def estimates(self, moments: Moments) -> tuple[Doubles, Doubles]:
        m, v, steps = moments
        return debias(m, self.beta1, steps), debias(v, self.beta2, steps)


BUILT_IN: dict[str, type[Strategy]] = {
    "fedavg": FedAvg,
    "fedavgm": FedAvgM,
    "fedprox": FedProx,
    "scaffold": Scaffold,
    "fedadam": FedAdam,
    "fedyogi": FedYogi,
    "fedadagrad": FedAdagrad,
    "fedcvr": FedCVR,
}


def equals_fedavg(strategy: str, *, one_step: bool, plain_mean_of_all: bool) -> bool:
    """Whether a built-in strategy only repeats FedAvg's run.

    FedProx's term is zero at a client's first step. After one step each, SCAFFOLD's corrections
    cancel in the mean, if every client answers and no update is clipped.
    """
    return one_step and (strategy == "fedprox" or (strategy == "scaffold" and plain_mean_of_all))
