"""All that a steering board's answers, figures and tables are made from."""

from functools import cached_property

from fedcvr_ray.analysis.evidence.cells import CellResults
from fedcvr_ray.analysis.evidence.featured import Joining, featured, joinings
from fedcvr_ray.analysis.evidence.study import Evidence
from fedcvr_ray.analysis.evidence.sufficiency import ladders
from fedcvr_ray.analysis.evidence.travel import Travel, travels
from fedcvr_ray.results.assembly import records


class Findings:
    def __init__(self, evidence: Evidence) -> None:
        self.evidence = evidence
        self.cell = featured(evidence)
        """The configuration that the answers are about, unless they name another."""
        self.joinings = joinings(evidence)
        self.ladders = ladders(evidence)
        self.travels = {cell: own for cell in evidence.cells if (own := travels(evidence, cell))}
        self.cohort = records(evidence.tables.cohort)

    @cached_property
    def joining(self) -> Joining | None:
        cell = self._featured_among(list(self.joinings))
        return self.joinings[cell] if cell else None

    @cached_property
    def travel(self) -> list[Travel]:
        cell = self._featured_among(list(self.travels))
        return self.travels[cell] if cell else []

    def _featured_among(self, cells: list[CellResults]) -> CellResults | None:
        if self.cell in cells:
            return self.cell
        return featured(self.evidence, [cell for cell in cells if not cell.is_baseline] or cells)
