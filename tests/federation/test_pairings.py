"""Any combination of settings either runs soundly or is refused before work starts.

FEDCVR_DRAWS sets the number of draws.
"""

import math
import os
from collections import Counter, defaultdict
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
from dp_accounting import NeighboringRelation, get_epsilon_gaussian
from dp_accounting.pld.privacy_loss_distribution import from_gaussian_mechanism
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

import fedcvr_ray
from fedcvr_ray import InputError
from fedcvr_ray.analysis import report
from fedcvr_ray.measures import KIND_METRICS
from fedcvr_ray.settings import BASELINES, DECLARED
from fedcvr_ray.strategies.base import overridden
from fedcvr_ray.strategies.recipes import BUILT_IN
from fedcvr_ray.streams import stream
from fedcvr_ray.study.study import rivals
from fedcvr_ray.tasks.base import NEEDS_CLASSES
from fedcvr_ray.training.kernel.trainer import KernelTrainer
from tests.cohorts import LABELS, made_up, settings_for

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
    "split_column": st.just("side"),
    "holdout_by": st.just("region"),
    "site_count": st.integers(2, 3),
    "holdout": st.sampled_from(["cleveland", "switzerland"]),
    "model": st.sampled_from(["logistic", "mlp-7", "mlp-17-3-9", OWN_MODEL]),
    "clients": st.integers(12, 60),
    "clients_per_round": st.integers(1, 20),
    "rows_per_client": st.integers(1, 40),
    "local_epochs": st.integers(1, 2),
    "local_steps": st.integers(1, 6),
    "batch_size": st.integers(16, 5000),
    "sampling_rate": st.floats(0.05, 1),
    "finetune_epochs": st.integers(0, 2),
    "site_epsilon": st.dictionaries(
        st.sampled_from(["cleveland", "hungarian"]), st.floats(0.2, 10)
    ),
    "attackers": st.floats(0.25, 0.6),
    "client_momentum": st.floats(0, 0.95),
    "weight_decay": st.floats(0, 1),
    "client_lr": st.floats(1e-6, 1e6),
    "q": st.floats(0, 5),
    "delta": st.floats(1e-9, 1e-2),
}
NOISE = {
    "sigma": st.floats(0.6, 30),
    "epsilon": st.floats(0.2, 10),
    "epsilon_patient": st.floats(0.2, 10),
}
STRATEGIES = [*BUILT_IN, *BUILT_IN, *BASELINES, OWN_STRATEGY]
OTHERS = sorted(DECLARED.keys() - {*NOISE, "rounds", "mechanism", "strategy"})
MECHANISMS = ("local", "central", "record", "secure")
NEEDS = {
    "attack": ["attackers", "clients"],
    "attackers": ["attack", "clients"],
    "attack_scale": ["attack", "attackers"],
    "tolerated": ["aggregator"],
    "partition": ["clients"],
    "stragglers": ["local_steps"],
}
"""Settings that mean little without another, which is therefore drawn with them."""
NOT_SECURE = {"local_steps", "client_momentum", "finetune_epochs", "weighting"}
MOST_REFUSED = 0.3


KINDS = LABELS | {"binary": {"name": "died", "negative": [0], "positive": [1]}}
OWN_SITES = ["cleveland", "hungarian", "switzerland", "tiny", "lone"]


def on_own_file(chosen, random):
    """The same settings on a user's file, with repeated visits and rows that have no label."""
    rows = made_up(150, 60, 40, 4, 1, seed=random.integers(100), visits=random.integers(1, 3))
    number = rows.site.str[1].astype(int)
    rows = rows.assign(
        site=np.take(OWN_SITES, number),
        region=np.take(OWN_SITES, number % 3),
        side=np.where(rows.person % 4, "train", "test"),
        points=rows.marker.round(),
    )
    for label in ("stay", "grade", "died"):
        rows[label] = rows[label].where(random.random(len(rows)) > 0.05)
    binary = chosen.keys() & NEEDS_CLASSES.keys() and random.random() < 0.85
    kind = "binary" if binary else random.choice([*KINDS]).item()
    for name in chosen.keys() & {"search_metric", "report_metric"}:
        chosen[name] = random.choice(KIND_METRICS[kind]).item()
    if chosen["strategy"] == "site-prevalence" and kind == "binary":
        chosen["strategy"] = "column:points"
    if "holdout_by" in chosen:
        chosen.setdefault("holdout", "hungarian")
    return chosen | settings_for(rows, KINDS[kind])


def only_at_server(strategy):
    return strategy in BUILT_IN and overridden(BUILT_IN[strategy]()) <= {"init", "step"}


@st.composite
def drawn_settings(draw):
    kinds = {name: NARROWED.get(name, st.from_type(DECLARED[name].type)) for name in OTHERS}
    values = draw(st.fixed_dictionaries(kinds | NOISE | {"rounds": st.integers(1, 4)}))
    # Hypothesis repeats most of a draw in the next, so which values are used follows from all.
    random = stream(0, repr(values))
    names = random.choice(OTHERS, random.integers(2, 9), replace=False).tolist()
    names += [other for name in names for other in NEEDS.get(name, [])]
    names = [*{min(rivals([name])): name for name in names}.values()]  # One of two alternatives.
    strategy, mechanism = (random.choice(each).item() for each in (STRATEGIES, MECHANISMS))
    chosen, noise = {"strategy": strategy, "mechanism": mechanism}, random.choice([*NOISE]).item()
    if random.random() < 0.85:  # Most draws avoid the refusals that have tests of their own.
        if "aggregator" in names:
            chosen["strategy"] = strategy = random.choice(["fedavg", "fedprox", "fedcvr"]).item()
        if "aggregator" in names or strategy in ("qfedavg", "ditto", "mr-mtl", *BASELINES[:2]):
            chosen["mechanism"] = random.choice(["local", "record"], p=[0.3, 0.7]).item()
        elif not only_at_server(strategy) or NOT_SECURE.intersection(names):
            chosen["mechanism"] = random.choice(MECHANISMS, p=[0.3, 0.2, 0.5, 0]).item()
        if "site_epsilon" in names:
            chosen["mechanism"], noise = "record", "epsilon"
        elif strategy in (*BASELINES[2:], "qfedavg") or random.random() < 0.6:
            noise = "sigma"
        values["local_steps"] += "stragglers" in names
        chosen |= {"client_optimizer": "sgd"} if "client_momentum" in names else {}
    if random.random() < 0.15:
        values["sigma"] = 0
    chosen |= {name: values[name] for name in (*names, noise, "rounds")}
    if chosen.keys() & {"split_column", "holdout_by"} or random.random() < 0.4:
        return on_own_file(chosen, random)
    return chosen | {name: "auc" for name in chosen if chosen[name] in ("mse", "r2", "c_index")}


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


def watched_records(plan):
    """The plan's records, and each call of the kernel: its clients, round and DP-SGD."""
    calls, train = [], KernelTrainer.train

    def watched(self, weights, rows, clients, number, linear=None, private=None, *rest):
        calls.append((clients.tolist(), number, private))
        return train(self, weights, rows, clients, number, linear, private, *rest)

    with patch.object(KernelTrainer, "train", watched):
        return plan.records(), calls


def patients_exposures(run, calls):
    """Each client's σ, rate and steps, from every pass that the kernel made over its rows."""
    steps, draws = defaultdict(Counter), Counter()
    shares = math.sqrt(run.mechanism.honest) if run.settings.mechanism == "secure" else 1
    for clients, number, private in calls:
        assert private is not None, "a pass over the rows had no noise"
        draws.update((private.keys, number, client) for client in clients)
        for at, client in enumerate(clients if number else []):
            steps[client][shares * private.sigmas[at], private.rates[at]] += int(private.steps[at])
    assert set(draws.values()) <= {1}, "two passes shared their noise"
    assert all(len(own) == 1 for own in steps.values())
    return {k: (*noise, count) for k, own in steps.items() for noise, count in own.items()}


def independent_epsilons(run, row, calls, replaced):
    """Each client's, from what the clients really did and with dp-accounting alone."""
    rounds, clients = run.settings.rounds, run.layout.clients
    turns = Counter(k for r in range(rounds) for k in run.schedule.asked(r + 1).tolist())
    if row["mechanism"] in ("record", "secure"):
        exposures = patients_exposures(run, calls)
    elif run.mechanism.hides_cohorts:
        rate = row["participation"] or min(1, row["clients_per_round"] / clients)
        exposures = {0: (row["sigma"], rate, rounds)}
    else:
        exposures = {0: (row["sigma"], 1, max(turns.values(), default=1))}
    opening = run.opening.sigma if run.opening else math.inf
    spent = {
        each: gaussian_epsilon(*each, row["delta"], replaced, opening)
        for each in set(exposures.values())
    }
    return {client: spent[each] for client, each in exposures.items()}


def outcome(planned, given_settings):
    """Checks one run. Says whether it was "refused", or its ε "holds" or is "void"."""
    try:
        plan = planned(**given_settings)
    except InputError as refusal:
        assert str(refusal).count(".") >= 2, "a refusal gives the cause, then the way out"
        return "refused"
    (run,), ((record,), calls) = plan.runs, watched_records(plan)
    (elsewhere,), row = plan.records(actors=4), record.summary
    assert row["status"] in ("ok", "diverged"), row["error"]
    timeless = {"train_seconds": 0}
    np.testing.assert_equal(row | timeless, elsewhere.summary | timeless)
    np.testing.assert_equal(record.tables, elsewhere.tables)
    if row["status"] == "ok":
        assert row[run.task.search_metric] >= 0
    for name in ("epsilon", "epsilon_patient"):
        if math.isinf(row[name]):
            assert row["privacy_note"] and name not in given_settings
            continue
        spent = independent_epsilons(run, row, calls, replaced=name == "epsilon_patient")
        most = max(spent.values(), default=0)
        assert most <= 1.01 * row[name] + 2e-3
        # Those who drop out or straggle are charged for steps that they never took.
        if row["status"] == "ok" and spent and not (row["client_dropout"] or row["stragglers"]):
            assert row[name] == pytest.approx(most, rel=0.01, abs=2e-3)
        if name in given_settings:
            own = given_settings.get("site_epsilon") or {}
            asked = [own.get(site, given_settings[name]) for site in run.layout.sites]
            if row["strategy"] == "pooled":
                asked = [min(asked)]
            assert 0.99 * max(asked) <= row[name] <= max(asked)
            for client, epsilon in spent.items() if own else ():
                site = np.searchsorted(run.layout.bounds, client, side="right") - 1
                assert epsilon <= 1.01 * asked[site] + 2e-3
    return "holds" if math.isfinite(row["epsilon"]) else "void"


def check_what_is_shared(given_settings):
    """The run has a report, and any model that it has predicts."""
    results = fedcvr_ray.run(**given_settings)
    with patch.object(report, "png_and_pdf", return_value=(b"", b"")):  # Drawing is slow.
        assert " nan" not in results.report().page
    try:
        model, tested = results.model(), results.predictions()
    except InputError as refusal:
        assert "has no single model" in str(refusal)
        return
    if given_settings.get("site_column") and results.runs["preprocessing"][0] == "fixed":
        again = model.predict(given_settings["sites"].iloc[tested["row"] - 1]).drop(columns="row")
        np.testing.assert_array_equal(again, tested[again.columns])


def test_a_draw_runs_soundly_or_is_refused(planned):
    outcomes = Counter()

    @settings(
        max_examples=int(os.environ.get("FEDCVR_DRAWS", "80")),
        suppress_health_check=list(HealthCheck),
        phases=[Phase.generate],  # A smaller value changes the whole draw, so none can be shrunk.
    )
    @given(drawn_settings())
    def check(given_settings):
        outcomes[found := outcome(planned, given_settings)] += 1
        if found != "refused":
            check_what_is_shared(given_settings)

    check()
    print(outcomes)
    assert outcomes["refused"] <= MOST_REFUSED * outcomes.total(), outcomes


STEPS = {"local_steps": 3}
SIGN_FLIP = {"attack": "sign-flip", "attackers": 0.4}


@pytest.mark.parametrize(
    ("chosen", "expected"),
    [
        # Under local, central, record and secure.
        ({"strategy": "site-only"}, "void void holds void"),
        ({"strategy": "pooled", "sampling_rate": 0.5} | STEPS, "void void holds void"),
        ({"finetune_epochs": 2, "participation": 0.6}, "void void holds refused"),
        ({"finetune_epochs": 2, "clients": 9}, "void void void refused"),
        ({"strategy": "mr-mtl"}, "void void holds refused"),
        ({"strategy": "ditto", "participation": 0.6}, "void void holds refused"),
        ({"strategy": "fednova", "stragglers": 0.5} | STEPS, "holds holds holds refused"),
        ({"strategy": "feddyn", "participation": 0.6}, "holds holds holds refused"),
        ({"strategy": "qfedavg"}, "void refused void refused"),
        ({"stragglers": 0.5} | STEPS, "holds holds holds refused"),
        ({"client_momentum": 0.9, "client_optimizer": "sgd"}, "holds holds holds refused"),
        ({"weight_decay": 0.1}, "holds holds holds holds"),
        ({"aggregator": "median"} | SIGN_FLIP, "holds refused holds refused"),
        ({"aggregator": "trimmed-mean"}, "holds refused holds refused"),
        ({"aggregator": "krum"}, "holds refused holds refused"),
        (SIGN_FLIP, "holds holds holds holds"),
        ({"attack": "label-flip", "attackers": 0.4}, "holds holds holds holds"),
        ({"partition": "dirichlet", "clients": 9}, "holds holds holds holds"),
        ({"partition": "dirichlet", "clients": 9, "benchmark_data": False}, "void void void void"),
        ({"site_epsilon": {"cleveland": 4, "hungarian": 0.3}}, "refused refused holds refused"),
        (
            {"site_epsilon": {"cleveland": 0.3}, "strategy": "pooled"},
            "refused refused holds refused",
        ),
    ],
    ids=str,
)
def test_each_method_under_each_mechanism(planned, chosen, expected):
    noise = {"epsilon": 1} if "site_epsilon" in chosen else {"sigma": 3}
    small = {"model": "logistic", "rounds": 3} | noise | chosen
    found = [outcome(planned, small | {"mechanism": each}) for each in MECHANISMS]
    assert found == expected.split()


@pytest.mark.parametrize("mechanism", MECHANISMS)
def test_attackers_lose_their_own_guarantee_where_others_add_their_noise(planned, mechanism):
    guarantee = planned(mechanism=mechanism, epsilon=1, **SIGN_FLIP).runs[0].guarantee
    assert ("attackers' own patients" in guarantee.note) == (mechanism in ("central", "secure"))


@pytest.mark.parametrize("participation", [1, 0.5])
def test_secure_counts_on_no_attackers_noise(planned, participation):
    given = {"mechanism": "secure", "epsilon": 1, "clients": 60, "participation": participation}
    (run,) = planned(**given, attack="label-flip", attackers=0.6, rounds=30).runs
    cohorts = [run.schedule.cohort(number).clients for number in range(1, 31)]
    released = [each for each in cohorts if len(each) >= run.mechanism.quorum]
    assert run.mechanism.honest == min(np.sum(~run.schedule.is_attacker[k]) for k in released)
    assert run.opening.honest == 24
