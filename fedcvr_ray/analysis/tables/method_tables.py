"""The tables with which a paper compares methods."""

import math

import numpy as np
import pandas as pd

from fedcvr_ray.analysis.evidence.cells import CellResults, distinct, grouped, matching
from fedcvr_ray.analysis.evidence.inference import Estimate, Row, estimate
from fedcvr_ray.analysis.evidence.standings import Standing
from fedcvr_ray.analysis.evidence.study import Evidence
from fedcvr_ray.analysis.tables.columns import WHO, about, count, metric_header, words
from fedcvr_ray.analysis.tables.table_files import Bold, Column, ReportTable
from fedcvr_ray.analysis.wording import METRIC_NAMES, score_and_spread
from fedcvr_ray.measures import LOWER_IS_BETTER

MOST_SETTINGS = 24
_OF_ONE_CLIENT = {
    "within_auc": "auc",
    "site_auc": "auc",
    "worst_site_auc": "auc",
    "site_accuracy": "accuracy",
}
_SPREADS = {"mean": "Mean", "std": "Deviation", "worst_tenth": "Worst tenth"}


def methods(evidence: Evidence, settings: list[Standing]) -> ReportTable:
    """Methods as rows and settings as columns. The baselines follow, and never compete."""
    shown, metric = settings[:MOST_SETTINGS], evidence.metric
    headers = [each.setting or metric_header(metric) for each in shown]
    names = {cell: cell.name for cell in (*evidence.federated, *evidence.baselines)}
    if arms := _arm_of_each(evidence, shown):
        headers = [f"{arm}: {header}" for arm, header in zip(arms, headers, strict=True)]
        names |= {cell: evidence.method_name(cell) for cell in evidence.federated}
    found: dict[str, dict[str, tuple[CellResults, bool]]] = {name: {} for name in names.values()}
    for header, standing in zip(headers, shown, strict=True):
        first = standing.ranked[0]
        won = standing.verdict == "beyond noise" and standing.equal_epsilon
        references = [cell for _, cell in matching([first], evidence.baselines, evidence.factors)]
        twins = [cell for same in standing.duplicates for cell in same]
        for cell in (*standing.ranked, *twins, *references):
            found[names[cell]].setdefault(header, (cell, won and cell.run_ids == first.run_ids))

    rows = []
    for name, cells in found.items():
        row: Row = {"method": name, "_cells": cells}
        for header in headers:
            figure = cells[header][0].estimate(metric) if header in cells else Estimate()
            row |= {header: figure.mean, f"{header}: std": figure.std}
            row[f"{header}: best"] = header in cells and cells[header][1]
        rows += [row] * bool(cells)

    def column(header: str) -> Column:
        def text(row: Row) -> str:
            if header not in row["_cells"]:
                return ""
            cell, best = row["_cells"][header]
            figure = score_and_spread(row[header], row[f"{header}: std"], metric)
            return (Bold if best else str)(figure + " †" * (not cell.complete))

        return Column(header, text)

    note = (
        "Mean ± standard deviation over replicates. Bold marks a method that is ahead of every "
        "other by more than noise, at an equal ε. † marks one that lacks runs."
    )
    note += " Baselines without noise do not compete." * bool(
        evidence.federated and evidence.baselines
    )
    if len(shown) < len(settings):
        note += f" Shown: the first {len(shown)} of {len(settings):,} settings."
    columns = [words("Method", "method"), *map(column, headers)]
    title = f"{metric_header(metric)} by method"
    return ReportTable("methods", title, note, rows * (len(rows) > 1), columns)


def _arm_of_each(evidence: Evidence, settings: list[Standing]) -> list[str]:
    """If arms repeat the same methods in settings of their own, they are columns and not rows."""
    arms = [distinct(cell.arm for cell in standing.ranked) for standing in settings]
    repeated = all(cell.name.startswith(f"{cell.arm}: ") for cell in evidence.federated)
    apart = repeated and evidence.federated and all(len(own) == 1 for own in arms)
    return [own[0] for own in arms] if apart else []


def client_spread(evidence: Evidence) -> ReportTable:
    """How unequally the clients fare, on the leading metric and on one that every client has."""
    scores = _client_scores(evidence)
    known = [name for name in scores if name in METRIC_NAMES and scores[name].notna().any()]
    always = next((name for name in ("accuracy", "brier", "mse") if name in known), None)
    leading = _OF_ONE_CLIENT.get(evidence.metric, evidence.metric)
    metrics = [name for name in distinct([leading, always]) if name in known]
    positions = scores.groupby("run_id", observed=True).indices if metrics else {}
    values, rows = {name: scores[name].to_numpy(float) for name in metrics}, []
    for cell in evidence.full_size:
        runs = [run for run in cell.ok if run["run_id"] in positions]
        for name in metrics:
            spreads = [run | _spread(values[name][positions[run["run_id"]]], name) for run in runs]
            if clients := estimate(spreads, "scored").mean:
                row = about(evidence, cell) | {"metric": name, "scored_clients": clients}
                for part in _SPREADS:
                    figure = estimate(spreads, part)
                    row |= {part: figure.mean, f"{part}_std": figure.std}
                rows.append(row)

    def column(part: str) -> Column:
        return Column(
            _SPREADS[part], lambda r: score_and_spread(r[part], r[f"{part}_std"], r["metric"])
        )

    def measure(row: Row) -> str:
        return METRIC_NAMES[row["metric"]].removeprefix("pooled ")

    note = (
        "Over the clients that have the metric, each counted once: the mean, the standard "
        "deviation, and the mean of the worst tenth. ± is over replicates. Clients with few test "
        "rows add noise to the last two."
    )
    note += " Clients too small to show are left out." * (not evidence.info.public_data)
    columns = [*WHO, Column("Metric", measure, numeric=False), count("Clients", "scored_clients")]
    rows = [row for same in grouped(rows, lambda row: row["metric"]).values() for row in same]
    return ReportTable(
        "client_spread", "Spread over clients", note, rows, [*columns, *map(column, _SPREADS)]
    )


def _client_scores(evidence: Evidence) -> pd.DataFrame:
    """The table of clients, and that of sites for the runs in which each site is one client."""
    tables = evidence.tables
    if tables.partition.empty or tables.sites.empty:
        return tables.clients
    divided = {run["run_id"] for run in evidence.runs if run.get("score_clients")}
    divided |= {*tables.partition.loc[tables.partition["clients"] > 1, "run_id"]}
    whole = tables.sites[~tables.sites["run_id"].isin(divided)]
    return pd.concat([each for each in (whole, tables.clients) if len(each)] or [whole])


def _spread(values: np.ndarray, metric: str) -> Row:
    worst_first = np.sort(values[np.isfinite(values)])[:: -1 if metric in LOWER_IS_BETTER else 1]
    if len(worst_first) < 2:
        return dict.fromkeys(["scored", *_SPREADS])
    return {
        "scored": len(worst_first),
        "mean": float(worst_first.mean()),
        "std": float(worst_first.std()),
        "worst_tenth": float(worst_first[: math.ceil(len(worst_first) / 10)].mean()),
    }
