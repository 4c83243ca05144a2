"""What W&B is told about a run."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from fedcvr_ray.measures import METRICS
from fedcvr_ray.results.record import DIAGNOSTICS, RunRecord
from fedcvr_ray.settings import NOISE_SETTINGS

WITHHELD = (*DIAGNOSTICS, "bytes_sent", "local_steps_total")
"""The diagnostics, and the two counts from which `participants` could be worked out."""

OUTCOMES = (
    *METRICS, "calibration_error", "calibration_bias", "status", "diverged_round", "privacy_unit",
    "privacy_note", "search_edge", "training_rows", "test_rows", "local_steps_total", "bytes_sent",
    "weights_sha256", "train_seconds",
)  # fmt: skip
GUARANTEE = (*NOISE_SETTINGS, "delta")
"""These are settings and outcomes at once."""


def config(row: Mapping[str, Any]) -> dict[str, Any]:
    """The settings among the columns of a run's row."""
    return {
        name: _defined(value)
        for name, value in row.items()
        if name not in (*OUTCOMES, "run_id", "error")
    }


def summary(record: RunRecord, diagnostics: bool) -> dict[str, Any]:
    """An undefined metric is None: left out, W&B would show its last value in its place."""
    return {
        name: _defined(record.summary.get(name))
        for name in (*OUTCOMES, *GUARANTEE)
        if diagnostics or name not in WITHHELD
    }


def history(record: RunRecord, diagnostics: bool) -> Iterator[dict[str, float]]:
    """Each round's finite numbers, `round` among them."""
    columns = {
        name: values.tolist()
        for name, values in record.tables.get("rounds", {}).items()
        if values.dtype.kind in "iuf" and (diagnostics or name not in WITHHELD)
    }
    for row in zip(*columns.values(), strict=True):
        yield {key: value for key, value in zip(columns, row, strict=True) if math.isfinite(value)}


def _defined(value: Any) -> Any:
    return None if isinstance(value, float) and math.isnan(value) else value
