"""Sums of clients' work that do not depend on the order of the clients."""

import numpy as np

from fedcvr_ray.algorithm.messages import LOSS_UNIT, Counts
from fedcvr_ray.arrays import Doubles, Floats, Integers
from fedcvr_ray.compiled import jit

LARGEST_LOSS = 1e4
"""Keeps the sum of losses exact. Only a model far past saving comes near it."""
AT = Counts._make(range(len(Counts._fields)))
"""Each count's position in `Reply.counts`."""


@jit
def add_updates(total: Doubles, updates: Floats, factors: Doubles) -> float:
    """Adds each update times its factor, rounded towards zero, which never lengthens it.

    Returns a bound on what any element can have gained.
    """
    magnitude = 0.0
    bits = updates.view(np.int32)
    largest = np.empty(1, np.int32)
    for client in range(updates.shape[0]):
        factor = factors[client]
        # Magnitudes order as their bits do, NaN on top, and an integer maximum vectorises.
        top = np.int32(0)
        for i in range(updates.shape[1]):
            total[i] += np.trunc(updates[client, i] * factor)
            top = max(top, np.int32(bits[client, i] & np.int32(0x7FFFFFFF)))
        largest[0] = top
        magnitude += np.ceil(largest.view(np.float32)[0] * factor)
    return magnitude


@jit
def add_training(
    counts: Doubles,
    sizes: Integers,
    losses: Doubles,
    steps: Integers,
    seen: Integers,
    clipped: Integers,
) -> None:
    """Adds one pass of local training to a reply's counts."""
    for client in range(len(sizes)):
        if seen[client] and np.isfinite(losses[client]):
            loss = min(max(losses[client], -LARGEST_LOSS), LARGEST_LOSS)
            counts[AT.loss] += np.trunc(loss * sizes[client] / LOSS_UNIT)
            counts[AT.loss_weight] += sizes[client]
        counts[AT.steps] += steps[client]
        counts[AT.seen] += seen[client]
        counts[AT.gradients_clipped] += clipped[client]


@jit
def add_clients(counts: Doubles, weights: Integers, clipped: int) -> None:
    counts[AT.clients] += len(weights)
    counts[AT.updates_clipped] += clipped
    for weight in weights:
        counts[AT.weight] += weight
        counts[AT.squared_weight] += weight**2
