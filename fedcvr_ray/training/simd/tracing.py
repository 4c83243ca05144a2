"""Turns a Python function on traced values into one that numba code can call."""

import inspect
from collections.abc import Callable
from contextvars import copy_context
from functools import wraps
from typing import Any

from numba import types
from numba.extending import intrinsic

from fedcvr_ray.training.simd.memory import RAISE_INDEX_ERROR, Array, Matrix
from fedcvr_ray.training.simd.values import BUILDER, FLOAT, Value


def traced(function: Callable[..., None]) -> Any:
    """Run `function` once, at compile time, and inline the instructions that it emits.

    C-contiguous arrays arrive as `Array` or `Matrix`, numbers as `Value` (floats as float32), and
    named tuples as the same class holding those. Results are written to arrays.
    """

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        def fail() -> None:
            context.call_conv.return_user_exc(builder, IndexError, ("vector out of bounds",))

        BUILDER.set(builder)
        RAISE_INDEX_ERROR.set(fail if context.enable_boundscheck else None)
        pairs = zip(signature.args, arguments, strict=True)
        function(*(_wrap(context, builder, kind, raw) for kind, raw in pairs))

    def generate(*arguments: Any) -> None:
        copy_context().run(emit, *arguments)

    @wraps(function)
    def typer(_context: Any, *kinds: Any) -> Any:
        return types.void(*map(types.unliteral, kinds)), generate

    # numba reads the parameters from the signature, and expects its typing context first.
    first = inspect.Parameter("context", inspect.Parameter.POSITIONAL_OR_KEYWORD)
    parameters = [first, *inspect.signature(function).parameters.values()]
    typer.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return intrinsic(typer)


def _wrap(context: Any, builder: Any, kind: Any, raw: Any) -> Any:
    if isinstance(kind, types.BaseNamedTuple):
        named: Any = kind
        members = [(member, builder.extract_value(raw, at)) for at, member in enumerate(named)]
        return named.instance_class(*(_wrap(context, builder, *member) for member in members))
    if isinstance(kind, types.Array):
        if kind.layout != "C":
            raise TypeError(f"Traced code needs contiguous arrays, not {kind}.")
        parts = context.make_array(kind)(context, builder, raw)
        array = Array(parts.data, context.get_data_type(kind.dtype), Value(parts.nitems))
        columns = Value(builder.extract_value(parts.shape, kind.ndim - 1))
        return array if kind.ndim == 1 else Matrix(array, columns)
    if kind == types.float64:
        raw = builder.fptrunc(raw, FLOAT)
    return Value(raw)
