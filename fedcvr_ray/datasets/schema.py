"""What the columns of a task mean, and that as TOML. `reading.schema_file` reads it back."""

import json
import re
import unicodedata
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Annotated, Any, Literal

from annotated_types import Interval

from fedcvr_ray.measures import LabelKind

LARGEST = 1e15
"""No value or constant is larger, so that a scaled value always fits a float32."""
OTHER = 2.0**50
"""The raw value of every unlisted code of a category with `other`. No listed code is so large."""

INTERVALS = 5
"""The time until the horizon is cut into this many equal parts, unless the label lists others."""
Number = Annotated[float, Interval(ge=-LARGEST, le=LARGEST)]
Factor = Annotated[float, Interval(ge=1 / LARGEST, le=LARGEST)]
Value = Number | str
"""A number or a word that a file may hold."""

_PLAIN_QUOTES = str.maketrans("\u2018\u2019\u201c\u201d", "''\"\"")


def name_key(name: str) -> str:
    """What is left of a column's name once letter case and word separators are set aside."""
    return re.sub(r"[\s_.\-]+", "", unicodedata.normalize("NFKC", name)).casefold()


def word_key(word: str) -> str:
    """A word without what typing and saving change: letter case, spacing and Unicode forms."""
    return " ".join(unicodedata.normalize("NFKC", word).translate(_PLAIN_QUOTES).lower().split())


def spelled(value: Value) -> str:
    if isinstance(value, str):
        return value
    return short if float(short := f"{value:.15g}") == value else repr(float(value))


@dataclass(frozen=True)
class Feature:
    """A `number` or `code` is one model input; a `category` is one for each code but the first."""

    kind: Literal["number", "code", "category"] = "number"
    other_names: tuple[str, ...] = ()
    codes: tuple[Value, ...] | dict[str, Number] = ()
    range: tuple[Number, Number] | None = None
    missing: tuple[Value, ...] = ()
    centre: Number = 0.0
    scale: Factor = 1.0
    units: dict[str, Factor] = field(default_factory=dict)
    not_measured: tuple[Number, ...] = ()
    """Values that are gaps under `fixed` preprocessing, and measurements under `site`."""
    stand_in: str | None = None
    """A column that fills this feature's gaps under `site` preprocessing."""
    limits: tuple[Number, Number] | None = None
    """A number beyond these counts as the nearer one. A gap stays a gap."""
    other: bool = False
    """Whether a category accepts values that are not among its codes, as one further input."""
    text_is_gap: bool = False
    """Whether text among a column's numbers counts as a gap, with a warning, and is no error."""

    @property
    def words(self) -> dict[str, float]:
        """The number that each text code stands for. Listed words count from 0."""
        if isinstance(self.codes, dict):
            return self.codes
        return {code: float(i) for i, code in enumerate(self.codes) if isinstance(code, str)}

    @property
    def words_only(self) -> bool:
        """Listed words have no agreed numbers, so a number in their column is a mistake."""
        return bool(self.words) and not isinstance(self.codes, dict)

    @property
    def levels(self) -> list[float]:
        """The distinct numeric codes, in order."""
        return sorted({float(code) for code in self.words.values() or self.codes})

    def level_name(self, level: float) -> str:
        return next((word for word, code in self.words.items() if code == level), spelled(level))


@dataclass(frozen=True)
class Label:
    """What is predicted. `LABEL_KEYS` says which keys go with each kind.

    A row is positive, or has an event, if its value is one of `positive` or is `above` a number.
    """

    name: str
    other_names: tuple[str, ...] = ()
    negative: tuple[Value, ...] = ()
    positive: tuple[Value, ...] = ()
    above: Number | None = None
    missing: tuple[Value, ...] = ()
    """Values that mean that the outcome is not known, as an empty cell does."""
    kind: LabelKind = "binary"
    codes: tuple[Value, ...] = ()
    centre: Number = 0.0
    scale: Factor = 1.0
    range: tuple[Number, Number] | None = None
    time: str | None = None
    """The column with the time until the event, or until the last contact without one."""
    horizon: Factor | None = None
    intervals: tuple[Factor, ...] = ()
    """The times at which the intervals end. The horizon ends the last, listed or not."""

    @property
    def interval_ends(self) -> tuple[float, ...]:
        assert self.horizon is not None
        equal = [float(f"{self.horizon * part / INTERVALS:.6g}") for part in range(1, INTERVALS)]
        return (*(end for end in self.intervals or equal if end < self.horizon), self.horizon)


LABEL_KEYS: dict[str, tuple[str, ...]] = {
    "binary": ("negative", "positive", "above"),
    "classes": ("codes",),
    "number": ("centre", "scale", "range"),
    "survival": ("negative", "positive", "above", "time", "horizon", "intervals"),
}


@dataclass(frozen=True)
class Input:
    """One model input: the feature at `position`, or whether that feature equals `level`.

    The input `NAME=(other)` has the level `OTHER`, which reading puts in place of each unlisted
    code. In terms of the file, it is 1 for a value that is none of the feature's codes (the first
    code included) and 0 for one that is. A gap is a gap in every input of its feature.
    """

    name: str
    position: int
    level: float | None = None


@dataclass(frozen=True)
class Schema:
    label: Label
    features: dict[str, Feature]
    public: bool = False
    """Whether the constants and codes are known without the rows, as a guarantee needs."""
    missing: tuple[Value, ...] = ()
    sex: str | None = None
    age: str | None = None
    age_bands: tuple[Number, ...] = (45.0, 55.0, 65.0)
    patient: str | None = None
    """The column that says which rows are one person. Without it, each row is a person."""
    patient_per_site: bool = False
    """Whether equal identifiers at different sites are different people."""
    not_patient: tuple[str, ...] = ()
    """Columns that look like a person's identifier and are not."""

    def __str__(self) -> str:
        return schema_text(self)

    def position(self, feature: str) -> int:
        return list(self.features).index(feature)

    @cached_property
    def columns(self) -> dict[str, Feature]:
        """The columns of a matrix of raw values: the features, then their stand-ins."""
        stand_ins = {
            feature.stand_in: Feature(range=feature.range, missing=feature.missing)
            for feature in self.features.values()
            if feature.stand_in
        }
        return self.features | stand_ins

    @cached_property
    def spellings(self) -> list[tuple[str, str]]:
        """Each name that a file's column may have, as a key, beside the schema's name for it."""
        described: list[tuple[str, Feature | Label]] = [*self.columns.items()]
        described += [(self.label.time, Feature())] if self.label.time else []
        return [
            (name_key(spelling), name)
            for name, column in [*described, (self.label.name, self.label)]
            for spelling in (name, *column.other_names)
        ]

    @cached_property
    def inputs(self) -> list[Input]:
        inputs = []
        for position, (name, feature) in enumerate(self.features.items()):
            if feature.kind == "category":
                inputs += [
                    Input(f"{name}={feature.level_name(level)}", position, level)
                    for level in feature.levels[1:]
                ]
                if feature.other:
                    inputs.append(Input(f"{name}=(other)", position, OTHER))
            else:
                inputs.append(Input(name, position))
        return inputs


def schema_table(schema: Schema) -> dict[str, Any]:
    """The schema in the shape of its TOML file, without the keys that have their defaults."""
    features = {name: _stated(feature) for name, feature in schema.features.items()}
    label = _stated(schema.label, scaled=schema.label.kind == "number")
    first = {key: label[key] for key in ("name", "kind") if key in label}
    tables = {"label": first | label, "features": features}
    return {"public": schema.public} | _stated(schema) | tables


def schema_text(schema: Schema) -> str:
    """TOML with a line for each feature. `tomli_w` would take a line for each key and each code."""
    table = schema_table(schema)
    label, features = table.pop("label"), table.pop("features")
    lines = [*_pairs(table), "", "[label]", *_pairs(label), "", "[features]", *_pairs(features)]
    return "\n".join(lines) + "\n"


def _stated(part: Schema | Label | Feature, scaled: bool = True) -> dict[str, Any]:
    return {
        key.name: value
        for key in fields(part)
        if (value := getattr(part, key.name)) != {}
        and (value != key.default or (scaled and key.name in ("centre", "scale")))
    }


def _pairs(table: dict[str, Any]) -> list[str]:
    return [
        f"{key if re.fullmatch(r'[A-Za-z0-9_-]+', key) else _toml(key)} = {_toml(value)}"
        for key, value in table.items()
    ]


def _toml(value: Any) -> str:
    if isinstance(value, dict):
        return f"{{ {', '.join(_pairs(value))} }}"
    if isinstance(value, tuple | list):
        return f"[{', '.join(map(_toml, value))}]"
    if isinstance(value, str | bool):
        # JSON's strings are TOML's, but for one control character that JSON leaves bare.
        return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
    return repr(float(value)).removesuffix(".0")
