"""The hooks of a strategy, in the order in which a round calls them."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from fedcvr_ray.arrays import Doubles, Floats
from fedcvr_ray.strategies.clients import Clients

if TYPE_CHECKING:
    from torch import Tensor


class Replies(NamedTuple):
    """What reached the server in a round, beside the mean update.

    `central` tells nobody who answered, so there it describes the expected cohort: all clients,
    each with its weight times the chance of being asked.
    """

    weight: float
    """The summed weight of the clients that answered."""
    total_weight: float
    """That of all clients."""
    client_lr: float
    reweighted: Doubles | None
    """The sum of the protected updates, under the weights that `reweight` gave."""
    weights: Doubles
    """The weight of each client that answered."""
    sent: Mapping[str, Any]
    """What `Clients.send` was given, with a row for each client that answered."""
    steps: Doubles
    """Each one's `Clients.steps`, as far as the roster tells, so that they are public."""
    mean_steps: float
    """As `Clients.mean_steps`."""


class Strategy:
    """Every hook has a default, so a strategy overrides only what it changes.

    Hooks keep nothing on `self`: what must last goes in the server's or the clients' state. In the
    clients' hooks, arrays have one row for each client.
    """

    run_defaults: ClassVar[Mapping[str, Any]] = {}
    """Other settings' defaults that suit this strategy, such as `client_lr`."""
    needs_mean: ClassVar[bool] = False
    """Whether it is wrong with any update but the mean, so that `aggregator` is refused."""

    def init(self, weights: Doubles) -> Any:
        """The server's first state: arrays and numbers, in any tuples, lists and dicts."""
        return None

    def client_init(self, weights: Floats) -> Any:
        """One client's first state, of the same kinds."""
        return None

    def broadcast(self, state: Any) -> Any:
        """What the server sends down with the weights. Clients read `clients.broadcast`."""
        return None

    def client_step(self, clients: Clients, weights: Floats, state: Any) -> tuple[Floats, Any]:
        """The clients' updates, which the mechanism then protects, and their next state."""
        return clients.train(weights), state

    def loss(self, logits: "Tensor", labels: "Tensor") -> "Tensor":
        """One loss for each row, from that row's logits and label alone."""
        from torch.nn.functional import binary_cross_entropy_with_logits

        return binary_cross_entropy_with_logits(logits, labels, reduction="none")

    def client_finish(self, clients: Clients, updates: Floats, state: Any) -> Any:
        """The clients' state, once they have seen their updates as they were sent."""
        return state

    def aggregate(self, updates: Floats, weights: Doubles, **sent: Any) -> Any:
        """One update from all the protected ones. Unless overridden, no single one travels."""
        return np.average(updates, axis=0, weights=weights)

    def reweight(self, weights: Doubles, steps: Any) -> Doubles:
        """Weights for a second sum of the protected updates, from each client's local steps."""
        return weights

    def receive(self, replies: Replies, state: Any) -> Any:
        """The server's state, once it has seen what came up beside the update."""
        return state

    def step(self, update: Doubles, state: Any) -> tuple[Doubles, Any]:
        """What to add to the weights, and the next state. The update already points downhill."""
        return update, state

    def personal(self, weights: Floats, state: Any) -> Floats:
        """Each client's own final weights, with which its site's test rows are scored."""
        return weights


HOOKS = tuple(
    name for name, member in vars(Strategy).items() if callable(member) and name[0] != "_"
)


def overridden(strategy: object) -> frozenset[str]:
    """The hooks that a strategy defines for itself. It need not subclass `Strategy`."""
    found = {name: getattr(strategy, name, None) for name in HOOKS}
    return frozenset(
        name
        for name, hook in found.items()
        if callable(hook) and getattr(hook, "__func__", None) is not getattr(Strategy, name)
    )
