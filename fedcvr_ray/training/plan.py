"""What a trainer is asked to do, and what it answers."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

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
    seed: int = 42
    momentum: float = 0.0
    weight_decay: float = 0.0
    """The round adds it through `pulls` and `linear`, so a trainer does not read it."""
    loss_table: Floats | None = field(default=None, compare=False, repr=False)
    """A strategy's own loss, from `loss_table`. None means the outcome's usual one."""

    @classmethod
    def from_settings(cls, settings: "Settings") -> "LocalPlan":
        return cls(
            optimizer=settings.client_optimizer,
            lr=settings.client_lr,
            local_epochs=settings.local_epochs,
            local_steps=settings.local_steps,
            batch_size=settings.batch_size,
            dropout=settings.dropout or 0.0,
            positive_weight=settings.positive_weight,
            seed=settings.seed,
            momentum=settings.client_momentum,
            weight_decay=settings.weight_decay,
        )

    def steps(self, sizes: Integers) -> Integers:
        """The steps that clients of these sizes take in a round, without DP-SGD.

        A client with no rows steps too, with a gradient of zero, so that a strategy's terms apply.
        """
        sizes = np.maximum(sizes, 1, dtype=np.int64)
        if self.local_steps is not None:
            return np.full_like(sizes, self.local_steps)
        return sizes // -self.batch_size * -(self.local_epochs or 0)

    def plain_steps(self, steps: Integers) -> Any:
        """How many steps without momentum go as far, on a constant gradient."""
        if not (decay := self.momentum):
            return steps
        return (steps - decay * (1 - decay**steps) / (1 - decay)) / (1 - decay)


@dataclass(frozen=True)
class PrivateSteps:
    """DP-SGD: Poisson batches of patients, each one's gradient clipped, noise."""

    keys: tuple[bytes, ...] = field(repr=False)
    """One for each run. The arrays have an entry for each client."""
    clip: float
    sigmas: Doubles
    rates: Doubles
    steps: Integers

    @staticmethod
    def joined(parts: "Sequence[PrivateSteps | None]") -> "PrivateSteps | None":
        """One run's clients after another's. The runs have one clip, or none has DP-SGD."""
        runs = [part for part in parts if part]
        if len(runs) < 2:
            return parts[0]
        return PrivateSteps(
            tuple(key for run in runs for key in run.keys),
            runs[0].clip,
            np.concatenate([run.sigmas for run in runs]),
            np.concatenate([run.rates for run in runs]),
            np.concatenate([run.steps for run in runs]),
        )

    def of(self, at: Integers) -> "PrivateSteps":
        return PrivateSteps(self.keys, self.clip, self.sigmas[at], self.rates[at], self.steps[at])


@dataclass(frozen=True)
class LocalResults:
    """One row or entry for each client."""

    updates: Floats
    losses: Doubles
    """The mean loss of the rows seen; 0 if there were none."""
    clipped: Integers
    seen: Integers


class Trainer(Protocol):
    """Trains several clients in one call. A client's result does not depend on the others."""

    def train(
        self,
        weights: Floats,
        rows: ClientRows,
        clients: Integers,
        round_number: int,
        linear: Floats | None = None,
        private: PrivateSteps | None = None,
        pulls: Doubles | None = None,
        lr: float | None = None,
        runs: Integers | None = None,
        steps: Integers | None = None,
    ) -> LocalResults:
        """Trains from `weights`: one vector for all the clients, or a row for each.

        After any noise, each of client k's gradients gains `linear[k] + pulls[k] * (w - start)`.
        `lr` replaces the plan's rate. With `runs`, client k has the weights, the plan and the
        privacy key of run `runs[k]`. `steps` replaces the plan's steps, but not DP-SGD's.
        """
