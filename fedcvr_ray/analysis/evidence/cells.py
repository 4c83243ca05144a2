"""Cells of replicate runs: the only runs that are ever averaged together."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

from fedcvr_ray.analysis.evidence.inference import Estimate, Row, estimate
from fedcvr_ray.results.disclosure import trains_on_a_draw
from fedcvr_ray.settings import is_baseline

Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)


def grouped(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


def distinct(values: Iterable[Any]) -> list[Any]:
    """The values that are not None, once each, in order."""
    return [value for value in dict.fromkeys(values) if value is not None]


@dataclass(eq=False)
class CellResults:
    """One set of replicates."""

    asked: Row
    """Its row of the `cells` table."""
    runs: list[Row]
    name: str = ""
    """What competes: the arm, the strategy, or both."""

    def __post_init__(self) -> None:
        self.ok = [run for run in self.runs if run["status"] == "ok"]
        self.complete = len(self.ok) == len(self.runs)
        self.run_ids = frozenset(run["run_id"] for run in self.runs)
        """Cells that ask for the same work in different words have the same runs."""
        self.typical = (self.ok or self.runs)[0]
        self.arm: str = self.asked["arm"] or ""
        self.kind: str = self.typical.get("label_kind") or "binary"
        self.outcome = self.typical.get("label"), self.kind, self.typical.get("horizon")
        """What it predicts. Cells that differ in this are never rivals."""
        self.aggregator: str = self.typical.get("aggregator") or "mean"
        self.strategy: str = self.typical["strategy"]
        """With a rule other than the mean, it is another contender, such as fedavg+median."""
        self.strategy += f"+{self.aggregator}" * (self.aggregator != "mean")
        self.is_baseline = is_baseline(self.strategy) and not self.typical.get("sigma")
        """Whether it is only a reference. A baseline that adds noise competes."""
        self.is_drawn = trains_on_a_draw(self.typical)
        """Whether it trains on only some of the sites or rows."""
        self.factors: Row = {}
        """Where it competes. None marks a factor that cannot matter to it."""
        self.variant = ""
        """What tells it from the other cells of its name."""
        self._estimates: dict[str, Estimate] = {}

    def estimate(self, metric: str) -> Estimate:
        if metric not in self._estimates:
            self._estimates[metric] = estimate(self.ok, metric)
        return self._estimates[metric]

    def value(self, factor: str) -> Any:
        return self.arm if factor == "arm" else self.factors.get(factor)

    def worst(self, column: str) -> float | None:
        return max(distinct(run.get(column) for run in self.runs), default=None)

    @property
    def label(self) -> str:
        return f"{self.name} ({self.variant})" if self.variant else self.name

    @cached_property
    def noise(self) -> tuple[str, float] | None:
        """The setting that chose the noise, and the value asked for."""
        target = self.typical.get("privacy_target") or "sigma"
        value = self.typical.get("noise_asked") or self.asked.get(target)
        if value is None and (value := self.worst(target)) is not None and target != "sigma":
            value = float(f"{value:.3g}")  # Calibration stops just short of its target.
        return None if self.is_baseline or value is None else (target, value)

    @cached_property
    def test(self) -> str:
        held = distinct(run.get("holdout") for run in self.runs)
        if len(held) > 1:
            return f"each {self.typical.get('holdout_by') or 'site'} held out"
        return f"{held[0]} held out" if held else "all sites train"

    @property
    def knows_labels_by_client(self) -> bool:
        """Whether test patients were dealt to clients by label, and then met personal models."""
        dealt = self.typical.get("partition") in ("dirichlet", "label")
        divided = self.typical.get("score_clients")
        return bool(dealt and divided and self.typical.get("personal_models"))

    @property
    def rows(self) -> str | None:
        if self.is_baseline:
            return None
        return "synthetic clients" if self.typical.get("rows_per_client") else "real rows"


def matching(
    left: Sequence[CellResults], right: Sequence[CellResults], factors: Sequence[str]
) -> list[tuple[CellResults, CellResults]]:
    """The pairs that agree on each of `factors` that matters to both, in linear time."""

    def relevant(cell: CellResults) -> tuple[str, ...]:
        return tuple(name for name in factors if cell.value(name) is not None)

    kinds = grouped(right, relevant)
    indexes: dict[Any, dict[Any, list[CellResults]]] = {}
    pairs = []
    for cell in left:
        for kind, cells in kinds.items():
            shared = tuple(name for name in kind if cell.value(name) is not None)
            if (kind, shared) not in indexes:
                indexes[kind, shared] = grouped(cells, by_factors(shared))
            pairs += [
                (cell, other) for other in indexes[kind, shared].get(by_factors(shared)(cell), [])
            ]
    return pairs


def by_factors(names: Sequence[str]) -> Callable[[CellResults], tuple[Any, ...]]:
    return lambda cell: tuple(cell.value(name) for name in names)


def by_setting(
    cells: Sequence[CellResults], factors: Sequence[str]
) -> list[tuple[Row, list[CellResults]]]:
    """Each combination of `factors`, with its cells.

    A cell to which some factor cannot matter appears at each of that factor's values.
    """

    def setting(cell: CellResults) -> Row:
        return {name: cell.value(name) for name in factors if cell.value(name) is not None}

    leads = [group[0] for group in grouped(cells, by_factors(factors)).values()]
    return [
        (setting(lead), [cell for _, cell in pairs])
        for lead, pairs in grouped(matching(leads, cells, factors), lambda pair: pair[0]).items()
        if not any(setting(cell).keys() > setting(lead).keys() for _, cell in pairs)
    ]
