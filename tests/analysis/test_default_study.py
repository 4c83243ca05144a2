"""Each sentence of the default study follows from its table of runs, by pandas and scipy alone.

The suite checks a shortened study. `python tests/analysis/test_default_study.py results/default`
checks the whole one.
"""

import sys
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

import fedcvr_ray
from fedcvr_ray.analysis.evidence.findings import Findings
from fedcvr_ray.analysis.evidence.standings import standings
from fedcvr_ray.analysis.evidence.study import Evidence
from fedcvr_ray.analysis.prose.answer import opening_answer
from fedcvr_ray.analysis.prose.board import plain_answers
from fedcvr_ray.analysis.wording import budget
from fedcvr_ray.cli.printing import print_outcome
from fedcvr_ray.study.reading import DEFAULT_STUDY, study_from
from fedcvr_ray.workflow.in_process import run_study
from fedcvr_ray.workflow.options import Options
from fedcvr_ray.workflow.sweep import Outcome

STRATEGIES, CLIENTS = ("fedavg", "fedcvr"), (5, 500)
LEVELS = {"without noise": [0], "under local": [0.8, 1.5], "under secure": [1, 4]}
TEST_TO_TRAIN = 1033 / 4125


@pytest.fixture(scope="module")
def shortened():
    return run_study(study_from(DEFAULT_STUDY, {"rounds": 4, "seed": [1, 2, 3, 4]}))


def text(value, sign=""):
    return f"{value:{sign}z.3f}".replace("-", "−")


def span(values):
    return " to ".join(dict.fromkeys([text(min(values)), text(max(values))]))


def error(gaps):
    return gaps.std() * np.sqrt(1 / len(gaps) + TEST_TO_TRAIN)


def interval(gaps):
    return " to ".join(map(text, stats.t.interval(0.95, len(gaps) - 1, gaps.mean(), error(gaps))))


def significant(gaps, tests):
    return 2 * stats.t.sf(abs(gaps.mean()) / error(gaps), len(gaps) - 1) * tests < 0.05


class Runs:
    def __init__(self, runs):
        self.all = runs.set_index("seed")
        federated = self.all[self.all.strategy.isin(STRATEGIES)]
        secure = federated.mechanism == "secure"
        kind = np.select(
            [secure, federated.sigma > 0], ["under secure", "under local"], "without noise"
        )
        level = federated.sigma.mask(secure, federated.epsilon_patient.round(1))
        self.cells = dict(list(federated.groupby([kind, level, "strategy", "clients"])))
        assert len(self.cells) == 20

    def of(self, kind):
        return {key: cell for key, cell in self.cells.items() if key[0] == kind}

    def baseline(self, strategy):
        return self.all[self.all.strategy == strategy]


def check_cost(runs, sentence):
    def reference(kind, strategy, clients):
        if kind == "under secure":
            return runs.baseline("pooled-logistic")
        return runs.cells["without noise", 0, strategy, clients]

    parts = sentence.split("; ")
    for kind, against, part in zip(
        ["under local", "under secure"], ["no noise", "pooled-logistic"], parts, strict=True
    ):
        cells = runs.of(kind)
        costs = [reference(kind, *key[2:]).auc - cell.auc for key, cell in cells.items()]
        epsilons = [cell.epsilon_patient.max() for cell in cells.values()]
        size = span([cost.mean() for cost in costs])
        assert f"{size} {kind} at patient ε = {budget(min(epsilons))} to " in part
        assert f" to {budget(max(epsilons))}," in part and f"against {against} (" in part
        assert f"{interval(max(costs, key=np.mean))})" in part
        assert ("promises little" in part) == (min(epsilons) > 10)


def check_clients(runs, sentence):
    found = 0
    for kind, levels in LEVELS.items():
        changes = [
            runs.cells[kind, level, strategy, 500].auc - runs.cells[kind, level, strategy, 5].auc
            for level in levels
            for strategy in STRATEGIES
        ]
        largest = max(changes, key=lambda change: abs(change.mean()))
        stated = f"{text(largest.mean(), '+')} {kind} ({interval(largest)})"
        assert stated in sentence.replace("95% interval ", "")
        found += sum(significant(change, 10) for change in changes)
    assert sentence.startswith("From 5 to 500 clients")
    assert f"; {found or 'none'} of the 10 changes" in sentence


def check_strategies(runs, sentence):
    leads = {"FedCVR": [], "FedAvg": [], None: []}
    for (kind, level, strategy, clients), cell in runs.cells.items():
        if strategy == "fedcvr":
            gaps = cell.auc - runs.cells[kind, level, "fedavg", clients].auc
            ahead = "FedCVR" if gaps.mean() > 0 else "FedAvg"
            leads[ahead if significant(gaps, 10) else None].append(gaps * np.sign(gaps.mean()))
    for name, own in leads.items():
        opening = f"{name} has the best pooled AUC" if name else "There is no winner"
        assert (opening in sentence) == bool(own)
        if own:
            part = sentence[sentence.index(opening) :].split(". ")[0]
            assert f"{len(own)} of 10 settings" in part or (len(own) == 10 and "the 10" in part)
            assert f"{span([gaps.mean() for gaps in own])} (95%" in part
            assert f"{interval(max(own, key=np.mean))})" in part


def check_baseline(runs, sentence):
    site = runs.baseline("site-prevalence")
    assert (
        f"(pooled AUC {text(site.auc.mean())}, Brier score {text(site.brier.mean())})" in sentence
    )
    clear = 0
    for kind in LEVELS:
        gains = [(c.auc - site.auc, site.brier - c.brier) for c in runs.of(kind).values()]
        clear += sum(all(g.mean() > 0 and significant(g, 40) for g in both) for both in gains)
        behind = [sum(both[at].mean() <= 0 for both in gains) for at in (0, 1)]
        counts = [
            f"on {name} in {count} of {len(gains)}"
            for name, count in zip(["pooled AUC", "Brier score"], behind, strict=True)
            if count
        ]
        assert (f"{kind}, the mean is no better {' and '.join(counts)}" in sentence) == any(behind)
    assert f", {clear or 'none'} of 20 configurations" in sentence


def check(tables):
    checks = (check_cost, check_clients, check_strategies, check_baseline)
    paragraphs = opening_answer(tables)
    for follows, sentence in zip(checks, paragraphs[:4], strict=True):
        follows(Runs(tables.runs), sentence)
    assert "not tuned" not in " ".join(paragraphs)


def test_each_sentence_follows_from_the_runs(shortened):
    check(shortened)


def plain(tables):
    evidence = Evidence(tables)
    return plain_answers(Findings(evidence), standings(evidence))


def test_the_plain_answers_follow_from_the_runs(shortened):
    runs, verdicts = (
        Runs(shortened.runs),
        {each.question: each.verdict for each in plain(shortened)},
    )
    strongest = {key: cell for key, cell in runs.of("under secure").items() if key[1] == 1}
    (*_, strategy, clients), best = max(strongest.items(), key=lambda item: item[1].auc.mean())
    judged = f"{strategy} with secure aggregation, at patient ε = 1 ({clients} clients)."
    assert verdicts["Which model is judged?"].lower() == judged
    assert verdicts["Is the model usable?"].startswith(f"Its AUC is {text(best.auc.mean())}")
    pooled = runs.baseline("pooled-logistic").auc
    costs = span([(pooled - cell.auc).mean() for cell in runs.of("under secure").values()])
    assert f"aggregation, it costs {costs} in AUC" in verdicts["What does privacy cost?"]
    bands = shortened.gains.query("scope == 'band' and cell == @best.cell.iloc[0]")
    assert (bands.high < 0).all()
    assert verdicts["Should a hospital join?"] == "Hospitals of every size lose."


def test_the_terminal_prints_the_verdicts_on_one_screen(shortened, capsys):
    verdicts = [f"{each.question} {each.verdict}" for each in plain(shortened)]
    outcome = Outcome(shortened, made=88, reused=0, left_out=0, failed=0)
    print_outcome(outcome, Path("results/default"), Options())
    printed = capsys.readouterr().out
    assert all(each in " ".join(printed.split()) for each in verdicts)
    assert max(map(len, printed.splitlines())) <= 100 and len(printed.splitlines()) <= 46


if __name__ == "__main__":
    check(fedcvr_ray.load(sys.argv[1]))
    print("Each sentence follows from the runs.")
