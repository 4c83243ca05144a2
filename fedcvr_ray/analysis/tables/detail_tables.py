"""The tables that look inside a configuration: its sites, subgroups, cost and search."""

import pandas as pd

from fedcvr_ray.analysis.evidence.cells import distinct, grouped
from fedcvr_ray.analysis.evidence.inference import Row
from fedcvr_ray.analysis.evidence.study import Evidence
from fedcvr_ray.analysis.evidence.trajectories import SNR_NAMES
from fedcvr_ray.analysis.tables.columns import (
    SOME_RUNS,
    WHO,
    about,
    count,
    group_mean,
    metric_header,
    number,
    words,
)
from fedcvr_ray.analysis.tables.table_files import Column, ReportTable
from fedcvr_ray.analysis.wording import capital, fixed, listed, plain, rough, without_paths
from fedcvr_ray.measures import CALIBRATION, MANY_SITES
from fedcvr_ray.results.assembly import records
from fedcvr_ray.results.disclosure import RULE, withholds_mean

_COUNTS = [count("Test rows", "rows"), count("Positives", "positives")]
_OF_OTHER_KINDS = [
    group_mean(metric_header(name), name) for name in ("c_index", "r2", "mse", "mean_residual")
]
_MEANS = f"Figures and counts are means over replicates. {SOME_RUNS}"


def sites(evidence: Evidence) -> list[ReportTable]:
    shown = (*CALIBRATION, "f1", "precision", "recall", "accuracy")
    metrics = [group_mean("AUC", "auc"), *(group_mean(metric_header(m), m) for m in shown)]
    metrics[:0] = _OF_OTHER_KINDS
    columns = [*WHO, words("Site", "site"), *_COUNTS, *metrics]
    found, note = _groups(evidence, evidence.tables.sites, ["site"])
    if len({row["site"] for row in found}) > MANY_SITES:
        found.sort(key=lambda row: (row["_cell"].is_drawn, -row["rows"], row["site"]))
    rows = grouped(found, lambda row: row["_cell"].typical["holdout"] is not None)
    held = "Each site is scored, whole, by models that never trained on it. "
    return [
        ReportTable("sites", "Performance at each site", note, rows.get(False, []), columns),
        ReportTable("held_out_sites", "Held-out sites", held + note, rows.get(True, []), columns),
    ]


def subgroups(evidence: Evidence) -> ReportTable:
    rows, note = _groups(evidence, evidence.tables.subgroups, ["attribute", "group"])
    for same in grouped(rows, lambda row: (row["cell"], row["attribute"])).values():
        for metric in ("recall", "auc"):
            top = max(distinct(row.get(metric) for row in same), default=None)
            for row in same:
                row[f"{metric}_gap"] = None if row.get(metric) is None else row[metric] - top
    columns = [
        *WHO,
        Column("Group", lambda row: f"{row['attribute']}: {row['group']}", numeric=False),
        *_COUNTS,
        *_OF_OTHER_KINDS,
        group_mean("Accuracy", "accuracy"),
        group_mean("Recall", "recall"),
        number("Recall gap", "recall_gap"),
        group_mean("AUC", "auc"),
        number("AUC gap", "auc_gap"),
        *(group_mean(metric_header(metric), metric) for metric in CALIBRATION),
    ]
    if evidence.measured(["auc"]):
        note += " A gap is the distance from the best group of the same attribute."
    return ReportTable("subgroups", "Sex and age", note, rows, columns)


def calibration(evidence: Evidence) -> ReportTable:
    curves = evidence.curves
    bins = curves[curves.curve == "calibration"] if len(curves) else curves
    rows = [row for row in _rows(evidence, bins, ["curve", "point"]) if row["y"] is not None]
    columns = [
        *WHO,
        count("Bin", "point"),
        number("Predicted risk", "x"),
        group_mean("Observed share", "y"),
        _COUNTS[0],
    ]
    return ReportTable("calibration", "Calibration", _MEANS, rows, columns)


def importance(evidence: Evidence) -> ReportTable:
    frame = evidence.importance(MANY_SITES)
    rows = _rows(evidence, frame, ["site", "feature"])
    columns = [
        *WHO,
        words("Site", "site"),
        words("Feature", "feature"),
        group_mean("Fall in AUC", "auc_drop"),
    ]
    return ReportTable(
        "importance", "Permutation importance", "Means over replicates.", rows, columns
    )


def cost(evidence: Evidence) -> ReportTable:
    names = ("train_seconds", "bytes_sent", "local_steps_total")
    rows = [
        about(evidence, cell) | {name: cell.estimate(name).mean for name in names}
        for cell in evidence.cells
        if cell.ok
    ]
    columns = [
        *WHO,
        number("Seconds", "train_seconds", rough),
        number("MB sent", "bytes_sent", lambda size: rough(size and size / 1e6)),
        number("Local steps", "local_steps_total", rough),
    ]
    return ReportTable("cost", "Cost of a run", "Means over replicates.", rows, columns)


def partition(by_division: dict[str, list[Row]]) -> ReportTable:
    rows = []
    for name, quantiles in by_division.items():
        for site, own in grouped(quantiles, lambda row: row["site"]).items():
            row = {"partition": name, "site": site} | {k: own[0][k] for k in ("clients", "rows")}
            for column in ("client_rows", "client_prevalence"):
                row |= {f"{column}_min": own[0][column], f"{column}_max": own[-1][column]}
            if row["rows"] is not None:
                rows.append(row)
    columns = [
        words("Partition", "partition"),
        words("Site", "site"),
        count("Clients", "clients"),
        count("Training patients", "rows"),
        count("Smallest client", "client_rows_min"),
        count("Largest client", "client_rows_max"),
        number("Lowest prevalence", "client_prevalence_min", lambda share: fixed(share, 2)),
        number("Highest prevalence", "client_prevalence_max", lambda share: fixed(share, 2)),
    ]
    return ReportTable("partition", "The clients of each site", "From one run each.", rows, columns)


def signal_to_noise(evidence: Evidence) -> ReportTable:
    rows = [
        about(evidence, cell) | evidence.late_snr(cell)
        for cell in evidence.federated
        if cell.typical.get("measure_snr")
    ]
    columns = [*WHO, *(number(capital(name), column, rough) for column, name in SNR_NAMES.items())]
    note = "Medians over the second half of the rounds. They lie outside the privacy guarantee."
    rows = [row for row in rows if row["update_snr"] is not None]
    return ReportTable("signal_to_noise", "Signal-to-noise ratios", note, rows, columns)


def search(evidence: Evidence) -> ReportTable:
    frame = evidence.tables.search
    candidates = grouped(records(frame[["run_id"]]), lambda r: r["run_id"]) if len(frame) else {}
    rows = []
    for cell in evidence.cells:
        tuned = [run for run in cell.runs if run.get("searched")]
        for name in map(str.strip, tuned[0]["searched"].split(",") if tuned else []):
            chosen = [run[name] for run in tuned if run.get(name) is not None]
            edges = [map(str.strip, (run["search_edge"] or "").split(",")) for run in tuned]
            if chosen:
                rows.append(
                    about(evidence, cell)
                    | {
                        "searched": name,
                        "chosen": listed(
                            map(plain, sorted(chosen, key=lambda v: (isinstance(v, str), v)))
                        ),
                        "candidates": len(candidates.get(tuned[0]["run_id"], [])) or None,
                        "runs": len(tuned),
                        "runs_on_edge": sum(name in edge for edge in edges),
                    }
                )
    columns = [
        *WHO,
        words("Searched", "searched"),
        words("Values chosen", "chosen"),
        count("Candidates", "candidates"),
        Column("On the grid's edge", lambda row: f"{row['runs_on_edge']} of {row['runs']}"),
    ]
    note = "Each run chose on validation rows taken from its own training rows."
    return ReportTable("search", "What the search chose", note, rows, columns)


def unfinished(evidence: Evidence) -> ReportTable:
    keys = ("run_id", "seed", "holdout", "status", "diverged_round")
    rows = [
        about(evidence, cell)
        | {key: run.get(key) for key in keys}
        | {"error": without_paths(run.get("error") or "")}
        for cell in evidence.cells
        for run in cell.runs
        if run["status"] != "ok"
    ]
    columns = [
        *WHO,
        words("Run", "run_id"),
        number("Seed", "seed", lambda seed: str(int(seed))),
        words("Held out", "holdout"),
        words("Status", "status"),
        count("Round", "diverged_round"),
        words("Error", "error"),
    ]
    note = "These runs are in no mean. The configurations that lack them are marked †."
    return ReportTable("unfinished", "Diverged and failed runs", note, rows, columns)


def _groups(evidence: Evidence, frame: pd.DataFrame, keys: list[str]) -> tuple[list[Row], str]:
    """The rows of the sites or subgroups that have something to show, and a note on them."""
    rows = [row for row in _rows(evidence, frame, keys) if row["rows"] != 0]
    shown = [row for row in rows if evidence.info.public_data or not withholds_mean(row)]
    if len(shown) == len(rows):
        return shown, _MEANS
    return shown, f"{_MEANS} {RULE} That leaves {len(shown):,} of this table's {len(rows):,} rows."


def _rows(evidence: Evidence, frame: pd.DataFrame, keys: list[str]) -> list[Row]:
    cells = sorted(evidence.cells, key=lambda cell: cell.is_drawn)
    starts = {cell: about(evidence, cell) for cell in evidence.cells}
    return [starts[cell] | row for cell, row in evidence.details(frame, keys, cells)]
