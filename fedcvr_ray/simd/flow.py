"""Loops, branches and variables of traced code. Python's own `for` and `if` run while tracing."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

from llvmlite import ir

from fedcvr_ray.simd.target import LANES
from fedcvr_ray.simd.values import BUILDER, FLOAT, Value, alike, constant, stack_slot


class Variable:
    """A value that a loop or a branch changes. LLVM keeps it in a register."""

    def __init__(self, initial: Value | int) -> None:
        (raw,) = alike(initial)
        self._slot = stack_slot(raw.type)
        self.value = Value(raw)

    @property
    def value(self) -> Value:
        return Value(BUILDER.get().load(self._slot))

    @value.setter
    def value(self, new: Value) -> None:
        BUILDER.get().store(new.raw, self._slot)


def zeros() -> Variable:
    """A whole vector of floats to add to."""
    return Variable(constant(0, FLOAT, LANES))


def when(condition: Value) -> AbstractContextManager[Any]:
    """`with when(condition):` runs its body only if the scalar condition holds."""
    return BUILDER.get().if_then(condition.raw)


def either(condition: Value) -> AbstractContextManager[Any]:
    """`with either(condition) as (then, otherwise):` gives a `with` block for each case."""
    return BUILDER.get().if_else(condition.raw)


def loop(stop: Value | int, start: Value | int = 0, step: int = 1) -> Iterator[Value]:
    """`for index in loop(stop):` emits its body once, inside a loop."""
    return advance(Variable(start), stop + (step - 1), step)


def advance(position: Variable, stop: Value | int, step: int) -> Iterator[Value]:
    """Loop while a whole step fits before `stop`. A later loop can go on from `position`."""
    builder = BUILDER.get()
    test, body, done = (builder.append_basic_block(name) for name in ("test", "body", "done"))
    builder.branch(test)
    builder.position_at_end(test)
    index = position.value
    builder.cbranch((index <= stop - constant(step)).raw, body, done)
    builder.position_at_end(body)
    yield index
    position.value = index + step
    builder.branch(test).set_metadata("llvm.loop", _leave_as_written(builder.module))
    builder.position_at_end(done)


def _leave_as_written(module: ir.Module) -> ir.MDValue:
    """These loops are short and already vectorised: unrolling them costs compile and run time."""
    hints = [
        module.add_metadata(["llvm.loop.unroll.disable"]),
        module.add_metadata(["llvm.loop.isvectorized", ir.IntType(32)(1)]),
    ]
    identity = ir.MDValue(module, (), name=str(len(module.metadata)))
    identity.operands = (identity, *hints)
    return identity
