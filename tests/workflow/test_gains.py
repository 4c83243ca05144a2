"""The gain from joining, against scikit-learn's fits and pandas' means."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from scipy.optimize import brentq
from scipy.special import expit
from sklearn.linear_model import LogisticRegression

from fedcvr_ray.results.disclosure import shareable_tables, withheld_sites
from fedcvr_ray.tasks.ridge import ridge_logistic


def inputs(rows):
    stages = [(rows.stage == stage) - 0.3 for stage in ("II", "III", "IV")]
    numbers = (rows.age - 65) / 12, (rows.pressure - 140) / 20, 2 * (rows.sex == "M") - 1
    return np.column_stack([*numbers, *stages])


def alone(training, labels, test):
    """A penalty of half the inputs, and a normal prior with deviation 5 on the intercept."""
    penalty = training.shape[1] / 2
    training, test = (np.c_[x, np.full(len(x), 5 * penalty**0.5)] for x in (training, test))
    fit = LogisticRegression(C=1 / penalty, fit_intercept=False, solver="newton-cholesky", tol=1e-9)
    # Two rows of no weight give a site with one class its other.
    weights = np.r_[np.ones(len(labels)), 1e-12, 1e-12]
    fit.fit(np.r_[training, training[[0, 0]]], np.r_[labels, 0, 1], weights)
    return fit.predict_proba(test)[:, 1]


def shift(logits, labels):
    return brentq(lambda by: (labels - expit(logits + by)).sum() - 4 * by, -9, 9)


@pytest.mark.parametrize("visits", [1, 2])
def test_each_gain_equals_one_computed_by_hand_from_predictions(hospitals, study, visits):
    rows = hospitals([12, 15, 40, 45, 150, 300]).assign(person=lambda rows: rows.index // visits)
    rows["person"] = rows.hospital + rows.person.astype(str)
    private = {"strategy": "fedcvr", "mechanism": "secure", "epsilon_patient": 4, "rounds": 20}
    results = study(rows, {"patient": "person"}, seed=[1, 2, 3], **private)
    losses = []
    for run_id in results.runs.run_id:
        shared = results.model(run_id).predict(rows).logit
        for name, tested in results.predictions(run_id).groupby("site"):
            test = rows.iloc[tested.row - 1]
            train = rows[rows.hospital == name].drop(test.index)
            own = (alone(inputs(train), train.died, inputs(test)) - test.died) ** 2
            shifted = expit(tested.logit.to_numpy() + shift(shared[train.index], train.died))
            gains = {
                "gain": own - (tested.risk.to_numpy() - test.died) ** 2,
                "adjusted_gain": own - (shifted - test.died) ** 2,
            }
            losses.append(test[["hospital", "person"]].assign(**gains))
    by_patient = pd.concat(losses).groupby(["hospital", "person"]).mean().reset_index()
    sizes = rows.groupby("hospital").person.nunique()
    assert set(results.gains.site.dropna()) == set(rows.hospital)
    for row in results.gains.itertuples():
        members = sizes.index if row.scope == "all" else [row.site]
        if row.scope == "band":
            members = sizes.index[sizes.between(row.band_from, row.band_to)]
        own = by_patient[by_patient.hospital.isin(members)]
        assert (row.patients, row.size) == (len(own), sizes[members].sum())
        expected = own.gain.mean(), *stats.ttest_1samp(own.gain, 0).confidence_interval()
        assert (row.gain, row.low, row.high) == pytest.approx(expected, abs=1e-5)
        assert row.adjusted_gain == pytest.approx(own.adjusted_gain.mean(), abs=1e-4)


def test_small_sites_gain_and_very_large_ones_hardly_do(hospitals, study):
    results = study(hospitals([15] * 60 + [12_000] * 2), seed=list(range(8)))
    small, large = results.gains[results.gains.scope == "band"].itertuples()
    assert small.low > 0.01
    assert abs(large.gain) < 0.0003 and large.low < 0.0001


def test_a_fit_with_fewer_rows_than_inputs_equals_scikit_learns():
    rng = np.random.default_rng(0)
    features, labels = rng.normal(size=(6, 40)), np.array([0, 1, 1, 0, 0, 0.0])
    weights = ridge_logistic(features, labels, 20)
    risks = expit(features @ weights[:-1] + weights[-1])
    assert risks == pytest.approx(alone(features, labels, features), abs=1e-5)


def test_only_members_have_a_gain_and_fine_tuning_counts(hospitals, study):
    rows, plain = hospitals([100] * 6), {"strategy": "fedavg", "model": "logistic", "rounds": 2}
    results = study(rows, site_count=2, **plain)
    assert set(results.gains.site.dropna()) == set(results.partition.site) != set(rows.hospital)
    tuned = study(rows, finetune_epochs=20, **plain)
    assert tuned.gains.loss_joined[0] == pytest.approx(tuned.runs.brier[0])
    assert study(rows, holdout="H01").gains.empty and study(hospitals([100])).gains.empty


@pytest.mark.parametrize("seeds", [[1], [1, 2, 3, 4]])
def test_no_shared_gain_nor_any_total_less_the_shown_rests_on_few(hospitals, study, seeds):
    rows = hospitals([3, 8, 18, 19, 19, 19, 19, 22, 45, 48, 49, 49, 130, 400], seed=1)
    results = study(rows, seed=seeds)
    tested = pd.concat(map(results.predictions, results.runs.run_id)).drop_duplicates("row")
    shared, sizes = shareable_tables(results).gains, rows.hospital.value_counts()

    def safe(sites):
        return not tested[tested.site.isin(sites)].label.value_counts().between(1, 4).any()

    shown = set(shared.site.dropna())
    assert all(safe([site]) for site in shown) and safe(set(sizes.index) - shown)
    for band in shared[shared.scope == "band"].itertuples():
        members = set(sizes.index[sizes.between(band.band_from, band.band_to)])
        assert safe(members) and safe(members - shown)
    assert set(shared.scope) == ({"all"} if len(seeds) == 1 else {"all", "band", "site"})
    assert "patients" not in shared and not (shared["size"] % 10).any()


@given(st.lists(st.tuples(st.integers(0, 12), st.integers(0, 12)), min_size=1, max_size=8))
def test_the_withheld_sites_together_are_never_few_unless_they_are_all(counts):
    people = np.array(counts).T
    hidden = withheld_sites(people)
    assert not np.isin(people[:, ~hidden], range(1, 5)).any()
    for own in people:
        assert own[hidden].sum() not in range(1, 5) or own.sum() in range(1, 5)


def test_a_site_is_withheld_for_a_lone_event_that_was_never_tested(hospitals, study):
    rows = hospitals([30, 30, 30, 30, 300])
    first = rows.hospital[0]
    rows.loc[rows.hospital == first, "died"] = 0

    def made():
        results = study(rows, {}, seed=[1, 2], strategy="pooled-logistic")
        tested = {row for run in results.runs.run_id for row in results.predictions(run).row - 1}
        return set(shareable_tables(results).gains.site), tested

    rows.loc[rows.hospital != first, "died"] = np.arange(390) % 2
    rows.loc[rows.hospital != first, "hospital"] = np.repeat(["x", "y", "z"], 130)
    shown, tested = made()
    assert first in shown
    rows.loc[min(set(range(30)) - tested), "died"] = 1
    assert first not in made()[0]
