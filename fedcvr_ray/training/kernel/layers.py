"""Each kind of operation on one block of rows, forwards and backwards, as traced code."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from fedcvr_ray.simd.flow import Variable, loop, when, zeros
from fedcvr_ray.simd.memory import Array
from fedcvr_ray.simd.products import multiply, row_dots, transpose
from fedcvr_ray.simd.target import LANES, padded
from fedcvr_ray.simd.values import (
    FLOAT,
    WORD,
    Value,
    constant,
    fma,
    lane_numbers,
    sqrt,
    sum_lanes,
    where,
)
from fedcvr_ray.training.kernel.activations import ACTIVATIONS
from fedcvr_ray.training.kernel.workspace import DELTAS, LOGITS, ROW_KEYS, Layer, Place, Workspace
from fedcvr_ray.training.program import Kind

_GOLDEN = 0x9E3779B9

Writer = Callable[[Value, Value, Value], None]
"""Takes a row, a column, and the vector that starts there."""


def _scramble(word: Value) -> Value:
    """The lowbias32 hash, less its last shift, which changes only the low bits."""
    word = (word ^ word >> 16) * 0x7FEB352D
    return (word ^ word >> 15) * 0x846CA68B


def row_key(step_key: Value, position: Value) -> Value:
    """What a row's dropout masks come from: its place in the client, never in the batch.

    Otherwise one row would shift the masks of the others, and change more than its own gradient.
    """
    return _scramble(step_key.to_word() + position.to_word() * _GOLDEN).bits_as(FLOAT)


def _inside(vector: Value, column: Value, width: Value) -> Value:
    """The vector that starts at `column`, with zeros from `width` on."""
    return where(lane_numbers(LANES) < (width - column).to_word(), vector, 0)


@dataclass(frozen=True)
class Visit:
    """One layer's turn in a pass over a block of `rows` rows, with the weights in `bank`."""

    space: Workspace
    layer: Layer
    bank: Any
    rows: Value
    number: Value
    training: bool

    def source(self) -> Layer:
        return self.space.layer(self.layer.source)

    def cells(self, width: Value) -> Iterator[tuple[Value, Value]]:
        """The row and column of each vector. What depends only on the column is worked out once."""
        for column in loop(width, step=LANES):
            for row in loop(self.rows):
                yield row, column

    def row(self, place: Place, row: Any) -> Array:
        return self.space.matrix(place).row(row)

    def read(self, place: Place, row: Value, column: Value) -> Value:
        return self.row(place, row).vector(column, LANES)

    def fill_column(self, place: Place, column: Any, number: Value) -> None:
        for row in loop(self.rows):
            self.row(place, row)[column] = number

    def drop_out(self, row: Value, column: Value, *vectors: Value) -> list[Value]:
        """The vectors under this layer's dropout mask."""
        layer, results = self.layer, [Variable(vector) for vector in vectors]
        if self.training:
            with when(layer.cut > 0):
                unit = ((self.number - 1) * _GOLDEN + column).to_word()
                first = self.space.per_row(ROW_KEYS)[row].bits_as(WORD) + unit
                dropped = _scramble(first + lane_numbers(vectors[0].lanes)) < layer.cut.to_word()
                for result in results:
                    result.value = where(dropped, 0, result.value * layer.gain)
        return [result.value for result in results]

    def emit(self, row: Value, column: Value, vector: Value) -> None:
        """Stores a part of the layer's result, after any ReLU and its dropout."""
        (active,) = self.drop_out(row, column, where(vector <= self.layer.floor, 0, vector))
        self.row(self.layer.values, row)[column] = active

    def sender(self, source: Layer, adds: Value) -> Writer:
        """Takes the gradient at a source's result back through what `emit` did, to its deltas."""
        gain = where(source.floor < 0, 1, source.gain)  # An activation's slopes hold its own gain.

        def send(row: Value, column: Value, gradient: Value) -> None:
            active = self.row(source.values, row).vector(column, gradient.lanes) > source.floor
            deltas, total = (
                self.row(source.deltas, row),
                Variable(where(active, gradient * gain, 0)),
            )
            with when(adds > 0):
                total.value += deltas.vector(column, gradient.lanes)
            deltas[column] = total.value

        return send

    def send_back(self, source: Layer, adds: Value, gradient: Callable[..., Value]) -> None:
        """Gives a source `gradient(row, column)` for each of its vectors, if it needs them."""
        send = self.sender(source, adds)
        with when(source.learns > 0):
            for row, column in self.cells(source.width):
                send(row, column, _inside(gradient(row, column), column, source.width))


def linear(visit: Visit) -> None:
    space, layer = visit.space, visit.layer
    shape = visit.rows, layer.rows, layer.columns
    multiply(space.matrix(layer.left), space.matrix(layer.weights, visit.bank), shape, visit.emit)


def linear_backward(visit: Visit) -> None:
    """It also serves a head, whose weights are kept transposed."""
    space, layer, source = visit.space, visit.layer, visit.source()
    with when(source.learns > 0):
        is_head = layer.kind.equals(Kind.HEAD)
        transposed = space.matrix(layer.kept, where(is_head, visit.bank, 0))
        with when(is_head.equals(False)):
            transpose(
                space.matrix(layer.weights, visit.bank), transposed, source.width, layer.width
            )
        shape = visit.rows, layer.width, source.width
        multiply(space.matrix(layer.deltas), transposed, shape, visit.sender(source, layer.adds))
        visit.fill_column(source.deltas, source.width, constant(0, FLOAT))  # The ending is no unit.


def head(visit: Visit) -> None:
    space, layer = visit.space, visit.layer
    logits, weights = space.per_row(LOGITS), space.matrix(layer.weights, visit.bank).row(0)
    for top in loop(visit.rows, step=LANES):
        own = row_dots(space.matrix(layer.right).row, lambda _: weights, top, layer.columns)
        logits[top] = where(visit.number > space.first_head, logits.vector(top, LANES), 0) + own


def output(visit: Visit) -> None:
    logits, later = visit.space.per_row(LOGITS), visit.number > visit.space.first_head
    for row in loop(visit.rows):
        own = visit.row(visit.layer.right, row)[0]
        logits[row] = where(later, logits[row] + own, own)


def output_backward(visit: Visit) -> None:
    deltas = visit.space.per_row(DELTAS)
    visit.send_back(visit.source(), visit.layer.adds, lambda row, _: deltas[row])


def outputs(visit: Visit) -> None:
    space, layer = visit.space, visit.layer
    transpose(space.matrix(layer.right), space.matrix(layer.values), visit.rows, layer.width)


def outputs_backward(visit: Visit) -> None:
    space, layer = visit.space, visit.layer
    transpose(space.matrix(layer.deltas), space.matrix(layer.kept), layer.width, visit.rows)
    visit.send_back(visit.source(), layer.adds, lambda *at: visit.read(layer.kept, *at))


def activation(visit: Visit) -> None:
    layer, inputs = visit.layer, visit.source().values
    for function, apply in ACTIVATIONS.items():
        with when(layer.function.equals(function)):
            for row, column in visit.cells(layer.width):
                value, slope = apply(visit.read(inputs, row, column), layer)
                value, slope = visit.drop_out(row, column, value, slope)
                visit.row(layer.values, row)[column] = _inside(value, column, layer.width)
                if visit.training:
                    visit.row(layer.kept, row)[column] = slope


def activation_backward(visit: Visit) -> None:
    layer = visit.layer

    def gradient(row: Value, column: Value) -> Value:
        return visit.read(layer.deltas, row, column) * visit.read(layer.kept, row, column)

    visit.send_back(visit.source(), layer.adds, gradient)


def _second_part(visit: Visit, place: Place, row: Value, other: Layer) -> Array:
    """The columns that a second source fills: all those of a sum, or a concatenation's last."""
    return visit.row(place, row).part(visit.layer.width - other.width, other.width)


def join(visit: Visit) -> None:
    """A sum or a concatenation."""
    layer, source, other = visit.layer, visit.source(), visit.space.layer(visit.layer.other)
    for row, column in visit.cells(source.width):
        first = _inside(visit.read(source.values, row, column), column, source.width)
        visit.row(layer.values, row)[column] = first
    sums = layer.kind.equals(Kind.SUM)
    for row, column in visit.cells(other.width):
        part = _second_part(visit, layer.values, row, other)
        first = where(sums, part.read_up_to_end(column, LANES), 0)
        part.write_up_to_end(column, first + visit.read(other.values, row, column))


def join_backward(visit: Visit) -> None:
    layer, other = visit.layer, visit.space.layer(visit.layer.other)

    def second(row: Value, column: Value) -> Value:
        return _second_part(visit, layer.deltas, row, other).read_up_to_end(column, LANES)

    visit.send_back(visit.source(), layer.adds, lambda *at: visit.read(layer.deltas, *at))
    visit.send_back(other, layer.other_adds, second)


def _affine(visit: Visit, column: Value) -> tuple[Value, Value]:
    """A LayerNorm's gains and biases from `column` on. It may have no biases, or neither."""
    layer, gains, biases = visit.layer, Variable(constant(1, FLOAT, LANES)), zeros()
    weights = visit.space.matrix(layer.weights, visit.bank).array
    for part, at in ((gains, column), (biases, padded(layer.width) + column)):
        with when(at < layer.columns):
            part.value = weights.vector(at, LANES)
    return gains.value, biases.value


def norm(visit: Visit) -> None:
    """LayerNorm. It goes through the rows several times, so that no row waits for its own sums."""
    layer, inputs, share = visit.layer, visit.source().values, 1 / visit.layer.width.to_float()
    scales, means = (visit.row(layer.statistics, at) for at in range(2))
    for row in loop(visit.rows):
        total = zeros()
        for column in loop(layer.width, step=LANES):
            total.value += _inside(visit.read(inputs, row, column), column, layer.width)
        means[row] = sum_lanes(total.value) * share
    for row in loop(visit.rows):
        total, mean = zeros(), means[row]
        for column in loop(layer.width, step=LANES):
            centred = _inside(visit.read(inputs, row, column) - mean, column, layer.width)
            visit.row(layer.kept, row)[column] = centred
            total.value = fma(centred, centred, total.value)
        scales[row] = sum_lanes(total.value)
    for at in loop(visit.rows, step=LANES):
        scales[at] = 1 / sqrt(fma(scales.vector(at, LANES), share, layer.constant))
    for column in loop(layer.width, step=LANES):
        gains, biases = _affine(visit, column)
        for row in loop(visit.rows):
            normalised = visit.read(layer.kept, row, column) * scales[row]
            visit.row(layer.kept, row)[column] = normalised
            visit.emit(row, column, fma(normalised, gains, biases))


def norm_backward(visit: Visit) -> None:
    """`right` gets each row's gradient at the gains and biases, and `left` is a column of ones."""
    layer, share = visit.layer, 1 / visit.layer.width.to_float()
    scales, means, slopes = (visit.row(layer.statistics, at) for at in range(3))
    visit.fill_column(layer.left, 0, constant(1, FLOAT))
    for column in loop(layer.width, step=LANES):
        gains, _ = _affine(visit, column)
        for row in loop(visit.rows):
            delta, right = visit.read(layer.deltas, row, column), visit.row(layer.right, row)
            right[column] = delta * visit.read(layer.kept, row, column)
            right[padded(layer.width) + column] = delta
            visit.row(layer.deltas, row)[column] = delta * gains
    for row in loop(visit.rows):
        total, products = zeros(), zeros()
        for column in loop(layer.width, step=LANES):
            delta = visit.read(layer.deltas, row, column)
            total.value += delta
            products.value = fma(delta, visit.read(layer.kept, row, column), products.value)
        means[row], slopes[row] = (sum_lanes(each.value) * share for each in (total, products))

    def gradient(row: Value, column: Value) -> Value:
        fitted = fma(visit.read(layer.kept, row, column), slopes[row], means[row])
        return (visit.read(layer.deltas, row, column) - fitted) * scales[row]

    visit.send_back(visit.source(), layer.adds, gradient)
