"""Any combination of settings either runs soundly or is refused before work starts.

FEDCVR_DRAWS sets the number of draws.
"""

import math
import os
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from dp_accounting import NeighboringRelation, get_epsilon_gaussian
from dp_accounting.pld.privacy_loss_distribution import from_gaussian_mechanism
from hypothesis import HealthCheck, event, given, settings
from hypothesis import strategies as st

from fedcvr_ray import InputError
from fedcvr_ray.settings import BASELINES, DECLARED
from fedcvr_ray.strategies.recipes import BUILT_IN

EXAMPLES = Path(__file__).parents[2] / "examples"
OWN_STRATEGY, OWN_MODEL = (
    f"{EXAMPLES}/own_strategy.py:MyAdam",
    f"{EXAMPLES}/own_model.py:WideAndDeep",
)

# Names have no type to draw from, and sizes are kept small. All else comes from its declared type.
NARROWED = {
    "sites": st.sampled_from(["cardio5", "flamby", "synthetic"]),
    "schema": st.just("cardio"),
    "site_column": st.none(),
    "holdout": st.sampled_from(["cleveland", "switzerland"]),
    "model": st.sampled_from(["logistic", "mlp-7", "mlp-17-3-9", OWN_MODEL]),
    "strategy": st.sampled_from([*BUILT_IN, *BUILT_IN, *BASELINES, OWN_STRATEGY]),
    "clients": st.integers(4, 60),
    "clients_per_round": st.integers(1, 20),
    "rows_per_client": st.integers(1, 40),
    "rounds": st.integers(1, 4),
    "local_epochs": st.integers(1, 2),
    "local_steps": st.integers(1, 6),
    "batch_size": st.integers(16, 5000),
    "sampling_rate": st.floats(0.05, 1),
    "finetune_epochs": st.integers(0, 2),
    "delta": st.floats(1e-9, 1e-2),
}
NOISE = st.one_of(
    st.fixed_dictionaries({"sigma": st.just(0) | st.floats(0.6, 30)}),
    st.fixed_dictionaries({"epsilon": st.floats(0.2, 10)}),
    st.fixed_dictionaries({"epsilon_patient": st.floats(0.2, 10)}),
)
ALWAYS = ("strategy", "mechanism", "clients", "rounds")
OTHERS = sorted(DECLARED.keys() - {*ALWAYS, "sigma", "epsilon", "epsilon_patient"})


@st.composite
def drawn_settings(draw):
    random = np.random.default_rng(draw(st.integers(0, 2**32)))
    names = [*ALWAYS, *random.choice(OTHERS, random.integers(2, 9), replace=False).tolist()]
    kinds = {name: NARROWED.get(name, st.from_type(DECLARED[name].type)) for name in names}
    return draw(st.fixed_dictionaries(kinds)) | draw(NOISE)


def gaussian_epsilon(sigma, rate, steps, delta, replaced, opening):
    if rate == 1:
        together = (steps / sigma**2 + 1 / opening**2) ** -0.5
        return get_epsilon_gaussian(together / (1 + replaced), delta)
    relation = NeighboringRelation["REPLACE_ONE" if replaced else "ADD_OR_REMOVE_ONE"]
    options = {"neighboring_relation": relation, "value_discretization_interval": 5e-4}
    composed = from_gaussian_mechanism(sigma, sampling_prob=rate, **options).self_compose(steps)
    if opening < math.inf:
        composed = composed.compose(from_gaussian_mechanism(opening, **options))
    return composed.get_epsilon_for_delta(delta)


def independent_epsilon(run, row, replaced):
    """From what the clients are really asked to do, with dp-accounting alone."""
    rounds, clients = run.settings.rounds, run.layout.clients
    turns = Counter(
        k for r in range(rounds) for k in run.mechanism.schedule.asked(r + 1).tolist()
    ) or {0: 1}
    if row["mechanism"] == "central":
        rate = row["participation"] or min(1, row["clients_per_round"] / clients)
        exposures = {(row["sigma"], rate, rounds)}
    elif row["mechanism"] == "local":
        exposures = {(row["sigma"], 1, max(turns.values()))}
    else:
        private = run.mechanism.private_steps(np.arange(clients), run.layout.sizes)
        shares = math.sqrt(run.mechanism.honest) if row["mechanism"] == "secure" else 1
        exposures = {
            (
                shares * private.sigmas[k],
                private.rates[k],
                int(private.steps[k]) * max(1, turns.get(k, 0)),
            )
            for k in range(clients)
        }
    opening = run.opening.sigma if run.opening else math.inf
    return max(gaussian_epsilon(*each, row["delta"], replaced, opening) for each in exposures)


@settings(
    max_examples=int(os.environ.get("FEDCVR_DRAWS", "40")), suppress_health_check=list(HealthCheck)
)
@given(drawn_settings())
def test_a_draw_runs_soundly_or_is_refused(planned, given_settings):
    try:
        plan = planned(**given_settings)
    except InputError as refusal:
        event("refused")
        assert str(refusal).count(".") >= 2, "a refusal gives the cause, then the way out"
        return
    (run,), (record,), (elsewhere,) = plan.runs, plan.records(), plan.records(actors=4)
    row = record.summary
    event(row["status"])
    assert row["status"] in ("ok", "diverged"), row["error"]
    timeless = {"train_seconds": 0}
    np.testing.assert_equal(row | timeless, elsewhere.summary | timeless)
    np.testing.assert_equal(record.tables, elsewhere.tables)
    if row["status"] == "ok":
        assert all(0 <= row[metric] <= 1 for metric in ("accuracy", "site_accuracy", "brier"))
    for name in ("epsilon", "epsilon_patient"):
        if math.isinf(row[name]):
            assert row["privacy_note"] and name not in given_settings
            continue
        expected = independent_epsilon(run, row, replaced=name == "epsilon_patient")
        assert row[name] == pytest.approx(expected, rel=0.01, abs=2e-3)
        if name in given_settings:
            assert 0.99 * given_settings[name] <= row[name] <= given_settings[name]
