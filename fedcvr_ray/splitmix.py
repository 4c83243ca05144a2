"""Public random numbers for compiled code, read by their position and not in turn."""

import numpy as np

from fedcvr_ray.compiled import jit


@jit(_nrt=False)
def mix(key: int, position: int) -> np.int64:
    """The output at `position` of the SplitMix64 generator that starts from `key`."""
    bits = np.uint64(key) + np.uint64(position + 1) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ bits >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ bits >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return np.int64(bits ^ bits >> np.uint64(31))
