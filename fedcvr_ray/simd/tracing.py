"""Turns a Python function on traced values into one that numba code can call."""

import inspect
from collections.abc import Callable
from contextvars import copy_context
from dataclasses import is_dataclass
from functools import partial, wraps
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from fedcvr_ray.simd.memory import RAISE_INDEX_ERROR, Array, Matrix
from fedcvr_ray.simd.values import BUILDER, FLOAT, Value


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


def call_apart(function: Callable[..., None], *arguments: Any) -> None:
    """Trace `function` as machine code of its own, and call that.

    LLVM moves a branch's preparations out of the loops around it, where they cost time even if the
    branch is never taken. A call keeps them in.
    """
    caller, passed = BUILDER.get(), list[Any]()

    def record(raw: Any) -> Any:
        passed.append(raw)
        return raw

    for argument in arguments:
        _replaced(argument, record)
    overran = ir.IntType(1)  # Only numba's own function can raise, so this one returns a flag.
    signature = ir.FunctionType(overran, [raw.type for raw in passed])
    callee = ir.Function(caller.module, signature, caller.module.get_unique_name("apart"))
    callee.linkage = "internal"
    callee.attributes.add("noinline")
    fail = RAISE_INDEX_ERROR.get()

    def emit() -> None:
        received, builder = iter(callee.args), ir.IRBuilder(callee.append_basic_block())
        BUILDER.set(builder)
        RAISE_INDEX_ERROR.set(fail and partial(builder.ret, overran(1)))
        function(*(_replaced(argument, lambda _: next(received)) for argument in arguments))
        builder.ret(overran(0))

    copy_context().run(emit)
    failed = caller.call(callee, passed)
    if fail:
        with caller.if_then(failed):
            fail()


def _replaced(given: Any, change: Callable[[Any], Any]) -> Any:
    """A copy of an argument, with `change` applied to each LLVM value in it."""
    if isinstance(given, ir.Value):
        return change(given)
    if isinstance(given, Value):
        return Value(change(given.raw))
    if isinstance(given, tuple) or is_dataclass(given):
        members = given if isinstance(given, tuple) else vars(given).values()
        kind: Any = type(given)
        return kind(*(_replaced(member, change) for member in members))
    return given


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
