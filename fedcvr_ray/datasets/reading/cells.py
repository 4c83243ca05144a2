"""The cells of a column as numbers."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fedcvr_ray.arrays import Doubles
from fedcvr_ray.datasets.reading.sheet import NUMBER, Sheet
from fedcvr_ray.datasets.schema import Value, word_key

GAP_WORDS = ("?", ".", "na", "n/a", "nan", "null", "#n/a", "<na>")
TRUTH_WORDS = {"false": 0.0, "true": 1.0, "no": 0.0, "yes": 1.0}

_USUAL_GAPS = ("?", ".", "NA", "N/A", "NULL", "#N/A")
_MAYBE_THOUSANDS = r"^[+-]?[1-9]\d{0,2}[%s]\d{3}$"


@dataclass(frozen=True)
class Numbers:
    """`values` is NaN at each gap, and means nothing where a cell is `unreadable`."""

    values: Doubles
    unreadable: NDArray[np.bool_]
    decimal_commas: bool = False


def read_numbers(
    column: pa.ChunkedArray,
    codes: Mapping[Any, float],
    missing: Iterable[Value] = (),
    *,
    only_codes: bool = False,
) -> Numbers:
    """`codes` gives the numbers that some cells stand for; words match by `word_key`."""
    meanings = dict.fromkeys([*GAP_WORDS, *missing], np.nan) | dict(codes)
    words = {word_key(cell): n for cell, n in meanings.items() if isinstance(cell, str)}
    # A word may be spelled like a number ("01", "-9"). It then matches by value.
    by_value = {
        float(word.replace(",", ".")): n for word, n in words.items() if re.match(NUMBER, word)
    }
    by_value |= {cell: n for cell, n in meanings.items() if not isinstance(cell, str)}

    gap_spellings = [word for word in _USUAL_GAPS if np.isnan(words[word.lower()])]
    if numbers := _plain_numbers(column, gap_spellings):
        return _meant(numbers, column, words, by_value, only_codes)
    # A column of words repeats a few cells, and it is much quicker to read each of them once.
    encoded = column.combine_chunks().dictionary_encode(null_encoding="encode")
    cells, rows = pa.chunked_array([encoded.dictionary]), encoded.indices.to_numpy()
    read = _meant(_spelled_numbers(cells), cells, words, by_value, only_codes)
    return Numbers(read.values[rows], read.unreadable[rows], read.decimal_commas)


def _meant(
    numbers: Numbers,
    column: pa.ChunkedArray,
    words: Mapping[str, float],
    by_value: Mapping[float, float],
    only_codes: bool,
) -> Numbers:
    """Puts in the number that each listed word or value stands for."""
    values, unreadable = numbers.values.copy(), numbers.unreadable
    for value, meaning in by_value.items():
        values[numbers.values == value] = meaning
    if unreadable.any():
        rows = np.flatnonzero(unreadable)
        found = pc.index_in(word_keys(column.take(rows)), pa.array(list(words)))
        positions = found.fill_null(len(words)).to_numpy()
        values[rows] = np.array([*words.values(), np.nan])[positions]
        unreadable[rows] = positions == len(words)
    if only_codes:
        unreadable |= ~np.isnan(numbers.values) & ~np.isin(numbers.values, list(by_value))
    return Numbers(values, unreadable, numbers.decimal_commas)


def word_keys(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """The `word_key` of each cell of a column that has no gaps."""
    words = column.unique()
    keys = pa.array([word_key(word) for word in words.to_pylist()], pa.string())
    return pa.chunked_array([keys]).take(pc.index_in(column, words))


def check_decimal_marks(sheet: Sheet, with_commas: list[int], used: Iterable[int]) -> None:
    """Refuse a number whose mark may group thousands, in a sheet where commas were decimals."""
    if not with_commas:
        return
    proven = sheet.semicolons or any(
        (_matches(sheet.columns[i], ",") & ~_maybe_thousands(sheet.columns[i], ",")).any()
        for i in with_commas
    )
    for i in used:
        column = sheet.columns[i]
        if not pa.types.is_string(column.type):
            continue
        doubtful = _maybe_thousands(column, "." if proven else ",")
        if i in with_commas and _matches(column, r"\d\.\d").any():
            doubtful |= _maybe_thousands(column, ",")
        if doubtful.any():
            row = int(doubtful.argmax())
            raise sheet.cell_error(
                row,
                i,
                f"{column[row].as_py()!r} could be a decimal or a number in the thousands. "
                "Save the numbers with decimal points and no thousands separators.",
            )


def _matches(column: pa.ChunkedArray, pattern: str) -> NDArray[np.bool_]:
    return pc.match_substring_regex(column, pattern).fill_null(False).to_numpy()


def _maybe_thousands(column: pa.ChunkedArray, mark: str) -> NDArray[np.bool_]:
    return _matches(column, _MAYBE_THOUSANDS % mark)


def _plain_numbers(column: pa.ChunkedArray, gaps: list[str]) -> Numbers | None:
    """The quick way, for a column of nothing but numbers and the usual spellings of a gap."""
    if pa.types.is_string(column.type):
        column = pc.if_else(pc.is_in(column, pa.array(gaps, pa.string())), None, column)
    try:
        column[:100].cast(pa.float64(), safe=False)  # Arrow is slow to fail on a long column
        values = column.cast(pa.float64(), safe=False).to_numpy()
        return Numbers(values, np.zeros(len(column), bool))
    except pa.ArrowInvalid:
        return None


def _spelled_numbers(column: pa.ChunkedArray) -> Numbers:
    text = pc.replace_substring(column, "−", "-")
    numeric = _matches(text, NUMBER)
    text = pc.if_else(numeric, text, None)
    pointed = pc.replace_substring(text, ",", ".")
    return Numbers(
        pointed.cast(pa.float64()).to_numpy(),
        column.is_valid().to_numpy() & ~numeric,
        decimal_commas=not pointed.equals(text),
    )
