"""Reads a schema from TOML or a dict, and names any mistake in it."""

import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import MISSING, fields, replace
from functools import cache
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from pydantic import TypeAdapter, ValidationError

from fedcvr_ray.datasets.reading.files import check_file, reading
from fedcvr_ray.datasets.schema import (
    LABEL_KEYS,
    Feature,
    Label,
    Schema,
    name_key,
    schema_table,
    spelled,
    word_key,
)
from fedcvr_ray.errors import InputError, suggestion
from fedcvr_ray.settings import BUILT_IN_SCHEMAS

BUNDLED = Path(__file__).parents[1] / "bundled"
MAX_SCHEMA_BYTES = 5_000_000
MAX_INPUTS = 10_000
MAX_CLASSES, MAX_INTERVALS = 200, 100
_IST_OUTCOMES = {
    "ist-early-death": Label("ID14", negative=(0.0,), positive=(1.0,)),
    "ist-recovery": Label("OCCODE", kind="classes", codes=(1.0, 2.0, 3.0, 4.0), missing=(0.0, 9.0)),
    "ist-survival": Label(
        "DIED",
        kind="survival",
        negative=(0.0,),
        positive=(1.0,),
        time="TD",
        horizon=180.0,
        intervals=(3.0, 7.0, 14.0, 30.0, 60.0, 120.0, 180.0),
    ),
}
"""Bundled schemas that are `ist` with another label."""


SchemaSource: TypeAlias = str | Path | Schema | Mapping[str, Any]


def load_schema(schema: SchemaSource = "cardio") -> Schema:
    if isinstance(schema, Schema):
        return schema
    if isinstance(schema, Mapping):
        return checked_schema(schema)
    if schema in _IST_OUTCOMES:
        return replace(load_schema("ist"), label=_IST_OUTCOMES[schema])
    path = BUNDLED / f"{schema}.toml" if schema in BUILT_IN_SCHEMAS else Path(schema).expanduser()
    check_file(path, MAX_SCHEMA_BYTES)
    with reading(path):
        text = path.read_text(encoding="utf-8-sig")
    return parse_schema(text, str(path))


def parse_schema(text: str, place: str = "the schema") -> Schema:
    try:
        table = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{place} is not valid TOML: {error}. Correct that line.") from None
    return checked_schema(table, place)


def checked_schema(given: Schema | Mapping[str, Any], place: str = "the schema") -> Schema:
    """From a table in the shape of the file, or an object that may have been made by hand."""
    table = schema_table(given) if isinstance(given, Schema) else dict(given)
    if fault := next(_key_faults(table), None):
        raise InputError(f"{place}: {fault}")
    try:
        schema = _adapter().validate_python(table)
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(map(str, first["loc"][: 3 if first["loc"][0] == "features" else 2]))
        raise InputError(f"{place}: {key}: {first['msg']}. See docs/data.md.") from None
    if fault := next(_faults(schema), None):
        raise InputError(f"{place}: {fault}")
    return schema


@cache
def _adapter() -> TypeAdapter[Schema]:
    return TypeAdapter(Schema)


def _key_faults(table: dict[str, Any]) -> Iterator[str]:
    parts: list[tuple[str, Any, Any]] = [("", table, Schema), ("label.", table.get("label"), Label)]
    if isinstance(features := table.get("features"), dict):
        parts += [(f"features.{name}.", part, Feature) for name, part in features.items()]
    for prefix, part, kind in parts:
        if not isinstance(part, dict):
            continue
        known = [key.name for key in fields(kind)]
        for key in part:
            if key not in known:
                hint = suggestion(str(key), known) or f" Use one of: {', '.join(known)}."
                yield f"{prefix}{key} is not a key of a schema.{hint}"
        for key in fields(kind):
            if key.default is key.default_factory is MISSING and key.name not in part:
                yield f"{prefix}{key.name} is missing. `fedcvr data schema` drafts a whole schema."
            if isinstance(key.default, bool) and not isinstance(part.get(key.name, False), bool):
                yield f"{prefix}{key.name} must be true or false, without quotes."


def _faults(schema: Schema) -> Iterator[str]:
    for name, feature in schema.features.items():
        yield from (f"features.{name}: {fault}" for fault in _feature_faults(feature))
        if feature.stand_in in schema.features:
            yield f"features.{name}: its stand_in is a feature itself. Name another column."
    if not 0 < len(schema.inputs) <= MAX_INPUTS:
        yield f"the features make {len(schema.inputs):,} inputs. Describe 1 to {MAX_INPUTS:,}."
    label = schema.label
    for name in {label.name, label.time or label.name} & schema.columns.keys():
        yield f"{name} is both the label and a feature. Remove it from the features."
    yield from (f"label: {fault}" for fault in _label_faults(label))
    owners: dict[str, str] = {}
    for key, name in schema.spellings:
        if owners.setdefault(key, name) != name:
            yield f"{owners[key]} and {name} answer to the same column name. Rename one."
    yield from _patient_faults(schema)
    for role, chosen in (("sex", schema.sex), ("age", schema.age)):
        kinds = ("number",) if role == "age" else ("code", "category")
        if chosen is not None and getattr(schema.features.get(chosen), "kind", "") not in kinds:
            yield f"{role} = {chosen!r} must name a feature of kind {' or '.join(kinds)}."
    if not schema.age_bands or sorted(set(schema.age_bands)) != list(schema.age_bands):
        yield "age_bands must be a rising list, such as [45, 55, 65]."


def _label_faults(label: Label) -> Iterator[str]:
    own, blank = LABEL_KEYS[label.kind], Label("")
    for kind, keys in LABEL_KEYS.items():
        for key in keys:
            if key not in own and getattr(label, key) != getattr(blank, key):
                yield f'{key} goes with kind = "{kind}". Remove it, or change the kind.'
    if "above" in own and not bool(label.positive) == bool(label.negative) == (label.above is None):
        yield "give the lists `positive` and `negative`, or else the number `above`."
    lists = (label.positive, label.negative, label.missing, *([code] for code in label.codes))
    values = [key for each in lists for key in {word_key(spelled(value)) for value in each}]
    if len(set(values)) < len(values):
        where = (
            "codes and missing twice" if label.codes else "two of positive, negative and missing"
        )
        yield f"a value is in {where}. Keep it in one list."
    if label.kind == "classes" and not 2 <= len(label.codes) <= MAX_CLASSES:
        yield f"list 2 to {MAX_CLASSES} classes in `codes`."
    if label.range and label.range[0] > label.range[1]:
        yield "range must be [lowest, highest]."
    if label.kind != "survival":
        return
    if not name_key(label.time or "") or label.horizon is None:
        yield 'kind = "survival" needs `time`, a column, and `horizon`, a time in its unit.'
    elif name_key(label.time or "") == name_key(label.name):
        yield "`name` is the column that says who had an event, and `time` another. Name both."
    elif (np.diff(np.array([0, *label.interval_ends], np.float32)) <= 0).any() or (
        max(label.intervals, default=0) > label.horizon
    ):
        yield "intervals must be a rising list of times up to the horizon, such as [30, 90, 365]."
    elif len(label.interval_ends) > MAX_INTERVALS:
        yield f"list at most {MAX_INTERVALS} intervals."


def _patient_faults(schema: Schema) -> Iterator[str]:
    if schema.patient is None:
        if schema.patient_per_site:
            yield "patient_per_site needs `patient`, the column that identifies a person. Add it."
    elif not (key := name_key(schema.patient)):
        yield "patient must be the name of a column. Name one, or remove the key."
    elif owner := dict(schema.spellings).get(key):
        yield f"{owner} identifies the patient, so it cannot be a feature or the label. Remove one."
    elif key in map(name_key, schema.not_patient):
        yield f"{schema.patient} is in both patient and not_patient. Keep it in one."


def _feature_faults(feature: Feature) -> Iterator[str]:
    if (feature.kind == "number") == bool(feature.codes):
        yield 'codes go with kind = "code" or "category". Give both or neither.'
    if feature.words and len(feature.words) != len(feature.codes):
        yield "codes must be all numbers or all different words, or a table of word = number."
    if len({word_key(word) for word in feature.words}) != len(feature.words):
        yield "two codes differ only in letter case or spaces. Keep one."
    if len(np.unique(np.array(feature.levels, np.float32))) != len(feature.levels):
        yield "the codes have too many digits to tell apart. Write them in quotes."
    if feature.codes and (feature.range or feature.limits or feature.units or feature.stand_in):
        yield 'range, limits, units and stand_in need kind = "number". Remove them.'
    if feature.text_is_gap and feature.kind != "number":
        yield 'text_is_gap = true needs kind = "number". Remove it.'
    if feature.other and feature.kind != "category":
        yield 'other = true needs kind = "category". Change the kind, or remove it.'
    if feature.limits and feature.limits[0] >= feature.limits[1]:
        yield "limits must be [low, high], with low below high."
    if feature.range and feature.range[0] > feature.range[1]:
        yield "range must be [lowest, highest]."
