"""`central`: clients clip their updates, and a trusted server adds noise to the sum."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np

from fedcvr_ray.arrays import Doubles, Integers
from fedcvr_ray.privacy.mechanisms.base import (
    CohortTotals,
    Exposures,
    Mechanism,
    Private,
    Release,
    fixed_clip,
)
from fedcvr_ray.privacy.schedule import Schedule
from fedcvr_ray.settings import Settings
from fedcvr_ray.strategies.traits import Traits, Use
from fedcvr_ray.streams import round_normals

# Adaptive clipping, with the values of Andrew et al. (2021).
FIRST_ADAPTIVE_CLIP = 0.1
CLIP_LEARNING_RATE = 0.2
COUNT_SHARE = 0.1
"""The part of σ⁻² that pays for counting the clipped updates."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Central(Private):
    neighbours: ClassVar[str] = "one client, added or removed"
    shows_cohorts: ClassVar[bool] = False
    allowed: ClassVar[frozenset[Use]] = frozenset(
        {Use.CLIENT_STEP, Use.CLIENT_STATE, Use.LOSSES, Use.SENT_UPDATES, Use.COHORT}
    )
    refused: ClassVar[Mapping[Use, str]] = {
        Use.SINGLE_UPDATES: "the noise is sized for a sum, and single updates carry none"
    }

    adaptive: bool = False

    @classmethod
    def create(cls, settings: Settings, traits: Traits, plain: Mechanism, sizes: Integers) -> Self:
        adaptive = settings.clip == "adaptive"
        # A client's state remembers the rounds that it joined, so later updates can betray them.
        secret = Use.CLIENT_STATE not in traits.uses
        return cls.like(
            plain,
            settings,
            schedule=replace(plain.schedule, key=plain.key) if secret else plain.schedule,
            first_clip=FIRST_ADAPTIVE_CLIP if adaptive else fixed_clip(settings),
            adaptive=adaptive,
            hides_cohorts=secret,
        )

    def clips(self, sizes: Integers, clips: Doubles) -> Doubles:
        """A client of less than full weight may send more, so that all move the sum equally far."""
        return clips * self.weighting.cap / self.weighting.of(sizes)

    def release(
        self, total: Doubles, cohort: CohortTotals, round_number: int, clip: float
    ) -> Release:
        """The divisor is the expected weight, because the real cohort is secret."""
        clean = total / self.expected_weight
        sigma = self.sigma / math.sqrt(1 - COUNT_SHARE) if self.adaptive else self.sigma
        deviation = sigma * clip * self.weighting.cap / self.expected_weight
        noised = clean + deviation * round_normals(self.key, "sum noise", round_number, len(total))
        next_clip = self._toward_median(clip, cohort, round_number) if self.adaptive else clip
        return Release(noised, clean, next_clip)

    def noise_factor(self, sizes: Integers) -> float:
        # Cohorts that are not secret get a σ that sampling does not lower.
        return self.weighting.cap / (
            self.weighting.total if self.hides_cohorts else self.expected_weight
        )

    def for_opening(self, schedule: Schedule, sigma: float) -> Self:
        return replace(super().for_opening(schedule, sigma), adaptive=False)

    def _toward_median(self, clip: float, cohort: CohortTotals, round_number: int) -> float:
        votes = cohort.clipped - cohort.clients / 2  # each client says +½ if clipped, else −½
        (noise,) = round_normals(self.key, "count noise", round_number, 1).tolist()
        votes += noise * self.sigma / (2 * math.sqrt(COUNT_SHARE))
        # No true share lies beyond ±½, so heavy noise is kept from throwing the clip far.
        excess = min(max(votes / self.schedule.expected_cohort, -0.5), 0.5)
        return min(max(clip * math.exp(CLIP_LEARNING_RATE * excess), 1e-9), 1e9)

    def exposures(self, sizes: Integers) -> Exposures:
        if not self.hides_cohorts:
            return Exposures.alike(1.0, self.schedule.turns()[1])
        return Exposures.alike(self.schedule.rate, np.arange(1, self.schedule.rounds + 1))

    def accounting_scope(self) -> str:
        return "" if self.hides_cohorts else super().accounting_scope()

    @classmethod
    def describe(cls, row: Mapping[str, Any], bound: str, noise: str) -> str:
        scaled = "scaled by its client's share of the largest weight and "
        return (
            f"Each update was {scaled * (row['weighting'] != 'equal')}clipped to {bound}. A "
            f"trusted server added {noise} to their sum and divided it by the expected weight."
        )
