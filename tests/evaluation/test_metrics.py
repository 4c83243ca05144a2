from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit, log_expit
from sklearn import metrics as sk
from sklearn.calibration import calibration_curve
from statsmodels.discrete.discrete_model import Logit

from fedcvr_ray.evaluation.calibration import calibration_by_group, calibration_gaps
from fedcvr_ray.evaluation.curves import CURVE_POINTS, best_threshold, curve_table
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
        "log_loss": -log_expit((2 * labels - 1) * logits.astype(float)).mean(),
    }


@given(st.lists(ROWS, min_size=1, max_size=3), st.sampled_from([0.5, 0.2, 0.9]))
def test_every_metric_agrees_with_scikit_learn(sites, threshold):
    logits, labels = arrays([row for site in sites for row in site])
    bounds = np.cumsum([0, *map(len, sites)])
    sums = tally(np.stack([-logits, logits]), labels, bounds, threshold)
    by_site = group_metrics(sums)
    each = [reference(logits[a:b], labels[a:b], threshold) for a, b in pairwise(bounds)]
    for number, site in enumerate(each):
        assert {name: by_site[name][1, number] for name in site} == pytest.approx(site, nan_ok=True)

    aucs = [site["auc"] for site in each if not np.isnan(site["auc"])] or [np.nan]
    sizes = [len(rows) for rows, site in zip(sites, each, strict=True) if site["auc"] >= 0]
    expected = reference(logits, labels, threshold) | {
        "within_auc": np.average(aucs, weights=sizes or None),
        "site_auc": np.mean(aucs),
        "worst_site_auc": min(aucs),
        "site_accuracy": np.mean([site["accuracy"] for site in each]),
    }
    found = run_metrics(sums, np.ones(len(sites), bool))
    assert {name: found[name][1] for name in METRICS} == pytest.approx(expected, nan_ok=True)


@pytest.mark.parametrize("broken", [np.nan, np.inf])
def test_a_broken_logit_leaves_only_its_own_round_undefined(broken):
    logits = np.array([[broken, 0, 1], [-1, 0, 1]], np.float32)
    found = run_metrics(
        tally(logits, np.array([0, 0, 1.0]), np.array([0, 3]), 0.5), np.array([True])
    )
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

    assert y["roc"] == pytest.approx(np.interp(CURVE_POINTS, *sk.roc_curve(labels, logits)[:2]))
    precision, recall, _ = sk.precision_recall_curve(labels, logits)
    steps = [precision[recall >= max(x, 1e-9)][-1] for x in CURVE_POINTS]
    assert y["precision_recall"] == pytest.approx(steps)
    observed, predicted = calibration_curve(labels, risk, n_bins=10, strategy="quantile")
    filled = np.isfinite(y["calibration"])
    assert y["calibration"][filled] == pytest.approx(observed)
    assert table["x"][-10:][filled] == pytest.approx(predicted)
    error = np.average(abs(observed - predicted), weights=table["rows"][-10:][filled])
    expected = {"calibration_error": error, "calibration_bias": risk.mean() - labels.mean()}
    assert calibration_gaps(logits, labels) == pytest.approx(expected)


def test_calibration_and_log_loss_agree_with_statsmodels():
    rng = np.random.default_rng(0)
    bounds = np.cumsum([0, 12, 0, 40, 5000, 300])
    logits = rng.normal(-1, 2, bounds[-1]).astype(np.float32)
    labels = (rng.random(bounds[-1]) < expit(0.6 * logits + 0.3)).astype(np.float32)
    logits[-300:] = 7 - logits[-300:] / 1000  # Nearly constant, and pointing the wrong way.
    found = calibration_by_group(logits, labels, bounds)
    found["log_loss"] = group_metrics(tally(logits[None], labels, bounds, 0.5))["log_loss"][0]
    for group, (start, end) in enumerate([*pairwise(bounds), (0, bounds[-1])]):
        ours = [found[name][group] for name in found]
        if start == end:
            assert np.isnan(ours).all()
            continue
        x, y = logits[start:end].astype(float), labels[start:end]
        model = Logit(y, np.c_[np.ones(len(x)), x])
        slope = model.fit(disp=False, tol=1e-10, maxiter=100).params[1]
        expected = [slope, y.sum() / model.predict([0, 1]).sum(), -model.loglike([0, 1]) / len(y)]
        assert ours == pytest.approx(expected, abs=1e-6, rel=0)


@pytest.mark.parametrize(
    "logits", [[0, 1, 2, 3], [3, 2, 1, 0], [0, 1, 1, 3], [2, 2, 2, 2]], ids=str
)
def test_the_slope_is_undefined_for_separated_classes_or_one_logit(logits):
    rows = arrays(list(zip(logits, [0, 0, 1, 1], strict=True)))
    found = calibration_by_group(*rows, np.array([0, 4]))
    assert np.isnan(found["calibration_slope"]).all() and (found["observed_expected"] > 0).all()


def test_a_model_that_halves_low_risks_is_drawn_off_the_diagonal():
    rng = np.random.default_rng(0)
    logits = rng.normal(-4, 0.8, 200_000).astype(np.float32)
    table = curve_table(logits, (rng.random(len(logits)) < 2 * expit(logits)).astype(np.float32))
    assert table["y"][-10:] / table["x"][-10:] == pytest.approx(2, rel=0.2)
