"""Each cell's means, with their spread over replicates."""

import pandas as pd

from fedcvr_ray.analysis.evidence.cells import CellResults
from fedcvr_ray.analysis.evidence.inference import Row
from fedcvr_ray.analysis.evidence.study import Evidence
from fedcvr_ray.measures import ALL_FIGURES, MEASURES
from fedcvr_ray.results.tables import Tables

_SUMMARISED = tuple(dict.fromkeys([*MEASURES, *ALL_FIGURES]))
_PARTS = ("mean", "std", "low", "high")
_FIGURES = {f"{measure}_{part}" for measure in _SUMMARISED for part in _PARTS}


def summary(tables: Tables) -> pd.DataFrame:
    """A row per cell. The means cover its `ok` runs, and the others are counted beside them."""
    evidence = Evidence(tables)
    frame = pd.DataFrame([summary_row(evidence, cell) for cell in evidence.cells])
    return frame.astype({name: float for name in frame if name in _FIGURES})


def identity(evidence: Evidence, cell: CellResults) -> Row:
    """The columns that say which cell a row is about, with the axes as they were asked for."""
    axes = {
        f"{axis}_asked" if axis.startswith("epsilon") else axis: cell.asked[axis]
        for axis in evidence.info.axes
        if axis != "strategy"
    }
    return {
        "cell": cell.asked["cell"],
        "arm": cell.asked["arm"] or "",
        "strategy": cell.typical["strategy"],
    } | axes


def summary_row(evidence: Evidence, cell: CellResults) -> Row:
    statuses = [run["status"] for run in cell.runs]
    row = identity(evidence, cell)
    row |= {status: statuses.count(status) for status in ("ok", "diverged", "failed")}
    row |= {"unit": cell.estimate(evidence.metric).unit, "units": cell.estimate(evidence.metric).n}
    row |= {column: cell.worst(column) for column in ("epsilon", "epsilon_patient")}
    for measure in evidence.measured(_SUMMARISED):
        for part in (*_PARTS, "runs"):
            row[f"{measure}_{part}"] = getattr(cell.estimate(measure), part)
    return row
