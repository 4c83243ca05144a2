"""How a study's cells are dealt out to the panels and lines of a figure."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedcvr_ray.analysis.charts.chart import (
    DASHES,
    GREY,
    VARIANT_COLOURS,
    Series,
    Style,
    strategy_style,
)
from fedcvr_ray.analysis.evidence.cells import (
    CellResults,
    Item,
    by_setting,
    distinct,
    grouped,
    matching,
)
from fedcvr_ray.analysis.evidence.inference import Row
from fedcvr_ray.analysis.evidence.study import Evidence
from fedcvr_ray.analysis.wording import level, levels, listed

MOST_PANELS = 12
MOST_LINES = 10
MOST_VARIANTS = 4


@dataclass(frozen=True)
class ChartLine:
    label: str
    style: Style
    cells: list[CellResults]


@dataclass(frozen=True)
class Facet:
    title: str
    lines: list[ChartLine]

    @property
    def cells(self) -> list[CellResults]:
        return [cell for line in self.lines for cell in line.cells]


@dataclass(frozen=True)
class Facets:
    shown: list[Facet]
    note: str
    """What the panels have in common, and what was left out."""


def style_of(evidence: Evidence, cell: CellResults, variant: int = 0) -> Style:
    style = strategy_style(cell.strategy, evidence.strategies, variant)
    if variant and len({each.strategy for each in evidence.federated}) == 1:
        # With no other strategy to tell apart, colour is free to tell the variants apart.
        return Style(VARIANT_COLOURS[(variant - 1) % len(VARIANT_COLOURS)], (), style.marker)
    return style


def arrange(
    evidence: Evidence,
    cells: Sequence[CellResults],
    along: Sequence[str] = (),
    most: int = MOST_PANELS,
    one_line: bool = False,
) -> Facets:
    """A line for each contender, running `along` some factors; a panel for each of the rest."""
    cells = _that_vary(evidence, cells, along)
    rest = [name for name in evidence.factors if name not in along and _levels(cells, name) > 1]
    if one_line or not _arms_fit_in_a_panel(cells, rest):
        rest = ["arm", *rest] if _levels(cells, "arm") > 1 else rest
    strategies = len({cell.strategy for cell in cells})
    varied = None
    if (
        not one_line
        and len(by_setting(cells, rest)) > most > 1
        and ("arm" in rest or len({cell.name for cell in cells}) == strategies)
    ):
        swept = [
            n for n in rest if n not in ("arm", "rows", "test") and _that_vary(evidence, cells, [n])
        ]
        fitting = (n for n in swept if _levels(cells, n) <= min(MOST_VARIANTS, 8 // strategies))
        varied = next(fitting, None)
    rest = [name for name in rest if name != varied]

    def label(cell: CellResults) -> str:
        name = evidence.method_name(cell) if "arm" in rest else cell.name
        value = cell.value(varied) if varied else None
        return name if varied is None or value is None else f"{name}, {level(varied, value)}"

    panels = by_setting(cells, rest)
    if one_line:
        panels = [
            (setting | ({"strategy": name} if strategies > 1 else {}), group)
            for setting, members in panels
            for name, group in grouped(members, evidence.method_name).items()
        ]
    kept = _thinned(panels, most)
    styles = _styles(evidence, [(label(cell), cell) for _, members in kept for cell in members])
    facets = [
        Facet(
            _title(evidence, setting),
            [
                ChartLine(name, styles[name], group)
                for name, group in grouped(members, label).items()
                if name in styles
            ],
        )
        for setting, members in kept
    ]
    facets = [facet for facet in facets if facet.lines]
    shown = {cell for facet in facets for cell in facet.cells}
    return Facets(facets, _note(evidence, cells, shown, [*along, *rest, varied or ""]))


def references(evidence: Evidence, facet: Facet, along: Sequence[str] = ()) -> list[Series]:
    """The baselines that were scored on the panel's test rows, as levels."""
    factors = [name for name in evidence.factors if name not in along]
    found = [cell for _, cell in matching(facet.cells[:1], evidence.baselines, factors)]
    names = distinct(cell.name for cell in evidence.baselines)
    return [
        Series(name, Style(GREY, DASHES[1 + names.index(name) % (len(DASHES) - 1)]), None, mean)
        for name, cells in grouped(found, lambda cell: cell.name).items()
        if (mean := evidence.mean(cells[0])) is not None
        and all(cell.complete and evidence.mean(cell) == mean for cell in cells)
    ]


def spread_out(items: Sequence[Item], most: int) -> list[Item]:
    """At most so many of the items, evenly spaced from the first to the last."""
    return [
        items[at]
        for at in np.linspace(0, len(items) - 1, min(most, len(items))).round().astype(int)
    ]


def _levels(cells: Sequence[CellResults], factor: str) -> int:
    return len(distinct(cell.value(factor) for cell in cells))


def _that_vary(
    evidence: Evidence, cells: Sequence[CellResults], along: Sequence[str]
) -> list[CellResults]:
    """The cells of the contenders that have at least two values of each of `along`."""
    placed = [cell for cell in cells if all(cell.value(name) is not None for name in along)]
    lines = evidence.lines(placed, along)
    long = {line[0].name for line in lines if all(_levels(line, name) > 1 for name in along)}
    return [cell for cell in placed if cell.name in long]


def _arms_fit_in_a_panel(cells: Sequence[CellResults], factors: Sequence[str]) -> bool:
    contenders = distinct((cell.arm, cell.strategy) for cell in cells)
    mixed = [arm for arm, pairs in grouped(contenders, lambda p: p[0]).items() if len(pairs) > 1]
    if len(mixed) > 1 or len(contenders) > MOST_LINES:
        return False
    return all(
        len({cell.arm for cell in same}) <= MOST_VARIANTS
        for _, members in by_setting(cells, factors)
        for same in grouped(members, lambda cell: cell.strategy).values()
    )


def _thinned(
    panels: list[tuple[Row, list[CellResults]]], most: int
) -> list[tuple[Row, list[CellResults]]]:
    """Drop values of the factor that has the most, keeping its extremes, until the panels fit."""
    values: dict[str, list[Any]] = {
        name: distinct(setting.get(name) for setting, _ in panels)
        for name in distinct(name for setting, _ in panels for name in setting)
    }
    wanted = {name: min(most, len(found)) for name, found in values.items()}
    while True:
        allowed = {
            name: {
                None,
                *(found[: wanted[name]] if name == "arm" else spread_out(found, wanted[name])),
            }
            for name, found in values.items()
        }
        kept = [
            (setting, cells)
            for setting, cells in panels
            if all(setting.get(name) in allowed[name] for name in allowed)
        ]
        if len(kept) <= most or max(wanted.values()) == 1:
            return (kept or panels)[:most]
        wanted[max(reversed(wanted), key=lambda name: wanted[name])] -= 1


def _styles(evidence: Evidence, labelled: list[tuple[str, CellResults]]) -> dict[str, Style]:
    firsts = list(dict(labelled).items())[:MOST_LINES]
    return {
        name: style_of(evidence, cell, variant)
        for same in grouped(firsts, lambda pair: pair[1].strategy).values()
        for variant, (name, cell) in enumerate(same)
    }


def _title(evidence: Evidence, setting: Row) -> str:
    """An arm's name stands for whatever is the same throughout the arm."""
    if arm := setting.get("arm"):
        implied = [name for name in evidence.factors if _levels(evidence.arms[arm], name) == 1]
        return levels({name: value for name, value in setting.items() if name not in implied})
    return levels(setting | {"arm": None})


def _note(
    evidence: Evidence,
    cells: Sequence[CellResults],
    shown: set[CellResults],
    visible: Sequence[str],
) -> str:
    common = [
        level(name, value)
        for name in evidence.factors
        if name not in visible
        for value in distinct(cell.value(name) for cell in cells)
    ]
    note = f" All with {listed(common)}." if common else ""
    if len(shown) < len(cells):
        note += f" Shown: {len(shown):,} of {len(cells):,} configurations; the tables hold all."
    return note
