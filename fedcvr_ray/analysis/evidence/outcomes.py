"""The outcomes of a study that are not binary, each with the configuration that stands for it."""

from dataclasses import dataclass

from fedcvr_ray.analysis.evidence.cells import CellResults, grouped
from fedcvr_ray.analysis.evidence.featured import featured
from fedcvr_ray.analysis.evidence.inference import Row
from fedcvr_ray.analysis.evidence.study import Evidence
from fedcvr_ray.results.small_counts import is_small


@dataclass(frozen=True)
class Outcome:
    evidence: Evidence
    cell: CellResults
    suffix: str
    """Tells its figures' and tables' names from those of the study's other outcomes."""

    @property
    def kind(self) -> str:
        return self.cell.kind

    @property
    def label(self) -> str:
        return self.evidence.short_label(self.cell)

    def mean(self, figure: str) -> float | None:
        return self.cell.estimate(figure).mean

    def curve(self, name: str) -> list[Row]:
        """The points that every replicate has, averaged."""
        points = self.evidence.details(self.evidence.curves, ["curve", "point"], [self.cell])
        return [
            row for _, row in points if row["curve"] == name and row["y_runs"] == len(self.cell.ok)
        ]

    def confusion(self) -> list[Row]:
        """Each cell's mean count. It is None if any replicate withheld it, or if it is small."""
        frame, keys = self.evidence.tables.confusion, ["observed", "predicted"]
        cells = []
        for _, row in self.evidence.details(frame, keys, [self.cell]):
            withheld = row["rows_runs"] < len(self.cell.ok) or (
                is_small(row["rows"]) and not self.evidence.info.public_data
            )
            cells.append(
                {key: row[key] for key in keys} | {"rows": None if withheld else row["rows"]}
            )
        return cells


def outcomes(evidence: Evidence) -> list[Outcome]:
    """One for each outcome, the binary ones too."""
    by_outcome = grouped(evidence.cells, lambda cell: cell.outcome)
    found = []
    for number, cells in enumerate(by_outcome.values(), 1):
        scored = [cell for cell in cells if not cell.is_baseline] or cells
        # Its leading metric may be withheld, or be another kind's, while it has other figures.
        cell = featured(evidence, scored) or next((each for each in scored if each.ok), None)
        if cell is not None:
            found.append(Outcome(evidence, cell, f"_{number}" * (len(by_outcome) > 1)))
    return found
