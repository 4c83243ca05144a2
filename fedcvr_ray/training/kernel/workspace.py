"""The kernel's memory: one aligned allocation, and the tables that say where everything lies.

Every row is padded with zeros to whole vectors. An operation's result ends in a constant 1, so a
linear layer's biases are one more row of weights. A head keeps its weights as a single row, and so
does a LayerNorm: first its gains, then its biases. The `values` and `deltas` of several outputs or
intercepts are transposed, with a row for each, so that a loss can work on many rows at once.
"""

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar

import numpy as np

from fedcvr_ray.arrays import Integers
from fedcvr_ray.simd.memory import Array, Matrix
from fedcvr_ray.simd.target import LANES, padded
from fedcvr_ray.simd.values import FLOAT
from fedcvr_ray.training.program import Kind, Operation, Program

# Banks: copies of all the weights, in one layout.
START, WEIGHTS, FIRST_MOMENTS, SECOND_MOMENTS, LINEAR, PENDING, PATIENT = range(7)
# Vectors with an entry for each row of a block. DELTAS is the loss's gradient at the logit.
LOGITS, LABELS, LOSSES, ROW_SCALES, ROW_KEYS, DELTAS = range(6)
_BANKS, _ROW_VECTORS = PATIENT + 1, DELTAS + 1
_PAGE, _LINE = 1024, 16  # in floats
_BLOCK_FLOATS = 2**17


class Place(NamedTuple):
    """Where a matrix lies in the workspace."""

    start: Any = 0
    size: Any = 0
    stride: Any = 0


class Layer(NamedTuple):
    """An `Operation` as a row of the table. Each default gives the type of its field."""

    kind: Any = 0
    width: Any = 0
    source: Any = 0
    other: Any = 0
    """The second source of a sum or a concatenation."""
    adds: Any = 0
    other_adds: Any = 0
    """Whether the backward pass has reached that source before, and so adds to its deltas."""
    learns: Any = 0
    """Whether any weights lie at or below it, so that its deltas are needed."""
    function: Any = 0
    constant: Any = 0.0
    threshold: Any = 0.0
    floor: Any = 0.0
    """Results up to it become zero. It is 0 under ReLU, and otherwise minus infinity."""
    cut: Any = 0
    gain: Any = 0.0
    """A unit is dropped if its hash, a 32-bit word, is below `cut`. The rest grow by `gain`."""
    ending: Any = 0.0
    """The constant that follows each row of `values`."""
    values: Place = Place()
    deltas: Place = Place()
    """The loss's gradient at `values`, or under ReLU at what went into it."""
    rows: Any = 0
    columns: Any = 0
    """`rows` x `columns` is the shape in which the weights are kept."""
    weights: Place = Place()
    """In the first bank."""
    left: Place = Place()
    right: Place = Place()
    """A row's gradient at the weights is the outer product of its rows in these two."""
    kept: Place = Place()
    """A linear layer's transposed weights, an activation's slopes, or the normalised rows."""
    statistics: Place = Place()
    """A LayerNorm's three numbers for each row."""


class Piece(NamedTuple):
    """A `rows` x `columns` matrix in the flat vector, and its place in the first bank."""

    flat_start: Any = 0
    rows: Any = 0
    columns: Any = 0
    place: Place = Place()
    transposed: Any = 0


Record = TypeVar("Record", Layer, Piece)


class Workspace(NamedTuple):
    """Holds numpy arrays when it is made, and traced values when its methods are called."""

    memory: Any
    table: Any
    pieces: Any
    layers: Any
    first_head: Any
    heads_end: Any
    """Only the intercepts of a model of hazards come after the heads."""
    piece_count: Any
    block_rows: Any
    """A larger batch is worked through in blocks, so memory does not grow with it."""
    bank_size: Any
    row_vectors: Any
    loss: Any
    times: Any
    """Zero, and the end of each interval."""

    def layer(self, number: Any) -> Layer:
        return _read(Layer(), self.table.row(number))

    def last_layer(self) -> Layer:
        return self.layer(self.layers - 1)

    def piece(self, number: Any) -> Piece:
        return _read(Piece(), self.pieces.row(number))

    def matrix(self, place: Place, bank: Any = 0) -> Matrix:
        start = place.start + bank * self.bank_size
        return Matrix(self.memory.part(start, place.size), place.stride)

    def per_row(self, name: int) -> Array:
        start = self.row_vectors + name * self.block_rows
        return self.memory.part(start, self.block_rows)


def allocate(program: Program, most_rows: int) -> Workspace:
    """A workspace for a model, with blocks of about `most_rows` rows or fewer."""
    fitting = max(1, _BLOCK_FLOATS // sum(each.width for each in program.operations))
    floats, *layout = _lay_out(program, padded(min(most_rows, fitting)))
    memory = np.zeros(floats + _LINE, np.float32)
    skip = -memory.ctypes.data // memory.itemsize % _LINE
    layout += [int(program.objective.loss), np.array([0, *program.objective.ends], np.float32)]
    return Workspace(memory[skip : skip + floats], *layout)


def _table(records: list[Record]) -> Integers:
    """A row of integers for each record. A float is kept as its bits."""

    def numbers(record: Any) -> Iterator[int]:
        for default, value in zip(type(record)(), record, strict=True):
            if isinstance(default, float):
                yield int(np.float32(value).view(np.uint32))
            else:
                yield from value if isinstance(default, Place) else [value]

    return np.array([list(numbers(record)) for record in records], np.int64)


def _read(defaults: Record, row: Array) -> Record:
    """Undoes `_table`, in traced code. LLVM drops the fields that go unused."""
    length = sum(len(each) if isinstance(each, Place) else 1 for each in defaults)
    numbers = map(row.part(0, length).__getitem__, range(length))

    def field(default: Any) -> Any:
        if isinstance(default, Place):
            return Place(*(next(numbers) for _ in default))
        number = next(numbers)
        return number.to_word().bits_as(FLOAT) if isinstance(default, float) else number

    return type(defaults)(*map(field, defaults))


def _stride(columns: int) -> int:
    """Rows a large power of two apart would compete for the same few cache sets."""
    return padded(columns) + (_LINE if padded(columns) % 128 == 0 else 0)


@lru_cache(maxsize=16)
def _lay_out(program: Program, block_rows: int) -> tuple[Any, ...]:
    end = 0

    def reserve(rows: int, stride: int) -> Place:
        nonlocal end
        place = Place(end, rows * stride, stride)
        end += padded(place.size)
        return place

    layers, pieces = _connect(program.operations), []
    for number, operation in enumerate(program.operations):
        source = layers[layers[number].source]
        rows, columns = _weights_shape(operation, source.width)
        # Transposing reads and writes whole squares.
        squares = operation.kind == Kind.LINEAR and (source.learns or program.torch_layout)
        weights = reserve(max(rows, padded(source.width)) if squares else rows, _stride(columns))
        layers[number] = layers[number]._replace(rows=rows, columns=columns, weights=weights)
        pieces += _pieces(operation, layers[number], source.width, program.torch_layout)
    # Banks are read and written together, so each starts at another offset within a page.
    bank_size = end + (11 * _LINE - end) % _PAGE
    end = _BANKS * bank_size
    row_vectors = reserve(_ROW_VECTORS, block_rows).start
    logit_deltas = Place(row_vectors + DELTAS * block_rows, block_rows, 1)
    first_head = sum(layer.kind < Kind.HEAD for layer in layers)
    for number, layer in enumerate(layers):
        source, width = layers[layer.source], layer.width
        if layer.kind in (Kind.OUTPUTS, Kind.INTERCEPTS):
            layer = layer._replace(deltas=reserve(padded(width), block_rows))
            if layer.kind == Kind.OUTPUTS:
                values, kept = (
                    reserve(padded(width), block_rows),
                    reserve(block_rows, padded(width)),
                )
                layers[number] = layer._replace(values=values, kept=kept, right=source.values)
            else:
                layers[number] = layer._replace(left=reserve(1, 1), right=reserve(1, padded(width)))
            continue
        if number >= first_head:
            layers[number] = layer._replace(
                deltas=logit_deltas, left=logit_deltas, right=source.values, kept=layer.weights
            )
            continue
        stride = _stride(width + 1)
        places = {"values": reserve(block_rows, stride)}
        places["deltas"] = reserve(block_rows * layer.learns, stride)
        if layer.kind == Kind.LINEAR:
            places["left"], places["right"] = source.values, places["deltas"]
            places["kept"] = reserve(padded(width) * source.learns, _stride(source.width))
        elif layer.kind in (Kind.NORM, Kind.ACTIVATION):
            places["kept"] = reserve(block_rows, _stride(width))
        if layer.kind == Kind.NORM:
            places["left"] = reserve(block_rows, LANES)
            places["right"] = reserve(block_rows, _stride(2 * padded(width)))
            places["statistics"] = reserve(3, block_rows)
        layers[number] = layer._replace(**places)
    tables = _table(layers), _table(pieces)
    counts = len(layers), first_head, len(layers) - bool(program.objective.ends), len(pieces)
    return end, *tables, *counts, block_rows, bank_size, row_vectors


def _connect(operations: tuple[Operation, ...]) -> list[Layer]:
    """The layers, as yet without their places."""
    layers: list[Layer] = []
    last_reader = {source: at for at, each in enumerate(operations) for source in each.sources}
    for number, operation in enumerate(operations):
        sources = operation.sources
        source, other = (*sources, 0, 0)[:2]
        layer = Layer(
            kind=operation.kind,
            width=operation.width,
            source=source,
            other=other,
            adds=last_reader[source] > number,
            other_adds=last_reader[other] > number or other == source,
            learns=operation.weight is not None or any(layers[at].learns for at in sources),
            function=operation.function,
            constant=operation.constant,
            threshold=operation.threshold,
            floor=0 if operation.rectified else -math.inf,
            cut=int(operation.dropout * 2**32),
            gain=1 / (1 - operation.dropout),
            ending=operation.feeds_bias,
        )
        layers.append(layer)
    return layers


def _weights_shape(operation: Operation, inputs: int) -> tuple[int, int]:
    if operation.weight is None:
        return 0, 0
    biased = operation.bias is not None
    if operation.kind == Kind.INTERCEPTS:
        return 1, operation.width
    if operation.kind == Kind.NORM:
        return 1, padded(inputs) * (1 + biased)
    return (
        (1, inputs + biased) if operation.kind == Kind.HEAD else (inputs + biased, operation.width)
    )


def _pieces(operation: Operation, layer: Layer, inputs: int, torch_layout: bool) -> list[Piece]:
    def row(flat_start: int, offset: int) -> Piece:
        size = padded(layer.width)
        return Piece(flat_start, 1, layer.width, Place(layer.weights.start + offset, size, size))

    if operation.weight is None:
        return []
    if operation.kind == Kind.NORM:
        weight, bias_offset = row(operation.weight, 0), padded(inputs)
    elif operation.kind == Kind.LINEAR and torch_layout:
        weight = Piece(operation.weight, layer.width, inputs, layer.weights, transposed=True)
        bias_offset = inputs * layer.weights.stride
    else:
        return [Piece(operation.weight, layer.rows, layer.columns, layer.weights)]
    return [weight] if operation.bias is None else [weight, row(operation.bias, bias_offset)]
