"""Figures that sum up what happened round by round."""

import numpy as np

from fedcvr_ray.measures import LOWER_IS_BETTER

LATE_SHARE = 0.2
SNR_NAMES = {
    "update_snr": "raw update",
    "moment_snr": "first moment",
    "tracking_snr": "first moment with lag",
}


def rounds_to_95(rounds: np.ndarray, history: np.ndarray, metric: str) -> float | None:
    """The first round at which the metric reaches 95% of its final value."""
    if not len(history) or np.isnan(final := history[-1]):
        return None
    reached = 0.95 * history <= final if metric in LOWER_IS_BETTER else history >= 0.95 * final
    return float(rounds[reached.argmax()])


def late_stability(history: np.ndarray) -> float | None:
    """The metric's standard deviation over the last fifth of the rounds, or the last two."""
    late = history[-max(2, round(LATE_SHARE * len(history))) :]
    return None if len(late) < 2 or np.isnan(late).any() else float(late.std(ddof=1))


def late_median(histories: list[np.ndarray]) -> float | None:
    """The median of the finite values in the second half of each history."""
    late = np.concatenate([[], *(history[len(history) // 2 :] for history in histories)])
    return float(np.median(late[np.isfinite(late)])) if np.isfinite(late).any() else None
