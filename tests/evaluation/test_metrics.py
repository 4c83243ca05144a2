from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit
from sklearn import metrics as sk
from sklearn.calibration import calibration_curve

from fedcvr_ray.evaluation.curves import GRID, best_threshold, calibration, curve_table
from fedcvr_ray.evaluation.metrics import group_metrics, run_metrics, tally
from fedcvr_ray.evaluation.risk import risks
from fedcvr_ray.measures import METRICS

LOGITS = st.sampled_from([0.0, -0.0, 1.0, -1.0, 50.0, 51.0, -800.0]) | st.floats(-9, 9, width=32)
ROWS = st.lists(st.tuples(LOGITS, st.booleans()), min_size=1, max_size=12)


def arrays(rows):
    return np.array(rows, np.float32).T.copy()


def reference(logits, labels, threshold):
    flagged, undefined = expit(logits.astype(float)) >= threshold, {"zero_division": np.nan}
    return {
        "auc": sk.roc_auc_score(labels, logits) if len(set(labels)) == 2 else np.nan,
        "auprc": sk.average_precision_score(labels, logits) if labels.any() else np.nan,
        "f1": sk.f1_score(labels, flagged, **undefined),
        "precision": sk.precision_score(labels, flagged, **undefined),
        "recall": sk.recall_score(labels, flagged, **undefined),
        "accuracy": sk.accuracy_score(labels, flagged),
        "brier": sk.brier_score_loss(labels, expit(logits.astype(float)), pos_label=1),
    }


@given(st.lists(ROWS, min_size=1, max_size=3), st.sampled_from([0.5, 0.2, 0.9]))
def test_every_metric_agrees_with_scikit_learn(sites, threshold):
    logits, labels = arrays([row for site in sites for row in site])
    bounds = np.cumsum([0, *map(len, sites)])
    by_site = group_metrics(tally(np.stack([-logits, logits]), labels, bounds, threshold))
    each = [reference(logits[a:b], labels[a:b], threshold) for a, b in pairwise(bounds)]
    for number, site in enumerate(each):
        assert {name: by_site[name][1, number] for name in site} == pytest.approx(site, nan_ok=True)

    aucs = [site["auc"] for site in each if not np.isnan(site["auc"])] or [np.nan]
    expected = reference(logits, labels, threshold) | {
        "site_auc": np.mean(aucs),
        "worst_site_auc": min(aucs),
        "site_accuracy": np.mean([site["accuracy"] for site in each]),
    }
    found = run_metrics(by_site)
    assert {name: found[name][1] for name in METRICS} == pytest.approx(expected, nan_ok=True)


@pytest.mark.parametrize("broken", [np.nan, np.inf])
def test_a_broken_logit_leaves_only_its_own_round_undefined(broken):
    logits = np.array([[broken, 0, 1], [-1, 0, 1]], np.float32)
    found = run_metrics(group_metrics(tally(logits, np.array([0, 0, 1.0]), np.array([0, 3]), 0.5)))
    assert all(np.isnan(values[0]) and np.isfinite(values[1]) for values in found.values())


@given(st.lists(st.tuples(st.integers(-99, 99), st.booleans()), max_size=30))
def test_the_tuned_threshold_has_the_best_f1_and_is_no_patients_risk(rows):
    logits, labels = arrays([(1, True), *rows])
    logits /= 10
    risk, threshold = risks(logits), best_threshold(logits, labels)
    precision, recall, _ = sk.precision_recall_curve(labels, risk)
    best = np.max(2 * precision * recall / np.maximum(precision + recall, 1e-12))
    assert sk.f1_score(labels, risk >= threshold) == pytest.approx(best)
    assert 0 < threshold < 1 and threshold not in risk


@pytest.mark.parametrize("digits", [0, 6])
def test_curves_agree_with_scikit_learn(digits):
    rng = np.random.default_rng(digits)
    logits = rng.normal(0, 2, 3000).round(digits).astype(np.float32)
    risk = expit(logits.astype(float))
    labels = (rng.random(3000) < risk**2).astype(np.float32)
    table = curve_table(logits, labels)
    y = {name: table["y"][table["curve"] == name] for name in set(table["curve"])}

    assert y["roc"] == pytest.approx(np.interp(GRID, *sk.roc_curve(labels, logits)[:2]))
    precision, recall, _ = sk.precision_recall_curve(labels, logits)
    steps = [precision[recall >= max(x, 1e-9)][-1] for x in GRID]
    assert y["precision_recall"] == pytest.approx(steps)
    observed, predicted = calibration_curve(labels, risk, n_bins=10)
    filled = np.isfinite(y["calibration"])
    assert y["calibration"][filled] == pytest.approx(observed)
    error = np.average(abs(observed - predicted), weights=table["rows"][-10:][filled])
    expected = {"calibration_error": error, "calibration_bias": risk.mean() - labels.mean()}
    assert calibration(logits, labels) == pytest.approx(expected)


def test_a_calibration_bin_of_one_patient_looks_like_an_empty_one():
    table = curve_table(*arrays([(-5, False)] * 9 + [(5, True)]))
    assert table["rows"][-10] == 9
    assert np.isnan(table["rows"][-9:]).all() and np.isnan(table["y"][-9:]).all()
