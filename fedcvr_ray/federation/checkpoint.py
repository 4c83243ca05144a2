"""A run's state between two rounds, turned into plain arrays and JSON and back."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from fedcvr_ray.algorithm.server import ServerState
from fedcvr_ray.arrays import Table
from fedcvr_ray.results.packing import Packed as Saved
from fedcvr_ray.strategies.state import Leaves

__all__ = ["Checkpoint", "Saved", "restore", "save"]


class Checkpoint(NamedTuple):
    state: ServerState
    diagnostics: Table
    scores: Table
    seconds: float
    client_state: Leaves


def save(point: Checkpoint) -> Saved | None:
    """None if a user's strategy keeps a kind of object that only pickle could store."""
    arrays: Table = {}
    try:
        return Saved(_flatten(point, arrays), arrays)
    except TypeError:
        return None


def restore(saved: Saved, first_state: ServerState) -> Checkpoint | None:
    """Classes are taken from the first state. Returns None if one is missing there."""
    try:
        template = Checkpoint(first_state, {}, {}, 0.0, [])
        point: Checkpoint = _rebuild(saved.header, saved.arrays, template)
    except TypeError:
        return None
    return point


def _fields(value: Any) -> dict[str, Any] | None:
    if dataclasses.is_dataclass(value):
        return {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}
    return value._asdict() if isinstance(value, tuple) and hasattr(value, "_asdict") else None


def _flatten(value: Any, arrays: Table) -> Any:
    if isinstance(value, (np.ndarray, np.generic)) and value.dtype.kind in "biuf":
        name = str(len(arrays))
        arrays[name] = np.atleast_1d(value)
        return ["array" if value.ndim else "scalar", name]
    if value is None or type(value) in (bool, int, float, str):
        return ["plain", value]
    if (fields := _fields(value)) is not None:
        return ["fields", {name: _flatten(each, arrays) for name, each in fields.items()}]
    if type(value) is dict and all(isinstance(key, str) for key in value):
        return ["dict", {name: _flatten(each, arrays) for name, each in value.items()}]
    if type(value) in (list, tuple):
        return [type(value).__name__, [_flatten(each, arrays) for each in value]]
    raise TypeError(type(value))


def _rebuild(node: Any, arrays: Table, template: Any) -> Any:
    kind, content = node
    if kind == "plain":
        return content
    if kind in ("array", "scalar"):
        return arrays[content].copy() if kind == "array" else arrays[content][0]
    if kind in ("list", "tuple"):
        like = dict(enumerate(template)) if isinstance(template, (list, tuple)) else {}
        items = [_rebuild(each, arrays, like.get(i)) for i, each in enumerate(content)]
        return items if kind == "list" else tuple(items)
    parts = _fields(template) or (template if isinstance(template, dict) else {})
    members = {name: _rebuild(each, arrays, parts.get(name)) for name, each in content.items()}
    if kind == "dict":
        return members
    if _fields(template) is None:
        raise TypeError(type(template))
    return type(template)(**members)
