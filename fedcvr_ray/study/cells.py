"""Expands a study into cells of replicates, and each replicate into its candidates."""

import hashlib
import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import product
from typing import Any, Protocol

from fedcvr_ray.errors import InputError
from fedcvr_ray.settings import Settings, declared_with, is_baseline
from fedcvr_ray.study.defaults import GRID_FACTORS
from fedcvr_ray.study.ranges import draw
from fedcvr_ray.study.resolver import resolve, unused_settings
from fedcvr_ray.study.study import GRID, Level, Study
from fedcvr_ray.study.values import checked

MAX_RUNS = 100_000
REPLICATE_SETTINGS = ("seed", "split_seed", "holdout")


@dataclass(frozen=True)
class Replicate:
    """One row of `runs` to be. It has several candidates only in a search."""

    candidates: list[Settings]
    searched: list[str]


@dataclass
class Cell:
    """Runs that differ only in their seeds, their fold or a searched value."""

    cell_id: str
    arm: str
    place: str
    asked: dict[str, Any]
    """The settings that its runs share; None where one cannot matter."""
    replicates: dict[tuple[Any, ...], Replicate] = field(default_factory=dict)

    @property
    def title(self) -> str:
        """Readable, and unique whatever else the study sweeps."""
        names = ("clients", "sigma", "epsilon", "epsilon_patient")
        values = [f"{name}={self.asked[name]}" for name in names if self.asked[name] is not None]
        return " ".join(filter(None, [self.arm, self.asked["strategy"], *values, self.cell_id[:6]]))


@dataclass(frozen=True)
class Expansion:
    axes: list[str]
    cells: list[Cell]


@contextmanager
def located(place: str) -> Iterator[None]:
    """Adds the place in the study to an error that does not know it."""
    try:
        yield
    except InputError as error:
        raise type(error)(f"{place}: {error}") from None


class Data(Protocol):
    """What only the data can tell. It is asked only for `holdout = "each"` and built-in grids."""

    def folds(self, settings: Settings) -> Sequence[str]: ...

    def completed(self, settings: Settings) -> Settings: ...


def expand(study: Study, data: Data) -> Expansion:
    levels = study.levels()
    _check_size(sum(map(_most_runs, levels)), study.top.place)
    cells: dict[str, Cell] = {}
    for level in levels:
        with located(level.place):
            for combination in product(*level.values.values()):
                given = dict(zip(level.values, combination, strict=True))
                folds = [given.get("holdout", "each" if given.get("holdout_by") else None)]
                if folds == ["each"]:
                    folds = list(data.folds(resolve(given | {"holdout": "each"}, study.sources)))
                for fold in folds:
                    _add(cells, level, _replicate(given | {"holdout": fold}, level, study, data))
            own = [cell for cell in cells.values() if cell.arm == level.name]
            _check_equal_effort(own, level.candidates)
    runs = sum(len(each.candidates) for cell in cells.values() for each in cell.replicates.values())
    _check_size(runs, study.top.place)
    return Expansion(_axes(levels, list(cells.values())), list(cells.values()))


def _most_runs(level: Level) -> int:
    grids = [GRID_FACTORS if each == GRID else each for each in (level.search or {}).values()]
    tries = level.candidates if grids and level.candidates else math.prod(map(len, grids))
    return tries * math.prod(map(len, level.values.values()))


def _check_size(runs: int, place: str) -> None:
    if runs > MAX_RUNS:
        raise InputError(
            f"{place}: the lists multiply to {runs:,} runs, and a study may have {MAX_RUNS:,}. "
            "Shorten the lists, or split it into several studies."
        )


def _replicate(given: Mapping[str, Any], level: Level, study: Study, data: Data) -> Replicate:
    plain = resolve(given, study.sources)
    if not level.search:
        return Replicate([plain], [])
    grids: dict[str, Any] = {
        name: _built_in_grid(name, data.completed(plain)) if values == GRID else values
        for name, values in level.search.items()
    }
    points: Iterable[Sequence[Any]] = product(*grids.values())
    if count := level.candidates:
        columns = (draw(name, among, count, plain.seed) for name, among in grids.items())
        points = zip(*columns, strict=True)
    resolved = [
        resolve({**given, **dict(zip(grids, point, strict=True))}, study.sources)
        for point in points
    ]
    candidates = list({repr(settings): settings for settings in resolved}.values())
    flat = [settings.flat() for settings in candidates]
    return Replicate(candidates, [n for n in grids if len({each.get(n) for each in flat}) > 1])


def _built_in_grid(name: str, settings: Settings) -> list[Any]:
    default = settings.flat().get(name)
    if default is None:
        return [None]
    has_grid = name in declared_with(search="grid") or name in settings.own()
    if not (has_grid and isinstance(default, float) and default > 0):
        raise InputError(f"[search]: {name} has no built-in grid. Give it a list of values.")
    return [checked(name, f"{default * factor:.3g}", "[search]", float) for factor in GRID_FACTORS]


def _add(cells: dict[str, Cell], level: Level, replicate: Replicate) -> None:
    settings = replicate.candidates[0]
    values = settings.flat()
    unused = unused_settings(values)
    unused |= {"sigma"} if "mechanism" in unused else set()  # A baseline without noise.
    shared = values | dict.fromkeys([*unused, *replicate.searched, *REPLICATE_SETTINGS])
    # Folds are replicates of each other, but not of a run that holds no site out.
    shared["holdout"] = "none" if settings.holdout is None else "a site"
    text = json.dumps([level.name, shared], sort_keys=True)
    cell_id = hashlib.sha256(text.encode()).hexdigest()[:10]
    cell = cells.setdefault(cell_id, Cell(cell_id, level.name, level.place, shared))
    cell.replicates.setdefault(tuple(values[name] for name in REPLICATE_SETTINGS), replicate)


def _check_equal_effort(cells: Sequence[Cell], drawn: int | None) -> None:
    """Strategies that are compared must have had as many tries, though some draws may coincide."""
    tries: dict[str, int] = {}
    for cell in cells:
        if not is_baseline(strategy := cell.asked["strategy"]):
            count = len(next(iter(cell.replicates.values())).candidates)
            count = drawn if drawn and count > 1 else count
            tries[strategy] = max(count, tries.get(strategy, 0))
    if len(set(tries.values())) > 1:
        counts = ", ".join(f"{strategy} {count}" for strategy, count in tries.items())
        raise InputError(
            f"[search] gives the strategies unequal numbers of candidates ({counts}), which is no "
            "fair comparison. Search settings that all of them have, draw the same number for "
            "each with candidates = 20, or use [arm.search]."
        )


def _axes(levels: Sequence[Level], cells: Sequence[Cell]) -> list[str]:
    """The swept settings that tell cells apart."""
    swept = dict.fromkeys(
        name for level in levels for name, values in level.values.items() if len(values) > 1
    )
    return [name for name in swept if len({cell.asked.get(name) for cell in cells}) > 1]
