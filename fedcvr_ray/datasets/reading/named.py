"""Columns that a setting names, and not the schema. None of them is ever a feature."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from fedcvr_ray.arrays import Doubles, Integers
from fedcvr_ray.datasets.reading.cells import check_decimal_marks, read_numbers
from fedcvr_ray.datasets.reading.identifiers import read_sites
from fedcvr_ray.datasets.reading.sheet import Sheet
from fedcvr_ray.datasets.schema import LARGEST, Schema, name_key
from fedcvr_ray.errors import InputError


@dataclass(frozen=True)
class Named:
    """The columns that any run of a study names, so that all its runs have the same features."""

    groups: tuple[str, ...] = ()
    scores: tuple[str, ...] = ()

    @property
    def keys(self) -> set[str]:
        return {name_key(name) for name in (*self.groups, *self.scores)}


NO_COLUMNS = Named()


@dataclass(frozen=True)
class SiteColumns:
    """One site's values. A column that its file lacks is left out."""

    groups: dict[str, str] = field(default_factory=dict)
    scores: dict[str, Doubles] = field(default_factory=dict)


def without_named(schema: Schema, named: Named) -> tuple[Schema, list[str]]:
    """The schema without the features that a setting names, and a warning for each."""
    taken = {name for key, name in schema.spellings if key in named.keys}
    if not taken:
        return schema, []
    if schema.label.name in taken:
        raise InputError(
            f"{schema.label.name} is the label, so it cannot be a score or group sites. "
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
    for name in _present(sheet, named.scores):
        values = _scores(sheet, name, schema)[np.argsort(owners, kind="stable")]
        parts = np.split(values, np.cumsum(np.bincount(owners))[:-1])
        for site, own in zip(sites, parts, strict=True):
            site.scores[name] = own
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
    return numbers.values
