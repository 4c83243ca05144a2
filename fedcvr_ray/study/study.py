"""A study as it was asked for: levels of settings, each of which may be a list to sweep."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from fedcvr_ray.datasets.reading.named import Named
from fedcvr_ray.settings import NOISE_SETTINGS, score_column
from fedcvr_ray.study.ranges import Range
from fedcvr_ray.study.sources import SOURCE_SETTINGS, Sources

ALTERNATIVES = (
    NOISE_SETTINGS,
    ("local_epochs", "local_steps"),
    ("participation", "clients_per_round"),
)
"""Settings that are one choice: a later level replaces an earlier one."""
GRID, CANDIDATES = "grid", "candidates"


def rivals(names: Iterable[str]) -> set[str]:
    """These names, and their alternatives."""
    names = set(names)
    return names.union(*(group for group in ALTERNATIVES if names.intersection(group)))


@dataclass(frozen=True)
class Level:
    """What the flags, one arm, or the top of the file say."""

    place: str
    values: dict[str, list[Any]] = field(default_factory=dict)
    search: dict[str, list[Any] | Range | str] | None = None
    """None leaves the search of the level before in force."""
    candidates: int | None = None
    """How many points of the search are drawn. None tries them all."""
    name: str = ""

    def without(self, later: "Level") -> "Level":
        """What is left of this level once a later one has had its say."""
        chosen = [name for name, values in later.values.items() if values != [None]]
        replaced = rivals([*chosen, *(later.search or {})]) | set(later.values)
        values = {name: each for name, each in self.values.items() if name not in replaced}
        search = self.search and {n: each for n, each in self.search.items() if n not in replaced}
        return replace(self, values=values, search=search)

    def under(self, later: "Level") -> "Level":
        left = self.without(later)
        searching = left if later.search is None else later
        return replace(
            later,
            values=left.values | later.values,
            search=searching.search,
            candidates=searching.candidates,
        )


@dataclass(frozen=True)
class Study:
    """The flags are already folded into `top` and taken out of the arms."""

    name: str
    top: Level
    arms: list[Level]
    compare: list[dict[str, Any]]
    sources: Sources
    names: dict[str, str] = field(default_factory=dict)
    """What the report calls some of the strategies and arms."""

    def levels(self) -> list[Level]:
        """Each arm, with all that it inherits."""
        return [self.top.under(arm) for arm in self.arms] or [self.top]

    def named_columns(self) -> Named:
        def values(name: str) -> list[Any]:
            return [value for level in self.levels() for value in level.values.get(name, [])]

        kinds = values("holdout_by"), map(score_column, values("strategy")), values("split_column")
        return Named(*(tuple(dict.fromkeys(filter(None, names))) for names in kinds))

    def to_toml(self) -> str:
        import tomli_w

        document = self._table(self.top)
        if self.names:
            document["names"] = self.names
        if self.arms:
            document["arm"] = [{"name": arm.name} | self._table(arm) for arm in self.arms]
        if self.compare:
            document["compare"] = self.compare
        return "# The study as it was last asked for.\n" + tomli_w.dumps(document)

    def _table(self, level: Level) -> dict[str, Any]:
        table = {name: self._written(name, values) for name, values in level.values.items()}
        if level.search is not None:
            drawn = {CANDIDATES: level.candidates} if level.candidates else {}
            table["search"] = drawn | level.search
        return table

    def _written(self, name: str, values: list[Any]) -> Any:
        if name in SOURCE_SETTINGS:
            values = [self.sources.storable(name, label) for label in values]
        values = ["none" if value is None else value for value in values]
        return values[0] if len(values) == 1 else values
