"""Defaults that depend on the data or the mechanism. docs/settings.md has their origin."""

from typing import Any

from fedcvr_ray.settings import DECLARED

GENERAL: dict[str, Any] = {name: declared.default for name, declared in DECLARED.items()} | {
    "heterogeneity": 1.0
}

BY_SITES: dict[str, dict[str, Any]] = {
    "ist": {"schema": "ist"},
    "flamby": {"split": "flamby", "preprocessing": "flamby"},
}

_PRIVATE = {
    "model": "logistic", "client_optimizer": "sgd", "client_lr": 0.1, "local_steps": 1,
    "batch_size": 1_000_000, "dropout": 0.0, "average_last": 0.5,
}  # fmt: skip
BY_MECHANISM: dict[str, dict[str, Any]] = {
    "local": {},
    "central": _PRIVATE | {"clip": "auto", "weighting": "capped"},
    "record": _PRIVATE | {"clip": 2.0, "sampling_rate": 1.0},
    "secure": _PRIVATE | {"clip": 2.0, "sampling_rate": 1.0},
}
"""A mechanism that has any also gets the two below, and a server rate by its strategy's rule."""
PRIVATE_LINEAR = {"init": "prevalence", "bound": "inputs"}

GRID_FACTORS = tuple(10 ** (half / 2) for half in range(-3, 4))
"""A built-in grid is the default times each of these, so that all grids have one size."""
