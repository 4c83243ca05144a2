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

_ONE_PLAIN_STEP = {"client_optimizer": "sgd", "client_lr": 0.1, "local_steps": 1, "dropout": 0.0}
BY_MECHANISM: dict[str, dict[str, Any]] = {
    "local": {},
    "central": _ONE_PLAIN_STEP | {"clip": 0.03, "weighting": "equal"},
    "record": _ONE_PLAIN_STEP | {"clip": 3.0, "sampling_rate": 0.2},
}

GRID_FACTORS = tuple(10 ** (half / 2) for half in range(-3, 4))
"""A built-in grid is the default times each of these, so that all grids have one size."""
