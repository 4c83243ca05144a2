"""A search over ranges: reads a range, and draws the candidates from the seed."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypedDict

import numpy as np

from fedcvr_ray.errors import InputError
from fedcvr_ray.streams import stream

DEFAULT_CANDIDATES = 20


class Range(TypedDict):
    """As a study file writes it."""

    min: float
    max: float
    log: bool


def read_range(
    name: str, table: Mapping[str, Any], check: Callable[[Any], Any], place: str
) -> Range:
    """`check` gives a value as the setting's own type. The scale is logarithmic where it can be."""
    example = f"as in {name} = {{ min = 0.001, max = 1 }}"
    if not {"min", "max"} <= table.keys() <= Range.__required_keys__:
        raise InputError(f"{place}: the range of {name} takes min, max and perhaps log, {example}.")
    low, high = check(table["min"]), check(table["max"])
    if not (type(low) in (int, float) and type(high) in (int, float) and low < high):
        raise InputError(
            f"{place}: {name} cannot range from {low} to {high}. Give two numbers with the "
            "smaller as min, or a list of values."
        )
    log = table.get("log", low > 0)
    if not isinstance(log, bool) or (log and low <= 0):
        raise InputError(
            f"{place}: log = {log!r} is not allowed for {name}. Give false, or true with a min "
            "above 0."
        )
    return Range(min=low, max=high, log=log)


def draw(name: str, among: Range | Sequence[Any], count: int, seed: int) -> list[Any]:
    """One value from each of `count` equal parts of a range or list, in a random order.

    Several settings drawn like this make a Latin hypercube. The draw reads only the setting's name
    and the seed, so rivals try the same values.
    """
    random = stream(seed, "search", name)
    parts = random.permutation(count)
    middles = (parts + 0.5) / count
    if isinstance(among, Sequence):
        return [among[int(place * len(among))] for place in middles]
    low, high = among["min"], among["max"]
    if isinstance(low, int):
        return [int(value) for value in _between(low, high + 1, middles, among["log"])]
    values = _between(low, high, (parts + random.random(count)) / count, among["log"])
    return [min(max(float(f"{value:.4g}"), low), high) for value in values]


def _between(low: float, high: float, places: Any, log: bool) -> Any:
    return low * np.power(high / low, places) if log else low + (high - low) * places
