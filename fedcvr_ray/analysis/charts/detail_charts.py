"""Figures of the final models, the clients' rows and the cost, each for a few configurations."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from fedcvr_ray.analysis.charts.chart import (
    DASHES,
    OTHER_COLOURS,
    Axis,
    Chart,
    Heat,
    Panel,
    Series,
    Style,
)
from fedcvr_ray.analysis.charts.facets import (
    MOST_LINES,
    MOST_VARIANTS,
    arrange,
    spread_out,
    style_of,
)
from fedcvr_ray.analysis.charts.sweep_charts import setting_axis
from fedcvr_ray.analysis.evidence.cells import CellResults, distinct, grouped
from fedcvr_ray.analysis.evidence.inference import Row
from fedcvr_ray.analysis.evidence.standings import Standing
from fedcvr_ray.analysis.evidence.study import Evidence
from fedcvr_ray.analysis.wording import counted, fixed, levels
from fedcvr_ray.results.assembly import records

MOST_FEATURES = 15
MOST_SITES = 7
_CURVES = {
    "roc": ("ROC", "False positive rate", "True positive rate"),
    "precision_recall": ("Precision-recall", "Recall", "Precision"),
    "calibration": ("Calibration", "Predicted risk", "Observed share"),
}
DIAGONAL = Style("#BBBBBB", DASHES[2])
WIDE_RISKS = 20
"""Risks that differ by this factor get logarithmic axes, on which the low ones can be read."""
_UNIT_SCALE = Axis("", ticks=(0, 0.5, 1), limits=(0, 1))
_DIVISION = ("clients", "partition", "alpha", "rows_per_client")


def curves(evidence: Evidence, standing: Standing) -> Iterator[Chart]:
    by_strategy = grouped(
        [c for c in evidence.cells if c in standing.ranked and c.ok], lambda c: c.strategy
    )
    styles = {
        cell: replace(style_of(evidence, cell, variant), marker="")
        for same in by_strategy.values()
        for variant, cell in enumerate(same[:MOST_VARIANTS])
    }
    cells = list(styles)[:MOST_LINES]
    points = grouped(
        evidence.details(evidence.curves, ["curve", "point"], cells),
        lambda p: (p[1]["curve"], p[0]),
    )
    panels = []
    for curve, (title, x, y) in _CURVES.items():
        series = []
        for cell in cells:
            rows = [row for _, row in points.get((curve, cell), []) if row["y"] is not None]
            marker = style_of(evidence, cell).marker if curve == "calibration" else ""
            if rows:
                xs, ys = ([row[name] for row in rows] for name in "xy")
                series.append(Series(cell.name, replace(styles[cell], marker=marker), xs, ys))
        if series:
            scale, ends = risk_scale(series) if curve == "calibration" else (_UNIT_SCALE, (0, 1))
            if curve != "precision_recall":
                series.insert(0, Series("", DIAGONAL, ends, ends))
            panels.append(Panel(title, replace(scale, label=x), replace(scale, label=y), series))
    if panels:
        caption = "The final models on the test rows, averaged over replicates"
        caption += f" ({standing.setting})." if standing.setting else "."
        if "log_loss" in evidence.tables.runs:
            caption += " A calibration point is a tenth of the rows, at its mean risk."
        else:
            caption += " These runs stored each calibration bin at its middle, not its mean risk."
        if not evidence.info.public_data:
            caption += " Steps and bins that rest on fewer than five people are merged."
        if len(cells) < len(evidence.cells):
            caption += " curves.parquet holds the curves of every run."
        yield Chart("curves", caption, panels, columns=2)


def risk_scale(series: list[Series]) -> tuple[Axis, tuple[float, float]]:
    """One scale for predicted and observed risks, and its ends, which lie just beyond them."""
    risks = np.concatenate([np.ravel([each.x, each.y]) for each in series])
    low, high = float(risks.min()), min(1.0, 1.1 * float(risks.max())) or 1.0
    if 1e-4 < low < high / WIDE_RISKS:
        return Axis("", log=True), (low, high)
    return Axis("", limits=(0, high)), (0, high)


def importance(evidence: Evidence, cell: CellResults) -> Iterator[Chart]:
    rows = evidence.details(evidence.importance(MOST_SITES), ["site", "feature"], [cell])
    drops = {(row["feature"], row["site"]): row["auc_drop"] for _, row in rows}
    if not drops:
        return
    sites = distinct(site for _, site in drops)
    by_feature = grouped(drops, lambda key: key[0])
    features = sorted(by_feature, key=lambda name: -sum(drops[key] for key in by_feature[name]))
    caption = (
        f"Permutation importance for {cell.label}: the fall in a site's AUC when one feature is "
        "shuffled among its test rows. Darker is larger."
    )
    all_sites = evidence.tables.sites.site.nunique()
    if len(features) > MOST_FEATURES or all_sites > len(sites):
        caption += (
            f" Shown: {min(len(features), MOST_FEATURES)} of {counted(len(features), 'input')}, at "
            f"the {len(sites)} largest of {counted(all_sites, 'site')}."
        )
    if len(features) > MOST_FEATURES or len(sites) == MOST_SITES or len(evidence.cells) > 1:
        caption += " tables/importance.csv holds more features, sites and configurations."
    features = features[:MOST_FEATURES]
    grid = [[drops.get((feature, site)) for site in sites] for feature in features]
    heat = Heat(np.array(grid, float), [[fixed(drop, 2) for drop in row] for row in grid])
    x, y = Axis("Site", categories=tuple(sites)), Axis("Feature", categories=tuple(features))
    yield Chart("importance", caption, [Panel("Fall in AUC when shuffled", x, y, heat=heat)])


def cost(evidence: Evidence) -> Iterator[Chart]:
    facets = arrange(
        evidence, [cell for cell in evidence.federated if cell.ok], ["clients"], most=1
    )
    if not facets.shown:
        return
    [facet] = facets.shown
    x, _ = setting_axis("Clients", distinct(c.value("clients") for c in facet.cells), log=True)
    panels = []
    for column, label, unit in (
        ("train_seconds", "Seconds a run", 1),
        ("bytes_sent", "MB sent a run", 1e6),
    ):
        series = []
        for line in facet.lines:
            means = sorted(
                (c.value("clients"), c.estimate(column).mean or np.nan) for c in line.cells
            )
            xs, ys = np.array(means).T
            series.append(Series(line.label, line.style, xs, ys / unit))
        if any(np.isfinite(each.y).any() for each in series):
            panels.append(Panel("", x, Axis(label, log=True), series))
    caption = "Mean run time and traffic against the number of clients"
    caption += f" ({facet.title})." if facet.title else "."
    if panels:
        yield Chart("cost", caption + facets.note, panels, columns=2)


def divisions(evidence: Evidence) -> dict[str, list[Row]]:
    """Each way in which the study divides the rows, with one run's rows of `partition`."""
    frame = evidence.tables.partition
    examples: dict[str, str] = {}
    for cell in evidence.full_size:
        division = {name: cell.typical.get(name) for name in _DIVISION}
        data = {name: cell.value(name) for name in ("sites", "heterogeneity")}
        if cell.ok and cell.typical["holdout"] is not None:
            data["holdout"] = cell.typical["holdout"]
        if cell.ok:
            examples.setdefault(levels(division | data), cell.typical["run_id"])
    if frame.empty:
        return {}
    rows = grouped(
        records(frame[frame.run_id.isin(list(examples.values()))]), lambda r: r["run_id"]
    )
    return {name: rows[run_id] for name, run_id in examples.items() if run_id in rows}


def partition(by_division: dict[str, list[Row]]) -> Iterator[Chart]:
    by_division = {
        name: [row for row in rows if row["client_rows"] is not None]
        for name, rows in by_division.items()
    }
    divided = [name for name, rows in by_division.items() if any(r["clients"] > 1 for r in rows)]
    shown = spread_out(divided, 4)
    largest_first = sorted(
        (r for name in shown for r in by_division[name]), key=lambda r: -r["rows"]
    )
    sites = distinct(row["site"] for row in largest_first)
    x = Axis("Quantile of a site's clients", ticks=(0, 0.5, 1), limits=(0, 1))
    axes = {
        "client_rows": Axis("Patients", log=True),
        "client_prevalence": Axis("Prevalence", ticks=(0, 0.5, 1), limits=(0, 1)),
    }
    panels = []
    for name in shown:
        by_site = grouped(by_division[name], lambda row: row["site"])
        for column, y in axes.items():
            series = [
                Series(
                    site,
                    Style(OTHER_COLOURS[at], DASHES[at % len(DASHES)]),
                    [row["quantile"] for row in by_site[site]],
                    [row[column] for row in by_site[site]],
                )
                for at, site in enumerate(sites[:MOST_SITES])
                if site in by_site and by_site[site][0][column] is not None
            ]
            if series:
                panels.append(Panel(name, x, y, series))
    if panels:
        also = " and in prevalence" * any(panel.y is axes["client_prevalence"] for panel in panels)
        caption = f"How the clients of each site differ in size{also}, in one run."
        if len(shown) < len(divided) or len(sites) > MOST_SITES:
            caption += (
                f" Shown: {len(shown)} of {counted(len(divided), 'partition')} and "
                f"{min(len(sites), MOST_SITES)} of {counted(len(sites), 'site')}."
            )
        yield Chart("partition", caption, panels, columns=2)
