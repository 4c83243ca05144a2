"""`record`: DP-SGD at each client, which protects each patient and trusts nobody."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from fedcvr_ray.arrays import Doubles, Integers
from fedcvr_ray.privacy.conditions import Breach, DataFacts
from fedcvr_ray.privacy.ledger import Exposure
from fedcvr_ray.privacy.mechanisms.base import (
    INPUT_BOUND,
    OPENING_CLIP,
    Exposures,
    Mechanism,
    Private,
    fixed_clip,
)
from fedcvr_ray.privacy.schedule import Batches, Schedule
from fedcvr_ray.settings import Settings
from fedcvr_ray.strategies.traits import Traits, Use
from fedcvr_ray.training.plan import PrivateSteps


@dataclass(frozen=True, kw_only=True, eq=False)
class Record(Private):
    """Whole updates are not clipped, so `first_clip` stays infinite.

    Where clients differ in σ, client k has `sigmas[of_client[k]]`, and `sigma` is the largest.
    """

    unit: ClassVar[str] = "record"
    by_patient: ClassVar[bool] = True
    neighbours: ClassVar[str] = "one patient, added or removed"
    # Training returns only noised results, so whatever is made of those is covered.
    allowed: ClassVar[frozenset[Use]] = frozenset({
        Use.CLIENT_STEP, Use.CLIENT_STATE, Use.SENT_UPDATES, Use.SINGLE_UPDATES, Use.SECOND_SUM,
        Use.PERSONAL, Use.COHORT,
    })  # fmt: skip
    protects_alone: ClassVar[bool] = True
    own_settings: ClassVar[tuple[str, ...]] = ("sampling_rate",)

    batches: Batches
    gradient_clip: float
    passes: int = 1
    """How often a strategy trains each client in a round. Every pass spends privacy."""
    finetuning: Batches | None = None
    """The batches of each site's further training after the last round, which spends it too."""
    sigmas: Doubles | None = field(default=None, repr=False)
    of_client: NDArray[np.unsignedinteger] | None = field(default=None, repr=False)

    @classmethod
    def create(cls, settings: Settings, traits: Traits, plain: Mechanism, sizes: Integers) -> Self:
        batches, epochs = Batches.from_settings(settings), settings.finetune_epochs
        return cls.like(
            plain,
            settings,
            batches=batches,
            finetuning=replace(batches, local_epochs=epochs, local_steps=None) if epochs else None,
            gradient_clip=fixed_clip(settings),
            passes=max(1, traits.passes),
        )

    @classmethod
    def auto_clip(cls, settings: Settings, sizes: Integers, steps: float) -> float:
        return INPUT_BOUND

    @property
    def unit_clip(self) -> float:
        return self.gradient_clip

    @property
    def input_bound(self) -> float:
        return self.gradient_clip

    @property
    def noises_messages(self) -> bool:
        return True

    def private_steps(self, clients: Integers, sizes: Integers) -> PrivateSteps:
        if self.sigmas is None or self.of_client is None:
            sigmas = np.full(len(clients), self.sigma)
        else:
            sigmas = self.sigmas[self.of_client[clients]]
        rates = self.batches.rates(sizes)
        steps = self.batches.steps(rates)
        return PrivateSteps((self.key,), self.gradient_clip, sigmas, rates, steps)

    def exposures(self, sizes: Integers) -> Exposures:
        counts, turns = self.schedule.turns()
        # Clients of one size who join as many rounds are exposed alike.
        span = self.schedule.rounds + 1
        codes, kinds = np.unique(sizes * span + np.maximum(counts, 1), return_inverse=True)
        rates = self.batches.rates(codes // span)
        steps = self.passes * self.batches.steps(rates)
        in_all = steps * (codes % span) + (self.finetuning.steps(rates) if self.finetuning else 0)
        found = list(map(Exposure, rates.tolist(), in_all.tolist(), steps.tolist()))
        places = {exposure: place for place, exposure in enumerate(dict.fromkeys(found))}
        return Exposures(list(places), np.array([places[each] for each in found])[kinds], turns)

    def with_sigmas(self, sigmas: Doubles, of_client: Integers) -> Self:
        mechanism = super().with_sigmas(sigmas, of_client)
        if len(sigmas) == 1:
            return mechanism
        narrow = of_client.astype(np.min_scalar_type(len(sigmas)))
        return replace(mechanism, sigmas=sigmas, of_client=narrow)

    def noise_factor(self, sizes: Integers) -> float:
        squares = float(np.square(self.weighting.of(sizes) / sizes).sum())
        return math.sqrt(squares / self.schedule.rate) / self.weighting.total

    def for_opening(self, schedule: Schedule, sigma: float) -> Self:
        return replace(
            self,
            schedule=schedule,
            sigma=sigma,
            sigmas=None,
            gradient_clip=OPENING_CLIP,
            batches=replace(self.batches, sampling_rate=1.0, local_epochs=None, local_steps=1),
        )

    def for_finetuning(self) -> Self:
        return replace(self, batches=self.finetuning or self.batches)

    def accounting_scope(self) -> str:
        passes = f", counting the strategy's {self.passes} passes a round"
        own = ". Each client's σ was calibrated to its own rate and steps, and the largest is given"
        return (
            super().accounting_scope()
            + passes * (self.passes > 1)
            + ", and with the steps of fine-tuning" * bool(self.finetuning)
            + own * (self.sigmas is not None)
        )

    def breaches(self, settings: Settings, data: DataFacts, traits: Traits) -> Iterator[Breach]:
        yield from super().breaches(settings, data, traits)
        if settings.resample:
            yield Breach("SMOTETomek spreads one row over many", "Use positive_weight in its place")
        if settings.finetune_epochs and (settings.rows_per_client or not data.whole_sites):
            yield Breach(
                "finetune_epochs trains on a whole site's real rows, and the noise is sized for "
                "its clients",
                "Leave clients and rows_per_client out",
            )

    @classmethod
    def describe(cls, row: Mapping[str, Any], bound: str, noise: str) -> str:
        rate = row.get("sampling_rate")
        batches = f"{rate:g}" if rate else f"min(1, {row['batch_size']:.0f}/patients)"
        unit = "step" if row.get("local_steps") else "epoch"
        count = row[f"local_{unit}s"]
        return (
            f"Clients ran DP-SGD for {count:,.0f} {unit}{'s' * (count != 1)} a round on Poisson "
            f"batches at rate {batches}, clipping each patient's gradient to {bound} and adding "
            f"{noise} to each batch's sum, so nobody outside a client is trusted."
        )
