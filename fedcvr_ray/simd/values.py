"""Scalars and vectors whose Python operators emit LLVM instructions that any CPU has.

A value holds float32, int64 (indices), uint32 (random words) or booleans. Python numbers take the
type of the other operand, and a scalar is repeated to match a vector.
"""

from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any

from llvmlite import ir

FLOAT, INDEX, WORD = ir.FloatType(), ir.IntType(64), ir.IntType(32)
BUILDER: ContextVar[ir.IRBuilder] = ContextVar("builder")


def _arithmetic(on_floats: str, on_integers: str, swap: bool = False) -> Callable[..., "Value"]:
    def emit(self: "Value", other: Any) -> "Value":
        left, right = alike(other, self) if swap else alike(self, other)
        instruction = on_floats if self.element == FLOAT else on_integers
        return Value(getattr(BUILDER.get(), instruction)(left, right))

    return emit


def _comparison(operator: str) -> Callable[..., "Value"]:
    def emit(self: "Value", other: Any) -> "Value":
        builder = BUILDER.get()
        integers = builder.icmp_signed if self.element == INDEX else builder.icmp_unsigned
        compare = builder.fcmp_ordered if self.element == FLOAT else integers
        return Value(compare(operator, *alike(self, other)))

    return emit


class Value:
    """The result of an instruction in the function that is being traced."""

    def __init__(self, raw: Any) -> None:
        self.raw = raw
        self.lanes: int = getattr(raw.type, "count", 1)
        self.element = getattr(raw.type, "element", raw.type)

    __add__ = __radd__ = _arithmetic("fadd", "add")
    __mul__ = __rmul__ = _arithmetic("fmul", "mul")
    __sub__, __rsub__ = _arithmetic("fsub", "sub"), _arithmetic("fsub", "sub", swap=True)
    __truediv__, __rtruediv__ = _arithmetic("fdiv", ""), _arithmetic("fdiv", "", swap=True)
    __and__, __or__, __xor__ = (_arithmetic("", name) for name in ("and_", "or_", "xor"))
    __lshift__, __rshift__ = _arithmetic("", "shl"), _arithmetic("", "lshr")
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("<", "<=", ">", ">="))
    equals = _comparison("==")

    def __neg__(self) -> "Value":
        return self * -1

    def __abs__(self) -> "Value":
        return _on_floats("fabs", self)

    def __bool__(self) -> bool:
        raise TypeError("A traced value is not known yet: use `when` or `where`.")

    def bits_as(self, element: ir.Type) -> "Value":
        return Value(BUILDER.get().bitcast(self.raw, vector_of(element, self.lanes)))

    def to_float(self) -> "Value":
        """The nearest float, reading a word as signed."""
        return Value(BUILDER.get().sitofp(self.raw, vector_of(FLOAT, self.lanes)))

    def to_index(self) -> "Value":
        """A finite float, rounded towards zero."""
        return Value(BUILDER.get().fptosi(self.raw, vector_of(INDEX, self.lanes)))

    def to_word(self) -> "Value":
        """The low 32 bits of an index."""
        return Value(BUILDER.get().trunc(self.raw, vector_of(WORD, self.lanes)))


def vector_of(element: ir.Type, lanes: int) -> ir.Type:
    return element if lanes == 1 else ir.VectorType(element, lanes)


def constant(number: Any, element: ir.Type = INDEX, lanes: int = 1) -> Value:
    return Value(ir.Constant(vector_of(element, lanes), number if lanes == 1 else [number] * lanes))


def lane_numbers(lanes: int) -> Value:
    return Value(ir.Constant(vector_of(WORD, lanes), list(range(lanes))))


def alike(*operands: Any) -> list[Any]:
    """The operands as LLVM values of one type; plain numbers alone are indices."""
    values = [operand for operand in operands if isinstance(operand, Value)] or [constant(0)]
    element, lanes = values[0].element, max(value.lanes for value in values)
    return [
        repeat(operand, lanes).raw
        if isinstance(operand, Value)
        else constant(operand, element, lanes).raw
        for operand in operands
    ]


def repeat(value: Value, lanes: int) -> Value:
    if value.lanes == lanes:
        return value
    empty = ir.Constant(ir.VectorType(value.element, lanes), None)
    first = Value(BUILDER.get().insert_element(empty, value.raw, WORD(0)))
    return shuffle(first, first, [0] * lanes)


def shuffle(first: Value, second: Value, picks: Iterable[int]) -> Value:
    """The chosen lanes of two vectors laid end to end."""
    chosen = list(picks)
    mask = ir.Constant(ir.VectorType(WORD, len(chosen)), chosen)
    return Value(BUILDER.get().shuffle_vector(first.raw, second.raw, mask))


def where(condition: Value, yes: Any, no: Any) -> Value:
    options = [Value(raw) for raw in alike(yes, no)]
    lanes = max(condition.lanes, options[0].lanes)
    return Value(BUILDER.get().select(condition.raw, *(repeat(x, lanes).raw for x in options)))


def call(name: str, result: ir.Type, *arguments: Any) -> Any:
    """Call one of LLVM's generic intrinsics."""
    builder = BUILDER.get()
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(builder.module.declare_intrinsic(name, (), signature), arguments)


def stack_slot(kind: ir.Type, count: int | None = None) -> Any:
    """Room on the stack. It is reserved at the function's entry, so that a loop adds no more."""
    builder = BUILDER.get()
    with builder.goto_entry_block():
        return builder.alloca(kind, count)


def _on_floats(name: str, *operands: Any) -> Value:
    raw = alike(*operands)
    lanes = Value(raw[0]).lanes
    suffix = "f32" if lanes == 1 else f"v{lanes}f32"
    return Value(call(f"llvm.{name}.{suffix}", raw[0].type, *raw))


def sqrt(value: Value) -> Value:
    return _on_floats("sqrt", value)


def fma(left: Any, right: Any, addend: Any) -> Value:
    """`left * right + addend`, in one instruction where the CPU has it."""
    return _on_floats("fmuladd", left, right, addend)


def sum_lanes(vector: Value) -> Value:
    while vector.lanes > 1:
        half = vector.lanes // 2
        low, high = (shuffle(vector, vector, range(at, at + half)) for at in (0, half))
        vector = Value(BUILDER.get().fadd(low.raw, high.raw))
    return Value(BUILDER.get().extract_element(vector.raw, WORD(0)))
