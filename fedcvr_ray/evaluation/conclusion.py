"""Everything that is said about a final model, from its scores on the held-out rows."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from fedcvr_ray.arrays import Floats, Table
from fedcvr_ray.datasets.held_out import HeldOut
from fedcvr_ray.evaluation.curves import FEWEST_ROWS, best_threshold, calibration, curve_table
from fedcvr_ray.evaluation.importance import MOST_FEATURES, auc_drops
from fedcvr_ray.evaluation.metrics import group_metrics, run_metrics, tally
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
    """Where each site's held-out rows lie."""
    return {site: slice(*test.bounds[i : i + 2]) for i, site in enumerate(test.sites)}


def conclude(
    test: HeldOut, scorer: Scorer, settings: Settings, feature_names: list[str], validating: bool
) -> Evaluation:
    """While validating, only the metrics and the threshold are worked out."""
    logits = np.concatenate(
        [scorer(site, test.features[rows]) for site, rows in site_slices(test).items()]
    ).astype(np.float32)
    threshold = (
        best_threshold(logits, test.labels) if settings.threshold == "tuned" else settings.threshold
    )
    by_site = group_metrics(tally(logits[None], test.labels, test.bounds, threshold))
    metrics = run_metrics(by_site)
    summary = {name: float(metrics[name][0]) for name in METRICS} | {"threshold": threshold}
    if validating or not np.isfinite(logits).all():
        return Evaluation(summary)

    tables = {"sites": _sites(test, by_site), "curves": curve_table(logits, test.labels)}
    if test.subgroups:
        tables["subgroups"] = _subgroups(test, logits, threshold)
    if len(feature_names) <= MOST_FEATURES:
        tables["importance"] = _importance(test, scorer, feature_names, settings.seed)
    return Evaluation(summary | calibration(logits, test.labels), tables)


def _sites(test: HeldOut, by_site: Table) -> Table:
    rows = np.diff(test.bounds)
    positives = [test.labels[part].sum(dtype=np.int64) for part in site_slices(test).values()]
    small = rows < FEWEST_ROWS
    metrics = {name: np.where(small, np.nan, values[0, :-1]) for name, values in by_site.items()}
    if 0 < rows[small].sum() < FEWEST_ROWS:
        # The pooled Brier score less the other sites' would give the hidden rows' risks away.
        metrics["brier"][np.argmin(np.where(small, np.inf, rows))] = np.nan
    return {"site": np.array(test.sites), "rows": rows, "positives": np.array(positives)} | metrics


def _subgroups(test: HeldOut, logits: Floats, threshold: float) -> Table:
    members = [np.flatnonzero(mask) for mask in test.subgroups.values()]
    rows = np.array([len(group) for group in members])
    index = np.concatenate(members)
    sums = tally(logits[None, index], test.labels[index], np.append(0, rows.cumsum()), threshold)
    metrics = group_metrics(sums)
    positives = sums.positives[0, :-1].astype(np.int64)
    rarer_class = np.minimum(positives, rows - positives)
    return {
        "attribute": np.array([attribute for attribute, _ in test.subgroups]),
        "group": np.array([group for _, group in test.subgroups]),
        "rows": rows,
        "positives": positives,
        "recall": np.where(positives < FEWEST_ROWS, np.nan, metrics["recall"][0, :-1]),
        "auc": np.where(rarer_class < FEWEST_ROWS, np.nan, metrics["auc"][0, :-1]),
    }


def _importance(test: HeldOut, scorer: Scorer, feature_names: list[str], seed: int) -> Table:
    drops = [
        auc_drops(
            partial(scorer, site),
            test.features[rows],
            test.labels[rows],
            len(test.sites),
            stream(seed, "importance", site),
        )
        for site, rows in site_slices(test).items()
    ]
    return {
        "site": np.repeat(test.sites, len(feature_names)),
        "feature": np.tile(feature_names, len(test.sites)),
        "auc_drop": np.concatenate(drops),
    }
