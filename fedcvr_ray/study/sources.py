"""Data, models and strategies that a study names. Settings hold only their labels, never a path."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

from fedcvr_ray.datasets.reading.schema_file import checked_schema, load_schema
from fedcvr_ray.datasets.schema import Schema, schema_table
from fedcvr_ray.errors import InputError, suggestion
from fedcvr_ray.settings import (
    BASELINES,
    BUILT_IN_SCHEMAS,
    BUILT_IN_SITES,
    DECLARED,
    SCORE_PREFIX,
    is_baseline,
    is_built_in_model,
)
from fedcvr_ray.strategies.base import overridden
from fedcvr_ray.strategies.choice import StrategyChoice
from fedcvr_ray.strategies.recipes import BUILT_IN
from fedcvr_ray.usercode.definition import UserCode, definition_of, is_factory, model_parameters

SOURCE_SETTINGS = ("sites", "schema", "model", "strategy")
BUNDLED = {"sites": BUILT_IN_SITES, "schema": BUILT_IN_SCHEMAS}
IN_MEMORY = "<given in Python>"
"""Stands in a stored study for an object that has no file."""


@dataclass
class Sources:
    given: dict[tuple[str, str], Any] = field(default_factory=dict)
    """By setting and label: an absolute path or reference, a [sites] table, or an object."""
    _code: dict[tuple[str, str], UserCode] = field(default_factory=dict)
    _kinds: dict[str, str] = field(default_factory=lambda: {"cardio": "binary", "ist": "binary"})
    _strategies: dict[str, StrategyChoice] = field(default_factory=dict)

    def add(self, name: str, value: Any, base: Path, place: str) -> str:
        """Returns the label. Relative paths start from `base`."""
        value = str(value) if isinstance(value, PathLike) else value
        if _mentions_memory(value):
            raise InputError(
                f"{place}: {name} was an object in Python when this study was made. Call "
                f"fedcvr_ray.sweep with it again, or give it as a file with --{name}."
            )
        if name == "strategy" and isinstance(value, str) and value.lower().startswith(SCORE_PREFIX):
            if not (column := value[len(SCORE_PREFIX) :].strip()):
                raise InputError(f"{place}: strategy = {value!r} names no column. Use column:NAME.")
            return SCORE_PREFIX + column
        if name == "strategy" and isinstance(value, str) and value.lower() == "pooled-linear":
            return "pooled-logistic"  # It fits the linear model of any kind of label.
        if isinstance(value, str) and _is_built_in(name, value.lower(), place):
            return value.lower()
        label, source = _located(name, value, base, place)
        twin, stem = 1, label
        while (name, label) in self.given and not _same(self.given[name, label], source):
            twin += 1
            label = f"{stem} ({twin})"
        self.given[name, label] = source
        return label

    def source(self, name: str, label: str) -> Any:
        return self.given.get((name, label), label)

    def label_kind(self, schema: str) -> str:
        if schema not in self._kinds:
            self._kinds[schema] = load_schema(self.source("schema", schema)).label.kind
        return self._kinds[schema]

    def storable(self, name: str, label: str) -> Any:
        """What a stored study file says, so that it works from any folder."""
        return _storable(self.source(name, label))

    def code(self, name: str, label: str) -> UserCode | None:
        if (name, label) in self.given and (name, label) not in self._code:
            source = self.given[name, label]
            if name == "strategy" and not (isinstance(source, str) or is_factory(source)):
                source = type(source)  # It is built anew for each run, from the run's settings.
            read = UserCode.from_reference if isinstance(source, str) else UserCode.from_object
            self._code[name, label] = read(source)
        return self._code.get((name, label))

    def strategy(self, label: str) -> StrategyChoice | None:
        """None for a baseline."""
        if not is_baseline(label) and label not in self._strategies:
            self._strategies[label] = StrategyChoice(
                label, self.code("strategy", label) or BUILT_IN[label]
            )
        return self._strategies.get(label)

    def defaults(self, name: str, label: str) -> dict[str, Any]:
        """The settings that a strategy or a model declares, with their defaults."""
        if name == "strategy":
            return self._strategy_defaults(label)
        code = self.code("model", label)
        found = model_parameters(code.load()) if code else {}
        # `dropout` means the same to any model. Other settings' names would mean something else.
        return {
            key: value for key, value in found.items() if key not in DECLARED or key == "dropout"
        }

    def _strategy_defaults(self, label: str) -> dict[str, Any]:
        """An instance's own values are its defaults."""
        strategy, source = self.strategy(label), self.source("strategy", label)
        defaults = strategy.defaults if strategy else {}
        if isinstance(source, str) or is_factory(source):
            return defaults
        return {name: getattr(source, name, default) for name, default in defaults.items()}


def _is_built_in(name: str, word: str, place: str) -> bool:
    if name in BUNDLED:
        return word in BUNDLED[name]
    if ".py:" in word:
        return False
    if name == "model":
        known = ["logistic", "mlp-64-32"]
        found = is_built_in_model(word)
    else:
        known = [*BUILT_IN, *BASELINES]
        found = word in known
    if not found:
        raise InputError(
            f"{place}: there is no {name} called {word!r}.{suggestion(word, known)} "
            f"Use {', '.join(known)}, or your own as file.py:Name."
        )
    return True


def _located(name: str, value: Any, base: Path, place: str) -> tuple[str, Any]:
    if isinstance(value, str) and name in BUNDLED:
        path = _absolute(value, base)
        # A folder called like a bundled data set must not pass for it.
        return (f"own {path.name}" if path.name in BUNDLED[name] else path.name), str(path)
    if isinstance(value, str):
        location, _, member = value.rpartition(":")
        path = _absolute(location, base)
        own = "own " if path.name.startswith("mlp-") else ""
        return f"{own}{path.name}:{member}", f"{path}:{member}"
    if name == "sites" and isinstance(value, Mapping):
        table = {str(site): _site_entry(entry, base) for site, entry in value.items()}
        label = "+".join(table)[:80]
        if label in BUNDLED[name]:
            raise InputError(
                f"{place}: the only site is called {label}, so it would pass for the bundled data "
                "set of that name. Give the site another name."
            )
        return label, table
    if name == "schema" and isinstance(value, Schema | Mapping):
        schema = checked_schema(value, f"{place}, schema")
        return f"schema of {schema.label.name}", schema
    if name == "sites" and hasattr(value, "columns"):
        return "DataFrame", value
    if name in ("model", "strategy") and (callable(value) or overridden(value)):
        return f"python:{definition_of(value).__name__}", value
    raise InputError(f"{place}: {name} = {value!r} is not allowed. Give a name or a file.")


def _absolute(text: str, base: Path) -> Path:
    return (base / Path(text).expanduser()).resolve()


def _site_entry(entry: Any, base: Path) -> Any:
    if isinstance(entry, Mapping):
        return {k: _site_entry(v, base) if k == "path" else v for k, v in entry.items()}
    if isinstance(entry, PathLike) or (isinstance(entry, str) and entry != "bundled"):
        return str(_absolute(str(entry), base))
    return entry


def _same(first: Any, second: Any) -> bool:
    if isinstance(first, Mapping) and isinstance(second, Mapping):
        return list(first) == list(second) and all(_same(first[k], second[k]) for k in first)
    comparable = isinstance(first, str | Schema) and isinstance(second, str | Schema)
    return first is second or (comparable and str(first) == str(second))


def _storable(source: Any) -> Any:
    if isinstance(source, Schema):
        return schema_table(source)
    if isinstance(source, Mapping):
        return {key: _storable(value) for key, value in source.items()}
    return source if isinstance(source, (str, int, float)) else IN_MEMORY


def _mentions_memory(value: Any) -> bool:
    if isinstance(value, Mapping):
        return any(map(_mentions_memory, value.values()))
    return isinstance(value, str) and value == IN_MEMORY
