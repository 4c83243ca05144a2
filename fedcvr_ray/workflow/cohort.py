"""Who is in the data: the counts and means of a paper's first table, and each site's gaps."""

from typing import Any

import numpy as np

from fedcvr_ray.arrays import Floats, Integers
from fedcvr_ray.datasets.scaling import measurements
from fedcvr_ray.datasets.schema import OTHER, Label, spelled
from fedcvr_ray.datasets.sites import Dataset
from fedcvr_ray.evaluation.patients import count_patients
from fedcvr_ray.results.small_counts import Mask, is_small
from fedcvr_ray.tasks.base import Task

Row = dict[str, Any]


def describe_cohort(dataset: Dataset, task: Task) -> list[Row]:
    """A row for each figure. Those with no `site` are of all sites together."""
    schema, sites = dataset.schema, dataset.sites
    values = np.concatenate([measurements(site.values, schema, "fixed") for site in sites])
    labels = np.concatenate([site.labels for site in sites])
    classes = task.row_classes(labels)
    known = [site.patients for site in sites if site.patients is not None]
    patients = np.concatenate(known) if known else None
    bounds = np.cumsum([0, *(len(site.labels) for site in sites)])
    sizes = np.diff(bounds).tolist()
    whole = _Groups([None], bounds[[0, -1]], patients)
    by_site = _Groups([site.name for site in sites], bounds, patients)

    rows = [*whole.sizes(), *by_site.sizes()]
    unlabelled, people = dataset.unlabelled
    rows.append(_row(None, "excluded", unlabelled + dataset.removed_rows, is_small(people)))
    rows += _outcomes(whole, schema.label, labels, classes)
    for (name, feature), column in zip(schema.features.items(), values.T, strict=True):
        gaps = np.isnan(column)
        if feature.codes:
            for level in [*feature.levels, *[OTHER] * feature.other]:
                code = "(other)" if level == OTHER else feature.level_name(level)
                [row] = whole.counts("code", column == np.float32(level), name, code, ~gaps)
                rows += [row] * bool(row["count"])
        elif not gaps.all():
            rows.append(_moments(whole, name, column))
        rows += whole.counts("gaps", gaps, name)
        for row, size in zip(by_site.counts("gaps", gaps, name), sizes, strict=True):
            if row["count"]:
                rows.append(row | {"level": "all" * (row["count"] == size and not row["withheld"])})
    return rows


def _outcomes(whole: "_Groups", label: Label, labels: Floats, classes: Integers) -> list[Row]:
    if label.kind == "number":
        return [_moments(whole, label.name, label.centre + label.scale * labels.astype(np.float64))]
    if label.kind == "classes":
        return [
            row
            for at, code in enumerate(label.codes)
            for row in whole.counts("code", classes == at, label.name, spelled(code))
            if row["count"]
        ]
    return whole.counts("outcome", classes == 1, label.name, "1")


def _moments(whole: "_Groups", name: str, column: np.ndarray) -> Row:
    known = ~np.isnan(column)
    numbers = column[known].astype(np.float64)
    unusual = known & (column != np.median(numbers))
    few = is_small(whole.people(unusual)[0]) or is_small(whole.people(known)[0])
    spread = numbers.std(ddof=1) if len(numbers) > 1 else np.nan
    moments = {"variable": name, "mean": numbers.mean(), "std": spread}
    return _row(None, "number", np.nan, few) | moments


def _row(site: str | None, kind: str, count: float, withheld: Any) -> Row:
    blank = {"variable": "", "level": "", "count": float(count), "mean": np.nan, "std": np.nan}
    return {"site": site, "kind": kind, **blank, "withheld": bool(withheld)}


class _Groups:
    """The sites, or all of them as one. Group `g` owns the rows `bounds[g]:bounds[g + 1]`."""

    def __init__(self, names: list[Any], bounds: Integers, patients: Integers | None) -> None:
        self.names, self.bounds, self.patients = names, bounds, patients
        self.everyone = np.ones(bounds[-1], bool)

    def people(self, chosen: Mask) -> Integers:
        return count_patients(self.patients, self.bounds, chosen)

    def sizes(self) -> list[Row]:
        people = self.people(self.everyone)
        return [
            _row(name, kind, count, small)
            for kind, counts in (("patients", people), ("rows", np.diff(self.bounds)))
            for name, count, small in zip(self.names, counts, is_small(people), strict=True)
        ]

    def counts(
        self, kind: str, chosen: Mask, variable: str, level: str = "", among: Mask | None = None
    ) -> list[Row]:
        """The chosen rows of each group. They are withheld if they, or the others, are few."""
        others = ~chosen if among is None else among & ~chosen
        small = is_small(self.people(chosen)) | is_small(self.people(others))
        counts = count_patients(None, self.bounds, chosen)
        return [
            _row(name, kind, count, withheld) | {"variable": variable, "level": level}
            for name, count, withheld in zip(self.names, counts, small, strict=True)
        ]
