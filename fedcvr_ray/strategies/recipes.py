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
class FedNova(FedAvg):
    """FedAvg in which a client counts no more for taking more steps (Wang et al., 2020).

    Each update is scaled to the mean number of steps before it is protected. The server then scales
    their mean to the steps of those who answered, which it knows from the roster.
    """

    run_defaults: ClassVar[Mapping[str, Any]] = {"client_optimizer": "sgd", "client_lr": 0.01}

    def init(self, weights: Doubles) -> float:
        return 1.0

    def client_step(self, clients: Clients, weights: Floats, state: Any) -> tuple[Floats, Any]:
        updates = clients.train(weights)
        updates *= (clients.mean_steps / clients.steps).astype(np.float32)[:, None]
        return updates, state

    def receive(self, replies: Replies, state: float) -> float:
        return float(np.average(replies.steps, weights=replies.weights)) / replies.mean_steps

    def step(self, update: Doubles, state: float) -> tuple[Doubles, float]:
        return self.server_lr * state * update, state


@dataclass(frozen=True)
class QFedAvg(FedAvg):
    """Clients count by their loss to the power `q`, so that they fare more alike (Li et al., 2020).

    The step is shortened by an estimate of how sharply that objective curves.
    """

    run_defaults: ClassVar[Mapping[str, Any]] = {"client_optimizer": "sgd", "client_lr": 0.01}
    q: float = 1.0

    def client_step(self, clients: Clients, weights: Floats, state: Any) -> tuple[Floats, Any]:
        updates, loss = clients.train(weights), clients.losses_at(weights) + 1e-10
        squares = np.einsum("ki,ki->k", updates, updates)
        clients.send(loss=loss, damping=1 + self.q * squares / (clients.lr * loss))
        return updates, state

    def aggregate(self, updates: Floats, weights: Doubles, **sent: Any) -> Any:
        shares = weights * (sent["loss"] / sent["loss"].max()) ** self.q
        return np.einsum("k,ki", shares.astype(np.float32), updates) / sum(shares * sent["damping"])


class Drift(NamedTuple):
    total: Doubles
    """The weighted mean, over all clients, of the sum of each one's updates so far."""
    share: float
    """The weight of those who answered in this round, over that of all."""


@dataclass(frozen=True)
class FedDyn(FedAvg):
    """A penalty for each client that moves its minimum to the common one (Acar et al., 2021).

    A client's state is the sum of its updates as they were sent, which spends no privacy.
    """

    run_defaults: ClassVar[Mapping[str, Any]] = {"client_optimizer": "sgd", "client_lr": 0.1}
    needs_mean: ClassVar[bool] = True
    server_lr: float = 1.0  # The drift acts as momentum, so FedAvg's private rate is too high.
    mu: float = 0.1

    def init(self, weights: Doubles) -> Drift:
        return Drift(np.zeros_like(weights), 0.0)

    def client_init(self, weights: Floats) -> Floats:
        return np.zeros_like(weights)

    def client_step(self, clients: Clients, weights: Floats, state: Floats) -> tuple[Floats, Any]:
        return clients.train(weights, pull=self.mu, linear=self.mu * state), state

    def client_finish(self, clients: Clients, updates: Floats, state: Floats) -> Floats:
        state += updates
        return state

    def receive(self, replies: Replies, state: Drift) -> Drift:
        return state._replace(share=replies.weight / replies.total_weight)

    def step(self, update: Doubles, state: Drift) -> tuple[Doubles, Drift]:
        if not state.share:  # Nobody answered.
            return update, state
        total = state.total + state.share * update
        return self.server_lr * (update + total), Drift(total, 0.0)


@dataclass(frozen=True)
class Personal(FedAvg):
    """Each client keeps a model of its own, which `mu` pulls towards the global weights.

    That model moves by `server_lr` times its update, as the global one does. The papers have 1.
    """

    mu: float = 1.0

    def client_init(self, weights: Floats) -> Floats:
        return weights

    def personal(self, weights: Floats, state: Floats) -> Floats:
        return state


@dataclass(frozen=True)
class Ditto(Personal):
    """FedAvg, and a second pass in which each client trains its own model (arXiv:2012.04221)."""

    def client_step(self, clients: Clients, weights: Floats, state: Floats) -> tuple[Floats, Any]:
        updates = clients.train(weights)
        state += self.server_lr * clients.train(state, pull=self.mu, anchor=weights)
        return updates, state


@dataclass(frozen=True)
class MRMTL(Personal):
    """Clients train only their own models, whose mean is the global one (Liu et al., 2022)."""

    needs_mean: ClassVar[bool] = True

    def init(self, weights: Doubles) -> float:
        return 0.0

    def client_step(self, clients: Clients, weights: Floats, state: Floats) -> tuple[Floats, Any]:
        updates = clients.train(state, pull=self.mu, anchor=weights)
        state += self.server_lr * updates
        return updates, state

    def receive(self, replies: Replies, state: float) -> float:
        """The share of the mean that moves: the others' models stay as they were."""
        return replies.weight / replies.total_weight

    def step(self, update: Doubles, state: float) -> tuple[Doubles, float]:
        return self.server_lr * state * update, state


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
    "fednova": FedNova,
    "feddyn": FedDyn,
    "qfedavg": QFedAvg,
    "mr-mtl": MRMTL,
    "ditto": Ditto,
}


def equals_fedavg(
    strategy: str, *, one_step: bool, equal_steps: bool, plain_mean_of_all: bool
) -> bool:
    """Whether a built-in strategy only repeats FedAvg's run.

    FedProx's term is zero at a client's first step. After one step each, SCAFFOLD's corrections
    cancel in the mean, if every client answers and no update is clipped. FedNova scales nothing if
    all clients take the same number of steps.
    """
    return {
        "fedprox": one_step,
        "scaffold": one_step and plain_mean_of_all,
        "fednova": equal_steps,
    }.get(strategy, False)
