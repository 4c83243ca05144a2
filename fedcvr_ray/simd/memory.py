"""Arrays and matrices of traced code. With NUMBA_BOUNDSCHECK=1 every access is checked."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

from llvmlite import ir

from fedcvr_ray.simd.flow import Variable, either, when
from fedcvr_ray.simd.values import (
    BUILDER,
    FLOAT,
    WORD,
    Value,
    alike,
    call,
    constant,
    lane_numbers,
    stack_slot,
    vector_of,
)

RAISE_INDEX_ERROR: ContextVar[Callable[[], None] | None] = ContextVar("raise_index_error")
_ALIGNMENT = 4


def _check(start: Any, count: Any, size: Any) -> None:
    known = all(isinstance(each, int) for each in (start, count, size))
    if (fail := RAISE_INDEX_ERROR.get()) and not (known and 0 <= start <= size - count):
        first = Value(*alike(start))
        with when((first < 0) | (first + count > size)):
            fail()


@dataclass(frozen=True)
class Array:
    """Consecutive elements. `array[i]` is a scalar; storing a vector there fills its lanes."""

    pointer: Any
    element: ir.Type
    size: Any

    @staticmethod
    def on_stack(size: int) -> "Array":
        pointer = stack_slot(FLOAT, size)
        pointer.align = 64
        return Array(pointer, FLOAT, size)

    def part(self, start: Any, size: Any) -> "Array":
        _check(start, size, self.size)
        return Array(BUILDER.get().gep(self.pointer, alike(start)), self.element, size)

    def _address(self, index: Any, lanes: int, used: Any) -> Any:
        kind = vector_of(self.element, lanes).as_pointer()
        return BUILDER.get().bitcast(self.part(index, used).pointer, kind)

    def vector(self, index: Any, lanes: int) -> Value:
        return Value(BUILDER.get().load(self._address(index, lanes, lanes), align=_ALIGNMENT))

    def __getitem__(self, index: Any) -> Value:
        return self.vector(index, 1)

    def __setitem__(self, index: Any, value: Value) -> None:
        address = self._address(index, value.lanes, value.lanes)
        BUILDER.get().store(value.raw, address, align=_ALIGNMENT)

    def read_up_to_end(self, index: Value, lanes: int) -> Value:
        """A vector of floats, with zeros in the lanes that lie past the array's end."""
        result = Variable(constant(0, FLOAT, lanes))
        with either(index + lanes <= self.size) as (whole, partial):
            with whole:
                result.value = self.vector(index, lanes)
            with partial:
                result.value = self.read_masked(index, lanes)
        return result.value

    def write_up_to_end(self, index: Value, value: Value) -> None:
        """Store the lanes of a vector of floats that lie before the array's end."""
        with either(index + value.lanes <= self.size) as (whole, partial):
            with whole:
                self[index] = value
            with partial:
                self.write_masked(index, value)

    def read_masked(self, index: Any, lanes: int) -> Value:
        """`read_up_to_end` without its branch."""
        zeros, name = constant(0, FLOAT, lanes).raw, f"llvm.masked.load.v{lanes}f32.p0"
        return Value(call(name, zeros.type, *self._masked(index, lanes), zeros))

    def write_masked(self, index: Any, value: Value) -> None:
        """`write_up_to_end` without its branch."""
        name = f"llvm.masked.store.v{value.lanes}f32.p0"
        call(name, ir.VoidType(), value.raw, *self._masked(index, value.lanes))

    def _masked(self, index: Any, lanes: int) -> tuple[Any, Any, Any]:
        left = self.size - index
        mask = lane_numbers(lanes) < left.to_word()
        return self._address(index, lanes, left), WORD(_ALIGNMENT), mask.raw


@dataclass(frozen=True)
class Matrix:
    """Rows that lie `stride` elements apart, or, if `transposed`, columns that do."""

    array: Array
    stride: Any
    transposed: bool = False

    @property
    def T(self) -> "Matrix":
        return replace(self, transposed=not self.transposed)

    def row(self, index: Any) -> Array:
        """A row as it is stored, padding included."""
        return self.array.part(index * self.stride, self.stride)

    def __getitem__(self, at: tuple[Any, Any]) -> Value:
        row, column = reversed(at) if self.transposed else at
        return self.row(row)[column]
