"""How each kind of label is held: as one float32 for each row, with NaN for a gap.

| kind     | the row's number                                                             |
|----------|------------------------------------------------------------------------------|
| binary   | 1 or 0                                                                       |
| classes  | the position of its class among the label's `codes`                          |
| number   | (value - centre) / scale                                                     |
| survival | the time of its event, or else minus the time for which it was followed      |

Follow-up ends at the horizon, so a later event is held as none.
"""

from collections.abc import Sequence

import numpy as np

from fedcvr_ray.arrays import Floats

_AT_ONCE = np.float32(1e-30)
"""Stands for an event at time zero, which must be positive like any other event."""


def signed_times(events: np.ndarray, times: np.ndarray, horizon: float) -> Floats:
    followed = np.minimum(times, horizon).astype(np.float32)
    signed = np.where((events > 0) & (times <= horizon), np.maximum(followed, _AT_ONCE), -followed)
    return np.where(np.isnan(events) | np.isnan(times), np.float32(np.nan), signed)


def follow_up(labels: Floats) -> Floats:
    """The times of `signed_times`. Its events are where a label is above zero."""
    return np.where(labels == _AT_ONCE, np.float32(0), np.abs(labels))


def strata(kind: str, labels: Floats) -> Floats:
    """The group by which a row is stratified: its class, its event, or its side of the centre."""
    if kind in ("binary", "classes"):
        return labels
    return np.where(np.isnan(labels), labels, labels > 0)


def by_interval(labels: Floats, ends: Sequence[float]) -> tuple[Floats, Floats]:
    """By interval and row: whether the event fell in it, and how much of it counts as at risk.

    That is all of the event's own interval, and of a censored one the share that was followed.
    """
    times = np.array([0, *ends], np.float32)[:, None]
    happened = (labels > times[:-1]) & (labels <= times[1:])
    followed = ((np.abs(labels) - times[:-1]) / np.diff(times, axis=0)).clip(0, 1)
    return happened.astype(np.float32), np.maximum(followed, happened)
