"""A run, planned and checked: all that a worker needs to make it, but for the rows."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fedcvr_ray.arrays import Integers
from fedcvr_ray.datasets.clients.layout import Layout
from fedcvr_ray.privacy.guarantee import Guarantee
from fedcvr_ray.privacy.mechanisms import Mechanism
from fedcvr_ray.settings import Settings
from fedcvr_ray.strategies.choice import StrategyChoice
from fedcvr_ray.training.model import Model


@dataclass(frozen=True)
class Run:
    run_id: str
    settings: Settings
    validating: bool
    """Whether validation rows stand in for the test set, as they do in a search."""
    data_digest: str
    layout: Layout
    model: Model
    strategy: StrategyChoice | None
    """None for a baseline."""
    mechanism: Mechanism
    guarantee: Guarantee

    @cached_property
    def control_variates(self) -> bool:
        return self.strategy is not None and self.strategy.control_variates

    def client_weights(self, sizes: Integers) -> Integers:
        """Weights in the mean update, from sizes that were counted before any resampling."""
        return sizes if self.settings.weighting == "rows" else np.ones_like(sizes)

    @cached_property
    def total_weight(self) -> int:
        by_rows = self.settings.weighting == "rows"
        return self.layout.training_patients if by_rows else self.layout.clients

    @cached_property
    def participation(self) -> float:
        return self.mechanism.expected_cohort / self.layout.clients

    @cached_property
    def expected_weight(self) -> float:
        return self.participation * self.total_weight
