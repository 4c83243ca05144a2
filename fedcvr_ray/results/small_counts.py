"""What counts as a small count, and how a total gives one away."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedcvr_ray.arrays import Doubles, Table
from fedcvr_ray.measures import FEWEST_PEOPLE

Mask = NDArray[np.bool_]


def is_small(count: Any) -> Any:
    """Whether a count of people, or each in an array, is above zero and below five."""
    return (count > 0) & (count < FEWEST_PEOPLE)


def four_patients_rows(row: Mapping[str, Any]) -> float:
    """In a run that was stored without this count, each row was a person."""
    return row.get("four_patients_rows") or FEWEST_PEOPLE - 1


@dataclass(frozen=True)
class RowCounts:
    """Judges counts of rows, where one person may have many."""

    four_patients_rows: float

    def few(self, rows: Any) -> Any:
        """Whether so many rows could belong to one to four people. An unknown number could."""
        return ~((rows == 0) | (rows > self.four_patients_rows))

    def hidden(self, small: Mask, counts: Doubles, totals: Doubles) -> Mask:
        """The `small` groups, and a second where the totals less the others would be small.

        `counts` has a row for each total and a column for each group.
        """
        exposed = self.few(totals - counts[:, ~small].sum(axis=1))
        if not exposed.any():
            return small
        covering = np.flatnonzero(~small & (counts[exposed] > 0).all(axis=0))
        if not len(covering):
            return np.ones_like(small)
        return small | (np.arange(len(small)) == covering[counts[:, covering].sum(0).argmin()])


def masked(table: Table, names: Iterable[str], hidden: Any) -> Table:
    return {name: np.where(hidden, np.nan, table[name]) for name in names if name in table}


def kept_rows(table: Table, kept: Mask) -> Table:
    return {name: values[kept] for name, values in table.items()}
