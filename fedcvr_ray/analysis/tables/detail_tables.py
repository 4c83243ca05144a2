"""The tables that look inside a configuration: its sites, subgroups, cost and search."""

from fedcvr_ray.analysis.evidence.cells import grouped, records
from fedcvr_ray.analysis.evidence.inference import Row
from fedcvr_ray.analysis.evidence.study import Evidence
from fedcvr_ray.analysis.evidence.trajectories import SNR_NAMES
from fedcvr_ray.analysis.tables.columns import WHO, about, count, metric_header, number, words
from fedcvr_ray.analysis.tables.table_files import Column, ReportTable
from fedcvr_ray.analysis.wording import capital, fixed, listed, plain, rough, without_paths

_COUNTS = [count("Test rows", "rows"), count("Positives", "positives")]
_MEANS = "Means over replicates; the counts are those of one run's test rows."


def sites(evidence: Evidence) -> list[ReportTable]:
    metrics = [number(metric_header(m), m) for m in ("f1", "precision", "recall", "accuracy")]
    columns = [*WHO, words("Site", "site"), *_COUNTS, number("AUC", "auc"), *metrics]
    rows = grouped(
        _rows(evidence, "sites", ["site"]),
        lambda row: row["_cell"].typical["holdout"] is not None,
    )
    held = "Each site is scored, whole, by models that never trained on it. "
    return [
        ReportTable("sites", "Performance at each site", _MEANS, rows.get(False, []), columns),
        ReportTable("held_out_sites", "Held-out sites", held + _MEANS, rows.get(True, []), columns),
    ]


def subgroups(evidence: Evidence) -> ReportTable:
    rows = _rows(evidence, "subgroups", ["attribute", "group"])
    for same in grouped(rows, lambda row: (row["cell"], row["attribute"])).values():
        for metric in ("recall", "auc"):
            top = max((row[metric] for row in same if row[metric] is not None), default=None)
            for row in same:
                row[f"{metric}_gap"] = None if row[metric] is None else row[metric] - top
    columns = [
        *WHO,
        Column("Group", lambda row: f"{row['attribute']}: {row['group']}", numeric=False),
        *_COUNTS,
        number("Recall", "recall"),
        number("Recall gap", "recall_gap"),
        number("AUC", "auc"),
        number("AUC gap", "auc_gap"),
    ]
    note = f"{_MEANS} A gap is the distance from the best group of the same attribute."
    return ReportTable("subgroups", "Sex and age", note, rows, columns)


def calibration(evidence: Evidence) -> ReportTable:
    rows = _rows(evidence, "curves", ["curve", "x"], ("curve", "calibration"))
    columns = [*WHO, number("Predicted risk", "x"), number("Observed share", "y"), _COUNTS[0]]
    return ReportTable("calibration", "Calibration", _MEANS, rows, columns)


def importance(evidence: Evidence) -> ReportTable:
    rows = _rows(evidence, "importance", ["site", "feature"])
    columns = [
        *WHO,
        words("Site", "site"),
        words("Feature", "feature"),
        number("Fall in AUC", "auc_drop"),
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
            rows.append(row)
    columns = [
        words("Partition", "partition"),
        words("Site", "site"),
        count("Clients", "clients"),
        count("Training rows", "rows"),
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


def _rows(
    evidence: Evidence, table: str, keys: list[str], only: tuple[str, str] | None = None
) -> list[Row]:
    starts = {cell: about(evidence, cell) for cell in evidence.cells}
    return [starts[cell] | row for cell, row in evidence.details(table, keys, evidence.cells, only)]
