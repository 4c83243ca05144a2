"""Figures of the leading metric against whatever the study varies."""

import math
from collections.abc import Callable, Iterator
from copy import copy
from dataclasses import replace
from typing import Any

import numpy as np

from fedcvr_ray.analysis.charts.chart import GREY, Axis, Chart, Heat, Panel, Series, Style
from fedcvr_ray.analysis.charts.facets import Facets, arrange, references, spread_out, style_of
from fedcvr_ray.analysis.evidence.cells import CellResults, distinct, grouped
from fedcvr_ray.analysis.evidence.study import SIZES, Evidence
from fedcvr_ray.analysis.wording import (
    METRIC_NAMES,
    capital,
    plain,
    rounded_up,
    score,
    symbol,
    unit_name,
)

MOST_OTHER_AXES = 3
MOST_DOTS = 32
_BARS = "Points are means and bars are one standard deviation over replicates."
_ATTACKERS = "Share of attackers"
_LOST = Style(GREY, None, "o", hollow=True)
Position = Callable[[CellResults], Any]


def sweep_charts(evidence: Evidence) -> list[Chart]:
    cells = [cell for cell in evidence.full_size if evidence.mean(cell) is not None]
    found = list(_against_axes(evidence, cells))
    drawn = {cell for _, facets in found for facet in facets.shown for cell in facet.cells}
    charts = [chart for chart, _ in found]
    for rows, some in grouped(cells, lambda cell: cell.value("rows")).items():
        name = "heat_map_synthetic" if rows == "synthetic clients" else "heat_map"
        charts += _heat_map(evidence, some, name)
    crowded = any(len(facet.lines) > 4 for _, facets in found for facet in facets.shown)
    few = len(evidence.cells) <= MOST_DOTS
    if len(evidence.cells) > 1 and (not charts or (few and (crowded or drawn != set(cells)))):
        charts = [*_overview(evidence), *charts]
    return charts


def metric_axis(evidence: Evidence) -> Axis:
    return Axis(capital(METRIC_NAMES[evidence.metric]))


def setting_axis(label: str, values: list[Any], log: bool = False) -> tuple[Axis, dict[Any, float]]:
    """An axis that suits a setting's values, and each value's place on it."""
    if not any(isinstance(value, str | bool) for value in values):
        values = sorted(values)
        positive = [value for value in values if value > 0]
        log = log or (len(positive) > 1 and positive[-1] >= 10 * positive[0])
        if not log or len(positive) == len(values):
            crowded = not log and any(np.diff(values) < (values[-1] - values[0]) / 4)
            return Axis(label, log, () if crowded else tuple(values)), {
                value: value for value in values
            }
    names = tuple(plain(value) for value in values)
    return Axis(label, categories=names), {value: at for at, value in enumerate(values)}


def _against_axes(evidence: Evidence, cells: list[CellResults]) -> Iterator[tuple[Chart, Facets]]:
    by_sigma = [cell for cell in cells if cell.noise and cell.noise[0] == "sigma"]
    yield from _against(evidence, cells, "attackers", "attackers", _ATTACKERS)
    yield from _against(evidence, cells, "clients", "clients", "Clients")
    yield from _against(evidence, by_sigma, "noise", "sigma", "Noise multiplier σ", _noise_value)
    yield from _against_epsilon(evidence, cells)
    others = [name for name in evidence.factors if name in evidence.axes]
    others = [name for name in others if name not in ("clients", "attackers", *SIZES)]
    for name in sorted(others, key=lambda name: name not in evidence.numeric_axes)[
        :MOST_OTHER_AXES
    ]:
        yield from _against(evidence, cells, name, name, symbol(name))


def _noise_value(cell: CellResults) -> float:
    return cell.value("noise")[1]


def _against_epsilon(
    evidence: Evidence, cells: list[CellResults]
) -> Iterator[tuple[Chart, Facets]]:
    """The ε that the study asked for. A run that was given a σ stands at what it spent."""
    asked = distinct(cell.noise[0] for cell in cells if cell.noise and cell.noise[0] != "sigma")
    columns = asked if len(asked) == 1 else ["epsilon_patient", "epsilon"]
    for column in columns:
        if covered := [cell for cell in cells if math.isfinite(cell.worst(column) or math.inf)]:
            units = distinct(unit_name(cell.typical["privacy_unit"]) for cell in covered)
            added = f"{' or '.join(units)} added or removed"
            unit = "patient replaced" if column == "epsilon_patient" else added
            label = f"Privacy budget ε, for one {unit}"
            yield from _against(evidence, covered, "noise", "epsilon", label, _budget(column))
            return


def _budget(column: str) -> Position:
    def position(cell: CellResults) -> float:
        asked = cell.noise and cell.noise[0] == column
        return cell.noise[1] if asked and cell.noise else rounded_up(cell.worst(column) or 0)

    return position


def error_by_attackers(evidence: Evidence) -> list[Chart]:
    """The Brier score, or a number's mean squared error, against the share of attackers."""
    errors = copy(evidence)
    errors.metric = "brier" if any(run.get("brier") for run in evidence.runs) else "mse"
    cells = [cell for cell in evidence.full_size if errors.mean(cell) is not None]
    found = _against(errors, cells, "attackers", "attackers", _ATTACKERS)
    charts = [replace(chart, name="error_by_attackers") for chart, _ in found]
    return charts * (errors.metric != evidence.metric)


def _against(
    evidence: Evidence,
    cells: list[CellResults],
    factor: str,
    name: str,
    label: str,
    position: Position | None = None,
) -> Iterator[tuple[Chart, Facets]]:
    facets = arrange(evidence, cells, [factor])
    if not facets.shown:
        return
    value = position or (lambda cell: cell.value(factor))
    values = distinct(value(cell) for facet in facets.shown for cell in facet.cells)
    x, place = setting_axis(label, values, log=name in ("clients", "epsilon"))
    panels = []
    for facet in facets.shown:
        series = references(evidence, facet, [factor])
        for at, line in enumerate(facet.lines):
            points = sorted(line.cells, key=lambda cell: place[value(cell)])
            xs = np.array([place[value(cell)] for cell in points], float)
            xs = _nudged(xs, x, values, (at - (len(facet.lines) - 1) / 2) / len(facet.lines))
            unordered = any(isinstance(each, str | bool) for each in values)
            style = replace(line.style, dashes=None) if unordered else line.style
            mean, low, high = _spreads(evidence, points)
            series.append(Series(line.label, style, xs, mean, (low, high)))
            series += _lost(points, xs, mean)
        panels.append(Panel(facet.title, x, metric_axis(evidence), series))
    caption = f"{metric_axis(evidence).label} against {label[0].lower() + label[1:]}. {_BARS}"
    if name == "epsilon":
        caption += " Runs with no such guarantee are left out."
    yield Chart(f"by_{name}", caption + facets.note, panels), facets


def _nudged(xs: np.ndarray, axis: Axis, values: list[Any], share: float) -> np.ndarray:
    """Move a line's points a little to one side, so that its bars do not hide another's."""
    if axis.categories:
        return xs + 0.4 * share
    first, last = min(values), max(values)
    return xs * (last / first) ** (0.05 * share) if axis.log else xs + 0.05 * share * (last - first)


def _spreads(evidence: Evidence, cells: list[CellResults]) -> np.ndarray:
    estimates = [cell.estimate(evidence.metric) for cell in cells]
    mean, std = np.array([(each.mean, each.std) for each in estimates], float).T
    return np.array([mean, mean - std, mean + std])


def _lost(cells: list[CellResults], x: np.ndarray, y: np.ndarray) -> list[Series]:
    lost = np.array([not cell.complete for cell in cells])
    return (
        [Series("† lacks runs that did not finish", _LOST, x[lost], y[lost])] if lost.any() else []
    )


def _heat_map(evidence: Evidence, cells: list[CellResults], name: str) -> Iterator[Chart]:
    targets = distinct(cell.noise[0] for cell in cells if cell.noise and cell.noise[1])
    cells = [
        c for c in cells if c.noise and targets and (c.noise[0] == targets[0] or not c.noise[1])
    ]
    facets = arrange(evidence, cells, ["noise", "clients"], most=8, one_line=True)
    shown = [cell for facet in facets.shown for cell in facet.cells]
    if not shown:
        return
    noises = spread_out(sorted({_noise_value(cell) for cell in shown}), 5)
    counts = spread_out(sorted({cell.value("clients") for cell in shown}), 10)
    panels = []
    for facet in facets.shown:
        grid = {(cell.value("clients"), _noise_value(cell)): cell for cell in facet.cells}
        found = [[grid.get((count, noise)) for noise in noises] for count in counts]
        means = [[cell and evidence.mean(cell) for cell in row] for row in found]
        texts = [[_heat_text(evidence, cell) for cell in row] for row in found]
        panels.append(
            Panel(
                facet.title or facet.lines[0].label,
                Axis(
                    symbol(targets[0]),
                    categories=tuple(
                        plain(n) if n or targets[0] == "sigma" else "∞" for n in noises
                    ),
                ),
                Axis("Clients", categories=tuple(map(plain, counts))),
                heat=Heat(np.array(means, float), texts),
            )
        )
    caption = f"Mean {METRIC_NAMES[evidence.metric]} by noise and client count. Darker is higher."
    yield Chart(name, caption + facets.note, panels, columns=min(2, len(panels)))


def _heat_text(evidence: Evidence, cell: CellResults | None) -> str:
    if cell is None:
        return ""
    return score(evidence.mean(cell)).removeprefix("0") + "†" * (not cell.complete)


def _overview(evidence: Evidence) -> Iterator[Chart]:
    scored = [cell for cell in evidence.cells if evidence.mean(cell) is not None]
    cells = scored[:MOST_DOTS]
    if not cells:
        return
    mean, low, high = _spreads(evidence, cells)
    series = [
        Series(
            "",
            replace(style_of(evidence, cell), dashes=None),
            [mean[at]],
            [at],
            x_range=([low[at]], [high[at]]),
        )
        for at, cell in enumerate(cells)
    ]
    series += _lost(cells, mean, np.arange(len(cells)))
    y = Axis("", categories=tuple(cell.label for cell in cells))
    caption = f"{metric_axis(evidence).label} of each configuration. {_BARS}"
    if len(cells) < len(scored):
        caption += f" Shown: the first {len(cells)} of {len(scored):,}; the tables hold all."
    yield Chart("overview", caption, [Panel("", metric_axis(evidence), y, series)])
