"""What a run's table of rounds says about its training."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedcvr_ray.algorithm.messages import LOSS_UNIT, Counts
from fedcvr_ray.algorithm.run import Run
from fedcvr_ray.arrays import Doubles, Integers, Table


class RoundLog(NamedTuple):
    """One round's raw figures, with a row for each run of the stack."""

    counts: Doubles
    asked: Integers
    squared_norms: Doubles
    withheld: NDArray[np.bool_]
    snr: dict[str, float]
    """A run that measures these is alone in its stack."""


def diagnostics(run: Run, logs: Sequence[RoundLog]) -> Table:
    """Each column has a row for each run of the stack, and in it an entry for each round."""
    *arrays, snr = zip(*logs, strict=True)
    sums, asked, squared_norms, withheld = (np.array(each).T for each in arrays)
    counts = Counts._make(sums)
    if run.settings.clip is None:
        clipped_share = np.zeros_like(squared_norms)
    elif run.mechanism.by_patient:
        clipped_share = _ratio(counts.gradients_clipped, counts.seen)
    else:
        clipped_share = _ratio(counts.updates_clipped, counts.clients)
    down, up = (4 * run.model.size + n for n in (run.traits.bytes_down, run.traits.bytes_up))
    return {
        "train_loss": _ratio(counts.loss * LOSS_UNIT, counts.loss_weight),
        "update_norm": np.sqrt(squared_norms),
        "clipped_share": clipped_share,
        "participants": counts.clients,
        "local_steps": counts.steps,
        "bytes_sent": asked * down + counts.clients * up,
        **{name: np.array([[each[name] for each in snr]]) for name in snr[0]},
        "withheld": withheld,
    }


def _ratio(part: Doubles, whole: Doubles) -> Doubles:
    return part / np.where(whole > 0, whole, np.nan)
