"""A study's results as DataFrames. docs/results.md describes the columns."""

from dataclasses import dataclass, field

import pandas as pd

from fedcvr_ray.results.manifest import StudyInfo


@dataclass(frozen=True)
class Tables:
    """Every table of a study. A table with nothing to hold is empty."""

    info: StudyInfo
    runs: pd.DataFrame
    cells: pd.DataFrame
    rounds: pd.DataFrame
    sites: pd.DataFrame
    curves: pd.DataFrame
    subgroups: pd.DataFrame
    importance: pd.DataFrame
    partition: pd.DataFrame
    search: pd.DataFrame
    net_benefit: pd.DataFrame = field(default_factory=pd.DataFrame, kw_only=True)
    confusion: pd.DataFrame = field(default_factory=pd.DataFrame, kw_only=True)
    clients: pd.DataFrame = field(default_factory=pd.DataFrame, kw_only=True)
    study_tables: dict[str, pd.DataFrame] = field(default_factory=dict, kw_only=True)
    """The tables that belong to no single run. They are made last, with the rows at hand."""

    def study_table(self, name: str) -> pd.DataFrame:
        return self.study_tables.get(name, pd.DataFrame())

    @property
    def gains(self) -> pd.DataFrame:
        """The gain from joining, for each site and each band of sizes."""
        return self.study_table("gains")

    @property
    def cohort(self) -> pd.DataFrame:
        """Counts and means that describe the patients."""
        return self.study_table("cohort")

    @property
    def coefficients(self) -> pd.DataFrame:
        """The equation of each cell's first logistic model."""
        return self.study_table("coefficients")
