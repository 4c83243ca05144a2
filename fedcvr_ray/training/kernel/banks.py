"""Moves weights between the flat vector and the padded banks of the workspace."""

from collections.abc import Iterator

from fedcvr_ray.simd.flow import either, loop
from fedcvr_ray.simd.memory import Array
from fedcvr_ray.simd.products import transposed_square
from fedcvr_ray.simd.target import LANES
from fedcvr_ray.simd.tracing import traced
from fedcvr_ray.simd.values import Value, where
from fedcvr_ray.training.kernel.workspace import START, Piece, Workspace


def _runs(
    space: Workspace, piece: Piece, flat: Array, *banks: Value | int
) -> Iterator[list[Array]]:
    """Each unpadded stretch of a piece in the flat vector, with its place in each of the banks."""
    stride, gapless = piece.place.stride, piece.place.stride.equals(piece.columns)
    length = where(gapless, piece.rows * piece.columns, piece.columns)
    matrices = [space.matrix(piece.place, bank).array for bank in banks]
    for row in loop(where(gapless, 1, piece.rows)):
        kept = [array.part(row * stride, where(gapless, length, stride)) for array in matrices]
        yield [flat.part(piece.flat_start + row * length, length), *kept]


def _squares(piece: Piece, flat: Array) -> Iterator[tuple[Value, Value, list[Array]]]:
    """Each square of a transposed piece: its row and column in a bank, and its rows in `flat`.

    Those rows run to the piece's right edge, and are empty below its lower one.
    """
    for top in loop(piece.rows, step=LANES):
        for column in loop(piece.columns, step=LANES):
            corner, rows = piece.flat_start + top * piece.columns + column, []
            for row in range(LANES):
                inside = top + row < piece.rows
                start = where(inside, corner + row * piece.columns, corner)
                rows.append(flat.part(start, where(inside, piece.columns - column, 0)))
            yield column, top, rows


@traced
def load_bank(space: Workspace, bank: Value, flat: Array) -> None:
    for number in loop(space.piece_count):
        piece = space.piece(number)
        with either(piece.transposed > 0) as (transposed, straight):
            with straight:
                for source, target in _runs(space, piece, flat, bank):
                    for at in loop(source.size, step=LANES):
                        target[at] = source.read_up_to_end(at, LANES)
            with transposed:
                matrix = space.matrix(piece.place, bank)
                for top, column, sources in _squares(piece, flat):
                    square = [source.read_masked(0, LANES) for source in sources]
                    for row, vector in enumerate(transposed_square(square)):
                        matrix.row(top + row)[column] = vector


@traced
def write_update(space: Workspace, bank: Value, update: Array) -> None:
    """The change from the starting weights to those in `bank`."""
    for number in loop(space.piece_count):
        piece = space.piece(number)
        with either(piece.transposed > 0) as (transposed, straight):
            with straight:
                for target, trained, start in _runs(space, piece, update, bank, START):
                    for at in loop(target.size, step=LANES):
                        change = trained.vector(at, LANES) - start.vector(at, LANES)
                        target.write_up_to_end(at, change)
            with transposed:
                after, before = (space.matrix(piece.place, each) for each in (bank, START))
                for top, column, targets in _squares(piece, update):
                    square = [
                        after.row(top + row).vector(column, LANES)
                        - before.row(top + row).vector(column, LANES)
                        for row in range(LANES)
                    ]
                    for target, vector in zip(targets, transposed_square(square), strict=True):
                        target.write_masked(0, vector)
