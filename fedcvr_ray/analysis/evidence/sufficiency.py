"""The smallest federation that is within the margin of the pooled model."""

import math
from dataclasses import dataclass
from itertools import takewhile

from fedcvr_ray.analysis.evidence.cells import CellResults, by_factors, matching
from fedcvr_ray.analysis.evidence.contrasts import POOLED
from fedcvr_ray.analysis.evidence.inference import Estimate, paired_test
from fedcvr_ray.analysis.evidence.standings import ranked
from fedcvr_ray.analysis.evidence.study import SIZES, Evidence
from fedcvr_ray.measures import LOWER_IS_BETTER


@dataclass(frozen=True)
class Ladder:
    """Federations that differ only in `site_count`, or only in `row_share`, the largest first."""

    axis: str
    label: str
    cells: list[CellResults]
    pooled: CellResults | None
    losses: list[Estimate]
    """How much worse each is than the pooled model, over paired replicates."""
    sufficient: list[CellResults]
    """The largest ones, down to the first whose loss may exceed the margin."""

    @property
    def can_tell(self) -> bool:
        return self.losses[0].high is not None


def ladders(evidence: Evidence) -> list[Ladder]:
    found = []
    for axis in (name for name in SIZES if name in evidence.factors):
        placed = [cell for cell in evidence.federated if cell.value(axis) is not None]
        for line in evidence.lines(placed, [axis]):
            if len(line) > 1:
                found.append(_ladder(evidence, axis, sorted(line, key=by_factors([axis]))[::-1]))
    return found


def _ladder(evidence: Evidence, axis: str, cells: list[CellResults]) -> Ladder:
    pooled = _pooled(evidence, cells[0])
    losses = [_loss(cell, pooled, evidence.metric) if pooled else Estimate() for cell in cells]
    within = takewhile(
        lambda pair: (
            pair[0].complete and pair[1].high is not None and pair[1].high <= evidence.margin
        ),
        zip(cells, losses, strict=True),
    )
    label = evidence.short_label(cells[0], without=[axis])
    return Ladder(axis, label, cells, pooled, losses, [cell for cell, _ in within])


def _pooled(evidence: Evidence, cell: CellResults) -> CellResults | None:
    """The best model of all rows in one place, without noise."""
    whole = [
        other
        for other in evidence.baselines
        if other.strategy in POOLED and other.complete and not other.is_drawn
        if math.isinf(other.typical["epsilon"])
    ]
    factors = [name for name in evidence.factors if name not in SIZES]
    found = [other for _, other in matching([cell], whole, factors)]
    return ranked(found, evidence.metric)[0] if found else None


def _loss(cell: CellResults, pooled: CellResults, metric: str) -> Estimate:
    gap = paired_test(cell.ok, pooled.ok, metric).difference
    return gap if metric in LOWER_IS_BETTER else gap.negated()
