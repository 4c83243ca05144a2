"""Runs that share a compiled call get the bits that each gets alone."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from fedcvr_ray.federation.placement import stacks_of

FEDERATIONS = [
    {},
    {"clients": 40, "participation": 0.4, "client_dropout": 0.2},
    {"clients": 12, "partition": "label", "preprocessing": "site"},
    {"model": "mlp-8", "dropout": 0.3},
]


def assert_same(together, alone):
    untimed = {"train_seconds": 0}
    np.testing.assert_equal(together.summary | untimed, alone.summary | untimed)
    np.testing.assert_equal(together.tables, alone.tables)


def stack_sizes(runs, rounds_done=()):
    done = {run.run_id: 0 for run in runs} | dict(rounds_done)
    return sorted(map(len, stacks_of(runs, done, 1)))


@settings(max_examples=12, deadline=None, derandomize=True)
@given(
    st.sampled_from(["local", "central", "record", "secure"]),
    st.sampled_from(FEDERATIONS),
    st.sampled_from([1, "auto", 3]),
)
def test_a_stacked_run_equals_the_run_alone(planned, mechanism, federation, actors):
    free = {"sigma": [0.7, 2], "strategy": ["fedavg", "fedcvr"], "seed": [1, 2]}
    study = planned(mechanism=mechanism, rounds=3, local_steps=1, **federation, **free)
    assert stack_sizes(study.runs) == [8]
    for run, together in zip(study.runs, study.records(actors), strict=True):
        assert_same(together, *study.records(runs=[run]))


def test_a_run_that_diverges_leaves_the_rest_of_its_stack_alone(planned):
    study = planned(rounds=5, model="logistic", client_optimizer="sgd", client_lr=[1e12, 0.1, 0.2])
    assert stack_sizes(study.runs) == [3]
    records = study.records("auto")
    assert [each.summary["status"] for each in records] == ["diverged", "ok", "ok"]
    for run, together in zip(study.runs, records, strict=True):
        assert_same(together, *study.records(runs=[run]))


def test_runs_whose_clients_differ_are_not_stacked(planned):
    assert stack_sizes(planned(batch_size=[8, 16], seed=[1, 2], rounds=1).runs) == [2, 2]
    assert stack_sizes(planned(strategy="scaffold", seed=[1, 2]).runs) == [1, 1]
    assert stack_sizes(planned(mechanism="record", sigma=1, clip=[1, 2]).runs) == [1, 1]
    runs = planned(seed=[1, 2, 3], model="logistic").runs
    assert stack_sizes(runs, {runs[0].run_id: 7}) == [1, 2]
