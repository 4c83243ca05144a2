"""A figure as plain data: what to draw, apart from how it is drawn."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from fedcvr_ray.settings import BASELINES, is_baseline

# Okabe and Ito's palette, then Tol's. Markers and dashes repeat what the colours say.
_STRATEGY_COLOURS = {
    "fedcvr": "#0072B2",
    "fedavg": "#D55E00",
    "fedprox": "#009E73",
    "fedadam": "#E69F00",
    "fedyogi": "#CC79A7",
    "fedavgm": "#56B4E9",
    "scaffold": "#000000",
    "fedadagrad": "#999933",
}
OTHER_COLOURS = ("#882255", "#332288", "#44AA99", "#DDCC77", "#CC6677", "#117733", "#AA4499")
VARIANT_COLOURS = ("#44AA99", "#DDAA33", "#882255", "#332288", "#CC6677", "#117733", "#AA4499")
GREY = "#666666"
MARKERS = "os^vDP<>"
Dashes = tuple[float, ...]
DASHES: tuple[Dashes, ...] = ((), (4, 1.5), (1, 1.2), (5, 1.2, 1, 1.2), (8, 3), (2, 3))


@dataclass(frozen=True)
class Style:
    colour: str
    dashes: Dashes | None = ()
    """Empty for a solid line; None for no line."""
    marker: str = ""
    hollow: bool = False


@dataclass(frozen=True)
class Series:
    """Points joined by a line. Without `x`, a reference level across the panel."""

    label: str
    style: Style
    x: ArrayLike | None
    y: ArrayLike
    y_range: tuple[ArrayLike, ArrayLike] | None = None
    """Drawn as bars where the series has markers, else as a band."""
    x_range: tuple[ArrayLike, ArrayLike] | None = None


@dataclass(frozen=True)
class Axis:
    label: str
    log: bool = False
    ticks: tuple[float, ...] = ()
    categories: tuple[str, ...] = ()
    """Names for the positions 0, 1, ...; a vertical axis lists them from the top."""
    limits: tuple[float, float] | None = None


@dataclass(frozen=True)
class Heat:
    values: np.ndarray
    """A row for each of the y axis's categories; NaN leaves a gap."""
    texts: list[list[str]]


@dataclass(frozen=True)
class Panel:
    title: str
    x: Axis
    y: Axis
    series: list[Series] = field(default_factory=list)
    heat: Heat | None = None


@dataclass(frozen=True)
class Chart:
    """Panels whose axes are equal share their scales."""

    name: str
    caption: str
    panels: list[Panel]
    columns: int = 0
    """0 leaves the choice to the layout."""


def strategy_style(strategy: str, in_study: list[str], variant: int = 0) -> Style:
    """A strategy has one colour in every figure. Its variants differ in dashes and markers."""
    if is_baseline(strategy):
        index = [*BASELINES, strategy].index(strategy)
        return Style(GREY, DASHES[(index + variant) % len(DASHES)], "X")
    if strategy in _STRATEGY_COLOURS:
        colour, index = _STRATEGY_COLOURS[strategy], list(_STRATEGY_COLOURS).index(strategy)
    else:
        own = [name for name in in_study if not (name in _STRATEGY_COLOURS or is_baseline(name))]
        index = own.index(strategy)
        colour = OTHER_COLOURS[index % len(OTHER_COLOURS)]
    return Style(colour, DASHES[variant % len(DASHES)], MARKERS[(index + variant) % len(MARKERS)])
