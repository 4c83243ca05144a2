"""The summary of held-out sites.

`python tests/analysis/test_travel.py` prints how often its prediction intervals cover the truth.
"""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from scipy.special import expit, logit
from statsmodels.stats.meta_analysis import combine_effects

import fedcvr_ray
from fedcvr_ray.analysis.evidence.findings import Findings
from fedcvr_ray.analysis.evidence.study import Evidence
from fedcvr_ray.analysis.evidence.travel import random_effects, summarise
from fedcvr_ray.evaluation.standard_errors import auc_error, events_error
from fedcvr_ray.tasks.ridge import ridge_logistic
from tests.cohorts import made_up, settings_for

WEIGHTS = np.array([0.9, -0.6, 0.4])


@settings(max_examples=30)
@given(st.integers(0, 999), st.integers(3, 40), st.sampled_from([0, 0.1, 1]))
def test_random_effects_equal_statsmodels(seed, count, spread):
    rng = np.random.default_rng(seed)
    variances = rng.uniform(0.01, 0.3, count)
    estimates = rng.normal(1, np.sqrt(variances + spread**2))
    ours, theirs = random_effects(estimates, variances), combine_effects(estimates, variances)
    expected = theirs.mean_effect_re, theirs.sd_eff_w_re, theirs.tau2
    assert ours[:3] == pytest.approx(expected, abs=1e-4)
    reach = stats.t.ppf(0.975, count - 2) * np.sqrt(theirs.tau2 + theirs.sd_eff_w_re**2)
    assert ours.reach == pytest.approx(reach, rel=1e-3)


def delong(scores, positive):
    wins = np.sign(scores[positive][:, None] - scores[~positive]) / 2 + 0.5
    return np.sqrt(sum(wins.mean(axis).var(ddof=1) / wins.shape[1 - axis] for axis in (0, 1)))


def test_the_error_is_delongs_and_a_repeated_row_adds_nothing():
    rng = np.random.default_rng(0)
    positive = rng.random(90) < 0.3
    scores, people = rng.normal(positive).round(1), np.arange(90)
    assert auc_error(scores, positive, people) == pytest.approx(delong(scores, positive))
    thrice = (np.tile(each, 3) for each in (scores, positive, people))
    assert auc_error(*thrice) == pytest.approx(delong(scores, positive))


def test_the_error_of_the_events_is_the_binomials_and_a_repeated_row_adds_nothing():
    positive, people = np.arange(90) < 20, np.arange(90)
    assert events_error(positive, people) == pytest.approx(np.sqrt(1 / 20 - 1 / 90))
    thrice = np.tile(positive, 3), np.tile(people, 3)
    assert events_error(*thrice) == pytest.approx(np.sqrt(1 / 20 - 1 / 90))


def test_repeating_every_visit_changes_no_interval():
    rows = made_up(*[40, 150, 200] * 3)
    label = {"name": "died", "negative": [0], "positive": [1]}
    given = {"strategy": "pooled-logistic", "holdout": "each", "benchmark_data": True}
    once, thrice = (
        Findings(Evidence(fedcvr_ray.run(**settings_for(each, label), **given))).travel[0]
        for each in (rows, pd.concat([rows] * 3))
    )
    assert [row["site"] for row in once.places] == [row["site"] for row in thrice.places]
    assert thrice.observed_expected.new == pytest.approx(once.observed_expected.new, abs=0.01)
    assert thrice.auc.new == pytest.approx(once.auc.new, abs=0.01)


def test_a_study_summarises_its_groups_from_their_predictions():
    results = fedcvr_ray.run(
        sites="ist", strategy="fedavg", model="logistic", rounds=1, holdout_by="COUNTRY"
    )
    groups, sites = Findings(Evidence(results)).travel
    assert (groups.total, sites.total) == (36, 464)
    ids = dict(zip(results.runs.holdout, results.runs.run_id, strict=True))
    effects = []
    for place in groups.places:
        rows = results.predictions(ids[place["site"]])
        positive, scores = rows.label.to_numpy() > 0, rows.logit.to_numpy()
        auc = stats.mannwhitneyu(scores[positive], scores[~positive]).statistic
        auc /= positive.sum() * (~positive).sum()
        effects.append((logit(auc), (delong(scores, positive) / (auc * (1 - auc))) ** 2))
    theirs = combine_effects(*np.array(effects).T)
    assert groups.auc.mean == pytest.approx(
        expit([theirs.mean_effect_re, *theirs.conf_int()[1]]), abs=1e-4
    )


def site(rng, rows):
    """Sites differ in their mix of patients, their baseline risk and the features' strength."""
    features = rng.normal(rng.normal(0, 0.2, 3), rng.uniform(0.7, 1.3), (rows, 3))
    return features, expit(rng.normal(-1, 0.3) + rng.normal(1, 0.15) * features @ WEIGHTS)


def auc_of(scores, chances):
    """Each patient counts as `chance` of a positive, and as the rest of a negative."""
    chances = chances[np.argsort(scores)]
    below = np.cumsum(1 - chances) - (1 - chances) / 2
    return chances @ below / (chances.sum() * (1 - chances).sum())


def coverage(simulations, sizes, refit):
    """With `refit`, each of the 30 sites is scored by a model of the other 29."""
    covered = []
    for seed in range(simulations):
        rng = np.random.default_rng(seed)
        sites = [site(rng, rows) for rows in rng.integers(*sizes, 30)]
        owners = np.repeat(np.arange(30), [len(risk) for _, risk in sites])
        features, risk = map(np.concatenate, zip(*sites, strict=True))
        labels = (rng.random(len(risk)) < risk).astype(float)
        final, places = ridge_logistic(features, labels), []
        for own in owners == np.arange(30)[:, None]:
            model = ridge_logistic(features[~own], labels[~own]) if refit else final
            scores, seen = features[own] @ model[:3] + model[3], labels[own]
            error = auc_error(scores, seen > 0, people := np.arange(len(seen)))
            if not np.isnan(error):
                ratio = seen.sum() / expit(scores).sum()
                counts, spread = (len(seen), len(seen), seen.sum()), events_error(seen > 0, people)
                places.append((*counts, auc_of(scores, seen), error, ratio, spread))
        names = [
            "rows",
            "patients",
            "positives",
            "auc",
            "auc_error",
            "observed_expected",
            "events_error",
        ]
        found = summarise(None, "site", pd.DataFrame(places, columns=names).to_dict("records"))
        features, risk = site(rng, 20_000)
        scores = features @ final[:3] + final[3]
        truths = auc_of(scores, risk), risk.sum() / expit(scores).sum()
        intervals = found.auc.new, found.observed_expected.new
        covered.append([i.low <= t <= i.high for i, t in zip(intervals, truths, strict=True)])
    return np.mean(covered, axis=0)


def test_the_prediction_intervals_cover_a_new_site():
    assert coverage(100, (100, 600), refit=False) == pytest.approx([0.94, 0.94], abs=0.06)


if __name__ == "__main__":
    for sizes in ((100, 600), (20, 150)):
        print(f"Sites of {sizes} patients, AUC and observed/expected:", coverage(500, sizes, True))
