"""What a strategy does, found by trying it on made-up clients before any work starts.

A mechanism judges a strategy by these traits, and the round holds it to them.
"""

import hashlib
from dataclasses import dataclass
from enum import Enum
from typing import Any

import numpy as np

from fedcvr_ray.arrays import Doubles, Floats, Integers
from fedcvr_ray.errors import InputError
from fedcvr_ray.settings import Settings
from fedcvr_ray.strategies.base import Replies
from fedcvr_ray.strategies.checked import CheckedStrategy
from fedcvr_ray.strategies.clients import Clients
from fedcvr_ray.strategies.state import Leaves, leaves
from fedcvr_ray.streams import stream

_CLIENTS, _ROUNDS = 5, 2
_LARGEST_TRIAL = 2**22
"""A large model is tried on fewer clients, so that they hold about this many values."""


class Use(Enum):
    """Whatever a strategy does beyond a server step on the mean. The value ends a sentence."""

    CLIENT_STEP = "has a client_step of its own"
    CLIENT_STATE = "keeps state at the clients"
    LOSSES = "reads the clients' losses, which carry no noise"
    SENT_UPDATES = "reads each update after the mechanism"
    SINGLE_UPDATES = "has a rule over single updates"
    SECOND_SUM = "takes a second sum of the updates"
    SENT_VALUES = "sends values to the server beside its update, outside the mechanism"
    PERSONAL = "keeps personal models"
    COHORT = "has a receive hook"


_USE_OF_HOOK = {
    "client_step": Use.CLIENT_STEP,
    "client_finish": Use.SENT_UPDATES,
    "aggregate": Use.SINGLE_UPDATES,
    "reweight": Use.SECOND_SUM,
    "personal": Use.PERSONAL,
    "receive": Use.COHORT,
}


@dataclass(frozen=True)
class Traits:
    uses: frozenset[Use] = frozenset()
    passes: int = 1
    """The most calls of `Clients.train` in a round."""
    sends: tuple[str, ...] = ()
    state_bytes: int = 0
    """Of one client's state."""
    bytes_down: int = 0
    """What one client is sent beside the weights, at four bytes a number."""
    bytes_up: int = 0
    behaviour: str = ""
    """A hash of the trial's outcome, which shows a change in anything that the code reads."""


class _MadeUpTraining:
    """Updates that differ by client, round and pass, and move with each argument of `train`."""

    def __init__(self, ids: Integers, round_number: int, settings: Settings, size: int) -> None:
        self.ids, self.sizes, self.steps = ids, 10 + 7 * ids, 2 + ids
        self.round, self.seed, self.size = round_number, 0, size
        self.lr, self.optimizer = settings.client_lr, str(settings.client_optimizer)
        self.passes, self.read_losses = 0, False

    def train(
        self, starts: Floats, linear: Floats | None, pulls: Doubles | None, lr: float | None
    ) -> Floats:
        self.passes += 1
        draws = [
            stream(k, "trial", self.round, self.passes).normal(size=self.size) for k in self.ids
        ]
        gradients = np.array(draws) * (1 + self.ids[:, None]) + starts
        gradients += 0 if linear is None else linear
        gradients /= 1 if pulls is None else 1 + np.abs(pulls[:, None])
        return (-min(lr or self.lr, 1) * gradients).astype(np.float32)

    def losses(self) -> Doubles:
        self.read_losses = True
        return 0.3 + 0.1 * self.ids

    def losses_at(self, weights: Floats) -> Doubles:
        return self.losses()

    def mean_steps(self) -> float:
        return 4.0


@np.errstate(all="ignore")  # Rates that overflow are for the run to report.
def try_out(
    at_clients: CheckedStrategy,
    at_server: CheckedStrategy,
    settings: Settings,
    size: int,
    trainable: int,
    cohort: int,
) -> Traits:
    """Takes two instances of one strategy through a few rounds, as a run would."""
    count = min(_CLIENTS, max(3, _LARGEST_TRIAL // size))
    weights = stream(0, "trial weights").normal(0, 0.1, size).astype(np.float32)
    hooks, ids = at_server.hooks, np.arange(count)
    state = at_server.init(weights[:trainable].astype(np.float64))
    client_state = at_clients.client_init(weights, count)
    as_built, uses = at_clients.fingerprint(), {_USE_OF_HOOK[h] for h in hooks & {*_USE_OF_HOOK}}
    passes = 0

    for number in range(1, _ROUNDS + 1):
        broadcast = at_server.broadcast(state)

        def turn(part: slice, own: Leaves, number: int = number, sent: Any = broadcast) -> Any:
            training = _MadeUpTraining(ids[part], number, settings, size)
            clients = Clients(training, size, sent)
            updates = at_clients.client_step(clients, weights, own)  # noqa: B023
            at_clients.client_finish(clients, updates.copy(), own)
            second = at_clients.reweight(clients.sizes.astype(float), clients.steps)
            return training, clients.sent, [updates, second, *own, *clients.sent.values()]

        alone = [leaf[1:2].copy() for leaf in client_state]
        training, sent, together = turn(slice(None), client_state)
        _check_apart(at_clients, as_built, together, turn(slice(1, 2), alone)[2])
        passes = max(passes, training.passes)
        uses |= {Use.LOSSES} if training.read_losses else set()

        # A rule may need as many updates as a real round has, so the clients are repeated.
        each = np.arange(min(cohort, max(count, _LARGEST_TRIAL // size))) % count
        updates, shares = together[0][each], training.sizes[each].astype(float)
        sent = {name: values[each] for name, values in sent.items()}
        reweighted, total = None, float(shares.sum())
        if "reweight" in hooks:
            reweighted = together[1][each] @ updates
        update = at_server.aggregate(updates, shares, sent)
        steps = training.steps[each].astype(float), training.mean_steps()
        replies = Replies(total, total, settings.client_lr, reweighted, shares, sent, *steps)
        step, state = at_server.step(update[:trainable], at_server.receive(replies, state))
        weights = weights + np.append(step, update[trainable:]).astype(np.float32)

    if "personal" in hooks:
        at_clients.personal(weights, client_state, count, _ROUNDS)
    if sent and not hooks & {"aggregate", "receive"}:
        raise InputError(
            f"{at_server.label} sends {', '.join(sent)}, but nothing reads it at the server. "
            "Define aggregate or receive."
        )
    uses |= {
        use for use, used in ((Use.CLIENT_STATE, client_state), (Use.SENT_VALUES, sent)) if used
    }
    return Traits(
        uses=frozenset(uses),
        passes=passes,
        sends=tuple(sorted(sent)),
        state_bytes=sum(leaf[0].nbytes for leaf in client_state),
        bytes_down=4 * sum(leaf.size for leaf in leaves(broadcast)),
        bytes_up=4 * (sum(each[0].size for each in sent.values()) + size * ("reweight" in hooks)),
        behaviour=hashlib.sha256(f"{np.abs(weights, dtype=float).sum():.6e}".encode()).hexdigest(),
    )


def _check_apart(strategy: CheckedStrategy, as_built: str, together: Leaves, alone: Leaves) -> None:
    """Clients that influence each other would tie a result to its placement, and break any ε."""
    if strategy.fingerprint() != as_built:
        raise InputError(
            f"{strategy.label} changes itself at the clients, so one client's data could reach "
            "another. Keep what must last in the state that client_init() makes."
        )
    if len(together) != len(alone) or not all(
        np.allclose(many[1], one[0], 1e-4, 1e-6 * _largest(many), equal_nan=True)
        for many, one in zip(together, alone, strict=True)
    ):
        raise InputError(
            f"{strategy.label}: a client's result depends on the other clients in the call, or "
            "on an unseeded draw. Work on each client by itself (axis=1), and take random numbers "
            "from clients.generators()."
        )


def _largest(values: Any) -> float:
    return float(np.nan_to_num(np.abs(values, dtype=float), posinf=0).max(initial=0))
