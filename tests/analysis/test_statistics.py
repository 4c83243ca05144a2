from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from fedcvr_ray.analysis.evidence.comparisons import comparisons
from fedcvr_ray.analysis.evidence.inference import paired_test
from fedcvr_ray.analysis.evidence.trajectories import has_learned, late_stability, rounds_to_95
from fedcvr_ray.analysis.prose.answer import opening_answer
from fedcvr_ray.analysis.statistics import summary
from fedcvr_ray.study.reading import study_from
from fedcvr_ray.workflow.in_process import run_study

TWO = ["fedavg", "fedcvr"]
FOLDS = ["cleveland", "hungarian", "va"]
SEEDS = [1, 2, 3, 4, 5]


def scores(tables, strategy, metric="auc"):
    return tables.runs[tables.runs.strategy == strategy][metric].to_numpy()


@pytest.mark.parametrize("one_split", [{"split_seed": 42}, {"sites": "flamby"}])
def test_seeds_on_one_split_get_students_interval_and_test(made_up, one_split):
    tables = made_up(strategy=TWO, seed=SEEDS, rounds=2, **one_split)
    a, b = scores(tables, "fedcvr"), scores(tables, "fedavg")
    row = summary(tables).iloc[1]
    assert (row.auc_mean, row.auc_std) == pytest.approx((a.mean(), a.std(ddof=1)))
    assert (row.auc_low, row.auc_high) == pytest.approx(
        stats.t.interval(0.95, 4, a.mean(), stats.sem(a))
    )
    [test] = comparisons(tables).itertuples()
    expected = stats.ttest_rel(a, b)
    assert (test.t, test.p, test.p_plain) == pytest.approx((*expected, expected.pvalue))
    assert (test.low, test.high) == pytest.approx(tuple(expected.confidence_interval()))
    assert test.effect_size == pytest.approx((a - b).mean() / (a - b).std(ddof=1))


@pytest.mark.parametrize(("rows_per_client", "overlap"), [(None, 1033 / 4125), (8, 0.25)])
def test_repeated_splits_get_the_nadeau_bengio_correction(made_up, rows_per_client, overlap):
    tables = made_up(strategy=TWO, seed=SEEDS, rounds=2, rows_per_client=rows_per_client)
    if rows_per_client:
        tables.runs["training_rows"] = 800_000
    a, b = scores(tables, "fedcvr"), scores(tables, "fedavg")
    widening = np.sqrt(1 / 5 + overlap)
    half = stats.t.ppf(0.975, 4) * a.std(ddof=1) * widening
    assert summary(tables).auc_high[1] == pytest.approx(a.mean() + half)
    [test] = comparisons(tables).itertuples()
    t = (a - b).mean() / ((a - b).std(ddof=1) * widening)
    assert test.p == pytest.approx(2 * stats.t.sf(abs(t), 4))
    assert test.p_plain == pytest.approx(stats.ttest_rel(a, b).pvalue)


@pytest.mark.parametrize(("column", "values"), [("holdout", FOLDS), ("split_seed", [7, 8, 9])])
def test_seeds_are_averaged_within_a_fold_or_split(made_up, column, values):
    tables = made_up(strategy=TWO, seed=SEEDS, rounds=2, **{column: values})
    means = tables.runs.groupby(["strategy", column]).auc.mean()
    [test] = comparisons(tables).itertuples()
    assert test.pairs == 3
    assert test.p_plain == pytest.approx(stats.ttest_rel(means["fedcvr"], means["fedavg"]).pvalue)
    assert test.p > test.p_plain
    assert summary(tables).auc_std[1] == pytest.approx(means["fedcvr"].std())


def test_pairs_follow_the_seed_and_not_the_order_of_rows(made_up):
    tables = made_up(strategy=TWO, seed=SEEDS, rounds=2)
    shuffled = replace(tables, runs=tables.runs.sample(frac=1, random_state=0))
    assert comparisons(shuffled).t[0] == pytest.approx(comparisons(tables).t[0])


def test_each_strategy_meets_the_first_at_equal_settings(shaped):
    tables = shaped("default")
    tests, cells = comparisons(tables), tables.cells.set_index("cell")
    a, b = (cells.loc[tests[side]].reset_index() for side in ("cell_a", "cell_b"))
    assert len(tests) == 12
    assert a[["sigma", "clients"]].equals(b[["sigma", "clients"]])
    assert (set(a.strategy), set(b.strategy)) == ({"fedcvr"}, {"fedavg"})
    assert np.allclose(tests.p_bonferroni, np.minimum(1, 12 * tests.p))
    assert tests.significant.equals(tests.p < 0.05 / 12)


def test_a_setting_that_cannot_matter_matches_every_value(made_up):
    tests = comparisons(made_up(strategy=["fedavg", "fedprox"], mu=[0.01, 0.1], rounds=2))
    assert list(tests.setting) == ["mu = 0.01", "mu = 0.1"]
    assert tests.cell_b.nunique() == 1


def test_real_and_synthetic_clients_are_not_compared_unasked(shaped):
    assert comparisons(shaped("scaling")).empty


def test_planned_tests_cover_sites_convergence_and_unequal_epsilon(made_up):
    arms = {"private": {"sigma": [0.8, 1.5]}, "open": {"sigma": 0}}
    compare = [
        {"arms": ["private", "open"], "metrics": ["f1", "late_stability"]},
        {"arms": ["private", "open"], "metrics": ["auc"], "site": "va"},
    ]
    tables = made_up(arms, compare, split_seed=1, rounds=20)
    tests = comparisons(tables)
    assert list(tests.metric) == ["f1", "late_stability"] * 2 + ["auc"] * 2
    assert not tests.equal_epsilon.any()
    at_va = tables.sites[tables.sites.site == "va"].merge(tables.runs[["run_id", "sigma"]])
    expected = stats.ttest_rel(*(at_va[at_va.sigma == sigma].auc for sigma in (1.5, 0)))
    assert tests.p.iloc[-1] == pytest.approx(expected.pvalue)
    assert tests.better.iloc[-1] == "open"


def test_diverged_runs_are_counted_and_their_survivors_win_nothing(made_up):
    tables = made_up({"steady": {}, "wild": {"gain": 0.1, "diverge": (2,)}}, seed=SEEDS, rounds=5)
    row = summary(tables).iloc[1]
    assert (row.ok, row.diverged, row.failed) == (4, 1, 0)
    [test] = comparisons(tables).itertuples()
    assert test.p < 0.001
    assert (test.significant, test.verdict, test.lost_runs) == (False, "runs lost", 1)


def test_the_worst_epsilon_of_a_cell_is_reported(made_up):
    tables = made_up(sigma=1, rounds=2)
    tables.runs["epsilon"] = [1.0, 3.0, 2.0]
    assert summary(tables).epsilon[0] == 3


def test_one_run_has_a_mean_and_no_spread(shaped):
    tables = shaped("one run")
    assert summary(tables).auc_mean[0] == tables.runs.auc[0]
    assert summary(tables)[["auc_std", "auc_low"]].isna().all(axis=None)
    assert comparisons(tables).empty


def test_a_constant_difference_is_no_evidence(made_up):
    tables = made_up(strategy=TWO, split_seed=1, rounds=2)
    tables.runs["auc"] = tables.runs.strategy.map({"fedavg": 0.7, "fedcvr": 0.8})
    [test] = comparisons(tables).itertuples()
    assert (test.significant, test.verdict) == (False, "no spread")


def test_rounds_to_95_and_late_stability():
    rounds = np.arange(1, 11)
    history = np.array([0.5, 0.7, 0.77, 0.6, 0.8, 0.8, 0.8, 0.8, 0.7, 0.8])
    assert rounds_to_95(rounds, history, "auc", 0.3) == 5  # 0.77 is only 90% of the gain.
    assert rounds_to_95(rounds, 1 - history, "brier", 0.5) == 5
    assert rounds_to_95(rounds, 1 - history, "brier", 0.1) is None  # Guessing gives 0.09.
    assert late_stability(history) == pytest.approx(0.1 / np.sqrt(2))
    assert rounds_to_95(rounds, np.full(10, np.nan), "auc", 0.3) is None
    assert late_stability(history[:1]) is None


@pytest.mark.parametrize(
    ("first", "last", "brier", "learned"),
    [
        (0.50, 0.52, 0.20, False),
        (0.61, 0.62, 0.25, False),
        (0.61, 0.62, 0.20, True),
        (0.50, 0.62, 0.25, True),
        (0.80, 0.80, 0.25, True),
    ],
)
def test_chance_and_a_lucky_start_are_not_learning(first, last, brier, learned):
    assert has_learned(np.array([first, last]), brier, prevalence=0.3, rows=1000) == learned


def test_a_run_that_never_learns_has_no_rounds_to_95():
    asked = {"model": "logistic", "client_lr": [1e-9, 0.01], "rounds": 6, "local_epochs": 1}
    tables = run_study(study_from(None, asked | {"strategy": "fedavg", "seed": [1, 2]}))
    assert summary(tables).rounds_to_95_runs.tolist() == [0, 2]


def test_log_loss_and_slopes_are_not_cut_at_one_or_zero(made_up):
    tables = made_up(rounds=2)
    tables.runs[["log_loss", "calibration_slope"]] = [[1.5, -0.2], [1.6, -0.1], [1.7, 0.0]]
    row = summary(tables).iloc[0]
    assert row.log_loss_high > 1.7 and row.calibration_slope_low < -0.2


def test_the_same_runs_under_other_names_are_tested_and_counted_once(made_up):
    tables = made_up({"a": {}, "a again": {}, "b": {"gain": 0.1}, "b again": {"gain": 0.1}})
    [test] = comparisons(tables).itertuples()
    assert (test.a, test.b, test.p_bonferroni) == ("b", "a", test.p)
    assert "a and a again are the very same runs" in " ".join(opening_answer(tables))


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.lists(st.tuples(st.integers(0, 1000), st.integers(0, 1000)), min_size=2, max_size=12))
def test_any_paired_scores_agree_with_scipy(pairs):
    a, b = np.array(pairs).T / 1000
    runs = [
        [{"seed": at, "split_seed": 0, "holdout": None, "auc": x} for at, x in enumerate(side)]
        for side in (a, b)
    ]
    test = paired_test(*runs, "auc")
    if len({x - y for x, y in pairs}) == 1:
        assert test.p is None
    else:
        assert test.p == pytest.approx(stats.ttest_rel(a, b).pvalue, abs=1e-9)
