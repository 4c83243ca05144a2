"""The loaded data: plain arrays, which Ray's object store shares between actors without copies."""

import hashlib
from dataclasses import dataclass, field
from functools import cached_property

from fedcvr_ray.arrays import Floats, Integers
from fedcvr_ray.datasets.scaling import fixed_scaler
from fedcvr_ray.datasets.schema import Schema


@dataclass(frozen=True, eq=False)
class Site:
    """One institution's rows. The arrays may be read-only."""

    name: str
    values: Floats = field(repr=False)
    """The schema's `columns` as read, with NaN for gaps."""
    features: Floats = field(repr=False)
    """The model's inputs under `fixed` preprocessing."""
    labels: Floats = field(repr=False)
    absent: tuple[str, ...] = ()
    ignored: tuple[str, ...] = ()
    like_flamby: bool = False
    """Split and standardised as in FLamby's benchmark, whatever the settings say."""
    patients: Integers | None = field(default=None, repr=False)
    """Each row's patient, as the rank of their identifier among all of the data set's.

    None if the schema names no `patient`, so that each row is a person.
    """


def make_site(
    name: str,
    values: Floats,
    labels: Floats,
    schema: Schema,
    absent: tuple[str, ...] = (),
    ignored: tuple[str, ...] = (),
) -> Site:
    return Site(name, values, fixed_scaler(schema).apply(values), labels, absent, ignored)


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

    @property
    def feature_names(self) -> list[str]:
        return [one.name for one in self.schema.inputs]

    @property
    def scaling_is_public(self) -> bool:
        return self.schema.public and not any(site.like_flamby for site in self.sites)

    @cached_property
    def digest(self) -> str:
        """A hash of the schema and of each site's name and rows, however they were saved."""
        digest = hashlib.sha256(repr(self.schema).encode())
        for site in self.sites:
            digest.update(repr((site.name, site.values.shape, site.like_flamby)).encode())
            digest.update(site.values.ravel().data)
            digest.update(site.labels.ravel().data)
        return digest.hexdigest()
