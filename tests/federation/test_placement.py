import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from fedcvr_ray.algorithm.exact_sum import add_updates
from fedcvr_ray.algorithm.messages import EXACT_BELOW, SUM_UNIT
from fedcvr_ray.federation.placement import institution_count, place, stacks_of

ACTORS = st.sampled_from(["auto", "client"]) | st.integers(1, 12)


@settings(max_examples=40)
@given(
    st.lists(st.integers(5, 60), min_size=1, max_size=3),
    ACTORS,
    st.integers(1, 9),
    st.integers(1, 12),
)
def test_every_client_is_placed_exactly_once(planned, clients, actors, cores, most):
    runs = planned(clients=clients, partition="quantity", rounds=1000).runs
    placement = place([[run] for run in runs], actors, cores, most)
    for run in runs:
        shards = [shard for own in placement.values() for (one,), shard, _ in own if one is run]
        placed = sorted(client for shard in shards for client in range(shard.start, shard.stop))
        assert placed == list(range(run.layout.clients))
    if actors == "auto":
        assert len(placement) <= most
    assert len(placement) <= institution_count(runs, actors, cores)


def test_each_institution_has_its_own_actors_and_the_large_one_several(planned):
    runs = planned(seed=range(12)).runs
    placement = place(stacks_of(runs, (), 2), "auto", 2, 99)
    sites = [{placed.shard.site for placed in own} for own in placement.values()]
    assert sorted(site for (site,) in sites) == [
        "cleveland", "framingham", "framingham", "hungarian", "long_beach_va", "switzerland",
    ]  # fmt: skip


def summed(updates, factors):
    totals, magnitudes = np.zeros((1, updates.shape[1])), np.zeros(1)
    add_updates(totals, magnitudes, np.zeros(len(updates), np.int64), updates, factors)
    return totals[0], magnitudes[0]


@given(st.integers(0, 1000), st.floats(1e-6, 100))
def test_the_sum_is_exact_in_any_order(seed, scale):
    random = np.random.default_rng(seed)
    updates = (random.standard_normal((40, 37)) * scale).astype(np.float32)
    factors, order = random.dirichlet(np.ones(40)) / SUM_UNIT, random.permutation(40)
    forward, magnitude = summed(updates, factors)
    shuffled, _ = summed(updates[order], factors[order])
    assert magnitude < EXACT_BELOW
    whole = [
        sum(int(float(x) * f) for x, f in zip(column, factors, strict=True)) for column in updates.T
    ]
    assert forward.tolist() == shuffled.tolist() == whole


def test_a_sum_that_cannot_be_exact_says_so():
    for value in (np.nan, -np.inf, 5000):
        updates = np.array([[0, value, 1]], np.float32)
        assert not summed(updates, np.array([1 / SUM_UNIT]))[1] < EXACT_BELOW
