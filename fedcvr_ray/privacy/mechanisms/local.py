"""`local`: each client clips its update and adds noise to it. This is the FedCVR paper's."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from fedcvr_ray.arrays import Doubles, Floats, Integers
from fedcvr_ray.privacy.conditions import Breach, DataFacts
from fedcvr_ray.privacy.mechanisms.base import (
    CohortTotals,
    Exposures,
    Mechanism,
    Private,
    Release,
    fixed_clip,
)
from fedcvr_ray.settings import Settings
from fedcvr_ray.strategies.traits import Traits, Use
from fedcvr_ray.streams import derive_key, round_normals

_READ_MESSAGES = frozenset({Use.SENT_UPDATES, Use.SINGLE_UPDATES, Use.SECOND_SUM})


@dataclass(frozen=True, kw_only=True, eq=False)
class Local(Private):
    """If only the mean is ever read, one draw at the server stands in for all the clients' noise.

    It has the same distribution, and costs far less.
    """

    neighbours: ClassVar[str] = "one client's data against none (it then sends noise alone)"
    allowed: ClassVar[frozenset[Use]] = _READ_MESSAGES | {
        Use.CLIENT_STEP, Use.CLIENT_STATE, Use.LOSSES, Use.COHORT,
    }  # fmt: skip

    at_each_client: bool = False

    @classmethod
    def create(cls, settings: Settings, traits: Traits, plain: Mechanism, sizes: Integers) -> Self:
        # An attacker enlarges its noise along with its update.
        at_each_client = bool(traits.uses & _READ_MESSAGES) or settings.attack == "sign-flip"
        return cls.like(
            plain, settings, first_clip=fixed_clip(settings), at_each_client=at_each_client
        )

    @property
    def noises_messages(self) -> bool:
        return self.at_each_client

    def protect(
        self, updates: Floats, clients: Integers, sizes: Integers, round_number: int, clips: Doubles
    ) -> NDArray[np.bool_]:
        clipped = super().protect(updates, clients, sizes, round_number, clips)
        if self.at_each_client and self.sigma:
            from fedcvr_ray.training.noise import add_noise

            # Its strategy reads the messages, so the run is alone in its stack.
            key = derive_key(self.key, "update noise")
            add_noise(updates, self.sigma * clips[0], key, clients, round_number)
        return clipped

    def release(
        self, total: Doubles, cohort: CohortTotals, round_number: int, clip: float
    ) -> Release:
        plain = super().release(total, cohort, round_number, clip)
        if self.at_each_client or not self.sigma or not cohort.clients:
            return plain
        deviation = self.sigma * clip * math.sqrt(cohort.squared_weight) / cohort.weight
        noise = deviation * round_normals(self.key, "mean noise", round_number, len(total))
        return Release(noise + plain.clean, plain.clean, clip)

    def exposures(self, sizes: Integers) -> Exposures:
        # The server sees who takes part, so the busiest client counts and sampling earns nothing.
        return Exposures.alike(1.0, self.schedule.turns()[1])

    def noise_factor(self, sizes: Integers) -> float:
        squares = float(np.square(self.weighting.of(sizes), dtype=float).sum())
        return math.sqrt(squares / self.schedule.rate) / self.weighting.total

    def breaches(self, settings: Settings, data: DataFacts, traits: Traits) -> Iterator[Breach]:
        yield from super().breaches(settings, data, traits)
        rows_are_secret = settings.resample or data.by_patient or not settings.benchmark_data
        if Use.SECOND_SUM in traits.uses and rows_are_secret and settings.local_steps is None:
            yield Breach(
                f"{settings.strategy} tells the server each client's local steps, which "
                "resampling, repeated visits or missing labels make depend on the data",
                "Set local_steps",
            )

    def audited(self) -> Self:
        if self.at_each_client:
            return self
        # A sum of n messages hides each behind √n times its own noise, so σ is cut by as much.
        rounds = range(1, self.schedule.rounds + 1)
        sizes = [size for each in rounds if (size := len(self.schedule.cohort(each).clients))]
        return replace(self, sigma=self.sigma / math.sqrt(min(sizes, default=1)))

    @classmethod
    def describe(cls, row: Mapping[str, Any], bound: str, noise: str) -> str:
        return f"Each client clipped its update to {bound} and added {noise}, so nobody is trusted."
