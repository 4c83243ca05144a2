"""The `sites` setting, in any of its forms, as a checked dataset."""

import sys
from collections.abc import Collection, Mapping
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
from fedcvr_ray.datasets.reading.checks import (
    near_misses,
    site_doubts,
    unit_mix_ups,
    unlabelled_note,
)
from fedcvr_ray.datasets.reading.doubts import Doubt, once_each
from fedcvr_ray.datasets.reading.files import files_in, unpacked
from fedcvr_ray.datasets.reading.formats import Source, read_sheet
from fedcvr_ray.datasets.reading.identifiers import (
    MAX_SITES,
    distinct_by_site,
    ranks,
    read_patients,
    read_sites,
    repeating_identifiers,
)
from fedcvr_ray.datasets.reading.label_cells import check_learnable
from fedcvr_ray.datasets.reading.named import (
    NO_COLUMNS,
    Named,
    SiteColumns,
    by_patient,
    read_named,
    without_named,
)
from fedcvr_ray.datasets.reading.rows import Reading, read_rows
from fedcvr_ray.datasets.reading.schema_file import BUNDLED, SchemaSource, load_schema, parse_schema
from fedcvr_ray.datasets.reading.sheet import Sheet
from fedcvr_ray.datasets.schema import Schema, name_key, schema_text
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
    doubts: list[Doubt]
    named: list[SiteColumns]


def load_dataset(
    sites: Source | Mapping[str, Any] = "cardio5",
    schema: SchemaSource | None = None,
    site_column: str | None = None,
    heterogeneity: float | None = None,
    named: Named = NO_COLUMNS,
) -> Dataset:
    """No `schema` means the data set's own. `heterogeneity` is for the synthetic sites."""
    built_in = sites if isinstance(sites, str) and sites in BUILT_IN_SITES else None
    if schema is None:
        schema = "ist" if built_in == "ist" else "cardio"
    if built_in in ("flamby", "synthetic") and schema != "cardio":
        raise InputError(f'sites = "{built_in}" brings its own schema. Unset schema.')
    if site_column is not None and (built_in or isinstance(sites, Mapping) or _is_folder(sites)):
        raise InputError("site_column divides one file into sites. Give one file, or unset it.")
    as_bundled = built_in in ("flamby", "synthetic") or (built_in == "cardio5" and not named.keys)
    if built_in and as_bundled and schema == "cardio":
        return _built_in(built_in, 1.0 if heterogeneity is None else heterogeneity)
    described, warnings = without_named(load_schema(schema), named)
    if built_in == "ist":
        dataset = _stroke_trial(schema_text(described), named)
    elif built_in:
        dataset = _from_table(dict.fromkeys(CREDITS, "bundled"), described, named)
    elif isinstance(sites, Mapping):
        dataset = _from_table(sites, described, named)
    else:
        dataset = _from_source(sites, described, site_column, named)
    return replace(dataset, warnings=warnings + dataset.warnings) if warnings else dataset


@lru_cache(maxsize=8)
def _built_in(name: str, heterogeneity: float) -> Dataset:
    """Kept, since reading them again would be a twentieth of each call of `run`."""
    if name == "synthetic":
        return synthetic_dataset(heterogeneity)
    names = UCI_SITES if name == "flamby" else CREDITS
    dataset = _from_table(dict.fromkeys(names, "bundled"), load_schema("cardio"), NO_COLUMNS)
    return as_flamby(dataset) if name == "flamby" else dataset


@lru_cache(maxsize=4)
def _stroke_trial(schema_toml: str, named: Named) -> Dataset:
    """Its rows are public, so those without a label are simply not part of it."""
    whole = _divide(
        BUNDLED / "ist.csv.gz", parse_schema(schema_toml), "HOSPNUM", named, bundled=True
    )
    kept = tuple(replace(site, unlabelled=None) for site in whole.sites if len(site.labels))
    return Dataset(
        whole.schema, kept, public=True, credits=[IST_CREDIT], removed_rows=whole.unlabelled[0]
    )


def read_for_prediction(
    path: Source, schema: SchemaSource, units: Mapping[str, str] | None = None
) -> tuple[Floats, Integers]:
    """The raw values of rows that need no label, for `Scaler.apply`, and their positions."""
    schema = load_schema(schema)
    sheet = read_sheet(path, dict(schema.spellings))
    read = read_rows(sheet, schema, units or {}, labelled=False)
    if doubts := near_misses(read.absent, read.ignored, schema):
        raise InputError(f"{sheet.place}: {doubts[0]} If not, remove the column.")
    for name, _, doubt in unit_mix_ups(read.values, schema):
        if name not in (units or {}):
            raise InputError(f"{sheet.place}: {doubt} Convert them to the schema's unit.")
    for warning in once_each(read.odd_cells):
        print(f"Warning: {warning}", file=sys.stderr)
    return read.values, sheet.positions


def _is_folder(source: object) -> bool:
    return isinstance(source, str | Path) and Path(source).expanduser().is_dir()


def _from_source(source: Source, schema: Schema, site_column: str | None, named: Named) -> Dataset:
    if not isinstance(source, Source) or (isinstance(source, str) and not source):
        raise InputError("sites must be a name, a path, a DataFrame or a table of sites.")
    if not isinstance(source, pd.DataFrame):
        source = Path(source).expanduser()
        if source.is_dir():
            return _from_folder(source, schema, named)
        if not source.exists():
            names = ", ".join(BUILT_IN_SITES)
            hint = suggestion(str(source), BUILT_IN_SITES) or f" Give a path, or {names}."
            raise InputError(f"sites: there is no file or folder {source}.{hint}")
    if site_column is None:
        name = unpacked(source).stem if isinstance(source, Path) else "site"
        return _from_table({name: source}, schema, named)
    return _divide(source, schema, site_column, named)


def _from_folder(folder: Path, schema: Schema, named: Named) -> Dataset:
    paths, others = files_in(folder)
    table: dict[str, Path] = {}
    for path in paths:
        if table.setdefault(name := unpacked(path).stem, path) != path:
            raise InputError(
                f"{table[name]} and {path.name} would both be the site {name}. "
                "Remove or rename one."
            )
    dataset = _from_table(table, schema, named)
    text = "it was not read. If it is a site, save it as .csv."
    unread = once_each(Doubt("unread", str(path), text) for path in others)
    return replace(dataset, warnings=unread + dataset.warnings)


def _from_table(table: Mapping[str, Any], schema: Schema, named: Named) -> Dataset:
    if not 0 < len(table) <= MAX_SITES:
        raise InputError(f"sites names {len(table):,} sites. Give 1 to {MAX_SITES:,}.")
    sites, files, bundled = [], [], []
    for key, entry in table.items():
        name = str(key)
        is_bundled = isinstance(entry, str) and entry == "bundled"
        if is_bundled:
            source, units = _bundled_path(name), dict[str, str]()
            bundled.append(name)
        else:
            source, units = _own_source(name, entry)
        sheet = read_sheet(source, dict(schema.spellings), f"the DataFrame of {name}")
        files.append(_read_file(sheet, schema, units, np.zeros(sheet.rows, np.int64), named))
        read = files[-1].read
        site = make_site(name, read.values, read.labels, schema, read.absent, read.ignored)
        sites.append(replace(site, positions=sheet.positions))
    credits = list(dict.fromkeys(CREDITS[name] for name in bundled))
    dataset = _assemble(schema, sites, files, bundled)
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


def _divide(
    source: Source, schema: Schema, site_column: str, named: Named, bundled: bool = False
) -> Dataset:
    """One site for each value of a column, in alphabetical order, like the files of a folder."""
    if name_key(site_column) in dict(schema.spellings):
        raise InputError(f"site_column = {site_column!r} is in the schema too. Remove it there.")
    sheet = read_sheet(source, {*dict(schema.spellings), name_key(site_column)})
    names, owners = read_sites(sheet, site_column)
    file = _read_file(sheet, schema, {}, owners, named, site_column)
    read, order = file.read, np.argsort(owners, kind="stable")
    ignored = tuple(name for name in read.ignored if name_key(name) != name_key(site_column))
    # All rows are scaled in one call, since a call for each of hundreds of sites is slow.
    whole = make_site("", read.values[order], read.labels[order], schema, read.absent, ignored)
    whole = replace(whole, positions=sheet.positions[order])
    bounds = pairwise([0, *np.cumsum(np.bincount(owners))])
    sites = [
        replace(whole.only(slice(start, end)), name=name)
        for name, (start, end) in zip(names, bounds, strict=True)
    ]
    if file.patients is not None:
        file = replace(file, patients=file.patients.take(order))
    return _assemble(schema, sites, [file], names if bundled else ())


def _read_file(
    sheet: Sheet,
    schema: Schema,
    units: Mapping[str, str],
    owners: Integers,
    named: Named,
    *explained: str,
) -> _File:
    """`owners` numbers each row's site. The `explained` columns do not identify a person."""
    read = read_rows(sheet, schema, units)
    doubts = list(read.odd_cells)
    if sheet.title_rows:
        text = f"the first {sheet.title_rows} row(s) were taken for a title."
        doubts.append(Doubt("title", sheet.place, text))
    columns = read_named(sheet, named, owners, schema)
    if schema.patient:
        patients = read_patients(sheet, schema.patient, schema.missing)
        return _File(read, patients, None, doubts, columns)
    explained += (*schema.not_patient, schema.label.name, *schema.label.other_names)
    explained += (schema.label.time,) if schema.label.time else ()
    repeating = repeating_identifiers(sheet, owners, explained, schema.missing)
    return _File(read, None, next(repeating, None), doubts, columns)


def _assemble(
    schema: Schema, sites: list[Site], files: list[_File], bundled: Collection[str]
) -> Dataset:
    """Adds what depends on all sites together. The files' rows are in the order of the sites'."""
    labels = np.concatenate([site.labels for site in sites])
    held = sorted({value for file in files for value in file.read.only_class})
    check_learnable(schema.label, labels, held)
    unlabelled = np.count_nonzero(np.isnan(labels))

    if columns := [file.patients for file in files if file.patients is not None]:
        sizes = [len(site.labels) for site in sites]
        patients = ranks(columns)
        if schema.patient_per_site:
            patients = distinct_by_site(patients, np.repeat(np.arange(len(sites)), sizes))
        parts = np.split(patients, np.cumsum(sizes)[:-1])
        sites = [replace(site, patients=part) for site, part in zip(sites, parts, strict=True)]
    named = (columns for file in files for columns in file.named)
    sites = [
        replace(site, **vars(own)) if any(vars(own).values()) else site
        for site, own in zip(sites, named, strict=True)
    ]
    sites = [site.labelled() for site in by_patient(sites)]
    doubts = [doubt for file in files for doubt in file.doubts]
    doubts += [d for site in sites if site.name not in bundled for d in site_doubts(site, schema)]
    return Dataset(
        schema,
        tuple(sites),
        warnings=[unlabelled_note(int(unlabelled), len(labels))] * bool(unlabelled)
        + once_each(doubts),
        repeating_identifier=next(filter(None, (file.repeating for file in files)), None),
    )
