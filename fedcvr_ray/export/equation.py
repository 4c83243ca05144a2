"""A linear model as an equation in the columns' own units, with its odds ratios."""

from typing import NamedTuple

import numpy as np

from fedcvr_ray.arrays import Floats
from fedcvr_ray.datasets.schema import OTHER, Feature, Input
from fedcvr_ray.measures import EQUATION_NOTES, FEWEST_PEOPLE
from fedcvr_ray.settings import is_linear_model
from fedcvr_ray.study.trained import People, TrainedModel

Z = 1.959964
"""The normal quantile of a 95% interval."""


class Term(NamedTuple):
    term: str
    against: str
    """What the odds ratio compares with."""
    coefficient: float
    odds_ratio: float | None = None
    low: float | None = None
    high: float | None = None
    gap_value: float | None = None


def equation(trained: TrainedModel, weights: Floats) -> list[Term]:
    """The intercept and the terms. Nothing for a network, or where each site has its own scaling.

    A code or feature that too few people have gets no term, so the equation is not for them.
    """
    schema, people = trained.data.schema, trained.data.people
    label, inputs = schema.label, len(schema.inputs)
    if not is_linear_model(trained.name) or label.kind not in EQUATION_NOTES or trained.scalers:
        return []
    offsets = weights[inputs + 1 :].tolist()
    *slopes, bias = (weight * label.scale for weight in weights[: inputs + 1].tolist())
    errors = np.full(len(weights), np.nan) if trained.errors is None else trained.errors
    features, intercept, terms = list(schema.features.items()), bias + label.centre, []
    for one, weight, error in zip(schema.inputs, slopes, errors.tolist(), strict=False):
        name, feature = features[one.position]
        if people and people.by_feature[name] < FEWEST_PEOPLE:
            continue  # It is a gap for nearly everyone, and a gap adds nothing.
        common = _common_levels(name, feature, people)
        coefficient = weight / feature.scale
        intercept -= coefficient * feature.centre
        if feature.kind == "code" and len(common) < min(2, len(feature.levels)):
            intercept += coefficient * sum(common)
        elif one.level is None or one.level in common:
            with np.errstate(over="ignore"):
                half = Z * error / feature.scale
                ratio, *ends = np.exp(coefficient + np.array([0, -half, half])).tolist()
            low, high = (None, None) if np.isnan(error) else ends
            names = _names(one, feature, common)
            odds_ratio = None if label.kind == "number" else ratio
            terms.append(Term(*names, coefficient, odds_ratio, low, high, feature.centre))
    if offsets:
        pairs = zip(label.interval_ends, offsets, strict=True)
        return [Term("intercept", f"up to {end:g}", intercept + own) for end, own in pairs] + terms
    return [Term("intercept", "", intercept), *terms]


def _common_levels(name: str, feature: Feature, people: People | None) -> list[float]:
    """The codes that enough people have, with `OTHER` for the unlisted ones together."""
    levels = [*feature.levels, *[OTHER] * feature.other]
    if not (people and feature.codes):
        return levels
    counts = [*people.by_code[name], people.by_feature[name] - sum(people.by_code[name])]
    return [level for level, count in zip(levels, counts, strict=False) if count >= FEWEST_PEOPLE]


def _names(one: Input, feature: Feature, common: list[float]) -> tuple[str, str]:
    """The term's name, and what its odds ratio compares with."""
    if one.level is not None:
        first = feature.levels[0]
        return one.name, f"against {feature.level_name(first) if first in common else '(withheld)'}"
    if feature.words and common == feature.levels == [0, 1]:
        return f"{one.name}={feature.level_name(1)}", f"against {feature.level_name(0)}"
    codes = [f"{word} = {code:g}" for word, code in feature.words.items() if code in common]
    limits = (
        [f"kept within {feature.limits[0]:g} to {feature.limits[1]:g}"] if feature.limits else []
    )
    return one.name, ", ".join(["per 1", *codes, *limits])
