"""Figures of what happens round by round."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from fedcvr_ray.analysis.charts.chart import DASHES, Axis, Chart, Panel, Series, Style
from fedcvr_ray.analysis.charts.facets import arrange, references
from fedcvr_ray.analysis.charts.sweep_charts import metric_axis
from fedcvr_ray.analysis.evidence.cells import CellResults
from fedcvr_ray.analysis.evidence.study import Evidence
from fedcvr_ray.analysis.evidence.trajectories import SNR_NAMES

MOST_POINTS = 200


def convergence(evidence: Evidence) -> Iterator[Chart]:
    facets = arrange(
        evidence, [cell for cell in evidence.full_size if _has(evidence, cell, evidence.metric)]
    )
    panels = [
        Panel(
            facet.title + " † incomplete" * any(not cell.complete for cell in facet.cells),
            Axis("Round"),
            metric_axis(evidence),
            references(evidence, facet)
            + [
                _by_round(evidence, line.cells[0], evidence.metric, line.label, line.style)
                for line in facet.lines
            ],
        )
        for facet in facets.shown
    ]
    if panels:
        caption = f"{metric_axis(evidence).label} by round."
        if any(len(cell.ok) > 1 for cell in evidence.federated):
            caption += " Lines are means, and bands run from the lowest replicate to the highest."
        if any("†" in panel.title for panel in panels):
            caption += " † The means lack runs that did not finish."
        yield Chart("convergence", caption + facets.note, panels)


def signal_to_noise(evidence: Evidence) -> Iterator[Chart]:
    cells = [cell for cell in evidence.federated if _has(evidence, cell, "update_snr")]
    facets = arrange(evidence, cells, one_line=True)
    panels = []
    for facet in facets.shown:
        [line] = facet.lines
        series = [
            _by_round(evidence, line.cells[0], column, name, Style(line.style.colour, DASHES[at]))
            for at, (column, name) in enumerate(SNR_NAMES.items())
        ]
        panels.append(
            Panel(facet.title, Axis("Round"), Axis("Signal-to-noise ratio", log=True), series)
        )
    if panels:
        caption = (
            "Signal power over noise power by round, for the raw mean update, for the server's "
            "first moment, and for the first moment when its lag counts as noise. These read "
            "the un-noised update, and lie outside the privacy guarantee."
        )
        yield Chart("signal_to_noise", caption + facets.note, panels)


def _has(evidence: Evidence, cell: CellResults, column: str) -> bool:
    return bool(cell.ok) and bool(
        np.isfinite(evidence.column("rounds", column, cell.typical)).any()
    )


def _by_round(
    evidence: Evidence, cell: CellResults, column: str, label: str, style: Style
) -> Series:
    histories = [evidence.column("rounds", column, run) for run in cell.ok]
    length = min(map(len, histories))  # The number of rounds may itself have been searched.
    kept = np.linspace(0, length - 1, min(length, MOST_POINTS)).round().astype(int)
    values = np.array([history[kept] for history in histories])
    values[~np.isfinite(values)] = np.nan
    values = values[~np.isnan(values).all(axis=1)] if np.isfinite(values).any() else values
    band = (values.min(axis=0), values.max(axis=0)) if len(values) > 1 else None
    rounds = evidence.column("rounds", "round", cell.typical)[kept]
    marker = style.marker or "o" if length == 1 else ""
    return Series(label, replace(style, marker=marker), rounds, values.mean(axis=0), band)
