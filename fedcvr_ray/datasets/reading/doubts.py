"""Warnings about data. Hundreds of sites may earn the same one, so each kind is said once."""

import re
from collections.abc import Iterable
from typing import NamedTuple

_PLACES = 6


class Doubt(NamedTuple):
    kind: str
    """The same for all doubts that have one remedy, wherever they arise."""
    place: str
    text: str

    def __str__(self) -> str:
        return f"{self.place}: {self.text}"


def once_each(doubts: Iterable[Doubt]) -> list[str]:
    """The first doubt of each kind, with the other places that it applies to."""
    kinds: dict[str, list[Doubt]] = {}
    for doubt in doubts:
        kinds.setdefault(doubt.kind, []).append(doubt)
    warnings = []
    for first, *others in kinds.values():
        cell = re.match(r"(.*, )(line|row) \d", first.place)
        file = cell[1] if cell else ""  # Other cells of the same file need not name it again.
        places = "; ".join(other.place.removeprefix(file) for other in others[:_PLACES])
        places += f"; and {len(others) - _PLACES:,} more" if len(others) > _PLACES else ""
        warnings.append(f"{first} Likewise: {places}." if others else str(first))
    return warnings
