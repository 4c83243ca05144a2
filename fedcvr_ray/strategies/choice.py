"""A strategy chosen by name or given as a user's code: its settings, and how to build it."""

import inspect
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from fedcvr_ray.errors import InputError
from fedcvr_ray.settings import DECLARED, Settings
from fedcvr_ray.strategies.recipes import BUILT_IN, Strategy
from fedcvr_ray.usercode.definition import UserCode, definition_of

STRATEGY_SETTINGS = ("server_lr", "beta1", "beta2", "tau", "mu")


@dataclass(frozen=True)
class StrategyChoice:
    source: str | UserCode

    @property
    def label(self) -> str:
        return self.source if isinstance(self.source, str) else self.source.label

    def _factory(self) -> Any:
        return BUILT_IN[self.source] if isinstance(self.source, str) else self.source.load()

    def user_errors(self) -> AbstractContextManager[None]:
        return nullcontext() if isinstance(self.source, str) else self.source.user_errors()

    @cached_property
    def control_variates(self) -> bool:
        return bool(getattr(definition_of(self._factory()), "control_variates", False))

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

    def build(self, settings: Settings) -> Strategy:
        values = settings.flat()
        with self.user_errors():
            strategy: Strategy = self._factory()(**{name: values[name] for name in self.defaults})
        return strategy

    def try_out(self, settings: Settings, size: int) -> None:
        """Takes one step, so that a mistake in a user's strategy shows before any work starts."""
        if isinstance(self.source, str):
            return
        strategy, update = self.build(settings), np.full(size, 1e-3)
        with self.user_errors():
            answer = strategy.step(update, strategy.init(update.copy()))
        if not (isinstance(answer, tuple) and len(answer) == 2 and np.shape(answer[0]) == (size,)):
            raise InputError(
                f"{self.label}: step() must return (step, state), where step is an array "
                "as long as the update."
            )
