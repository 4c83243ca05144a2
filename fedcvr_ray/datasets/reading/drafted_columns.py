"""One column's cells as a drafted label or feature, showing nothing that few people have."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
import pyarrow as pa

from fedcvr_ray.arrays import Doubles, Integers
from fedcvr_ray.datasets.reading.cells import TRUTH_WORDS, read_numbers, word_keys
from fedcvr_ray.datasets.schema import LARGEST, Feature, Label, Value, spelled, word_key
from fedcvr_ray.errors import InputError
from fedcvr_ray.measures import FEWEST_PEOPLE

POSITIVE_WORDS = {"positive", "pos", "y", "malignant", "m", "present", "presence"}
GAP_CODES = (-9.0, -99.0, -999.0, -9999.0)
MAX_CATEGORIES = 20
LIMIT_SCALES = 10
"""The drafted limits lie this many scales either side of the centre."""


@dataclass(frozen=True)
class Column:
    """One column's cells from every file, without the gaps, and the person who has each."""

    name: str
    numbers: Doubles
    number_people: Integers
    words: pa.ChunkedArray
    word_people: Integers

    @classmethod
    def of(cls, name: str, parts: Sequence[tuple[pa.ChunkedArray, Integers]]) -> "Column":
        """`parts` has each file's cells, with a number for the person of each."""
        numbers, number_people, words, word_people = [], [], [], []
        for cells, people in parts:
            read = read_numbers(cells, {})
            numeric = abs(read.values) <= LARGEST
            numbers.append(read.values[numeric] + 0.0)  # + 0.0 turns -0 into 0
            number_people.append(people[numeric])
            words += word_keys(cells.filter(read.unreadable)).chunks
            word_people.append(people[read.unreadable])
        return cls(
            name,
            np.concatenate(numbers),
            np.concatenate(number_people),
            pa.chunked_array(words, pa.string()),
            np.concatenate(word_people),
        )

    @cached_property
    def distinct(self) -> int:
        return len(pd.unique(self.numbers)) + len(self.words.unique())

    @cached_property
    def people_by_value(self) -> dict[Value, int]:
        """How many people have each value: the numbers in order, then the words."""
        numbers = pd.Series(self.number_people).groupby(self.numbers).nunique()
        words = pd.Series(self.word_people).groupby(self.words.to_pandas()).nunique()
        return numbers.to_dict() | words.to_dict()

    @property
    def common(self) -> list[Value]:
        """The values that enough people have for a schema to show them."""
        return [value for value, count in self.people_by_value.items() if count >= FEWEST_PEOPLE]


def draft_label(column: Column, asked: Sequence[str]) -> Label:
    """Among more than two values, a rare one is listed only if it is `asked` for."""
    if not 2 <= column.distinct <= MAX_CATEGORIES:
        raise _not_binary(column)
    values = list(column.people_by_value)
    if not asked and {TRUTH_WORDS.get(str(value), value) for value in values} == {0, 1}:
        return Label(column.name, negative=(0.0,), positive=(1.0,))
    shown = values if len(values) == 2 else column.common
    if asked:
        wanted = {word_key(value) for value in asked}
        positive = [value for value in values if spelled(value) in wanted]
    elif len(values) > 2:
        raise _not_binary(column)
    else:
        positive = [v for v in values if v in POSITIVE_WORDS] if len(column.words) else values[1:]
    negative = tuple(value for value in shown if value not in positive)
    if len(positive) != max(len(asked), 1) or not negative:
        listed = [*map(spelled, shown), *["some rare ones"] * (len(shown) < len(values))]
        raise InputError(
            f"The label {column.name} has the values {', '.join(listed)}. "
            "Say which of them are positive with --positive."
        )
    return Label(column.name, negative=negative, positive=tuple(positive))


def _not_binary(column: Column) -> InputError:
    return InputError(
        f"The label {column.name} has {column.distinct:,} distinct values where 2 are expected. "
        "Name the label with --label, or list its positive values with --positive."
    )


def draft_feature(column: Column) -> Feature | str:
    """The feature, or else the reason why the column cannot be one."""
    if column.distinct < 2:
        return "it is empty or constant"
    too_few = f"fewer than {FEWEST_PEOPLE} people differ from the rest"
    if column.distinct <= 6 and set(column.people_by_value) <= {0, 1, *TRUTH_WORDS}:
        truths = [TRUTH_WORDS[word] for word in column.words.to_pylist()]
        people = np.concatenate([column.number_people, column.word_people])
        true = np.concatenate([column.numbers, truths]) == 1
        if _few(people[true]) or _few(people[~true]):
            return too_few
        return Feature("code", codes=(0.0, 1.0), centre=0.5, scale=0.5)
    if len(column.words) > len(column.numbers) / 4:
        return _draft_category(column, too_few)
    return _draft_number(column.numbers, column.number_people) or too_few


def _draft_category(column: Column, too_few: str) -> Feature | str:
    common = column.common
    rare = sum(count for count in column.people_by_value.values() if count < FEWEST_PEOPLE)
    if rare > sum(column.people_by_value[value] for value in common):
        return f"it is free text, or most of its values have fewer than {FEWEST_PEOPLE} people"
    if len(common) > MAX_CATEGORIES:
        return f"it has over {MAX_CATEGORIES} common values"
    if len(common) == 1 and rare < FEWEST_PEOPLE:
        return too_few
    codes = tuple(dict.fromkeys(map(spelled, common)))
    return Feature("category", codes=codes, centre=0.5, scale=0.5, other=rare > 0)


def _draft_number(numbers: Doubles, people: Integers) -> Feature | None:
    """The centre and scale are a mean and a deviation that neither mistakes nor a few people move.

    They are coarse on purpose: the scale keeps one digit, and the centre no finer a digit.
    """
    missing: tuple[float, ...] = ()
    if (lowest := float(numbers.min())) in GAP_CODES and not (numbers[numbers > lowest] < 0).any():
        gaps = numbers == lowest
        missing = GAP_CODES if _few(people[gaps]) else (lowest,)
        numbers, people = numbers[~gaps], people[~gaps]
    if _few(people):
        return None
    # Values at the median are set aside, or a column of mostly zeros would have no spread.
    distance = abs(numbers - np.median(numbers))
    differs = distance > 0
    if _few(people[differs]):
        return None
    reach = min(
        np.quantile(distance[differs], 0.9, method="lower"), _highest_shared(distance, people)
    )
    tame = distance <= LIMIT_SCALES * reach
    if not _few(people[tame]):
        numbers, people = numbers[tame], people[tame]
    # The most extreme people count as the next one in. Among very few, the two ends may cross.
    ends = sorted([-_highest_shared(-numbers, people), _highest_shared(numbers, people)])
    numbers = numbers.clip(ends[0], ends[1])
    # The floor keeps the limits beyond the few large values of a column of mostly zeros.
    scale = float(f"{max(numbers.std(), reach / 3, 1 / LARGEST):.0e}")
    digits = -math.floor(math.log10(scale))
    centre = round(float(numbers.mean()), digits) + 0.0
    low, high = (round(centre + side * LIMIT_SCALES * scale, digits) for side in (-1, 1))
    limits = (max(low, -LARGEST), min(high, LARGEST))
    return Feature(missing=missing, centre=centre, scale=scale, limits=limits)


def _few(people: Integers) -> bool:
    return int(np.count_nonzero(np.bincount(people))) < FEWEST_PEOPLE


def _highest_shared(values: Doubles, people: Integers) -> float:
    """The highest value that at least `FEWEST_PEOPLE` people reach."""
    highest = np.full(people.max() + 1, -np.inf)
    np.maximum.at(highest, people, values)
    return float(np.partition(highest, -FEWEST_PEOPLE)[-FEWEST_PEOPLE])
