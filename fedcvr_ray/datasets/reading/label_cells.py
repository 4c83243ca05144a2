"""The cells of a label's columns as the numbers of `datasets.labels`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from fedcvr_ray.arrays import Doubles, Floats
from fedcvr_ray.datasets.labels import signed_times
from fedcvr_ray.datasets.reading.cells import TRUTH_WORDS, Numbers, read_numbers
from fedcvr_ray.datasets.schema import LARGEST, Label, Value, spelled
from fedcvr_ray.errors import InputError


class LabelColumn(NamedTuple):
    """A cell is `unreadable` unless it is a gap or what is `expected`."""

    numbers: Numbers
    expected: str
    coded: bool


def label_column(cells: pa.ChunkedArray, label: Label, missing: Sequence[Value]) -> LabelColumn:
    """A class's position, a number as it stands, or else 1 for positive and 0 for negative."""
    gaps = (*missing, *label.missing)
    if label.kind == "number":
        return _within(read_numbers(cells, {}, gaps), label.range, "a number")
    if label.above is not None:
        read = _within(read_numbers(cells, {}, gaps), None, "a number")
        values = read.numbers.values
        sides = np.where(np.isnan(values), np.nan, values > label.above)
        return read._replace(numbers=replace(read.numbers, values=sides))
    codes: dict[Value, float]
    if label.kind == "classes":
        codes = {code: float(position) for position, code in enumerate(label.codes)}
    else:
        codes = dict(TRUTH_WORDS.items() if 0 in label.negative and 1 in label.positive else ())
        codes |= dict.fromkeys(label.negative, 0.0) | dict.fromkeys(label.positive, 1.0)
    numbers = replace(read_numbers(cells, codes, gaps, only_codes=True), decimal_commas=False)
    expected = f"one of {listed(label.codes or label.negative + label.positive)}"
    return LabelColumn(numbers, expected, coded=True)


def time_column(cells: pa.ChunkedArray, missing: Sequence[Value]) -> LabelColumn:
    read = _within(read_numbers(cells, {}, missing), (0, LARGEST), "")
    return read._replace(expected="a length of time: a plain number from 0 up, with no unit")


def _within(numbers: Numbers, limits: tuple[float, float] | None, noun: str) -> LabelColumn:
    low, high = limits or (-LARGEST, LARGEST)
    wrong = numbers.unreadable | (numbers.values < low) | (numbers.values > high)
    expected = f"{noun} from {low:g} to {high:g}" if limits else noun
    return LabelColumn(replace(numbers, unreadable=wrong), expected, coded=False)


def encoded(label: Label, values: Doubles, times: Doubles | None = None) -> Floats:
    """`values` and `times` are those of `label_column` and `time_column`."""
    if times is not None:
        return signed_times(values, times, label.interval_ends[-1])
    if label.kind == "number":
        values = (values - label.centre) / label.scale
    return values.astype(np.float32)


def check_learnable(label: Label, labels: Floats, held: Sequence[str]) -> None:
    """Refuses labels that leave nothing to learn. `held` is the column's common values."""
    known, gaps = labels[~np.isnan(labels)], bool(np.isnan(labels).any())
    if not len(known):
        columns = " or ".join(filter(None, [label.name, label.time]))
        raise InputError(
            f"No row has a label: every cell of {columns} is a gap. Check that column, and the "
            "schema's `missing`."
        )
    if label.kind == "survival":
        _check_follow_up(label, known)
    elif known.min() < known.max():
        return
    elif label.kind == "binary":
        values = f" The label's column holds {listed(held)}." if held else ""
        values += " An empty cell is an unknown outcome, and never a negative one." * gaps
        raise InputError(
            f"Every row is {'positive' if known[0] else 'negative'}, so there is nothing to learn."
            f"{values} The schema counts {_rule(label)}. If the rows are coded another way, recode "
            "them or change [label] in the schema: `fedcvr data schema --positive VALUE` drafts "
            "one."
        )
    else:
        raise InputError(
            f"Every row has the same {label.name}, so there is nothing to learn. Check that "
            "column, and [label] in the schema."
        )


def _check_follow_up(label: Label, labels: Floats) -> None:
    horizon = label.interval_ends[-1]
    unit = f"and that the horizon is in the unit of {label.time}"
    if not (labels > 0).any():
        raise InputError(
            f"No row has an event by the horizon of {horizon:g}: everyone is censored, so there is "
            f"nothing to learn. The schema counts {_rule(label)} in {label.name}. Check that "
            f"positive means an event, {unit}."
        )
    if not (labels == -np.float32(horizon)).any():
        raise InputError(
            f"Nobody is followed without an event until the horizon of {horizon:g}, so the risk "
            f"by then cannot be estimated. Choose an earlier horizon. Check too that positive "
            f"means an event, {unit}."
        )


def _rule(label: Label) -> str:
    if label.above is None:
        return f"{listed(label.positive)} as positive and {listed(label.negative)} as negative"
    return f"values above {label.above:g} as positive"


def listed(cells: Sequence[Value]) -> str:
    names = [spelled(cell) for cell in cells]
    return ", ".join(names[:15]) + (", ..." if len(names) > 15 else "")
