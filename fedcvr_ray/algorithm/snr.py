"""How much of the server's input is signal, before and after its first moment smooths it."""

import math
from typing import NamedTuple

import numpy as np

from fedcvr_ray.arrays import Doubles
from fedcvr_ray.privacy.mechanisms.base import Release
from fedcvr_ray.strategies.recipes import debias, moving_average


class SnrAverages(NamedTuple):
    """The first moment is linear, so it splits into these two moving averages."""

    signal: Doubles
    noise: Doubles


def measure_snr(
    averages: SnrAverages, mean: Release, beta1: float | None, round_number: int
) -> tuple[dict[str, float], SnrAverages]:
    decay, noise = beta1 or 0.0, mean.update - mean.clean
    averages = SnrAverages(
        moving_average(averages.signal, mean.clean, decay),
        moving_average(averages.noise, noise, decay),
    )
    moment = debias(averages.signal + averages.noise, decay, round_number)
    ratios = {
        "update_snr": _power_ratio(mean.clean, noise),
        "moment_snr": _power_ratio(averages.signal, averages.noise),
        "tracking_snr": _power_ratio(mean.clean, moment - mean.clean),
    }
    return ratios, averages


def _power_ratio(signal: Doubles, noise: Doubles) -> float:
    power = np.square(noise).sum()
    return float(np.square(signal).sum() / power) if power else math.nan
