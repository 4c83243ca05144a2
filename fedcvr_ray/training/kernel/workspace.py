"""The kernel's memory: one aligned allocation, and the table that says where everything lies.

Every row is padded with zeros to whole vectors. A layer's inputs end in a constant 1, so its
biases are one more row of weights. The last layer, the head, has one output and keeps its weights
as a single row.
"""

from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from fedcvr_ray.training.simd.memory import Array, Matrix
from fedcvr_ray.training.simd.target import padded
from fedcvr_ray.training.simd.values import Value, where

# Banks: copies of all layers' weights, in one layout.
START, WEIGHTS, FIRST_MOMENTS, SECOND_MOMENTS, LINEAR, PENDING, PATIENT = range(7)
# Vectors with an entry for each row of a block.
LOGITS, LABELS, LOSSES, ROW_SCALES, ROW_KEYS = range(5)
_BANKS, _ROW_VECTORS = PATIENT + 1, ROW_KEYS + 1
_PAGE, _LINE = 1024, 16  # in floats
_BLOCK_FLOATS = 2**17


class Place(NamedTuple):
    """Where a matrix lies in the workspace."""

    start: Any
    size: Any
    stride: Any

    def unless(self, condition: Value, other: "Place") -> "Place":
        return Place(*(where(condition, *pair) for pair in zip(other, self, strict=True)))


@dataclass(frozen=True)
class Layer:
    """A row of the table, in traced code."""

    inputs: Any
    outputs: Any
    rows: Any
    columns: Any
    """`rows` x `columns` is the shape in which the weights are kept."""
    flat_start: Any
    weights: Place
    """In the first bank."""
    activations: Place
    """The layer's inputs, for each row of a block."""
    deltas: Place
    """The loss's gradient at the layer's outputs."""
    transposed: Place


class Workspace(NamedTuple):
    """Holds numpy arrays when it is made, and traced values when its methods are called."""

    memory: Any
    table: Any
    layers: Any
    block_rows: Any
    """A larger batch is worked through in blocks, so memory does not grow with it."""
    bank_size: Any
    row_vectors: Any

    def layer(self, number: Any) -> Layer:
        row = self.table.row(number)
        places = (Place(row[at], row[at + 1], row[at + 2]) for at in range(5, 17, 3))
        return Layer(row[0], row[1], row[2], row[3], row[4], *places)

    @property
    def head(self) -> Layer:
        return self.layer(self.layers - 1)

    def matrix(self, place: Place, bank: Any = 0) -> Matrix:
        start = place.start + bank * self.bank_size
        return Matrix(self.memory.part(start, place.size), place.stride)

    def per_row(self, name: int) -> Array:
        start = self.row_vectors + name * self.block_rows
        return self.memory.part(start, self.block_rows)


def allocate(widths: tuple[int, ...], most_rows: int) -> Workspace:
    """A workspace for a model, with blocks of about `most_rows` rows or fewer."""
    fitting = max(1, _BLOCK_FLOATS // sum(widths))
    floats, *layout = _lay_out(widths, padded(min(most_rows, fitting)))
    memory = np.zeros(floats + _LINE, np.float32)
    skip = -memory.ctypes.data // memory.itemsize % _LINE
    return Workspace(memory[skip : skip + floats], *layout)


def _stride(columns: int) -> int:
    """Rows a large power of two apart would compete for the same few cache sets."""
    return padded(columns) + (_LINE if padded(columns) % 128 == 0 else 0)


@lru_cache(maxsize=16)
def _lay_out(widths: tuple[int, ...], block_rows: int) -> tuple[Any, ...]:
    end = 0

    def reserve(rows: int, stride: int) -> Place:
        nonlocal end
        place = Place(end, rows * stride, stride)
        end += padded(place.size)
        return place

    layers = list(pairwise(widths))
    head = len(layers) - 1
    table, flat_start = [], 0
    for number, (inputs, outputs) in enumerate(layers):
        rows, columns = (1, inputs + 1) if number == head else (inputs + 1, outputs)
        # Transposing reads whole squares.
        weights = reserve(
            max(rows, padded(inputs)) if 0 < number < head else rows, _stride(columns)
        )
        table.append([inputs, outputs, rows, columns, flat_start, *weights])
        flat_start += rows * columns
    # Banks are read and written together, so each starts at another offset within a page.
    bank_size = end + (11 * _LINE - end) % _PAGE
    end = _BANKS * bank_size
    row_vectors = reserve(_ROW_VECTORS, block_rows).start
    for number, (inputs, outputs) in enumerate(layers):
        table[number] += reserve(block_rows, _stride(inputs + 1))
        table[number] += reserve(block_rows, 1 if number == head else _stride(outputs + 1))
        table[number] += reserve(padded(outputs) if 0 < number < head else 0, _stride(inputs))
    return end, np.array(table, np.int64), len(layers), block_rows, bank_size, row_vectors
