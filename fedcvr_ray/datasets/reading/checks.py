"""What was read from a site, and what looks wrong although the schema allows it."""

from collections.abc import Iterator
from difflib import get_close_matches
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd

from fedcvr_ray.arrays import Floats
from fedcvr_ray.datasets.scaling import measurements
from fedcvr_ray.datasets.schema import Schema, name_key
from fedcvr_ray.datasets.sites import Dataset, Site

SAMPLED_ROWS = 20_000
USUAL = 3
"""A usual value lies within this many scales of the schema's centre."""
NOTABLE_SHARE = 0.05


def site_summary(site: Site, schema: Schema) -> dict[str, Any]:
    """`missing` counts the gaps that `fixed` preprocessing sees, by feature."""
    gaps = np.isnan(measurements(site.values, schema, "fixed")).sum(axis=0)
    hashes = pd.util.hash_pandas_object(pd.DataFrame(site.values, copy=False), index=False)
    return {
        "site": site.name,
        "rows": len(site.labels),
        "patients": None if site.patients is None else len(np.unique(site.patients)),
        "positives": int(np.count_nonzero(site.labels)),
        "prevalence": np.count_nonzero(site.labels) / len(site.labels),
        "missing": dict(zip(schema.features, gaps.tolist(), strict=True)),
        "absent": list(site.absent),
        "ignored": list(site.ignored),
        "duplicates": int(pd.DataFrame({"row": hashes, "label": site.labels}).duplicated().sum()),
        "warnings": site_warnings(site, schema),
    }


def patient_notes(dataset: Dataset) -> list[str]:
    """What stands between these rows and a guarantee for each person."""
    if dataset.repeating_identifier:
        return [unexplained_note(dataset.repeating_identifier)]
    people = [np.unique(site.patients) for site in dataset.sites if site.patients is not None]
    if people and np.bincount(np.concatenate(people)).max() > 1:
        return [recurring_note(dataset.schema.patient or "")]
    return []


def unexplained_note(name: str) -> str:
    return (
        f"{name} looks like an identifier and repeats, so runs will have no guarantee until the "
        f'schema explains it. Set patient = "{name}" if it says which rows are one person, and '
        f'not_patient = ["{name}"] if not.'
    )


def recurring_note(name: str) -> str:
    return (
        f"Some values of {name} occur at several sites, and a person at two sites has no ε. If "
        "each site numbers its own patients, set patient_per_site = true in the schema."
    )


def site_warnings(site: Site, schema: Schema) -> list[str]:
    doubts = [
        f'{doubt} If so, set units = {{{name} = "{unit}"}} for this site in the [sites] table.'
        for name, unit, doubt in unit_mix_ups(site.values, schema)
    ]
    doubts += _far_from_centre(site.values, schema) if not doubts else []
    doubts += near_misses(site.absent, site.ignored)
    if site.labels.min() == site.labels.max():
        doubts.append("every row has the same label, so the site has no AUC of its own.")
    return [f"{site.name}: {doubt}" for doubt in doubts]


def unit_mix_ups(values: Floats, schema: Schema) -> Iterator[tuple[str, str, str]]:
    """Each feature whose odd values are usual ones in another unit, that unit, and a sentence."""
    for name, column in _unusual(values, schema):
        feature = schema.features[name]
        odd = column[abs(column - feature.centre) > USUAL * feature.scale]
        explained = {
            unit: np.count_nonzero(abs(odd * factor - feature.centre) <= USUAL * feature.scale)
            for unit, factor in feature.units.items()
        }
        unit = max(explained, key=explained.__getitem__, default="")
        if unit and (share := explained[unit] / len(column)) >= NOTABLE_SHARE:
            yield name, unit, f"{share:.0%} of the {name} values look like {unit}."


def _unusual(values: Floats, schema: Schema) -> Iterator[tuple[str, Floats]]:
    """Each number of which a notable share is not usual, with a sample that ignores `limits`."""
    features = list(schema.features.items())
    sample = values[:: 1 + len(values) // SAMPLED_ROWS, : len(features)]
    centre, scale = np.array([(one.centre, one.scale) for _, one in features], np.float32).T
    odd = (abs(sample - centre) > USUAL * scale).sum(axis=0)
    measured_rows = (~np.isnan(sample)).sum(axis=0)
    for position in np.flatnonzero(odd >= NOTABLE_SHARE * measured_rows):
        (name, feature), column = features[position], sample[:, position]
        measured = column[~np.isnan(column)]
        for marker in feature.not_measured:
            measured = measured[measured != np.float32(marker)]
        if feature.kind == "number" and len(measured):
            yield name, measured


def _far_from_centre(values: Floats, schema: Schema) -> Iterator[str]:
    for name, column in _unusual(values, schema):
        feature = schema.features[name]
        if abs(np.median(column) - feature.centre) > 2 * USUAL * feature.scale:
            yield (
                f"most {name} values lie far from the schema's centre of {feature.centre:g}. "
                "Check their unit, and the schema's centre and scale."
            )


@lru_cache(maxsize=1)  # the sites of one file all have the same columns
def near_misses(absent: tuple[str, ...], unread: tuple[str, ...]) -> tuple[str, ...]:
    """A sentence for each absent feature whose name is like that of an unread column."""
    ignored = {name_key(name): name for name in unread}
    doubts = []
    for name in absent:
        key = name_key(name)
        close = get_close_matches(key, ignored, n=1, cutoff=0.8)
        close += [other for other in ignored if len(key) > 2 and other.startswith(key)]
        if close:
            doubts.append(
                f"{name} is absent, and the column {ignored[close[0]]!r} is ignored. If they are "
                "the same, rename the column or add it to other_names in the schema."
            )
    return tuple(doubts)
