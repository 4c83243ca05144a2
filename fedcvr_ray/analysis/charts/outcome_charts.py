"""The figures of a time to an event, of classes and of a number."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from fedcvr_ray.analysis.charts.chart import DASHES, GREY, Axis, Chart, Heat, Panel, Series, Style
from fedcvr_ray.analysis.charts.detail_charts import DIAGONAL, risk_scale
from fedcvr_ray.analysis.evidence.cells import distinct
from fedcvr_ray.analysis.evidence.outcomes import Outcome
from fedcvr_ray.analysis.wording import MISSING, plain

MOST_CLASSES = 12
_MODEL = Style("#0072B2", (), "o")


def outcome_charts(outcome: Outcome) -> Iterator[Chart]:
    makers = {"survival": _survival, "classes": _confusion, "number": _residuals}
    for chart in makers[outcome.kind](outcome) if outcome.kind in makers else ():
        yield replace(chart, name=chart.name + outcome.suffix)


def _points(outcome: Outcome, name: str) -> np.ndarray:
    return np.array([[row[axis] for row in outcome.curve(name)] for axis in "xy"], float)


def _merging(outcome: Outcome) -> str:
    merged = " Points that rest on fewer than five people are merged or left out."
    return merged * (not outcome.evidence.info.public_data)


def _survival(outcome: Outcome) -> Iterator[Chart]:
    bins, horizon, panels = _points(outcome, "risk_bins"), outcome.cell.typical["horizon"], []
    if bins.size:
        series = Series("", _MODEL, *bins)
        scale, ends = risk_scale([series])
        x, y = (replace(scale, label=f"{name} risk") for name in ("Predicted", "Observed"))
        title = f"Calibration at time {plain(horizon)}"
        panels.append(Panel(title, x, y, [Series("", DIAGONAL, ends, ends), series]))
    lines = [
        Series(label, style, *np.c_[[0, 0], points])
        for name, label, style in (
            ("mean_risk", "mean predicted", replace(_MODEL, marker="")),
            ("observed_risk", "Kaplan-Meier", Style("#000000", None, "s")),
        )
        if (points := _points(outcome, name)).size
    ]
    if lines:
        panels.append(Panel("Risk over time", Axis("Time"), Axis("Risk of an event"), lines))
    if panels:
        caption = (
            f"Predicted and observed risks on the test rows, for {outcome.label}. Observed risks "
            "are Kaplan-Meier's, which allow for censoring. A calibration point is a tenth of the "
            "rows, and right risks lie on the diagonal."
        )
        yield Chart("survival", caption + _merging(outcome), panels, columns=2)


def _confusion(outcome: Outcome) -> Iterator[Chart]:
    counts = {(row["observed"], row["predicted"]): row["rows"] for row in outcome.confusion()}
    if all(count is None for count in counts.values()):
        return
    names = distinct(observed for observed, _ in counts)
    caption = f"The test rows by observed and predicted class, for {outcome.label}."
    caption += " Counts are means over replicates." * (len(outcome.cell.ok) > 1)
    if len(names) > MOST_CLASSES:
        caption += f" Shown: the {MOST_CLASSES} most common of {len(names)} classes."
        sizes = {name: sum(counts.get((name, other)) or 0 for other in names) for name in names}
        common = sorted(names, key=lambda name: -sizes[name])[:MOST_CLASSES]
        names = [name for name in names if name in common]
    grid = [[counts.get((observed, predicted)) for predicted in names] for observed in names]
    texts = [[MISSING if count is None else f"{count:,.0f}" for count in row] for row in grid]
    if any(MISSING in row for row in texts):
        caption += " A blank rests on too few people, or would give such a count away."
    x, y = (Axis(f"{side} class", categories=tuple(names)) for side in ("Predicted", "Observed"))
    yield Chart("confusion", caption, [Panel("", x, y, heat=Heat(np.array(grid, float), texts))])


def _residuals(outcome: Outcome) -> Iterator[Chart]:
    (predicted, mean), (_, squares) = (
        _points(outcome, n) for n in ("residual", "squared_residual")
    )
    if not len(predicted):
        return
    spread, x = np.sqrt(np.maximum(squares - mean**2, 0)), Axis("Predicted")
    ends = predicted[[0, -1]]
    means = [Series("", DIAGONAL, ends, ends), Series("", _MODEL, predicted, predicted + mean)]
    residuals = [
        Series("", Style(GREY, DASHES[2]), None, 0),
        Series("", replace(_MODEL, dashes=None), predicted, mean, (mean - spread, mean + spread)),
    ]
    panels = [
        Panel("Calibration", x, Axis("Observed"), means),
        Panel("Residuals", x, Axis("Observed less predicted"), residuals),
    ]
    caption = (
        f"The test rows in tenths by their prediction, for {outcome.label}, in the label's own "
        "unit. Points are means, and bars are one standard deviation of the residuals."
    )
    yield Chart("residuals", caption + _merging(outcome), panels, columns=2)
