import subprocess
import sys

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedcvr_ray.analysis.evidence.findings import Findings
from fedcvr_ray.analysis.evidence.study import Evidence
from fedcvr_ray.analysis.prose.answer import opening_answer, privacy_statement
from fedcvr_ray.analysis.prose.board import plain_answers
from fedcvr_ray.analysis.wording import budget, without_paths

TWO = ["fedavg", "fedcvr"]
SEEDS = [1, 2, 3, 4, 5]


def answer(tables):
    return " ".join(opening_answer(tables))


def test_a_real_difference_is_named_with_its_size_and_epsilon(made_up):
    tables = made_up(strategy=TWO, gain={"fedcvr": 0.05}, sigma=2, seed=SEEDS, rounds=2)
    means = tables.runs.groupby("strategy").auc.mean()
    lead = opening_answer(tables)[0]
    assert lead.startswith("FedCVR has the best pooled AUC by more than noise")
    assert f"{means['fedcvr'] - means['fedavg']:.3f}" in lead
    assert "patient ε = 20" in lead
    assert "unequal" not in lead


@pytest.mark.parametrize(("seed", "gain"), [(SEEDS, 0), (42, 0.1)])
def test_no_winner_is_named_within_noise_or_without_replicates(made_up, seed, gain):
    lead = opening_answer(made_up(strategy=TWO, seed=seed, gain={"fedcvr": gain}, rounds=2))[0]
    assert "no winner" in lead
    assert "Fed" not in lead


def test_a_lower_brier_score_wins(made_up):
    tables = made_up(
        strategy=TWO, gain={"fedcvr": 0.05}, report_metric="brier", seed=SEEDS, rounds=2
    )
    assert answer(tables).startswith("FedAvg has the best Brier score")


def test_a_winner_must_be_clear_of_every_rival(made_up):
    gain = {"fedcvr": 0.1, "fedadam": 0.1}
    text = answer(made_up(strategy=[*TWO, "fedadam"], gain=gain, seed=SEEDS, rounds=2))
    assert text.startswith("There is no winner")
    assert "by more than noise: FedAvg." in text


def test_runs_under_two_arms_are_not_their_own_rivals(made_up):
    tables = made_up({"a": {}, "b": {}}, strategy=TWO, gain={"fedcvr": 0.1}, seed=SEEDS, rounds=2)
    assert answer(tables).startswith("a: FedCVR has the best")


def test_rivals_at_unequal_epsilon_are_said_to_be(made_up):
    tables = made_up({"a": {}, "b": {"gain": 0.1}}, sigma=1, seed=SEEDS, rounds=2)
    tables.runs.loc[tables.runs.arm == "b", "epsilon_patient"] = 400.0
    assert "unequal ε" in opening_answer(tables)[0]


def test_the_survivors_of_divergence_do_not_win(made_up):
    text = answer(
        made_up({"steady": {}, "wild": {"gain": 0.1, "diverge": (2,)}}, seed=SEEDS, rounds=5)
    )
    assert "no winner" in text
    assert "1 diverged" in text


def test_tuning_and_the_edge_of_the_grid_are_reported(shaped):
    assert "not tuned for FedAvg and FedCVR, so" in answer(shaped("default"))
    assert "chose server_lr and mu for every run" in answer(shaped("tuned"))
    assert "grid, at mu = 0.3, so a wider grid might do better (smote)" in answer(shaped("tuned"))


@pytest.mark.parametrize("chosen", [{"mechanism": "secure", "sigma": 1}, {"server_lr": 0.3}])
def test_rates_that_were_chosen_beforehand_are_not_called_untuned(made_up, chosen):
    text = answer(made_up(strategy=TWO, rounds=2, **chosen))
    assert "chosen beforehand" in text and "not tuned" not in text


def test_insignificant_leads_are_not_counted_for_anyone(made_up):
    gain = {"fedcvr": 0.0005}
    paragraphs = opening_answer(made_up(strategy=TWO, gain=gain, sigma=[1, 2, 3], rounds=2))
    assert "no winner among the strategies on pooled AUC in any of the 3" in paragraphs[0]
    assert "Fed" not in paragraphs[0]


@pytest.mark.parametrize(("auc", "flagged"), [(0.981, True), (0.979, False)])
def test_a_nearly_perfect_auc_is_flagged_as_a_leak(made_up, auc, flagged):
    tables = made_up(rounds=2)
    tables.runs["auc"] = auc
    assert ("leaked" in opening_answer(tables)[0]) == flagged


def test_privacys_cost_needs_a_reference_and_prefers_the_same_training(made_up):
    arms = {"private": {"sigma": 2}, "other model": {"model": "logistic"}}
    assert "privacy costs" not in answer(made_up(arms, rounds=2))
    arms["pooled"] = {"strategy": "pooled-logistic"}
    assert "against pooled (" in answer(made_up(arms, rounds=2))
    tables = made_up(arms | {"plain": {"gain": 0.1}}, report_metric="brier", rounds=2)
    means = tables.runs.groupby("arm").brier.mean()
    cost = f"{means['private'] - means['plain']:.3f}".replace("-", "−")
    assert f"costs {cost} under local at patient ε = 20, which promises little" in answer(tables)


def test_a_model_that_ranks_well_but_gives_bad_risks_does_not_beat_the_site(made_up):
    arms = {"model": {"gain": 0.1}, "site": {"strategy": "site-prevalence"}}
    tables = made_up(arms, seed=SEEDS, rounds=2)
    assert "none of 1 configuration is significantly better on both" in answer(tables)
    assert "no better on Brier score in 1 of 1" in answer(tables)
    tables.runs["brier"] = 1 - tables.runs.brier
    assert "), 1 of 1 configuration is significantly better on both." in answer(tables)


def test_the_parts_of_an_arm_are_joined_unless_that_would_confuse_two_cells(made_up):
    parts = {"a / quiet": {"sigma": 0, "server_lr": 1}, "a / loud": {"sigma": 2, "server_lr": 2}}
    assert list(Evidence(made_up(parts, rounds=2)).arms) == ["a"]
    parts["a / loud"]["sigma"] = 0
    assert list(Evidence(made_up(parts, rounds=2)).arms) == list(parts)


def test_secure_states_its_trust_and_its_withheld_rounds(made_up):
    tables = made_up(mechanism="secure", sigma=1, honest_share=0.5, rounds=10)
    text = " ".join(privacy_statement(tables))
    assert "50% of the quorum" in text and "released nothing" not in text
    tables.runs["rounds_withheld"] = [0, 1, 2]
    assert "In 2 runs, 3 of 20 rounds released nothing" in " ".join(privacy_statement(tables))


def test_trends_and_denoising_are_described(made_up):
    tables = made_up(clients=[5, 50, 500], sigma=1, measure_snr=True, rounds=10)
    means = tables.runs.groupby("clients").auc.mean()
    assert f"500 clients, the change in pooled AUC is +{means[500] - means[5]:.3f} " in answer(
        tables
    )
    assert "9 times the raw update's, or 4 times" in answer(tables)


def test_the_privacy_statement_covers_private_and_open_runs(shaped):
    text = " ".join(privacy_statement(shaped("default")))
    assert "(54 runs), ε = 13.4 to 25 at δ = 1e-05" in text
    assert "replaced, ε = 26.7 to 50" in text
    assert "18 runs" in text
    assert "no per-patient guarantee" in " ".join(privacy_statement(shaped("scaling")))
    assert privacy_statement(shaped("one run"))[0].startswith("No run has a privacy guarantee")


@settings(derandomize=True, deadline=None)
@given(st.floats(1e-4, 1e7))
def test_a_printed_epsilon_is_never_understated(epsilon):
    assert epsilon * (1 - 1e-9) <= float(budget(epsilon).replace(",", "")) <= 1.0101 * epsilon


@pytest.mark.parametrize(
    ("message", "shown"),
    [
        ('File "/home/ann/my work/mine.py", line 3', 'File "mine.py", line 3'),
        (r"C:\Users\ann\mine.py: x / y, 1/2", "mine.py: x / y, 1/2"),
        ("~/ann/mine.py", "mine.py"),
    ],
)
def test_errors_lose_their_directories(message, shown):
    assert without_paths(message) == shown


def test_the_answer_needs_neither_matplotlib_nor_scipy_stats():
    code = "import sys, fedcvr_ray.analysis.prose.answer\n"
    code += "print({'matplotlib', 'scipy.stats'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


@pytest.mark.parametrize(
    ("signs", "verdict"),
    [
        ("+++", "Hospitals of every size gain."),
        ("++-", "Hospitals with under 50 patients gain; those with 50 or more lose."),
        (
            "?+?",
            "Hospitals with 20 to 49 patients gain; for those with under 20 or 50 or more, the "
            "data cannot tell.",
        ),
        (
            "+?+",
            "The hospitals gain as a whole, and no size clearly loses; the gain is clear for those "
            "with under 20 or 50 or more patients.",
        ),
    ],
)
def test_the_answer_says_which_sizes_gain_lose_or_cannot_tell(made_up, signs, verdict):
    def row(scope, sign, band=(None, None)):
        gain = {"+": 0.02, "?": 0.005, "-": -0.02}[sign]
        figures = {"gain": gain, "low": gain - 0.01, "high": gain + 0.01, "adjusted_gain": None}
        about = {"cell": 0, "scope": scope, "loss": "Brier score", "loss_alone": 0.2}
        return about | figures | {"band_from": band[0], "band_to": band[1]}

    bands = zip(signs, [(1, 19), (20, 49), (50, 99)], strict=True)
    tables = made_up(rounds=2)
    tables.study_tables["gains"] = pd.DataFrame(
        [row("all", "+"), *(row("band", *b) for b in bands)]
    )
    answers = plain_answers(Findings(Evidence(tables)), [])
    [joining] = [each for each in answers if each.question == "Should a hospital join?"]
    assert joining.verdict == verdict and "10% lower over all patients" in joining.grounds
