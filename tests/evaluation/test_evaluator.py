import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from scipy.special import expit
from sklearn.metrics import recall_score, roc_auc_score

from fedcvr_ray.datasets.held_out import HeldOut
from fedcvr_ray.datasets.loading import load_dataset
from fedcvr_ray.datasets.schema import Input
from fedcvr_ray.evaluation.conclusion import conclude
from fedcvr_ray.evaluation.evaluator import Evaluator
from fedcvr_ray.evaluation.importance import MOST_CELLS, auc_drops
from fedcvr_ray.measures import METRICS
from fedcvr_ray.settings import Settings
from fedcvr_ray.training.model import build_model

LOGISTIC = Settings(model="logistic", dropout=None, clip=None, split_seed=42)
WEIGHTS = np.linspace(0.6, -0.2, 14, dtype=np.float32)


@pytest.fixture(scope="module")
def evaluator():
    dataset = load_dataset("cardio5")

    def build(validating=False, **changes):
        settings = replace(LOGISTIC, **changes)
        return Evaluator(dataset, settings, build_model(settings, 13, None), validating)

    return build


def test_rounds_score_alike_alone_together_and_in_the_conclusion(evaluator):
    scoring = evaluator()
    weights = np.random.default_rng(0).normal(size=(70, 14)).astype(np.float32)
    table, summary = scoring.score(weights), scoring.conclude(weights[-1]).summary
    assert [table[name][-1] for name in METRICS] == [summary[name] for name in METRICS]
    logits = scoring.test.features @ weights[:, :-1].T.astype(float)
    expected = [roc_auc_score(scoring.test.labels, column) for column in logits.T]
    assert table["auc"] == pytest.approx(expected, abs=1e-4)
    assert len(scoring.score(weights[:0])["auc"]) == 0


def test_memory_does_not_grow_with_rounds_times_rows(evaluator):
    scoring, weights = evaluator(), np.tile(WEIGHTS, (4000, 1))
    scoring.score(weights[:1])
    tracemalloc.start()
    scoring.score(weights)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4000 * len(scoring.test.labels)


def test_subgroups_agree_with_scikit_learn(evaluator):
    scoring = evaluator(threshold=0.3)
    test, table = scoring.test, scoring.conclude(WEIGHTS).tables["subgroups"]
    logits = scoring.model.logits(WEIGHTS[None], test.features)[0]
    assert len(table["rows"]) == 6
    for i, mask in enumerate(test.subgroups.values()):
        labels = test.labels[mask]
        assert (table["rows"][i], table["positives"][i]) == (len(labels), labels.sum())
        assert table["auc"][i] == pytest.approx(roc_auc_score(labels, logits[mask]))
        assert table["recall"][i] == pytest.approx(recall_score(labels, expit(logits[mask]) >= 0.3))


def test_importance_goes_to_the_only_feature_in_use(evaluator):
    only_age = np.eye(14, dtype=np.float32)[0]
    tables = evaluator().conclude(only_age).tables
    drops = tables["importance"]["auc_drop"].reshape(5, 13)
    assert not drops[:, 1:].any()
    assert drops[0, 0] == pytest.approx(tables["sites"]["auc"][0] - 0.5, abs=0.07)
    again = evaluator().conclude(only_age).tables["importance"]["auc_drop"]
    assert np.array_equal(again, drops.ravel())


def test_importance_samples_big_data_and_keeps_its_rare_class():
    rng, shapes = np.random.default_rng(0), []
    features = rng.normal(size=(50_000, 60)).astype(np.float32)
    labels = (features[:, 3] > 3).astype(np.float32)

    def logits_of(copies, _):
        shapes.append(copies.size)
        return copies[..., 3]

    drops = auc_drops(logits_of, HeldOut(features, labels, ("a",), np.array([0, 50_000]), {}), rng)
    assert drops[0, 3] == pytest.approx(0.5, abs=0.15)
    assert sum(shapes) <= MOST_CELLS


def test_of_many_sites_only_the_largest_get_importances():
    rng, sizes = np.random.default_rng(0), np.random.default_rng(1).permutation(np.arange(40, 90))
    rows = rng.normal(size=(sizes.sum(), 2)).astype(np.float32)
    names, labels = tuple(f"of {size}" for size in sizes), (rows[:, 1] > 0).astype(np.float32)
    test = HeldOut(rows, labels, names, np.append(0, sizes.cumsum()), {})
    inputs = [Input("unused", 0), Input("used", 1)]
    table = conclude(test, lambda _, own: own[:, 1], LOGISTIC, inputs, False).tables["importance"]
    assert set(table["site"]) == {f"of {size}" for size in range(60, 90)}
    assert not table["auc_drop"][::2].any() and (table["auc_drop"][1::2] > 0.25).all()


def test_sites_of_any_size_are_scored_and_only_a_large_one_can_be_the_worst():
    """The sites have no rows; one row; 20 visits of 2 patients; and 40 patients."""
    labels = np.array([1, *[1, 0] * 10, *[0, 1] * 20], np.float32)
    features = np.r_[0, -labels[1:21], np.linspace(-1, 1, 40)].astype(np.float32)[:, None]
    patients = np.r_[0, [1, 2] * 10, 3:43]
    test = HeldOut(features, labels, tuple("abcd"), np.array([0, 0, 1, 21, 61]), {}, patients)

    def scorer(_, rows):
        assert len(rows)
        return rows[:, 0]

    each, once = (conclude(test, scorer, LOGISTIC, [Input("x", 0)], False, n) for n in (0, 1))
    assert each.summary == once.summary
    np.testing.assert_equal(each.tables, once.tables)
    large = roc_auc_score(labels[21:], features[21:])
    assert each.summary["worst_site_auc"] == pytest.approx(large)
    assert each.summary["within_auc"] == pytest.approx(large * 40 / 60)
    assert each.tables["sites"]["patients"].tolist() == [0, 1, 2, 40]
    assert each.tables["sites"]["positive_patients"].tolist() == [0, 1, 1, 20]
    assert np.isnan(each.tables["importance"]["auc_drop"]).tolist() == [True, True, False, False]


def test_validating_gives_a_tuned_threshold_and_no_tables(evaluator):
    tuned = evaluator(validating=True, threshold="tuned").conclude(WEIGHTS)
    fixed = evaluator(validating=True, threshold=tuned.summary["threshold"]).conclude(WEIGHTS)
    assert tuned == fixed and not tuned.tables
    assert tuned.summary["f1"] > evaluator(validating=True).conclude(WEIGHTS).summary["f1"]
