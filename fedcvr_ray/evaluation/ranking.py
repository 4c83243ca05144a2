"""Metrics of order, for each of many sets of scores and each group of rows."""

from typing import NamedTuple

import numpy as np

from fedcvr_ray.arrays import Doubles, Floats, Integers
from fedcvr_ray.compiled import jit
from fedcvr_ray.evaluation.patients import group_numbers

_ROW = 2**32 - 1


class Ranking(NamedTuple):
    """Each key holds a score above its row. Within a group, the keys rise with the scores."""

    keys: Integers
    bounds: Integers

    @classmethod
    def of(cls, scores: Floats | Doubles, bounds: Integers) -> "Ranking":
        """`scores` has a row for each set, and only a score's size counts. Its bits order alike."""
        keys = np.abs(scores, dtype=np.float32).view(np.int32).astype(np.int64)
        keys <<= 32
        keys |= np.arange(scores.shape[1])
        keys.sort(axis=1)
        if len(bounds) > 2:
            by_group = np.argsort(group_numbers(bounds)[keys & _ROW], axis=1, kind="stable")
            keys = np.take_along_axis(keys, by_group, axis=1)
        return cls(np.ascontiguousarray(keys), np.array(bounds, np.int64))

    def aucs(self, cases: Doubles, controls: Doubles) -> Doubles:
        """Each row counts by its weight as a case and as a control."""
        found = np.full((len(self.keys), len(self.bounds) - 1), np.nan)
        _aucs(self.keys, self.bounds, cases, controls, found)
        return found

    def concordances(self, events: np.ndarray, outlived: Integers) -> Doubles:
        """Harrell's C. `outlived` counts the distinct times of events that a row has outlived."""
        found = np.full((len(self.keys), len(self.bounds) - 1), np.nan)
        _concordances(self.keys, self.bounds, events, outlived, found)
        return found


@jit
def _aucs(
    keys: Integers, bounds: Integers, cases: Doubles, controls: Doubles, found: Doubles
) -> None:
    for i in range(len(keys)):
        for group in range(len(bounds) - 1):
            pairs = all_cases = below = tied_cases = tied_controls = 0.0
            end = bounds[group + 1]
            for at in range(bounds[group], end):
                tied_cases += cases[keys[i, at] & _ROW]
                tied_controls += controls[keys[i, at] & _ROW]
                if at + 1 == end or keys[i, at + 1] >> 32 != keys[i, at] >> 32:
                    pairs += tied_cases * (below + tied_controls / 2)
                    all_cases, below = all_cases + tied_cases, below + tied_controls
                    tied_cases = tied_controls = 0.0
            if all_cases * below > 0:
                found[i, group] = pairs / (all_cases * below)


@jit
def _later(tree: Integers, outlived: int) -> int:
    """How many rows in a Fenwick tree have outlived more events than this."""
    count, at = 0, outlived + 1
    while at < len(tree):
        count += tree[at]
        at += at & -at
    return count


@jit
def _concordances(
    keys: Integers, bounds: Integers, events: np.ndarray, outlived: Integers, found: Doubles
) -> None:
    """Goes up through the scores, and pairs each event with the later rows that came before it."""
    tree = np.zeros(outlived.max() + 1, np.int64)
    for group in range(len(bounds) - 1):
        first, end, comparable = bounds[group], bounds[group + 1], 0
        for i in range(len(keys)):
            tree[:], halves, start = 0, 0, first
            while start < end:
                stop = start + 1
                while stop < end and keys[i, stop] >> 32 == keys[i, start] >> 32:
                    stop += 1
                # Counting before and after equal scores are added makes each tie a half.
                if stop > start + 1:
                    for at in range(start, stop):
                        if events[keys[i, at] & _ROW]:
                            halves += _later(tree, outlived[keys[i, at] & _ROW])
                for at in range(start, stop):
                    node = outlived[keys[i, at] & _ROW]
                    while node:
                        tree[node] += 1
                        node &= node - 1
                for at in range(start, stop):
                    if events[keys[i, at] & _ROW]:
                        later = _later(tree, outlived[keys[i, at] & _ROW])
                        halves += later if stop > start + 1 else 2 * later
                start = stop
            if i == 0:
                for row in range(first, end):
                    comparable += _later(tree, outlived[row]) if events[row] else 0
            if comparable:
                found[i, group] = halves / (2 * comparable)
