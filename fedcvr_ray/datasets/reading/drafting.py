"""A first schema for a user's files, for them to read and correct."""

import re
import textwrap
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from functools import partial
from numbers import Real
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from fedcvr_ray.arrays import Doubles, Integers
from fedcvr_ray.datasets.reading.cells import Numbers, read_numbers
from fedcvr_ray.datasets.reading.checks import recurring_note, unexplained_note, unlabelled_note
from fedcvr_ray.datasets.reading.doubts import once_each
from fedcvr_ray.datasets.reading.drafted_columns import (
    Column,
    draft_category,
    draft_classes,
    draft_feature,
    draft_label,
    draft_number_label,
)
from fedcvr_ray.datasets.reading.files import files_in
from fedcvr_ray.datasets.reading.formats import Source, read_sheet
from fedcvr_ray.datasets.reading.giveaways import giveaway
from fedcvr_ray.datasets.reading.identifiers import (
    distinct_by_site,
    identifiers,
    looks_like_identifier,
    numbers_the_rows,
    person_rank,
    ranks,
    read_patients,
    read_sites,
    repeating_identifiers,
)
from fedcvr_ray.datasets.reading.label_cells import check_learnable, label_column
from fedcvr_ray.datasets.reading.rows import feature_numbers, read_rows
from fedcvr_ray.datasets.reading.schema_file import checked_schema
from fedcvr_ray.datasets.reading.sheet import Sheet
from fedcvr_ray.datasets.schema import (
    LABEL_KEYS,
    LARGEST,
    OTHER,
    Feature,
    Label,
    Schema,
    Value,
    name_key,
    spelled,
)
from fedcvr_ray.errors import InputError
from fedcvr_ray.measures import FEWEST_PEOPLE

LABEL_NAMES = ("label", "target", "outcome", "diagnosis", "class", "event", "y", "num")
# These four are matched against a name's key.
_SEX = re.compile(r"(patient|pt|biological)?(sex|gender)(code|atbirth|m|f|male|female)?")
_ONE_SEX = re.compile(r"(?:is|sex|gender)?(male|female)")
_AGE = re.compile(r"(patient|pt|baseline)?age((in)?(y|yrs?|years?)|\(y\w*\)|at\w+)?")
_FOLLOW_UP = re.compile(
    r"(t|time|tte|(fu|followup|surv|survival|os|pfs|dfs|rfs|event|censor(ing)?)"
    r"(time|duration|days|months|years)|followup|(time|days|months|years)"
    r"(to(event|death|lastfollowup|lastcontact)|offollowup|(in)?(days|months|years)))"
    r"(\(?(in)?(days|weeks|months|years)\)?)?"
)

PREFACE = """\
# Drafted by `fedcvr data schema`. Check the label and each feature; docs/data.md lists the keys.
# The centres, scales and codes came from the rows, so runs have a privacy guarantee only with
# `public = true`: your statement that these figures may be known to anyone.
"""


@dataclass(frozen=True)
class Draft:
    schema: Schema
    left_out: list[str]
    """A sentence for each reason, which names the columns that it applies to."""
    notes: list[str]
    """All that the user should know, `left_out` included."""

    @property
    def text(self) -> str:
        lines = [line for sentence in self.left_out for line in textwrap.wrap(sentence, 98)]
        return (
            PREFACE
            + str(self.schema)
            + "".join(f"\n# {line}" for line in lines)
            + "\n" * bool(lines)
        )


@dataclass(frozen=True)
class _Rows:
    """The rows of all files, one file after another."""

    sheets: list[Sheet]
    sites: Integers
    """A number for each row's site."""

    def cells(self, name: str) -> list[pa.ChunkedArray]:
        """Each file's column of this name. A file without it has an empty cell in each row."""
        return [
            sheet.columns[sheet.keys.index(name_key(name))]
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

    def numbers(
        self, name: str, read: Callable[[pa.ChunkedArray], Numbers], unreadable: float
    ) -> Doubles:
        parts = map(read, self.cells(name))
        return np.concatenate([np.where(p.unreadable, unreadable, p.values) for p in parts])

    def is_identifier(self, name: str) -> bool:
        return any(looks_like_identifier(name, cells) for cells in self.cells(name))


def draft_schema(
    sources: Sequence[Source],
    label: str | None = None,
    positive: Sequence[Value] = (),
    site_column: str | None = None,
    public: bool = False,
    patient: str | None = None,
    missing: Sequence[Value] = (),
    features: Sequence[str] = (),
    exclude: Sequence[str] = (),
    kind: str | None = None,
    time: str | None = None,
    horizon: float | None = None,
) -> Draft:
    """Only a wrong argument stops the draft. What training would refuse becomes a note."""
    kind = _checked_kind(kind, positive, time, horizon)
    expected = [*([label] if label else LABEL_NAMES), site_column, patient, time, *features]
    rows = _read(sources, site_column, {name_key(name) for name in expected if name})
    place = rows.sheets[0].place
    names: dict[str, str] = {}
    for sheet in rows.sheets:
        names |= {name_key(name): name for name in sheet.names if name_key(name) not in names}
    excluded = [_find(names, name, "exclude", place) for name in exclude]
    if patient is not None:
        patient = names.pop(name_key(_find(names, patient, "patient", place)))
    if site_column:
        names.pop(name_key(site_column), None)
    if time is not None:
        time = names.pop(name_key(_find(names, time, "time", place)))
    if label is None:
        usual = (names[key] for key in LABEL_NAMES if key in names)
        label = next(usual, next((name for name in reversed(names.values()) if name), ""))
    label = names.pop(name_key(_find(names, label, "label", place)))
    asked = list(dict.fromkeys(_find(names, name, "features", place) for name in features))
    others = [name for name in names.values() if name not in asked]
    if patient is None and (patient := _find_patient(rows, others)):
        others.remove(patient)

    people = np.arange(len(rows.sites)) if patient is None else rows.people(patient)[0]
    column = rows.column(label, people)
    if kind == "classes":
        rule = draft_classes(column, missing)
    elif kind == "number":
        rule = draft_number_label(column, missing)
    elif kind == "survival":
        event = draft_label(column, positive, missing)
        rule = replace(event, kind="survival", time=time, horizon=float(horizon or 0))
    else:
        rule = draft_label(column, positive, missing)
    labels = rows.numbers(label, lambda cells: label_column(cells, rule, ()).numbers, np.inf)
    candidates = [name for name in asked or others if name not in excluded]
    drafted, left_out, doubts = _draft_features(rows, candidates, people, rule, labels, bool(asked))
    schema = Schema(rule, drafted, public, sex=_sex(drafted), age=_age(drafted), patient=patient)
    notes = [
        *_label_notes(rule, labels),
        *(_patient_notes(rows, patient) if patient else _identifier_notes(rows, rule)),
        *left_out,
        *doubts,
        *_feature_notes(drafted),
        *_trial_notes(rows.sheets, schema, site_column),
        *["For a privacy guarantee, read the draft and set public = true."] * (not public),
    ]
    return Draft(schema, left_out, notes)


def _checked_kind(
    kind: str | None, positive: Sequence[Value], time: str | None, horizon: float | None
) -> str:
    timed = time is not None or horizon is not None
    kind = kind or ("survival" if timed else "binary")
    if kind not in LABEL_KEYS:
        raise InputError(f"There is no --kind {kind!r}. Use one of: {', '.join(LABEL_KEYS)}.")
    if timed and kind != "survival":
        raise InputError("--time and --horizon go with --kind survival. Leave them out, or use it.")
    if positive and "positive" not in LABEL_KEYS[kind]:
        raise InputError(f"--kind {kind} has no positive values. Leave --positive out.")
    if kind == "survival" and not (time and isinstance(horizon, Real) and 0 < horizon <= LARGEST):
        raise InputError(
            "A time to an event needs --time, the column with the time until the event or the last "
            "contact, and --horizon, the time above 0 by which risks are wanted, in the same unit."
        )
    return kind


def _read(sources: Sequence[Source], site_column: str | None, known: Collection[str]) -> _Rows:
    if not sources or not all(isinstance(source, Source) for source in sources):
        raise InputError("A schema is drafted from DataFrames, files or a folder. Give some.")
    sheets = []
    for source in sources:
        is_folder = not isinstance(source, pd.DataFrame) and Path(source).expanduser().is_dir()
        parts: Sequence[Source] = (
            files_in(Path(str(source)).expanduser())[0] if is_folder else [source]
        )
        sheets += [read_sheet(part, known) for part in parts]
    if not site_column:
        return _Rows(sheets, np.repeat(np.arange(len(sheets)), [sheet.rows for sheet in sheets]))
    return _Rows(sheets, ranks([identifiers(s.columns[s.find(site_column)]) for s in sheets]))


def _find(names: dict[str, str], name: str, flag: str, place: str) -> str:
    """A column's name as the file spells it."""
    if not name or name_key(name) not in names:
        close = get_close_matches(name_key(name), names, n=1)
        hint = f"Did you mean {names[close[0]]}?" if close else "Name one that has no other role."
        raise InputError(f"{place} has no column {name!r} for --{flag}. {hint}")
    return names[name_key(name)]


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
    rows: _Rows, names: list[str], people: Integers, rule: Label, labels: Doubles, asked: bool
) -> tuple[dict[str, Feature], list[str], list[str]]:
    """The features, what was left out, and doubts. If `asked` for, a suspect column is kept."""
    features, left_out, giveaways = {}, dict[str, str](), dict[str, str]()
    for name in names:
        if reason := _unusable_name(rows, name) or (None if asked else _identifies(rows, name)):
            left_out[name] = reason
        elif isinstance(feature := _draft_column(rows.column(name, people)), str):
            left_out[name] = feature
        else:
            read = partial(feature_numbers, feature=feature)
            values = rows.numbers(name, read, OTHER if feature.other else np.nan)
            how = giveaway(values, labels, rule.kind)
            if "positive" in LABEL_KEYS[rule.kind] and _is_follow_up(name, feature):
                how = "it looks like the length of follow-up, which is known only afterwards"
                how += " (for a time to an event, use --time and --horizon)" * (not rule.time)
            if how:
                giveaways[name] = how
            if asked or not how:
                features[name] = feature
    doubts = _by_reason("Kept as asked, although {}", giveaways) if asked else []
    if giveaways and not asked:
        left_out = giveaways | left_out
        doubts.append(
            "A column that gives the label away was probably recorded after the outcome, and "
            "others may have been too. Name those that are known beforehand with --features."
        )
    return features, _by_reason("Left out, since {}", left_out), doubts


def _is_follow_up(name: str, feature: Feature) -> bool:
    return feature.kind == "number" and bool(_FOLLOW_UP.fullmatch(name_key(name)))


def _unusable_name(rows: _Rows, name: str) -> str | None:
    if not name_key(name):
        return "it has no name"
    if any(sheet.keys.count(name_key(name)) > 1 for sheet in rows.sheets):
        return "two columns have this name"
    return None


def _identifies(rows: _Rows, name: str) -> str | None:
    if rows.is_identifier(name):
        return "it looks like an identifier"
    numbers = rows.numbers(name, lambda cells: read_numbers(cells, {}), np.inf)
    return "it only numbers the rows" if numbers_the_rows(name, numbers, rows.sites) else None


def _draft_column(column: Column) -> Feature | str:
    """Sex is coded, so that results can be given for each."""
    feature, key = draft_feature(column), name_key(column.name)
    if isinstance(feature, str):
        return feature
    if (named := _ONE_SEX.fullmatch(key)) and feature.codes == (0, 1):
        other = "female" if named[1] == "male" else "male"
        return replace(feature, codes={other: 0.0, named[1]: 1.0})
    if _SEX.fullmatch(key) and not feature.codes and len(column.common) <= 4:
        return draft_category(column) or feature
    return feature


def _sex(features: dict[str, Feature]) -> str | None:
    named = (n for n in features if _SEX.fullmatch(name_key(n)) or _ONE_SEX.fullmatch(name_key(n)))
    return next((name for name in named if features[name].codes), None)


def _age(features: dict[str, Feature]) -> str | None:
    named = (name for name in features if _AGE.fullmatch(name_key(name)))
    return next((name for name in named if not features[name].codes), None)


def _by_reason(opening: str, reasons: dict[str, str]) -> list[str]:
    return [
        f"{opening.format(reason)}: {_listed([n for n in reasons if reasons[n] == reason])}."
        for reason in dict.fromkeys(reasons.values())
    ]


def _listed(values: Sequence[Value]) -> str:
    """On one line and without control characters, since it may become a comment of the draft."""
    names = [spelled(value) or "(unnamed)" for value in values]
    return ", ".join(name if name.isprintable() else ascii(name) for name in names)


def _feature_notes(features: dict[str, Feature]) -> Iterator[str]:
    gaps = {name: _listed(feature.missing) for name, feature in features.items() if feature.missing}
    yield from _by_reason("Took {} for a gap in", gaps)
    if pooled := [name for name, feature in features.items() if feature.other]:
        yield f"Pooled the rare codes of: {_listed(pooled)}."


def _label_notes(rule: Label, labels: Doubles) -> Iterator[str]:
    """`labels` is infinite for a value that the rule does not list."""
    unknown = f" Unknown: {_listed(rule.missing)}." if rule.missing else ""
    positive, negative = _listed(rule.positive), _listed(rule.negative)
    if (rule.positive, rule.negative) == ((1,), (0,)):
        positive, negative = "1, yes or true", "0, no or false"
    meanings = {
        "binary": f". Positive: {positive}. Negative: {negative}.",
        "classes": f", with the classes {_listed(rule.codes)}.",
        "number": f", a number with centre {rule.centre:g} and scale {rule.scale:g}.",
        "survival": f", with its time in {rule.time} and a horizon of {rule.horizon or 0:g}. "
        f"An event: {positive}. Censored: {negative}.",
    }
    yield f"The label is {rule.name}{meanings[rule.kind]}{unknown}"
    if rule.codes and not rule.missing:
        yield "If one of these means that the outcome is unknown, name it with --missing."
    if len(rule.negative) > 1 and not rule.missing:
        yield "If a negative value means that the outcome is unknown, name it with --missing."
    if rule.kind != "number" and np.isinf(labels).any():
        yield f"Values of {rule.name} that fewer than {FEWEST_PEOPLE} people have are not listed."
    if unlabelled := int(np.isnan(labels).sum()):
        yield unlabelled_note(unlabelled, len(labels))


def _patient_notes(rows: _Rows, patient: str) -> Iterator[str]:
    yield f"Rows with the same {patient} are one patient. If that is wrong, use --patient."
    people, given = rows.people(patient)
    once_a_site = np.unique(distinct_by_site(people, rows.sites)[given], return_index=True)[1]
    sites_of_each = np.bincount(people[given][once_a_site])
    if recurring := int((sites_of_each > 1).sum()):
        yield recurring_note(patient, recurring, int((sites_of_each > 0).sum()))


def _identifier_notes(rows: _Rows, label: Label) -> list[str]:
    repeating = [
        name
        for sheet, sites in zip(rows.sheets, rows.by_file(rows.sites), strict=True)
        for name in repeating_identifiers(sheet, sites, [label.name, label.time or ""])
    ]
    return [unexplained_note(name) for name in dict.fromkeys(repeating)]


def _trial_notes(sheets: list[Sheet], schema: Schema, site_column: str | None) -> list[str]:
    """Reads the files as training will, and tells of odd cells or of the first refusal."""
    if not schema.features:
        return ["No column can be a feature yet. Add some to the draft, or to the files."]
    odd, labels = [], []
    try:
        checked_schema(schema, "the draft")
        for sheet in sheets:
            read = read_rows(sheet, schema, {})
            odd += read.odd_cells
            labels.append(read.labels)
            if schema.patient:
                read_patients(sheet, schema.patient)
            if site_column:
                read_sites(sheet, site_column)
        check_learnable(schema.label, np.concatenate(labels), ())
    except InputError as error:
        return [f"Mend this before training: {error}"]
    return once_each(odd)
