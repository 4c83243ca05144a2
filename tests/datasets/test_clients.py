import pickle
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from imblearn.combine import SMOTETomek
from scipy import stats
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from fedcvr_ray.datasets.clients.layout import plan_layout
from fedcvr_ray.datasets.clients.site_clients import SiteClients, describe
from fedcvr_ray.datasets.held_out import held_out, site_training_rows
from fedcvr_ray.datasets.splits import split_site
from fedcvr_ray.errors import InputError
from fedcvr_ray.settings import Settings
from fedcvr_ray.streams import stream


def everyone(layout, clients, position=0):
    return clients.rows(np.arange(*layout.bounds[position : position + 2]))


@settings(derandomize=True, deadline=None, max_examples=80)
@given(
    st.sampled_from([5, 500, 4125]) | st.integers(5, 4125),
    st.sampled_from(["iid", "dirichlet", "label", "quantity", "feature"]),
    st.sampled_from([1e-300, 0.01, 0.5, 1e300]),
)
def test_each_row_is_in_one_client_and_none_is_empty(five, count, partition, alpha):
    run = Settings(clients=count, partition=partition, alpha=alpha, split_seed=1)
    layout = plan_layout(five, run, False)
    assert layout.clients == count == len(layout.sizes)
    assert abs(np.diff(layout.bounds) - count * layout.site_patients / 4125).max() < 4
    for i, site in enumerate(five.sites):
        rows = everyone(layout, SiteClients(site, five.schema, run, layout, False), i)
        owned = [rows.index[a : a + n] for a, n in zip(rows.starts, rows.sizes, strict=True)]
        assert min(map(len, owned)) >= 1
        assert sorted(np.concatenate(owned)) == sorted(split_site(site, run, False).training)
        assert rows.sizes.tolist() == layout.sizes[layout.bounds[i] : layout.bounds[i + 1]].tolist()
        assert rows.features is site.features


@pytest.mark.parametrize("rows_per_client", [None, 30])
@pytest.mark.parametrize("alpha", [0.01, 1, 100])
def test_label_skew_has_the_dirichlets_variance(five, clients_of, alpha, rows_per_client):
    rows = everyone(
        *clients_of(
            five, clients=400, partition="label", alpha=alpha, rows_per_client=rows_per_client
        )
    )
    shares = np.add.reduceat(rows.labels[rows.index], rows.starts) / rows.sizes
    p, n = 0.152, rows.sizes.mean()
    assert np.ptp(rows.sizes) <= 1
    assert shares.var() == pytest.approx(p * (1 - p) * (alpha + n) / (n * (alpha + 1)), rel=0.25)


@pytest.mark.parametrize("alpha", [0.5, 5])
def test_dirichlet_sizes_and_class_shares_match_a_direct_draw(five, clients_of, alpha):
    random, ours, direct = np.random.default_rng(0), [], []
    for seed in range(60):
        rows = everyone(
            *clients_of(five, clients=14, partition="dirichlet", alpha=alpha, seed=seed)
        )
        positives = np.add.reduceat(rows.labels[rows.index], rows.starts, dtype=float)
        ours.append([rows.sizes - positives, positives])
        shares = random.dirichlet(np.full(len(positives), alpha), 2)
        direct.append((shares * np.sum(ours[-1], axis=1, keepdims=True)).round())
    for measure in (lambda n: n.sum(0), lambda n: n[1] / np.maximum(n.sum(0), 1)):
        assert stats.ks_2samp(measure(np.hstack(ours)), measure(np.hstack(direct))).pvalue > 0.05


@pytest.mark.parametrize("rows_per_client", [None, 200])
def test_the_feature_partition_makes_age_bands(five, clients_of, rows_per_client):
    rows = everyone(
        *clients_of(five, clients=12, partition="feature", rows_per_client=rows_per_client)
    )
    ages = np.split(rows.features[rows.index, 0], rows.starts[1:])
    assert (np.diff([band.mean() for band in ages]) > 0).all()
    assert max(band.std() for band in ages) < 0.4 * rows.features[:, 0].std()


def test_describe_gives_the_quantiles(five, clients_of):
    layout, clients = clients_of(five, clients=100, partition="quantity")
    table, sizes = describe([clients]), everyone(layout, clients).sizes
    assert table["client_rows"][[0, 5, 10]].tolist() == [sizes.min(), np.median(sizes), sizes.max()]
    assert sizes.max() > 5 * np.median(sizes)
    assert set(table["rows"]) == {3390}


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ({"clients": 4126}, "at most 4125"),
        ({"clients": 4}, "at least 5"),
        ({"holdout": "clevland"}, "Did you mean cleveland"),
        ({"rows_per_client": 5, "partition": "quantity"}, "fixes them"),
        ({"rows_per_client": 5, "resample": "smote-tomek"}, "positive_weight"),
        ({"rows_per_client": 1000, "clients": 10**6}, "Lower rows_per_client"),
    ],
)
def test_impossible_layouts_are_refused(five, asked, message):
    with pytest.raises(InputError, match=message):
        plan_layout(five, Settings(**asked), False)


def test_resampling_is_imbalanced_learns(five, clients_of):
    plain = everyone(*clients_of(five, 2), 2)
    seed = int(stream(42, "resample", 2).integers(2**32, size=1)[0])
    x, y = SMOTETomek(random_state=seed).fit_resample(
        plain.features[plain.index], plain.labels[plain.index]
    )
    rows = everyone(*clients_of(five, 2, resample="smote-tomek"), 2)
    np.testing.assert_array_equal(rows.features[rows.index], x)
    np.testing.assert_array_equal(rows.labels[rows.index], y)


def test_tiny_and_one_class_clients_survive_resampling(five, clients_of):
    built = clients_of(five, 1, clients=800, partition="quantity", resample="smote-tomek")
    rows = everyone(*built, 1)
    assert rows.sizes.min() == 1 and rows.sizes.sum() == len(rows.labels)


def test_a_synthetic_client_is_the_same_in_any_company(five, clients_of):
    million = {"clients": 10**6, "rows_per_client": 20, "partition": "label"}
    layout, clients = clients_of(five, **million)
    assert layout.training_rows == 2 * 10**7
    assert len(pickle.dumps((layout, clients))) < 500_000
    together, alone = clients.rows(np.array([3, 7, 500_000])), clients.rows(np.array([7]))
    np.testing.assert_array_equal(together.features[20:40], alone.features)
    np.testing.assert_array_equal(together.labels[20:40], alone.labels)
    assert len(np.unique(together.features, axis=0)) == 60
    reseeded = clients_of(five, seed=1, **million)[1].rows(np.array([7]))
    assert not np.array_equal(reseeded.features, alone.features)


@pytest.mark.parametrize("preprocessing", ["fixed", "site"])
def test_synthetic_clients_stand_in_for_the_real_rows(five, clients_of, preprocessing):
    run = Settings(split_seed=42, preprocessing=preprocessing)
    real, drawn = [], []
    for i, site in enumerate(five.sites):
        built = clients_of(five, i, clients=2000, rows_per_client=20, preprocessing=preprocessing)
        rows = everyone(*built, i)
        x, y = site_training_rows(site, five.schema, run, False)
        assert rows.labels.mean() == pytest.approx(y.mean(), abs=0.035)
        for ours, theirs in zip(rows.features.T, x.T, strict=True):
            assert np.isin(ours, theirs).all()
            assert (ours == 0).mean() == pytest.approx((theirs == 0).mean(), abs=0.05)
        real.append((x, y))
        drawn.append((rows.features, rows.labels))
    held = held_out(five, run, False)

    def auc(parts):
        model = LogisticRegression().fit(*map(np.concatenate, zip(*parts, strict=True)))
        return roc_auc_score(held.labels, model.decision_function(held.features))

    assert auc(drawn) == pytest.approx(auc(real), abs=0.02)


@pytest.mark.parametrize(("part", "same"), [("held_out", True), ("training", False)])
def test_only_training_rows_reach_the_generator(five, clients_of, part, same):
    site = five.sites[0]
    values = site.values.copy()
    values[getattr(split_site(site, Settings(split_seed=42), False), part)] += 1
    changed = replace(five, sites=(replace(site, values=values), *five.sites[1:]))
    before, after = (everyone(*clients_of(one, rows_per_client=500)) for one in (five, changed))
    assert np.array_equal(before.features, after.features) == same
