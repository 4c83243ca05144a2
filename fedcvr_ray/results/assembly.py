"""Builds a study's tables from its runs' records, and takes them apart again."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, get_args

import numpy as np
import pandas as pd

from fedcvr_ray.arrays import Table
from fedcvr_ray.measures import ALL_FIGURES
from fedcvr_ray.results.manifest import Manifest
from fedcvr_ray.results.record import RunRecord
from fedcvr_ray.results.tables import Tables
from fedcvr_ray.settings import DECLARED

PER_RUN_TABLES = (
    "rounds",
    "sites",
    "curves",
    "net_benefit",
    "confusion",
    "clients",
    "subgroups",
    "importance",
    "partition",
)


def _leaves(annotation: Any) -> set[Any]:
    parts = get_args(annotation)
    return set().union(*map(_leaves, parts)) if parts else {annotation}


def _column_type(annotation: Any) -> str:
    leaves = _leaves(annotation)
    by_kind = {float: "float64", int: "Int64", bool: "boolean"}
    return next((dtype for kind, dtype in by_kind.items() if kind in leaves), "string")


# Declared, because a column that is all null has no type to infer.
COLUMN_TYPES = (
    {name: _column_type(declared.type) for name, declared in DECLARED.items()}
    | dict.fromkeys([*ALL_FIGURES, "horizon", "train_seconds", "privacy_mu"], "float64")
    | dict.fromkeys(
        [
            "diverged_round",
            "rounds_withheld",
            "unlabelled_rows",
            "unlabelled_patients",
            "test_rows",
            "test_positives",
            "test_patients",
            "local_steps_total",
            "bytes_sent",
        ],
        "Int64",
    )
    | dict.fromkeys(["error", "weights_sha256"], "string")
)


def assemble(manifest: Manifest, stored: Mapping[str, RunRecord]) -> Tables:
    """Entries whose run has no record yet are left out."""
    entries = [entry for entry in manifest.entries if entry.run_id in stored]
    first = dict.fromkeys(["run_id", "arm", "cell"])
    runs = [first | stored[entry.run_id].summary | entry.labels for entry in entries]
    searches = {entry.run_id: entry.search for entry in entries}
    search = [{"run_id": run_id} | row for run_id, rows in searches.items() for row in rows]
    return Tables(
        info=manifest.info,
        runs=runs_frame(runs),
        cells=_frame(manifest.cells, {}),
        search=_frame(search, {"score": "float64"}),
        **per_run_frames([stored[entry.run_id] for entry in entries]),
    )


def runs_frame(rows: Sequence[Mapping[str, Any]]) -> pd.DataFrame:
    return _frame(rows, COLUMN_TYPES)


def per_run_frames(runs: Sequence[RunRecord]) -> dict[str, pd.DataFrame]:
    """The runs' own tables, joined. A run that is listed twice is there once."""
    return {name: _gathered(runs, name) for name in PER_RUN_TABLES}


def records(frame: pd.DataFrame) -> list[dict[str, Any]]:
    """The frame's rows as dictionaries of plain values, with None for every kind of null."""
    names = list(frame.columns)
    rows = frame.astype(object).to_numpy(na_value=None).tolist()
    return [dict(zip(names, row, strict=True)) for row in rows]


def run_records(tables: Tables) -> list[RunRecord]:
    """A record, without weights, for each row of `runs`."""
    parts: dict[Any, dict[str, Table]] = defaultdict(dict)
    for name in PER_RUN_TABLES:
        if len(frame := getattr(tables, name)):
            columns = {key: frame[key].to_numpy() for key in frame if key != "run_id"}
            for run_id, rows in frame.groupby("run_id", observed=True).indices.items():
                parts[run_id][name] = {key: values[rows] for key, values in columns.items()}
    return [RunRecord(row["run_id"], row, parts[row["run_id"]]) for row in records(tables.runs)]


def _frame(rows: Sequence[Mapping[str, Any]], types: Mapping[str, str]) -> pd.DataFrame:
    names = dict.fromkeys(name for row in rows for name in row) or ["run_id"]
    return pd.DataFrame(
        {name: _column([row.get(name) for row in rows], types.get(name)) for name in names}
    )


def _column(values: list[Any], dtype: str | None) -> Any:
    """Plain numpy types where they can hold the values, since those are what most code expects."""
    kinds = {type(value) for value in values if value is not None}
    if dtype is None and str in kinds:
        return [None if value is None else str(value) for value in values]  # Such as clip's.
    if dtype is None and None in values and kinds == {int}:
        dtype = "Int64"
    if dtype == "float64":
        return np.array(values, dtype=float)
    if dtype in ("Int64", "boolean") and None in values:
        return pd.array(values, dtype=dtype)
    return values


def _gathered(runs: Sequence[RunRecord], table_name: str) -> pd.DataFrame:
    tables = {each.run_id: table for each in runs if (table := each.tables.get(table_name))}
    lengths = [len(next(iter(table.values()))) for table in tables.values()]
    columns = {"run_id": np.repeat(np.array(list(tables), dtype=object), lengths)}
    for name in dict.fromkeys(name for table in tables.values() for name in table):
        parts = zip(tables.values(), lengths, strict=True)
        columns[name] = np.concatenate(
            [table[name] if name in table else np.full(rows, np.nan) for table, rows in parts]
        )
    return pd.DataFrame(columns, copy=False)
