"""The one configuration that the opening answers are about, and what is known of its use."""

import math
from dataclasses import dataclass

from fedcvr_ray.analysis.evidence.cells import CellResults, distinct, grouped, matching
from fedcvr_ray.analysis.evidence.contrasts import is_noised
from fedcvr_ray.analysis.evidence.inference import Row
from fedcvr_ray.analysis.evidence.standings import ranked
from fedcvr_ray.analysis.evidence.study import Evidence
from fedcvr_ray.results.assembly import records
from fedcvr_ray.settings import is_baseline

WEAK_EPSILON = 10
"""An ε above this bounds an attacker's odds by over 20,000 to 1, which promises little."""


def featured(evidence: Evidence, among: list[CellResults] | None = None) -> CellResults | None:
    """The best mean of those with the strongest guarantee that means something, or else no noise.

    Whole federations of real rows, tested at every site and not attacked, come before all others.
    Means of different outcomes cannot be compared, so the study's first outcome does too.
    """
    pool = (evidence.federated or evidence.cells) if among is None else among
    cells = [cell for cell in pool if evidence.mean(cell) is not None]
    outcomes = distinct(cell.outcome for cell in cells)

    def preference(cell: CellResults) -> tuple[float, ...]:
        epsilon = cell.worst("epsilon_patient") or math.inf
        strength = float(f"{epsilon:.2g}") if epsilon <= WEAK_EPSILON else math.inf
        unusual = (
            is_baseline(cell.strategy),
            bool(cell.typical.get("attackers")),
            cell.typical["holdout"] is not None,
            cell.is_drawn,
            cell.rows == "synthetic clients",
            cell.knows_labels_by_client,
        )
        order = outcomes.index(cell.outcome)
        return (not cell.complete, *unusual, order, strength, is_noised(cell))

    by_preference = grouped(cells, preference)
    return ranked(by_preference[min(by_preference)], evidence.metric)[0] if cells else None


def references_of(evidence: Evidence, cell: CellResults) -> list[CellResults]:
    """The baselines that were scored on the cell's test rows."""
    pairs = matching([cell], evidence.baselines, evidence.factors)
    return [other for _, other in pairs if other.ok and other is not cell]


def decision_curve(evidence: Evidence, cell: CellResults) -> list[Row]:
    return [row for _, row in evidence.details(evidence.tables.net_benefit, ["threshold"], [cell])]


@dataclass(frozen=True)
class Joining:
    """A cell's rows of `gains`. The bands run from the smallest sites to the largest."""

    cell: CellResults
    total: Row
    bands: list[Row]
    sites: list[Row]


def joinings(evidence: Evidence) -> dict[CellResults, Joining]:
    by_cell, found = grouped(records(evidence.tables.gains), lambda row: row["cell"]), {}
    for cell in evidence.cells:
        scopes = grouped(by_cell.get(cell.asked["cell"], []), lambda row: row["scope"])
        if "all" in scopes:
            [total] = scopes["all"]
            found[cell] = Joining(cell, total, scopes.get("band", []), scopes.get("site", []))
    return found


def outcome(row: Row, prefix: str = "") -> str:
    """What a row of `gains` shows."""
    low, high = row[f"{prefix}low"] or 0, row[f"{prefix}high"] or 0
    return "gain" if low > 0 else "lose" if high < 0 else "cannot tell"
