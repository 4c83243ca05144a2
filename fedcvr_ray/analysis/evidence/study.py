"""A study's tables, indexed by cell and by run."""

from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from fedcvr_ray.analysis.evidence.cells import (
    CellResults,
    by_factors,
    distinct,
    grouped,
)
from fedcvr_ray.analysis.evidence.inference import Row
from fedcvr_ray.analysis.evidence.trajectories import (
    SNR_NAMES,
    has_learned,
    late_median,
    late_stability,
    rounds_past_chance,
    rounds_to_95,
)
from fedcvr_ray.analysis.wording import levels, strategy_name
from fedcvr_ray.measures import ALL_FIGURES, FINAL_FIGURES, KIND_METRICS
from fedcvr_ray.results.assembly import records
from fedcvr_ray.results.manifest import PART
from fedcvr_ray.results.tables import Tables
from fedcvr_ray.settings import NOISE_SETTINGS, Settings

SIZES = ("site_count", "row_share")
"""The settings that make a federation smaller."""
_RULES = {"median": "median", "trimmed-mean": "trimmed mean", "krum": "Krum"}


class Evidence:
    """What the report is made from: the runs of a study, grouped into cells that compete."""

    def __init__(self, tables: Tables) -> None:
        self.tables = tables
        self.info = tables.info
        self.runs = records(tables.runs)
        # Runs that were stored before there was a `report_metric` led with their `search_metric`.
        asked = (run.get("report_metric") or run.get("search_metric") for run in self.runs)
        self.kinds: list[str] = distinct(run.get("label_kind") or "binary" for run in self.runs)
        leads = [*distinct(asked), "auc"]
        shared = [name for name in leads if all(name in KIND_METRICS[k] for k in self.kinds)]
        self.metric: str = (shared or leads)[0]
        """The metric that the report leads with: if possible, one that every outcome has."""
        self._positions: dict[str, Any] = {}
        self._columns: dict[tuple[str, str], np.ndarray] = {}
        for run in self.runs:
            history = self.column("rounds", self.metric, run)
            history = history if run["status"] == "ok" else history[:0]
            run["rounds_to_95"] = self._rounds_to_95(run, history)
            run["late_stability"] = late_stability(history)
        by_cell = grouped(self.runs, lambda run: run["cell"])
        self.cells = [
            CellResults(row, by_cell[row["cell"]])
            for row in records(tables.cells)
            if row["cell"] in by_cell
        ]
        self._join_parts()
        for cell in self.cells:
            cell.arm = self.info.names.get(cell.arm, cell.arm)
        self.arms = grouped(self.cells, lambda cell: cell.arm)
        self.strategies = distinct(cell.strategy for cell in self.cells)
        self.federated = [cell for cell in self.cells if not cell.is_baseline]
        self.baselines = [cell for cell in self.cells if cell.is_baseline]
        self.axes = [axis for axis in self.info.axes if axis not in ("strategy", "aggregator")]
        self._name_cells()
        self.factors = self._set_factors()

    def measured(self, names: Sequence[str]) -> list[str]:
        """These measures, once each, without the figures that none of its outcomes has."""
        own = {name for kind in self.kinds for name in (*KIND_METRICS[kind], *FINAL_FIGURES[kind])}
        return distinct(name for name in names if name in own or name not in ALL_FIGURES)

    def strategy_name(self, strategy: str) -> str:
        return self.info.names.get(strategy) or strategy_name(strategy)

    def method_name(self, cell: CellResults) -> str:
        """Its strategy, and any rule that takes the place of the mean."""
        rule = f" + {_RULES[cell.aggregator]}" if cell.aggregator != "mean" else ""
        return self.strategy_name(cell.typical["strategy"]) + rule

    def mean(self, cell: CellResults) -> float | None:
        return cell.estimate(self.metric).mean

    @cached_property
    def full_size(self) -> list[CellResults]:
        """The federations of all sites and rows. In a study that has none, all federations."""
        return [cell for cell in self.federated if not cell.is_drawn] or self.federated

    @cached_property
    def margin(self) -> float:
        return min(distinct(run.get("margin") for run in self.runs), default=Settings.margin)

    def short_label(self, cell: CellResults, without: Sequence[str] = ()) -> str:
        """Its label, less whatever goes without saying: all sites, all rows, the usual test."""
        usual = {
            name for name in SIZES if cell.typical.get(name) in (None, getattr(Settings, name))
        }
        usual |= {"test"} if cell.typical["holdout"] is None else set()
        same = [other for other in self.cells if other.name == cell.name]
        telling = {
            name: cell.value(name)
            for name in self.factors
            if name not in (*usual, *without) and len({each.value(name) for each in same}) > 1
        }
        return ", ".join(filter(None, [cell.name, levels(telling)]))

    @property
    def numeric_axes(self) -> list[str]:
        return [
            name
            for name in self.factors
            if name in self.axes
            and name not in SIZES
            and not any(isinstance(cell.value(name), str | bool) for cell in self.cells)
        ]

    @cached_property
    def curves(self) -> pd.DataFrame:
        """The curves with their points numbered, since replicates' bins lie at different risks."""
        frame = self.tables.curves
        if frame.empty:
            return frame
        return frame.assign(point=frame.groupby(["run_id", "curve"]).cumcount() + 1)

    def importance(self, most_sites: int) -> pd.DataFrame:
        """The known importances at the sites with the most test rows."""
        frame = self.tables.importance
        if frame.empty:
            return frame
        frame = frame.loc[frame.auc_drop.notna(), ["run_id", "site", "feature", "auc_drop"]]
        sizes = self.tables.sites.groupby("site")["rows"].mean()
        largest = sizes[frame.site.unique()].nlargest(most_sites)
        return frame[frame.site.isin(largest.index)]

    def lines(self, cells: Sequence[CellResults], along: Sequence[str]) -> list[list[CellResults]]:
        """The groups of cells that differ in nothing but `along`."""
        rest = by_factors([name for name in self.factors if name not in along])
        return list(grouped(cells, lambda cell: (cell.name, rest(cell))).values())

    def late_snr(self, cell: CellResults) -> Row:
        return {
            name: late_median([self.column("rounds", name, run) for run in cell.ok])
            for name in SNR_NAMES
        }

    def column(self, table: str, name: str, run: Row) -> np.ndarray:
        """One run's values of a numeric column; empty if it has none."""
        if (table, name) not in self._columns:
            frame = getattr(self.tables, table)
            if frame.empty or name not in frame:
                return np.empty(0)
            self._columns[table, name] = frame[name].to_numpy(float, na_value=np.nan)
            if table not in self._positions:
                self._positions[table] = frame.groupby("run_id", observed=True).indices
        return self._columns[table, name][self._positions[table].get(run["run_id"], slice(0))]

    def details(
        self, frame: pd.DataFrame, keys: Sequence[str], cells: Sequence[CellResults]
    ) -> list[tuple[CellResults, Row]]:
        """A per-run table averaged over each cell's finished runs, a row per value of `keys`.

        `runs` counts the runs that have the row, and `NAME_runs` those in which NAME is defined.
        """
        members = [(at, run["run_id"]) for at, cell in enumerate(cells) for run in cell.ok]
        if frame.empty or not members:
            return []
        joined = pd.DataFrame(members, columns=["position", "run_id"]).merge(frame, on="run_id")
        groups = joined.drop(columns="run_id").groupby(
            ["position", *keys], sort=False, observed=True
        )
        means = groups.mean().assign(runs=groups.size()).join(groups.count().add_suffix("_runs"))
        return [(cells[row.pop("position")], row) for row in records(means.reset_index())]

    def _rounds_to_95(self, run: Row, history: np.ndarray) -> float | None:
        if len(history) and run.get("label_kind") not in (None, "binary"):
            rounds = self.column("rounds", "round", run)
            return rounds_past_chance(rounds, history, self.metric, run["test_rows"])
        if not len(history) or run["auc"] is None:
            return None
        rows, positives = run["test_rows"], run.get("test_positives")
        if positives is None:  # An old run has its positives only by site.
            rows, positives = (
                np.nansum(self.column("sites", n, run)) for n in ("rows", "positives")
            )
        prevalence = positives / max(rows, 1)
        if not has_learned(self.column("rounds", "auc", run), run["brier"], prevalence, rows):
            return None
        return rounds_to_95(self.column("rounds", "round", run), history, self.metric, prevalence)

    def _join_parts(self) -> None:
        """Parts let each point of a sweep have its own rate, and still be read as one arm.

        They stay apart if nothing else in the tables would tell two of their cells apart.
        """
        for whole, cells in grouped(self.cells, lambda cell: cell.arm.split(PART)[0]).items():
            points = {
                (cell.strategy, cell.noise, cell.test, *map(cell.asked.get, self.info.axes))
                for cell in cells
            }
            if len(points) == len(cells):
                for cell in cells:
                    cell.arm = whole

    def _name_cells(self) -> None:
        """The shortest names that tell the arms and strategies apart."""
        mixed = {arm for arm, cells in self.arms.items() if len({c.strategy for c in cells}) > 1}
        users = Counter(
            strategy for _, strategy in {(c.arm, c.strategy) for c in self.cells if c.arm in mixed}
        )
        shared = {c.arm for c in self.cells if users[c.strategy] > 1}
        for cell in self.cells:
            strategy = self.method_name(cell)
            if strategy == "pooled-logistic" and self.kinds == ["number"]:
                strategy = "pooled-linear"
            if cell.arm and cell.arm not in mixed:
                cell.name = cell.arm
            elif cell.arm and (cell.arm in shared or strategy in self.arms):
                cell.name = f"{cell.arm}: {strategy}"
            else:
                cell.name = strategy

    def _set_factors(self) -> list[str]:
        """The axes, and whatever else makes two cells answer different questions."""
        swept = [axis for axis in self.axes if axis not in (*NOISE_SETTINGS, "holdout")]
        data = [name for name in ("sites", "heterogeneity") if name not in swept]
        by_sites = grouped(self.cells, lambda cell: cell.typical.get("sites")).values()
        if "schema" not in swept and any(len({c.outcome for c in own}) > 1 for own in by_sites):
            data.append("schema")
        for cell in self.cells:
            cell.factors = (
                {"noise": cell.noise}
                | {axis: cell.asked[axis] for axis in swept}
                | {name: cell.typical.get(name) for name in data}
                | {"test": cell.test, "rows": cell.rows}
            )
        for same in grouped(self.baselines, lambda cell: cell.name).values():
            # A baseline that ran at one count or size is the reference at every other.
            for name in {"clients", *SIZES} & {*swept}:
                if len({cell.asked[name] for cell in same}) == 1:
                    for cell in same:
                        cell.factors[name] = None
        varying = [
            name
            for name in ("noise", *swept, *data, "test", "rows")
            if len(distinct(cell.factors[name] for cell in self.cells)) > 1
        ]
        for cell in self.cells:
            cell.factors = {name: cell.factors[name] for name in varying}
        for cells in grouped(self.cells, lambda cell: cell.name).values():
            telling = [name for name in varying if len({cell.factors[name] for cell in cells}) > 1]
            for cell in cells:
                cell.variant = levels({name: cell.factors[name] for name in telling})
        return varying
