"""One column's cells as a drafted label or feature, showing nothing that few people have."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from fedcvr_ray.arrays import Doubles, Integers
from fedcvr_ray.datasets.reading.cells import TRUTH_WORDS, read_numbers, word_keys
from fedcvr_ray.datasets.reading.schema_file import MAX_CLASSES
from fedcvr_ray.datasets.reading.sheet import NUMBER
from fedcvr_ray.datasets.schema import LARGEST, Feature, Label, Value, spelled, word_key
from fedcvr_ray.errors import InputError
from fedcvr_ray.measures import FEWEST_PEOPLE

POSITIVE_WORDS = {"yes", "true", "positive", "pos", "y", "malignant", "m", "present", "presence"}
GAP_CODES = (-9.0, -99.0, -999.0, -9999.0)
HIGH_GAP_CODES = (99.0, 999.0, 9999.0, 99999.0)
"""These mark gaps where they are common, and over twice any other value."""
GAP_NAMES = {"unknown", "unk", "missing", "not known", "not recorded", "not available", "-"}
MAX_LABEL_VALUES = 20
MAX_CATEGORIES = 50
FEW_VALUES = 12
"""A column with more distinct numbers than this is a measurement, whatever words it also holds."""
LIMIT_SCALES = 10
"""The drafted limits lie this many scales either side of the centre."""

_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_DATE = (
    rf"^(\d{{1,4}}[-/.]\d\d?[-/.]\d{{1,4}}|\d\d?:\d\d|\d{{4}}-\d\d$"
    rf"|(\d\d?[-/ ]?)?{_MONTH}[-/ .,]*\d)"
)
_PHRASE = r"\S\s+\S"
_NUMBER_AND_SIGNS = r"^[<>$€£+-]? ?\d[\d.,' ]*(/\d+|%|°?[a-zµμ]{2,6}(/\w+)?|°[cf]?| [a-z])?$"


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

    def mostly(self, pattern: str) -> bool:
        """Whether most cells are words of this form."""
        matching = pc.sum(pc.match_substring_regex(self.words, pattern), min_count=0).as_py()
        return bool(matching > 0.8 * (len(self.words) + len(self.numbers)))

    @property
    def common(self) -> list[Value]:
        """The values that enough people have for a schema to show them."""
        return [value for value, count in self.people_by_value.items() if count >= FEWEST_PEOPLE]


def draft_label(column: Column, asked: Sequence[Value], unknown: Sequence[Value] = ()) -> Label:
    """Among more than two values, a rare one is listed only if the user names it."""
    if column.distinct > MAX_LABEL_VALUES:
        raise _not_binary(column, column.distinct)
    positive = _named(column, asked)
    missing = _gap_values(column, unknown, positive)
    values = [value for value in column.people_by_value if value not in missing]
    if not asked and {TRUTH_WORDS.get(str(value), value) for value in values} == {0, 1}:
        return Label(column.name, negative=(0.0,), positive=(1.0,), missing=missing)
    common = [value for value in column.common if value in values]
    shown = values if len(values) == 2 else common
    if len(values) < 2 or not (asked or len(shown) == 2):
        raise _not_binary(column, len(values))
    if not asked:
        words = any(isinstance(value, str) for value in shown)
        positive = [v for v in shown if v in POSITIVE_WORDS] if words else shown[1:]
    negative = tuple(value for value in shown if value not in positive)
    if not positive or not negative:
        raise InputError(f"{_values_of(column)} Say which of them are positive with --positive.")
    return Label(column.name, negative=negative, positive=tuple(positive), missing=missing)


def draft_classes(column: Column, unknown: Sequence[Value]) -> Label:
    """A class that few people have is not listed, so training will ask what to do with it."""
    if column.distinct > MAX_CLASSES:
        raise InputError(
            f"The label {column.name} has {column.distinct:,} distinct values, and {MAX_CLASSES} "
            "classes are the most. Use --kind number, or name another column with --label."
        )
    missing = _gap_values(column, unknown)
    codes = tuple(value for value in column.common if value not in missing)
    if len(codes) < 2:
        raise InputError(
            f"{_values_of(column)} Classes need two values that {FEWEST_PEOPLE} or more people "
            "have. Name another column with --label."
        )
    return Label(column.name, kind="classes", codes=codes, missing=missing)


def draft_number_label(column: Column, unknown: Sequence[Value]) -> Label:
    named = _named(column, unknown)
    known = ~np.isin(column.numbers, [value for value in named if not isinstance(value, str)])
    if len(column.words) > len(column.numbers):
        raise InputError(
            f"The label {column.name} does not hold numbers: most of its cells are text. Remove "
            "any units and thousands separators, or use --kind classes."
        )
    scaled = known.any() and _draft_number(column.numbers[known], column.number_people[known])
    if not scaled:
        raise InputError(
            f"The label {column.name} differs in fewer than {FEWEST_PEOPLE} people. Name another "
            "column with --label."
        )
    words = [word for word in column.words.unique().to_pylist() if word in GAP_NAMES]
    missing = tuple(dict.fromkeys([*named, *scaled.missing, *words]))
    return Label(
        column.name, kind="number", centre=scaled.centre, scale=scaled.scale, missing=missing
    )


def _gap_values(
    column: Column, unknown: Sequence[Value], kept: Sequence[Value] = ()
) -> tuple[Value, ...]:
    """The values that the user named as unknown, and the usual markers unless they are `kept`."""
    named = _named(column, unknown)
    return tuple(
        value
        for value in column.people_by_value
        if value in named or (value in (*GAP_NAMES, *GAP_CODES) and value not in kept)
    )


def _named(column: Column, names: Sequence[Value]) -> list[Value]:
    """The label's values that the user means, in any spelling that a file could have."""
    found: list[Value] = []
    for name in names:
        key = word_key(spelled(name))
        number = float(key.replace(",", ".")) if re.match(NUMBER, key) else TRUTH_WORDS.get(key)
        same = [
            v for v in column.people_by_value if v == key or TRUTH_WORDS.get(str(v), v) == number
        ]
        if not same:
            raise InputError(
                f"{_values_of(column)} It has no value {spelled(name)!r}. Name another."
            )
        found += same
    return list(dict.fromkeys(found))


def _values_of(column: Column) -> str:
    shown = list(column.people_by_value) if column.distinct == 2 else column.common
    listed = [*map(spelled, shown), *["some rare ones"] * (len(shown) < column.distinct)]
    return f"The label {column.name} has the values {', '.join(listed) or 'none'}."


def _not_binary(column: Column, count: int) -> InputError:
    if 2 < count <= MAX_LABEL_VALUES:
        return InputError(
            f"{_values_of(column)} Say which are positive with --positive, and which mean unknown "
            "with --missing. Or keep each as a class with --kind classes, or name another column "
            "with --label."
        )
    return InputError(
        f"The label {column.name} has {count:,} distinct value(s) where 2 are expected, and an "
        "empty cell is an unknown outcome. Name the label with --label, or recode it as 0 and 1."
        + " To predict it as it is, use --kind number or --kind classes."
        * (count > 2)
    )


def draft_feature(column: Column) -> Feature | str:
    """The feature, or else the reason why the column cannot be one."""
    if column.distinct < 2:
        return "it has one value only" if column.distinct else "it is empty"
    too_few = f"fewer than {FEWEST_PEOPLE} people differ from the rest"
    if column.distinct <= 6 and set(column.people_by_value) <= {0, 1, *TRUTH_WORDS}:
        truths = [TRUTH_WORDS[word] for word in column.words.to_pylist()]
        people = np.concatenate([column.number_people, column.word_people])
        true = np.concatenate([column.numbers, truths]) == 1
        if _few(people[true]) or _few(people[~true]):
            return too_few
        return Feature("code", codes=(0.0, 1.0), centre=0.5, scale=0.5)
    if not len(column.words):
        if column.distinct == 2 and column.common == [1, 2]:
            return Feature("code", codes=(1.0, 2.0), centre=1.5, scale=0.5)
        return _draft_number(column.numbers, column.number_people) or too_few

    words = [value for value in column.common if isinstance(value, str)]
    distinct_words = len(column.words.unique())
    distinct_numbers = column.distinct - distinct_words
    if column.distinct <= MAX_CATEGORIES and any(re.search(r"\d", word) for word in words):
        mostly_numbers = False  # They are codes such as 11, 11a and 11b.
    elif distinct_numbers > FEW_VALUES:
        mostly_numbers = distinct_numbers > 2 * distinct_words or _numbers_prevail(column)
    else:
        mostly_numbers = _numbers_prevail(column) and set(words) <= GAP_NAMES
    if not mostly_numbers:
        return draft_category(column) or too_few
    if (feature := _draft_number(column.numbers, column.number_people)) is None:
        return too_few
    listed = words[:FEW_VALUES]
    stray = len(listed) < distinct_words
    return replace(feature, missing=(*feature.missing, *listed), text_is_gap=stray)


def _numbers_prevail(column: Column) -> bool:
    return len(column.words) <= len(column.numbers) / 4


def draft_category(column: Column) -> Feature | str | None:
    """Keeps the most common codes and pools the others. None if too few people differ."""
    if column.mostly(_DATE):
        return "it holds dates or times, which must first become a number such as an age"
    if column.distinct > FEW_VALUES and column.mostly(_NUMBER_AND_SIGNS):
        return "its numbers have units or other signs in their cells, which must first be removed"
    people, common = column.people_by_value, column.common
    rare = sum(count for count in people.values() if count < FEWEST_PEOPLE)
    if rare > sum(people[value] for value in common):
        return f"most of its values occur for fewer than {FEWEST_PEOPLE} people, as in free text"
    if len(common) == 1 and rare < FEWEST_PEOPLE:
        return None
    kept = set(sorted(common, key=lambda value: -people[value])[:MAX_CATEGORIES])
    if 2 * sum(people[value] for value in kept) < sum(people.values()) and column.mostly(_PHRASE):
        return "it holds many different phrases, as free text does"
    codes = tuple(dict.fromkeys(spelled(value) for value in common if value in kept))
    return Feature("category", codes=codes, centre=0.5, scale=0.5, other=len(kept) < len(people))


def _draft_number(numbers: Doubles, people: Integers) -> Feature | None:
    """The centre and scale are a mean and a deviation that neither mistakes nor a few people move.

    They are coarse on purpose: the scale keeps one digit, and the centre no finer a digit.
    """
    missing: tuple[float, ...] = ()
    if (lowest := float(numbers.min())) in GAP_CODES and not (numbers[numbers > lowest] < 0).any():
        gaps = numbers == lowest
        missing = GAP_CODES if _few(people[gaps]) else (lowest,)
        numbers, people = numbers[~gaps], people[~gaps]
    if (highest := float(numbers.max())) in HIGH_GAP_CODES:
        gaps = numbers == highest
        if not _few(people[gaps]) and (numbers[~gaps] < highest / 2).all():
            missing, numbers, people = (*missing, highest), numbers[~gaps], people[~gaps]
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
