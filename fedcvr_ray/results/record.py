"""What one run leaves behind, whether it was federated or a baseline."""

from dataclasses import dataclass, field
from typing import Any

from fedcvr_ray.arrays import Floats, Table
from fedcvr_ray.results.packing import Packed

DIAGNOSTICS = (
    "train_loss", "clipped_share", "participants", "update_snr", "moment_snr", "tracking_snr",
)  # fmt: skip
"""Columns of `rounds` that read clients' un-noised work, and so lie outside any guarantee."""


@dataclass(frozen=True)
class RunRecord:
    """`summary` is the run's row of `runs.parquet`; `tables` holds its rows of the other tables."""

    run_id: str
    summary: dict[str, Any]
    tables: dict[str, Table] = field(default_factory=dict)
    weights: Floats | None = None
    description: Packed | None = None
    """What an export needs beside the weights. Runs stored in format 1 have none."""
