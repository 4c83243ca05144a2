"""Columns that several of the report's tables share."""

from collections.abc import Callable
from typing import Any

from fedcvr_ray.analysis.evidence.cells import CellResults
from fedcvr_ray.analysis.evidence.inference import Row
from fedcvr_ray.analysis.evidence.study import Evidence
from fedcvr_ray.analysis.statistics import identity
from fedcvr_ray.analysis.tables.table_files import Column
from fedcvr_ray.analysis.wording import (
    METRIC_NAMES,
    MISSING,
    budget,
    capital,
    defined_in,
    plain,
    score,
    score_and_spread,
)


def about(evidence: Evidence, cell: CellResults) -> Row:
    """The start of a row about a cell."""
    return {"_cell": cell} | identity(evidence, cell)


def number(header: str, key: str, write: Callable[[Any], str] = score) -> Column:
    return Column(header, lambda row: write(row.get(key)))


def words(header: str, key: str) -> Column:
    return Column(header, lambda row: str(row.get(key) or ""), numeric=False)


def count(header: str, key: str) -> Column:
    """A count, which may be a mean over replicates."""
    return number(header, key, lambda value: plain(value if value is None else round(value, 1)))


def metric_header(metric: str) -> str:
    return capital(METRIC_NAMES[metric])


def mean_and_deviation(metric: str) -> Column:
    def text(row: Row) -> str:
        figure = score_and_spread(row[f"{metric}_mean"], row[f"{metric}_std"], metric)
        return figure + defined_in(row[f"{metric}_runs"], row["ok"])

    return Column(metric_header(metric), text)


def group_mean(header: str, metric: str) -> Column:
    """A column of a table from `Evidence.details`."""

    def text(row: Row) -> str:
        return score(row.get(metric), metric) + defined_in(
            row.get(f"{metric}_runs", 0), row["runs"]
        )

    return Column(header, text)


def interval(low: str, high: str) -> Column:
    def text(row: Row) -> str:
        ends = [score(row[end], row.get("metric", "auc")) for end in (low, high)]
        return MISSING if MISSING in ends else " to ".join(ends)

    return Column("95% interval", text)


def marked_name(cell: CellResults) -> str:
    return cell.name + ("" if cell.complete else " †")


SOME_RUNS = "A count such as (2 of 3) says in how many runs a figure is known."
WHO = [
    Column("Configuration", lambda row: marked_name(row["_cell"]), numeric=False),
    Column("Setting", lambda row: row["_cell"].variant, numeric=False),
]
EPSILONS = [number("ε", "epsilon", budget), number("Patient ε", "epsilon_patient", budget)]
