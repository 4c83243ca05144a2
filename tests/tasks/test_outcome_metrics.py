"""Each kind's metrics, worked out again from `predict` by scikit-learn, statsmodels or pairs."""

import numpy as np
import pytest
import statsmodels.api as sm
from sklearn import metrics
from sklearn.linear_model import LogisticRegression, Ridge
from statsmodels.duration.survfunc import SurvfuncRight

import fedcvr_ray
from fedcvr_ray.datasets.labels import signed_times
from fedcvr_ray.datasets.reading.schema_file import load_schema
from fedcvr_ray.export.plain_torch import PLAIN_TORCH
from fedcvr_ray.tasks.kinds import task_of


def of_number(rows):
    return {
        "mse": metrics.mean_squared_error(rows.stay, rows.predicted),
        "r2": metrics.r2_score(rows.stay, rows.predicted),
        "calibration_slope": np.polyfit(rows.predicted, rows.stay, 1)[0],
        "mean_residual": (rows.stay - rows.predicted).mean(),
    }


def of_classes(rows):
    chances, names = rows.filter(like="probability_"), ["mild", "moderate", "severe"]
    present = [name for name in names if name in set(rows.grade)]
    aucs = [metrics.roc_auc_score(rows.grade == n, rows[f"probability_{n}"]) for n in present]
    return {
        "accuracy": metrics.accuracy_score(rows.grade, rows.predicted),
        "log_loss": metrics.log_loss(rows.grade, chances, labels=names),
        "brier": sum(
            metrics.brier_score_loss(rows.grade == n, rows[f"probability_{n}"]) for n in names
        ),
        "auc": np.mean(aucs),
    }


def before(times, happened, at):
    """statsmodels' Kaplan-Meier curve just before each time."""
    curve = SurvfuncRight(times, happened)
    return np.append(1, curve.surv_prob)[np.searchsorted(curve.surv_times, at)]


def of_survival(rows):
    event, risk = ((rows.died == 1) & (rows.days <= 30)).to_numpy(), rows.risk.to_numpy()
    times = np.minimum(rows.days.to_numpy(), 30) + 0.5 * ~event  # Censoring follows a tied event.
    known = event | (times > 30)
    weights = known / before(times, ~known, times)
    pairs = event[:, None] & (times[:, None] < times)
    observed, logits = 1 - before(times, event, 30.1), np.log(risk / (1 - risk))
    fit = sm.GLM(event, sm.add_constant(logits), sm.families.Binomial(), freq_weights=weights)
    separated = risk[event].min() >= risk[known & ~event].max()
    return {
        "c_index": ((np.sign(risk[:, None] - risk) + 1) / 2)[pairs].mean(),
        "auc": metrics.roc_auc_score(event, risk, sample_weight=weights),
        "brier": np.mean(weights * (risk - event) ** 2),
        "observed_risk": observed,
        "observed_expected": observed / risk.mean(),
        "calibration_slope": np.nan if separated else fit.fit().params[1],
    }


REFERENCES = {"number": of_number, "classes": of_classes, "survival": of_survival}


@pytest.mark.parametrize("model", ["linear", "mlp-8"])
def test_a_saved_model_predicts_the_runs_metrics(data, cohort, kind, model, tmp_path):
    rows = cohort.assign(marker=cohort.marker.round())  # Many rows now tie in their scores.
    rows = rows[(rows.site != "h2") | (rows.grade != "severe")].reset_index(drop=True)
    results = fedcvr_ray.run(**data(kind, rows), model=model, rounds=30)
    tested = rows.iloc[results.predictions().row - 1]
    path = results.model().save(tmp_path / "model.safetensors")
    predicted = fedcvr_ray.load_model(path).predict(tested[["age", "sex", "marker"]])
    tested = tested.join(predicted)

    sites, groups = results.sites.set_index("site"), results.subgroups.set_index("group")
    for stored, own in [
        (results.runs.iloc[0], tested),
        (sites.loc["h2"], tested[tested.site == "h2"]),
        (groups.loc["f"], tested[tested.sex == "f"]),
    ]:
        expected = REFERENCES[kind](own)
        assert dict(stored[list(expected)]) == pytest.approx(expected, 1e-5, 1e-5, nan_ok=True)
    lead = results.runs.report_metric[0]
    assert results.rounds[lead].iloc[-1] == pytest.approx(results.runs[lead][0], abs=1e-9)

    exec(PLAIN_TORCH, plain := {})
    columns = {"number": "predicted", "classes": "probability_", "survival": "risk_"}[kind]
    by_torch = plain["risks"](path, tested[["age", "sex", "marker"]].to_dict("records"))
    assert by_torch.numpy().ravel() == pytest.approx(
        predicted.filter(like=columns).to_numpy().ravel(), abs=1e-5
    )


def test_the_confusion_matrix_is_scikit_learns(data):
    results = fedcvr_ray.run(**data("classes"), model="linear", rounds=20)
    rows = results.predictions()
    expected = metrics.confusion_matrix(rows.label, rows.predicted)
    assert results.confusion.rows.tolist() == expected.ravel().tolist()


def test_the_curve_of_observed_risk_is_kaplan_meiers(data):
    results = fedcvr_ray.run(**data("survival"), model="linear", rounds=2)
    rows, curves = results.predictions(), results.curves.groupby("curve").y.agg(list)
    survival = before(rows.time + 0.5 * (1 - rows.label), rows.label, [3.1, 10.1, 30.1])
    assert curves["observed_risk"] == pytest.approx(1 - survival)
    assert curves["mean_risk"] == pytest.approx(
        rows[["risk_3", "risk_10", "risk_30"]].mean().values
    )


def test_the_linear_fits_are_scikit_learns_and_statsmodels(data, cohort):
    number, classes, survival = (task_of(load_schema(data(k)["schema"]).label) for k in REFERENCES)
    rows = np.c_[(cohort.age - 55) / 10, cohort.marker].astype(np.float32)

    stay = cohort.stay.to_numpy(np.float32)
    ridge = Ridge(alpha=30).fit(rows, stay)
    assert number.linear_fit(rows, stay, 30) == pytest.approx(
        [*ridge.coef_, ridge.intercept_], 1e-4
    )

    grades = np.unique(cohort.grade, return_inverse=True)[1].astype(np.float32)
    ours = classes.predicted(classes.linear_outputs(classes.linear_fit(rows, grades, 30))(rows), 0)
    theirs = LogisticRegression(C=1 / 30, tol=1e-8).fit(rows, grades).predict_proba(rows)
    assert ours["probability_severe"] == pytest.approx(theirs[:, 2], abs=1e-3)

    periods = []
    for row, died, days in zip(rows, cohort.died, cohort.days, strict=True):
        for at, (start, end) in enumerate([(0, 3), (3, 10), (10, 30)]):
            share = 1 if died or days > end else (days - start) / (end - start)
            periods.append([*row, *np.eye(3)[at], died and days <= end, share])
            if days <= end:
                break
    table = np.array(periods)
    fit = sm.GLM(table[:, 5], table[:, :5], sm.families.Binomial(), freq_weights=table[:, 6]).fit()
    weights = survival.linear_fit(rows, signed_times(cohort.died, cohort.days, 30), 1e-6)
    # The intercepts have a weak prior.
    assert np.delete(weights, 2) == pytest.approx(fit.params, abs=0.02)


def test_the_gain_from_joining_is_in_each_kinds_own_loss(data, cohort, kind):
    results = fedcvr_ray.run(**data(kind), model="linear")
    everyone = results.gains.set_index("scope").loc["all"]
    loss = results.runs["mse" if kind == "number" else "brier"][0]
    assert everyone.loss_joined == pytest.approx(loss, 1e-5)
    assert everyone.loss_alone == pytest.approx(loss, 0.15)
    assert everyone.gain == pytest.approx(everyone.loss_alone - loss, abs=1e-4)


@pytest.mark.parametrize("kind", ["number", "survival"])
def test_the_equation_gives_the_predictions(data, cohort, kind):
    results = fedcvr_ray.run(**data(kind), strategy="pooled-linear")
    terms, row = results.coefficients, cohort.iloc[0]
    slopes = terms.set_index("term").coefficient
    score = slopes.age * row.age + slopes.marker * row.marker + slopes["sex=m"] * (row.sex == "m")
    sums = terms.coefficient[terms.term == "intercept"].to_numpy() + score
    by_hand = sums[0] if kind == "number" else 1 - np.prod(1 / (1 + np.exp(sums)))
    assert results.model().predict(cohort[:1]).iloc[0, 1] == pytest.approx(by_hand, 1e-5)
    assert terms.odds_ratio.notna().any() == (kind == "survival")
