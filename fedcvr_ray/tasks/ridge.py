"""Penalised linear models: logistic regression by Newton's method, and any other by L-BFGS.

A study fits one for each site and split. scikit-learn's checks would take ten times as long as
such a fit, and it refuses a site with one class.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fedcvr_ray.arrays import Doubles, Floats, Integers
from fedcvr_ray.evaluation.risk import risks

INTERCEPT_DEVIATION = 5.0
"""Of the intercept's prior, which keeps a site with one class from certainty."""
SHIFT_DEVIATION = 0.5
"""Of the prior on how far a site's intercept lies from the shared model's."""
MOST_STEPS = 100


def alone_penalty(inputs: int) -> float:
    """On standardised inputs, this is a prior under which the logits have a variance of 2."""
    return inputs / 2


def ridge_logistic(features: Floats | Doubles, labels: Floats, penalty: float = 1e-3) -> Doubles:
    """The weights, and last the intercept, that minimise the log loss plus penalty·‖w‖²/2."""
    # With a constant input of this size, the intercept's prior is the same penalty.
    constant = INTERCEPT_DEVIATION * math.sqrt(penalty)
    rows = np.full((len(labels), features.shape[1] + 1), constant)
    rows[:, :-1] = features
    if 2 * len(rows) < rows.shape[1]:  # The weights lie in the span of the rows, which is smaller.
        basis, triangle = np.linalg.qr(rows.T)
        weights = basis @ _newton(triangle.T, labels, penalty)
    else:
        weights = _newton(rows, labels, penalty)
    weights[-1] *= constant
    return weights


def intercept_shifts(logits: Floats, labels: Floats, sites: Integers, count: int) -> Floats:
    """What each of `count` sites would add to a shared model's logits, given its own rows."""
    shifts, penalty = np.zeros(count), SHIFT_DEVIATION**-2
    for step in range(MOST_STEPS):
        risk = risks(logits + shifts[sites])
        descent = np.bincount(sites, labels - risk, count) - penalty * shifts
        change = descent / (np.bincount(sites, risk * (1 - risk), count) + penalty)
        shifts += change.clip(-2 / (1 + step), 2 / (1 + step))  # A full step could swing for ever.
        if abs(change).max() < 1e-3:
            break
    return shifts.astype(np.float32)


def _newton(rows: Doubles, labels: Floats, penalty: float) -> Doubles:
    """A step that does harm is halved."""
    weights, step = np.zeros((2, rows.shape[1]))
    ridge, best = penalty * np.eye(len(weights)), math.inf
    for _ in range(MOST_STEPS):
        tried = weights + step
        logits = rows @ tried
        softplus = np.logaddexp(0, logits)
        loss = softplus.sum() - labels @ logits + penalty / 2 * (tried @ tried)
        if loss > best:
            step /= 2
            continue
        weights, best, risk = tried, loss, np.exp(logits - softplus)
        descent = (labels - risk) @ rows - penalty * weights
        step = np.linalg.solve((rows.T * (risk * (1 - risk))) @ rows + ridge, descent)
        if descent @ step < 1e-6:
            break
    return weights + step


def ridge_fit(
    features: Floats,
    width: int,
    loss: Callable[[Doubles, Doubles], tuple[Any, ...]],
    penalty: float,
    precision: np.ndarray,
    start: Doubles,
) -> tuple[Doubles, Doubles]:
    """The weights of `width` scores, and the intercepts, from their `start`.

    `loss` takes the scores, with a row for each, and the intercepts. It gives the summed loss and
    its slope at both. `precision` is that of the intercepts' prior, at the mean of the rows.
    """
    from scipy.optimize import minimize

    centre, split = features.mean(axis=0, dtype=np.float64), features.shape[1] * width
    rows = features - centre
    # In these units the loss curves about equally along each variable, so few steps are needed.
    spreads = np.append(np.square(rows).sum(axis=0).repeat(width), np.full(len(start), len(rows)))
    units = (spreads / 8 + np.append(np.full(split, penalty), precision.diagonal())) ** -0.5

    def unpacked(scaled: Doubles) -> tuple[Doubles, Doubles]:
        values = scaled * units
        return values[:split].reshape(-1, width), start + values[split:]

    def objective(scaled: Doubles) -> tuple[float, Doubles]:
        weights, intercepts = unpacked(scaled)
        total, at_scores, at_intercepts = loss((rows @ weights).T, intercepts)
        pulls = penalty * weights, precision @ intercepts
        total += (np.vdot(pulls[0], weights) + pulls[1] @ intercepts) / 2
        return total, np.append((at_scores @ rows).T + pulls[0], at_intercepts + pulls[1]) * units

    limits = {"gtol": 1e-3, "ftol": 1e-12, "maxiter": 10 * MOST_STEPS}
    best = minimize(objective, np.zeros(len(units)), jac=True, method="L-BFGS-B", options=limits)
    weights, intercepts = unpacked(best.x)
    return weights, intercepts - centre @ weights
