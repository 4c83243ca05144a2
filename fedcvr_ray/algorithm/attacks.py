"""What attackers do. The schedule says who they are."""

from dataclasses import replace

import numpy as np

from fedcvr_ray.algorithm.run import Run
from fedcvr_ray.arrays import ClientRows, Floats, Integers, spans


def poisoned(run: Run, clients: Integers, rows: ClientRows) -> ClientRows:
    """The rows that these clients train on. Under `label-flip`, attackers' labels are wrong."""
    if run.settings.attack != "label-flip":
        return rows
    theirs = rows.of(np.flatnonzero(run.schedule.is_attacker[clients])).by_row()
    flipped = rows.index[spans(theirs.starts, theirs.starts + theirs.sizes)[0]]
    labels = rows.labels.copy()
    labels[flipped] = run.task.flipped(labels[flipped])
    return replace(rows, labels=labels)


def as_sent(run: Run, clients: Integers, updates: Floats) -> Floats:
    """The protected updates. Under `sign-flip`, attackers' are reversed and enlarged."""
    settings = run.settings
    if settings.attack != "sign-flip":
        return updates
    factors = np.where(run.schedule.is_attacker[clients], -(settings.attack_scale or 0), 1)
    return updates * factors.astype(np.float32)[:, None]
