"""A run, planned and checked: all that a worker needs to make it, but for the rows."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fedcvr_ray.arrays import Doubles, Floats, Integers
from fedcvr_ray.datasets.clients.layout import Layout
from fedcvr_ray.privacy.guarantee import Guarantee
from fedcvr_ray.privacy.mechanisms.base import Mechanism
from fedcvr_ray.privacy.schedule import Schedule
from fedcvr_ray.settings import Settings
from fedcvr_ray.strategies.checked import CheckedStrategy
from fedcvr_ray.strategies.choice import StrategyChoice
from fedcvr_ray.strategies.traits import Traits
from fedcvr_ray.tasks.base import Task
from fedcvr_ray.training.model import LocalPlan, Model


@dataclass(frozen=True)
class Run:
    run_id: str
    settings: Settings
    validating: bool
    """Whether validation rows stand in for the test set, as they do in a search."""
    data_digest: str
    unlabelled: tuple[int, int]
    """The data set's rows that have no label, and the people who have such a row."""
    layout: Layout
    task: Task
    model: Model
    strategy: StrategyChoice | None
    """None for a baseline."""
    traits: Traits
    plan: LocalPlan
    mechanism: Mechanism
    opening: Mechanism | None
    """The mechanism of the opening round, if the run estimates the prevalence first."""
    guarantee: Guarantee
    unused: frozenset[str]
    """The settings that cannot affect it."""

    @property
    def schedule(self) -> Schedule:
        """The mechanism owns it, because its guarantee rests on who takes part."""
        return self.mechanism.schedule

    def build_strategy(self) -> CheckedStrategy:
        assert self.strategy is not None
        return self.strategy.build(self.settings)

    def first_weights(self) -> Floats:
        return self.model.initial_weights(self.layout.seed)

    @cached_property
    def averaged_rounds(self) -> int:
        return self.settings.averaged_rounds

    def public_steps(self, round_number: int, clients: Integers) -> Doubles:
        """These clients' local steps in a round, as far as the roster tells."""
        taken = self.schedule.steps_taken(round_number, clients, self._roster_steps[clients])
        return self.plan.plain_steps(taken).astype(np.float64)

    @cached_property
    def mean_steps(self) -> float:
        """The weighted mean of all clients' local steps, by the roster and with no stragglers."""
        weights = self.mechanism.weighting.of(self.layout.sizes)
        return float(np.average(self.plan.plain_steps(self._roster_steps), weights=weights))

    @cached_property
    def _roster_steps(self) -> Integers:
        sizes = self.layout.sizes
        private = self.mechanism.private_steps(np.arange(len(sizes)), sizes)
        return private.steps if private else self.plan.steps(sizes)
