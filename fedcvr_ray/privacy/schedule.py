"""Who takes part in a round, who straggles or attacks, and how clients are weighted and sample."""

from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedcvr_ray.arrays import Doubles, Integers
from fedcvr_ray.settings import Settings
from fedcvr_ray.streams import stream


class Cohort(NamedTuple):
    asked: int
    clients: Integers
    """Those who answer, in order."""


@dataclass(frozen=True)
class Schedule:
    """Each of `clients` is asked in each of `rounds` with probability `rate`, independently."""

    key: bytes = field(repr=False)
    clients: int
    rate: float
    rounds: int
    dropout: float = 0.0
    """The chance that a client who is asked does not answer."""
    stragglers: float = 0.0
    """The chance that a client finishes only some of its steps."""
    attackers: int = 0
    seed: int = 0
    """Who straggles and who attacks follow from it, and are no secret."""

    @property
    def expected_cohort(self) -> float:
        return self.rate * self.clients

    @property
    def is_full(self) -> bool:
        """Whether every client answers in every round."""
        return self.rate == 1 and not self.dropout

    def cohort(self, round_number: int) -> Cohort:
        asked = self.asked(round_number)
        if not self.dropout:
            return Cohort(len(asked), asked)
        # Dropout is drawn by position in the cohort, so it must be as secret as the cohort is.
        draws = stream(self.key, "client dropout", round_number).random(len(asked))
        return Cohort(len(asked), asked[draws >= self.dropout])

    def asked(self, round_number: int) -> Integers:
        if self.rate == 1:
            return np.arange(self.clients)
        # A binomial count and then a uniform subset is a Poisson sample, at the cohort's cost.
        random = stream(self.key, "cohort", round_number)
        size = random.binomial(self.clients, self.rate)
        return np.sort(random.choice(self.clients, size, replace=False, shuffle=False))

    def steps_taken(self, round_number: int, clients: Integers, steps: Integers) -> Integers:
        """A straggler takes from one step to all but one, each number with the same chance.

        Each client has its own draw, so that one's presence changes nobody else's update.
        """
        if not self.stragglers:
            return steps
        done = _uniforms(self.seed, round_number, self.clients)[clients] / self.stragglers
        return np.where(done < 1, 1 + done * (steps - 1), steps).astype(np.int64)

    @cached_property
    def is_attacker(self) -> NDArray[np.bool_]:
        """For each client. With one seed, more attackers include the fewer."""
        return stream(self.seed, "attackers").permutation(self.clients) < self.attackers

    def turns(self) -> tuple[Integers, Integers]:
        """Each client's number of rounds, and the most that any has joined by each round."""
        if self.rate == 1:
            return np.broadcast_to(self.rounds, self.clients), np.arange(1, self.rounds + 1)
        counts = np.zeros(self.clients, np.int64)
        most = np.zeros(self.rounds, np.int64)
        for index in range(self.rounds):
            cohort = self.asked(index + 1)
            counts[cohort] += 1
            most[index] = counts[cohort].max(initial=0)
        return counts, np.maximum.accumulate(most)


@lru_cache(maxsize=4)
def _uniforms(seed: int, round_number: int, clients: int) -> Doubles:
    return stream(seed, "stragglers", round_number).random(clients)


@dataclass(frozen=True)
class Weighting:
    """A client's weight in the mean is its number of patients, up to `cap`."""

    cap: int
    total: int

    @classmethod
    def named(cls, name: str, sizes: Integers) -> "Weighting":
        cap = int({"rows": sizes.max(), "equal": 1, "capped": sizes.mean()}[name])
        return cls(cap, int(np.minimum(sizes, cap).sum()))

    def of(self, sizes: Integers) -> Integers:
        return np.minimum(sizes, self.cap)


@dataclass(frozen=True)
class Batches:
    """Poisson batches. One of `local_epochs` and `local_steps` is set."""

    sampling_rate: float | None
    batch_size: int
    local_epochs: int | None
    local_steps: int | None

    @classmethod
    def from_settings(cls, settings: Settings) -> "Batches":
        epochs = None if settings.local_steps else settings.local_epochs
        return cls(settings.sampling_rate, settings.batch_size, epochs, settings.local_steps)

    def rates(self, sizes: Integers) -> Doubles:
        if self.sampling_rate is not None:
            return np.full(len(sizes), self.sampling_rate)
        return np.minimum(1.0, self.batch_size / sizes)

    def steps(self, rates: Doubles) -> Integers:
        """Steps in a round. An epoch is as many as see each patient once on average."""
        if self.local_epochs is None:
            return np.full(len(rates), self.local_steps, np.int64)
        # 1 / (32 / 1568) is a hair above 49. The cap keeps an absurd rate from overflowing.
        epoch = np.ceil(np.minimum((1 - 1e-12) / rates, 1e12))
        return self.local_epochs * epoch.astype(np.int64)
