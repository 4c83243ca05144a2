"""How a site's training patients are dealt to its clients."""

import numpy as np

from fedcvr_ray.arrays import Doubles, Floats, Integers


def by_age(rows: Integers, ages: Floats) -> Integers:
    """Youngest first, and rows with no age last."""
    return rows[np.argsort(ages[rows], kind="stable")]


def by_label(
    rows: Integers, labels: Floats, sizes: Integers, alpha: float, rng: np.random.Generator
) -> Integers:
    """Skews each client's class mix, and leaves its size alone.

    Every place in a client draws a score around the client's own log-odds, and the positive rows
    take the highest places. So the site's rows are used up exactly, with no retries. Of several
    classes, each in turn takes its places from those that are left.
    """
    dealt, free, total = np.empty_like(rows), np.arange(len(rows)), len(rows)
    owners = np.repeat(np.arange(len(sizes)), sizes)
    for label in np.unique(np.append(labels[labels > 1], 1))[::-1]:
        own = labels[rows] == label
        if not len(rows):
            break
        log_odds = client_log_odds(own.mean(), alpha * (len(rows) / total), len(sizes), rng)
        free = free[
            np.argsort(log_odds[owners[free]] + rng.logistic(size=len(rows)), kind="stable")
        ]
        dealt[free] = np.concatenate([rows[~own], rows[own]])
        rows, free = rows[~own], free[: np.count_nonzero(~own)]
    return dealt


def dirichlet_owners(
    classes: Floats, clients: int, alpha: float, rng: np.random.Generator
) -> Integers:
    """Each patient's client, when every class is dealt in shares of its own from Dirichlet(alpha).

    That is NIID-Bench's label skew, without its cap on large clients. It draws again until no
    client is small, which may never end; here an empty client takes one patient from the others.
    """
    owners = np.empty(len(classes), np.int64)
    for value in np.unique(classes):
        members = rng.permutation(np.flatnonzero(classes == value))
        ends = np.cumsum(rng.dirichlet(np.full(clients, alpha)))[:-1] * len(members)
        owners[members] = np.searchsorted(ends.round(), np.arange(len(members)), side="right")
    shuffled = rng.permutation(len(owners))
    filled, firsts = np.unique(owners[shuffled], return_index=True)
    empty = np.setdiff1d(np.arange(clients), filled, assume_unique=True)
    owners[rng.choice(np.delete(shuffled, firsts), len(empty), replace=False)] = empty
    return owners


def client_log_odds(
    prevalence: float, alpha: float, clients: int, rng: np.random.Generator
) -> Doubles:
    """Class mixes from Dirichlet(alpha × the site's mix), as in Hsu, Qi and Brown (2019)."""
    shapes = alpha * np.maximum([[prevalence], [1 - prevalence]], 1e-9)
    # Gamma(a) = Gamma(a + 1) × U^(1/a). In logarithms, a tiny shape cannot underflow to 0.
    log_gammas = np.log(rng.gamma(shapes + 1, size=(2, clients)))
    log_gammas -= rng.exponential(size=(2, clients)) / shapes
    return log_gammas[0] - log_gammas[1]
