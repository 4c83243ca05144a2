"""The loaded data: plain arrays, which Ray's object store shares between actors without copies."""

import hashlib
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from fedcvr_ray.arrays import Doubles, Floats, Integers
from fedcvr_ray.datasets.labels import strata
from fedcvr_ray.datasets.roster import Roster
from fedcvr_ray.datasets.scaling import fixed_scaler
from fedcvr_ray.datasets.schema import Schema


@dataclass(frozen=True, eq=False)
class Site:
    """One institution's rows that have a label. The arrays may be read-only."""

    name: str
    values: Floats = field(repr=False)
    """The schema's `columns` as read, with NaN for gaps."""
    features: Floats = field(repr=False)
    """The model's inputs under `fixed` preprocessing."""
    labels: Floats = field(repr=False)
    """See `datasets.labels`."""
    absent: tuple[str, ...] = ()
    ignored: tuple[str, ...] = ()
    patients: Integers | None = field(default=None, repr=False)
    """Each row's patient, as the rank of their identifier among all of the data set's.

    None if the schema names no `patient`, so that each row is a person.
    """
    unlabelled: Integers | None = field(default=None, repr=False)
    """For each row that had no label, its patient, or else its position among all the site's rows.

    This is all that is kept of those rows, so that their people stay on the roster.
    """
    positions: Integers | None = field(default=None, repr=False)
    """Where each row is in the file or DataFrame that it came from, if it came from one."""
    groups: dict[str, str] = field(default_factory=dict)
    """Its value of each column that `holdout_by` names."""
    scores: dict[str, Doubles] = field(default_factory=dict, repr=False)
    """Its rows' values of each column that a `column:NAME` baseline names."""
    tested: dict[str, NDArray[np.bool_]] = field(default_factory=dict, repr=False)
    """By each column that `split_column` names: whether each patient on the roster is tested."""
    number: int = 0
    """Its position in the data set, which keys its split. `Dataset` sets it."""
    also_elsewhere: Integers | None = field(default=None, repr=False)
    """Those of its patients who have rows at another site too, if any. `Dataset` sets it."""
    label_kind: str = "binary"

    @property
    def strata(self) -> Floats:
        return strata(self.label_kind, self.labels)

    @cached_property
    def roster(self) -> Roster:
        return Roster(self.patients, len(self.labels), self.unlabelled)

    def only(self, rows: slice | NDArray[np.bool_]) -> "Site":
        return replace(
            self,
            values=self.values[rows],
            features=self.features[rows],
            labels=self.labels[rows],
            patients=None if self.patients is None else self.patients[rows],
            positions=None if self.positions is None else self.positions[rows],
            scores={name: values[rows] for name, values in self.scores.items()},
        )

    def labelled(self) -> "Site":
        """Sets aside the rows whose label is NaN."""
        gaps = np.isnan(self.labels)
        if not gaps.any():
            return self
        people = np.flatnonzero(gaps) if self.patients is None else self.patients[gaps]
        return replace(self.only(~gaps), unlabelled=people)

    @property
    def unlabelled_rows(self) -> int:
        return 0 if self.unlabelled is None else len(self.unlabelled)


def make_site(
    name: str,
    values: Floats,
    labels: Floats,
    schema: Schema,
    absent: tuple[str, ...] = (),
    ignored: tuple[str, ...] = (),
) -> Site:
    features = fixed_scaler(schema).apply(values)
    return Site(name, values, features, labels, absent, ignored, label_kind=schema.label.kind)


@dataclass(frozen=True, eq=False)
class Dataset:
    schema: Schema
    sites: tuple[Site, ...]
    public: bool = False
    """Whether every row is bundled or synthetic."""
    credits: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    repeating_identifier: str | None = None
    """A column that looks like a patient's identifier and repeats, unexplained by the schema."""
    removed_rows: int = 0
    """Rows without a label that a bundled data set leaves out altogether."""

    def __post_init__(self) -> None:
        rosters = [site.roster.patients for site in self.sites if site.patients is not None]
        sites_of_each = np.bincount(np.concatenate(rosters)) if rosters else np.zeros(0)
        sites = []
        for number, site in enumerate(self.sites):
            own = rosters[number] if rosters else np.zeros(0, np.int64)
            elsewhere = own[sites_of_each[own] > 1]
            sites.append(
                replace(site, number=number, also_elsewhere=elsewhere if len(elsewhere) else None)
            )
        object.__setattr__(self, "sites", tuple(sites))

    @property
    def feature_names(self) -> list[str]:
        return [one.name for one in self.schema.inputs]

    @cached_property
    def unlabelled(self) -> tuple[int, int]:
        """How many rows have no label, and how many people have such a row."""
        parts = [site.unlabelled for site in self.sites if site.unlabelled is not None]
        rows = sum(map(len, parts))
        by_patient = rows and self.schema.patient
        return rows, len(np.unique(np.concatenate(parts))) if by_patient else rows

    @cached_property
    def digest(self) -> str:
        """A hash of the schema and of each site's name and rows, however they were saved."""
        digest = hashlib.sha256(repr((self.schema, self.repeating_identifier)).encode())
        for site in self.sites:
            digest.update(repr((site.name, site.values.shape)).encode())
            digest.update(site.values.ravel().data)
            digest.update(site.labels.ravel().data)
            if site.patients is not None:
                digest.update(site.patients.ravel().data)
            if site.unlabelled is not None:
                digest.update(site.unlabelled.data)
        return digest.hexdigest()
