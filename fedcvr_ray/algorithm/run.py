"""A run, planned and checked: all that a worker needs to make it, but for the rows."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fedcvr_ray.arrays import Floats, Integers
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
    layout: Layout
    task: Task
    model: Model
    strategy: StrategyChoice | None
    """None for a baseline."""
    traits: Traits
    plan: LocalPlan
    mechanism: Mechanism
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

    def client_weights(self, sizes: Integers) -> Integers:
        """Weights in the mean update, from sizes that were counted before any resampling."""
        return sizes if self.settings.weighting == "rows" else np.ones_like(sizes)

    @cached_property
    def total_weight(self) -> int:
        by_rows = self.settings.weighting == "rows"
        return self.layout.training_patients if by_rows else self.layout.clients

    @cached_property
    def participation(self) -> float:
        return self.schedule.expected_cohort / self.layout.clients

    @cached_property
    def expected_weight(self) -> float:
        return self.participation * self.total_weight
