"""Differentially private federated learning across hospitals, simulated on Ray."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fedcvr_ray.errors import FedCVRError, InputError
from fedcvr_ray.version import __version__

if TYPE_CHECKING:
    from fedcvr_ray.api import Results, RiskModel, draft_schema, load, load_model, run, sweep
    from fedcvr_ray.strategies.base import Replies, Strategy
    from fedcvr_ray.strategies.clients import Clients
    from fedcvr_ray.strategies.recipes import (
        MRMTL,
        Ditto,
        FedAdagrad,
        FedAdam,
        FedAvg,
        FedAvgM,
        FedCVR,
        FedDyn,
        FedNova,
        FedProx,
        FedYogi,
        QFedAvg,
        Scaffold,
    )

__all__ = [
    "MRMTL", "Clients", "Ditto", "FedAdagrad", "FedAdam", "FedAvg", "FedAvgM", "FedCVR",
    "FedCVRError", "FedDyn", "FedNova", "FedProx", "FedYogi", "InputError", "QFedAvg", "Replies",
    "Results", "RiskModel", "Scaffold", "Strategy", "__version__", "draft_schema", "load",
    "load_model", "run", "sweep",
]  # fmt: skip
_IN_API = ("Results", "RiskModel", "draft_schema", "load", "load_model", "run", "sweep")


def __getattr__(name: str) -> Any:
    """Imports on first use, so that `--help` and Ray's workers load only what they need."""
    if name in __all__:
        module = "api" if name in _IN_API else "strategies.recipes"
        return getattr(import_module(f"fedcvr_ray.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
