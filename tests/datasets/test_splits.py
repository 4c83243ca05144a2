from dataclasses import replace

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from sklearn.model_selection import train_test_split

from fedcvr_ray.datasets.held_out import held_out, site_training_rows
from fedcvr_ray.datasets.splits import count_split, split_site, stratified_split
from fedcvr_ray.settings import Settings


@settings(derandomize=True, deadline=None, max_examples=200)
@given(
    st.integers(2, 60),
    st.integers(2, 60),
    st.sampled_from([0.2, 0.34, 0.5]),
    st.integers(0, 2**32 - 1),
)
def test_the_split_is_scikit_learns(negatives, positives, share, seed):
    rows = negatives + positives
    assume(rows * share > 1)
    labels = np.random.default_rng(seed).permutation(np.arange(rows) < positives)
    expected = train_test_split(
        np.arange(rows), test_size=share, stratify=labels, random_state=seed
    )
    for ours, theirs in zip(stratified_split(labels, share, seed), expected, strict=True):
        np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize("labels", [[0, 1], [1] * 7, [0] * 9 + [1]])
def test_rare_and_missing_classes_are_split(labels):
    training, tested = stratified_split(np.array(labels), 0.2, 0)
    assert len(training) and len(tested)
    assert sorted([*training, *tested]) == list(range(len(labels)))


def test_validation_comes_from_the_training_rows(five):
    run = Settings(split="stratified", split_seed=3, validation_share=0.25)
    for site in five.sites:
        outer, inner = split_site(site, run, False), split_site(site, run, True)
        assert sorted([*inner.training, *inner.held_out]) == sorted(outer.training)
        assert len(inner.training) == count_split(site, run, True)[0]
        assert abs(site.labels[inner.held_out].mean() - site.labels.mean()) < 0.04


def test_test_rows_change_no_training_input(five):
    run, site = Settings(split_seed=3, preprocessing="site"), five.sites[1]
    values = site.values.copy()
    values[split_site(site, run, False).held_out] += 1
    before, after = (
        site_training_rows(one, five.schema, run, False)[0]
        for one in (site, replace(site, values=values))
    )
    np.testing.assert_array_equal(before, after)


def test_a_held_out_site_is_the_whole_test_set(five):
    run = Settings(split_seed=3, holdout="cleveland", preprocessing="site")
    held = held_out(five, run, False)
    assert held.sites == ("cleveland",) and len(held.labels) == 303
    np.testing.assert_allclose(held.features.mean(axis=0), 0, atol=1e-5)
    assert "cleveland" not in held_out(five, run, True).sites


def test_subgroups_count_the_rows(five, cleveland):
    groups = held_out(five, Settings(holdout="cleveland"), False).subgroups
    assert groups["sex", "female"].sum() == (cleveland.sex == 0).sum()
    assert groups["age", "45 to under 55"].sum() == cleveland.age.between(45, 54).sum()
    assert (sum(groups.values()) == 2).all()
