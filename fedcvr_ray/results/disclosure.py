"""The rule on small counts. Whatever is meant to be shared passes through here first.

Unless the data are a benchmark, nothing shared shows a count from one to four of people, events
or non-events, a figure that rests on one, or a code that so few have. Where a total would reveal
a hidden count, a second is hidden. This is the usual disclosure rule, not differential privacy.

A table or column is shared only if this module names it.
"""

from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from fedcvr_ray.arrays import Doubles, Table
from fedcvr_ray.measures import ALL_FIGURES, CALIBRATION, FEWEST_PEOPLE
from fedcvr_ray.results.client_disclosure import shareable_clients
from fedcvr_ray.results.grouped_disclosure import few_right_or_wrong, shareable_tests
from fedcvr_ray.results.manifest import StudyInfo
from fedcvr_ray.results.record import DIAGNOSTICS, RunRecord
from fedcvr_ray.results.small_counts import (
    Mask,
    RowCounts,
    four_patients_rows,
    is_small,
    kept_rows,
    masked,
)
from fedcvr_ray.rounding import up_to_figures
from fedcvr_ray.settings import DECLARED

if TYPE_CHECKING:
    import pandas as pd

    from fedcvr_ray.results.tables import Tables

RULE = (
    "Counts of one to four people, events or non-events are withheld, with the figures that rest "
    "on them and any others that would give them away."
)
ROUNDED_TO = 10
"""Counts of all rows are rounded, since less those of a split they could leave a small count."""

_ABOUT_THE_RUN = (
    "run_id", "arm", "cell", "searched", "search_edge", "own_settings", "adaptive_clip", "status",
    "error", "diverged_round", "privacy_target", "privacy_unit", "privacy_note", "bytes_sent",
    "privacy_accounting", "personal_models", "rounds_withheld", "privacy_mu",
    "noise_asked", "weights_sha256", "train_seconds", "label", "label_kind", "horizon",
)  # fmt: skip
_ABOUT_A_ROUND = ("round", "epsilon", "update_norm", "bytes_sent")
_TRAINING_COUNTS = ("training_rows", "training_patients", "local_steps_total")
_TEST_COUNTS = ("test_rows", "test_positives", "test_patients")
_UNLABELLED_COUNTS = ("unlabelled_rows", "unlabelled_patients")
_GROUP_COUNTS = ("rows", "positives", "patients")
_OF_ALL_ROWS = (
    "auc", "auprc", "brier", "log_loss", *CALIBRATION, "calibration_error", "calibration_bias",
    "auc_error", "events_error",
)  # fmt: skip
_AT_THE_THRESHOLD = ("f1", "precision", "recall", "accuracy", "site_accuracy")
_FIGURES = (*_OF_ALL_ROWS, *_AT_THE_THRESHOLD, "within_auc", "site_auc", "worst_site_auc")
_OF_ANY_KIND = {*_FIGURES, *ALL_FIGURES}
_STUDY_COLUMNS = {
    "gains": (
        "cell", "scope", "site", "band_from", "band_to", "sites", "size", "splits", "loss",
        "loss_alone", "loss_joined", "gain", "low", "high", "adjusted_gain", "adjusted_low",
        "adjusted_high",
    ),
    "cohort": ("data", "site", "kind", "variable", "level", "count", "mean", "std"),
    "coefficients": (
        "cell", "run_id", "term", "against", "coefficient", "odds_ratio", "low", "high",
        "gap_value",
    ),
}  # fmt: skip


def is_benchmark(run: Mapping[str, Any], info: StudyInfo) -> bool:
    """`run` is a row of `runs`, with None for null. An old one does not say, so its study does."""
    stated = run.get("benchmark_data")
    return info.public_data if stated is None else bool(stated)


def shareable_record(record: RunRecord, benchmark: bool) -> RunRecord:
    """The run with None or NaN for each withheld figure. What the rule does not know is gone."""
    if benchmark:
        return record
    row, stored = record.summary, record.tables
    binary = row.get("label_kind") in (None, "binary")
    test = _TestRows.of(record) if binary else None
    tables, figures = ({}, []) if binary else shareable_tests(row, stored)
    if test:
        tables["sites"], figures = _sites(stored["sites"], row, test)
        if "subgroups" in stored:
            tables["subgroups"] = _subgroups(stored["subgroups"], test)
        if "curves" in stored:
            tables |= _curves(stored, test)
        if "importance" in stored:
            tables["importance"] = _importance(stored["importance"], tables["sites"])
    if "clients" in stored and "sites" in tables:
        rule = RowCounts(four_patients_rows(row))
        tables["clients"] = shareable_clients(stored["clients"], tables["sites"], rule)
    if "partition" in stored and not trains_on_a_draw(row):
        tables["partition"] = _partition(stored["partition"], four_patients_rows(row))
    if "rounds" in stored:
        tables["rounds"] = _rounds(stored["rounds"], row, figures, test)

    allowed = {*figures, *(_TEST_COUNTS if figures else ())}
    if test and test.few_at_threshold(row):
        allowed -= {*_AT_THE_THRESHOLD}
    if _training_counts_are_safe(record, bool(figures)):
        allowed |= {*_TRAINING_COUNTS}
    if not is_small(row.get("unlabelled_patients") or 0):
        allowed |= {*_UNLABELLED_COUNTS}
    if row.get("unlabelled_rows"):
        # It counts the roster, so less the labelled patients it could leave a small count.
        allowed -= {"training_patients"}
    settings = (*DECLARED, *(row.get("own_settings") or "").split(","))
    allowed |= {*settings, *_ABOUT_THE_RUN}
    known = {*_OF_ANY_KIND, *_TEST_COUNTS, *_TRAINING_COUNTS, *_UNLABELLED_COUNTS}
    summary = {
        name: value if name in allowed else None
        for name, value in (row | shareable_guarantee(row)).items()
        if name in allowed or name in known
    }
    return replace(record, summary=summary, tables=tables)


def shareable_guarantee(row: Mapping[str, Any]) -> dict[str, float]:
    """The figures of a run's guarantee that must be rounded before they are shared.

    δ, and through it σ and ε, can count the roster, which less the labelled patients leaves the
    unlabelled, and less another run's a small site. Rounding an ε or δ up keeps it true.
    """
    if not (row.get("unlabelled_rows") or row.get("holdout") or trains_on_a_draw(row)):
        return {}
    figures = {"delta": 1, "sigma": 3, "epsilon": 3, "epsilon_patient": 3, "privacy_mu": 3}
    return {name: up_to_figures(row[name], n) for name, n in figures.items() if row.get(name)}


def withheld_sites(people: NDArray[Any]) -> Mask:
    """The sites to withhold from a table that also shows their total.

    `people` has a row for each class and a column for each site. The withheld sites together have
    no small class, unless they are all the sites.
    """
    hidden = is_small(people).any(axis=0)
    for site in np.argsort(people.sum(axis=0), kind="stable"):
        if not (exposed := is_small(people[:, hidden].sum(axis=1))).any():
            break
        hidden[site] |= people[exposed, site].any()
    return hidden


def shareable_tables(tables: "Tables") -> "Tables":
    """A study's tables, each run as `shareable_record` leaves it, or with less.

    Their `info.public_data` says whether all runs are of a benchmark, so that nothing is withheld.
    """
    from fedcvr_ray.results.assembly import per_run_frames, records, run_records, runs_frame
    from fedcvr_ray.results.tables import Tables

    if all(is_benchmark(run, tables.info) for run in records(tables.runs)):
        return replace(tables, info=replace(tables.info, public_data=True))
    shared = [
        shareable_record(record, is_benchmark(record.summary, tables.info))
        for record in run_records(tables)
    ]
    # A candidate's score rests on validation rows, whose counts are not stored.
    search = [
        name for name in tables.search if name in ("run_id", "candidate", "chosen", *DECLARED)
    ]
    kept: dict[str, Any] = per_run_frames(shared) | {
        "info": replace(tables.info, public_data=False),
        "runs": runs_frame([record.summary for record in shared]),
        "cells": tables.cells,
        "search": tables.search[search],
        "study_tables": {
            name: _study_table(tables.study_table(name), columns)
            for name, columns in _STUDY_COLUMNS.items()
        },
    }
    cells = kept["runs"].groupby("run_id")["cell"].first()
    _withhold_alike(kept["runs"], [kept["runs"]["cell"]])
    if len(rounds := kept["rounds"]):
        _withhold_alike(rounds, [rounds["run_id"].map(cells), rounds["round"]])
    return Tables(**kept)


def _withhold_alike(frame: "pd.DataFrame", replicates: list[Any]) -> None:
    """A figure at the threshold is withheld for its value, which would bias the others' mean."""
    if "accuracy" in frame and "brier" in frame:
        withheld = frame["accuracy"].isna() & frame["brier"].notna()
        names = [name for name in _AT_THE_THRESHOLD if name in frame]
        frame.loc[withheld.groupby(replicates).transform("any"), names] = np.nan


def _study_table(frame: "pd.DataFrame", columns: tuple[str, ...]) -> "pd.DataFrame":
    """Whatever made the table had the rows at hand, and marked what is `withheld`."""
    if frame.empty:
        return frame
    shared, withheld = frame[list(columns)].copy(), frame["withheld"]
    for name in {"size", "count"} & {*columns}:
        rounded = np.floor(shared[name] / ROUNDED_TO + 0.5) * ROUNDED_TO
        # The rows without a label are in no split, and each run states their number.
        shared[name] = np.where(frame.get("kind") == "excluded", shared[name], rounded)
    for name in {"mean", "std"} & {*columns}:  # More digits would give the exact count away.
        shared[name] = shared[name].map(lambda value: float(f"{value:.3g}"))
    if "level" in columns:  # Its row stays, lest it be read as zero. A rare code's name does not.
        shared.loc[withheld, ["count", "mean", "std"]] = np.nan
        # To name the sites that have a feature's few gaps would nearly count them.
        gaps, overall = frame["kind"] == "gaps", frame["site"].isna()
        few = frame["variable"].isin(frame["variable"][gaps & overall & withheld])
        withheld = (withheld & (frame["kind"] == "code")) | (gaps & ~overall & few)
    return shared[~withheld]


def withholds_mean(group: Mapping[str, Any]) -> bool:
    """Whether a site's or subgroup's means over replicates must be withheld.

    A mean can be small when no replicate is. If a replicate was withheld, the others' mean would
    be that of the splits with the most events. `rows_runs` counts those that have their `rows`.
    """
    if group["rows_runs"] < group["runs"]:
        return True
    rows, positives = group["rows"], group.get("positives") or 0
    return any(map(is_small, (positives, rows - positives, group.get("patients") or 0)))


@dataclass(frozen=True)
class _TestRows(RowCounts):
    """The totals of a run's test rows, of which neither class is too small to share."""

    positives: float
    negatives: float
    at_threshold: Doubles

    @classmethod
    def of(cls, record: RunRecord) -> "_TestRows | None":
        if "sites" not in record.tables:
            return None
        rows, people = _classes(record.tables["sites"])
        most = four_patients_rows(record.summary)
        if not _pool_is_safe(rows, people, most):
            return None
        positives, negatives = rows.sum(axis=1)
        return cls(most, positives, negatives, _confusion(record.summary, positives, negatives))

    def few_at_threshold(self, scores: Mapping[str, Any]) -> Any:
        return self.few(_confusion(scores, self.positives, self.negatives)).any(axis=0)


def _classes(groups: Table) -> tuple[Doubles, Doubles]:
    """The positive and negative rows of each group, and the people who have them."""
    rows = np.array([groups["positives"], groups["rows"] - groups["positives"]], float)
    if "positive_patients" not in groups:
        return rows, rows
    people = np.array([groups["positive_patients"], groups["negative_patients"]], float)
    return rows, np.where(np.isnan(people), rows, people)


def _pool_is_safe(rows: Doubles, people: Doubles, most: float) -> bool:
    """Whether groups taken together have no small class. A person may be in several of them."""
    totals, surely = rows.sum(axis=1), people.max(axis=1, initial=0)
    return bool(np.all((totals == 0) | (totals > most) | (surely >= FEWEST_PEOPLE)))


def _confusion(scores: Mapping[str, Any], positives: Any, negatives: Any) -> Doubles:
    """The four counts that recall and accuracy give away: the positives' two, then the others."""
    recall, accuracy = (np.asarray(scores.get(name), float) for name in ("recall", "accuracy"))
    hits = np.where(positives > 0, np.round(recall * positives), 0)
    cleared = np.round(accuracy * (positives + negatives)) - hits
    return np.array(np.broadcast_arrays(hits, positives - hits, cleared, negatives - cleared))


def _sites(sites: Table, row: Mapping[str, Any], test: _TestRows) -> tuple[Table, list[str]]:
    """The table, and the figures of the whole run that give none of its hidden sites away."""
    rows, people = _classes(sites)
    small, has_auc = is_small(people).any(axis=0), (rows > 0).all(axis=0)
    # The within-site AUC is a total too, over the sites that have both classes.
    counts = np.concatenate([rows, rows * has_auc])
    hidden = test.hidden(small, counts, counts.sum(axis=1))
    confusion = np.where(sites["rows"] > 0, _confusion(sites, *rows), 0)
    unsafe = test.hidden(hidden | test.few(confusion).any(axis=0), confusion, test.at_threshold)
    table = (
        {"site": sites["site"]}
        | masked(sites, (*_GROUP_COUNTS, *_OF_ALL_ROWS), hidden)
        | masked(sites, _AT_THE_THRESHOLD, unsafe)
    )
    pooled = _pool_is_safe(rows[:, has_auc], people[:, has_auc], test.four_patients_rows)
    # An unweighted mean leans on a small site as on a large one, unless there are many.
    safe = {
        "within_auc": pooled,
        "site_auc": pooled and not is_small(np.sum(small & has_auc)),
        "site_accuracy": not is_small(unsafe.sum()),
        "worst_site_auc": row.get("worst_site_auc") in table["auc"].tolist(),
    }
    return table, [name for name in _FIGURES if safe.get(name, True)]


def _subgroups(groups: Table, test: _TestRows) -> Table:
    rows, people = _classes(groups)
    hidden, found = is_small(people).any(axis=0), _confusion(groups, *rows)[:2]
    unsafe, totals = test.few(found).any(axis=0), np.array([test.positives, test.negatives])
    for attribute in np.unique(groups["attribute"]):
        own = groups["attribute"] == attribute
        hidden[own] = test.hidden(hidden[own], rows[:, own], totals)
        unsafe[own] = test.hidden((hidden | unsafe)[own], found[:, own], test.at_threshold[:2])
    table = (
        {name: groups[name] for name in ("attribute", "group")}
        | masked(groups, (*_GROUP_COUNTS, "auc", *CALIBRATION), hidden)
        | masked(groups, ["recall"], unsafe)
    )
    # A group's name is a code, so a rare group goes altogether.
    return kept_rows(
        table, np.fmin(groups["rows"], groups.get("patients", np.nan)) >= FEWEST_PEOPLE
    )


def _importance(importance: Table, shared_sites: Table) -> Table:
    """The name of a category's input holds its code, so rows are dropped and not blanked."""
    is_code = np.char.find(importance["feature"].astype(str), "=") >= 0
    patients = importance.get("patients", np.nan)
    enough = np.where(is_code, patients >= FEWEST_PEOPLE, np.logical_not(is_small(patients)))
    shown = set(shared_sites["site"][np.isfinite(shared_sites["auc"])])
    kept = enough & np.array([site in shown for site in importance["site"].tolist()], bool)
    return kept_rows({name: importance[name] for name in ("site", "feature", "auc_drop")}, kept)


class _Cuts:
    """The places at which the test rows, in order of falling risk, are shown to be divided.

    A cut is the positives and the negatives above it. Every curve uses these same cuts, so no two
    figures, even of different curves, differ by a small count.
    """

    def __init__(self, test: _TestRows) -> None:
        self.most = test.four_patients_rows
        self.points = [(0.0, 0.0), (float(test.positives), float(test.negatives))]
        if not test.few(test.at_threshold).any():
            self.admit(test.at_threshold[0], test.at_threshold[3])

    def admit(self, hits: float, alarms: float) -> bool:
        """Adds the cut if that is safe, and says whether it is."""
        cut = round(float(hits), 6), round(float(alarms), 6)
        at = bisect_left(self.points, cut)
        for other in self.points[max(0, at - 1) : at + 1]:
            if any(0 < abs(a - b) < self.most + 1 for a, b in zip(cut, other, strict=True)):
                return False
        if cut not in self.points[at : at + 1]:
            self.points.insert(at, cut)
        return True


def _curves(stored: Mapping[str, Table], test: _TestRows) -> dict[str, Table]:
    curves, cuts = stored["curves"], _Cuts(test)
    x, y, rows = (curves[name].astype(float) for name in ("x", "y", "rows"))
    roc, recall, bins = (curves["curve"] == n for n in ("roc", "precision_recall", "calibration"))
    x[bins], y[bins], rows[bins] = _merged_bins(x[bins], y[bins], rows[bins], test, cuts)
    tables = {}
    if "net_benefit" in stored:
        tables["net_benefit"] = _net_benefit(stored["net_benefit"], test, cuts)
    if test.positives and test.negatives:
        for cut in zip(y[roc] * test.positives, x[roc] * test.negatives, strict=True):
            cuts.admit(*cut)
        hits, alarms = np.array(cuts.points).T
        y[roc] = np.interp(x[roc] * test.negatives, alarms, hits) / test.positives
        found = np.maximum(x[recall], 1e-9) * test.positives
        y[recall] = found / (found + np.interp(found, hits, alarms))
    shown = {"curve": curves["curve"], "x": x, "y": y, "rows": rows}
    return tables | {"curves": kept_rows(shown, roc | recall | bins)}


def _net_benefit(curve: Table, test: _TestRows, cuts: _Cuts) -> Table:
    """A threshold that is no safe cut takes the patients of the nearest one that is."""
    thresholds = curve["threshold"]
    counts = np.c_[curve["true_positives"], curve["false_positives"]]
    # Multiples of 5% are tried first, so that the thresholds in most use are exact.
    for at in np.argsort((100 * thresholds).round() % 5 > 0, kind="stable"):
        cuts.admit(*counts[at])
    points = np.array(cuts.points)
    hits, alarms = points[abs(counts.sum(axis=1)[:, None] - points.sum(axis=1)).argmin(axis=1)].T
    benefit = (hits - alarms * thresholds / (1 - thresholds)) / (test.positives + test.negatives)
    return {"threshold": thresholds, "net_benefit": benefit, "treat_all": curve["treat_all"]}


def _merged_bins(
    risk: Doubles, share: Doubles, rows: Doubles, test: _TestRows, cuts: _Cuts
) -> Doubles:
    """Neighbours are merged until none is small, and each shows the figures of its merged bin."""
    sums = np.nan_to_num([share * rows, (1 - share) * rows, risk * rows])
    sums[:2] = sums[:2].round()
    totals = np.array([test.positives, test.negatives])
    # An old run blanked its smallest bins, and the totals would give those away.
    if test.few(totals - sums[:2].sum(axis=1)).any():
        return np.full((3, len(rows)), np.nan)
    above = totals - np.cumsum(sums[:2], axis=1).T
    starts = [0, *(at + 1 for at in range(len(rows) - 1) if cuts.admit(*above[at]))]
    merged = np.add.reduceat(sums, starts, axis=1)
    positives, negatives, expected = merged[
        :, np.searchsorted(starts, range(len(rows)), "right") - 1
    ]
    size = np.where(rows > 0, positives + negatives, np.nan)
    return np.array([expected / size, positives / size, size])


def _partition(partition: Table, most: float) -> Table:
    """A site's deciles lie between its clients' values, so one small client hides them all."""
    _, first, site = np.unique(partition["site"], return_index=True, return_inverse=True)
    sizes = partition["rows"][first]
    hidden = is_small(sizes)
    if is_small(sizes[hidden].sum()):
        hidden[np.where(sizes < FEWEST_PEOPLE, np.inf, sizes).argmin()] = True
    smallest, rarest = np.full((2, len(sizes)), np.inf)
    prevalence = np.nan_to_num(partition["client_prevalence"])  # A site may have no label at all.
    np.minimum.at(smallest, site, partition["client_rows"])
    np.minimum.at(rarest, site, np.minimum(prevalence, 1 - prevalence))
    small_client = hidden | ~(smallest >= FEWEST_PEOPLE)
    small_class = small_client | ~((smallest * rarest).round(6) > most)
    return (
        {name: partition[name] for name in ("site", "quantile")}
        | masked(partition, ["clients", "rows"], hidden[site])
        | masked(partition, ["client_rows"], small_client[site])
        | masked(partition, ["client_prevalence"], small_class[site])
    )


def _rounds(
    rounds: Table, row: Mapping[str, Any], figures: list[str], test: _TestRows | None
) -> Table:
    withheld = _OF_ANY_KIND - {*figures} | {*(DIAGNOSTICS if _few_train(row) else ())}
    known = (*_ABOUT_A_ROUND, *_OF_ANY_KIND, *DIAGNOSTICS)
    table = {name: values for name, values in rounds.items() if name in known}
    table |= masked(table, withheld, True)
    if "epsilon" in table and shareable_guarantee(row):
        table["epsilon"] = np.array([up_to_figures(each, 3) for each in table["epsilon"].tolist()])
    if test:
        table |= masked(table, _AT_THE_THRESHOLD, test.few_at_threshold(rounds))
    elif figures and "accuracy" in table:
        rule = RowCounts(four_patients_rows(row))
        few = few_right_or_wrong(table["accuracy"], row["test_rows"], rule)
        table |= masked(table, ["accuracy"], few)
    return table


def _few_train(row: Mapping[str, Any]) -> bool:
    return any(is_small(row.get(name) or 0) for name in ("training_patients", "training_rows"))


def trains_on_a_draw(row: Mapping[str, Any]) -> bool:
    """The counts of such a run and those of the next larger one could differ by a few people."""
    return bool(row.get("site_count")) or (row.get("row_share") or 1) < 1


def _training_counts_are_safe(record: RunRecord, test_is_shown: bool) -> bool:
    """With each site held out in turn, the runs' totals differ by the size of a site."""
    if trains_on_a_draw(record.summary):
        return False
    if record.summary.get("holdout") is None:
        return not _few_train(record.summary)
    partition = record.tables.get("partition")
    return bool(test_is_shown and partition and not is_small(partition["rows"]).any())
