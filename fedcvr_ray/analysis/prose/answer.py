"""The report's opening answer and privacy statement, as plain text."""

from collections import Counter

from fedcvr_ray.analysis.evidence.cells import distinct, grouped
from fedcvr_ray.analysis.evidence.comparisons import comparison_rows
from fedcvr_ray.analysis.evidence.inference import Row
from fedcvr_ray.analysis.evidence.standings import Standing, standings
from fedcvr_ray.analysis.evidence.study import Evidence
from fedcvr_ray.analysis.prose import context, questions
from fedcvr_ray.analysis.prose.guarantees import guarantee, holds, privacy_paragraphs
from fedcvr_ray.analysis.wording import (
    METRIC_NAMES,
    counted,
    listed,
    scores,
)
from fedcvr_ray.results.tables import Tables

_NO_WINNER = {
    "within noise": "the lead is within noise",
    "identical": "the leading results are identical",
    "no spread": "the replicates do not vary, so noise cannot be judged",
    "too few pairs": "there are too few replicates to judge a lead",
    "runs lost": "runs that did not finish leave nothing to test",
}


def opening_answer(tables: Tables) -> list[str]:
    """What the study found, in a few short paragraphs."""
    evidence = Evidence(tables)
    return answer_paragraphs(evidence, standings(evidence), comparison_rows(evidence))


def privacy_statement(tables: Tables) -> list[str]:
    """What the runs guarantee, to whom, and what they do not."""
    return privacy_paragraphs(Evidence(tables))


def headline(evidence: Evidence, settings: list[Standing]) -> list[str]:
    """The answers to the study's main questions, a paragraph each, with their intervals."""
    paragraphs = [
        questions.leak(evidence),
        questions.privacy_cost(evidence),
        questions.more_clients(evidence),
        _contest(evidence, [standing for standing in settings if standing.tests]),
        questions.baselines(evidence),
    ]
    return [" ".join(sentences) for sentences in paragraphs if sentences]


def answer_paragraphs(evidence: Evidence, settings: list[Standing], tests: list[Row]) -> list[str]:
    paragraphs = [
        _tested(tests, "planned test") if evidence.info.compare else [],
        _duplicates(settings),
        _tested(tests, "paired test") if _add_to_the_contest(evidence, settings, tests) else [],
        context.denoising(evidence),
        context.by_guarantee(evidence) + context.trends(evidence),
        context.within_sites_and_calibration(evidence),
        context.references(evidence),
        context.unlabelled(evidence),
        _replication(evidence) + context.tuning(evidence),
        context.lost_runs(evidence) + context.undefined(evidence),
    ]
    details = [" ".join(sentences) for sentences in paragraphs if sentences]
    return headline(evidence, settings) + details


def _contest(evidence: Evidence, contests: list[Standing]) -> list[str]:
    if not contests:
        return []
    metric = METRIC_NAMES[evidence.metric]

    def share(some: list[Standing], every: str = "each") -> str:
        number = f"{every} of the" if len(some) == len(contests) else f"{len(some)} of"
        return f" in {number} {len(contests)} settings" if len(contests) > 1 else ""

    clear = [standing for standing in contests if standing.verdict == "beyond noise"]
    of_strategies = all(len({c.strategy for c in s.ranked}) == len(s.ranked) for s in contests)
    among = " among the strategies" * of_strategies
    sentences = []
    by_winner = grouped(clear, lambda standing: standing.ranked[0].name)
    for name, won in sorted(by_winner.items(), key=lambda item: -len(item[1]))[:3]:
        places = [_place(standing) for standing in won]
        where = "; ".join(places[:3]) + ("; and others" if len(places) > 3 else "")
        sentences.append(
            f"{name} has the best {metric} by more than noise{share(won)}, "
            f"ahead by {_leads(won)}: {where}."
        )
    if len(by_winner) > 3:
        sentences.append(f"The table names {counted(len(by_winner) - 3, 'further winner')}.")
    for outcome, reason in _NO_WINNER.items():
        if tied := [standing for standing in contests if standing.verdict == outcome]:
            size = ""
            if outcome in ("within noise", "too few pairs") and (leads := _leads(tied)):
                size = f", at {leads}" if outcome == "within noise" else f" of {leads}"
            gaps = [standing.tests[0].difference for standing in tied]
            if outcome == "within noise" and any((g.low or 0) * (g.high or 0) > 0 for g in gaps):
                reason += f" after correcting for {counted(tied[0].family, 'comparison')}"
            where = share(tied, "either" if len(contests) == 2 else "any")
            sentences.append(f"There is no winner{among} on {metric}{where}: {reason}{size}.")
    if len(contests) == 1 and not clear:
        rivals = zip(contests[0].ranked[1:], contests[0].verdicts, strict=True)
        if behind := [cell.name for cell, outcome in rivals if outcome == "beyond noise"]:
            sentences.append(f"Behind the best mean by more than noise: {listed(behind)}.")
    if unequal := [standing for standing in contests if not standing.equal_epsilon]:
        sentences.append(f"The rivals are at unequal ε{share(unequal)}.")
    return sentences


def _leads(contests: list[Standing]) -> str:
    """How far the best mean is from the next, with the interval of the largest such lead."""
    gaps = [each.tests[0].difference for each in contests if each.tests[0].difference.n]
    if not gaps:
        return ""
    largest = max(gaps, key=lambda gap: abs(gap.mean or 0))
    spread = questions.interval(largest, len(gaps), -1 if (largest.mean or 0) < 0 else 1)
    return f"{scores(abs(gap.mean or 0) for gap in gaps)} ({spread})"


def _duplicates(settings: list[Standing]) -> list[str]:
    """Says which contenders are one and the same."""
    groups = Counter(
        names
        for standing in settings
        for same in standing.duplicates
        if len(names := tuple(distinct(cell.name for cell in same))) > 1
    )
    return [
        f"{listed(names)} are the very same runs"
        + (f" in {count} of {len(settings)} settings" if count < len(settings) else "")
        + ", so they are not rivals and count once."
        for names, count in groups.most_common(3)
    ]


def _place(standing: Standing) -> str:
    winner = standing.ranked[0]
    if standing.setting and not holds(winner.worst("epsilon")):
        return standing.setting
    asked = winner.noise and winner.noise[0] == "epsilon_patient" and winner.value("noise")
    return ", ".join(filter(None, [standing.setting, "" if asked else guarantee(winner)]))


def _replication(evidence: Evidence) -> list[str]:
    estimates = [cell.estimate(evidence.metric) for cell in evidence.federated or evidence.cells]
    by_unit = grouped((each for each in estimates if each.n > 1), lambda each: each.unit)
    if not by_unit or len(evidence.cells) == 1:
        return []
    sizes = {unit: max(each.n for each in group) for unit, group in by_unit.items()}
    units = " or ".join(
        counted(n, unit) + (" on the same test rows" if unit == "seed" else "")
        for unit, n in sizes.items()
    )
    caution = "; so few can miss a real difference" if min(sizes.values()) < 5 else ""
    return [f"Noise is judged by corrected paired t-tests over {units}{caution}."]


def _add_to_the_contest(evidence: Evidence, settings: list[Standing], tests: list[Row]) -> bool:
    """Among many rivals, some may differ from the first although none is clear of all."""
    many = any(len(standing.ranked) > 2 for standing in settings)
    return many and not evidence.info.compare and any(test["significant"] for test in tests)


def _tested(tests: list[Row], kind: str) -> list[str]:
    if not tests:
        return []
    found = [test for test in tests if test["significant"]]
    shows = f"{len(found)} show" if len(found) > 1 else "one shows" if found else "none shows"
    sentences = [f"Of {counted(len(tests), kind)}, {shows} a difference beyond noise."]
    by_pair = grouped(found, lambda test: (test["better"], test["a"], test["b"]))
    for (better, a, b), group in list(by_pair.items())[:4]:
        measures = listed(
            METRIC_NAMES[test["metric"]] + (f" at {test['site']}" if test["site"] else "")
            for test in group
        )
        places = distinct(test["setting"] for test in group)
        tested = distinct(test["setting"] for test in tests if (test["a"], test["b"]) == (a, b))
        where = f" in {len(places)} of {len(tested)} settings" if len(tested) > 1 else ""
        unequal = "" if all(test["equal_epsilon"] for test in group) else ", at unequal ε"
        sentences.append(
            f"{better} does better than {b if better == a else a} on {measures}{where}{unequal}."
        )
    return sentences + ["The paired tests below have the rest."] * (len(by_pair) > 4)
