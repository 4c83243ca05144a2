"""The answers that open the report, in words for a steering board.

Each has a verdict that can be read alone. A question that the study does not touch is left out.
"""

import math
import re
from collections.abc import Iterator, Sized
from itertools import groupby, takewhile
from typing import NamedTuple

from fedcvr_ray.analysis.evidence.cells import CellResults, grouped
from fedcvr_ray.analysis.evidence.contrasts import (
    against_fewest_clients,
    against_no_privacy,
    is_noised,
)
from fedcvr_ray.analysis.evidence.featured import (
    WEAK_EPSILON,
    Joining,
    decision_curve,
    outcome,
    references_of,
)
from fedcvr_ray.analysis.evidence.findings import Findings
from fedcvr_ray.analysis.evidence.inference import Row, paired_test
from fedcvr_ray.analysis.evidence.outcomes import outcomes
from fedcvr_ray.analysis.evidence.standings import Standing
from fedcvr_ray.analysis.evidence.study import Evidence
from fedcvr_ray.analysis.evidence.sufficiency import Ladder
from fedcvr_ray.analysis.prose import context, questions
from fedcvr_ray.analysis.prose.guarantees import holds
from fedcvr_ray.analysis.prose.outcomes import main_figures, what_it_means
from fedcvr_ray.analysis.wording import (
    METRIC_NAMES,
    budget,
    capital,
    counted,
    level,
    listed,
    percent,
    plain,
    score,
    scores,
    sizes,
    span,
)
from fedcvr_ray.measures import CALIBRATION, LOWER_IS_BETTER
from fedcvr_ray.results.disclosure import withholds_mean
from fedcvr_ray.settings import score_column

ABOUT_RIGHT = (0.9, 1.1)
"""The range in which a calibration slope or observed/expected is called about right."""
WORTH_HAVING = 0.001
"""A net benefit of one true positive in a thousand patients."""
SMALL_PLACE = 100
"""Below this many patients, prediction intervals covered too seldom in simulations."""
_MECHANISMS = {
    "secure": "secure aggregation",
    "record": "each hospital adding all its own noise",
    "central": "a trusted server adding the noise",
    "local": "noise on each client's update",
}


class Answer(NamedTuple):
    question: str
    verdict: str
    grounds: str = ""


def plain_answers(findings: Findings, settings: list[Standing]) -> list[Answer]:
    evidence = findings.evidence
    return [
        *_doubts(evidence),
        *_which_model(findings),
        *_joining(findings),
        *_how_many(findings),
        *_usable(findings),
        *_each_outcome(evidence),
        *_travel(findings),
        *_privacy_cost(evidence),
        *_more_clients(evidence),
        *_best_method([standing for standing in settings if standing.tests]),
    ]


def _doubts(evidence: Evidence) -> Iterator[Answer]:
    doubts = questions.leak(evidence) + context.lost_runs(evidence) + context.withheld(evidence)
    if doubts:
        yield Answer("Is anything amiss?", " ".join(doubts))


def _which_model(findings: Findings) -> Iterator[Answer]:
    evidence, cell = findings.evidence, findings.cell
    if cell is None:
        yield Answer("What was found?", " ".join(context.by_guarantee(evidence)))
        return
    verdict = evidence.method_name(cell)
    if is_noised(cell) or holds(cell.worst("epsilon")):  # A baseline can be private too.
        patient = cell.worst("epsilon_patient")
        verdict += f" with {_mechanism(cell)}, "
        verdict += f"at patient ε = {budget(patient)}" if holds(patient) else "with no patient ε"
    else:
        verdict += ", with no privacy guarantee"
    said = (evidence.method_name(cell), cell.typical["mechanism"])
    parts = re.split(", |: ", evidence.short_label(cell, without=["noise"]))
    if unsaid := [part for part in parts if part not in said]:
        verdict += f" ({', '.join(unsaid)})"
    grounds = []
    patients = [row for row in findings.cohort if row["kind"] == "patients"]
    if len(totals := [row for row in patients if row["site"] is None]) == 1:
        about = "about " * (not evidence.info.public_data)
        count = f"{about}{plain(totals[0]['count'])} patients at " * bool(totals[0]["count"])
        grounds.append(f"The data hold {count}{counted(len(patients) - 1, 'hospital')}.")
    if len(evidence.federated or evidence.cells) > 1:
        strong = (cell.worst("epsilon_patient") or 0) <= WEAK_EPSILON
        which = "with the strongest guarantee" if strong else "like it"
        grounds.append(f"Of the configurations {which}, it has the best mean.")
    if len({run["split_seed"] for run in cell.ok}) == 1 and cell.typical["holdout"] is None:
        grounds.append("It was tested on one split only; give several seeds for firmer answers.")
    yield Answer("Which model is judged?", f"{verdict}.", " ".join(grounds))


def _mechanism(cell: CellResults) -> str:
    return _MECHANISMS[cell.typical["mechanism"]]


def _joining(findings: Findings) -> Iterator[Answer]:
    if (joining := findings.joining) is None:
        return
    evidence, total = findings.evidence, joining.total
    ends = [joining.bands[0], joining.bands[-1]] if len(joining.bands) > 1 else []
    changes = [
        f"{_change(row)} at the {end}"
        for row, end in zip(ends, ("smallest hospitals", "largest"), strict=False)
    ]
    grounds = [
        f"Against training alone, the error of prediction ({total['loss']}) is "
        f"{listed([*changes, f'{_change(total)} over all patients'])}."
    ]
    rows = joining.bands or [total]
    verdict = f"{capital(_who_gains(joining))}."
    if any(outcome(row) == "lose" for row in rows):
        if total["adjusted_gain"] is not None and "lose" not in [
            outcome(row, "adjusted_") for row in rows
        ]:
            verdict += (
                " No size clearly loses if each hospital adjusts the model to its own event rate."
            )
        grounds.append("A hospital can lose through noise, or by differing from the others.")
    if total["adjusted_gain"] is not None and any(
        outcome(row) != outcome(row, "adjusted_") for row in rows
    ):
        grounds.append(
            "With the model's risks shifted to each hospital's own event rate, which shares "
            f"nothing, {_who_gains(joining, 'adjusted_')}."
        )
    others = [
        findings.joinings[cell]
        for cell in evidence.full_size
        if cell in findings.joinings and cell is not joining.cell
    ]
    if worse := [each.cell for each in others if outcome(each.total) == "lose"]:
        count = "all" if len(worse) == len(others) else f"{len(worse)} of the"
        which = f"{count} {len(others)} other configurations"
        named = listed(f"“{evidence.short_label(cell)}”" for cell in worse)
        grounds.append(f"Joining does harm overall with {named if len(worse) < 3 else which}.")
    if joining.cell is not findings.cell:
        verdict += f" That is for {evidence.short_label(joining.cell)}."
    if not joining.bands:
        grounds.append("With one split, the sizes are withheld; give several seeds to see them.")
    yield Answer("Should a hospital join?", verdict, " ".join(grounds))


def _change(row: Row) -> str:
    share = row["gain"] / (row["loss_alone"] or 1)
    if abs(share) < 0.005:
        return "about the same"
    return f"{abs(share):.0%} {'lower' if share > 0 else 'higher'}"


def _who_gains(joining: Joining, prefix: str = "") -> str:
    """Neighbouring bands with the same outcome are named together."""
    runs = [
        (found, list(rows))
        for found, rows in groupby(
            joining.bands or [joining.total], lambda row: outcome(row, prefix)
        )
    ]
    if len(runs) == 1:
        who = "hospitals of every size" if len(joining.bands) > 1 else "the hospitals as a whole"
        unclear = f"for {who}, the data cannot tell a gain from a loss"
        return unclear if runs[0][0] == "cannot tell" else f"{who} {runs[0][0]}"
    by_outcome: dict[str, list[str]] = {}
    for at, (found, rows) in enumerate(runs):
        fewest, most = 1 if at == 0 else rows[0]["band_from"], rows[-1]["band_to"]
        name = f"{fewest:,.0f} or more" if at == len(runs) - 1 else sizes(fewest, most)
        by_outcome.setdefault(found, []).append(name)
    gaps = len(by_outcome.get("gain", ())) > 1 and "lose" not in by_outcome
    if gaps and outcome(joining.total, prefix) == "gain":
        # Sizes that are unclear by chance would read as a dip between those that gain.
        clear = listed(by_outcome["gain"], joiner="or")
        return (
            "the hospitals gain as a whole, and no size clearly loses; the gain is clear for "
            f"those with {clear} patients"
        )
    parts: list[str] = []
    for found in (each for each in ("gain", "lose", "cannot tell") if each in by_outcome):
        names = listed(by_outcome[found], joiner="or")
        who = f"those with {names}" if parts else f"hospitals with {names} patients"
        parts.append(
            f"for {who}, the data cannot tell" if found == "cannot tell" else f"{who} {found}"
        )
    return "; ".join(parts)


def _how_many(findings: Findings) -> Iterator[Answer]:
    evidence = findings.evidence
    for axis, ladders in grouped(findings.ladders, lambda ladder: ladder.axis).items():
        question = f"How many {'hospitals' if axis == 'site_count' else 'patients'} are needed?"
        first, *others = sorted(
            ladders, key=lambda each: (findings.cell not in each.cells, each.cells[0].is_drawn)
        )
        if first.pooled is None or not first.can_tell:
            need = "several seeds" if first.pooled else "pooled-logistic on all sites and rows"
            yield Answer(question, f"The study cannot tell without {need}.")
            continue
        goal = (
            f"within {plain(evidence.margin)} of the {_metric(evidence)} with all data pooled and "
            f"no privacy ({score(evidence.mean(first.pooled), evidence.metric)})"
        )
        verdict = f"None of the sizes tried, up to {_size(first, 0)}, is surely {goal}."
        if first.sufficient:
            verdict = f"{capital(_needed(first))}: the smallest size tried that is surely {goal}."
        verdict += _perhaps_fewer(first, evidence)
        if findings.cell not in first.cells:
            verdict += f" That is for {first.label}."
        tried = listed(level(axis, cell.value(axis)) for cell in first.cells[::-1])
        by_need = grouped((each for each in others if each.can_tell), _needed)
        grounds = [
            f"For {listed((f'“{each.label}”' for each in own), 4)}: {need}."
            for need, own in list(by_need.items())[:5]
        ]
        if first.sufficient and (rows := first.sufficient[-1].estimate("training_rows").mean):
            grounds.insert(0, f"That is about {plain(float(f'{rows:.2g}'))} training rows.")
        yield Answer(question, verdict, " ".join([*grounds, f"The study tried {tried}."]))


def _perhaps_fewer(ladder: Ladder, evidence: Evidence) -> str:
    """A smaller size whose mean loss is within the margin, though its interval is not."""
    means = [loss.mean for loss in ladder.losses]
    likely = len(list(takewhile(lambda mean: mean is not None and mean <= evidence.margin, means)))
    if likely <= len(ladder.sufficient):
        return ""
    return f" {capital(_size(ladder, likely - 1))} may be enough, which more seeds could show."


def _needed(ladder: Ladder) -> str:
    count = len(ladder.sufficient)
    if not count:
        return "no size tried is surely enough"
    return _size(ladder, count - 1) + " (or perhaps fewer)" * (count == len(ladder.cells))


def _metric(evidence: Evidence) -> str:
    """Here "pooled" is kept for the model of all rows in one place."""
    return METRIC_NAMES[evidence.metric].removeprefix("pooled ")


def _size(ladder: Ladder, at: int) -> str:
    cell = ladder.cells[at]
    if ladder.axis == "site_count":
        whole = cell.typical["site_count"] is None
        return "all " * whole + counted(int(cell.value("site_count")), "hospital")
    share = cell.value("row_share")
    return "all the patients" if share == 1 else f"{percent(share)} of each hospital's patients"


def _usable(findings: Findings) -> Iterator[Answer]:
    evidence, cell = findings.evidence, findings.cell
    if cell is None:
        return
    verdict = f"Its {_metric(evidence)} is {score(evidence.mean(cell), evidence.metric)}"
    grounds = ["An AUC of 0.5 is chance, and 1 is perfect."] * evidence.metric.endswith("auc")
    grounds += what_it_means(cell, evidence.metric)
    ratio, slope = (cell.estimate(name).mean for name in ("observed_expected", "calibration_slope"))
    if ratio is not None and slope is not None:
        faults = _miscalibration(ratio, "too high", "too low")
        faults += _miscalibration(slope, "too extreme", "too close together")
        ends = [(each.low or 0, each.high or math.inf) for each in map(cell.estimate, CALIBRATION)]
        sure = not faults or any(not low <= 1 <= high for low, high in ends)
        verdict += (
            f", and its risks {'are' if sure else 'may be'} {listed(faults or ['about right'])}"
        )
        grounds.append(f"For every 100 events that it predicts, {100 * ratio:.0f} happen.")
        grounds += _groups_at_fault(evidence, cell) if not faults else []
    grounds += _net_benefit(decision_curve(evidence, cell))
    verdicts = [f"{verdict}."]
    for other in references_of(evidence, cell):
        if score_column(other.strategy):
            verdicts += _against(evidence, cell, other)
        elif other.strategy == "site-prevalence":
            grounds += _against(evidence, cell, other)
    yield Answer("Is the model usable?", " ".join(verdicts), " ".join(grounds))


def _each_outcome(evidence: Evidence) -> Iterator[Answer]:
    if len(found := outcomes(evidence)) > 1:
        figures = [(each.label, main_figures(each.cell)) for each in found]
        verdict = " ".join(f"For {label}: {text}." for label, text in figures if text)
        grounds = f"The answers above are about {found[0].cell.typical['schema']}."
        yield from [Answer("How well is each outcome predicted?", verdict, grounds)] * bool(verdict)


def _miscalibration(value: float, below: str, above: str) -> list[str]:
    return [below] * (value < ABOUT_RIGHT[0]) + [above] * (value > ABOUT_RIGHT[1])


def _groups_at_fault(evidence: Evidence, cell: CellResults) -> list[str]:
    faults = [
        (fault, f"{row['attribute']} {row['group']}")
        for _, row in evidence.details(evidence.tables.subgroups, ["attribute", "group"], [cell])
        if row.get("observed_expected") is not None
        if evidence.info.public_data or not withholds_mean(row)
        for fault in _miscalibration(row["observed_expected"], "too high", "too low")
    ]
    parts = [
        f"{fault} for {listed(group for _, group in own)}"
        for fault, own in grouped(faults, lambda pair: pair[0]).items()
    ]
    return [f"Its risks look {'; and '.join(parts)}."] if parts else []


def _net_benefit(curve: list[Row]) -> list[str]:
    """The longest stretch of thresholds at which the model beats both simple policies."""
    if not curve:
        return []
    stretches = groupby(
        curve, lambda row: row["net_benefit"] >= max(row["treat_all"], 0) + WORTH_HAVING
    )
    useful = max((list(rows) for better, rows in stretches if better), key=len, default=None)
    if useful is None:
        return ["At no threshold is acting on it better than treating everyone or no one."]
    ends = span(percent(useful[0]["threshold"]), percent(useful[-1]["threshold"]))
    return [f"Acting on it beats treating everyone or no one at risk thresholds of {ends}."]


def _against(evidence: Evidence, cell: CellResults, other: CellResults) -> list[str]:
    test = paired_test(cell.ok, other.ok, evidence.metric)
    if test.difference.mean is None:
        return []
    column = score_column(other.strategy)
    rival = f"The existing score {column}" if column else "Knowing only the hospital"
    better = (test.difference.mean > 0) != (evidence.metric in LOWER_IS_BETTER)
    judged = ", which is " + ("clearly worse" if better else "clearly better")
    judged = judged if test.significant(1) else ", which is not clearly different"
    return [f"{rival} gives {score(test.mean_b, evidence.metric)}{judged * (test.p is not None)}."]


def _travel(findings: Findings) -> Iterator[Answer]:
    question = "Will it work elsewhere?"
    if not findings.travel:
        if any("auc_error" in run for run in findings.evidence.runs):
            verdict = "The study cannot tell: under three of the held-out sites are large enough."
            yield Answer(
                question, verdict, "Hold out each site, or group small ones by holdout_by."
            )
        return
    folds, finest = findings.travel[0], findings.travel[-1]
    auc, ratio = finest.auc, finest.observed_expected.new
    place = "hospital" if finest.unit == "site" else finest.unit
    verdict = (
        f"At a new {place}, expect an AUC from {auc.new.low:.2f} to {auc.new.high:.2f}, and "
        f"{100 * ratio.low:.0f} to {100 * ratio.high:.0f} events for every 100 predicted."
    )
    shared = " and to share" * (not findings.evidence.info.public_data)
    grounds = [
        f"These are 95% prediction intervals, from the {len(finest.places):,} of {finest.total:,} "
        f"that are large enough to judge{shared}."
    ]
    if finest.places[len(finest.places) // 2]["patients"] < SMALL_PLACE:
        grounds.append("Most of those are small, so the true range may be wider.")
    if folds is not finest:
        new = folds.auc.new
        grounds.append(
            f"Each was tested with its whole {folds.unit} left out of training. For a new "
            f"{folds.unit} as a whole, expect an AUC from {new.low:.2f} to {new.high:.2f}."
        )
    cell, first = folds.cell, findings.cell
    if first is None or (cell.name, cell.noise) != (first.name, first.noise):
        verdict += f" That is for {findings.evidence.short_label(cell, without=['test'])}."
    yield Answer(question, verdict, " ".join(grounds))


def _privacy_cost(evidence: Evidence) -> Iterator[Answer]:
    """The mechanism with the strongest guarantee comes first, and of equals the cheapest."""
    contrasts = [each for each in against_no_privacy(evidence) if each.cell in evidence.full_size]
    question, sentences = "What does privacy cost?", []
    for mechanism, group in grouped(contrasts, lambda each: _mechanism(each.cell)).items():
        cells, costs = [each.cell for each in group], [-each.gain for each in group]
        weak = min(cell.worst("epsilon_patient") or 0 for cell in cells) > WEAK_EPSILON
        by_strength = grouped(group, lambda each: questions.strength([each.cell]))
        if len(by_strength) > 3:
            by_strength = {questions.strength(cells): group}
        first, *others = (
            (scores(-each.gain for each in own), strength) for strength, own in by_strength.items()
        )
        parts = [f"{first[0]} in {_metric(evidence)} {first[1]}", *map(" ".join, others)]
        sentences.append(((weak, max(costs)), f"With {mechanism}, it costs {listed(parts)}."))
    if sentences:
        verdict, *grounds = (text for _, text in sorted(sentences))
        grounds.append("A smaller ε protects a patient better.")
        yield Answer(question, verdict, " ".join(grounds))
    elif all(map(is_noised, evidence.cells)):
        yield Answer(question, "The study cannot tell without a run that has no noise (ε = inf).")


def _more_clients(evidence: Evidence) -> Iterator[Answer]:
    if not (contrasts := against_fewest_clients(evidence)):
        return
    counts = [cell.value("clients") for each in contrasts for cell in (each.reference, each.cell)]
    step = f"from {plain(min(counts))} to {level('clients', max(counts))}"
    clear = grouped((c for c in contrasts if c.significant), lambda each: each.gain > 0)
    effects = [
        f"{'helps' if helps else 'harms'}{_in_settings(own, contrasts)}"
        for helps, own in clear.items()
    ]
    verdict = f"Going {step} {listed(effects)}." if clear else f"Not clearly, {step}."
    if all(each.change.n < 2 for each in contrasts):
        verdict = "One replicate cannot tell."
    changes = scores((each.change.mean for each in contrasts), sign="+")
    grounds = f"The mean {_metric(evidence)} changes by {changes}."
    if all(each.cell.rows == "real rows" for each in contrasts):
        grounds += " The patients are the same, only divided more finely."
    yield Answer("Does the number of clients matter?", verdict, grounds)


def _best_method(contests: list[Standing]) -> Iterator[Answer]:
    if not contests:
        return
    clear = [standing for standing in contests if standing.verdict == "beyond noise"]
    winners = [
        f"“{name}” is clearly ahead{_in_settings(won, contests)}"
        for name, won in grouped(clear, lambda standing: standing.ranked[0].name).items()
    ]
    grounds = []
    if winners:
        verdict = f"{listed(winners, 4)}."
    elif all(standing.verdict == "too few pairs" for standing in contests):
        verdict = "There are too few replicates to tell."
    else:
        verdict = "None is clearly ahead of all the others."
    if any(standing.verdict == "within noise" for standing in contests):
        grounds.append(f"{'Elsewhere the' if winners else 'The'} lead could be chance.")
    if not all(standing.equal_epsilon for standing in contests):
        grounds.append("The methods do not all protect a patient equally.")
    yield Answer("Is one method best?", verdict, " ".join(grounds))


def _in_settings(some: Sized, every: Sized) -> str:
    return f" in {len(some)} of {len(every)} settings" * (len(every) > 1)
