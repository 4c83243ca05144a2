"""A strategy chosen by name or given as a user's code: its settings, and how to build it."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from fedcvr_ray.arrays import Doubles, Floats
from fedcvr_ray.errors import InputError
from fedcvr_ray.settings import DECLARED, STRATEGY_SETTINGS, Settings
from fedcvr_ray.strategies import aggregators
from fedcvr_ray.strategies.averaged import AveragedStrategy
from fedcvr_ray.strategies.base import overridden
from fedcvr_ray.strategies.checked import CheckedStrategy
from fedcvr_ray.strategies.members import check_members
from fedcvr_ray.strategies.rates import rate_rule
from fedcvr_ray.strategies.traits import Traits, try_out
from fedcvr_ray.usercode.definition import UserCode, definition_of


@dataclass(frozen=True)
class StrategyChoice:
    label: str
    source: UserCode | Callable[..., Any]
    """A user's code, or a class of the package's own."""
    rule: Callable[[Floats], Doubles] | None = None
    """What the setting `aggregator` puts in the place of the mean."""

    @property
    def is_users(self) -> bool:
        return isinstance(self.source, UserCode)

    def with_aggregator(self, settings: Settings) -> "StrategyChoice":
        if settings.aggregator == "mean":
            return self
        built = self.build(settings)
        if built.hooks & {"aggregate", "reweight"} or getattr(built.instance, "needs_mean", False):
            raise InputError(
                f"{self.label} combines the updates in a way of its own, so it cannot take "
                f"aggregator = {settings.aggregator}. Give it an [[arm]] with aggregator = mean."
            )
        return replace(self, rule=aggregators.rule(settings))

    def _factory(self) -> Any:
        return self.source.load() if isinstance(self.source, UserCode) else self.source

    def _user_errors(self) -> AbstractContextManager[None]:
        return self.source.user_errors() if isinstance(self.source, UserCode) else nullcontext()

    @cached_property
    def defaults(self) -> dict[str, Any]:
        """The settings that the strategy declares, as parameters of its constructor."""
        parameters = inspect.signature(self._factory()).parameters.values()
        defaults = {parameter.name: parameter.default for parameter in parameters}
        for name, default in defaults.items():
            if not isinstance(default, (int, float, str)):
                raise InputError(
                    f"{self.label}: its setting {name} needs a default that is a number, "
                    f"a string or a boolean, as in `{name}: float = 0.1`."
                )
            if name in DECLARED and name not in STRATEGY_SETTINGS:
                raise InputError(
                    f"{self.label}: {name} is already a setting of every run. Rename it."
                )
        return defaults

    @property
    def definition(self) -> Any:
        return definition_of(self._factory())

    @property
    def run_defaults(self) -> Mapping[str, Any]:
        return getattr(self.definition, "run_defaults", {})

    @property
    def has_rate_rule(self) -> bool:
        return "server_lr" in self.defaults and rate_rule(self.definition) is not None

    def keeps_personal_models(self, settings: Settings) -> bool:
        return "personal" in self.build(settings).hooks

    def values(self, settings: Settings) -> dict[str, Any]:
        """The constructor's arguments in a run."""
        flat = settings.flat()
        return {name: flat[name] for name in self.defaults}

    def build(self, settings: Settings) -> CheckedStrategy:
        """The server and each group of clients get an instance of their own."""
        with self._user_errors():
            instance = self._factory()(**self.values(settings))
        parts, end = (instance, self.label, self._user_errors, self.rule), settings.rounds + 1
        if settings.averaged_rounds > 1 and "personal" in overridden(instance):
            return AveragedStrategy(*parts, window=range(end - settings.averaged_rounds, end))
        return CheckedStrategy(*parts)

    def inspect(
        self, settings: Settings, size: int, trainable: int, cohort: int
    ) -> tuple[Traits, list[str]]:
        """The strategy's traits with this model and cohort, and any warnings about its code."""
        built = self.build(settings)
        if not self.is_users and built.hooks <= {"init", "step"}:
            return Traits(), []
        traits = try_out(
            self.build(settings), self.build(settings), settings, size, trainable, cohort
        )
        if not self.is_users:
            return traits, []
        return traits, check_members(built.instance, self._factory(), self.label, self.defaults)
