"""The list of a site's patients, which is taken to be public.

The split, the partition and every count behind a guarantee go by a patient's place on this list.
That place depends on nothing in anyone's rows, so one patient's data cannot move another patient.
A patient whose rows all lack a label keeps their place, and has no rows.
"""

import numpy as np

from fedcvr_ray.arrays import Floats, Integers, spans


class Roster:
    """Patients in the order of their identifiers, or rows in order where each row is a person."""

    def __init__(
        self, patient_of_row: Integers | None, rows: int, unlabelled: Integers | None = None
    ) -> None:
        """`unlabelled` is as in `Site`. The other arguments describe the labelled rows."""
        self.size = rows
        self._visits: Integers | None = None
        if patient_of_row is None and unlabelled is not None:
            patient_of_row = np.delete(np.arange(rows + len(unlabelled)), unlabelled)
        if patient_of_row is not None:
            listed = patient_of_row if unlabelled is None else np.r_[patient_of_row, unlabelled]
            self.patients, places = np.unique(listed, return_inverse=True)
            self.size = len(self.patients)
            self._visits = np.bincount(places[:rows], minlength=self.size)
            self._rows = np.argsort(patient_of_row, kind="stable")
            self._starts = np.cumsum(self._visits) - self._visits

    def rows(self, places: Integers) -> tuple[Integers, Integers | None]:
        """The rows of the patients at these places, in that order, and where each one's begin.

        The second is `ClientRows.visits`: None if each of them has one row.
        """
        if self._visits is None:
            return places, None
        starts = self._starts[places]
        positions, counts = spans(starts, starts + self._visits[places])
        bounds = None if (counts == 1).all() else np.append(0, np.cumsum(counts))
        return self._rows[positions], bounds

    def highest(self, column: Floats) -> Floats:
        """Each patient's highest value in a column, passing over gaps. NaN if they have none."""
        if self._visits is None:
            return column
        highest, seen = np.full(self.size, np.nan, np.float32), self._visits > 0
        highest[seen] = np.fmax.reduceat(column[self._rows], self._starts[seen])
        return highest
