"""The `sites` setting, in any of its forms, as a checked dataset."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from fedcvr_ray.arrays import Floats, Integers
from fedcvr_ray.datasets.flamby import as_flamby
from fedcvr_ray.datasets.reading.checks import near_misses, site_warnings, unit_mix_ups
from fedcvr_ray.datasets.reading.files import files_in
from fedcvr_ray.datasets.reading.formats import Source, read_sheet
from fedcvr_ray.datasets.reading.identifiers import (
    MAX_SITES,
    distinct_by_site,
    ranks,
    read_patients,
    read_sites,
    repeating_identifiers,
)
from fedcvr_ray.datasets.reading.rows import Reading, one_class_error, read_rows
from fedcvr_ray.datasets.reading.schema_file import BUNDLED, load_schema, parse_schema, schema_text
from fedcvr_ray.datasets.reading.sheet import Sheet
from fedcvr_ray.datasets.schema import Schema, name_key
from fedcvr_ray.datasets.sites import Dataset, Site, make_site
from fedcvr_ray.datasets.synthetic_sites import synthetic_dataset
from fedcvr_ray.errors import InputError, suggestion
from fedcvr_ray.settings import BUILT_IN_SITES

UCI_SITES = ("cleveland", "hungarian", "switzerland", "long_beach_va")
CREDITS = {
    "framingham": "Framingham Heart Study (NHLBI), an anonymised teaching extract that supports "
    "no clinical conclusion."
} | dict.fromkeys(
    UCI_SITES,
    "UCI Heart Disease (doi 10.24432/C52P4X, CC BY 4.0), collected by Andras Janosi, "
    "William Steinbrunn, Matthias Pfisterer and Robert Detrano.",
)
IST_CREDIT = (
    "International Stroke Trial database, version 2 (Sandercock, Niewada and Członkowska, 2011; "
    "University of Edinburgh; doi 10.7488/ds/104; Open Data Commons Attribution licence)."
)


@dataclass(frozen=True)
class _File:
    """What is kept of one file or DataFrame until all of them have been read."""

    read: Reading
    patients: pa.ChunkedArray | None
    repeating: str | None
    warnings: list[str]


def load_dataset(
    sites: Source | Mapping[str, Any] = "cardio5",
    schema: str | Path | Schema | None = None,
    site_column: str | None = None,
    heterogeneity: float | None = None,
) -> Dataset:
    """No `schema` means the data set's own. `heterogeneity` is for the synthetic sites."""
    built_in = sites if isinstance(sites, str) and sites in BUILT_IN_SITES else None
    if schema is None:
        schema = "ist" if built_in == "ist" else "cardio"
    if built_in in ("flamby", "synthetic") and schema != "cardio":
        raise InputError(f'sites = "{built_in}" brings its own schema. Unset schema.')
    if site_column is not None and (built_in or isinstance(sites, Mapping) or _is_folder(sites)):
        raise InputError("site_column divides one file into sites. Give one file, or unset it.")
    if built_in == "ist":
        return _stroke_trial(schema_text(load_schema(schema)))
    if built_in and schema == "cardio":
        return _built_in(built_in, 1.0 if heterogeneity is None else heterogeneity)
    described = load_schema(schema)
    if built_in:
        return _from_table(dict.fromkeys(CREDITS, "bundled"), described)
    if isinstance(sites, Mapping):
        return _from_table(sites, described)
    return _from_source(sites, described, site_column)


@lru_cache(maxsize=8)
def _built_in(name: str, heterogeneity: float) -> Dataset:
    """Kept, since reading them again would be a twentieth of each call of `run`."""
    if name == "synthetic":
        return synthetic_dataset(heterogeneity)
    names = UCI_SITES if name == "flamby" else CREDITS
    dataset = _from_table(dict.fromkeys(names, "bundled"), load_schema("cardio"))
    return as_flamby(dataset) if name == "flamby" else dataset


@lru_cache(maxsize=4)
def _stroke_trial(schema_toml: str) -> Dataset:
    """Its rows are public, so those without a label are simply not part of it."""
    whole = _divide(BUNDLED / "ist.csv.gz", parse_schema(schema_toml), "HOSPNUM")
    sites = [site.only(~np.isnan(site.labels)) for site in whole.sites]
    kept = tuple(site for site in sites if len(site.labels))
    return Dataset(whole.schema, kept, public=True, credits=[IST_CREDIT])


def read_for_prediction(
    path: Source, schema: str | Path | Schema, units: Mapping[str, str] | None = None
) -> Floats:
    """The raw values of rows that need no label, for `Scaler.apply`."""
    schema = load_schema(schema)
    sheet = read_sheet(path, dict(schema.spellings))
    read = read_rows(sheet, schema, units or {}, labelled=False)
    if doubts := near_misses(read.absent, read.ignored):
        raise InputError(f"{sheet.place}: {doubts[0]} If not, remove the column.")
    for name, _, doubt in unit_mix_ups(read.values, schema):
        if name not in (units or {}):
            raise InputError(f"{sheet.place}: {doubt} Convert them to the schema's unit.")
    return read.values


def _is_folder(source: object) -> bool:
    return isinstance(source, str | Path) and Path(source).expanduser().is_dir()


def _from_source(source: Source, schema: Schema, site_column: str | None) -> Dataset:
    if not isinstance(source, Source) or (isinstance(source, str) and not source):
        raise InputError("sites must be a name, a path, a DataFrame or a table of sites.")
    if not isinstance(source, pd.DataFrame):
        source = Path(source).expanduser()
        if source.is_dir():
            return _from_folder(source, schema)
        if not source.exists():
            names = ", ".join(BUILT_IN_SITES)
            hint = suggestion(str(source), BUILT_IN_SITES) or f" Give a path, or {names}."
            raise InputError(f"sites: there is no file or folder {source}.{hint}")
    if site_column is None:
        return _from_table({source.stem if isinstance(source, Path) else "site": source}, schema)
    return _divide(source, schema, site_column)


def _from_folder(folder: Path, schema: Schema) -> Dataset:
    paths, others = files_in(folder)
    table: dict[str, Path] = {}
    for path in paths:
        if table.setdefault(path.stem, path) != path:
            raise InputError(
                f"{table[path.stem]} and {path.name} would both be the site {path.stem}. "
                "Remove or rename one."
            )
    dataset = _from_table(table, schema)
    unread = [f"{path} was not read. If it is a site, save it as .csv." for path in others]
    return replace(dataset, warnings=unread + dataset.warnings)


def _from_table(table: Mapping[str, Any], schema: Schema) -> Dataset:
    if not 0 < len(table) <= MAX_SITES:
        raise InputError(f"sites names {len(table):,} sites. Give 1 to {MAX_SITES:,}.")
    sites, files, bundled, warnings = [], [], [], []
    for key, entry in table.items():
        name = str(key)
        is_bundled = isinstance(entry, str) and entry == "bundled"
        if is_bundled:
            source, units = _bundled_path(name), dict[str, str]()
            bundled.append(name)
        else:
            source, units = _own_source(name, entry)
        sheet = read_sheet(source, dict(schema.spellings), f"the DataFrame of {name}")
        files.append(_read_file(sheet, schema, units, np.zeros(sheet.rows, np.int64)))
        read = files[-1].read
        sites.append(make_site(name, read.values, read.labels, schema, read.absent, read.ignored))
        if not is_bundled:
            warnings += site_warnings(sites[-1], schema)
    credits = list(dict.fromkeys(CREDITS[name] for name in bundled))
    dataset = _assemble(schema, sites, files, warnings)
    return replace(dataset, public=len(bundled) == len(sites), credits=credits)


def _bundled_path(name: str) -> Source:
    if name not in CREDITS:
        hint = suggestion(name, CREDITS) or f" They are: {', '.join(CREDITS)}."
        raise InputError(f"sites.{name} is not one of the bundled sites.{hint}")
    return BUNDLED / f"{name}.csv"


def _own_source(name: str, entry: Any) -> tuple[Source, dict[str, str]]:
    entry = entry if isinstance(entry, Mapping) else {"path": entry}
    source, units = entry.get("path"), entry.get("units", {})
    if set(entry) - {"path", "units"} or not (
        isinstance(source, Source) and isinstance(units, Mapping)
    ):
        raise InputError(
            f'sites.{name} must be "bundled", a path, a DataFrame, or a table such as '
            '{path = "a.csv", units = {chol = "mmol/L"}}.'
        )
    return source, dict(units)


def _divide(source: Source, schema: Schema, site_column: str) -> Dataset:
    """One site for each value of a column, in alphabetical order, like the files of a folder."""
    if name_key(site_column) in dict(schema.spellings):
        raise InputError(f"site_column = {site_column!r} is in the schema too. Remove it there.")
    sheet = read_sheet(source, {*dict(schema.spellings), name_key(site_column)})
    names, owners = read_sites(sheet, site_column)
    file = _read_file(sheet, schema, {}, owners, site_column)
    read, order = file.read, np.argsort(owners, kind="stable")
    ignored = tuple(name for name in read.ignored if name_key(name) != name_key(site_column))
    # All rows are scaled in one call, since a call for each of hundreds of sites is slow.
    whole = make_site("", read.values[order], read.labels[order], schema, read.absent, ignored)
    bounds = pairwise([0, *np.cumsum(np.bincount(owners))])
    sites = [
        replace(whole.only(slice(start, end)), name=name)
        for name, (start, end) in zip(names, bounds, strict=True)
    ]
    if file.patients is not None:
        file = replace(file, patients=file.patients.take(order))
    warnings = [doubt for site in sites for doubt in site_warnings(site, schema)]
    return _assemble(schema, sites, [file], warnings)


def _read_file(
    sheet: Sheet, schema: Schema, units: Mapping[str, str], owners: Integers, *explained: str
) -> _File:
    """`owners` numbers each row's site. The `explained` columns do not identify a person."""
    read = read_rows(sheet, schema, units)
    warnings = list(read.wild_cells)
    if sheet.title_rows:
        warnings.append(
            f"{sheet.place}: the first {sheet.title_rows} row(s) were taken for a title."
        )
    if schema.patient:
        return _File(read, read_patients(sheet, schema.patient, schema.missing), None, warnings)
    explained += (*schema.not_patient, schema.label.name, *schema.label.other_names)
    repeating = repeating_identifiers(sheet, owners, explained, schema.missing)
    return _File(read, None, next(repeating, None), warnings)


def _assemble(
    schema: Schema, sites: list[Site], files: list[_File], warnings: list[str]
) -> Dataset:
    """Adds what depends on all sites together. The files' rows are in the order of the sites'."""
    first = sites[0].labels[0]
    if all((site.labels == first).all() for site in sites):
        held = sorted({value for file in files for value in file.read.only_class})
        raise one_class_error(schema, bool(first), held)
    if columns := [file.patients for file in files if file.patients is not None]:
        sizes = [len(site.labels) for site in sites]
        patients = ranks(columns)
        if schema.patient_per_site:
            patients = distinct_by_site(patients, np.repeat(np.arange(len(sites)), sizes))
        parts = np.split(patients, np.cumsum(sizes)[:-1])
        sites = [replace(site, patients=part) for site, part in zip(sites, parts, strict=True)]
    return Dataset(
        schema,
        tuple(sites),
        warnings=[warning for file in files for warning in file.warnings] + warnings,
        repeating_identifier=next(filter(None, (file.repeating for file in files)), None),
    )
