"""What a trainer is asked to do, and what it answers."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

import numpy as np

from fedcvr_ray.arrays import ClientRows, Doubles, Floats, Integers

if TYPE_CHECKING:
    from fedcvr_ray.settings import Settings

BETA1, BETA2, EPSILON = 0.9, 0.999, 1e-8
"""Of the clients' Adam."""


@dataclass(frozen=True)
class LocalPlan:
    """How every client trains in a round. `local_steps`, if given, replaces `local_epochs`."""

    optimizer: str = "adam"
    lr: float = 0.001
    local_epochs: int | None = 5
    local_steps: int | None = None
    batch_size: int = 32
    dropout: float = 0.0
    positive_weight: float = 1.0
    mu: float = 0.0
    seed: int = 42

    @classmethod
    def from_settings(cls, settings: "Settings", seed: int) -> "LocalPlan":
        return cls(
            optimizer=settings.client_optimizer,
            lr=settings.client_lr,
            local_epochs=settings.local_epochs,
            local_steps=settings.local_steps,
            batch_size=settings.batch_size,
            dropout=settings.dropout or 0.0,
            positive_weight=settings.positive_weight,
            mu=settings.mu or 0.0,
            seed=seed,
        )

    def steps(self, sizes: Integers) -> Integers:
        """The steps that clients of these sizes take in a round, without `record`."""
        sizes = np.asarray(sizes, np.int64)
        if self.local_steps is not None:
            return np.sign(sizes) * self.local_steps
        return sizes // -self.batch_size * -(self.local_epochs or 0)


@dataclass(frozen=True)
class PrivateSteps:
    """DP-SGD: Poisson batches of patients, each one's gradient clipped, noise."""

    key: bytes = field(repr=False)
    clip: float
    sigmas: Doubles
    rates: Doubles
    steps: Integers


@dataclass(frozen=True)
class LocalResults:
    """One row or entry for each client. The trainer's next call may overwrite `updates`."""

    updates: Floats
    losses: Doubles
    """The mean loss of the rows seen; 0 if there were none."""
    clipped: Integers
    seen: Integers


class Trainer(Protocol):
    """Trains clients from the same weights. A client's result does not depend on the others."""

    def train(
        self,
        weights: Floats,
        rows: ClientRows,
        clients: Integers,
        round_number: int,
        corrections: Floats | None = None,
        private: PrivateSteps | None = None,
    ) -> LocalResults:
        """`corrections[k]` is added to each of client k's gradients, after any noise."""
