"""Columns that a setting names, and not the schema. None of them is ever a feature."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fedcvr_ray.arrays import Doubles, Integers
from fedcvr_ray.datasets.reading.cells import check_decimal_marks, read_numbers
from fedcvr_ray.datasets.reading.identifiers import read_sites
from fedcvr_ray.datasets.reading.sheet import Sheet
from fedcvr_ray.datasets.schema import LARGEST, Schema, name_key
from fedcvr_ray.datasets.sites import Site
from fedcvr_ray.errors import InputError


@dataclass(frozen=True)
class Named:
    """The columns that any run of a study names, so that all its runs have the same features."""

    groups: tuple[str, ...] = ()
    scores: tuple[str, ...] = ()
    splits: tuple[str, ...] = ()

    @property
    def keys(self) -> set[str]:
        return {name_key(name) for name in (*self.groups, *self.scores, *self.splits)}


NO_COLUMNS = Named()


@dataclass(frozen=True)
class SiteColumns:
    """One site's values. A column that its file lacks is left out."""

    groups: dict[str, str] = field(default_factory=dict)
    scores: dict[str, Doubles] = field(default_factory=dict)
    tested: dict[str, NDArray[np.bool_]] = field(default_factory=dict)
    """By row, until `by_patient` has been applied."""


def without_named(schema: Schema, named: Named) -> tuple[Schema, list[str]]:
    """The schema without the features that a setting names, and a warning for each."""
    taken = {name for key, name in schema.spellings if key in named.keys}
    if not taken:
        return schema, []
    if schema.label.name in taken:
        raise InputError(
            f"{schema.label.name} is the label, so it cannot be a score, a group or a split. "
            "Name another column."
        )
    features = {
        name: replace(feature, stand_in=None) if feature.stand_in in taken else feature
        for name, feature in schema.features.items()
        if name not in taken
    }
    if not features:
        raise InputError(
            f"{', '.join(sorted(taken))}: a column that a setting names is never a feature, and "
            "the schema has no other. Add features to it."
        )
    sex, age = (name if name in features else None for name in (schema.sex, schema.age))
    warnings = [
        f"a setting names {name}, so no run uses it as a feature." for name in sorted(taken)
    ]
    return replace(schema, features=features, sex=sex, age=age), warnings


def read_named(sheet: Sheet, named: Named, owners: Integers, schema: Schema) -> list[SiteColumns]:
    """The values of each site. `owners` numbers each row's site."""
    sites = [SiteColumns() for _ in range(owners.max() + 1)]
    for name in _present(sheet, named.groups):
        for site, group in zip(sites, _groups(sheet, name, owners), strict=True):
            site.groups[name] = group

    def by_site(values: NDArray[Any]) -> Iterator[tuple[SiteColumns, NDArray[Any]]]:
        ends = np.cumsum(np.bincount(owners))[:-1]
        return zip(sites, np.split(values[np.argsort(owners, kind="stable")], ends), strict=True)

    for name in _present(sheet, named.scores):
        for site, own in by_site(_scores(sheet, name, schema)):
            site.scores[name] = own
    for name in _present(sheet, named.splits):
        for site, own in by_site(_tested(sheet, name)):
            site.tested[name] = own
    return sites


def by_patient(sites: list[Site]) -> list[Site]:
    """The sites with `tested` by place on the roster. They must still have all their rows."""
    for name in {name for site in sites if site.patients is not None for name in site.tested}:
        having = [site for site in sites if name in site.tested]
        patients = np.concatenate([np.asarray(site.patients) for site in having])
        tested = np.concatenate([site.tested[name] for site in having])
        if both := len(np.intersect1d(patients[tested], patients[~tested])):
            raise InputError(
                f"split_column = {name!r} puts {both:,} patient(s) in both train and test. Give "
                "all of a patient's rows the same value."
            )
        for site in having:
            firsts = np.unique(np.asarray(site.patients), return_index=True)[1]
            site.tested[name] = site.tested[name][firsts]
    return sites


def _present(sheet: Sheet, names: tuple[str, ...]) -> Iterator[str]:
    """A study may name a column for only one of its data sets."""
    return (name for name in names if name_key(name) in sheet.keys)


def _groups(sheet: Sheet, name: str, owners: Integers) -> list[str]:
    groups, of_row = read_sites(sheet, name, "group")
    of_site = of_row[np.unique(owners, return_index=True)[1]]
    if (differs := of_row != of_site[owners]).any():
        row = int(differs.argmax())
        raise sheet.cell_error(
            row,
            sheet.find(name),
            f"{groups[of_row[row]]!r}, but an earlier row of this site has "
            f"{groups[of_site[owners[row]]]!r}. holdout_by needs one value for each site.",
        )
    return [groups[group] for group in of_site]


def _tested(sheet: Sheet, name: str) -> NDArray[np.bool_]:
    position = sheet.find(name)
    cells = sheet.columns[position].cast(pa.string()).fill_null("")
    words = pc.utf8_lower(pc.utf8_trim_whitespace(cells))
    sides = pc.index_in(words, pa.array(["train", "training", "test", "testing"]))
    if sides.null_count:
        row = int(sides.is_null().to_numpy().argmax())
        raise sheet.cell_error(
            row,
            position,
            f"{cells[row].as_py()!r} is neither train nor test. Give every row one of the two. A "
            "search sets its own validation rows aside.",
        )
    tested: NDArray[np.bool_] = sides.to_numpy() >= 2
    return tested


def _scores(sheet: Sheet, name: str, schema: Schema) -> Doubles:
    position = sheet.find(name)
    numbers = read_numbers(sheet.columns[position], {}, schema.missing)
    check_decimal_marks(sheet, [position] * numbers.decimal_commas, [position])
    if (faulty := numbers.unreadable | (abs(numbers.values) > LARGEST)).any():
        row = int(faulty.argmax())
        raise sheet.cell_error(
            row,
            position,
            f"{sheet.columns[position][row].as_py()!r} is not a number. Give a risk from 0 to 1, "
            "a number of points, or an empty cell.",
        )
    values = numbers.values
    outside, inside = (values < 0) | (values > 1), (values > 0) & (values < 1)
    # Taken for points, risks with a code such as -9 among them would rank quite wrongly.
    if 0 < len(np.unique(values[outside])) <= 2 < len(np.unique(values[inside])) / 2:
        row = int(outside.argmax())
        fault = (
            f"{values[row]:g} is not a risk from 0 to 1, as the others are. Empty the cell or, if "
            "it means unknown, list it in the schema's `missing`."
        )
        raise sheet.cell_error(row, position, fault)
    return values
