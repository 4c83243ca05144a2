import numpy as np
import pytest

from fedcvr_ray.privacy.conditions import DataFacts
from fedcvr_ray.privacy.planning import plan_privacy
from fedcvr_ray.settings import Settings
from fedcvr_ray.strategies.choice import StrategyChoice
from fedcvr_ray.strategies.recipes import Scaffold
from fedcvr_ray.strategies.traits import Traits

SCAFFOLD, _ = StrategyChoice("scaffold", Scaffold).inspect(
    Settings(client_optimizer="sgd", server_lr=1.0), 3, 3, 5
)
SITE_ROWS = (3390, 242, 235, 98, 160)


@pytest.fixture(scope="session")
def plan():
    """Plans from a few settings, resolved as a study would resolve them."""

    def planned(sizes=SITE_ROWS, key=b"k" * 16, seed=0, **given):
        data = DataFacts(**{name: given.pop(name) for name in DataFacts._fields if name in given})
        if {"epsilon", "epsilon_patient"} & given.keys():
            given["sigma"] = None
        if given.get("mechanism") == "central":
            given.setdefault("weighting", "equal")
        if "local_steps" in given:
            given["local_epochs"] = None
        if "clients_per_round" in given:
            given["participation"] = None
        return plan_privacy(
            Settings(clients=len(sizes), **given),
            np.asarray(sizes),
            key,
            seed,
            data,
            SCAFFOLD if given.get("strategy") == "scaffold" else Traits(),
            real_patients=4125,
        )[:2]

    return planned


@pytest.fixture(scope="session")
def reference_epsilon():
    """dp-accounting's own accountant, on a fine fixed grid."""
    import dp_accounting as dp

    def epsilon(sigma, rate, steps, replace=False, delta=1e-5):
        if rate == 1:
            return dp.get_epsilon_gaussian(sigma / (2 if replace else 1) / steps**0.5, delta)
        relations = dp.NeighboringRelation
        relation = relations.REPLACE_ONE if replace else relations.ADD_OR_REMOVE_ONE
        accountant = dp.pld.PLDAccountant(relation, value_discretization_interval=3e-4)
        accountant.compose(dp.PoissonSampledDpEvent(rate, dp.GaussianDpEvent(sigma)), int(steps))
        return accountant.get_epsilon(delta)

    return epsilon
