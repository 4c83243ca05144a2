import math
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedcvr_ray.errors import InputError
from fedcvr_ray.privacy.accounting import MAX_SIGMA, MIN_SIGMA, _one_step, calibrate, spent
from fedcvr_ray.privacy.ledger import MAX_CALIBRATIONS

CENTRAL = {"mechanism": "central", "participation": 0.1}
RECORD = {"mechanism": "record", "sampling_rate": 0.2, "local_steps": 1}


def turns_of(mechanism, rounds):
    asked = np.concatenate([mechanism.schedule.asked(r) for r in range(1, rounds + 1)])
    return np.bincount(asked, minlength=mechanism.schedule.clients)


@pytest.mark.parametrize(
    ("given", "epsilon", "patient", "rounding"),
    [
        ({"sigma": 0.8}, 130.58, 418.20, 0.005),
        ({"sigma": 1.1}, 79.28, 241.94, 0.005),
        ({"sigma": 1.5}, 49.88, 144.89, 0.005),
        ({"sigma": 0.8, "rounds": 1}, 5.680, None, 0.0005),
        ({"sigma": 10.812}, 4.000, None, 0.0005),
        (CENTRAL | {"sigma": 1.1}, 5.913, 9.188, 0.0005),
        (RECORD | {"sigma": 1.0, "sampling_rate": 0.01, "local_steps": 10}, 1.828, 2.843, 0.0005),
    ],
)
def test_reference_values(plan, given, epsilon, patient, rounding):
    _, guarantee = plan(**given)
    assert epsilon - rounding <= guarantee.epsilon <= 1.01 * epsilon
    assert patient is None or patient - rounding <= guarantee.epsilon_patient <= 1.01 * patient


@pytest.mark.filterwarnings("ignore:divide by zero:RuntimeWarning:dp_accounting")
@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.floats(-1.3, 6), st.integers(1, 10_000), st.floats(-30, -3))
def test_the_closed_form_agrees_with_the_library(reference_epsilon, log_sigma, steps, log_delta):
    sigma, delta = 10**log_sigma, 10**log_delta
    expected = reference_epsilon(sigma, 1, steps, delta=delta)
    got = spent(sigma, 1.0, steps, delta, False)
    assert expected - 1e-12 <= got <= expected * (1 + 1e-6) + 1e-12  # The library's tolerance.


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.floats(-3, 4), st.integers(1, 10_000), st.floats(-30, -3), st.booleans())
def test_calibration_spends_any_epsilon_or_stops_at_an_end(log_epsilon, steps, log_delta, replace):
    epsilon, rest = 10**log_epsilon, (1.0, steps, 10**log_delta, replace)
    sigma = calibrate(epsilon, *rest)
    share = spent(sigma, *rest) / epsilon
    assert MIN_SIGMA <= sigma <= MAX_SIGMA
    assert share > 0.9999 or sigma == MIN_SIGMA
    assert share <= 1 or sigma == MAX_SIGMA


@pytest.mark.parametrize("epsilon", [0.3, 5, 3000])
def test_a_sampled_calibration_takes_few_calls_to_the_accountant(epsilon):
    rest = 0.07, 321, 1e-6, False
    before = _one_step.cache_info().misses
    assert 0.995 * epsilon <= spent(calibrate(epsilon, *rest), *rest) <= epsilon
    assert _one_step.cache_info().misses - before <= 6


def test_an_unsampled_plan_imports_nothing_heavy():
    code = (
        "import sys, numpy as np; from fedcvr_ray.settings import Settings;"
        "from fedcvr_ray.privacy.planning import plan_privacy, DataFacts, Traits;"
        "assert 'scipy' not in sys.modules;"
        "plan_privacy(Settings(sigma=0.8), np.ones(5, int), b'k', 0, DataFacts(),"
        " Traits(), 5);"
        "assert not {'dp_accounting', 'scipy.stats', 'numba'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("rate", [0.01, 0.5, 1.0])
@pytest.mark.parametrize("sigma", [1e-9, 0.05, 0.3])
def test_little_noise_for_many_steps_has_a_finite_bound(sigma, rate):
    # The mean of the loss, from the steps that sample the unit and those that do not.
    mean = rate * (0.5 / sigma**2 + math.log(rate)) + (1 - rate) * math.log(max(1 - rate, 1e-9))
    assert 10_000 * mean < spent(sigma, rate, 10_000, 1e-5, False) < math.inf


@pytest.mark.parametrize("target", ["epsilon", "epsilon_patient"])
@pytest.mark.parametrize("epsilon", [0.1, 1, 4])
@pytest.mark.parametrize(("given", "rate"), [({}, 1), (CENTRAL, 0.1), (RECORD, 0.2)])
def test_calibration_spends_the_target(plan, reference_epsilon, given, rate, target, epsilon):
    mechanism, guarantee = plan(**given, **{target: epsilon})
    true = reference_epsilon(mechanism.sigma, rate, 100, replace=target == "epsilon_patient")
    assert 0.99 * epsilon <= true <= epsilon
    assert 0.99 * epsilon <= getattr(guarantee, target) <= epsilon
    assert guarantee.sigma == mechanism.sigma


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"epsilon": 1e9}, "cannot be reached"),
        ({"epsilon": 1e-9, "delta": 1e-10}, "cannot be reached"),
        (CENTRAL | {"epsilon": 1, "participation": 1e-9}, "cannot be reached"),
        (CENTRAL | {"sigma": 1, "delta": 1e-15}, "too small"),
        ({"mechanism": "record", "sigma": 1, "sampling_rate": 1e-6}, "limit"),
    ],
)
def test_extremes_are_refused(plan, given, message):
    with pytest.raises(InputError, match=message):
        plan(**given)


@pytest.mark.parametrize(("given", "rate"), [({}, 1), (CENTRAL, 0.1)])
def test_epsilon_by_round_is_a_close_upper_bound(plan, reference_epsilon, given, rate):
    _, guarantee = plan(**given, sigma=3.0)
    curve = guarantee.epsilon_by_round
    assert len(curve) == 100 and curve[-1] == guarantee.epsilon and (np.diff(curve) >= 0).all()
    for round_number in (1, 13, 50):
        true = reference_epsilon(3.0, rate, round_number)
        assert 0.9999 * true <= curve[round_number - 1] <= (1.0001 if rate == 1 else 1.15) * true


def test_local_sampling_earns_no_amplification(plan, reference_epsilon):
    mechanism, guarantee = plan([8] * 500, sigma=2.0, participation=0.1, client_dropout=0.5)
    busiest = turns_of(mechanism, 100).max()
    assert guarantee.epsilon == pytest.approx(reference_epsilon(2.0, 1, busiest))


def test_record_reports_the_worst_client(plan, reference_epsilon):
    sizes = np.arange(40, 400, 3)
    mechanism, guarantee = plan(sizes, mechanism="record", sigma=6.0, participation=0.3, rounds=20)
    private = mechanism.private_steps(np.arange(len(sizes)), sizes)
    exposures = list(zip(private.rates, private.steps * turns_of(mechanism, 20), strict=True))
    worst = max(exposures, key=lambda e: spent(6.0, e[0], int(e[1]), guarantee.delta, False))
    expected = reference_epsilon(6.0, *worst, delta=guarantee.delta)
    assert guarantee.epsilon == pytest.approx(expected, rel=0.003)


def test_each_record_client_spends_just_the_target(plan, reference_epsilon):
    sizes = np.array([600, 242, 98, 20])
    mechanism, guarantee = plan(sizes, mechanism="record", epsilon=2, local_epochs=1, rounds=10)
    private = mechanism.private_steps(np.arange(4), sizes)
    assert private.steps.tolist() == [19, 8, 4, 1] and private.rates[-1] == 1
    assert guarantee.sigma == private.sigmas.max()
    for sigma, rate, steps in zip(private.sigmas, private.rates, private.steps, strict=True):
        assert 1.98 <= reference_epsilon(sigma, rate, 10 * steps) <= 2


def test_hundreds_of_distinct_clients_share_few_calibrations_and_none_overspends(plan):
    sizes = np.arange(10, 260)
    given = {"mechanism": "record", "local_steps": 2, "rounds": 30, "participation": 0.5}
    mechanism, guarantee = plan(sizes, epsilon=1, **given)
    private = mechanism.private_steps(np.arange(len(sizes)), sizes)
    steps = (private.steps * turns_of(mechanism, 30)).tolist()
    each = zip(private.sigmas, private.rates, steps, strict=True)
    epsilons = [spent(*client, guarantee.delta, False) for client in each]
    assert len(set(private.sigmas[private.rates < 1])) <= MAX_CALIBRATIONS
    assert min(epsilons) > 0.6 and 0.99 <= max(epsilons) <= 1


def test_delta_shrinks_with_the_rows(plan):
    assert plan(sigma=1.0)[1].delta == 1e-5
    assert plan([1000] * 100, sigma=1.0)[1].delta == pytest.approx(1e-6)
    assert plan(sigma=1.0, delta=1e-3)[1].delta == 1e-3
