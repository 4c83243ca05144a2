"""Fills in a run's settings: what was given, then the mechanism's, strategy's, general defaults."""

import math
from collections.abc import Mapping
from typing import Any, get_args

from fedcvr_ray.errors import InputError
from fedcvr_ray.privacy.mechanisms import MECHANISMS
from fedcvr_ray.privacy.planning import is_private_baseline
from fedcvr_ray.settings import (
    DECLARED,
    EPSILON_SETTINGS,
    NETWORK_BASELINES,
    NOISE_SETTINGS,
    STRATEGY_SETTINGS,
    Settings,
    declared_with,
    is_baseline,
    is_built_in_model,
    is_linear_model,
    score_column,
)
from fedcvr_ray.strategies.choice import StrategyChoice
from fedcvr_ray.strategies.recipes import FedAvg
from fedcvr_ray.study.defaults import BY_MECHANISM, BY_SITES, GENERAL, PRIVATE_LINEAR
from fedcvr_ray.study.sources import Sources
from fedcvr_ray.study.study import rivals
from fedcvr_ray.study.values import checked
from fedcvr_ray.tasks.kinds import TASKS

_WHEN_UNUSED: dict[str, Any] = {
    name: None if type(None) in get_args(declared.type) else declared.default
    for name, declared in DECLARED.items()
} | {"participation": 1.0, "local_epochs": GENERAL["local_epochs"]}
_NULLABLE_DEFAULTS = {"sampling_rate", "local_steps"}
"""A mechanism's default that "none" takes away. For other settings "none" means the default."""


def resolve(given: Mapping[str, Any], sources: Sources) -> Settings:
    """Settings that cannot affect the run are reset, so that equal runs have equal settings."""
    chosen = {name: value for name, value in given.items() if value is not None}
    for name in EPSILON_SETTINGS:
        if chosen.get(name) == math.inf:
            del chosen[name]
            chosen["sigma"] = 0.0
    _check_privacy_choice(chosen)
    _check_attack_choice(given)
    strategy = chosen.get("strategy", GENERAL["strategy"])
    own = sources.defaults("strategy", strategy)
    choice = sources.strategy(strategy)
    mechanism = chosen.get("mechanism", GENERAL["mechanism"])
    if is_private_baseline(strategy, mechanism, chosen.get("sigma")):
        choice = LONE_LEARNER
        own = choice.defaults
    elif choice is None:
        mechanism = GENERAL["mechanism"]
    by_mechanism = dict(BY_MECHANISM[mechanism])
    model = chosen.get("model", by_mechanism.get("model", GENERAL["model"]))
    of_model = {n: v for n, v in sources.defaults("model", model).items() if n not in own}
    if by_mechanism and is_linear_model(model):
        by_mechanism |= PRIVATE_LINEAR
    if by_mechanism and choice and choice.has_rate_rule and own == choice.defaults:
        by_mechanism["server_lr"] = None  # The planner works it out, once it knows the data's size.
    unset = _NULLABLE_DEFAULTS & (given.keys() - chosen.keys())
    if unset or "local_epochs" in chosen:  # The user wants batches, so they are not whole clients.
        unset |= {"batch_size"}
    if "batch_size" in chosen:
        unset |= {"sampling_rate"}
    by_mechanism = {name: value for name, value in by_mechanism.items() if name not in unset}

    values = dict(GENERAL)
    by_sites = BY_SITES.get(chosen.get("sites", ""), {})
    task = TASKS[sources.label_kind(chosen.get("schema", GENERAL["schema"]))]
    by_task = {"report_metric": task.report_metric, "search_metric": task.search_metric}
    if is_linear_model(model):
        by_task["init"] = task.linear_init
        by_mechanism["model"] = task.linear_name
    for level in (by_sites, by_task, own, _run_defaults(choice), by_mechanism, of_model, chosen):
        values |= dict.fromkeys(rivals(level)) | dict(level)
    if choice is None and values["sigma"]:
        values["sigma"] = 0.0  # The baseline is not private, so one run serves every noise level.
    if is_baseline(strategy):
        values["clients"] = None
    if not values["attackers"] or values["attack"] is None:
        values |= {"attack": None, "attackers": 0.0}
    if not is_built_in_model(model) and "dropout" not in of_model:
        values["dropout"] = None
    if choice is None and values["init"] == "prevalence":
        # Only a private baseline has an opening round.
        values["init"] = by_task.get("init", GENERAL["init"])
    if values["site_count"] == "all":
        values["site_count"] = None
    if values["holdout"] is None:
        values["holdout_by"] = None
    if values["split_seed"] is None:
        values["split_seed"] = values["seed"]
    unused = unused_settings(values) | (set(STRATEGY_SETTINGS) - own.keys())
    values |= {name: _WHEN_UNUSED[name] for name in unused}
    _check_local_training(values)
    further = {name: values[name] for name in own if name not in DECLARED}
    return Settings(
        **{name: values[name] for name in DECLARED},
        strategy_settings=further,
        model_settings={} if "model" in unused else {name: values[name] for name in of_model},
    )


_FEDERATED, _TRAINED = declared_with(needs="federation"), declared_with(needs="network")
_STRATEGY_MAY_SET = [*(name for name in _TRAINED if name != "model"), "weighting"]
_OF_PRIVATE_BASELINES = {
    "mechanism", "delta", "clip", "bound", "sampling_rate", "site_epsilon", "average_last",
}  # fmt: skip
LONE_LEARNER = StrategyChoice("training alone", FedAvg)
"""A private baseline is a federation of one, and so has FedAvg's setting and its rule for it."""
_OF_MECHANISMS = {name for each in MECHANISMS.values() for name in each.own_settings}


def unused_settings(values: Mapping[str, Any]) -> set[str]:
    """The settings that cannot affect a run with these values, so that sweeping them is free."""
    strategy, model = values["strategy"], values["model"]
    noisy = values["sigma"] != 0
    clipped = noisy or values["clip_without_noise"]
    own = MECHANISMS[values["mechanism"]].own_settings if clipped else ()
    private = is_private_baseline(strategy, values["mechanism"], values["sigma"])
    reasons = [
        (is_baseline(strategy), {*_FEDERATED} - (_OF_PRIVATE_BASELINES if private else set())),
        (is_baseline(strategy) and strategy not in NETWORK_BASELINES, _TRAINED),
        (score_column(strategy), ["site_count", "row_share", "positive_weight"]),
        (values["attack"] is None, ["attack"]),
        (values["attack"] != "sign-flip", ["attack_scale"]),
        (values["sites"] != "synthetic", ["heterogeneity"]),
        (values["partition"] not in ("dirichlet", "label", "quantity"), ["alpha"]),
        (values["aggregator"] not in ("trimmed-mean", "krum"), ["tolerated"]),
        (not noisy, ["site_epsilon"]),
        (is_linear_model(model), ["dropout"]),
        (not is_built_in_model(model), ["init"]),
        (noisy, ["clip_without_noise"]),
        (not clipped, ["clip", "bound"]),
        (True, _OF_MECHANISMS - set(own)),
        ("sampling_rate" in own and values["sampling_rate"] is not None, ["batch_size"]),
    ]
    return {name for applies, names in reasons if applies for name in names}


def _run_defaults(choice: StrategyChoice | None) -> dict[str, Any]:
    given = choice.run_defaults if choice else {}
    place = f"{choice.label if choice else ''}, run_defaults"
    if unknown := [name for name in given if name not in _STRATEGY_MAY_SET]:
        raise InputError(
            f"{place}: it cannot set {unknown[0]}. It can set {', '.join(_STRATEGY_MAY_SET)}."
        )
    return {name: checked(name, value, place) for name, value in given.items()}


def _check_attack_choice(given: Mapping[str, Any]) -> None:
    if given.get("attackers") and "attack" not in given:
        raise InputError(
            "attackers is set, but not what they do. Add attack = label-flip or sign-flip."
        )
    if given.get("attack") and "attackers" not in given:
        raise InputError(f"attack = {given['attack']} needs attackers. Add a share, such as 0.2.")


def _check_local_training(values: Mapping[str, Any]) -> None:
    if values["client_momentum"] and values["client_optimizer"] != "sgd":
        raise InputError(
            "client_momentum is SGD's, and Adam has its own. Add client_optimizer = sgd."
        )
    if values["stragglers"] and values["local_steps"] == 1:
        raise InputError(
            "stragglers finish only some of their local steps, but this run has one step a round. "
            "Raise local_steps, or use client_dropout for clients that never answer."
        )
    if values["init"] == "zeros" and not is_linear_model(values["model"]):
        raise InputError(
            "init = zeros leaves a network's hidden units alike for ever. Use model = linear, or "
            "another init."
        )


def _check_privacy_choice(chosen: Mapping[str, Any]) -> None:
    noise = [name for name in NOISE_SETTINGS if name in chosen]
    if noise and noise != ["sigma"] and "mechanism" not in chosen:
        raise InputError(
            f"{noise[0]} is set, but what it protects depends on the mechanism. Add mechanism = "
            "secure or record (a patient), central or local (a client)."
        )
    if "mechanism" in chosen and not noise:
        raise InputError(
            f"mechanism = {chosen['mechanism']} needs a noise level. Add epsilon, epsilon_patient "
            "or sigma (sigma = 0 for no noise)."
        )
