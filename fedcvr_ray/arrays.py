"""Array types that the layers pass to each other."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Doubles = NDArray[np.float64]
Integers = NDArray[np.int64]
Table = dict[str, NDArray[Any]]
"""Equally long columns by name. NaN stands for an undefined number."""


@dataclass(frozen=True)
class ClientRows:
    """The training rows of several clients, as positions in a matrix that they share.

    Client `k` owns the patients `starts[k] : starts[k] + sizes[k]`. Patient `p` has the one row
    `index[p]` or, with `visits`, the rows `index[visits[p] : visits[p + 1]]`, which may be none.
    `features` and `labels` may be read-only views of Ray's object store.
    """

    features: Floats
    labels: Floats
    index: Integers
    starts: Integers
    sizes: Integers
    visits: Integers | None = None
    weights: Floats | None = None
    """A factor on the gradient of each row of `features`."""

    def of(self, clients: Integers) -> "ClientRows":
        """Only the clients at these positions."""
        return ClientRows(
            self.features, self.labels, self.index, self.starts[clients], self.sizes[clients],
            self.visits, self.weights,
        )  # fmt: skip

    def by_row(self) -> "ClientRows":
        """The same clients, with `starts` and `sizes` counting rows instead of patients."""
        if self.visits is None:
            return self
        starts, ends = self.visits[self.starts], self.visits[self.starts + self.sizes]
        return replace(self, starts=starts, sizes=ends - starts, visits=None)


def joined(
    parts: Sequence[ClientRows], join: Callable[[list[Floats]], Floats] = np.concatenate
) -> ClientRows:
    """The parts' clients, one after another. `join` joins their matrices, and may cache them.

    Parts that share their matrices share them in the result too.
    """
    if len(parts) == 1:
        return parts[0]

    def shifted(arrays: list[Integers], offsets: Any) -> Integers:
        return np.concatenate(arrays) + np.repeat(offsets, [len(array) for array in arrays])

    def before(lengths: list[int]) -> Integers:
        return np.cumsum(lengths) - lengths

    matrices = [(id(part.features), id(part.labels)) for part in parts]
    distinct = dict(zip(matrices, parts, strict=True))
    first_rows = dict(
        zip(distinct, before([len(part.labels) for part in distinct.values()]), strict=True)
    )
    patients = lengths = [len(part.index) for part in parts]
    visits = None
    if any(part.visits is not None for part in parts):
        bounds = [np.arange(len(p.index)) if p.visits is None else p.visits[:-1] for p in parts]
        visits = np.append(shifted(bounds, before(lengths)), sum(lengths))
        patients = [len(each) for each in bounds]
    features, labels = zip(*((p.features, p.labels) for p in distinct.values()), strict=True)
    return ClientRows(
        join(list(features)) if len(distinct) > 1 else features[0],
        join(list(labels)) if len(distinct) > 1 else labels[0],
        shifted([part.index for part in parts], [first_rows[each] for each in matrices]),
        shifted([part.starts for part in parts], before(patients)),
        np.concatenate([part.sizes for part in parts]),
        visits,
    )


def text_column(texts: Sequence[str]) -> NDArray[np.object_]:
    """Repeating these copies only references, where numpy's own strings would copy the text."""
    return np.array(texts, object)


def spans(starts: Integers, stops: Integers) -> tuple[Integers, Integers]:
    """The ranges from each start to its stop, joined end to end, and their lengths."""
    lengths = stops - starts
    return np.repeat(stops - np.cumsum(lengths), lengths) + np.arange(lengths.sum()), lengths


def stacked(tables: Sequence[Table]) -> Table:
    """Tables with the same columns, one below the other. Empty ones are passed over."""
    filled = [table for table in tables if table]
    columns = filled[0] if filled else ()
    return {name: np.concatenate([table[name] for table in filled]) for name in columns}
