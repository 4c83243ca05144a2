"""A table as the user saved it, before the schema gives its cells a meaning."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedcvr_ray.datasets.schema import name_key
from fedcvr_ray.errors import InputError

HEAD_ROWS = 60
"""The header, and the delimiter, are looked for in this many rows that are not blank."""
MAX_CELLS = 250_000_000

NUMBER = r"^[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?$"


@dataclass(frozen=True)
class Sheet:
    """`columns` hold trimmed text or numbers, and null for an empty cell. No row is blank."""

    place: str
    names: list[str]
    columns: list[pa.ChunkedArray]
    locate: Callable[[int], str]
    """Where the user finds a row, such as "line 12"."""
    title_rows: int = 0
    semicolons: bool = False
    frame_rows: np.ndarray | None = None
    """Where its rows were in a DataFrame, which may have had blank ones."""

    def __post_init__(self) -> None:
        if not self.columns or not self.rows:
            raise no_rows(self.place)

    @property
    def rows(self) -> int:
        return len(self.columns[0])

    @property
    def positions(self) -> np.ndarray:
        """Each row's place in its DataFrame, or among the data rows of its file."""
        return np.arange(self.rows) if self.frame_rows is None else self.frame_rows

    @property
    def nameless(self) -> bool:
        """Whether the names only count the columns: X1, X2, ... or 0, 1, ..."""
        return _counts_columns(self.names)

    @cached_property
    def keys(self) -> list[str]:
        return [name_key(name) for name in self.names]

    def find(self, name: str) -> int:
        """The position of the one column with this name."""
        if (count := self.keys.count(name_key(name))) != 1:
            raise InputError(
                f"{self.place} has {count or 'no'} columns named {name!r}. "
                "Name one column of its header."
            )
        return self.keys.index(name_key(name))

    def cell_place(self, row: int, column: int) -> str:
        return f"{self.place}, {self.locate(row)}, column {self.names[column]}"

    def cell_error(self, row: int, column: int, fault: str) -> InputError:
        return InputError(f"{self.cell_place(row, column)}: {fault}")


def no_rows(place: str) -> InputError:
    return InputError(f"{place} holds no rows. It needs a header, then one row for each patient.")


def check_size(place: str, rows: int, columns: int) -> None:
    if rows * columns > MAX_CELLS:
        raise InputError(
            f"{place} has {rows:,} rows of {columns:,} columns; the limit is {MAX_CELLS:,} cells. "
            "Keep fewer rows or columns."
        )


def filled(row: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in row)


def trimmed(text: pa.ChunkedArray) -> pa.ChunkedArray:
    text = pc.utf8_trim_whitespace(text)
    empty = pc.equal(text, "")
    return pc.if_else(empty, None, text) if pc.any(empty).as_py() else text


def without_blank_rows(columns: list[pa.ChunkedArray]) -> tuple[list[pa.ChunkedArray], np.ndarray]:
    """The columns, and the former position of each row that is left."""
    used = np.zeros(len(columns[0]) if columns else 0, bool)
    for column in columns:
        if used.all():
            break
        used |= column.is_valid().to_numpy()
    kept = columns if used.all() else [column.filter(used) for column in columns]
    return kept, np.flatnonzero(used)


def find_header(head: list[list[str]], known: Collection[str]) -> tuple[list[str], int, int]:
    """The column names, the number of title rows, and the position of the first row of data.

    `head` is the first rows that are not blank; `known` is the keys of the names to expect.
    A row that is mostly numbers is data, so it is never passed over as a title.
    """
    first_data = next((i for i, row in enumerate(head) if _is_data(row)), len(head))
    above = head[:first_data]
    matches = [len({name_key(cell) for cell in row} & set(known)) for row in above]
    if max(matches, default=0) >= 2:
        header = matches.index(max(matches))
    else:
        widest = max(map(filled, head))
        wide = [i for i, row in enumerate(above) if filled(row) > widest / 2]
        if not wide or any(_has_numbers(head[i]) for i in wide[:1]):
            start = wide[0] if wide else min(first_data, len(head) - 1)
            return [f"column_{i + 1}" for i in range(len(head[start]))], start, start
        header = wide[0]
    return [cell.strip() for cell in head[header]], header, header + 1


def _numbers_in(row: list[str]) -> int:
    if _counts_columns([cell.strip() for cell in row]):
        return 0
    return sum(bool(re.match(NUMBER, cell.strip())) for cell in row)


def _has_numbers(row: list[str]) -> bool:
    return _numbers_in(row) > filled(row) / 4


def _is_data(row: list[str]) -> bool:
    return _numbers_in(row) > filled(row) / 2


def _counts_columns(names: list[str]) -> bool:
    stem = names[0].rstrip("01")
    return any(names == [f"{stem}{first + i}" for i in range(len(names))] for first in (0, 1)) and (
        bool(stem) or len(names) > 3
    )
