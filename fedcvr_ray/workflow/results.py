"""What `run`, `sweep` and `load` return."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from fedcvr_ray.errors import FedCVRError, InputError
from fedcvr_ray.export.prediction import RiskModel
from fedcvr_ray.results.folder import ALL_TABLES, locked, read_or_rebuild_tables, write_tables
from fedcvr_ray.results.tables import Tables
from fedcvr_ray.workflow.origin import Origin

if TYPE_CHECKING:
    from fedcvr_ray.analysis.report import Report


@dataclass(frozen=True, repr=False, eq=False)
class Results(Tables):
    """A study's tables as DataFrames: `results.runs` or `results["runs"]`."""

    _origin: Origin

    @classmethod
    def of(cls, tables: Tables, origin: Origin) -> "Results":
        return cls(**{f.name: getattr(tables, f.name) for f in fields(Tables)}, _origin=origin)

    def study_table(self, name: str) -> pd.DataFrame:
        """It is made when it is first asked for, if the rows are at hand."""
        if name not in self.study_tables:
            self.study_tables[name] = self._origin.study_table(name)
        return self.study_tables[name]

    def as_stored(self) -> "Results":
        """The same results, without the tables that would first have to be made from the rows."""
        return replace(self, study_tables=dict(self.study_tables), _origin=Origin())

    @cached_property
    def summary(self) -> pd.DataFrame:
        """Means and 95% intervals over each cell's replicates."""
        from fedcvr_ray.analysis.statistics import summary

        return summary(self)

    @cached_property
    def comparisons(self) -> pd.DataFrame:
        """The study's paired tests."""
        from fedcvr_ray.analysis.evidence.comparisons import comparisons

        return comparisons(self)

    def model(self, run_id: str | None = None, module: Any = None) -> RiskModel:
        """A run's model, to `predict` with or to `save`.

        After `load`, a torch module of your own is given again as `module`.
        """
        return self._origin.model(self._whole_id(run_id), module)

    def predictions(self, run_id: str | None = None) -> pd.DataFrame:
        """The label and risk of each of a run's test rows. They are never stored."""
        return self._origin.predictions(self._whole_id(run_id))

    def report(
        self,
        metric: str | None = None,
        width: float | None = None,
        names: Mapping[str, str] | None = None,
    ) -> "Report":
        """The report, to show in a notebook or to `save`. It takes `fedcvr report`'s options."""
        from fedcvr_ray.analysis.report import make_report

        return make_report([self], metric, width, names)

    def _whole_id(self, prefix: str | None) -> str:
        found = {each for each in self.runs["run_id"] if each.startswith(str(prefix or ""))}
        if len(found) != 1:
            which = f" whose id starts with {prefix!r}" if prefix else ""
            raise InputError(
                f"These results have {len(found) or 'no'} runs{which}. "
                "Name one, from the run_id column of `runs`."
            )
        return str(found.pop())

    def keys(self) -> list[str]:
        return list(ALL_TABLES)

    def __getitem__(self, name: str) -> pd.DataFrame:
        if name not in self.keys():
            raise KeyError(f"There is no table called {name!r}. These exist: {self.keys()}")
        return getattr(self, name)

    def __repr__(self) -> str:
        return f"Results({len(self.runs)} runs; tables: {', '.join(self.keys())})"


def read_and_mend(folder: Path) -> Results:
    """A folder's results. Damaged tables are written again, unless it is busy or read-only."""
    tables, damaged = read_or_rebuild_tables(folder)
    results = Results.of(tables, Origin(folder))
    if damaged:
        frames = {name: results[name] for name in damaged}
        with suppress(FedCVRError), locked(folder):
            write_tables(folder, frames)
    return results
