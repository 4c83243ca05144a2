import math
import pickle
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import stats

from fedcvr_ray.privacy.clipping import clip_updates
from fedcvr_ray.privacy.mechanisms.base import CohortTotals

SIZE = 100_000
NOBODY = CohortTotals(0, 0.0, 0.0, 0)


def norms(rows):
    return np.linalg.norm(rows.astype(np.float64), axis=1)


def assert_independent_normals(draws, deviation):
    unit = np.asarray(draws, np.float64) / deviation
    assert stats.kstest(unit.ravel(), "norm").pvalue > 1e-3
    assert unit.std() == pytest.approx(1, rel=0.006)
    assert stats.binomtest(int((abs(unit) > 3.5).sum()), unit.size, 4.653e-4).pvalue > 1e-3
    assert abs(np.corrcoef(unit) - np.eye(len(unit))).max() < 4.5 / math.sqrt(SIZE)


@settings(derandomize=True, deadline=None)
@given(
    arrays(np.float32, st.tuples(st.just(3), st.integers(1, 80)), elements=st.floats(width=32)),
    st.floats(1e-45, 1e30),
)
def test_no_clipped_row_is_longer_than_the_clip(rows, clip):
    before = norms(rows)
    clipped = clip_updates(rows, np.full(3, clip))
    assert (norms(rows) <= clip).all()
    assert (clipped == (np.isfinite(before) & (before > clip))).all()


def test_clipping_follows_its_formula():
    rows = np.random.default_rng(0).normal(size=(200, 3009)).astype(np.float32)
    rows *= np.logspace(-4, 37, 200, dtype=np.float32)[:, None]
    expected = rows * np.minimum(1, 0.7 / norms(rows))[:, None]
    clip_updates(rows, np.full(200, 0.7))
    np.testing.assert_allclose(rows, expected, rtol=1e-6)
    assert norms(rows).max() <= 0.7


@pytest.mark.parametrize("mechanism", ["local", "central", "record"])
def test_zero_stays_zero_and_what_is_not_finite_becomes_zero(plan, mechanism):
    protector, _ = plan([9] * 4, mechanism=mechanism, clip_without_noise=True)
    updates = np.array([[0, 0], [np.nan, 1], [1, -np.inf], [3, 4]], np.float32)
    clips = np.full(4, protector.first_clip)
    clipped = protector.protect(updates, np.arange(4), 1 + np.arange(4), 1, clips).sum()
    assert not updates[:3].any()
    assert (clipped, norms(updates)[3]) == pytest.approx(
        (0, 5) if mechanism == "record" else (1, 1)
    )
    mean = protector.release(np.ones(2), CohortTotals(4, 4.0, 4.0, 1), 1, 1.0)
    assert mean.update.tolist() == [0.25, 0.25]


def test_without_a_mechanism_updates_pass_untouched(plan):
    mechanism, _ = plan(mechanism="record")
    updates = np.array([[np.inf, 9]], np.float32)
    assert not mechanism.protect(updates, np.arange(1), 1 + np.arange(1), 1, np.ones(1)).any()
    assert updates.tolist() == [[np.inf, 9]]
    assert mechanism.private_steps(np.arange(1), np.array([9])) is None


def test_each_client_and_round_has_noise_of_its_own(plan):
    mechanism, _ = plan(sigma=0.8, clip=2.0, strategy="scaffold")
    messages = np.zeros((2, 3, SIZE), np.float32)
    for index in range(2):
        mechanism.protect(
            messages[index], np.arange(3), 1 + np.arange(3), index + 1, np.full(3, 2.0)
        )
    assert_independent_normals(messages.reshape(6, SIZE), 1.6)
    assert not mechanism.release(np.zeros(4), CohortTotals(3, 3, 3, 0), 1, 2.0).update.any()


def test_one_draw_has_the_clients_joint_effect(plan):
    mechanism, _ = plan(sigma=0.8)
    weights = np.array([3390, 242, 235])
    cohort = CohortTotals(3, weights.sum(), (weights**2).sum(), 0)
    draws = [mechanism.release(np.zeros(SIZE), cohort, r, 2.0).update for r in (1, 2, 3)]
    assert_independent_normals(draws, 1.6 * np.linalg.norm(weights / weights.sum()))
    assert not mechanism.release(np.zeros(4), NOBODY, 1, 2.0).update.any()


@pytest.mark.parametrize(("clip", "share"), [(1.0, 1), ("adaptive", 0.9)])
def test_central_noises_an_empty_cohort_and_divides_by_the_expected_one(plan, clip, share):
    mechanism, _ = plan(mechanism="central", sigma=3.0, participation=0.5, clip=clip)
    draws = [mechanism.release(np.zeros(SIZE), NOBODY, r, 2.0).update for r in (1, 2, 3)]
    assert_independent_normals(draws, 3 * 2 / 2.5 / math.sqrt(share))
    assert mechanism.release(np.ones(1), CohortTotals(4, 4, 4, 0), 1, 2.0).clean == 0.4


def test_the_adaptive_count_gets_a_tenth_of_the_budget(plan):
    mechanism, guarantee = plan([4] * 1000, mechanism="central", sigma=3.0, clip="adaptive")
    even = CohortTotals(1000, 1000, 1000, 500)
    clips = [mechanism.release(np.zeros(1), even, r, 1.0).next_clip for r in range(1, 3001)]
    count_deviation = np.std(np.log(clips)) / 0.2 * 1000
    assert (2 * count_deviation) ** -2 == pytest.approx(0.1 / 9, rel=0.1)
    assert guarantee.epsilon == plan([4] * 1000, mechanism="central", sigma=3.0)[1].epsilon


@pytest.mark.parametrize("median", [0.005, 2.0])
def test_the_adaptive_clip_finds_the_median(plan, median):
    mechanism, _ = plan([4] * 1000, mechanism="central", sigma=1.0, clip="adaptive")
    lengths, clip = median * np.logspace(-0.5, 0.5, 1000), mechanism.first_clip
    for round_number in range(1, 101):
        cohort = CohortTotals(1000, 1000, 1000, (lengths > clip).sum())
        clip = mechanism.release(np.zeros(1), cohort, round_number, clip).next_clip
    assert clip == pytest.approx(median, rel=0.05)


def test_cohorts_are_poisson_samples_drawn_from_the_key(plan):
    mechanism, _ = plan([8] * 50, clients_per_round=10)
    asked = np.zeros((3000, 50), bool)
    for index, row in enumerate(asked):
        cohort = mechanism.schedule.asked(index + 1)
        assert (np.diff(cohort) > 0).all()
        row[cohort] = True
    np.testing.assert_allclose(asked.mean(axis=0), 0.2, atol=0.03)
    assert asked.sum(axis=1).var() == pytest.approx(50 * 0.2 * 0.8, rel=0.1)
    other = replace(mechanism.schedule, key=b"another")
    assert other.asked(1).tolist() != mechanism.schedule.asked(1).tolist()


def test_an_epoch_is_not_lengthened_by_rounding(plan):
    mechanism, _ = plan(mechanism="record", clip_without_noise=True, local_epochs=2)
    sizes = np.arange(1, 5000)
    assert (mechanism.private_steps(sizes, sizes).steps == 2 * -(-sizes // 32)).all()


def test_a_million_clients_travel_light_and_hide_the_key(plan):
    sizes = np.broadcast_to(20, 1_000_000)
    mechanism, _ = plan(sizes, mechanism="record", epsilon=1, clients_per_round=1000)
    assert len(pickle.dumps(mechanism)) < 1.1e6
    assert "kkkk" not in repr(mechanism)
