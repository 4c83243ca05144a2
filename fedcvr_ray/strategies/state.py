"""A strategy's state as a flat list of arrays, whatever containers it keeps them in."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Leaves = list[NDArray[Any]]


def mapped(function: Callable[[Any], Any], state: Any) -> Any:
    """The same containers, with `function` applied to each array or number in them."""
    if state is None:
        return None
    if isinstance(state, dict):
        return {key: mapped(function, state[key]) for key in sorted(state, key=str)}
    if isinstance(state, list | tuple):
        items = [mapped(function, each) for each in state]
        return type(state)(*items) if hasattr(state, "_fields") else type(state)(items)
    if dataclasses.is_dataclass(state) and not isinstance(state, type):
        names = [field.name for field in dataclasses.fields(state)]
        return dataclasses.replace(state, **{n: mapped(function, getattr(state, n)) for n in names})
    return function(state)


def leaves(state: Any) -> Leaves:
    found: Leaves = []
    mapped(lambda leaf: found.append(np.asarray(leaf)), state)
    return found


def rebuilt(like: Any, arrays: Leaves) -> Any:
    """The inverse of `leaves`."""
    remaining = iter(arrays)
    return mapped(lambda _: next(remaining), like)


def read_only(leaf: Any) -> Any:
    """A view, so that a hook cannot change what the server or the other clients hold."""
    if isinstance(leaf, np.ndarray):
        leaf = leaf.view()
        leaf.flags.writeable = False
    return leaf
