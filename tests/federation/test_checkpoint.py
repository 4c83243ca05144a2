from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pytest

from fedcvr_ray.results.store import Store


class Memory(NamedTuple):
    last: np.ndarray
    notes: dict


@dataclass
class NestedState:
    def init(self, weights):
        return [Memory(0 * weights, {"count": np.int64(0)}), None]

    def step(self, update, state):
        (last, notes), _ = state
        memory = Memory(update, {"count": notes["count"] + 1})
        return (update + last) / (2 + notes["count"]), [memory, (1.5, "text")]


class StateOnSelf:
    def init(self, weights):
        self.rounds = 0

    def step(self, update, state):
        self.rounds += 1
        return update / self.rounds, state


class StateOfAnotherKind:
    def init(self, weights):
        return {1, 2}

    def step(self, update, state):
        return update, state


def after_three_rounds(plan):
    batch = plan.batch(actors=3)
    for _ in range(3 + bool(plan.runs[0].opening)):
        assert batch.advance(0) == []
    return batch.checkpoints()


@pytest.mark.parametrize(
    "settings",
    [
        {"strategy": "fedcvr", "sigma": 1, "measure_snr": True},
        {"strategy": "scaffold", "participation": 0.6},
        {"strategy": "fedavgm", "mechanism": "central", "sigma": 1, "clip": "adaptive"},
        {"mechanism": "secure", "sigma": 1, "average_last": 0.8},
        {"strategy": NestedState},
    ],
)
def test_a_stored_checkpoint_goes_on_to_the_same_result(planned, settings, tmp_path):
    plan, store = planned(**settings, clients=11, rounds=7), Store(tmp_path)
    ((run_id, saved),) = after_three_rounds(plan).items()
    store.write_checkpoint(run_id, saved)
    stored = {run_id: store.read_checkpoint(run_id)}
    assert plan.batch(saved=stored).shares_done() == {run_id: 3 / 7}
    (unbroken,), (resumed,) = plan.records(), plan.records(actors=2, saved=stored)
    np.testing.assert_equal(resumed.tables, unbroken.tables)
    np.testing.assert_equal(resumed.weights, unbroken.weights)


@pytest.mark.parametrize("strategy", [StateOnSelf, StateOfAnotherKind])
def test_state_that_cannot_be_restored_is_not_saved(planned, strategy):
    assert after_three_rounds(planned(strategy=strategy, rounds=7)) == {}
