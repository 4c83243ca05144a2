"""What a run needs from its kind of outcome. The round and the mechanisms need none of it."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from fedcvr_ray.arrays import Doubles, Floats, Integers, Table
from fedcvr_ray.datasets.schema import Label
from fedcvr_ray.datasets.sites import Dataset
from fedcvr_ray.errors import InputError
from fedcvr_ray.measures import FINAL_FIGURES, KIND_METRICS
from fedcvr_ray.settings import DECLARED, Settings, score_column
from fedcvr_ray.tasks.ridge import alone_penalty
from fedcvr_ray.training.loss_table import OwnLoss
from fedcvr_ray.training.model import LocalPlan, Model
from fedcvr_ray.training.objective import Objective

if TYPE_CHECKING:
    from fedcvr_ray.evaluation.evaluator import Evaluator

Outputs = Callable[[Floats], Floats]
"""A fitted model: from features to outputs, shaped as one row of `Model.logits`."""
BOOSTING = {"learning_rate": 0.05, "max_depth": 3, "early_stopping": False}
"""Shallow, slow trees: scikit-learn's default of 31 leaves overfits a few thousand rows."""
NEEDS_CLASSES = {
    "positive_weight": "weights the positive class",
    "threshold": "divides risks into positive and negative",
    "resample": "balances classes",
    "rows_per_client": "draws rows from a positive and a negative class",
}
"""The settings that a task must allow, and what each does."""
_CELL_SIZE = 10.0
"""Beside inputs of this size, the intercept's 1 takes next to none of the opening round's clip."""


@dataclass(frozen=True)
class Task(ABC):
    label: Label

    noun: ClassVar[str]
    loss_name: ClassVar[str]
    """What the mean of `row_losses` is called."""
    curvature: ClassVar[float]
    """About the most that a row's loss curves along its outputs. It limits a stable rate."""
    report_metric: ClassVar[str] = "auc"
    search_metric: ClassVar[str] = "log_loss"
    """The two settings' defaults. This one is defined wherever the outputs are finite."""
    linear_name: ClassVar[str] = "linear"
    linear_init: ClassVar[str] = "zeros"
    """A linear model has one optimum, so a random start is only something for it to undo."""
    allowed: ClassVar[tuple[str, ...]] = ()
    """Those of `NEEDS_CLASSES` that have a meaning for it."""

    @property
    @abstractmethod
    def objective(self) -> Objective: ...

    @property
    def columns(self) -> dict[str, Any]:
        """What it adds to a run's row. The evaluation fills in the figures."""
        kind, horizon = self.label.kind, self.label.horizon
        about: dict[str, Any] = {"label": self.label.name, "label_kind": kind}
        about |= {} if horizon is None else {"horizon": horizon}
        return about | dict.fromkeys([*KIND_METRICS[kind], *FINAL_FIGURES[kind]])

    def check(self, settings: Settings) -> None:
        """Refuses the settings that have no meaning for this kind of outcome."""
        but = f"but the label {self.label.name} is {self.noun}"
        for name, action in NEEDS_CLASSES.items():
            if name not in self.allowed and getattr(settings, name) != DECLARED[name].default:
                raise InputError(f"{name} {action}, {but}. Leave {name} out.")
        if score_column(settings.strategy) and "threshold" not in self.allowed:
            raise InputError(
                f"{settings.strategy} scores a column as the risk of a binary outcome, {but}. Use "
                "another baseline, such as pooled-logistic."
            )
        for name in ("search_metric", "report_metric"):
            self.check_metric(name, getattr(settings, name))

    def check_metric(self, place: str, metric: str) -> None:
        if metric not in (own := KIND_METRICS[self.label.kind]):
            raise InputError(
                f"{place} = {metric}, but the label {self.label.name} is {self.noun}, which has no "
                f"such metric. Use one of: {', '.join(own)}."
            )

    def plan(self, settings: Settings, loss: OwnLoss | None) -> LocalPlan:
        """How clients train, with this task's loss unless the strategy has its own."""
        plan = LocalPlan.from_settings(settings)
        return plan if loss is None else replace(plan, loss_table=self.loss_table(loss, settings))

    def loss_table(self, loss: OwnLoss, settings: Settings) -> Floats:
        raise InputError(
            f"{settings.strategy} has a loss() of its own, which can only replace that of a binary "
            f"label or of classes, and {self.label.name} is {self.noun}. Remove that method."
        )

    @abstractmethod
    def evaluator_class(self) -> "type[Evaluator]":
        """It is imported only here, since a driver need not load numba."""

    def evaluator(
        self, dataset: Dataset, settings: Settings, model: Model, validating: bool
    ) -> "Evaluator":
        """What turns weights into this task's metrics and curves."""
        return self.evaluator_class()(dataset, settings, model, validating)

    def opening_rows(self, labels: Floats, counting: float) -> tuple[Floats, Floats]:
        """Inputs of equal norm and binary labels, whose mean gradient tells of the intercepts."""
        cells = self.cells(labels)
        filler = np.sqrt(np.maximum(1 - np.square(cells).sum(axis=1), 0))
        return np.float32(_CELL_SIZE) * np.c_[cells, filler], np.ones_like(labels)

    def first_intercepts(
        self, step: Doubles, noise: float, counting: float, settings: Settings
    ) -> Doubles:
        """The last weights of a model's start, from the opening round's step and its noise."""
        # The filler and the intercept tell nothing. Dividing by the rest allows for missing labels.
        cells = np.maximum(step[:-2], 0)
        total = max(cells.sum(), 0.025)
        return self.intercepts_from(cells / total, max(noise / total, 1e-4))

    def cells(self, labels: Floats) -> Floats:
        """Each row's shares of the cells of a histogram of the labels. They add up to 1."""
        raise NotImplementedError

    def intercepts_from(self, shares: Doubles, noise: float) -> Doubles:
        """Those that suit a histogram whose cells have errors of about `noise`."""
        raise NotImplementedError

    @abstractmethod
    def predicted(self, outputs: Floats, threshold: float | None) -> Table:
        """The columns that `predict` gives."""

    @abstractmethod
    def observed(self, labels: Floats) -> Table:
        """The labels as columns to put beside the `predicted` ones."""

    @abstractmethod
    def flipped(self, labels: Floats) -> Floats:
        """The wrong labels on which a label-flipping attacker trains."""

    @abstractmethod
    def row_losses(self, outputs: Floats, labels: Floats) -> Doubles:
        """Each test row's loss, in which the gain from joining is measured. Lower is better."""

    def row_classes(self, labels: Floats) -> Integers:
        """Each row's class, from 0. The rule on small counts applies to each class."""
        return labels.astype(np.int64)

    @abstractmethod
    def linear_fit(self, features: Floats, labels: Floats, penalty: float) -> Doubles:
        """The weights of `linear` that minimise the summed loss plus penalty·‖w‖²/2."""

    def linear_outputs(self, weights: Doubles) -> Outputs:
        """`linear` in numpy, since the kernel's set-up would outlast a small site's rows."""
        _, width, ends = self.objective
        matrix = weights[: len(weights) - len(ends)].reshape(-1, width)
        offsets = (matrix[-1] + weights[-len(ends) :] if ends else matrix[-1])[:, None]

        def outputs(rows: Floats) -> Floats:
            found = ((rows @ matrix[:-1]).T + offsets).astype(np.float32)
            return found if ends or width > 1 else found[0]

        return outputs

    def train_alone(self, features: Floats, labels: Floats) -> Outputs:
        """A regularised linear model of one site's rows."""
        penalty = alone_penalty(features.shape[1])
        return self.linear_outputs(self.linear_fit(features, labels, penalty))

    def boosted(self, features: Floats, labels: Floats, seed: int) -> Outputs:
        """scikit-learn's gradient boosting."""
        raise NotImplementedError
