"""A run's real rows as model inputs: each site's training rows, and those held out."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from fedcvr_ray.arrays import Floats, Integers
from fedcvr_ray.datasets import splits
from fedcvr_ray.datasets.members import is_held_out
from fedcvr_ray.datasets.scaling import Scaler, fitted_scaler, fixed_scaler, measurements
from fedcvr_ray.datasets.schema import Schema
from fedcvr_ray.datasets.sites import Dataset, Site
from fedcvr_ray.settings import Settings

Subgroups = dict[tuple[str, str], NDArray[np.bool_]]


@dataclass(frozen=True)
class HeldOut:
    """Site `i` owns the rows `bounds[i]:bounds[i + 1]`. A site with none is not listed."""

    features: Floats
    labels: Floats
    sites: tuple[str, ...]
    bounds: Integers
    subgroups: Subgroups
    patients: Integers | None = None
    """A number for each row's patient. None if each row is a person."""


def scaling_rows(site: Site, settings: Settings, validating: bool) -> Integers:
    """A site that does not train, such as the `holdout` site, is scaled by all its rows."""
    training = splits.split_site(site, settings, validating).training
    return training if len(training) else np.arange(len(site.labels))


def site_scaler(site: Site, schema: Schema, settings: Settings, validating: bool) -> Scaler:
    if settings.preprocessing == "fixed" or not len(site.labels):
        return fixed_scaler(schema)
    rows = site.values[scaling_rows(site, settings, validating)]
    return fitted_scaler(rows, schema, like_flamby=settings.preprocessing == "flamby")


def site_training_rows(
    site: Site, schema: Schema, settings: Settings, validating: bool
) -> tuple[Floats, Floats]:
    """Features and labels. The `holdout` site has none."""
    rows = splits.split_site(site, settings, validating).training
    return _inputs(site, rows, schema, settings, validating), site.labels[rows]


def held_out_rows(
    dataset: Dataset, settings: Settings, validating: bool
) -> list[tuple[Site, Integers]]:
    """Each site that has held-out rows, with their positions."""
    sites = dataset.sites
    if settings.holdout is not None:
        sites = tuple(site for site in sites if is_held_out(site, settings) != validating)
    parts = [(site, splits.split_site(site, settings, validating).held_out) for site in sites]
    return [(site, rows) for site, rows in parts if len(rows)]


def held_out(dataset: Dataset, settings: Settings, validating: bool) -> HeldOut:
    schema, parts = dataset.schema, held_out_rows(dataset, settings, validating)
    patients = [site.patients[rows] for site, rows in parts if site.patients is not None]
    return HeldOut(
        np.concatenate([_inputs(site, rows, schema, settings, validating) for site, rows in parts]),
        np.concatenate([site.labels[rows] for site, rows in parts]),
        tuple(site.name for site, _ in parts),
        np.cumsum([0, *(len(rows) for _, rows in parts)]),
        _subgroups(np.concatenate([site.values[rows] for site, rows in parts]), schema),
        np.concatenate(patients) if patients else None,
    )


def _inputs(
    site: Site, rows: Integers, schema: Schema, settings: Settings, validating: bool
) -> Floats:
    if settings.preprocessing != "fixed":
        return site_scaler(site, schema, settings, validating).apply(site.values[rows])
    return site.features[rows]


def _subgroups(values: Floats, schema: Schema) -> Subgroups:
    groups: Subgroups = {}
    measured = measurements(values, schema, "fixed")
    if schema.sex:
        feature, sexes = schema.features[schema.sex], measured[:, schema.position(schema.sex)]
        for level in feature.levels:
            groups["sex", feature.level_name(level)] = sexes == np.float32(level)
    if schema.age:
        ages, edges = measured[:, schema.position(schema.age)], schema.age_bands
        groups["age", f"under {edges[0]:g}"] = ages < edges[0]
        for low, high in pairwise(edges):
            groups["age", f"{low:g} to under {high:g}"] = (ages >= low) & (ages < high)
        groups["age", f"{edges[-1]:g} and over"] = ages >= edges[-1]
    return groups
