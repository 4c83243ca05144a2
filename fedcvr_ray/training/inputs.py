"""The sizes and forms of arrays that the trainers take."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fedcvr_ray.errors import InputError

MAX_PARAMETERS = 20_000_000


def check_size(parameters: int) -> None:
    if parameters > MAX_PARAMETERS:
        raise InputError(
            f"model has {parameters:,} parameters, and the limit is {MAX_PARAMETERS:,}. "
            "Use fewer or narrower layers."
        )


def frozen(values: ArrayLike, dtype: type) -> NDArray[Any]:
    """A contiguous, read-only view. numba would compile again for each mix of writable inputs."""
    view: NDArray[Any] = np.ascontiguousarray(values, dtype).view()
    view.flags.writeable = False
    return view


def check_shape(name: str, array: NDArray[Any], *shape: int) -> None:
    """Compiled code checks no bounds, so a caller's slip must be caught before it."""
    if array.shape != shape:
        raise ValueError(f"{name} has shape {array.shape}, but {shape} is needed.")
