"""What a strategy's `client_step` works with: some clients of a round, and their training."""

from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fedcvr_ray.arrays import Doubles, Floats, Integers
from fedcvr_ray.strategies.state import mapped, read_only
from fedcvr_ray.streams import stream


class LocalTraining(Protocol):
    """Training on the rows of the clients at hand, which a strategy never sees."""

    ids: Integers
    sizes: Integers
    steps: NDArray[Any]
    round: int
    lr: float
    optimizer: str
    seed: int

    def train(
        self, starts: Floats, linear: Floats | None, pulls: Doubles | None, lr: float | None
    ) -> Floats: ...

    def losses(self) -> Doubles: ...

    def losses_at(self, weights: Floats) -> Doubles: ...

    def mean_steps(self) -> float: ...


class Clients:
    """Some of a round's clients. Which ones share a call varies, so treat each row by itself."""

    def __init__(self, training: LocalTraining, size: int, broadcast: Any) -> None:
        self._training, self._size = training, size
        self.ids = training.ids
        self.sizes = training.sizes
        """Each client's training patients."""
        self.steps = training.steps
        """The local steps that each takes in one call of `train`.

        With momentum, this is the number of plain steps that go as far.
        """
        self.round = training.round
        self.lr, self.optimizer = training.lr, training.optimizer
        self.broadcast = mapped(read_only, broadcast)
        """What the strategy's `broadcast` returned."""
        self.sent: dict[str, NDArray[Any]] = {}

    def __len__(self) -> int:
        return len(self.ids)

    def train(
        self,
        weights: ArrayLike,
        *,
        pull: ArrayLike | None = None,
        anchor: ArrayLike | None = None,
        linear: ArrayLike | None = None,
        lr: float | None = None,
    ) -> Floats:
        """Trains each client from `weights`, and returns the changes.

        Each gradient gains `pull * (w - anchor) + linear`, and the anchor defaults to the start.
        `weights`, `anchor` and `linear` are one vector for all, or one for each client.
        """
        starts = self._vectors("weights", weights)
        added = None if linear is None else self._vectors("linear", linear)
        pulls = None
        if pull is not None:
            pulls = np.empty(len(self))
            pulls[:] = np.ravel(pull)
            if anchor is not None:
                # The trainers pull towards the start. The rest of the term is a constant.
                shift = np.empty((len(self), self._size), np.float32)
                np.subtract(starts, self._vectors("anchor", anchor), out=shift)
                shift *= pulls.astype(np.float32)[:, None]
                added = shift if added is None else shift + added
        if added is not None and added.ndim == 1:
            added = np.broadcast_to(added, (len(self), self._size))
        return self._training.train(starts, added, pulls, lr)

    @property
    def losses(self) -> Doubles:
        """Each client's mean loss during the last call of `train`. It carries no noise."""
        return self._training.losses()

    def losses_at(self, weights: ArrayLike) -> Doubles:
        """Each client's mean loss over all its rows at these weights. It carries no noise."""
        return self._training.losses_at(self._vectors("weights", weights))

    @property
    def mean_steps(self) -> float:
        """The weighted mean of all clients' `steps` when none straggles. It is public."""
        return self._training.mean_steps()

    def send(self, **values: ArrayLike) -> None:
        """Sends further values to the server. They pass no mechanism, so the run has no ε."""
        for name, given in values.items():
            if np.shape(given)[:1] != (len(self),):
                raise ValueError(
                    f"send() needs one row of {name} for each of the {len(self)} clients, and "
                    f"got shape {np.shape(given)}"
                )
            self.sent[name] = np.array(given)

    def generators(self) -> list[np.random.Generator]:
        """A random generator for each client, which follows the seed, the round and the client."""
        seed = self._training.seed
        return [stream(seed, "strategy", self.round, client) for client in self.ids.tolist()]

    def _vectors(self, name: str, given: ArrayLike) -> Floats:
        vectors = np.asarray(given, np.float32)
        if vectors.shape not in ((self._size,), (len(self), self._size)):
            raise ValueError(
                f"train() needs {name} of shape ({self._size},) or ({len(self)}, {self._size}), "
                f"and got {vectors.shape}"
            )
        return vectors
