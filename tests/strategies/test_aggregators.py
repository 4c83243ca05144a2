import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from scipy import stats
from scipy.spatial.distance import cdist

from fedcvr_ray.settings import Settings
from fedcvr_ray.strategies.aggregators import krum, median, rule, trimmed_mean


@pytest.mark.parametrize("count", [1, 2, 3, 4, 9, 10, 57])
@pytest.mark.parametrize("tolerated", [0, 0.2, 0.49])
def test_each_rule_equals_scipys(count, tolerated):
    updates = np.random.default_rng(count).standard_t(2, (count, 23)).astype(np.float32)
    exact = updates.astype(float)
    np.testing.assert_allclose(median(updates), np.median(exact, axis=0))
    np.testing.assert_allclose(trimmed_mean(updates, tolerated), stats.trim_mean(exact, tolerated))
    nearest = max(1, count - int(tolerated * count) - 2)
    distances = cdist(exact, exact, "sqeuclidean")
    scores = [sum(sorted(np.delete(row, k))[:nearest]) for k, row in enumerate(distances)]
    np.testing.assert_array_equal(krum(updates, tolerated), exact[np.argmin(scores)])


@pytest.mark.parametrize("name", ["median", "trimmed-mean", "krum"])
@pytest.mark.parametrize("wild", [np.nan, np.inf, -np.inf, 1e30])
def test_a_tolerated_share_of_wild_updates_is_ignored(name, wild):
    updates = np.random.default_rng(0).uniform(1, 2, (10, 6)).astype(np.float32)
    updates[[0, 7]] = wild
    with np.errstate(all="ignore"):
        assert (abs(rule(Settings(aggregator=name))(updates) - 1.5) <= 0.5).all()


@given(
    arrays(
        np.float32, array_shapes(min_dims=2, max_dims=2, max_side=40), elements=st.floats(width=32)
    ),
    st.floats(0, 0.49),
)
def test_trimming_equals_sorting_with_ties_and_any_floats(updates, tolerated):
    dropped = int(tolerated * len(updates))
    kept = np.sort(updates, axis=0)[dropped : len(updates) - dropped].astype(float)
    found, finite = trimmed_mean(updates, tolerated), np.isfinite(kept).all(axis=0)
    np.testing.assert_array_equal(np.isfinite(found), finite)
    errors = abs(found[finite] - kept[:, finite].mean(axis=0))
    assert (errors <= 1e-12 * abs(kept[:, finite]).max(axis=0)).all()


@given(arrays(np.float32, (6, 20), elements=st.sampled_from([-np.inf, -1, 0, 1, 2, np.nan])))
def test_the_median_of_an_even_number_equals_sorting_with_ties(updates):
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(median(updates), np.sort(updates, axis=0)[2:4].mean(axis=0))


@pytest.mark.parametrize(("offset", "scale"), [(100, 0.01), (0, 1e-25), (0, 1e25)])
def test_krum_is_right_where_float32_cannot_tell(offset, scale):
    updates = np.random.default_rng(0).normal(offset, scale, (60, 500)).astype(np.float32)
    scores = np.sort(cdist(updates, updates, "sqeuclidean"))[:, 1:47].sum(axis=1)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(krum(updates, 0.2), updates[scores.argmin()])
