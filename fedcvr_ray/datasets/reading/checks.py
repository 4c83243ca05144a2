"""What was read from a site, and what looks wrong although the schema allows it."""

import re
from collections.abc import Iterator
from difflib import get_close_matches
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd

from fedcvr_ray.arrays import Floats
from fedcvr_ray.datasets.reading.doubts import Doubt
from fedcvr_ray.datasets.scaling import measurements
from fedcvr_ray.datasets.schema import Label, Schema, name_key, spelled
from fedcvr_ray.datasets.sites import Dataset, Site
from fedcvr_ray.measures import FEWEST_PEOPLE

SAMPLED_ROWS = 20_000
USUAL = 3
"""A usual value lies within this many scales of the schema's centre."""
NOTABLE_SHARE = 0.05
_SYNONYMS = ({"sex", "gender", "male", "female"},)


def site_summary(site: Site, schema: Schema) -> dict[str, Any]:
    """Of the labelled rows. `missing` counts the gaps that `fixed` preprocessing sees."""
    rows = len(site.labels)
    gaps = np.isnan(measurements(site.values, schema, "fixed")).sum(axis=0)
    hashes = pd.util.hash_pandas_object(pd.DataFrame(site.values, copy=False), index=False)
    return {
        "site": site.name,
        "rows": rows,
        "unlabelled_rows": site.unlabelled_rows,
        "patients": None if site.patients is None else site.roster.size,
        **_label_summary(site, schema.label),
        "missing": dict(zip(schema.features, gaps.tolist(), strict=True)),
        "absent": list(site.absent),
        "ignored": list(site.ignored),
        "duplicates": int(pd.DataFrame({"row": hashes, "label": site.labels}).duplicated().sum()),
        "warnings": [str(doubt) for doubt in site_doubts(site, schema)],
    }


def _label_summary(site: Site, label: Label) -> dict[str, Any]:
    labels, rows = site.labels, len(site.labels)
    if label.kind == "classes":
        counts = np.bincount(labels.astype(int), minlength=len(label.codes))
        return {"classes": dict(zip(map(spelled, label.codes), counts.tolist(), strict=True))}
    if label.kind == "number":
        return {"mean": label.centre + label.scale * labels.mean(dtype=float) if rows else None}
    positives = int(np.count_nonzero(labels > 0))
    if label.kind == "survival":
        followed = int(np.count_nonzero(labels == -np.float32(label.interval_ends[-1])))
        return {"events": positives, "censored": rows - positives - followed}
    return {"positives": positives, "prevalence": positives / rows if rows else None}


def patient_notes(dataset: Dataset) -> list[str]:
    """What stands between these rows and a guarantee for each person."""
    if dataset.repeating_identifier:
        return [unexplained_note(dataset.repeating_identifier)]
    if parts := [site.also_elsewhere for site in dataset.sites if site.also_elsewhere is not None]:
        everyone = np.unique(np.concatenate([site.roster.patients for site in dataset.sites]))
        recurring = np.unique(np.concatenate(parts))
        return [recurring_note(dataset.schema.patient or "", len(recurring), len(everyone))]
    return []


def unlabelled_note(unlabelled: int, rows: int) -> str:
    return f"Rows with no label are neither trained nor tested on: {unlabelled:,} of {rows:,}."


def unexplained_note(name: str) -> str:
    return (
        f"{name} looks like an identifier and repeats, so runs will have no guarantee until the "
        f'schema explains it. Set patient = "{name}" if it says which rows are one person, and '
        f'not_patient = ["{name}"] if not.'
    )


def recurring_note(name: str, recurring: int, everyone: int) -> str:
    return (
        f"{recurring:,} of the {everyone:,} values of {name} occur at several sites, and a person "
        "at two sites has no ε. If they are transfers, keep each at one site, as docs/data.md "
        "shows. Only if each site numbers its own patients, set patient_per_site = true in the "
        "schema."
    )


def site_doubts(site: Site, schema: Schema) -> list[Doubt]:
    if not len(site.labels):
        return [Doubt("no label", site.name, "no row has a label, so the site adds nothing.")]
    remedy = 'If so, set units = {{{} = "{}"}} for this site in the [sites] table.'
    doubts = [
        Doubt(f"{name} in {unit}", site.name, f"{text} {remedy.format(name, unit)}")
        for name, unit, text in unit_mix_ups(site.values, schema)
    ]
    doubts = doubts or list(_far_from_centre(site, schema))
    doubts += [
        Doubt(text, site.name, text) for text in near_misses(site.absent, site.ignored, schema)
    ]
    if text := _label_doubt(site, schema.label):
        doubts.append(Doubt(text, site.name, text))
    return doubts


def _label_doubt(site: Site, label: Label) -> str | None:
    if label.kind == "survival":
        text = "no row has an event, so the site has no concordance of its own."
        return None if site.strata.any() else text
    if label.kind == "number":
        far = len(site.labels) >= FEWEST_PEOPLE and abs(np.median(site.labels)) > 2 * USUAL
        return "most labels lie far from the label's centre. Check their unit and scale." * bool(
            far
        )
    if site.labels.min() == site.labels.max():
        return "every row has the same label, so the site has no AUC of its own."
    return None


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


def _far_from_centre(site: Site, schema: Schema) -> Iterator[Doubt]:
    for name, column in _unusual(site.values, schema):
        feature = schema.features[name]
        far = abs(np.median(column) - feature.centre) > 2 * USUAL * feature.scale
        if far and len(column) >= FEWEST_PEOPLE:
            yield Doubt(
                "far",
                f"{site.name}, column {name}",
                f"most values lie far from the schema's centre of {feature.centre:g}. Check their "
                "unit, and the schema's centre and scale.",
            )


def near_misses(absent: tuple[str, ...], unread: tuple[str, ...], schema: Schema) -> list[str]:
    """A sentence for each absent feature that has a name like that of an unread column."""
    likely = {
        name: _likely_match((name, *schema.features[name].other_names), unread) for name in absent
    }
    return [
        f"{name} is absent, and the column {match!r} is ignored. If they are the same, rename the "
        "column or add it to other_names in the schema."
        for name, match in likely.items()
        if match
    ]


@lru_cache(maxsize=1024)  # the sites of one file all have the same columns
def _likely_match(spellings: tuple[str, ...], unread: tuple[str, ...]) -> str | None:
    """A column whose name is a misspelling or synonym, or has a spelling as its start or a word."""
    keys = [name_key(spelling) for spelling in spellings]
    keys += sorted(word for words in _SYNONYMS if words & {*keys} for word in words)
    columns = {name_key(name): name for name in unread}
    for key in keys:
        close = get_close_matches(key, columns, n=1, cutoff=0.8)
        close += [
            other
            for other, name in columns.items()
            if len(key) > 2 and (other.startswith(key) or key in re.split(r"[\W_]", name.lower()))
        ]
        if close:
            return columns[close[0]]
    return None
