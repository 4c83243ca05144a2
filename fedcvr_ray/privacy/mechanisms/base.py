"""What the round asks of a mechanism, and what all the private ones share."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from fedcvr_ray.arrays import Doubles, Floats, Integers
from fedcvr_ray.errors import InputError
from fedcvr_ray.privacy import conditions
from fedcvr_ray.privacy.conditions import Breach, DataFacts
from fedcvr_ray.privacy.ledger import Exposure
from fedcvr_ray.privacy.schedule import Schedule, Weighting
from fedcvr_ray.settings import Settings
from fedcvr_ray.strategies.traits import Traits, Use
from fedcvr_ray.training.plan import PrivateSteps

INPUT_BOUND = 2.0
"""The norm to which `bound = "inputs"` weights rows down, unless a gradient's clip gives one."""
OPENING_CLIP = 0.5
"""A label lies this far from one half, at most."""


class CohortTotals(NamedTuple):
    """Sums over the clients that answered."""

    clients: float
    weight: float
    squared_weight: float
    clipped: float


class Release(NamedTuple):
    """The mean update, with and without the noise that the server added."""

    update: Doubles
    clean: Doubles
    next_clip: float
    withheld: bool = False
    """The round could not be made private, so nothing was released and the server stands still."""


class Exposures(NamedTuple):
    """How often the protected units meet the noise."""

    distinct: list[Exposure]
    of_client: Integers
    """Each client's index into `distinct`, or one index for all."""
    turns: Integers
    """The most rounds that any client has joined, by each round."""

    @classmethod
    def alike(cls, rate: float, turns: Integers) -> "Exposures":
        """One noised release a round, the same for every client."""
        return cls([Exposure(rate, max(int(turns[-1]), 1), 1)], np.zeros(1, np.int64), turns)


@dataclass(frozen=True, kw_only=True, eq=False)
class Mechanism:
    """No privacy: a plain weighted mean. The subclasses clip, and add noise unless σ is 0."""

    unit: ClassVar[str] = "none"
    """What `epsilon` protects."""
    by_patient: ClassVar[bool] = False
    """Whether each patient's gradient is clipped, instead of each client's update."""
    protects_alone: ClassVar[bool] = False
    """Whether a client's own training protects its patients, whatever the others do."""
    shows_cohorts: ClassVar[bool] = True
    """Whether a strategy may learn who answered. If not, it is told of the expected cohort."""

    schedule: Schedule
    weighting: Weighting
    key: bytes = field(repr=False)
    sigma: float = 0.0
    first_clip: float = math.inf
    hides_cohorts: bool = False
    """Whether who took part is secret. Only then does sampling clients amplify the guarantee."""

    @cached_property
    def expected_weight(self) -> float:
        """The summed weight of those who are asked in an average round."""
        return self.schedule.rate * self.weighting.total

    @property
    def input_bound(self) -> float:
        return INPUT_BOUND

    @property
    def unit_clip(self) -> float:
        """The bound on what one protected unit contributes, by which the noise is scaled."""
        return self.first_clip

    @property
    def noises_messages(self) -> bool:
        """Whether each update already carries its noise when it leaves its client."""
        return False

    def private_steps(self, clients: Integers, sizes: Integers) -> PrivateSteps | None:
        """How these clients clip and noise each local step, if they do."""
        return None

    def protect(
        self, updates: Floats, clients: Integers, sizes: Integers, round_number: int, clips: Doubles
    ) -> NDArray[np.bool_]:
        """Readies updates to leave their clients, in place. Returns which were clipped.

        The clients may be of several runs of a stack, so `clips` has each one's run's clip.
        """
        return np.zeros(len(updates), np.bool_)

    def release(
        self, total: Doubles, cohort: CohortTotals, round_number: int, clip: float
    ) -> Release:
        """Turns the weighted sum of the protected updates into their mean, at the server."""
        mean = total / cohort.weight if cohort.clients else np.zeros_like(total)
        return Release(mean, mean, clip)

    def for_opening(self, schedule: Schedule, sigma: float) -> Self:
        """This mechanism for the opening round, which estimates the mean label."""
        return replace(self, schedule=schedule)

    def for_finetuning(self) -> "Mechanism":
        """What protects each site's further training of the final model: here, nothing."""
        return Mechanism(schedule=self.schedule, weighting=self.weighting, key=b"")

    def audited(self) -> Self:
        """This mechanism, set so that what the server sees is just as private as ε says."""
        return self


@dataclass(frozen=True, kw_only=True, eq=False)
class Private(Mechanism):
    """A mechanism that bounds each unit's influence, and can account for the noise that it adds."""

    unit: ClassVar[str] = "client"
    neighbours: ClassVar[str]
    """The change in the data that `epsilon` covers, in words."""
    allowed: ClassVar[frozenset[Use]] = frozenset()
    """What a strategy may do. Anything else voids the guarantee."""
    refused: ClassVar[Mapping[Use, str]] = {}
    """What it cannot be run with at all, and why."""
    own_settings: ClassVar[tuple[str, ...]] = ()
    """The settings that matter only to mechanisms which list them."""

    @classmethod
    def create(cls, settings: Settings, traits: Traits, plain: Mechanism, sizes: Integers) -> Self:
        """`plain` has the secret key and a public schedule. σ is 0 until it is calibrated."""
        raise NotImplementedError

    @classmethod
    def like(cls, plain: Mechanism, settings: Settings, **own: Any) -> Self:
        shared = {"schedule": plain.schedule, "weighting": plain.weighting, "key": plain.key}
        fields: dict[str, Any] = shared | {"sigma": float(settings.sigma or 0)} | own
        return cls(**fields)

    @classmethod
    def auto_clip(cls, settings: Settings, sizes: Integers, steps: float) -> float:
        """A clip that a typical update just stays within, from public numbers alone."""
        # The mean of m gradients shrinks with m. The power was chosen on validation rows.
        return settings.client_lr * steps * INPUT_BOUND / float(sizes.mean()) ** 0.75

    @classmethod
    def describe(cls, row: Mapping[str, Any], bound: str, noise: str) -> str:
        """A sentence on what it did in a run, given phrases for the clip and the noise."""
        raise NotImplementedError

    def exposures(self, sizes: Integers) -> Exposures:
        raise NotImplementedError

    def noise_factor(self, sizes: Integers) -> float:
        """The noise's deviation in the mean of one unsampled step, over σ times the clip."""
        raise NotImplementedError

    def for_opening(self, schedule: Schedule, sigma: float) -> Self:
        return replace(self, schedule=schedule, sigma=sigma, first_clip=OPENING_CLIP)

    def accounting_scope(self) -> str:
        """The end of the sentence that says how ε was computed."""
        sampled = " on a schedule drawn beforehand, with no amplification from sampling clients"
        return ", for the most exposed client" + sampled * (self.schedule.rate < 1)

    def breaches(self, settings: Settings, data: DataFacts, traits: Traits) -> Iterator[Breach]:
        """Each way in which data could reach the model other than through the noised sum."""
        yield from conditions.of_settings(settings)
        yield from conditions.of_data(settings, data, self.by_patient)
        if settings.finetune_epochs and not self.protects_alone:
            yield Breach(
                f"finetune_epochs trains on the rows outside {settings.mechanism}'s noise",
                "Use mechanism = record, or leave finetune_epochs out",
            )
        for use in Use:
            if use in traits.uses and use not in self.allowed:
                yield Breach(
                    f"{settings.strategy} {use.value}, which {settings.mechanism} does not cover",
                    "Use another strategy or mechanism",
                )

    def protect(
        self, updates: Floats, clients: Integers, sizes: Integers, round_number: int, clips: Doubles
    ) -> NDArray[np.bool_]:
        from fedcvr_ray.privacy.clipping import clip_updates

        return clip_updates(updates, self.clips(sizes, clips))

    def clips(self, sizes: Integers, clips: Doubles) -> Doubles:
        """The bound on each client's update."""
        return clips

    def with_sigmas(self, sigmas: Doubles, of_client: Integers) -> Self:
        """This mechanism with a σ for each of its distinct exposures."""
        return replace(self, sigma=float(sigmas.max()))


def fixed_clip(settings: Settings) -> float:
    if isinstance(settings.clip, str):
        raise InputError(
            f"clip = {settings.clip} needs mechanism = central, not {settings.mechanism}.\n"
            "Set clip to a number, or change the mechanism."
        )
    assert settings.clip is not None
    return float(settings.clip)
