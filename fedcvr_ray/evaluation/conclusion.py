"""Everything that is said about a final model, from its scores on the held-out rows.

Nothing is hidden here. `results.disclosure` decides what may be shared, from the stored counts.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from fedcvr_ray.arrays import Floats, Integers, Table, text_column
from fedcvr_ray.datasets.held_out import HeldOut
from fedcvr_ray.datasets.schema import Input
from fedcvr_ray.evaluation.calibration import calibration_by_group, calibration_gaps
from fedcvr_ray.evaluation.curves import best_threshold, curve_table, net_benefit_table
from fedcvr_ray.evaluation.importance import (
    MOST_FEATURES,
    auc_drops,
    largest_sites,
    patients_behind,
)
from fedcvr_ray.evaluation.metrics import group_metrics, run_metrics, tally
from fedcvr_ray.evaluation.patients import group_counts, large_sites, total_counts
from fedcvr_ray.evaluation.standard_errors import standard_errors
from fedcvr_ray.measures import METRICS
from fedcvr_ray.settings import Settings
from fedcvr_ray.streams import stream

Scorer = Callable[[str, Floats], Floats]
"""The logits of some rows of the named site. Most models ignore the name."""


@dataclass(frozen=True)
class Evaluation:
    """`summary` holds the metrics, the threshold that they used, and the calibration figures."""

    summary: dict[str, Any]
    tables: dict[str, Table] = field(default_factory=dict)


def site_slices(test: HeldOut) -> dict[str, slice]:
    """Where the held-out rows lie, for each site that has any."""
    return _slices(test.sites, test.bounds)


def _slices(sites: Sequence[str], bounds: Integers) -> dict[str, slice]:
    spans = zip(sites, bounds[:-1], bounds[1:], strict=True)
    return {site: slice(start, end) for site, start, end in spans if start < end}


def conclude(
    test: HeldOut,
    scorer: Scorer,
    settings: Settings,
    inputs: Sequence[Input],
    validating: bool,
    one_model: bool = False,
) -> Evaluation:
    """While validating, only the metrics and the threshold are worked out.

    If `one_model` serves every site, all sites' rows are scored in one call.
    """

    def logits_of(sites: Sequence[str], copies: Floats, bounds: Integers) -> Floats:
        slices = {sites[0]: slice(None)} if one_model else _slices(sites, bounds)
        parts = [
            scorer(site, copies[:, rows].reshape(-1, copies.shape[2])).reshape(len(copies), -1)
            for site, rows in slices.items()
        ]
        return np.concatenate(parts, axis=1, dtype=np.float32)

    logits = logits_of(test.sites, test.features[None], test.bounds)[0]
    found = conclude_logits(test, logits, settings, validating)
    if found.tables and len(inputs) <= MOST_FEATURES:
        large, rng = largest_sites(test), stream(settings.seed, "importance")
        found.tables["importance"] = {
            "site": text_column(large.sites).repeat(len(inputs)),
            "feature": np.tile(text_column([one.name for one in inputs]), len(large.sites)),
            "auc_drop": auc_drops(partial(logits_of, large.sites), large, rng).ravel(),
            "patients": patients_behind(large, inputs).ravel(),
        }
    return found


def conclude_logits(
    test: HeldOut, logits: Floats, settings: Settings, validating: bool
) -> Evaluation:
    """All but the importances, which need the model itself."""
    threshold = (
        best_threshold(logits, test.labels) if settings.threshold == "tuned" else settings.threshold
    )
    sums = tally(logits[None], test.labels, test.bounds, threshold)
    metrics = run_metrics(sums, large_sites(test))
    summary = {name: float(metrics[name][0]) for name in METRICS} | {"threshold": threshold}
    if validating or not np.isfinite(logits).all():
        return Evaluation(summary)

    calibration = calibration_by_group(logits, test.labels, test.bounds)
    summary |= {name: float(values[-1]) for name, values in calibration.items()}
    summary |= calibration_gaps(logits, test.labels) | total_counts(test)
    sites = (
        {"site": np.array(test.sites)}
        | group_counts(test, slice(None), test.bounds)
        | {name: values[0, :-1] for name, values in group_metrics(sums).items()}
        | {name: values[:-1] for name, values in calibration.items()}
    )
    tables = {"sites": sites, "curves": curve_table(logits, test.labels)}
    tables["net_benefit"] = net_benefit_table(logits, test.labels)
    if settings.holdout is not None:
        for name, errors in standard_errors(logits, test).items():
            sites[name], summary[name] = errors[:-1], float(errors[-1])
    if test.subgroups:
        tables["subgroups"] = _subgroups(test, logits, threshold)
    return Evaluation(summary, tables)


def _subgroups(test: HeldOut, logits: Floats, threshold: float) -> Table:
    members = [np.flatnonzero(mask) for mask in test.subgroups.values()]
    index, bounds = np.concatenate(members), np.cumsum([0, *map(len, members)])
    metrics = group_metrics(tally(logits[None, index], test.labels[index], bounds, threshold))
    return {
        "attribute": np.array([attribute for attribute, _ in test.subgroups]),
        "group": np.array([group for _, group in test.subgroups]),
        **group_counts(test, index, bounds),
        **{name: metrics[name][0, :-1] for name in ("recall", "auc")},
        **calibration_by_group(logits[index], test.labels[index], bounds, together=False),
    }
