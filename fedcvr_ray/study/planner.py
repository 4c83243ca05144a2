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
from fedcvr_ray.privacy.conditions import DataFacts
from fedcvr_ray.privacy.planning import plan_privacy, public_key
from fedcvr_ray.settings import Settings
from fedcvr_ray.strategies.recipes import equals_fedavg
from fedcvr_ray.streams import derive_key
from fedcvr_ray.study.sources import Sources
from fedcvr_ray.training.model import Model, build_model
from fedcvr_ray.version import RESULTS_VERSION


class Identity(NamedTuple):
    """A run as far as is needed to look for it in the store, which takes no accounting."""

    run_id: str
    settings: Settings
    validating: bool
    layout: Layout
    key: bytes
    asked: Settings
    """`settings`, unless they name a strategy whose run is FedAvg's own."""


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
        asked = settings
        if _repeats_fedavg(settings, layout):
            settings = replace(settings, strategy="fedavg", mu=None)
        determining = settings.flat() | {
            "sites": dataset.digest,
            "schema": None,
            "site_column": None,
            "model": self._model(settings, len(dataset.feature_names)).digest,
            "strategy": self._digest("strategy", settings.strategy),
            "search_metric": None,
            "report_metric": None,
            "validation_share": settings.validation_share if validating else None,
        }
        # Nulls are left out, so that a new optional setting leaves stored runs' ids as they are.
        present = {name: value for name, value in determining.items() if value is not None}
        description = json.dumps([RESULTS_VERSION, present], sort_keys=True)
        if benchmark or settings.sigma == 0:
            key = public_key(layout.seed)
        else:
            key = derive_key(self.secret, description)
        run_id = hashlib.sha256(description.encode() + derive_key(key, "run id")).hexdigest()[:16]
        return Identity(run_id, settings, validating, layout, key, asked)

    def plan(self, identity: Identity) -> Run:
        run_id, settings, validating, layout, key, _ = identity
        dataset, strategy = self.dataset(settings), self.sources.strategy(settings.strategy)
        model = self._model(settings, len(dataset.feature_names))
        if strategy:
            strategy.try_out(settings, model.trainable)
        mechanism, guarantee = plan_privacy(
            settings,
            layout.sizes,
            key,
            layout.seed,
            DataFacts(
                whole_sites=layout.clients == len(layout.sites),
                public_schema=dataset.schema.public,
                by_patient=dataset.schema.patient is not None,
                patient_at_two_sites=any(site.also_elsewhere is not None for site in dataset.sites),
                repeating_identifier=dataset.repeating_identifier,
            ),
            control_variates=bool(strategy and strategy.control_variates),
            real_patients=int(layout.site_patients.sum()),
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
        # Checking a user's module takes a trial step, so it is done once for all runs like this.
        key = (features, settings.model, settings.init, settings.clip and settings.mechanism)
        if key not in self._models:
            code = self.sources.code("model", settings.model)
            self._models[key] = build_model(settings, features, code)
        return self._models[key]


def _repeats_fedavg(settings: Settings, layout: Layout) -> bool:
    by_row = settings.clip is not None and settings.mechanism == "record"
    if by_row and settings.sampling_rate is not None:
        one_batch = settings.sampling_rate == 1
    else:
        known_sizes = by_row or (layout.training_rows == layout.training_patients)
        one_batch = known_sizes and not settings.resample
        one_batch = one_batch and layout.sizes.max() <= settings.batch_size
    cohort = settings.clients_per_round or layout.clients * (settings.participation or 1)
    return equals_fedavg(
        settings.strategy,
        one_step=settings.local_steps == 1 or (settings.local_epochs == 1 and bool(one_batch)),
        plain_mean_of_all=cohort >= layout.clients
        and not settings.client_dropout
        and (by_row or settings.clip is None),
    )
