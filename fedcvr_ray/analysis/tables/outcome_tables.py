"""The tables behind the figures of a time to an event, of classes and of a number."""

from fedcvr_ray.analysis.evidence.outcomes import Outcome
from fedcvr_ray.analysis.tables.columns import WHO, about, count, number, words
from fedcvr_ray.analysis.tables.table_files import Column, ReportTable


def outcome_table(outcome: Outcome) -> ReportTable:
    """It has no rows for a binary outcome."""
    if outcome.kind == "classes":
        name, title, rows = "confusion", "The confusion matrix", outcome.confusion()
        columns = [words("Observed", "observed"), words("Predicted", "predicted")]
    else:
        name = "residuals" if outcome.kind == "number" else "survival"
        title = "Residuals" if outcome.kind == "number" else "Predicted and observed risks"
        curves = ("residual", "squared_residual", "risk_bins", "observed_risk", "mean_risk")
        points = [point for curve in curves for point in outcome.curve(curve)]
        rows = [{key: point[key] for key in ("curve", "x", "y", "rows")} for point in points]
        columns = [words("Curve", "curve"), number("x", "x"), number("y", "y")]
    every: list[Column] = [*WHO, *columns, count("Test rows", "rows")]
    rows = [about(outcome.evidence, outcome.cell) | row for row in rows]
    return ReportTable(name + outcome.suffix, title, "Means over replicates.", rows, every)
