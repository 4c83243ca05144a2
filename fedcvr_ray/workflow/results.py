"""What `run`, `sweep` and `load` return."""

from contextlib import suppress
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path

import pandas as pd

from fedcvr_ray.errors import FedCVRError
from fedcvr_ray.results.folder import STATISTICS, locked, read_or_rebuild_tables, write_tables
from fedcvr_ray.results.tables import Tables


@dataclass(frozen=True, repr=False, eq=False)
class Results(Tables):
    """A study's tables as DataFrames: `results.runs` or `results["runs"]`."""

    @classmethod
    def of(cls, tables: Tables) -> "Results":
        return cls(**{each.name: getattr(tables, each.name) for each in fields(tables)})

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

    def keys(self) -> list[str]:
        return [each.name for each in fields(self) if each.name != "info"] + list(STATISTICS)

    def __getitem__(self, name: str) -> pd.DataFrame:
        if name not in self.keys():
            raise KeyError(f"There is no table called {name!r}. These exist: {self.keys()}")
        return getattr(self, name)

    def __repr__(self) -> str:
        return f"Results({len(self.runs)} runs; tables: {', '.join(self.keys())})"


def read_and_mend(folder: Path) -> Results:
    """A folder's results. Damaged tables are written again, unless it is busy or read-only."""
    tables, damaged = read_or_rebuild_tables(folder)
    results = Results.of(tables)
    if damaged:
        frames = {name: results[name] for name in damaged}
        with suppress(FedCVRError), locked(folder):
            write_tables(folder, frames)
    return results
