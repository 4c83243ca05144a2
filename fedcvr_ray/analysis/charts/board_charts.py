"""The figures behind a steering board's answers."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from fedcvr_ray.analysis.charts.chart import (
    DASHES,
    GREY,
    MARKERS,
    Axis,
    Chart,
    Panel,
    Series,
    Style,
)
from fedcvr_ray.analysis.charts.detail_charts import DIAGONAL, risk_scale
from fedcvr_ray.analysis.charts.sweep_charts import metric_axis
from fedcvr_ray.analysis.evidence.cells import grouped
from fedcvr_ray.analysis.evidence.featured import Joining, decision_curve, references_of
from fedcvr_ray.analysis.evidence.findings import Findings
from fedcvr_ray.analysis.evidence.inference import Row
from fedcvr_ray.analysis.evidence.travel import Interval, Summary
from fedcvr_ray.analysis.wording import counted, plain
from fedcvr_ray.measures import LOWER_IS_BETTER, MANY_SITES
from fedcvr_ray.results.disclosure import withholds_mean
from fedcvr_ray.settings import score_column

MOST_LINES = 6
MOST_IN_A_FOREST = 25
FEWEST_TEST_ROWS = 10
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9")
_ZERO = Series("", Style("#000000"), None, 0)


def _style(at: int, dashes: tuple[float, ...] | None = ()) -> Style:
    return Style(_COLOURS[at], dashes, MARKERS[at])


def _columns(rows: list[Row], *names: str) -> np.ndarray:
    return np.array([[row[name] for row in rows] for name in names], float)


def gain(findings: Findings) -> Iterator[Chart]:
    evidence, first = findings.evidence, findings.joining
    if first is None or not first.bands:
        return

    def edges(joining: Joining) -> list[float]:
        return [row["band_from"] for row in joining.bands]

    cells = [cell for cell in evidence.full_size if cell in findings.joinings]
    others = [findings.joinings[cell] for cell in cells if cell is not first.cell]
    others = [each for each in others if edges(each) == edges(first)] if len(others) < 4 else []
    lines = [(evidence.short_label(each.cell), each, "") for each in (first, *others)]
    if first.total["adjusted_gain"] is not None:
        lines.insert(1, (f"{lines[0][0]}, shifted at each hospital", first, "adjusted_"))
    series = [_ZERO]
    for at, (label, joining, prefix) in enumerate(lines):
        mean, low, high = _columns(joining.bands, *(prefix + n for n in ("gain", "low", "high")))
        places = np.arange(len(mean)) + 0.12 * (at - (len(lines) - 1) / 2)
        series.append(Series(label, _style(at, None), places, mean, (low, high)))
    names = [f"{plain(edge)}+" for edge in edges(first)]
    x = Axis("Patients at the hospital, up to the next band", categories=tuple(names))
    caption = (
        "The gain from joining, by the size of the hospital. Above zero, the shared model predicts "
        "better than the hospital's own. Bars are 95% intervals. Hospitals in each band: "
        f"{'; '.join(plain(row['sites']) for row in first.bands)}."
    )
    if len(others) + 1 < len(cells):
        caption += f" Shown: {len(others) + 1} of {len(cells)} configurations; the tables hold all."
    yield Chart("gain", caption, [Panel("", x, Axis(f"Fall in {first.total['loss']}"), series)])


def gain_by_site(findings: Findings) -> Iterator[Chart]:
    if (joining := findings.joining) is None or not joining.sites:
        return
    rows = sorted(joining.sites, key=lambda row: row["size"])
    size, mean, low, high = _columns(rows, "size", "gain", "low", "high")
    axis = Axis(f"Fall in {joining.total['loss']}")
    caption = f"Each site's gain from joining, for {findings.evidence.short_label(joining.cell)}."
    if len(rows) <= MANY_SITES:
        names = Axis("", categories=tuple(row["site"] for row in rows))
        points = Series("", _style(0, None), mean, np.arange(len(rows)), x_range=(low, high))
        panel = Panel("", axis, names, [_upright(0, len(rows)), points])
        caption += " The smallest site is first, and bars are 95% intervals."
    else:
        points = Series("", Style(_COLOURS[0], None, "."), size, mean)
        panel = Panel("", Axis("Patients at the site", log=True), axis, [_ZERO, points])
        caption += " A small site's point is mostly noise, so judge by the bands."
    if withheld := joining.total["sites"] - len(rows):
        caption += f" Left out for small counts: {counted(withheld, 'site')}."
    yield Chart("gain_by_site", caption, [panel])


def _upright(x: float, rows: int) -> Series:
    return Series("", Style(GREY, DASHES[2]), [x, x], [-0.5, rows - 0.5])


def how_many(findings: Findings) -> Iterator[Chart]:
    evidence, panels = findings.evidence, []
    ladders = sorted(findings.ladders, key=lambda ladder: ladder.cells[0].is_drawn)
    labels = list(dict.fromkeys(ladder.label for ladder in ladders))
    shown = [ladder for ladder in ladders if ladder.label in labels[:MOST_LINES]]
    for axis, own in grouped(shown, lambda ladder: ladder.axis).items():
        series, unit = [], 100 if axis == "row_share" else 1
        for ladder in own:
            x = [unit * cell.value(axis) for cell in ladder.cells]
            means = np.array([evidence.mean(cell) for cell in ladder.cells], float)
            series.append(Series(ladder.label, _style(labels.index(ladder.label)), x, means))
        if (pooled := own[0].pooled) and (level := evidence.mean(pooled)) is not None:
            margin = evidence.margin * (1 if evidence.metric in LOWER_IS_BETTER else -1)
            series.append(Series(pooled.name, Style(GREY), None, level))
            series.append(Series("the margin", Style(GREY, DASHES[1]), None, level + margin))
        name = "Hospitals that train" if axis == "site_count" else "% of patients who train"
        panels.append(Panel("", Axis(name, log=True), metric_axis(evidence), series))
    if panels:
        caption = (
            f"{metric_axis(evidence).label} against the size of the federation, on the same test "
            "rows. Points are means over replicates, each with a draw of its own. A size is enough "
            "only if its whole 95% interval is within the margin; the table has the intervals."
        )
        if len(labels) > MOST_LINES:
            caption += f" Shown: {MOST_LINES} of {len(labels)} lines."
        yield Chart("how_many", caption, panels, columns=2)


def usable(findings: Findings) -> Iterator[Chart]:
    evidence, cell = findings.evidence, findings.cell
    if cell is None or not (own := decision_curve(evidence, cell)):
        return
    scores = [each for each in references_of(evidence, cell) if score_column(each.strategy)]
    calibration, decisions = [], []
    for at, each in enumerate([cell, *scores[:2]]):
        label, style = evidence.short_label(each), _style(at, DASHES[at])
        points = evidence.details(evidence.curves, ["curve", "point"], [each])
        bins = [row for _, row in points if row["curve"] == "calibration" and row["y"] is not None]
        bins.sort(key=lambda row: row["x"])
        calibration += [Series(label, style, *_columns(bins, "x", "y"))] * bool(bins)
        curve = _columns(decision_curve(evidence, each), "threshold", "net_benefit")
        decisions.append(Series(label, replace(style, marker=""), *curve))
    threshold, benefit, treat_all = _columns(own, "threshold", "net_benefit", "treat_all")
    if not calibration or not (top := max(benefit.max(), treat_all[0])) > 0:
        return
    decisions.insert(0, Series("treat all", Style(GREY, DASHES[1]), threshold, treat_all))
    decisions.append(replace(_ZERO, label="treat none"))
    last = min(1.0, 1.1 * threshold[np.maximum(benefit, treat_all) > top / 50].max())
    scale, ends = risk_scale(calibration)
    panels = [
        Panel(
            "Calibration",
            replace(scale, label="Predicted risk"),
            replace(scale, label="Observed share"),
            [Series("", DIAGONAL, ends, ends), *calibration],
        ),
        Panel(
            "Decision curve",
            Axis("Risk threshold", limits=(0, last)),
            Axis("Net benefit", limits=(-top / 20, top)),
            decisions,
        ),
    ]
    caption = (
        "Whether the risks can be acted on. Left: right risks lie on the diagonal. Right: the true "
        "positives for each patient, less the false ones weighted by the threshold's odds. "
        "Higher is better."
    )
    if not evidence.info.public_data:
        caption += (
            " A cut that would single out under five people is moved to the nearest safe one."
        )
    yield Chart("usable", caption, panels, columns=2)


def forest(findings: Findings) -> Iterator[Chart]:
    if not findings.travel:
        return
    travel = findings.travel[0]
    shown = travel.places[:MOST_IN_A_FOREST]
    names = (*(row["site"] for row in shown), "Mean", "A new one")

    def panel(label: str, summary: Summary, reference: float) -> Panel:
        def bars(intervals: list[Interval], first: int, style: Style) -> Series:
            value, low, high = np.array(intervals).T
            return Series("", style, value, first + np.arange(len(value)), x_range=(low, high))

        series = [
            _upright(reference, len(names)),
            bars(summary.places[: len(shown)], 0, _style(0, None)),
            bars([summary.mean, summary.new], len(shown), Style(_COLOURS[1], None, "D")),
        ]
        return Panel("", Axis(label), Axis("", categories=names), series)

    caption = (
        f"Each {travel.unit}, scored by a model that did not train there, the largest first "
        f"({findings.evidence.short_label(travel.cell, without=['test'])}). Bars are 95% "
        "intervals, and the last is the prediction interval."
    )
    if len(shown) < travel.total:
        caption += (
            f" Shown: {len(shown)} of {travel.total:,}. The summary covers the "
            f"{len(travel.places):,} that are large enough to judge."
        )
    panels = [
        panel("AUC", travel.auc, travel.auc.mean.value),
        panel("Observed/expected", travel.observed_expected, 1),
    ]
    yield Chart("forest", caption, panels, columns=2)


def by_site(findings: Findings) -> Iterator[Chart]:
    """With few sites, their table says it all."""
    evidence, cell = findings.evidence, findings.cell
    every = [
        row for _, row in evidence.details(evidence.tables.sites, ["site"], [cell] if cell else [])
    ]
    rows = [row for row in every if evidence.info.public_data or not withholds_mean(row)]
    rows = [row for row in rows if row["rows"] >= FEWEST_TEST_ROWS]
    if cell is None or len(every) <= MANY_SITES or not rows:
        return
    x, dots = Axis("Test rows", log=True), Style(_COLOURS[0], None, ".")
    panels = [
        Panel(
            "",
            x,
            Axis(label),
            [
                Series("", Style(GREY, DASHES[2]), None, level),
                Series("", dots, *_columns(rows, "rows", name)),
            ],
        )
        for name, label, level in (
            ("auc", "AUC", cell.estimate("within_auc").mean),
            ("observed_expected", "Observed/expected", 1),
            ("mse", "Mean squared error", cell.estimate("mse").mean),
            ("mean_residual", "Mean residual", 0),
        )
        if level is not None and any(row.get(name) is not None for row in rows)
    ]
    if panels:
        caption = (
            f"The performance at each site, for {evidence.short_label(cell)}. Shown: the "
            f"{len(rows):,} of {len(every):,} sites that have at least {FEWEST_TEST_ROWS} test rows"
            f"{'' if evidence.info.public_data else ' and no small count'}."
        )
        yield Chart("by_site", caption, panels, columns=2)
