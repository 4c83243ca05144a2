"""`secure`: DP-SGD whose noise is shared among the clients, as secure aggregation allows.

The protocol's result is the plain sum of the messages, so the protocol itself is not simulated.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np

from fedcvr_ray.arrays import Doubles, Integers
from fedcvr_ray.errors import InputError
from fedcvr_ray.privacy.conditions import Breach, DataFacts
from fedcvr_ray.privacy.mechanisms.base import (
    CohortTotals,
    Exposures,
    Mechanism,
    Release,
    fixed_clip,
)
from fedcvr_ray.privacy.mechanisms.record import Record
from fedcvr_ray.privacy.schedule import Batches
from fedcvr_ray.settings import Settings
from fedcvr_ray.strategies.traits import Traits, Use
from fedcvr_ray.training.plan import PrivateSteps

SHORT_ROUNDS = 0.01
"""The quorum is set so that fewer than this share of the rounds fall short of it."""
_ONE_MESSAGE = (
    "one client's message carries only a share of the noise, so only their sum is private"
)


@dataclass(frozen=True, kw_only=True, eq=False)
class Secure(Record):
    """Any `honest` clients' noise adds up to σ, so ε is that of `record` at the same σ."""

    allowed: ClassVar[frozenset[Use]] = frozenset({Use.COHORT})
    refused: ClassVar[Mapping[Use, str]] = dict.fromkeys(
        [use for use in Use if use not in (Use.SENT_VALUES, Use.COHORT)], _ONE_MESSAGE
    )
    protects_alone: ClassVar[bool] = False
    own_settings: ClassVar[tuple[str, ...]] = ("sampling_rate", "honest_share")

    honest_share: float

    @classmethod
    def create(cls, settings: Settings, traits: Traits, plain: Mechanism, sizes: Integers) -> Self:
        # All clients sample at one rate, or the sum would not be one Gaussian mechanism.
        rate = settings.sampling_rate or min(1.0, settings.batch_size / float(sizes.mean()))
        batches = replace(Batches.from_settings(settings), sampling_rate=rate)
        needs = {
            "local_steps = 1": batches.steps(np.array([rate]))[0] == 1,
            "client_optimizer = sgd": settings.client_optimizer == "sgd",
            "client_momentum = 0": not settings.client_momentum,
            "weighting = rows": settings.weighting == "rows",
            "finetune_epochs = 0": not settings.finetune_epochs,
        }
        if unmet := [need for need, met in needs.items() if not met]:
            raise InputError(
                f"mechanism = secure needs {unmet[0]}: {_ONE_MESSAGE}.\n"
                "Set that, or use mechanism = record."
            )
        return cls.like(
            plain,
            settings,
            batches=batches,
            gradient_clip=fixed_clip(settings),
            honest_share=settings.honest_share,
        )

    @property
    def noises_messages(self) -> bool:
        return False

    @cached_property
    def quorum(self) -> int:
        """The fewest answers with which a round is released."""
        clients, chance = self.schedule.clients, self.schedule.rate * (1 - self.schedule.dropout)
        if chance == 1:
            return clients
        from scipy.special import bdtr

        at_most = bdtr(np.arange(clients + 1), clients, chance)
        return max(1, int(np.searchsorted(at_most, SHORT_ROUNDS)))

    @cached_property
    def honest(self) -> int:
        """How many clients' noise is counted on. A hospital knows its own, so never all."""
        share = math.floor(self.honest_share * self.quorum + 1e-9)
        return max(1, min(self.quorum - 1, share, self._fewest_without_attackers))

    @cached_property
    def _fewest_without_attackers(self) -> int:
        """The fewest clients other than attackers who answer in a round that is released."""
        schedule = self.schedule
        if not schedule.attackers:
            return self.quorum
        numbers = range(1, schedule.rounds + 1) or [0]  # The opening's schedule has round 0 alone.
        cohorts = (schedule.cohort(number).clients for number in numbers)
        released = (each for each in cohorts if len(each) >= self.quorum)
        return min((int(np.sum(~schedule.is_attacker[each])) for each in released), default=1)

    def breaches(self, settings: Settings, data: DataFacts, traits: Traits) -> Iterator[Breach]:
        yield from super().breaches(settings, data, traits)
        if not self._fewest_without_attackers:
            yield Breach(
                "in some round only attackers answer, and their noise cannot be counted on",
                "Ask more clients in a round, or lower attackers",
            )

    def private_steps(self, clients: Integers, sizes: Integers) -> PrivateSteps:
        steps = super().private_steps(clients, sizes)
        return replace(steps, sigmas=steps.sigmas / math.sqrt(self.honest))

    def release(
        self, total: Doubles, cohort: CohortTotals, round_number: int, clip: float
    ) -> Release:
        if cohort.clients < self.quorum:
            return Release(np.zeros_like(total), np.zeros_like(total), clip, withheld=True)
        mean = total / (self.expected_weight * (1 - self.schedule.dropout))
        return Release(mean, mean, clip)

    def exposures(self, sizes: Integers) -> Exposures:
        rate = float(self.batches.rates(sizes[:1])[0])
        return Exposures.alike(rate, self.schedule.turns()[1])

    def noise_factor(self, sizes: Integers) -> float:
        answering = self.schedule.rate * (1 - self.schedule.dropout)
        shares = max(1.0, answering * self.schedule.clients) / self.honest
        return math.sqrt(shares) / (answering * self.weighting.total)

    def accounting_scope(self) -> str:
        return (
            f"{super().accounting_scope()}. A round was released only if t = {self.quorum:,} "
            f"clients answered, and ε counts the noise of h = {self.honest:,} of them"
        )

    @classmethod
    def describe(cls, row: Mapping[str, Any], bound: str, noise: str) -> str:
        rate = row.get("sampling_rate")
        batch = f"a Poisson batch (rate {rate:g})" if rate else "a Poisson batch"
        return (
            f"Each client summed the gradients of {'all its patients' if rate == 1 else batch}, "
            f"each clipped to {bound}, and added a share of {noise}, such that any h shares make "
            "the whole. The server saw only the total, as under secure aggregation, whose protocol "
            "was not simulated. The guarantee trusts that protocol, and that at least h of the "
            "clients who answer add their noise and keep it secret."
        )
