"""Delimited text as a sheet: commas, semicolons, tabs, bars or spaces.

The first rows give the separator and the header. Arrow then parses the rest. Python's `csv` reads
only those first rows, and looks for the line of a fault, which Arrow does not report.
"""

import codecs
import csv
import io
import re
import shutil
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from fedcvr_ray.datasets.reading.files import file_bytes, reading
from fedcvr_ray.datasets.reading.sheet import (
    HEAD_ROWS,
    Sheet,
    filled,
    find_header,
    no_rows,
    trimmed,
    without_blank_rows,
)
from fedcvr_ray.errors import InputError

MAX_TEXT_BYTES = 2_000_000_000
# Commas come late because they are also decimal marks in files that use another separator.
SEPARATORS = "\t;|, "
_SINGLE_QUOTED = "^'(.*)'$"
_BLOCK_BYTES = 8_000_000  # also the longest row that Arrow can read
# Spaces at either end of a line, or after another space. Quoted cells match so as to be kept.
_SPARE_SPACES = re.compile(rb'(?m)^[ \t]+|[ \t]+$|( ) +|(?<!\S)((?:"[^"]*")+)')


def read_delimited(path: Path, known: Collection[str]) -> Sheet:
    text = _Text.read(path)
    head = list(islice(text.rows(), HEAD_ROWS))
    if not head:
        raise no_rows(str(path))
    names, titles, start = find_header([cells for _, cells in head], known)
    if start == len(head):
        raise no_rows(str(path))
    first_line, width = head[start][0], len(names)
    try:
        columns = _parse(text.data, text.separator, width, first_line)
    except pa.ArrowInvalid:
        text.check_rows(width, first_line)
        raise InputError(f"{path} has a row too long to read. Check that it is a table.") from None

    spans = np.ones(len(columns[0]), np.int64)
    for i, column in enumerate(columns):
        if not _is_bare(column):
            spans += pc.count_substring(column, "\n").fill_null(0).to_numpy()
            columns[i] = trimmed(column)
    if (spans > 1).any():  # Arrow lets a quote that is never closed swallow the rows after it
        text.check_rows(width, first_line)
    if all(re.fullmatch(_SINGLE_QUOTED, name) for name in names if name):
        names = [name[1:-1].strip() for name in names]
        columns = [trimmed(pc.replace_substring_regex(c, _SINGLE_QUOTED, r"\1")) for c in columns]
    columns, kept = without_blank_rows(columns)
    lines = (first_line + np.cumsum(spans) - spans)[kept]
    semicolons = text.separator == ";"
    return Sheet(str(path), names, columns, lambda row: f"line {lines[row]}", titles, semicolons)


@dataclass(frozen=True)
class _Text:
    """A file's UTF-8 text, with line feeds and without the padding that Arrow cannot skip."""

    path: Path
    data: bytes
    separator: str

    @classmethod
    def read(cls, path: Path) -> "_Text":
        with reading(path):
            text = io.TextIOWrapper(io.BytesIO(file_bytes(path, MAX_TEXT_BYTES)), "utf-8-sig")
            # Piece by piece, since decoding a large file at once copies it three times.
            shutil.copyfileobj(text, codecs.getwriter("utf-8")(copy := io.BytesIO()))
        data = copy.getvalue()
        if b"\0" in data:
            raise InputError(
                f"{path} is not a table in UTF-8 text: it is binary, or in another encoding. "
                'Save it as "CSV UTF-8", .xlsx or .parquet.'
            )
        separator = _separator(data)
        if separator == " ":
            data = _SPARE_SPACES.sub(rb"\1\2", data)
        elif b'"' in data and b' "' in data:  # the first search is much the quicker
            data = re.sub(rb'(?m)(^|[%s]) +"' % separator.encode(), rb'\1"', data)
        return cls(path, data, separator)

    def rows(self) -> Iterator[tuple[int, list[str]]]:
        """Each row that is not blank, with the number of the line on which it starts."""
        reader = csv.reader(_lines(self.data), delimiter=self.separator, strict=True)
        line = 1
        try:
            for cells in reader:
                if filled(cells):
                    yield line, cells
                line = reader.line_num + 1
        except csv.Error:
            raise InputError(
                f'{self.path}, line {line}: a quotation mark (") does not close at the end of '
                "its cell. Close or remove it."
            ) from None

    def check_rows(self, width: int, first_line: int) -> None:
        """Refuses the first row that has a stray quote or the wrong number of cells."""
        for line, cells in self.rows():
            if line >= first_line and (len(cells) < width or filled(cells[width:])):
                raise InputError(
                    f"{self.path}, line {line}: expected {width} cells, found {len(cells)}. Give "
                    "every row one cell for each column, put quotes around a cell that holds "
                    "the separator, and remove notes below the table."
                ) from None


def _lines(data: bytes) -> Iterator[str]:
    return map(bytes.decode, io.BytesIO(data))


def _separator(data: bytes) -> str:
    """The first separator that divides most of the leading rows, else the one that divides most."""
    lines = islice((line for line in _lines(data) if line.strip()), HEAD_ROWS)
    unquoted = ["".join(line.strip(" \n").split('"')[::2]) for line in lines] or [""]
    shares = {mark: np.mean([mark in line for line in unquoted]) for mark in SEPARATORS}
    common = (mark for mark in SEPARATORS if shares[mark] > 0.8 and mark != " ")
    best = max(SEPARATORS[:-1], key=shares.__getitem__)
    return next(common, best if shares[best] >= 0.25 or not shares[" "] else " ")


def _parse(data: bytes, separator: str, width: int, first_line: int) -> list[pa.ChunkedArray]:
    """The rows from `first_line` on, blank ones included.

    Arrow takes only rows of the given width. Those that differ from it by empty cells alone are
    set aside, cut to that width, parsed in turn, and put back in their places.
    """
    cut: dict[int, str] = {}

    def set_aside(row: pyarrow.csv.InvalidRow) -> str:
        surplus = row.actual_columns - width
        kept, *dropped = row.text.rsplit(separator, surplus) if surplus > 0 else ("", row.text)
        if not re.fullmatch(rf'([\s{separator}]|" *")*', "".join(dropped)):
            return "error"
        cut[row.number - first_line] = kept + "\n"
        return "skip"

    names = [str(i) for i in range(width)]

    def read(threads: bool) -> pa.Table:
        return pyarrow.csv.read_csv(
            pa.BufferReader(data),
            pyarrow.csv.ReadOptions(
                column_names=names,
                skip_rows=first_line - 1,
                block_size=_BLOCK_BYTES,
                use_threads=threads,
            ),
            pyarrow.csv.ParseOptions(
                delimiter=separator,
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=None if threads else set_aside,
            ),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.string()),
                null_values=[""],
                strings_can_be_null=True,
                check_utf8=False,
            ),
        )

    table = None
    if len(data) > _BLOCK_BYTES:
        with suppress(pa.ArrowInvalid):  # With threads, Arrow cannot number the uneven rows.
            table = read(threads=True)
    if table is None:
        table = read(threads=False)
    if cut:
        rest = _parse("".join(cut.values()).encode(), separator, width, 1)
        places = np.r_[np.delete(np.arange(len(table) + len(cut)), list(cut)), list(cut)]
        table = pa.concat_tables([table, pa.table(rest, names)]).take(np.argsort(places))
    return table.columns


def _is_bare(column: pa.ChunkedArray) -> bool:
    """Whether the text has no space or line break, which spares a copy of most columns."""
    # As signed bytes, everything beyond ASCII sorts below the space too.
    texts = (np.frombuffer(chunk.buffers()[2] or b"", np.int8) for chunk in column.chunks)
    return all(text.min(initial=127) > ord(" ") for text in texts)
