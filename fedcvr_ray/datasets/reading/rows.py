"""A sheet read through a schema: columns matched by name, and every cell checked."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fedcvr_ray.arrays import Doubles, Floats
from fedcvr_ray.datasets.reading.cells import (
    TRUTH_WORDS,
    Numbers,
    check_decimal_marks,
    read_numbers,
)
from fedcvr_ray.datasets.reading.doubts import Doubt
from fedcvr_ray.datasets.reading.label_cells import encoded, label_column, listed, time_column
from fedcvr_ray.datasets.reading.sheet import Sheet
from fedcvr_ray.datasets.schema import (
    LARGEST,
    OTHER,
    Feature,
    Schema,
    Value,
    name_key,
    spelled,
)
from fedcvr_ray.errors import InputError, suggestion
from fedcvr_ray.measures import FEWEST_PEOPLE

Gaps = tuple[Value, ...]
"""The values that mark a gap in every column."""
WILD_SCALES = 20
"""A number further than this many scales from its centre is probably a mistake."""
_GIVE_LIMITS = "If it is right, give the feature limits, so that it cannot dominate the fit."


@dataclass(frozen=True)
class Reading:
    """`values` has the schema's `columns`.

    `labels` is NaN for a row that has none, and empty if none were asked for.
    """

    values: Floats
    labels: Floats
    absent: tuple[str, ...]
    ignored: tuple[str, ...]
    odd_cells: list[Doubt]
    """For each feature with wild numbers or stray text, a warning that names one such cell."""
    only_class: list[str]
    """If every row has the same class, the common values of the label's column."""


@dataclass(frozen=True)
class _Fault:
    column: int
    rows: NDArray[np.bool_]
    expected: str
    fix: str
    coded: bool


def read_rows(
    sheet: Sheet, schema: Schema, units: Mapping[str, str], *, labelled: bool = True
) -> Reading:
    found = _match_columns(sheet, schema, labelled)
    factors = _unit_factors(sheet.place, schema, units)
    raw = np.full((sheet.rows, len(schema.columns)), np.nan, np.float32)
    labels = np.empty(0, np.float32)
    faults, with_commas = [], []
    odd_cells: list[Doubt] = []
    only_class = []
    for position, (name, feature) in enumerate(schema.columns.items()):
        if name in found:
            numbers = feature_numbers(sheet.columns[found[name]], feature, schema.missing)
            if feature.text_is_gap and (text := numbers.unreadable).any():
                odd_cells.append(_stray_text(sheet, found[name], text))
                gaps = np.where(text, np.nan, numbers.values)
                numbers = replace(numbers, values=gaps, unreadable=np.zeros_like(text))
            values = numbers.values * factors.get(name, 1.0) + 0.0  # + 0.0 turns -0 into 0
            if feature.other:
                raw[:, position] = np.where(_outside(feature, values, numbers), OTHER, values)
            elif fault := _feature_fault(found[name], name, feature, values, numbers):
                faults.append(fault)
            else:
                raw[:, position] = np.where(np.isnan(values), np.nan, values)
                if name in schema.features and labelled:
                    odd_cells += _wild_cells(sheet, found[name], feature, values)
            with_commas += [found[name]] * numbers.decimal_commas
    if labelled:
        labels, label_faults, wild = _read_labels(sheet, found, schema)
        faults, odd_cells = faults + label_faults, odd_cells + wild
        if schema.label.kind == "binary" and not ((labels == 0).any() and (labels == 1).any()):
            only_class = _common_values(sheet.columns[found[schema.label.name]])
    check_decimal_marks(sheet, with_commas, found.values())
    if faults:
        raise _refusal(sheet, faults)
    used = set(found.values())
    if schema.patient:
        used |= {i for i, key in enumerate(sheet.keys) if key == name_key(schema.patient)}
    return Reading(
        raw,
        labels,
        absent=tuple(name for name in schema.features if name not in found),
        ignored=tuple(name or "(unnamed)" for i, name in enumerate(sheet.names) if i not in used),
        odd_cells=odd_cells,
        only_class=only_class,
    )


def feature_numbers(cells: pa.ChunkedArray, feature: Feature, missing: Gaps = ()) -> Numbers:
    truths = TRUTH_WORDS if feature.levels == [0, 1] and not feature.words_only else {}
    codes = truths | feature.words
    return read_numbers(cells, codes, missing + feature.missing, only_codes=feature.words_only)


def _match_columns(sheet: Sheet, schema: Schema, labelled: bool) -> dict[str, int]:
    """The position in the sheet of each of the schema's columns that it has."""
    owners, label = dict(schema.spellings), schema.label
    found: dict[str, int] = {}
    for position, name in enumerate(sheet.names):
        if (owner := owners.get(name_key(name))) and found.setdefault(owner, position) != position:
            raise InputError(
                f"{sheet.place}: the columns {sheet.names[found[owner]]} and {name} both stand "
                f"for {owner}. Remove or rename one."
            )
    order = [*schema.features, *filter(None, [label.name, label.time])]
    if not found and sheet.nameless:
        width = len(sheet.names)
        while width > len(order) and sheet.columns[width - 1].null_count == sheet.rows:
            width -= 1  # a delimiter at the end of each line
        if width not in (len(order), len(order if labelled else schema.features)):
            raise InputError(
                f"{sheet.place} has no column names, and {width} columns where the "
                f"schema has {len(order)}. Add a header row that names them."
            )
        return dict(zip(order, range(width), strict=False))
    shared = [name for name in schema.features if name in found]
    needed = math.ceil(len(schema.features) / 4)
    if len(shared) < needed:
        raise InputError(
            f"{sheet.place} has {len(shared)} of the schema's {len(schema.features)} features "
            f"({listed(list(schema.features))}) and needs at least {needed}. Rename its columns, "
            "or give a schema of its own: `fedcvr data schema` drafts one."
        )
    if labelled and label.name not in found:
        raise InputError(
            f"{sheet.place} has no label column ({', '.join((label.name, *label.other_names))}). "
            "Rename the column, or add its name to the label's other_names in the schema."
        )
    if labelled and label.time and label.time not in found:
        raise InputError(
            f"{sheet.place} has no column {label.time}, the label's time. Rename the column, or "
            "correct `time` under [label] in the schema."
        )
    return found


def _unit_factors(place: str, schema: Schema, units: Mapping[str, str]) -> dict[str, float]:
    factors = {}
    for spelling, unit in units.items():
        name = dict(schema.spellings).get(name_key(spelling), "")
        if name not in schema.features:
            hint = suggestion(spelling, schema.features) or " Name one of its features."
            raise InputError(f"{place}: units names {spelling!r}, which the schema lacks.{hint}")
        known = schema.features[name].units
        matching = [factor for own, factor in known.items() if own.lower() == str(unit).lower()]
        if not matching:
            raise InputError(
                f"{place}: the schema has no unit {unit!r} for {name} (it has "
                f"{', '.join(known) or 'none'}). Use one it has, or add this one to its units."
            )
        factors[name] = matching[0]
    return factors


def _outside(feature: Feature, values: Doubles, numbers: Numbers) -> NDArray[np.bool_]:
    """Which cells hold something other than a gap, a listed code or a number in range."""
    if feature.codes:
        outside = ~np.isin(values, feature.levels) & ~np.isnan(values)
    else:
        low, high = feature.range or (-LARGEST, LARGEST)
        outside = (values < low) | (values > high)
    return numbers.unreadable | (outside & ~np.isin(values, feature.not_measured))


def _feature_fault(
    column: int, name: str, feature: Feature, values: Doubles, numbers: Numbers
) -> _Fault | None:
    wrong = _outside(feature, values, numbers)
    if not wrong.any():
        return None
    fix = f"Correct or empty the cell, or change features.{name} in the schema."
    if feature.codes:
        codes = [] if feature.words_only else feature.levels
        expected = f"one of {listed([*codes, *feature.words])}"
    else:
        low, high = feature.range or (-LARGEST, LARGEST)
        beyond = (wrong & ~numbers.unreadable).any()
        expected = f"a number from {low:g} to {high:g}" if feature.range or beyond else "a number"
        if len(feature.units) > 1 and beyond:
            fix += f" If the unit differs, set the site's units ({', '.join(feature.units)})."
    return _Fault(column, wrong, expected, fix, bool(feature.codes))


def _stray_text(sheet: Sheet, column: int, rows: NDArray[np.bool_]) -> Doubt:
    return Doubt(
        "text",
        sheet.cell_place(int(rows.argmax()), column),
        f"the cell is not a number{_like_more(int(rows.sum()))}, and counts as a gap.",
    )


def _like_more(count: int) -> str:
    return f", like {count - 1:,} more in this column" if count > 1 else ""


def _wild_cells(
    sheet: Sheet, column: int, feature: Feature, values: Doubles, remedy: str = _GIVE_LIMITS
) -> Iterator[Doubt]:
    """Names the cell and not its value. A feature's `range` vouches for all that it allows."""
    if feature.codes or feature.range:
        return
    distance = abs(values - feature.centre)
    wild = (distance > WILD_SCALES * feature.scale) & ~np.isin(values, feature.not_measured)
    # If most are far away, the centre or the unit is wrong, which `checks` reports.
    if 0 < (count := np.count_nonzero(wild)) < np.count_nonzero(~np.isnan(values)) / 2:
        effect = (
            "Beyond the schema's limits, it counts as the nearer limit."
            if feature.limits
            else remedy
        )
        yield Doubt(
            effect,
            sheet.cell_place(int(np.where(wild, distance, 0).argmax()), column),
            f"the value is over {WILD_SCALES} scales from the centre{_like_more(int(count))}. "
            f"Check it. {effect}",
        )


def _read_labels(
    sheet: Sheet, found: dict[str, int], schema: Schema
) -> tuple[Floats, list[_Fault], list[Doubt]]:
    label, own = schema.label, found[schema.label.name]
    columns = {own: label_column(sheet.columns[own], label, schema.missing)}
    if label.time:
        columns[found[label.time]] = time_column(sheet.columns[found[label.time]], schema.missing)
    with_commas = [at for at, read in columns.items() if read.numbers.decimal_commas]
    check_decimal_marks(sheet, with_commas, with_commas)
    fix = "Correct it, or list it under [label] in the schema: in `missing`, if it means unknown."
    of_time = "Correct it or, if it means unknown, list it in `missing` at the top of the schema."
    faults = [
        _Fault(at, numbers.unreadable, expected, fix if at == own else of_time, coded)
        for at, (numbers, expected, coded) in columns.items()
        if numbers.unreadable.any()
    ]
    if faults:
        return np.empty(0, np.float32), faults, []
    values, wild = [read.numbers.values for read in columns.values()], []
    if label.kind == "number":
        scaled = Feature(range=label.range, centre=label.centre, scale=label.scale)
        remedy = "If it is right, it will dominate the fit: predict the label's logarithm instead."
        wild = list(_wild_cells(sheet, own, scaled, values[0], remedy))
    return encoded(label, *values), [], wild


def _refusal(sheet: Sheet, faults: list[_Fault]) -> InputError:
    """Quotes the first wrong cell alone, so that the message never spells out a patient's row."""
    first = min(faults, key=lambda fault: fault.rows.argmax())
    row = int(first.rows.argmax())
    cell = spelled(sheet.columns[first.column][row].as_py())
    lines = [f"{cell[:40]!r} is not {first.expected}. {first.fix}"]
    if len(faults) > 1 or first.rows.sum() > 1:
        lines.append("Outside the schema:")
        lines += [_summary(sheet, fault) for fault in faults[:20]]
    return sheet.cell_error(row, first.column, "\n".join(lines))


def _common_values(column: pa.ChunkedArray) -> list[str]:
    """Values so frequent that they say how the file is coded, and nothing about one row."""
    counts = column.drop_null().value_counts()
    frequent = counts.field("values").filter(counts.field("counts").to_numpy() >= FEWEST_PEOPLE)
    return sorted(spelled(value)[:40] for value in frequent[:20].to_pylist())


def _summary(sheet: Sheet, fault: _Fault) -> str:
    common = _common_values(sheet.columns[fault.column].filter(fault.rows))
    values = f" (values {listed(common)})" if fault.coded and common else ""
    return (
        f"  {sheet.names[fault.column]}: {fault.rows.sum():,} of {sheet.rows:,} rows{values}; "
        f"expected {fault.expected}"
    )
