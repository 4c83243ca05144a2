"""σ to ε and ε to σ for a repeated, Poisson-sampled Gaussian. Every ε is an upper bound.

Workers import this module but never call it, so its functions import scipy and dp-accounting.
"""

import math
from functools import lru_cache
from typing import Any

import numpy as np

from fedcvr_ray.errors import InputError

MIN_SIGMA, MAX_SIGMA = 0.05, 1e6
# Past these two, rounding in the accountant's Fourier transform would rival δ.
MIN_SAMPLED_DELTA = 1e-10
MAX_SAMPLED_STEPS = 10_000_000
_MAX_GRID_POINTS = 30_000


@lru_cache(maxsize=65_536)
def spent(
    sigma: float, rate: float, steps: int, delta: float, replace: bool, opening: float = math.inf
) -> float:
    """The ε of `steps` sums, each over a sample at `rate`, with noise of `sigma` times the clip.

    A unit is added or removed, or with `replace` exchanged for another. `opening` is the σ of one
    further sum over everyone.
    """
    unsampled = gaussian_epsilon(separation(sigma, steps, replace, opening), delta)
    if rate == 1 or unsampled == 0 or sigma < MIN_SIGMA:
        return unsampled
    _check_limits(steps, delta)
    composed = _one_step(sigma, rate, replace).self_compose(steps, delta * 1e-4)
    if opening < math.inf:
        width = _grid_width(sigma, rate)
        composed = composed.compose(_gaussian(opening, 1.0, replace, width), delta * 1e-4)
    return min(unsampled, float(composed.get_epsilon_for_delta(delta)))


@lru_cache(maxsize=65_536)
def calibrate(
    epsilon: float, rate: float, steps: int, delta: float, replace: bool, opening: float = math.inf
) -> float:
    """The σ that spends just under `epsilon`. If none does, the nearest, so check its ε."""
    from scipy.optimize import brentq

    slack = 1e-6 if rate == 1 else 3e-3
    aim = epsilon * (1 - slack / 2)

    def sigma_at(log_sigma: float) -> float:
        return min(max(math.exp(log_sigma), MIN_SIGMA), MAX_SIGMA)

    def excess(log_sigma: float) -> float:
        """The log of the ε spent over the aim. It is 0 within the slack, which ends the search."""
        got = spent(sigma_at(log_sigma), rate, steps, delta, replace, opening)
        return 0.0 if epsilon * (1 - slack) <= got <= epsilon else math.log(max(got / aim, 1e-3))

    # ε falls at least as fast as 1/σ, so one step of `excess` usually brackets the answer.
    start = math.log(min(max(_first_guess(aim, rate, steps, delta, replace), MIN_SIGMA), MAX_SIGMA))
    while True:
        end = start + excess(start)
        if excess(start) * excess(end) <= 0:
            return sigma_at(brentq(excess, start, end))
        if sigma_at(end) == (MAX_SIGMA if excess(end) > 0 else MIN_SIGMA):
            return sigma_at(end)
        start = end


def separation(sigma: float, steps: int, replace: bool, opening: float) -> float:
    """One unit's influence over the noise of a single Gaussian that is as private as the sums."""
    return (2 if replace else 1) * math.hypot(math.sqrt(steps) / sigma, 1 / opening)


def gaussian_epsilon(separation: float, delta: float) -> float:
    """The ε between two unit Gaussians whose means are `separation` apart (Balle and Wang 2018).

    dp-accounting has this too, but importing it would double the time of `fedcvr privacy`.
    """
    from scipy.optimize import brentq
    from scipy.special import log_ndtr

    def excess(epsilon: float) -> float:
        first = log_ndtr(separation / 2 - epsilon / separation)
        second = epsilon + log_ndtr(-separation / 2 - epsilon / separation)
        return -math.exp(first) * math.expm1(min(second - first, 0.0)) - delta

    if math.erf(separation / math.sqrt(8)) <= delta:
        return 0.0
    tail_bound = separation * (separation / 2 + math.sqrt(-2 * math.log(delta)))
    if not 1e-7 < separation < 1e4:  # Out here, δ cancels away in floating point.
        return tail_bound
    # The root is raised a little, so that neither rounding nor the tolerance leaves it too low.
    tolerance = 1e-14 * tail_bound
    root = brentq(excess, 0, tail_bound, xtol=tolerance, maxiter=500) if excess(0) > 0 else 0.0
    return root * (1 + 3e-7) + tolerance


def _first_guess(epsilon: float, rate: float, steps: int, delta: float, replace: bool) -> float:
    """Many sampled Gaussians add up to nearly one Gaussian (Bu et al. 2020); solve that."""
    if rate == 1:
        return (2 if replace else 1) * math.sqrt(steps) * (1 / epsilon + 1 / math.sqrt(epsilon))
    inverse = (calibrate(epsilon, 1.0, 1, delta, False) * rate) ** -2 / steps
    return 1 / math.sqrt(math.asinh(inverse / 4) if replace else math.log1p(inverse))


@lru_cache(maxsize=128)
def _one_step(sigma: float, rate: float, replace: bool) -> Any:
    """One step's privacy loss distribution, rounded pessimistically."""
    return _gaussian(sigma, rate, replace, _grid_width(sigma, rate))


def _gaussian(sigma: float, rate: float, replace: bool, width: float) -> Any:
    from dp_accounting import NeighboringRelation
    from dp_accounting.pld.privacy_loss_distribution import from_gaussian_mechanism

    return from_gaussian_mechanism(
        sigma,
        sampling_prob=rate,
        pessimistic_estimate=True,
        value_discretization_interval=width,
        neighboring_relation=NeighboringRelation.REPLACE_ONE
        if replace
        else NeighboringRelation.ADD_OR_REMOVE_ONE,
    )


def _grid_width(sigma: float, rate: float) -> float:
    """A tenth of the spread of one step's privacy loss, which overstates ε by about 0.1%.

    Any width gives a valid bound. The library's fixed one is slow where ε is large, and loose
    where it is small.
    """
    x = np.linspace(-10 * sigma, 10 * sigma + 1, 801)
    loss = np.logaddexp(math.log1p(-rate), math.log(rate) + (x - 0.5) / sigma**2)
    density = np.exp(loss - x**2 / (2 * sigma**2))
    # A loss has about twice its mean as variance. The added term has mean 0 and stops cancellation.
    mean = np.average(loss + np.expm1(-loss), weights=density)
    return max(0.1 * math.sqrt(2 * abs(mean)), float(loss[-1] - loss[0]) / _MAX_GRID_POINTS, 1e-9)


def _check_limits(steps: int, delta: float) -> None:
    if delta < MIN_SAMPLED_DELTA:
        raise InputError(
            f"delta = {delta:g} is too small to account for accurately when clients or rows are "
            f"sampled.\nSet delta to {MIN_SAMPLED_DELTA:g} or more."
        )
    if steps > MAX_SAMPLED_STEPS:
        raise InputError(
            f"A client would take {steps:,} sampled steps, and the accountant's limit is "
            f"{MAX_SAMPLED_STEPS:,}.\nUse fewer rounds or local steps, or a higher sampling_rate."
        )
