"""Checks a value, from a file, a flag or Python, against its setting's declared type."""

import math
from functools import cache
from typing import Annotated, Any, Literal, get_args, get_origin

from annotated_types import Interval
from pydantic import ConfigDict, TypeAdapter, ValidationError

from fedcvr_ray.errors import InputError, suggestion
from fedcvr_ray.settings import DECLARED, EPSILON_SETTINGS

_KINDS = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}
_BOUNDS = {"gt": "above", "ge": "at least", "lt": "below", "le": "at most"}


def checked(name: str, value: Any, place: str, annotation: Any = None) -> Any:
    """The value as its declared type. "none" unsets an optional setting."""
    annotation = annotation or DECLARED[name].type
    given = value.item() if hasattr(value, "item") else value
    if name in EPSILON_SETTINGS and str(given).strip().lower() in ("inf", "∞"):
        return math.inf
    if isinstance(given, str) and (word := given.strip().lower()) in ("none", *_words(annotation)):
        given = None if word == "none" else word
    try:
        if isinstance(given, bool) and annotation not in (bool, bool | None):
            raise ValueError
        result = _adapter(annotation).validate_python(given)
    except (ValidationError, ValueError):
        hint = suggestion(given, _words(annotation)) if isinstance(given, str) else ""
        raise InputError(
            f"{place}: {name} = {value!r} is not allowed. Give {described(annotation)}.{hint}"
        ) from None
    return result + 0.0 if isinstance(result, float) else result  # -0.0 is the same run as 0.0.


def described(annotation: Any) -> str:
    """The values that a type allows, in words."""
    parts = get_args(annotation)
    if get_origin(annotation) is Annotated:
        interval: Interval = parts[1]
        limits = [
            f"{words} {bound:,}"
            for side, words in _BOUNDS.items()
            if (bound := getattr(interval, side)) is not None
        ]
        return f"{_KINDS[parts[0]]}, {' and '.join(limits)}"
    if get_origin(annotation) is Literal:
        return ", ".join(parts)
    if parts:
        return "; or ".join(map(described, parts))
    return _KINDS.get(annotation, "none")


def _words(annotation: Any) -> list[str]:
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [word for part in get_args(annotation) for word in _words(part)]


@cache
def _adapter(annotation: Any) -> TypeAdapter[Any]:
    config = ConfigDict(allow_inf_nan=False, coerce_numbers_to_str=True)
    return TypeAdapter(annotation, config=config)
