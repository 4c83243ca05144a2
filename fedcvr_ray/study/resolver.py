"""Fills in a run's settings: what was given, then the mechanism's, strategy's, general defaults."""

from collections.abc import Mapping
from typing import Any, get_args

from fedcvr_ray.errors import InputError
from fedcvr_ray.settings import DECLARED, NOISE_SETTINGS, Settings, unused_settings
from fedcvr_ray.strategies.choice import STRATEGY_SETTINGS
from fedcvr_ray.study.defaults import BY_MECHANISM, BY_SITES, BY_STRATEGY, GENERAL, SERVER_LR
from fedcvr_ray.study.sources import Sources
from fedcvr_ray.study.study import rivals

_WHEN_UNUSED: dict[str, Any] = {
    name: None if type(None) in get_args(declared.type) else declared.default
    for name, declared in DECLARED.items()
} | {"participation": 1.0, "local_epochs": GENERAL["local_epochs"]}
_NULLABLE_DEFAULTS = {"sampling_rate", "local_steps"}
"""A mechanism's default that "none" takes away. For other settings "none" means the default."""


def resolve(given: Mapping[str, Any], sources: Sources) -> Settings:
    """Settings that cannot affect the run are reset, so that equal runs have equal settings."""
    chosen = {name: value for name, value in given.items() if value is not None}
    _check_privacy_choice(chosen)
    strategy = chosen.get("strategy", GENERAL["strategy"])
    own = sources.strategy_defaults(strategy)
    choice = sources.strategy(strategy)
    mechanism = chosen.get("mechanism", GENERAL["mechanism"]) if choice else GENERAL["mechanism"]
    by_mechanism = dict(BY_MECHANISM[mechanism])
    if strategy in SERVER_LR[mechanism]:
        by_mechanism["server_lr"] = SERVER_LR[mechanism][strategy]
    for name in _NULLABLE_DEFAULTS & (given.keys() - chosen.keys()):
        by_mechanism.pop(name, None)
    if "batch_size" in chosen:
        by_mechanism.pop("sampling_rate", None)

    values = dict(GENERAL)
    by_sites = BY_SITES.get(chosen.get("sites", ""), {})
    for level in (by_sites, own, BY_STRATEGY.get(strategy, {}), by_mechanism, chosen):
        values |= dict.fromkeys(rivals(level)) | dict(level)
    if choice is None and values["sigma"]:
        values["sigma"] = 0.0  # Baselines are not private: one run serves every noise level.
    if choice is None:
        values["clients"] = None
    if choice and choice.control_variates and values["client_optimizer"] != "sgd":
        raise InputError(
            f"{strategy} needs client_optimizer = sgd, because its control variates are averages "
            "of plain gradients. Leave client_optimizer out, or give this strategy its own [[arm]]."
        )
    if values["split_seed"] is None:
        values["split_seed"] = values["seed"]
    unused = unused_settings(values) | (set(STRATEGY_SETTINGS) - own.keys())
    values |= {name: _WHEN_UNUSED[name] for name in unused}
    further = {name: values[name] for name in own if name not in DECLARED}
    return Settings(**{name: values[name] for name in DECLARED}, strategy_settings=further)


def _check_privacy_choice(chosen: Mapping[str, Any]) -> None:
    noise = [name for name in NOISE_SETTINGS if name in chosen]
    if noise and noise != ["sigma"] and "mechanism" not in chosen:
        raise InputError(
            f"{noise[0]} is set, but what it protects depends on the mechanism. Add mechanism = "
            "record (a patient's row), central or local (a client)."
        )
    if "mechanism" in chosen and not noise:
        raise InputError(
            f"mechanism = {chosen['mechanism']} needs a noise level. Add epsilon, epsilon_patient "
            "or sigma (sigma = 0 for no noise)."
        )
