"""The names of what a run is measured by, and which way is better."""

from itertools import chain
from typing import Literal, get_args

FEWEST_PEOPLE = 5
"""What is shared shows no count, code or figure that rests on fewer people than this."""
MANY_SITES = 20
"""Of more sites than this, a report or a card shows the largest, or a distribution."""

LabelKind = Literal["binary", "classes", "number", "survival"]

Metric = Literal[
    "auc", "within_auc", "site_auc", "worst_site_auc", "auprc", "f1",
    "precision", "recall", "accuracy", "site_accuracy", "brier", "log_loss",
    "mse", "r2", "c_index",
]  # fmt: skip
ALL_METRICS: tuple[str, ...] = get_args(Metric)
"""These can rank models."""
METRICS = ALL_METRICS[: ALL_METRICS.index("mse")]
"""Those of a binary label."""
KIND_METRICS: dict[str, tuple[str, ...]] = {
    "binary": METRICS,
    "classes": ("accuracy", "log_loss", "auc", "within_auc", "brier"),
    "number": ("r2", "mse"),
    "survival": ("c_index", "auc", "within_auc", "brier", "log_loss"),
}
CALIBRATION = ("calibration_slope", "observed_expected")
"""These are measured on the final model. They are best at 1, so they cannot rank."""
FINAL_FIGURES: dict[str, tuple[str, ...]] = {
    "binary": CALIBRATION,
    "classes": (),
    "number": ("calibration_slope", "mean_residual"),
    "survival": (*CALIBRATION, "observed_risk", "mean_risk"),
}
ALL_FIGURES = (*ALL_METRICS, *dict.fromkeys(chain(*FINAL_FIGURES.values())))
MEASURES = (*ALL_METRICS, "rounds_to_95", "late_stability")
"""What runs can be compared on: the metrics, and two figures of how they were reached."""
LOWER_IS_BETTER = ("brier", "log_loss", "mse", "rounds_to_95", "late_stability")
_LINEAR_SUM = (
    "L is the intercept plus each coefficient times its term, in the column's own unit. A term "
    "such as NAME=CODE is 1 for that code and else 0."
)
_ADJUSTED = "is adjusted for the other terms, and is not causal."
EQUATION_NOTES = {
    "binary": f"The risk is 1/(1 + exp(−L)), where {_LINEAR_SUM} Wald's intervals are given only "
    "for a fit without noise that has reached the maximum likelihood, on one row for each patient. "
    f"An odds ratio {_ADJUSTED}",
    "number": f"The prediction is L, where {_LINEAR_SUM} A coefficient {_ADJUSTED}",
    "survival": "The chance of an event in an interval, given none before, is 1/(1 + exp(−L)), "
    f"with that interval's intercept. {_LINEAR_SUM} Where these chances are small, an odds ratio "
    f"is close to a hazard ratio. It {_ADJUSTED}",
}
"""By kind of label. Classes have a coefficient for each class, and get no equation."""
