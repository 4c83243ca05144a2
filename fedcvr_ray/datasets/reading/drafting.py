"""A first schema for a user's files, for them to read and correct."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa

from fedcvr_ray.arrays import Integers
from fedcvr_ray.datasets.reading.checks import recurring_note, unexplained_note
from fedcvr_ray.datasets.reading.drafted_columns import Column, draft_feature, draft_label
from fedcvr_ray.datasets.reading.files import files_in
from fedcvr_ray.datasets.reading.formats import read_sheet
from fedcvr_ray.datasets.reading.identifiers import (
    distinct_by_site,
    identifiers,
    looks_like_identifier,
    person_rank,
    ranks,
    read_patients,
    read_sites,
    repeating_identifiers,
)
from fedcvr_ray.datasets.reading.rows import read_rows
from fedcvr_ray.datasets.reading.schema_file import parse_schema, schema_text
from fedcvr_ray.datasets.reading.sheet import Sheet
from fedcvr_ray.datasets.schema import Feature, Label, Schema, name_key, spelled
from fedcvr_ray.errors import InputError, suggestion
from fedcvr_ray.measures import FEWEST_PEOPLE

LABEL_NAMES = ("label", "target", "outcome", "diagnosis", "class", "event", "y", "num")
_ROW_NUMBER = re.compile(r"|unnamed: \d+|index|__index_level_\d+__", re.IGNORECASE)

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
class _Rows:
    """The rows of all files, one file after another."""

    sheets: list[Sheet]
    sites: Integers
    """A number for each row's site."""

    def cells(self, name: str) -> list[pa.ChunkedArray]:
        """Each file's column of this name. A file without it has an empty cell in each row."""
        return [
            sheet.columns[sheet.find(name)]
            if name_key(name) in sheet.keys
            else pa.chunked_array([pa.nulls(sheet.rows, pa.string())])
            for sheet in self.sheets
        ]

    def by_file(self, values: Integers) -> list[Integers]:
        return np.split(values, np.cumsum([sheet.rows for sheet in self.sheets])[:-1])

    def column(self, name: str, people: Integers) -> Column:
        return Column.of(name, list(zip(self.cells(name), self.by_file(people), strict=True)))

    def people(self, name: str) -> tuple[Integers, np.ndarray]:
        """A number for the identifier in each row of this column, and whether the row has one."""
        parts = [identifiers(cells) for cells in self.cells(name)]
        return ranks(parts), np.concatenate([part.is_valid().to_numpy() for part in parts])

    def is_identifier(self, name: str) -> bool:
        return any(looks_like_identifier(name, cells) for cells in self.cells(name))


def draft_schema(
    paths: Sequence[Path],
    label: str | None = None,
    positive: Sequence[str] = (),
    site_column: str | None = None,
    public: bool = False,
    patient: str | None = None,
) -> Draft:
    rows = _read(paths, site_column)
    place = rows.sheets[0].place
    names: dict[str, str] = {}
    for sheet in rows.sheets:
        names |= {name_key(name): name for name in sheet.names if name_key(name) not in names}
    if patient is not None:
        patient = _take(names, patient, "patient", place)
    if site_column:
        names.pop(name_key(site_column), None)
    if label is None:
        usual = (names[key] for key in LABEL_NAMES if key in names)
        label = next(usual, [*names.values()][-1] if names else "")
    label = _take(names, label, "label", place)
    if patient is None and (patient := _find_patient(rows, list(names.values()))):
        del names[name_key(patient)]

    people = np.arange(len(rows.sites)) if patient is None else rows.people(patient)[0]
    labels = rows.column(label, people)
    rule = draft_label(labels, positive)
    features, feature_notes = _draft_features(rows, list(names.values()), people)
    unlisted = bool(positive) and len(rule.positive + rule.negative) < labels.distinct
    notes = [
        *_label_notes(rule, unlisted),
        *(_patient_notes(rows, patient) if patient else _identifier_notes(rows, label)),
        *feature_notes,
    ]
    if not features:
        raise InputError(
            "\n".join([f"{place} has no column that can be a feature. Add some.", *feature_notes])
        )
    sex, age = (
        next(
            (n for n, f in features.items() if name_key(n) in keys and bool(f.codes) == coded), None
        )
        for keys, coded in ((("sex", "gender"), True), (("age",), False))
    )
    text = PREFACE + schema_text(Schema(rule, features, public, sex=sex, age=age, patient=patient))
    schema = parse_schema(text, "the drafted schema")
    for sheet in rows.sheets:
        notes += read_rows(sheet, schema, {}, labelled=False).wild_cells
    return Draft(text, notes + _refusals(rows.sheets, schema))


def _read(paths: Sequence[Path], site_column: str | None) -> _Rows:
    files = [file for path in paths for file in (files_in(path)[0] if path.is_dir() else [path])]
    sheets = [read_sheet(file) for file in files]
    if not site_column:
        return _Rows(sheets, np.repeat(np.arange(len(sheets)), [sheet.rows for sheet in sheets]))
    read = (read_sites(sheet, site_column) for sheet in sheets)
    sites = [pa.array(names).take(owners) for names, owners in read]
    return _Rows(sheets, ranks([pa.chunked_array(sites)]))


def _take(names: dict[str, str], name: str, role: str, place: str) -> str:
    """Removes a column from `names`, and returns its name as the file spells it."""
    if not name or name_key(name) not in names:
        hint = suggestion(name, names.values()) or f" Give --{role} one of its columns."
        raise InputError(f"{place} has no {role} column {name!r}.{hint}")
    return names.pop(name_key(name))


def _find_patient(rows: _Rows, names: list[str]) -> str | None:
    """The repeating identifier whose name most surely means a person, then the most varied."""
    candidates = []
    for name in names:
        if (rank := person_rank(name)) is not None and rows.is_identifier(name):
            people, given = rows.people(name)
            if (count := len(np.unique(people[given]))) < given.sum():
                candidates.append((rank, -count, name))
    return min(candidates)[2] if candidates else None


def _draft_features(
    rows: _Rows, names: list[str], people: Integers
) -> tuple[dict[str, Feature], list[str]]:
    features, notes = {}, []
    for name in names:
        if _ROW_NUMBER.fullmatch(name) or rows.is_identifier(name):
            notes.append(f"Left out {name}: it looks like an identifier.")
        elif isinstance(feature := draft_feature(rows.column(name, people)), str):
            notes.append(f"Left out {name}: {feature}.")
        else:
            features[name] = feature
            if gaps := ", ".join(map(spelled, feature.missing)):
                notes.append(f"Took {gaps} in {name} for a gap.")
            if feature.other:
                notes.append(
                    f"Pooled the values of {name} that fewer than {FEWEST_PEOPLE} people have."
                )
    return features, notes


def _label_notes(rule: Label, unlisted: bool) -> Iterator[str]:
    positive, negative = (", ".join(map(spelled, side)) for side in (rule.positive, rule.negative))
    yield f"The label is {rule.name}. Positive: {positive}. Negative: {negative}."
    if len(rule.negative) > 1:
        yield "If one of the negative values means unknown, remove its rows from the files."
    if unlisted:
        yield f"Values of {rule.name} that fewer than {FEWEST_PEOPLE} people have are not listed."


def _patient_notes(rows: _Rows, patient: str) -> Iterator[str]:
    yield f"Rows with the same {patient} are one patient. If that is wrong, use --patient."
    people, given = rows.people(patient)
    if len(np.unique(distinct_by_site(people, rows.sites)[given])) > len(np.unique(people[given])):
        yield recurring_note(patient)


def _identifier_notes(rows: _Rows, label: str) -> list[str]:
    repeating = [
        name
        for sheet, sites in zip(rows.sheets, rows.by_file(rows.sites), strict=True)
        for name in repeating_identifiers(sheet, sites, [label])
    ]
    return [unexplained_note(name) for name in dict.fromkeys(repeating)]


def _refusals(sheets: list[Sheet], schema: Schema) -> list[str]:
    """The first label or patient that training will refuse, which need not stop the draft."""
    try:
        for sheet in sheets:
            read_rows(sheet, schema, {})
            if schema.patient:
                read_patients(sheet, schema.patient)
    except InputError as error:
        return [f"Mend this before training: {error}"]
    return []
