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
        return score_and_spread(row[f"{metric}_mean"], row[f"{metric}_std"], metric)

    return Column(metric_header(metric), text)


def interval(low: str, high: str) -> Column:
    def text(row: Row) -> str:
        ends = [score(row[end], row.get("metric", "auc")) for end in (low, high)]
        return MISSING if MISSING in ends else " to ".join(ends)

    return Column("95% interval", text)


def marked_name(cell: CellResults) -> str:
    return cell.name + ("" if cell.complete else " †")


WHO = [
    Column("Configuration", lambda row: marked_name(row["_cell"]), numeric=False),
    Column("Setting", lambda row: row["_cell"].variant, numeric=False),
]
EPSILONS = [number("ε", "epsilon", budget), number("Patient ε", "epsilon_patient", budget)]
