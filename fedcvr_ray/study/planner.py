"""Turns resolved settings into a run: its data, its identity, its privacy key and its guarantee."""

import hashlib
import json
from dataclasses import replace
from typing import Any, NamedTuple

from fedcvr_ray.datasets.clients.layout import Layout, plan_layout
from fedcvr_ray.datasets.loading import load_dataset
from fedcvr_ray.datasets.sites import Dataset
from fedcvr_ray.errors import InputError
from fedcvr_ray.federation.run import Run
from fedcvr_ray.privacy.planning import plan_privacy
from fedcvr_ray.settings import Settings
from fedcvr_ray.streams import derive_key
from fedcvr_ray.study.sources import Sources
from fedcvr_ray.training.model import Model, build_model

RESULTS_VERSION = 2
"""Raise this whenever a change to the code alters results, so that stored runs are made again."""


class Identity(NamedTuple):
    """A run as far as is needed to look for it in the store, which takes no accounting."""

    run_id: str
    settings: Settings
    validating: bool
    layout: Layout
    key: bytes


class Planner:
    """Plans the runs of one study, and reads each of its data sets once."""

    def __init__(self, sources: Sources, secret: bytes) -> None:
        self.sources, self.secret = sources, secret
        self._datasets: dict[tuple[Any, ...], Dataset] = {}
        self._models: dict[tuple[Any, ...], Model] = {}

    @property
    def datasets(self) -> list[Dataset]:
        """Those read so far."""
        return list(self._datasets.values())

    def dataset(self, settings: Settings) -> Dataset:
        key = (settings.sites, settings.schema, settings.site_column, settings.heterogeneity)
        if key not in self._datasets:
            sites = self.sources.source("sites", settings.sites)
            schema = self.sources.source("schema", settings.schema)
            self._datasets[key] = load_dataset(sites, schema, *key[2:])
        return self._datasets[key]

    def site_names(self, settings: Settings) -> list[str]:
        return [site.name for site in self.dataset(settings).sites]

    def identify(self, settings: Settings, validating: bool = False) -> Identity:
        dataset = self.dataset(settings)
        layout = plan_layout(dataset, settings, validating)
        benchmark = dataset.public if settings.benchmark_data is None else settings.benchmark_data
        settings = replace(settings, clients=layout.clients, benchmark_data=benchmark)
        determining = settings.flat() | {
            "sites": dataset.digest,
            "schema": None,
            "site_column": None,
            "model": self._digest("model", settings.model),
            "strategy": self._digest("strategy", settings.strategy),
            "search_metric": None,
            "report_metric": None,
            "validation_share": settings.validation_share if validating else None,
        }
        # Nulls are left out, so that a new optional setting leaves stored runs' ids as they are.
        present = {name: value for name, value in determining.items() if value is not None}
        description = json.dumps([RESULTS_VERSION, present], sort_keys=True)
        if benchmark or settings.sigma == 0:
            key = derive_key("public privacy key", settings.seed)
        else:
            key = derive_key(self.secret, description)
        run_id = hashlib.sha256(description.encode() + derive_key(key, "run id")).hexdigest()[:16]
        return Identity(run_id, settings, validating, layout, key)

    def plan(self, identity: Identity) -> Run:
        run_id, settings, validating, layout, key = identity
        dataset, strategy = self.dataset(settings), self.sources.strategy(settings.strategy)
        model = self._model(settings, len(dataset.feature_names))
        if strategy:
            strategy.try_out(settings, model.trainable)
        mechanism, guarantee = plan_privacy(
            settings,
            layout.sizes,
            key,
            scaling_is_public=dataset.scaling_is_public,
            control_variates=bool(strategy and strategy.control_variates),
            whole_sites=layout.clients == len(layout.sites),
            real_rows=sum(layout.site_rows),
        )
        if settings.measure_snr and (
            settings.mechanism == "record" or mechanism.noises_each_client
        ):
            raise InputError(
                "measure_snr needs the un-noised mean update, which does not exist under record "
                "or with control variates. Use local or central, and no scaffold."
            )
        return Run(
            run_id, settings, validating, dataset.digest, layout, model, strategy, mechanism,
            guarantee,
        )  # fmt: skip

    def _digest(self, name: str, label: str) -> str:
        code = self.sources.code(name, label)
        return code.digest if code else label

    def _model(self, settings: Settings, features: int) -> Model:
        # Checking a user's module takes a trial step, so it is done once for all seeds.
        key = (features, repr(replace(settings, seed=0, split_seed=0)))
        if key not in self._models:
            code = self.sources.code("model", settings.model)
            self._models[key] = build_model(settings, features, code)
        return self._models[key]
