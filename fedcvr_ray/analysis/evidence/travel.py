"""How a model does where it did not train: a random-effects summary of the held-out sites."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit, logit, ndtri, stdtrit

from fedcvr_ray.analysis.evidence.cells import CellResults, grouped
from fedcvr_ray.analysis.evidence.inference import ALPHA, Row
from fedcvr_ray.analysis.evidence.study import Evidence
from fedcvr_ray.arrays import Doubles
from fedcvr_ray.measures import FEWEST_PEOPLE

FEWEST_ESTIMATES = 3
"""A prediction interval has two degrees of freedom fewer than this."""
FEWEST_EXPECTED = 10
"""Of the rarer class, in a place of its size at the overall prevalence."""
_FIGURES = ("auc", "auc_error", "observed_expected", "events_error")
_Z = float(ndtri(1 - ALPHA / 2))


class RandomEffects(NamedTuple):
    mean: float
    error: float
    tau2: float
    """The variance of the true values."""
    reach: float
    """Half the width of the 95% prediction interval for a new true value."""


def random_effects(estimates: Doubles, variances: Doubles) -> RandomEffects:
    """With Paule and Mandel's τ², at which the weighted squares equal their degrees of freedom."""
    from scipy.optimize import brentq

    def excess(tau2: float) -> float:
        weights = 1 / (variances + tau2)
        squares = weights @ (estimates - np.average(estimates, weights=weights)) ** 2
        return float(squares) - (len(estimates) - 1)

    tau2 = brentq(excess, 0, 2 * estimates.var(ddof=1)) if excess(0) > 0 else 0.0
    weights = 1 / (variances + tau2)
    error = weights.sum() ** -0.5
    reach = stdtrit(len(estimates) - 2, 1 - ALPHA / 2) * math.sqrt(tau2 + error**2)
    return RandomEffects(float(np.average(estimates, weights=weights)), error, tau2, reach)


class Interval(NamedTuple):
    value: float
    low: float
    high: float


@dataclass(frozen=True)
class Summary:
    """One measure over the held-out places, in its own units."""

    places: list[Interval]
    mean: Interval
    new: Interval
    tau2: float


@dataclass(frozen=True)
class Travel:
    cell: CellResults
    unit: str
    """What each estimate is of: a site, or a value of `holdout_by`."""
    places: list[Row]
    """Those that have an estimate, the largest first."""
    total: int
    auc: Summary
    observed_expected: Summary


def travels(evidence: Evidence, cell: CellResults) -> list[Travel]:
    """A summary of the cell's folds and, if they are groups, one of their sites."""
    by_fold = grouped(cell.ok, lambda run: run["holdout"])
    if len(by_fold) < FEWEST_ESTIMATES or "auc_error" not in cell.typical:
        return []
    columns = {"rows": "test_rows", "positives": "test_positives", "patients": "test_patients"}
    columns |= {name: name for name in _FIGURES}
    folds = [
        {"site": fold} | {name: _mean(runs, column) for name, column in columns.items()}
        for fold, runs in by_fold.items()
    ]
    group = cell.typical.get("holdout_by")
    found = [summarise(cell, group or "site", folds)]
    if group:
        sites = evidence.details(evidence.tables.sites, ["site"], [cell])
        found.append(summarise(cell, "site", [row for _, row in sites]))
    return [each for each in found if each]


def _mean(runs: list[Row], column: str) -> float | None:
    """Seeds share a fold's test rows, so their mean is no more precise than each of them."""
    values: list[Any] = [run.get(column) for run in runs]
    return None if None in values else sum(values) / len(values)


def summarise(cell: CellResults, unit: str, places: list[Row]) -> Travel | None:
    """With very few patients of a class, or a perfect AUC, there is no error to weight by.

    To leave out only those would favour the small places that chanced to have enough. So a place
    must also be large enough that few of its size are left out.
    """
    known = [row for row in places if all(map(row.get, _FIGURES)) and row["auc"] < 1]
    prevalence = sum(row["positives"] for row in known) / (sum(row["rows"] for row in known) or 1)

    def rarer_class(row: Row, share: float) -> float:
        return round(min(share, 1 - share) * row["patients"], 6)

    usable = [
        row
        for row in known
        if rarer_class(row, row["positives"] / row["rows"]) >= FEWEST_PEOPLE
        and rarer_class(row, prevalence) >= FEWEST_EXPECTED
    ]
    if len(usable) < FEWEST_ESTIMATES:
        return None
    usable.sort(key=lambda row: -row["patients"])
    auc, auc_error, ratio, events_error = (
        np.array([row[name] for row in usable], float) for name in _FIGURES
    )
    ranking = _summary(logit(auc), auc_error / (auc * (1 - auc)), expit)
    calibration = _summary(np.log(ratio), events_error, np.exp)
    return Travel(cell, unit, usable, len(places), ranking, calibration)


def _summary(estimates: Doubles, errors: Doubles, back: Callable[[Any], Any]) -> Summary:
    """`back` leads from the scale on which the estimates are pooled to the measure's own."""

    def interval(middle: float, half: float) -> Interval:
        return Interval(*back(np.array([middle, middle - half, middle + half])).tolist())

    pooled = random_effects(estimates, errors**2)
    places = [interval(each, _Z * error) for each, error in zip(estimates, errors, strict=True)]
    mean, new = interval(pooled.mean, _Z * pooled.error), interval(pooled.mean, pooled.reach)
    return Summary(places, mean, new, pooled.tau2)
