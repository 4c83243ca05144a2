"""A file of any supported kind, or a DataFrame, as a sheet."""

import warnings
import zipfile
from collections.abc import Collection
from itertools import zip_longest
from pathlib import Path
from typing import Any, TypeAlias

import pandas as pd
import pyarrow as pa

from fedcvr_ray.datasets.reading import files
from fedcvr_ray.datasets.reading.delimited import MAX_TEXT_BYTES, read_delimited
from fedcvr_ray.datasets.reading.sheet import (
    HEAD_ROWS,
    Sheet,
    check_size,
    filled,
    find_header,
    no_rows,
    trimmed,
    without_blank_rows,
)
from fedcvr_ray.datasets.schema import name_key
from fedcvr_ray.errors import InputError

MAX_EXCEL_BYTES = 200_000_000
"""Unpacked. Excel is read cell by cell, some hundred times slower than text."""

# Without these types, pandas turns integers with gaps into floats.
_LONG_INTEGERS = {pa.int64(): pd.Int64Dtype(), pa.uint64(): pd.UInt64Dtype()}

Source: TypeAlias = str | Path | pd.DataFrame


def read_sheet(source: Source, known: Collection[str] = (), place: str = "the DataFrame") -> Sheet:
    """`known` is the keys of the column names to expect; `place` names a DataFrame in errors."""
    if isinstance(source, pd.DataFrame):
        return _from_frame(source, place)
    path = Path(source).expanduser()
    suffix = path.suffix.lower()
    if suffix in files.OTHER_SPREADSHEETS:
        raise InputError(f"{path}: {suffix} files cannot be read. Save it as .xlsx or .csv.")
    if suffix in files.PARQUET_SUFFIXES:
        return _read_parquet(path)
    if suffix in files.EXCEL_SUFFIXES:
        return _read_excel(path, known)
    return read_delimited(path, known)


def _from_frame(frame: pd.DataFrame, place: str) -> Sheet:
    check_size(place, *frame.shape)
    columns, kept = without_blank_rows([_from_series(series) for _, series in frame.items()])
    names = [str(name).strip() for name in frame.columns]
    return Sheet(place, names, columns, lambda row: f"row {kept[row] + 1} (counting from 1)")


def _from_series(series: pd.Series) -> pa.ChunkedArray:
    if series.dtype.kind in "iu":  # as float64, a long identifier would lose digits
        return pa.chunked_array(pa.array(series.convert_dtypes()))
    if series.dtype.kind in "bf":
        numbers = series.to_numpy("float64", na_value=float("nan"))
        return pa.chunked_array([pa.array(numbers, from_pandas=True)])
    return trimmed(pa.chunked_array(pa.array(series.astype("string"))).cast(pa.string()))


def _read_parquet(path: Path) -> Sheet:
    import pyarrow.parquet

    files.check_file(path, MAX_TEXT_BYTES)
    try:
        with files.reading(path), pyarrow.parquet.ParquetFile(pa.OSFile(str(path))) as file:
            check_size(str(path), file.metadata.num_rows, file.metadata.num_columns)
            frame = file.read().to_pandas(ignore_metadata=True, types_mapper=_LONG_INTEGERS.get)
    except pa.ArrowException:
        raise InputError(f"{path} is not a Parquet file, or is damaged. Save it again.") from None
    return _from_frame(frame, str(path))


def _read_excel(path: Path, known: Collection[str]) -> Sheet:
    tabs = {title: rows for title, rows in _excel_rows(path).items() if rows}
    if not tabs:
        raise no_rows(str(path))
    tables = [
        rows
        for rows in tabs.values()
        if len(tabs) == 1
        or any(sum(name_key(cell) in known for cell in row) > 1 for _, row in rows[:HEAD_ROWS])
    ]
    if len(tables) != 1:
        raise InputError(
            f"{path} has several sheets that could hold the rows ({', '.join(tabs)}). "
            "Save each site's sheet as a file of its own."
        )
    numbers, rows = zip(*tables[0], strict=True)
    names, titles, start = find_header(list(rows[:HEAD_ROWS]), known)
    # The names go in first, so that the columns are as many as the widest row has.
    cells = list(zip_longest(names, *rows[start:], fillvalue=""))
    return Sheet(
        str(path),
        [column[0] for column in cells],
        [trimmed(pa.chunked_array([column[1:]], pa.string())) for column in cells],
        lambda row: f"row {numbers[start + row]}",
        titles,
    )


def _excel_rows(path: Path) -> dict[str, list[tuple[int, list[str]]]]:
    """Each sheet's rows that are not blank, as text, with their numbers."""
    import openpyxl

    def rows_of(tab: Any) -> list[tuple[int, list[str]]]:
        tab.reset_dimensions()  # some programs record too small a size, which would hide rows
        rows = (["" if cell is None else str(cell) for cell in row] for row in tab.values)
        return [(number, row) for number, row in enumerate(rows, 1) if filled(row)]

    files.check_file(path, MAX_EXCEL_BYTES)
    with files.reading(path), path.open("rb") as file, warnings.catch_warnings(action="ignore"):
        try:
            if sum(part.file_size for part in zipfile.ZipFile(file).infolist()) <= MAX_EXCEL_BYTES:
                book = openpyxl.load_workbook(file, read_only=True, data_only=True)
                return {tab.title: rows_of(tab) for tab in book.worksheets}
        except Exception:  # openpyxl lets its zip and XML parsers' many errors through
            raise InputError(
                f"{path} is not an Excel workbook, or is damaged or encrypted. Save it again."
            ) from None
    raise InputError(
        f"{path} unpacks to over {MAX_EXCEL_BYTES / 1e6:.0f} MB. Save it as .csv or .parquet."
    )
