"""Rules that make one update from all of a round's, and withstand a share of attackers.

They give every client one vote, since an attacker could claim any number of patients. An update
that is not finite counts as the farthest.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from fedcvr_ray.arrays import Doubles, Floats
from fedcvr_ray.settings import Settings

MOST_FOR_KRUM = 5_000
"""Krum holds the distance between every two updates of a round."""


def median(updates: Floats) -> Doubles:
    """The middle value of each coordinate."""
    return _mean_without_extremes(updates, (len(updates) - 1) // 2)


def trimmed_mean(updates: Floats, tolerated: float) -> Doubles:
    """Each coordinate's mean, without the `tolerated` share of its lowest and highest values."""
    return _mean_without_extremes(updates, int(tolerated * len(updates)))


def krum(updates: Floats, tolerated: float) -> Doubles:
    """The update that is closest to its n - f - 2 nearest others, where f may be attackers."""
    count, size = updates.shape
    nearest = max(1, count - int(tolerated * count) - 2)
    # float32 is twice as fast, and rules out all but the few that its rounding may misplace.
    squares = np.einsum("ki,ki->k", updates, updates)
    rough = _krum_scores(updates @ updates.T, squares, squares, nearest)
    rounding = (size + count) * 2.0**-22 * (3 * nearest * squares + 2 * rough) + 1e-30
    close = np.flatnonzero(~(rough - rounding > np.fmin.reduce(rough + rounding)))
    if len(close) > 1:
        points = updates.astype(np.float64)
        squares = np.einsum("ki,ki->k", points, points)
        scores = _krum_scores(points[close] @ points.T, squares[close], squares, nearest)
        # Two updates that are each other's nearest can tie, and rounding must not choose.
        close = close[scores <= scores.min() + 1e-9 * abs(scores.min())]
    return updates[close[0]].astype(np.float64)


def _krum_scores(products: Any, own_squares: Any, squares: Any, nearest: int) -> Any:
    """Each row's summed squared distances to its nearest others, or infinity."""
    distances = np.sort(own_squares[:, None] + squares - 2 * products, axis=1)
    scores = distances[:, 1 : nearest + 1].sum(axis=1)
    return np.where(np.isfinite(scores), scores, np.inf)


def _mean_without_extremes(updates: Floats, dropped: int) -> Doubles:
    from fedcvr_ray.strategies.order_statistics import mean_without_extremes  # It loads numba.

    mean: Doubles = mean_without_extremes(updates, dropped)
    return mean


def rule(settings: Settings) -> Callable[[Floats], Doubles]:
    """The rule that `aggregator` names. `mean` is none of these, as it needs no single update."""
    if settings.aggregator == "median":
        return median
    assert settings.tolerated is not None
    named = {"trimmed-mean": trimmed_mean, "krum": krum}[settings.aggregator]
    return partial(named, tolerated=settings.tolerated)
