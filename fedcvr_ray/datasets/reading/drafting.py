"""A first schema for a user's files, for them to read and correct."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedcvr_ray.arrays import Doubles
from fedcvr_ray.datasets.reading.cells import TRUTH_WORDS, read_numbers
from fedcvr_ray.datasets.reading.files import files_in
from fedcvr_ray.datasets.reading.formats import read_sheet
from fedcvr_ray.datasets.reading.rows import read_rows
from fedcvr_ray.datasets.reading.schema_file import parse_schema, schema_text
from fedcvr_ray.datasets.reading.sheet import Sheet
from fedcvr_ray.datasets.schema import LARGEST, Feature, Label, Schema, Value, name_key, spelled
from fedcvr_ray.errors import InputError, suggestion

LABEL_NAMES = ("label", "target", "outcome", "diagnosis", "class", "event", "y", "num")
POSITIVE_WORDS = {"positive", "pos", "y", "malignant", "m", "present", "presence"}
GAP_CODES = (-9.0, -99.0, -999.0, -9999.0)
MAX_CATEGORIES = 20
_IDENTIFIER = re.compile(
    r"(?i:|unnamed: \d+|index|__index_level_\d+__|mrn|(.*[ _.-])?id)|.*[a-z]I[dD]"
)

PREFACE = """\
# Drafted by `fedcvr data schema`. Check each kind and the label; docs/data.md lists the keys.
# The centres, scales and codes came from the rows, so runs have a privacy guarantee only with
# `public = true`: your statement that these figures may be known to anyone.
"""


@dataclass(frozen=True)
class Draft:
    text: str
    notes: list[str]


@dataclass(frozen=True)
class _Column:
    """One column's cells from every file, gaps left out."""

    name: str
    numbers: Doubles
    words: list[str]
    word_cells: int

    @property
    def distinct(self) -> list[Value]:
        return [*np.unique(self.numbers).tolist(), *self.words]


def draft_schema(
    paths: Sequence[Path],
    label: str | None = None,
    positive: Sequence[str] = (),
    site_column: str | None = None,
    public: bool = False,
) -> Draft:
    files = [file for path in paths for file in (files_in(path)[0] if path.is_dir() else [path])]
    sheets = [read_sheet(file) for file in files]
    names: dict[str, str] = {}
    for sheet in sheets:
        if site_column:
            sheet.find(site_column)
        names |= {name_key(name): name for name in sheet.names if name_key(name) not in names}
    names.pop(name_key(site_column or ""), None)
    label_key = _label_key(names, label, sheets[0].place)
    rule = _draft_label(_gather(names.pop(label_key), sheets), positive)
    shown = ", ".join(spelled(value) for value in rule.positive)
    notes, features = [f"The label is {rule.name}, positive where it is {shown}."], {}
    for name in names.values():
        if _IDENTIFIER.fullmatch(name):
            notes.append(f"Left out {name}: it looks like an identifier.")
        elif feature := _draft_feature(_gather(name, sheets)):
            features[name] = feature
            notes += [f"Took {spelled(code)} in {name} for a gap." for code in feature.missing]
        else:
            notes.append(f"Left out {name}: it is empty, constant or free text.")
    if not features:
        raise InputError(f"{sheets[0].place} has no column that can be a feature. Add some.")
    sex, age = (
        next(
            (n for n, f in features.items() if name_key(n) in keys and bool(f.codes) == coded), None
        )
        for keys, coded in ((("sex", "gender"), True), (("age",), False))
    )
    text = PREFACE + schema_text(Schema(rule, features, public, sex=sex, age=age))
    schema = parse_schema(text, "the drafted schema")
    for sheet in sheets:
        read_rows(sheet, schema, {})
    return Draft(text, notes)


def _label_key(names: dict[str, str], label: str | None, place: str) -> str:
    if label is None and names:
        return next((key for key in LABEL_NAMES if key in names), list(names)[-1])
    if label is None or name_key(label) not in names:
        hint = suggestion(label or "", names.values()) or " Give --label one of its columns."
        raise InputError(f"{place} has no label column {label!r}.{hint}")
    return name_key(label)


def _gather(name: str, sheets: list[Sheet]) -> _Column:
    numbers, words, word_cells = [], set(), 0
    for sheet in sheets:
        if name_key(name) in sheet.keys:
            column = sheet.columns[sheet.find(name)]
            read = read_numbers(column, {})
            numbers.append(read.values[abs(read.values) <= LARGEST])
            word_cells += int(read.unreadable.sum())
            text = column.filter(read.unreadable).cast(pa.string())
            words |= set(pc.utf8_lower(text).unique()[: MAX_CATEGORIES + 1].to_pylist())
    return _Column(name, np.concatenate(numbers), sorted(words), word_cells)


def _draft_label(column: _Column, asked: Sequence[str]) -> Label:
    values = column.distinct
    if not asked and {TRUTH_WORDS.get(str(value), value) for value in values} == {0, 1}:
        return Label(column.name, negative=(0.0,), positive=(1.0,))
    if not 2 <= len(values) <= (MAX_CATEGORIES if asked else 2):
        raise InputError(
            f"The label {column.name} has {len(values):,} distinct values where 2 are expected. "
            "Name the label with --label, or list its positive values with --positive."
        )
    if asked:
        wanted = {value.strip().lower() for value in asked}
        positive = [value for value in values if spelled(value) in wanted]
    elif not column.words:
        positive = values[1:]
    else:
        positive = [v for v in values if v in POSITIVE_WORDS]
    if len(positive) != max(len(asked), 1) or len(positive) == len(values):
        raise InputError(
            f"The label {column.name} has the values {', '.join(map(spelled, values))}. "
            "Say which of them are positive with --positive."
        )
    negative = tuple(value for value in values if value not in positive)
    return Label(column.name, negative=negative, positive=tuple(positive))


def _draft_feature(column: _Column) -> Feature | None:
    values = column.distinct
    if len(values) < 2:
        return None
    if set(values) <= {0, 1, *TRUTH_WORDS}:
        return Feature("code", codes=(0.0, 1.0), centre=0.5, scale=0.5)
    if column.word_cells > len(column.numbers) / 4:
        # Words that hardly repeat are names or notes, and must not be copied into the schema.
        if len(values) > min(MAX_CATEGORIES, (column.word_cells + len(column.numbers)) / 2):
            return None
        return Feature("category", codes=tuple(map(spelled, values)), centre=0.5, scale=0.5)
    numbers = column.numbers
    missing: tuple[float, ...] = ()
    if (lowest := float(numbers.min())) in GAP_CODES and not (numbers[numbers > lowest] < 0).any():
        numbers, missing = numbers[numbers > lowest], (lowest,)
    # Coarse on purpose: the scale keeps one digit, and the centre no finer a digit than that.
    scale = (
        float(f"{max(numbers.std(), 1 / LARGEST):.0e}")
        if numbers.size > 1 and np.ptp(numbers)
        else 1.0
    )
    centre = round(float(numbers.mean()), -math.floor(math.log10(scale))) if numbers.size else 0.0
    return Feature(missing=missing, centre=centre + 0.0, scale=scale)
