"""The sentences about privacy's cost, the number of clients and the baselines.

Each function returns nothing for a study that cannot answer its question.
"""

from collections.abc import Sequence

from fedcvr_ray.analysis.evidence.cells import CellResults, distinct, grouped
from fedcvr_ray.analysis.evidence.contrasts import (
    Contrast,
    against_baseline,
    against_fewest_clients,
    against_no_privacy,
    is_noised,
)
from fedcvr_ray.analysis.evidence.inference import Estimate
from fedcvr_ray.analysis.evidence.study import Evidence
from fedcvr_ray.analysis.prose.guarantees import WEAK_EPSILON, holds
from fedcvr_ray.analysis.wording import (
    METRIC_NAMES,
    budgets,
    counted,
    listed,
    plain,
    score,
    scores,
)
from fedcvr_ray.measures import LOWER_IS_BETTER

LEAKY_AUC = 0.98
_FLOORS = {"site-prevalence": "knowing only the site", "site-only": "each site training alone"}
_FLOOR_METRICS = ("auc", "brier")


def leak(evidence: Evidence) -> list[str]:
    sentences = []
    if dealt := [cell for cell in evidence.cells if cell.knows_labels_by_client]:
        sentences.append(
            "Under a label-skewed partition, a patient's client is chosen by their label. So "
            f"personal models ({listed(cell.name for cell in dealt)}) gain from knowing the "
            "client, as they would not at a real hospital."
        )
    # Classes that are easily told apart, such as digits, reach such an AUC honestly.
    cells = [c for c in evidence.cells if c.kind != "classes" and not c.knows_labels_by_client]
    highest = max(distinct(cell.estimate("auc").mean for cell in cells), default=0)
    if highest > LEAKY_AUC:
        sentences.append(
            f"A pooled AUC of {score(highest)} is suspiciously high: the outcome has probably "
            "leaked into a feature. Check that each feature is known before the outcome is."
        )
    return sentences


def privacy_cost(evidence: Evidence) -> list[str]:
    """For each mechanism, the range of its costs, and the interval of the largest."""
    sign = 1 if evidence.metric in LOWER_IS_BETTER else -1
    parts: list[str] = []
    for kind, group in _by_noise(against_no_privacy(evidence)).items():
        worst = min(group, key=lambda each: each.gain)
        references = listed(
            each.reference.name if each.reference.is_baseline else "no noise" for each in group
        )
        parts.append(
            f"{scores(-each.gain for each in group)} {kind} "
            f"{strength([each.cell for each in group])}, against {references} "
            f"({interval(worst.change, len(group), sign, named=not parts)})"
        )
    return [f"In {METRIC_NAMES[evidence.metric]}, privacy costs {'; '.join(parts)}."] * bool(parts)


def more_clients(evidence: Evidence) -> list[str]:
    def step(each: Contrast) -> str:
        fewest, most = (plain(cell.value("clients")) for cell in (each.reference, each.cell))
        synthetic = " synthetic" * (each.cell.rows == "synthetic clients")
        return f"From {fewest} to {most}{synthetic} clients"

    sentences = []
    for opening, contrasts in grouped(against_fewest_clients(evidence), step).items():
        parts: list[str] = []
        for kind, group in _by_noise(contrasts).items():
            change = max(group, key=lambda each: abs(each.gain)).change
            spread = interval(change, named=not parts)
            parts.append(f"{score(change.mean, sign='+')} {kind} ({spread})")
        several = len(contrasts) > 1
        tested = ""
        if any(each.change.n > 1 for each in contrasts):
            found = sum(each.significant for each in contrasts)
            tested = "; that is " + ("significant" if found else "not significant")
            if several:
                verb = "are" if found > 1 else "is"
                tested = f"; {found or 'none'} of the {len(contrasts)} changes {verb} significant"
        sentences.append(
            f"{opening}, the {'largest ' * several}change in {METRIC_NAMES[evidence.metric]} is "
            f"{listed(parts)}{tested}."
        )
    return sentences


def baselines(evidence: Evidence) -> list[str]:
    """A model must both rank patients better than a simple baseline, and give better risks."""
    sentences = []
    for strategy, meaning in _FLOORS.items():
        found = against_baseline(evidence, strategy, _FLOOR_METRICS)
        by_cell = grouped(found, lambda each: each.cell)
        by_cell = {cell: own for cell, own in by_cell.items() if len(own) == len(_FLOOR_METRICS)}
        contrasts = [each for own in by_cell.values() for each in own]
        clauses = [_no_better(kind, group) for kind, group in _by_noise(contrasts).items()]
        if any(each.change.n > 1 for each in contrasts):
            clear = sum(all(c.significant and c.gain > 0 for c in own) for own in by_cell.values())
            verb = "are" if clear > 1 else "is"
            total = counted(len(by_cell), "configuration")
            clauses.insert(0, f"{clear or 'none'} of {total} {verb} significantly better on both")
        if clauses := list(filter(None, clauses)):
            levels = ", ".join(
                f"{METRIC_NAMES[name]} {scores(c.reference.estimate(name).mean for c in contrasts)}"
                for name in _FLOOR_METRICS
            )
            sentences.append(f"Against {meaning} ({levels}), {'; '.join(clauses)}.")
    return sentences


def interval(change: Estimate, among: int = 1, sign: int = 1, named: bool = True) -> str:
    """The interval of a change that is the largest `among` so many."""
    if change.low is None or change.high is None:
        return "one replicate"
    low, high = sorted([sign * change.low, sign * change.high])
    label = "95% interval of the largest: " if among > 1 else "95% interval "
    return f"{label * named}{score(low)} to {score(high)}"


def _no_better(kind: str, contrasts: Sequence[Contrast]) -> str:
    counts = [
        f"on {METRIC_NAMES[metric]} in {behind} of {len(own)}"
        for metric, own in grouped(contrasts, lambda each: each.metric).items()
        if (behind := sum(each.gain <= 0 for each in own))
    ]
    return f"{kind}, the mean is no better {listed(counts)}" if counts else ""


def _by_noise(contrasts: Sequence[Contrast]) -> dict[str, list[Contrast]]:
    def kind(each: Contrast) -> str:
        mechanism = each.cell.typical["mechanism"]
        return f"under {mechanism}" if is_noised(each.cell) else "without noise"

    return grouped(contrasts, kind)


def strength(cells: Sequence[CellResults]) -> str:
    epsilons = [cell.worst("epsilon_patient") or 0 for cell in cells]
    covered = [epsilon for epsilon in epsilons if epsilon and holds(epsilon)]
    if not covered:
        return "with no guarantee for a patient"
    partly = " or none" * (len(covered) < len(cells))
    weak = ", which promises little" * (min(covered) > WEAK_EPSILON)
    return f"at patient ε = {budgets(covered)}{partly}{weak}"
