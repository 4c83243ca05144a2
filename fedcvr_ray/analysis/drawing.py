"""Charts as PNG and PDF files. Only this module imports matplotlib."""

import textwrap
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from io import BytesIO
from math import ceil
from typing import Any, Literal

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import XAxis, YAxis
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.lines import Line2D
from matplotlib.textpath import TextToPath
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator

from fedcvr_ray.analysis.charts.chart import Axis, Chart, Heat, Panel, Series, Style

# Lengths are in points, 72 to the inch.
WIDTH = 252
"""One column of a paper."""
_FONT_SIZE, _LINE = 7, 8.5
_LEGEND_KEY = 30
_LONGEST_NAME = 135
_LEAST_SPAN = 0.02
"""Of a linear axis or a colour scale, so that a trifling difference does not look large."""
_STYLE: dict[Any, Any] = {
    "figure.dpi": 300,
    "font.size": _FONT_SIZE,
    "pdf.fonttype": 42,  # Publishers refuse Type 3 fonts.
    "text.hinting": "none",  # Text is then as wide in the PNG as in the PDF.
    "text.parse_math": False,
    "figure.labelsize": "medium",
    "axes.titlesize": "medium",
    "axes.titlepad": 3,
    "axes.titley": 1,
    "axes.labelpad": 2,
    "axes.linewidth": 0.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.xmargin": 0.06,
    "axes.ymargin": 0.06,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,  # With the next line, each label is the whole number.
    "axes.formatter.limits": (-99, 99),
    "grid.color": "#E8E8E8",
    "grid.linewidth": 0.5,
    "legend.frameon": False,
    "legend.handlelength": 2.5,
    "legend.handletextpad": 0.4,
    "legend.columnspacing": 1,
    "legend.labelspacing": 0.25,
    "legend.borderpad": 0,
} | {
    f"{side}tick.major.{name}": value
    for side in "xy"
    for name, value in {"size": 2, "width": 0.5, "pad": 2}.items()
}


def png_and_pdf(chart: Chart, width: float = WIDTH) -> tuple[bytes, bytes]:
    png, pdf = BytesIO(), BytesIO()
    with drawn(chart, width) as figure:
        figure.savefig(png, format="png", pil_kwargs={"compress_level": 1})
        figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})
    return png.getvalue(), pdf.getvalue()


@contextmanager
def drawn(chart: Chart, width: float = WIDTH) -> Iterator[Figure]:
    """The chart as a figure. Our style replaces the caller's only inside this block."""
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # It is drawn as a box.
        yield _figure(chart, width)


def _figure(chart: Chart, full: float) -> Figure:
    """matplotlib places everything, but it neither wraps text nor chooses a figure's height."""
    panels, figure = chart.panels, Figure()
    columns = min(len(panels), chart.columns or _columns(panels) * max(1, int(full // WIDTH)))
    rows = ceil(len(panels) / columns)
    placed = _draw_panels(figure, panels, rows, columns)
    shared = len(panels) > 1 and len({(panel.x, panel.y) for panel in panels}) == 1

    # Estimate a panel's size, from the room that the labels on its left need.
    names = [name for axes in figure.axes for name in _ticks(axes.yaxis).values()]
    gutter = 16 + max(map(_width, names), default=0)
    same_names = bool(panels[0].y.categories) and len({panel.y for panel in panels}) == 1
    width = (full - gutter * (1 if shared or same_names else columns)) / columns - 6
    height = min(0.45 * width + 42, 140 * max(1, full / WIDTH) ** 0.5, 350 / rows)
    if panels[0].y.categories:
        height = len(panels[0].y.categories) * (max(map(_height, names)) + 3)

    for at, (panel, axes) in enumerate(placed):
        axes.set_title(_wrapped(panel.title, width + 1, 3))
        if shared:
            axes.tick_params(labelleft=at % columns == 0, labelbottom=at + columns >= len(panels))
        else:
            axes.set_xlabel(_wrapped(panel.x.label, width + 4, 2))
            axes.set_ylabel(_wrapped(panel.y.label, height + 20, 1))
            axes.tick_params(labelleft=not (same_names and at % columns))
    if shared:
        figure.supxlabel(_wrapped(panels[0].x.label, full - 6, 1))
    if shared and panels[0].y.label:
        figure.supylabel(_wrapped(panels[0].y.label, rows * height + 20, 1))

    below = 20 + max(_fit_x_labels(axes, panel.x, width) for panel, axes in placed)
    titles = [_height(axes.get_title()) + 9 for axes in figure.axes]
    total = sum(height + max(titles[at : at + columns]) for at in range(0, len(titles), columns))
    total += below * (1 if shared else rows) + _draw_legend(figure, panels, full)
    figure.set_size_inches(full / 72, total / 72)
    # A figure that owned the engine would be laid out again for each file.
    ConstrainedLayoutEngine(w_pad=2.5 / 72, h_pad=2.5 / 72, wspace=0, hspace=0).execute(figure)
    return figure


def _draw_panels(
    figure: Figure, panels: list[Panel], rows: int, columns: int
) -> list[tuple[Panel, Axes]]:
    heats = np.concatenate([[], *(panel.heat.values.ravel() for panel in panels if panel.heat)])
    grid = figure.add_gridspec(rows, columns)
    by_x: dict[Axis, Axes] = {}
    by_y: dict[Axis, Axes] = {}
    for at, panel in enumerate(panels):
        axes = figure.add_subplot(grid[at], sharex=by_x.get(panel.x), sharey=by_y.get(panel.y))
        by_x[panel.x] = by_y[panel.y] = axes
        if panel.heat:
            _draw_heat(axes, panel.heat, heats[np.isfinite(heats)])
        else:
            axes.grid(axis="y")
        for series in panel.series:
            _draw_series(axes, series)
    for axis, axes in by_x.items():
        _scale(axes, "x", axis)
    for axis, axes in by_y.items():
        _scale(axes, "y", axis)
    return list(zip(panels, figure.axes, strict=True))


def _columns(panels: list[Panel]) -> int:
    long_titles = any(_wrapped(panel.title, 68, 4).count("\n") == 3 for panel in panels)
    lines = max(sum(each.x is not None for each in panel.series) for panel in panels)
    return 2 if long_titles or (lines > 4 and len(panels) <= 10) or len(panels) in (2, 4) else 3


def _line_options(style: Style) -> dict[str, Any]:
    return {
        "color": style.colour,
        "linewidth": 1,
        "linestyle": "none" if style.dashes is None else (0, style.dashes) if style.dashes else "-",
        "marker": style.marker,
        "markersize": 6.5 if style.hollow else 3.2,
        "markeredgewidth": 0.7 if style.hollow else 0,
        "fillstyle": "none" if style.hollow else "full",
    }


def _draw_series(axes: Axes, series: Series) -> None:
    options, colour = _line_options(series.style), series.style.colour
    y: Any = series.y
    if series.x is None:
        options.update(linewidth=0.8, marker="")
        axes.axhline(y, **options)
        return
    if series.x_range:
        axes.hlines(y, *series.x_range, colors=colour, linewidth=0.8)
    if series.y_range and series.style.marker:
        axes.vlines(series.x, *series.y_range, colors=colour, linewidth=0.5)
    elif series.y_range:
        axes.fill_between(series.x, *series.y_range, color=colour, alpha=0.18, linewidth=0)
    axes.plot(series.x, y, **options)


def _draw_heat(axes: Axes, heat: Heat, all_values: np.ndarray) -> None:
    """The values of all the chart's panels set one colour scale."""
    most = all_values.max(initial=0)
    least = max(all_values.min(initial=most), 0)  # A negative importance is no importance.
    shades = 0.05 + 0.85 * np.maximum(heat.values - least, 0) / max(most - least, _LEAST_SPAN)
    y_edges, x_edges = (np.arange(count + 1) - 0.5 for count in shades.shape)
    axes.pcolormesh(x_edges, y_edges, shades, cmap="Blues", vmin=0, vmax=1, ec="white", lw=0.5)
    axes.set_frame_on(False)
    axes.tick_params(length=0)
    for row, column in np.argwhere(np.isfinite(shades)):
        colour = "white" if shades[row, column] > 0.6 else "black"
        text = heat.texts[row][column]
        axes.text(
            column, row, text, color=colour, ha="center", va="center_baseline", in_layout=False
        )


def _draw_legend(figure: Figure, panels: list[Panel], full: float) -> float:
    """Draws one legend above the panels, with reference levels last, and returns its height."""
    series = sorted((each for panel in panels for each in panel.series), key=lambda s: s.x is None)
    styles = {each.label: each.style for each in series if each.label}
    if not styles:
        return 0
    labels = [_wrapped(label, full - _LEGEND_KEY - 6, 2) for label in styles]
    widths = [_LEGEND_KEY + _width(label) for label in labels]
    legend = figure.legend(
        [Line2D([], [], **_line_options(style)) for style in styles.values()],
        labels,
        loc="outside upper left",
        ncols=len(labels) if sum(widths) <= full else int(full // max(widths)),
    )
    return legend.get_window_extent().height * 72 / figure.dpi + 5


def _scale(axes: Axes, side: Literal["x", "y"], axis: Axis) -> None:
    """Sets the limits and ticks of one side, for these axes and all that share it."""
    ruler = axes.xaxis if side == "x" else axes.yaxis
    if axis.categories:
        names = [_wrapped(name, _LONGEST_NAME, 2) for name in axis.categories]
        ruler.set_ticks(range(len(names)), names)
        axes.set(**{f"{side}lim": (-0.5, len(names) - 0.5)[:: 1 if side == "x" else -1]})
        return
    sharing = getattr(axes, f"get_shared_{side}_axes")().get_siblings(axes)
    log = axis.log and any(getattr(each.dataLim, f"{side}1") > 0 for each in sharing)
    if log:
        axes.set(**{f"{side}scale": "log"})
        ruler.set_minor_locator(NullLocator())
    # From here on the limits are in the scale's own units, which on a log axis are decades.
    transform = ruler.get_transform()
    low, high = transform.transform(axis.limits or getattr(axes, f"get_{side}lim")())
    least = 0 if axis.ticks else 0.5 if log else _LEAST_SPAN
    margin = 0.06 * (high - low) if axis.limits else max(0, least - (high - low)) / 2
    axes.set(**{f"{side}lim": transform.inverted().transform([low - margin, high + margin])})
    if axis.ticks:
        ruler.set_ticks(axis.ticks)
    elif log:
        subs = (1,) if high - low > 2 else (1, 3) if high - low > 1.1 else (1, 2, 3, 5)
        ruler.set_major_locator(LogLocator(subs=subs, numticks=6))
    else:
        bins = 4 if side == "x" else 5
        ruler.set_major_locator(MaxNLocator(bins, steps=[1, 2, 5, 10], integer=high - low > 1))
    if axis.ticks or log or high - low >= 10_000:
        ruler.set_major_formatter(lambda value, _position: _compact(value))


def _compact(value: float) -> str:
    for size, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if size <= abs(value) < 1000 * size:
            return f"{value / size:.4g}{suffix}"
    return f"{value:.4g}".replace("e-0", "e-")


def _ticks(ruler: XAxis | YAxis) -> dict[float, str]:
    """The labels of the ticks that are in view, by position."""
    low, high = sorted(ruler.get_view_interval())
    ticks = [tick for tick in ruler.get_majorticklocs() if low <= tick <= high]
    return dict(zip(ticks, ruler.get_major_formatter().format_ticks(ticks), strict=True))


def _fit_x_labels(axes: Axes, axis: Axis, width: float) -> float:
    """Turns crowded names upright, drops labels that would overlap, and returns their height."""
    in_view = _ticks(axes.xaxis)
    if not in_view:
        return 0
    ticks, labels = list(in_view), list(in_view.values())
    upright = bool(axis.categories) and max(map(_width, axis.categories)) > width / len(ticks) - 2
    if upright:
        labels = [_wrapped(name, 60, 1) for name in axis.categories]
        axes.tick_params("x", labelrotation=90)
    places = width * (axes.transScale + axes.transLimits).transform([(x, 1) for x in ticks])[:, 0]
    halves = [_FONT_SIZE / 2 if upright else _width(label) / 2 + 1 for label in labels]
    kept: list[int] = []
    for at in [0, *range(len(ticks) - 1, 0, -1)]:  # The two ends come first.
        if all(abs(places[at] - places[other]) > halves[at] + halves[other] for other in kept):
            kept.append(at)
    axes.set_xticks(ticks, [label if at in kept else "" for at, label in enumerate(labels)])
    return max(map(_width, labels)) if upright else _LINE


def _wrapped(text: str, width: float, most_lines: int) -> str:
    """The text in lines of at most `width` points, cut short if it needs too many."""
    # A phrase such as "100 clients" is kept on one line, by spaces that textwrap does not break.
    phrases = " ".join(text.split()).split(", ")
    text = ", ".join(p.replace(" ", "\xa0") if _width(p + ",") <= width else p for p in phrases)
    for characters in range(min(len(text), int(width / 2)), 1, -1):
        lines = textwrap.wrap(text, characters, break_on_hyphens=False)
        if len(lines) > most_lines:
            lines[most_lines - 1 :] = [" ".join(lines[most_lines - 1 :])[: characters - 1] + "…"]
        if _width(wrapped := "\n".join(lines).replace("\xa0", " ")) <= width:
            return wrapped
    return text[:1]


def _width(text: str) -> float:
    return max(sum(map(_character_width, line)) for line in text.split("\n"))


def _height(text: str) -> float:
    return _LINE * len(text.splitlines())


@lru_cache(maxsize=4096)
def _character_width(character: str) -> float:
    """How far the character advances a line, which is measured between two others."""
    font = FontProperties(family=["DejaVu Sans"], size=_FONT_SIZE)
    measure = TextToPath().get_text_width_height_descent
    return measure(f"|{character}|", font, False)[0] - measure("||", font, False)[0]
