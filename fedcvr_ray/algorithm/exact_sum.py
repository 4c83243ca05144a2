"""Sums of clients' work that do not depend on the order of the clients.

Each sum has a row for each run of a stack, and `runs` gives each client's row.
"""

import numpy as np
from numpy.typing import NDArray

from fedcvr_ray.algorithm.messages import LOSS_UNIT, Counts
from fedcvr_ray.arrays import Doubles, Floats, Integers
from fedcvr_ray.compiled import jit

LARGEST_LOSS = 1e4
"""Keeps the sum of losses exact. Only a model far past saving comes near it."""
AT = Counts._make(range(len(Counts._fields)))
"""Each count's column in `Reply.counts`."""


@jit
def add_updates(
    totals: Doubles, magnitudes: Doubles, runs: Integers, updates: Floats, factors: Doubles
) -> None:
    """Adds each update times its factor, rounded towards zero, which never lengthens it.

    `magnitudes` gains a bound on what any element can have gained.
    """
    bits = updates.view(np.int32)
    largest = np.empty(1, np.int32)
    as_float = largest.view(np.float32)
    for client in range(updates.shape[0]):
        run, factor = runs[client], factors[client]
        # Magnitudes order as their bits do, NaN on top, and an integer maximum vectorises.
        top = np.int32(0)
        for i in range(updates.shape[1]):
            totals[run, i] += np.trunc(updates[client, i] * factor)
            top = max(top, np.int32(bits[client, i] & np.int32(0x7FFFFFFF)))
        largest[0] = top
        magnitudes[run] += np.ceil(as_float[0] * factor)


@jit
def add_training(
    counts: Doubles,
    runs: Integers,
    sizes: Integers,
    losses: Doubles,
    steps: Integers,
    seen: Integers,
    clipped: Integers,
) -> None:
    """Adds one pass of local training to a reply's counts."""
    for client, run in enumerate(runs):
        if seen[client] and np.isfinite(losses[client]):
            loss = min(max(losses[client], -LARGEST_LOSS), LARGEST_LOSS)
            counts[run, AT.loss] += np.trunc(loss * sizes[client] / LOSS_UNIT)
            counts[run, AT.loss_weight] += sizes[client]
        counts[run, AT.steps] += steps[client]
        counts[run, AT.seen] += seen[client]
        counts[run, AT.gradients_clipped] += clipped[client]


@jit
def add_clients(
    counts: Doubles, runs: Integers, weights: Integers, clipped: NDArray[np.bool_]
) -> None:
    for client, run in enumerate(runs):
        counts[run, AT.clients] += 1
        counts[run, AT.updates_clipped] += clipped[client]
        counts[run, AT.weight] += weights[client]
        counts[run, AT.squared_weight] += weights[client] ** 2
