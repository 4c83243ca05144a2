"""A file of any supported kind, or a DataFrame, as a sheet."""

import io
import re
import warnings
import zipfile
from collections.abc import Collection
from contextlib import suppress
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
from fedcvr_ray.errors import InputError

MAX_EXCEL_BYTES = 200_000_000
"""Unpacked. Excel is read cell by cell, some hundred times slower than text."""

_FORMULA_WITHOUT_VALUE = re.compile(
    rb'<c r="(\w+)"(?![^>]*t="str")[^>]*><f[^>]*>[^<]*</f>(<v ?/>|<v></v>)?</c>'
)
"""Scripts write such cells, and openpyxl reads them as empty ones."""
_MERGED_ROWS = re.compile(rb'mergeCell ref="[A-Z]+(\d+):[A-Z]+(?!\1")')

# Without these types, pandas turns integers with gaps into floats.
_LONG_INTEGERS = {pa.int64(): pd.Int64Dtype(), pa.uint64(): pd.UInt64Dtype()}

Source: TypeAlias = str | Path | pd.DataFrame


def read_sheet(source: Source, known: Collection[str] = (), place: str = "the DataFrame") -> Sheet:
    """`known` is the keys of the column names to expect; `place` names a DataFrame in errors."""
    if isinstance(source, pd.DataFrame):
        return _from_frame(source, place)
    path = Path(source).expanduser()
    suffix = files.unpacked(path).suffix.lower()
    if suffix in files.OTHER_SPREADSHEETS + files.OTHER_FORMATS:
        raise InputError(f"{path}: {suffix} files cannot be read. Save it as .xlsx or .csv.")
    if suffix in files.PARQUET_SUFFIXES:
        return _read_parquet(path)
    if suffix in files.EXCEL_SUFFIXES:
        return _read_excel(path, known)
    if suffix in files.STATISTICS_FORMATS:
        return _read_statistics(path, *files.STATISTICS_FORMATS[suffix])
    if suffix == ".arff":
        return _read_arff(path)
    return read_delimited(path, known)


def _from_frame(frame: pd.DataFrame, place: str) -> Sheet:
    check_size(place, *frame.shape)
    columns, kept = without_blank_rows([_from_series(series) for _, series in frame.items()])
    names = [str(name).strip() for name in frame.columns]
    return Sheet(
        place, names, columns, lambda row: f"row {kept[row] + 1} (counting from 1)", frame_rows=kept
    )


def _from_series(series: pd.Series) -> pa.ChunkedArray:
    if series.dtype.kind in "iu":  # as float64, a long identifier would lose digits
        return pa.chunked_array(pa.array(series.convert_dtypes()))
    if series.dtype.kind in "bf":
        numbers = series.to_numpy("float64", na_value=float("nan"))
        return pa.chunked_array([pa.array(numbers, from_pandas=True)])
    return trimmed(pa.chunked_array(pa.array(series.astype("string"))).cast(pa.string()))


def _read_parquet(path: Path) -> Sheet:
    import pyarrow.parquet

    content = pa.BufferReader(files.file_bytes(path, MAX_TEXT_BYTES))
    try:
        with files.reading(path), pyarrow.parquet.ParquetFile(content) as file:
            check_size(str(path), file.metadata.num_rows, file.metadata.num_columns)
            frame = file.read().to_pandas(ignore_metadata=True, types_mapper=_LONG_INTEGERS.get)
    except pa.ArrowException:
        raise InputError(f"{path} is not a Parquet file, or is damaged. Save it again.") from None
    return _from_frame(frame, str(path))


def _read_statistics(path: Path, program: str, reader: str) -> Sheet:
    """A column is read as its value labels if each of its values has one, and else as numbers."""
    import pyreadstat

    content = files.file_bytes(path, MAX_TEXT_BYTES)
    if reader == "read_xport" and len(content) % 80:  # It has 80-byte records, and no row count.
        raise InputError(f"{path} is no SAS transport file, or was cut short. Save it again.")
    try:
        frame, about = getattr(pyreadstat, reader)(io.BytesIO(content))
    except (
        pyreadstat.ReadstatError,
        pyreadstat.PyreadstatError,
        ValueError,
        OverflowError,
    ) as error:
        raise InputError(
            f"{path} cannot be read as {program} data ({error}). Save it again, or as .csv."
        ) from None
    for name, words in about.variable_value_labels.items():
        if frame[name].dropna().isin(list(words)).all():
            frame[name] = frame[name].map(words)
    return _from_frame(frame, str(path))


def _read_arff(path: Path) -> Sheet:
    from scipy.io import arff

    with files.reading(path):
        text = files.file_bytes(path, MAX_TEXT_BYTES).decode("utf-8-sig")
    try:
        rows, _ = arff.loadarff(io.StringIO(text, newline=None))
    except Exception as error:  # scipy lets its parser's many errors through
        raise InputError(
            f"{path} cannot be read as an ARFF file ({str(error)[:100] or 'it has no @data line'})."
            " Save it as .csv."
        ) from None
    frame = pd.DataFrame(rows)
    for name in frame.select_dtypes(object):
        frame[name] = frame[name].str.decode("ascii")
    return _from_frame(frame, str(path))


def _read_excel(path: Path, known: Collection[str]) -> Sheet:
    """Of the sheets that have rows under a header, the one that has the `known` columns."""
    sheets = {}
    for title, rows in _excel_rows(path).items():
        with suppress(InputError):  # It holds no rows.
            sheets[title] = _excel_sheet(str(path), rows, known)
    if not sheets:
        raise no_rows(str(path))
    matches = {title: len({*sheet.keys} & {*known}) for title, sheet in sheets.items()}
    fitting = [title for title, count in matches.items() if count >= min(2, max(matches.values()))]
    if len(fitting) > 1:
        raise InputError(
            f"{path} has several sheets that could hold the rows ({', '.join(fitting)}). "
            "Save each site's sheet as a file of its own."
        )
    return sheets[fitting[0]]


def _excel_sheet(place: str, tab: list[tuple[int, list[str]]], known: Collection[str]) -> Sheet:
    if not tab:
        raise no_rows(place)
    numbers, rows = zip(*tab, strict=True)
    names, titles, start = find_header(list(rows[:HEAD_ROWS]), known)
    # The names go in first, so that the columns are as many as the widest row has.
    cells = list(zip_longest(names, *rows[start:], fillvalue=""))
    return Sheet(
        place,
        [column[0] for column in cells],
        [trimmed(pa.chunked_array([column[1:]], pa.string())) for column in cells],
        lambda row: f"row {numbers[start + row]}",
        titles,
    )


def _excel_rows(path: Path) -> dict[str, list[tuple[int, list[str]]]]:
    """Each sheet's rows that are not blank, as text, with their numbers."""
    import openpyxl

    def rows_of(tab: Any, merged: bool) -> list[tuple[int, list[str]]]:
        if not merged:
            tab.reset_dimensions()  # some programs record too small a size, which would hide rows
        cells = (["" if cell is None else str(cell) for cell in row] for row in tab.values)
        rows = {number: row for number, row in enumerate(cells, 1) if filled(row)}
        for area in tab.merged_cells.ranges if merged else ():
            # A cell that is merged downwards stands for each of its rows, but only one holds it.
            column, covered = area.min_col - 1, range(area.min_row + 1, area.max_row + 1)
            for number in filter(rows.get, covered) if area.min_row in rows else ():
                rows[number][column] = rows[area.min_row][column]
        return list(rows.items())

    file = io.BytesIO(files.file_bytes(path, MAX_EXCEL_BYTES))
    with warnings.catch_warnings(action="ignore"):
        try:
            sheets = _checked_sheets(path, zipfile.ZipFile(file))
            merged = any(_MERGED_ROWS.search(sheet) for sheet in sheets)
            # openpyxl's quicker, read-only mode does not see which cells are merged.
            book = openpyxl.load_workbook(file, read_only=not merged, data_only=True)
            return {tab.title: rows_of(tab, merged) for tab in book.worksheets}
        except InputError:
            raise
        except Exception:  # openpyxl lets its zip and XML parsers' many errors through
            raise InputError(
                f"{path} is not an Excel workbook, or is damaged or encrypted. Save it again."
            ) from None


def _checked_sheets(path: Path, archive: zipfile.ZipFile) -> list[bytes]:
    """The XML of each sheet."""
    if sum(part.file_size for part in archive.infolist()) > MAX_EXCEL_BYTES:
        raise InputError(
            f"{path} unpacks to over {MAX_EXCEL_BYTES / 1e6:.0f} MB. Save it as .csv or .parquet."
        )
    sheets = [archive.read(name) for name in archive.namelist() if "worksheets/" in name]
    for sheet in sheets:
        if cell := _FORMULA_WITHOUT_VALUE.search(sheet):
            raise InputError(
                f"{path}: cell {cell[1].decode()} holds a formula that was never worked out. Open "
                "the workbook in a spreadsheet program and save it."
            )
    return sheets
