"""`central`: clients clip their updates, and a trusted server adds noise to the sum."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np

from fedcvr_ray.arrays import Doubles, Integers
from fedcvr_ray.privacy.conditions import Breach, DataFacts
from fedcvr_ray.privacy.mechanisms.base import CohortTotals, Exposures, Private, Release, fixed_clip
from fedcvr_ray.privacy.schedule import Schedule
from fedcvr_ray.settings import Settings
from fedcvr_ray.strategies.traits import Traits, Use
from fedcvr_ray.streams import stream

# Adaptive clipping, with the values of Andrew et al. (2021).
FIRST_ADAPTIVE_CLIP = 0.1
CLIP_LEARNING_RATE = 0.2
COUNT_SHARE = 0.1
"""The part of σ⁻² that pays for counting the clipped updates."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Central(Private):
    neighbours: ClassVar[str] = "one client, added or removed"
    allowed: ClassVar[frozenset[Use]] = frozenset(
        {Use.CLIENT_STEP, Use.CLIENT_STATE, Use.LOSSES, Use.SENT_UPDATES}
    )
    refused: ClassVar[Mapping[Use, str]] = {
        Use.SINGLE_UPDATES: "the noise is sized for a sum, and single updates carry none"
    }

    adaptive: bool = False

    @classmethod
    def create(cls, settings: Settings, traits: Traits, schedule: Schedule, key: bytes) -> Self:
        adaptive = settings.clip == "adaptive"
        # A client's state remembers the rounds that it joined, so later updates can betray them.
        secret = Use.CLIENT_STATE not in traits.uses
        return cls(
            schedule=replace(schedule, key=key) if secret else schedule,
            key=key,
            sigma=float(settings.sigma or 0),
            first_clip=FIRST_ADAPTIVE_CLIP if adaptive else fixed_clip(settings),
            adaptive=adaptive,
            hides_cohorts=secret,
        )

    def release(
        self, total: Doubles, cohort: CohortTotals, round_number: int, clip: float
    ) -> Release:
        """The divisor is the expected cohort, because the real one is secret."""
        clean = total / cohort.expected_weight
        random = stream(self.key, "sum noise", round_number)
        sigma = self.sigma / math.sqrt(1 - COUNT_SHARE) if self.adaptive else self.sigma
        noised = clean + random.normal(0, sigma * clip / self.schedule.expected_cohort, len(total))
        next_clip = self._toward_median(clip, cohort, random) if self.adaptive else clip
        return Release(noised, clean, next_clip)

    def _toward_median(
        self, clip: float, cohort: CohortTotals, random: np.random.Generator
    ) -> float:
        votes = cohort.clipped - cohort.clients / 2  # each client says +½ if clipped, else −½
        votes += random.normal(0, self.sigma / (2 * math.sqrt(COUNT_SHARE)))
        # No true share lies beyond ±½, so heavy noise is kept from throwing the clip far.
        excess = min(max(votes / self.schedule.expected_cohort, -0.5), 0.5)
        return min(max(clip * math.exp(CLIP_LEARNING_RATE * excess), 1e-9), 1e9)

    def exposures(self, sizes: Integers) -> Exposures:
        if not self.hides_cohorts:
            return Exposures.alike(1.0, self.schedule.turns()[1])
        return Exposures.alike(self.schedule.rate, np.arange(1, self.schedule.rounds + 1))

    def accounting_scope(self) -> str:
        return "" if self.hides_cohorts else super().accounting_scope()

    def breaches(self, settings: Settings, data: DataFacts, traits: Traits) -> Iterator[Breach]:
        yield from super().breaches(settings, data, traits)
        if settings.weighting != "equal":
            yield Breach(
                "weighting by rows lets a large client move the sum by more than the central "
                "noise covers",
                "Use weighting = equal",
            )

    @classmethod
    def describe(cls, row: Mapping[str, Any], bound: str, noise: str) -> str:
        return (
            f"Each update was clipped to {bound}. A trusted server added {noise} to their sum and "
            "divided it by the expected number of clients."
        )
