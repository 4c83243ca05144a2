"""Figures that sum up what happened round by round."""

import math

import numpy as np

from fedcvr_ray.measures import LOWER_IS_BETTER

LATE_SHARE = 0.2
SURELY_LEARNED = 0.7
"""Weights that were drawn at random rarely reach this AUC."""
SNR_NAMES = {
    "update_snr": "raw update",
    "moment_snr": "first moment",
    "tracking_snr": "first moment with lag",
}


def has_learned(aucs: np.ndarray, brier: float, prevalence: float, rows: int) -> bool:
    """Whether a run ends better than chance, and not merely as lucky as its random start."""
    variance = prevalence * (1 - prevalence)
    if not len(aucs) or not variance > 0:
        return False
    noise = 2 / math.sqrt(12 * variance * rows)  # Two standard errors of a chance AUC.
    earned = aucs[-1] > aucs[0] + noise or aucs[-1] >= SURELY_LEARNED or brier < variance
    return bool(aucs[-1] > 0.5 + noise and earned)


def rounds_to_95(
    rounds: np.ndarray, history: np.ndarray, metric: str, prevalence: float
) -> float | None:
    """The first round with 95% of the final gain over a model that knows only the prevalence."""
    gains = (history - _without_skill(metric, prevalence)) * (
        -1 if metric in LOWER_IS_BETTER else 1
    )
    if not len(gains) or not gains[-1] > 0:
        return None
    return float(rounds[(gains >= 0.95 * gains[-1]).argmax()])


def rounds_past_chance(
    rounds: np.ndarray, history: np.ndarray, metric: str, rows: int | None
) -> float | None:
    """`rounds_to_95` for the other kinds of label, on the metrics whose chance level is known."""
    if metric not in ("auc", "c_index", "r2") or not rows:
        return None
    learned = history[-1] - _without_skill(metric, 0.5) > 2 / math.sqrt(rows)
    return rounds_to_95(rounds, history, metric, 0.5) if learned else None


def _without_skill(metric: str, p: float) -> float:
    """The metric of a model that gives everyone the risk p. Every kind of AUC is then a half."""
    levels = {
        "brier": p * (1 - p),
        "log_loss": -p * math.log(p) - (1 - p) * math.log(1 - p),
        **dict.fromkeys(["auprc", "precision"], p),
        **dict.fromkeys(["accuracy", "site_accuracy"], max(p, 1 - p)),
        **dict.fromkeys(["f1", "recall", "r2"], 0.0),
    }
    return levels.get(metric, 0.5)


def late_stability(history: np.ndarray) -> float | None:
    """The metric's standard deviation over the last fifth of the rounds, or the last two."""
    late = history[-max(2, round(LATE_SHARE * len(history))) :]
    return None if len(late) < 2 or np.isnan(late).any() else float(late.std(ddof=1))


def late_median(histories: list[np.ndarray]) -> float | None:
    """The median of the finite values in the second half of each history."""
    late = np.concatenate([[], *(history[len(history) // 2 :] for history in histories)])
    return float(np.median(late[np.isfinite(late)])) if np.isfinite(late).any() else None
