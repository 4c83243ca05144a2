"""The study's family of paired tests."""

import math
from collections.abc import Iterator, Sequence

import pandas as pd

from fedcvr_ray.analysis.evidence.cells import CellResults, distinct, grouped, matching
from fedcvr_ray.analysis.evidence.inference import PairedTest, Row, paired_test
from fedcvr_ray.analysis.evidence.study import Evidence
from fedcvr_ray.analysis.wording import levels
from fedcvr_ray.measures import LOWER_IS_BETTER, MEASURES
from fedcvr_ray.results.assembly import records
from fedcvr_ray.results.tables import Tables

COLUMNS = (
    "a", "b", "setting", "metric", "site", "unit", "pairs", "mean_a", "mean_b", "difference",
    "low", "high", "effect_size", "t", "p_plain", "p", "p_bonferroni", "significant", "better",
    "verdict", "lost_runs", "equal_epsilon", "epsilon_patient_a", "epsilon_patient_b", "cell_a",
    "cell_b",
)  # fmt: skip
_DATA = ("sites", "schema", "heterogeneity")


def comparisons(tables: Tables) -> pd.DataFrame:
    """A row per test of a − b: those of [[compare]], else each strategy against the first."""
    return pd.DataFrame(comparison_rows(Evidence(tables)), columns=list(COLUMNS))


def comparison_rows(evidence: Evidence) -> list[Row]:
    asked = _planned(evidence) if evidence.info.compare else _against_first(evidence)
    # Runs are not their own rivals, and the same runs under other names make the same test.
    by_runs = grouped(
        (test for test in asked if test[0].run_ids != test[1].run_ids),
        lambda test: (frozenset([test[0].run_ids, test[1].run_ids]), *test[2:]),
    )
    family = [same[0] for same in by_runs.values()]
    by_site = {}
    if any(site for *_, site in family):
        by_site = {(row["run_id"], row["site"]): row for row in records(evidence.tables.sites)}

    def scores(cell: CellResults, site: str | None) -> list[Row]:
        if site is None:
            return cell.ok
        unscored = dict.fromkeys(MEASURES)
        return [run | unscored | by_site.get((run["run_id"], site), {}) for run in cell.ok]

    rows = []
    for a, b, metric, site in family:
        test = paired_test(scores(a, site), scores(b, site), metric)
        rows.append(_row(evidence, a, b, metric, site, test, len(family)))
    return rows


def equal_epsilon(cells: Sequence[CellResults]) -> bool:
    """Whether the cells give a patient the same guarantee, to 2%.

    Where none gives a patient any, the mechanism's own ε decides.
    """
    for column in ("epsilon_patient", "epsilon"):
        budgets = [cell.worst(column) or math.inf for cell in cells]
        if math.isfinite(min(budgets)):
            return max(budgets) <= 1.02 * min(budgets)
    return True


def verdict(test: PairedTest, family: int, complete: bool) -> str:
    """What a test shows. The survivors of a cell that lost runs prove nothing."""
    if not complete:
        return "runs lost"
    if test.difference.n < 2:
        return "too few pairs"
    if test.p is None:
        return "no spread" if test.difference.mean else "identical"
    return "beyond noise" if test.significant(family) else "within noise"


def _row(
    evidence: Evidence,
    a: CellResults,
    b: CellResults,
    metric: str,
    site: str | None,
    test: PairedTest,
    family: int,
) -> Row:
    outcome = verdict(test, family, a.complete and b.complete)
    significant = outcome == "beyond noise"
    gap = test.difference
    a_leads = ((gap.mean or 0) > 0) != (metric in LOWER_IS_BETTER)
    apart = [name for name in a.factors if len(distinct([a.factors[name], b.factors[name]])) == 2]
    shared = {
        name: b.factors[name] if value is None else value
        for name, value in a.factors.items()
        if name not in apart
    }
    name_a, name_b = (
        f"{cell.name} ({levels({name: cell.factors[name] for name in apart})})"
        if apart and len(evidence.arms[cell.arm]) > 1
        else cell.name
        for cell in (a, b)
    )
    values = (
        name_a, name_b, levels(shared), metric, site, gap.unit, gap.n, test.mean_a, test.mean_b,
        gap.mean, gap.low, gap.high, test.effect_size, test.t, test.p_plain, test.p,
        test.corrected(family), significant,
        (name_a if a_leads else name_b) if significant else None, outcome,
        len(a.runs) + len(b.runs) - len(a.ok) - len(b.ok), equal_epsilon([a, b]),
        a.worst("epsilon_patient"), b.worst("epsilon_patient"), a.asked["cell"], b.asked["cell"],
    )  # fmt: skip
    return dict(zip(COLUMNS, values, strict=True))


def _planned(evidence: Evidence) -> Iterator[tuple[CellResults, CellResults, str, str | None]]:
    arms = grouped(evidence.cells, lambda cell: cell.asked["arm"])
    for entry in evidence.info.compare:
        first, *others = (arms.get(arm, []) for arm in entry["arms"])
        for other in others:
            for a, b in _like_with_like(evidence, first, other):
                for metric in entry.get("metrics") or [evidence.metric]:
                    yield a, b, metric, entry.get("site")


def _against_first(evidence: Evidence) -> Iterator[tuple[CellResults, CellResults, str, None]]:
    """Within an arm that sweeps strategies, its first. For any other arm, the study's first."""
    contenders = list(grouped(evidence.cells, lambda cell: (cell.arm, cell.strategy)).values())
    by_arm = grouped(contenders, lambda cells: cells[0].arm)
    for in_arm in by_arm.values():
        on_its_own = len(in_arm) > 1 and not in_arm[0][0].is_baseline
        reference = in_arm[0] if on_its_own else contenders[0]
        for cells in in_arm:
            if cells is not reference:
                for a, b in _like_with_like(evidence, cells, reference):
                    if a.test == b.test and len(distinct([a.rows, b.rows])) < 2:
                        yield a, b, evidence.metric, None


def _like_with_like(
    evidence: Evidence, a: list[CellResults], b: list[CellResults]
) -> list[tuple[CellResults, CellResults]]:
    """Pair cells at equal values of each factor, but for those that set the two sides apart."""

    def values(cells: list[CellResults], name: str) -> set[object]:
        return {cell.factors[name] for cell in cells} - {None}

    def held_equal(name: str) -> bool:
        ours, theirs = values(a, name), values(b, name)
        return bool(ours & theirs) or name in _DATA

    factors = [name for name in evidence.factors if held_equal(name)]
    by_strategy = [grouped(cells, lambda cell: cell.strategy) for cells in (a, b)]
    if common := [strategy for strategy in by_strategy[0] if strategy in by_strategy[1]]:
        return [
            pair
            for strategy in common
            for pair in matching(by_strategy[0][strategy], by_strategy[1][strategy], factors)
        ]
    return matching(a, b, factors)
