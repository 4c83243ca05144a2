"""What a run needs from its kind of outcome. The round and the mechanisms need none of it."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol

from fedcvr_ray.arrays import Doubles, Floats, Integers
from fedcvr_ray.datasets.sites import Dataset
from fedcvr_ray.settings import Settings
from fedcvr_ray.training.model import LocalPlan, Model

if TYPE_CHECKING:
    from fedcvr_ray.evaluation.evaluator import Evaluator

OwnLoss = Callable[[Any, Any], Any]
"""A strategy's loss for each row, from torch tensors of outputs and labels."""


class Task(Protocol):
    @property
    def metrics(self) -> tuple[str, ...]:
        """The columns that its evaluation adds to a run's row."""

    def plan(self, settings: Settings, loss: OwnLoss | None) -> LocalPlan:
        """How clients train, with this task's loss unless the strategy has its own."""

    def first_intercept(self, mean_label: float, settings: Settings) -> float:
        """The output from which a model starts, given a noised estimate of the mean label."""

    def evaluator(
        self, dataset: Dataset, settings: Settings, model: Model, validating: bool
    ) -> "Evaluator":
        """What turns weights into this task's metrics and curves."""

    @property
    def loss_name(self) -> str:
        """What the mean of `row_losses` is called."""

    def row_losses(self, outputs: Floats, labels: Floats) -> Doubles:
        """Each test row's loss, in which the gain from joining is measured. Lower is better."""

    def train_alone(self, features: Floats, labels: Floats) -> Callable[[Floats], Floats]:
        """A regularised linear model of one site's rows, as a function from features to outputs."""

    def row_classes(self, labels: Floats) -> Integers:
        """Each row's class, from 0. The rule on small counts applies to each class."""
