"""The names of what a run is measured by, and which way is better."""

from typing import Literal

FEWEST_PEOPLE = 5
"""What is shared shows no count, code or figure that rests on fewer people than this."""

Metric = Literal[
    "auc", "site_auc", "worst_site_auc", "auprc", "f1",
    "precision", "recall", "accuracy", "site_accuracy", "brier",
]  # fmt: skip
METRICS: tuple[str, ...] = Metric.__args__  # type: ignore[attr-defined]
MEASURES = (*METRICS, "rounds_to_95", "late_stability")
"""What runs can be compared on: the metrics, and two figures of how they were reached."""
LOWER_IS_BETTER = ("brier", "rounds_to_95", "late_stability")
