"""What a run stores beside its weights, so that its model can be used without the study's files."""

import hashlib
from dataclasses import dataclass, fields
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fedcvr_ray.arrays import Doubles, Floats, Integers, Table
from fedcvr_ray.datasets.held_out import scaling_rows, site_scaler
from fedcvr_ray.datasets.reading.schema_file import parse_schema
from fedcvr_ray.datasets.scaling import Preprocessing, measurements
from fedcvr_ray.datasets.schema import Feature, Schema, schema_text
from fedcvr_ray.datasets.sites import Dataset, Site
from fedcvr_ray.evaluation.wald import wald_errors
from fedcvr_ray.results.packing import Packed
from fedcvr_ray.settings import Settings, is_built_in_model, is_linear_model
from fedcvr_ray.tasks.kinds import task_of
from fedcvr_ray.training.model import Model, build_model

_STATE = "state/"


class People(NamedTuple):
    """How many people in the whole data set have each thing that a schema names."""

    by_label: list[int]
    """Those with a negative row, and those with a positive one; or those of each class."""
    by_feature: dict[str, int]
    """Those with any value."""
    by_code: dict[str, list[int]]
    """In the order of the feature's `levels`."""


@dataclass(frozen=True)
class DataDescription:
    schema_text: str
    sites: list[str]
    credits: list[str]
    people: People | None
    """None for benchmark data, of which nothing is withheld."""

    @cached_property
    def schema(self) -> Schema:
        return parse_schema(self.schema_text, "the run's schema")


class SiteScalers(NamedTuple):
    """Each site's own statistics, and how many people they rest on. A row is a site."""

    fill: Doubles
    centre: Doubles
    scale: Doubles
    people: Integers
    people_by_feature: Integers
    """Those with a value or, if fewer, those whom the feature's mean would count."""


class Network(NamedTuple):
    state: Table
    """The torch state dict."""
    probe: Doubles


@dataclass(frozen=True)
class TrainedModel:
    name: str
    """`logistic`, `mlp-W-W...`, or the label of a user's module."""
    settings: dict[str, Any]
    """The arguments of a user's module, beside the number of inputs."""
    data: DataDescription
    scalers: SiteScalers | None
    """None if the schema's constants scale every site."""
    module: Network | None
    """A user's module as trained. Only its code could work this out from the flat weights."""
    errors: Doubles | None = None
    """The standard error of each weight, where Wald's intervals are valid."""

    def network(self, weights: Floats) -> Network:
        if self.module:
            return self.module
        inputs, task = len(self.data.schema.inputs), task_of(self.data.schema.label)
        model = build_model(Settings(model=self.name), inputs, objective=task.objective)
        return _network(model, weights, inputs)

    def packed(self) -> Packed:
        arrays: Table = self.scalers._asdict() if self.scalers else {}
        if self.module:
            arrays["probe"] = self.module.probe
            arrays |= {_STATE + name: tensor for name, tensor in self.module.state.items()}
        if self.errors is not None:
            arrays["errors"] = self.errors
        data = {each.name: getattr(self.data, each.name) for each in fields(self.data)}
        return Packed({"name": self.name, "settings": self.settings, "data": data}, arrays)

    @classmethod
    def unpack(cls, packed: Packed) -> "TrainedModel":
        header, arrays = packed
        people = header["data"]["people"]
        data = DataDescription(**header["data"] | {"people": people and People(*people)})
        scalers = module = None
        if "fill" in arrays:
            scalers = SiteScalers(*(arrays[name] for name in SiteScalers._fields))
        if "probe" in arrays:
            state = {k.removeprefix(_STATE): v for k, v in arrays.items() if k.startswith(_STATE)}
            module = Network(state, arrays["probe"])
        return cls(header["name"], header["settings"], data, scalers, module, arrays.get("errors"))


class Describer:
    """Describes the runs of a study. Runs with the same rows share the work of reading them."""

    def __init__(self) -> None:
        self._data: dict[tuple[Any, ...], DataDescription] = {}
        self._scalers: dict[tuple[Any, ...], SiteScalers] = {}

    def describe(
        self, dataset: Dataset, settings: Settings, model: Model, weights: Floats
    ) -> TrainedModel:
        name, inputs = model_name(settings), len(dataset.feature_names)
        by_site = settings.preprocessing != "fixed"
        key = (dataset.digest, by_site, settings.benchmark_data)
        if key not in self._data:
            preprocessing: Preprocessing = "site" if by_site else "fixed"
            self._data[key] = DataDescription(
                schema_text(dataset.schema),
                [site.name for site in dataset.sites],
                dataset.credits,
                None if settings.benchmark_data else _people_in(dataset, preprocessing),
            )
        scalers = self._site_scalers(dataset, settings) if by_site else None
        module = None if is_built_in_model(name) else _network(model, weights, inputs)
        errors = wald_errors(dataset, settings, weights) if is_linear_model(name) else None
        own = dict(settings.model_settings)
        return TrainedModel(name, own, self._data[key], scalers, module, errors)

    def _site_scalers(self, dataset: Dataset, settings: Settings) -> SiteScalers:
        schema, sites = dataset.schema, dataset.sites
        rows = [scaling_rows(site, settings, False) for site in sites]
        split = hashlib.sha256(np.concatenate([*rows, [len(own) for own in rows]]).data).digest()
        key = (dataset.digest, settings.preprocessing, split)
        if key not in self._scalers:
            parts = []
            for site, own in zip(sites, rows, strict=True):
                scaler, people = site_scaler(site, schema, settings, False), _people(site)[own]
                measured = measurements(site.values[own], schema, "site").T
                counts = [
                    _people_behind(column, feature, people)
                    for column, feature in zip(measured, schema.features.values(), strict=True)
                ]
                parts.append((scaler.fill, scaler.centre, scaler.scale, _count(people), counts))
            self._scalers[key] = SiteScalers(*map(np.array, zip(*parts, strict=True)))
        return self._scalers[key]


def model_name(settings: Settings) -> str:
    """The model that a run's weights belong to."""
    return "logistic" if settings.strategy == "pooled-logistic" else settings.model


def probe_logits(model: Model, weights: Floats, inputs: int) -> Doubles:
    """The logits of a few fixed rows that are nobody's."""
    rows = np.sin(np.arange(8 * inputs) ** 2).reshape(8, inputs).astype(np.float32)
    return model.logits(weights[None], rows)[0].astype(np.float64).ravel()


def _network(model: Model, weights: Floats, inputs: int) -> Network:
    return Network(model.state_dict(weights), probe_logits(model, weights, inputs))


def _people(site: Site, first: int = 0) -> Integers:
    """A number for each row's person. Without patients, the rows count up from `first`."""
    return first + np.arange(len(site.labels)) if site.patients is None else site.patients


def _count(people: Integers) -> int:
    return int(np.count_nonzero(np.bincount(people)))


def _people_behind(values: Floats, feature: Feature, people: Integers) -> int:
    """The smallest group that a feature's statistics count.

    The mean of a code's input is the share who have it, and so is that of a mostly equal number.
    """
    known = ~np.isnan(values)
    groups = [known]
    if feature.codes:
        groups += [values == level for level in np.unique(values[known])]
    elif known.any():
        groups.append(known & (values != np.median(values[known])))
    return min(filter(None, (_count(people[group]) for group in groups)), default=0)


def _people_in(dataset: Dataset, preprocessing: Preprocessing) -> People:
    schema, sites = dataset.schema, dataset.sites
    firsts = accumulate((len(site.labels) for site in sites), initial=0)
    people = np.concatenate([_people(*pair) for pair in zip(sites, firsts, strict=False)])
    labels = np.concatenate([site.strata for site in sites])
    values = np.concatenate([measurements(site.values, schema, preprocessing) for site in sites])
    strata = range(max(2, len(schema.label.codes)))
    counted = People([_count(people[labels == each]) for each in strata], {}, {})
    for (name, feature), column in zip(schema.features.items(), values.T, strict=True):
        counted.by_feature[name] = _count(people[~np.isnan(column)])
        if feature.codes:
            pairs = pd.DataFrame({"person": people, "code": column})
            one_each = pairs if sites[0].patients is None else pairs.drop_duplicates()
            counts = one_each["code"].value_counts()
            levels = np.array(feature.levels, np.float32)
            counted.by_code[name] = counts.reindex(levels, fill_value=0).tolist()
    return counted
