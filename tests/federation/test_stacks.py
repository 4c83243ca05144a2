"""Runs that share a compiled call get the bits that each gets alone."""

from dataclasses import dataclass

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


@dataclass(frozen=True)
class Normed:
    """It reads the whole update, so it would go wrong if it were handed several runs' at once."""

    server_lr: float = 1.0

    def init(self, weights):
        return 0

    def step(self, update, state):
        if self.server_lr == 0.5 and state == 2:
            raise ValueError("out of luck")
        return self.server_lr * update / (1 + np.linalg.norm(update)), state + 1


def assert_same(together, alone):
    untimed = {"train_seconds": 0}
    np.testing.assert_equal(together.summary | untimed, alone.summary | untimed)
    np.testing.assert_equal(together.tables, alone.tables)


def stack_sizes(runs, resumed=()):
    return sorted(map(len, stacks_of(runs, resumed, 1)))


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    st.sampled_from(["local", "central", "record", "secure"]),
    st.sampled_from(FEDERATIONS),
    st.sampled_from([1, "auto", 3]),
    st.sampled_from(["fedavg", "fedavgm", "fedadagrad", "fedadam", "fedyogi", "fedcvr", Normed]),
)
def test_a_stacked_run_equals_the_run_alone(planned, mechanism, federation, actors, strategy):
    free = {"sigma": [0.7, 2], "server_lr": [0.1, 0.3], "seed": [1, 2], "strategy": strategy}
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


def test_a_strategy_that_fails_in_one_run_leaves_the_others_alone(planned):
    study = planned(rounds=5, model="logistic", strategy=Normed, server_lr=[0.5, 0.1])
    assert stack_sizes(study.runs) == [2]
    failed, healthy = study.records()
    assert "out of luck" in failed.summary["error"]
    assert_same(healthy, *study.records(runs=study.runs[1:]))


def test_a_run_goes_on_alone_from_the_checkpoint_of_its_stack(planned):
    study = planned(mechanism="secure", sigma=1, rounds=6, seed=[1, 2], server_lr=[0.1, 0.2])
    batch = study.batch()
    for _ in range(6):
        batch.advance(0)
    saved = batch.checkpoints()
    assert set(study.batch(saved=saved).shares_done().values()) == {5 / 6}
    for resumed, unbroken in zip(study.records(saved=saved), study.records(), strict=True):
        assert_same(resumed, unbroken)


def test_runs_whose_clients_differ_are_not_stacked(planned):
    assert stack_sizes(planned(batch_size=[8, 16], seed=[1, 2], rounds=1).runs) == [2, 2]
    assert stack_sizes(planned(strategy="scaffold", seed=[1, 2]).runs) == [1, 1]
    assert stack_sizes(planned(mechanism="record", sigma=1, clip=[1, 2]).runs) == [1, 1]
    runs = planned(seed=[1, 2, 3], model="logistic").runs
    assert stack_sizes(runs, {runs[0].run_id}) == [1, 2]
