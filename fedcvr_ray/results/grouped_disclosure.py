"""The rule on small counts for the test rows of classes, numbers and times to an event.

Their tables say which counts each figure rests on, so one rule serves them all.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fedcvr_ray.arrays import Doubles, Table, stacked
from fedcvr_ray.measures import FEWEST_PEOPLE, FINAL_FIGURES, KIND_METRICS
from fedcvr_ray.results.small_counts import (
    Mask,
    RowCounts,
    four_patients_rows,
    is_small,
    kept_rows,
    masked,
)

_COUNTS = ("rows", "positives", "negatives", "event_free", "unusual")
"""A group's rows, and those of each of its parts that a figure rests on."""
_SHOWN_COUNTS = ("rows", "patients", "positives")
_BINNED = ("residual", "squared_residual", "risk_bins")


def shareable_tests(
    row: Mapping[str, Any], stored: Mapping[str, Table]
) -> tuple[dict[str, Table], list[str]]:
    """The run's tables of its test rows, and the figures of its own row that may be shown."""
    kind, rule = row["label_kind"], RowCounts(four_patients_rows(row))
    if "sites" not in stored or not row["test_fewest_patients"] >= FEWEST_PEOPLE:
        return {}, []
    figures, sites = [*KIND_METRICS[kind], *FINAL_FIGURES[kind]], stored["sites"]
    totals = {name: sites[name].sum() for name in _COUNTS if name in sites}
    totals["accuracy"] = row.get("accuracy")
    shown = _groups(sites, totals, figures, rule)
    tables = {"sites": {"site": sites["site"]} | shown}
    if "subgroups" in stored:
        tables["subgroups"] = _subgroups(stored["subgroups"], totals, figures, rule)
    if "curves" in stored:
        tables["curves"] = _curves(stored["curves"], rule)
    if "confusion" in stored:
        tables["confusion"] = _confusion(stored["confusion"], rule)
    unsafe = {
        "accuracy": few_right_or_wrong(row.get("accuracy"), totals["rows"], rule),
        "auc": is_small(row.get("test_rarest_patients") or 0),
        # It is a mean over the sites, and less those shown it would leave the others'.
        "within_auc": "auc" in shown
        and is_small(np.sum(np.isfinite(sites["auc"]) & np.isnan(shown["auc"]))),
    }
    return tables, [name for name in figures if not unsafe.get(name)]


def few_right_or_wrong(accuracy: Any, rows: Any, rule: RowCounts) -> Any:
    return rule.few(_right_and_wrong(accuracy, rows)).any(axis=0)


def _right_and_wrong(accuracy: Any, rows: Any) -> Doubles:
    right = np.where(rows > 0, np.round(np.asarray(accuracy, float) * rows), 0)
    return np.array([right, rows - right])


def _counts(table: Table) -> list[str]:
    """In a study of several kinds, a run's tables have the others' columns too, all NaN."""
    return [name for name in _COUNTS if name in table and np.isfinite(table[name]).all()]


def _groups(groups: Table, totals: Mapping[str, Any], figures: list[str], rule: RowCounts) -> Table:
    names = _counts(groups)
    counts, whole = (np.array([each[name] for name in names], float) for each in (groups, totals))
    hidden = rule.hidden(is_small(groups["fewest_patients"]), counts, whole)
    table = masked(groups, (*_SHOWN_COUNTS, *figures), hidden)
    if "rarest_patients" in groups:
        table |= masked(table, ["auc"], is_small(groups["rarest_patients"]))
    if "accuracy" in figures:
        counts, whole = (_right_and_wrong(e["accuracy"], e["rows"]) for e in (groups, totals))
        unsafe = rule.hidden(hidden | rule.few(counts).any(axis=0), counts, whole)
        table |= masked(table, ["accuracy"], unsafe)
    return table


def _subgroups(
    groups: Table, totals: Mapping[str, Any], figures: list[str], rule: RowCounts
) -> Table:
    parts = []
    for attribute in dict.fromkeys(groups["attribute"].tolist()):
        own = kept_rows(groups, groups["attribute"] == attribute)
        table = {name: own[name] for name in ("attribute", "group")}
        table |= _groups(own, totals, figures, rule)
        # A group's name is a code, so a rare group goes altogether.
        parts.append(kept_rows(table, own["patients"] >= FEWEST_PEOPLE))
    return stacked(parts)


def _curves(curves: Table, rule: RowCounts) -> Table:
    """Bins are merged, and a running total is shown only where enough has been added to it."""
    parts = []
    for name in dict.fromkeys(curves["curve"].tolist()):
        own = kept_rows(curves, curves["curve"] == name)
        shown = {key: own[key] for key in ("curve", "x", "y", "rows")}
        if name == "mean_risk":  # It counts nobody's outcome.
            parts.append(shown)
            continue
        ends = _ends_of_runs(np.array([own[count] for count in _counts(own)]), rule)
        if name in _BINNED:
            parts.append(shown | _merged(own, ends))
        elif name == "observed_risk":
            parts.append(shown | masked(own, ["y"], ~np.isin(np.arange(len(own["y"])), ends)))
    return stacked(parts)


def _ends_of_runs(counts: Doubles, rule: RowCounts) -> list[int]:
    """Cuts a sequence into runs in which no count is small. `counts` has a row for each count."""
    sums, ends, before = counts.cumsum(axis=1), [], 0.0
    for position, here in enumerate(sums.T):
        if not rule.few(np.array([here - before, sums[:, -1] - here])).any():
            ends.append(position)
            before = here
    return ends


def _merged(bins: Table, ends: list[int]) -> Table:
    """Each bin shows the figures of the merged bin that it is part of."""
    rows, merged = bins["rows"], np.searchsorted(ends, np.arange(len(bins["rows"])))
    shown = (rows > 0) & (merged < len(ends))
    sizes = np.where(shown, np.bincount(merged, rows)[merged], np.nan)
    sums = {k: np.bincount(merged, np.where(rows > 0, bins[k] * rows, 0))[merged] for k in "xy"}
    return {"rows": sizes} | {name: values / sizes for name, values in sums.items()}


def _confusion(cells: Table, rule: RowCounts) -> Table:
    """The accuracy gives the totals on the diagonal and off it. A rare class is not even named."""
    rows, (_, of_cell) = cells["rows"], np.unique(cells["observed"], return_inverse=True)
    common = cells["observed"][np.bincount(of_cell, rows)[of_cell] > rule.four_patients_rows]
    named: Mask = np.isin(cells["observed"], common) & np.isin(cells["predicted"], common)
    hidden, right = is_small(cells["patients"]) | ~named, cells["observed"] == cells["predicted"]
    for part in (right, ~right):
        hidden[part] = rule.hidden(hidden[part], rows[None, part], rows[part].sum(keepdims=True))
    names = {name: cells[name] for name in ("observed", "predicted")}
    return kept_rows(names | masked(cells, ["rows"], hidden), named)
