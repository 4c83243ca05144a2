"""What W&B is told about a run."""

import hashlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

from fedcvr_ray.measures import METRICS
from fedcvr_ray.results.disclosure import is_benchmark, shareable_record
from fedcvr_ray.results.manifest import Manifest, StudyInfo
from fedcvr_ray.results.record import DIAGNOSTICS, RunRecord
from fedcvr_ray.settings import DECLARED, NOISE_SETTINGS

WITHHELD = (*DIAGNOSTICS, "bytes_sent", "local_steps_total")
"""The diagnostics, and the two counts from which `participants` could be worked out."""
GUARANTEE = (*NOISE_SETTINGS, "delta")
"""These are settings and outcomes at once."""
LONGEST_NAME = 128


@dataclass(frozen=True)
class Listing:
    """How the study lists a run. The labels override the columns of the run's record."""

    run_id: str
    group: str
    labels: dict[str, Any]


def listings(manifest: Manifest) -> dict[str, Listing]:
    """A run that several arms share is listed as in the first, and names them all."""
    found: dict[str, Listing] = {}
    for entry in manifest.entries:
        labels = entry.labels | {"study": manifest.info.name, "arm": ""}
        labels = found.setdefault(entry.run_id, Listing(entry.run_id, entry.group, labels)).labels
        labels["arm"] = ", ".join(filter(None, [labels["arm"], entry.labels["arm"]]))
    return found


@dataclass(frozen=True)
class RunContent:
    name: str
    group: str
    config: dict[str, Any]
    summary: dict[str, Any]
    history: Iterator[dict[str, float]]
    """Each round's finite numbers, `round` among them."""


def run_content(
    record: RunRecord, listing: Listing, info: StudyInfo, diagnostics: bool
) -> RunContent:
    record = replace(record, summary=record.summary | listing.labels)
    record = shareable_record(record, is_benchmark(record.summary, info))
    withheld = () if diagnostics else WITHHELD
    # An undefined metric is None. If it were left out, W&B would show its last value instead.
    row = {
        name: None if isinstance(value, float) and math.isnan(value) else value
        for name, value in (record.summary | listing.labels).items()
        if name not in withheld
    }
    settings = {*DECLARED, *_own_settings(row), *listing.labels, "adaptive_clip", "privacy_target"}
    outcomes = (row.keys() - settings - {"run_id", "own_settings"}) | set(GUARANTEE)
    columns = {
        name: values.tolist()
        for name, values in record.tables.get("rounds", {}).items()
        if values.dtype.kind in "iuf" and name not in withheld
    }
    return RunContent(
        name=_shortened(f"{listing.group} seed {row['seed']}"),
        group=_shortened(listing.group),
        config={name: row[name] for name in row if name in settings} | {"run_id": record.run_id},
        summary={name: row[name] for name in row if name in outcomes},
        history=(
            {key: value for key, value in zip(columns, values, strict=True) if math.isfinite(value)}
            for values in zip(*columns.values(), strict=True)
        ),
    )


def _own_settings(row: dict[str, Any]) -> list[str]:
    """The user's own settings. An old record does not name them, but has them before `status`."""
    if "own_settings" in row:
        return (row["own_settings"] or "").split(",")
    return [name for name in takewhile(lambda name: name != "status", row) if name not in METRICS]


def _shortened(name: str) -> str:
    """A hash takes the place of a long name's middle, so that names stay distinct."""
    if len(name) <= LONGEST_NAME:
        return name
    ending = f"~{hashlib.sha256(name.encode()).hexdigest()[:10]}~{name[-40:]}"
    return name[: LONGEST_NAME - len(ending)] + ending
