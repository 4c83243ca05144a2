"""Finds the settings, attributes and methods of a user's strategy that would have no effect."""

import dis
import inspect
from collections.abc import Iterable, Iterator, Mapping
from difflib import get_close_matches
from types import CodeType
from typing import Any

from fedcvr_ray.errors import InputError
from fedcvr_ray.strategies.base import HOOKS, Strategy, overridden
from fedcvr_ray.usercode.definition import definition_of
from fedcvr_ray.usercode.fingerprint import is_users

_READS_EVERYTHING = {"vars", "asdict", "astuple", "fields", "__dict__", "locals"}
_LOADS = {"LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "LOAD_GLOBAL", "LOAD_CONST"}
_ELSEWHERE_CALLED = {
    "client_step": ("client_update", "local_update", "local_step", "local_train", "fit", "train"),
    "client_init": ("client_state", "init_client", "init_client_state"),
    "loss": ("client_loss", "local_loss", "loss_fn", "criterion"),
    "aggregate": ("aggregate_fit", "aggregate_updates"),
    "step": ("server_step", "server_update"),
    "init": ("server_init",),
}
_MEANT = {name: hook for hook in HOOKS for name in (hook, *_ELSEWHERE_CALLED.get(hook, ()))}
_PULL = "For a proximal term, define client_step and call clients.train(weights, pull=self.mu)."


def check_members(
    strategy: Any, factory: Any, label: str, settings: Mapping[str, Any]
) -> list[str]:
    """Refuses what would silently change a result's meaning, and returns warnings for the rest."""
    hooks = overridden(strategy)
    classes = [each for each in type(strategy).__mro__ if is_users(each)]
    own = {name: value for each in reversed(classes) for name, value in vars(each).items()}
    attributes = getattr(strategy, "__dict__", {})
    read = set(_names_read([*_functions(strategy, own), definition_of(factory)], set()))
    if read & _READS_EVERYTHING:
        read |= {*settings, *attributes}
    for constructor in filter(_is_written, [own.get("__init__", factory), definition_of(factory)]):
        # A constructor may keep a setting under another name, which is then checked in its place.
        read |= set(_parameters_used(constructor.__code__)) - set(attributes)
    declared = {*own, *(name for each in classes for name in inspect.get_annotations(each))}

    for name, default in settings.items():
        shadowed = isinstance(own.get(name), int | float | str) and own[name] != default
        if shadowed and inspect.isclass(factory) and not _is_written(factory.__init__):
            raise InputError(
                f"{label}: its {name} = {own[name]} has no effect, because the constructor sets "
                f"{default}. Give the field a type, and put @dataclass(frozen=True) on the class."
            )

    warnings = []
    for name in dict.fromkeys([*settings, *attributes, *own]):
        value = attributes.get(name, own.get(name))
        if (
            name in read
            or name in hooks
            or name.startswith(("__", "_abc"))
            or name in Strategy.__annotations__
        ):
            continue
        if callable(value) or isinstance(value, staticmethod | classmethod | property):
            if close := get_close_matches(name.strip("_").lower(), _MEANT, 1, 0.8):
                raise InputError(
                    f"{label}: nothing calls its method {name}. Did you mean {_MEANT[close[0]]}? "
                    f"The hooks are {', '.join(HOOKS)}."
                )
            warnings.append(f"{label}: its method {name} is no hook, and nothing calls it.")
        elif name.startswith("_"):
            continue
        elif isinstance(value, str) or _is_inherited(name, strategy, declared):
            warnings.append(f"{label}: nothing reads its {name}, so that changes no result.")
        else:
            kind = "setting" if name in settings else "attribute"
            raise InputError(
                f"{label}: nothing reads its {kind} {name}, so it would change no result. "
                + (_PULL if name == "mu" else "Use it in a hook, or remove it.")
            )
    if not hooks and not isinstance(strategy, Strategy):
        raise InputError(f"{label} has no hook. Define some of these: {', '.join(HOOKS)}.")
    if "mu" in settings and "client_step" not in hooks:
        warnings.append(f"{label}: its setting mu does not reach the clients. {_PULL}")
    if not isinstance(strategy, Strategy):
        warnings += [
            f"{label}: it calls its own {name}, which is a hook, so each round calls it as well."
            for name in sorted(hooks - {"init", "step"})
            if f"self.{name}" in read
        ]
    return warnings


def _is_written(function: Any) -> bool:
    """What `dataclass` makes, and Python 3.14 for annotations, names each field but reads none."""
    if not inspect.isfunction(function) or function.__name__ == "__annotate__":
        return False
    generated = function.__code__.co_qualname.startswith("__create")
    return not (generated or function.__module__ == "dataclasses")


def _is_inherited(name: str, strategy: Any, declared: set[str]) -> bool:
    return name not in declared and hasattr(type(strategy), name)


def _parameters_used(code: CodeType) -> Iterator[str]:
    yield from code.co_cellvars
    for instruction in dis.get_instructions(code):
        if "LOAD_FAST" in instruction.opname:
            loaded = instruction.argval
            yield from loaded if isinstance(loaded, tuple) else [loaded]


def _functions(strategy: Any, own: dict[str, Any]) -> list[Any]:
    """The code that can run: what the strategy resolves to, and with `super` what it overrides."""
    kind = type(strategy)
    members = [inspect.getattr_static(kind, name) for name in dir(kind)]
    if "super" in set(_names_read(own.values(), set())):
        members += [member for each in kind.__mro__ for member in vars(each).values()]
    return [*members, *getattr(strategy, "__dict__", {}).values()]


def _names_read(members: Iterable[Any], seen: set[CodeType]) -> Iterator[str]:
    """The attributes, globals and strings that these functions and their helpers load."""
    for member in members:
        function = getattr(member, "__func__", None) or getattr(member, "fget", None)
        function = inspect.unwrap(function or getattr(member, "func", member))
        if _is_written(function):
            names = list(_loads(function.__code__, seen))
            yield from names
            named = (function.__globals__.get(name) for name in names)
            helpers = [each for each in named if inspect.isfunction(each) and is_users(each)]
            yield from _names_read(helpers, seen)


def _loads(code: CodeType, seen: set[CodeType]) -> Iterator[str]:
    if code in seen:
        return
    seen.add(code)
    before: Any = None
    for instruction in dis.get_instructions(code):
        loaded, operation = instruction.argval, instruction.opname
        if isinstance(loaded, CodeType):
            yield from _loads(loaded, seen)
        elif isinstance(loaded, str) and operation in _LOADS:
            yield from (loaded, f"{before}.{loaded}")
        before = loaded
