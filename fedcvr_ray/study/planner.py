"""Turns resolved settings into a run: its data, its identity, its privacy key and its guarantee."""

import hashlib
import json
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from fedcvr_ray.algorithm.run import Run
from fedcvr_ray.arrays import Doubles, Integers
from fedcvr_ray.datasets import members
from fedcvr_ray.datasets.clients.layout import Layout, plan_layout
from fedcvr_ray.datasets.loading import load_dataset
from fedcvr_ray.datasets.reading.named import NO_COLUMNS, Named
from fedcvr_ray.datasets.sites import Dataset
from fedcvr_ray.errors import InputError, suggestion
from fedcvr_ray.privacy.conditions import DataFacts
from fedcvr_ray.privacy.mechanisms.base import INPUT_BOUND, Mechanism, Private, fixed_clip
from fedcvr_ray.privacy.planning import (
    mechanism_class,
    participation,
    plan_privacy,
    public_key,
    update_noise,
)
from fedcvr_ray.settings import Settings, is_linear_model, score_column
from fedcvr_ray.strategies.aggregators import MOST_FOR_KRUM
from fedcvr_ray.strategies.choice import StrategyChoice
from fedcvr_ray.strategies.rates import RateFacts, rate_rule
from fedcvr_ray.strategies.recipes import equals_fedavg
from fedcvr_ray.strategies.traits import Traits, Use
from fedcvr_ray.streams import derive_key
from fedcvr_ray.study.resolver import LONE_LEARNER, unused_settings
from fedcvr_ray.study.site_budgets import site_budgets
from fedcvr_ray.study.sources import Sources
from fedcvr_ray.study.trained import model_name
from fedcvr_ray.tasks.base import NEEDS_CLASSES, Task
from fedcvr_ray.tasks.kinds import task_of
from fedcvr_ray.training.model import LocalPlan, Model, build_model
from fedcvr_ray.version import RESULTS_VERSION

Made = TypeVar("Made")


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

    def __init__(self, sources: Sources, secret: bytes, named: Named = NO_COLUMNS) -> None:
        self.sources, self.secret, self.named = sources, secret, named
        self._datasets: dict[tuple[Any, ...], Dataset] = {}
        self._made: dict[tuple[Any, ...], Any] = {}
        self.warnings: list[str] = []
        self.notes: list[str] = []

    @property
    def datasets(self) -> list[Dataset]:
        """Those read so far."""
        return list(self._datasets.values())

    def dataset(self, settings: Settings) -> Dataset:
        key = (settings.sites, settings.schema, settings.site_column, settings.heterogeneity)
        if key not in self._datasets:
            sites = self.sources.source("sites", settings.sites)
            schema = self.sources.source("schema", settings.schema)
            self._datasets[key] = load_dataset(sites, schema, *key[2:], self.named)
        return self._datasets[key]

    def folds(self, settings: Settings) -> list[str]:
        return members.folds(self.dataset(settings), settings)

    def identify(self, settings: Settings, validating: bool = False) -> Identity:
        dataset = self.dataset(settings)
        self.task(settings).check(settings)
        settings = members.with_members(dataset, settings)
        if column := score_column(settings.strategy):
            found = self._once(
                (id(dataset), column), lambda: members.score_warnings(dataset, column)
            )
            self.warnings += [line for line in found if line not in self.warnings]
        layout = plan_layout(dataset, settings, validating)
        benchmark = dataset.public if settings.benchmark_data is None else settings.benchmark_data
        settings = replace(self._completed(settings, layout), benchmark_data=benchmark)
        settings = asked = replace(settings, score_clients=self._scores_clients(settings, layout))
        if _repeats_fedavg(settings, layout):
            settings = replace(settings, strategy="fedavg", mu=None)
        determining = settings.flat() | {
            "sites": dataset.digest,
            "schema": None,
            "site_column": None,
            "model": self._model(settings).digest,
            "strategy": self._strategy_digest(settings, layout),
            "search_metric": None,
            "report_metric": None,
            "margin": None,
            "named columns": members.named_digest(dataset, settings),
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

    def completed(self, settings: Settings) -> Settings:
        """With the defaults that follow from the data's size."""
        dataset = self.dataset(settings)
        settings = members.with_members(dataset, settings)
        return self._completed(settings, plan_layout(dataset, settings, False))

    def _completed(self, settings: Settings, layout: Layout) -> Settings:
        settings = replace(settings, clients=layout.clients)
        strategy, kind = self.sources.strategy(settings.strategy), mechanism_class(settings)
        if strategy is None and kind.by_patient:
            strategy = LONE_LEARNER
        by_rule = strategy is not None and settings.server_lr is None and strategy.has_rate_rule
        if settings.clip != "auto" and not by_rule:
            return settings
        (sizes, targets), patients = self._learners(settings, layout), layout.site_patients.sum()
        if strategy is LONE_LEARNER:  # One rate serves all, so it is that of an average learner.
            sizes = sizes.mean(keepdims=True).astype(np.int64)
        inputs = len(self.dataset(settings).feature_names) + 1
        steps = float(LocalPlan.from_settings(settings).steps(sizes.max()))
        if settings.clip == "auto" and issubclass(kind, Private):
            settings = replace(settings, clip=_rounded(kind.auto_clip(settings, sizes, steps)))
        if strategy and by_rule and (rule := rate_rule(strategy.definition)):
            weights = self._model(settings).trainable
            # The loss curves by the task's factor times the inputs' norm and their weighted norm.
            norm = math.sqrt(inputs)
            if settings.bound == "inputs":
                norm = min(norm, fixed_clip(settings) if kind.by_patient else INPUT_BOUND)
            curvature = self.task(settings).curvature * max(
                norm * settings.client_lr * steps, 1e-30
            )
            stable = (
                1 / curvature / (1 if weights == inputs or is_linear_model(settings.model) else 2)
            )
            noise = update_noise(settings, sizes, int(patients), targets)
            pull = (settings.mu or 0) * settings.client_lr * steps
            facts = RateFacts(settings.rounds, inputs, weights, noise, stable, pull)
            settings = replace(settings, server_lr=_rounded(rule(facts)))
        return settings

    def plan(self, identity: Identity) -> Run:
        run_id, settings, validating, layout, key, _ = identity
        dataset, traits = self.dataset(settings), self._traits(settings, layout)
        facts = DataFacts(
            whole_sites=layout.clients == len(layout.sites),
            public_schema=dataset.schema.public,
            by_patient=dataset.schema.patient is not None,
            patient_at_two_sites=any(site.also_elsewhere is not None for site in dataset.sites),
            repeating_identifier=dataset.repeating_identifier,
        )
        (sizes, targets), patients = self._learners(settings, layout), layout.site_patients.sum()
        mechanism, guarantee, opening = plan_privacy(
            settings, sizes, key, layout.seed, facts, traits, int(patients), targets
        )
        _check_pairing(settings, traits, mechanism, facts)
        model, task = self._model(settings), self.task(settings)
        return Run(
            run_id=run_id,
            settings=settings,
            validating=validating,
            data_digest=dataset.digest,
            unlabelled=dataset.unlabelled,
            layout=layout,
            task=task,
            model=self._once((model, layout.seed), lambda: model.prepared_for(layout.seed)),
            strategy=self._strategy(settings),
            traits=traits,
            plan=replace(self._local_plan(settings), seed=layout.seed),
            mechanism=mechanism,
            opening=opening,
            guarantee=guarantee,
            unused=frozenset(
                unused_settings(settings.flat()) | (NEEDS_CLASSES.keys() - {*task.allowed})
            ),
        )

    def task(self, settings: Settings) -> Task:
        return task_of(self.dataset(settings).schema.label)

    def final_model(self, settings: Settings) -> Model:
        """The model that the run's stored weights belong to."""
        return self._model(replace(settings, model=model_name(settings)))

    def _scores_clients(self, settings: Settings, layout: Layout) -> bool | None:
        """None where it is off. A site that is one client has its score in the table of sites."""
        if layout.clients == len(layout.sites):
            return None
        if settings.score_clients is None and not settings.rows_per_client:
            strategy = self.sources.strategy(settings.strategy)
            personal = strategy is not None and strategy.keeps_personal_models(settings)
            return settings.partition != "iid" or personal or None
        return settings.score_clients or None

    def _learners(self, settings: Settings, layout: Layout) -> tuple[Integers, Doubles | None]:
        """The patients of each client that trains, and its own ε if some sites have one."""
        targets = self._targets(settings, layout)
        if settings.strategy != "pooled":
            return layout.sizes, targets
        # Pooled rows share one noise, which must meet the strictest site's ε.
        return layout.sizes.sum(keepdims=True), None if targets is None else targets.min()[None]

    def _targets(self, settings: Settings, layout: Layout) -> Doubles | None:
        """Each client's ε, if some sites have their own."""
        target = settings.epsilon or settings.epsilon_patient
        if not (settings.site_epsilon and target):
            return None
        budgets = site_budgets(settings.site_epsilon)
        names = [site.name for site in self.dataset(settings).sites]
        if unknown := sorted(budgets.keys() - set(names)):
            hint = suggestion(unknown[0], names) or f" Sites have names such as {names[0]}."
            raise InputError(f"site_epsilon names {unknown[0]!r}, which is not a site.{hint}")
        by_site = [budgets.get(site, target) for site in layout.sites]
        return np.repeat(by_site, np.diff(layout.bounds))

    def _strategy(self, settings: Settings) -> StrategyChoice | None:
        strategy = self.sources.strategy(settings.strategy)
        return strategy and strategy.with_aggregator(settings)

    def _strategy_digest(self, settings: Settings, layout: Layout) -> str:
        """A user's code may read other files, so what it does counts as well as its text."""
        code = self.sources.code("strategy", settings.strategy)
        if code is None:
            return settings.strategy
        table = self._local_plan(settings).loss_table
        loss = "" if table is None else f"{abs(table[:, 1000:-1000]).sum(dtype=float):.5e}"
        return code.digest + self._traits(settings, layout).behaviour + loss

    def _once(self, key: tuple[Any, ...], make: Callable[[], Made]) -> Made:
        """Checking a user's code takes a trial, which serves all the runs that share `key`."""
        if key not in self._made:
            self._made[key] = make()
        made: Made = self._made[key]
        return made

    def _model(self, settings: Settings) -> Model:
        features, kind = len(self.dataset(settings).feature_names), mechanism_class(settings)
        code, objective = self.sources.code("model", settings.model), self.task(settings).objective
        model = self._once(
            (
                features,
                objective,
                kind,
                settings.model,
                settings.init,
                *settings.model_settings.items(),
            ),
            lambda: build_model(settings, features, code, kind.by_patient, objective),
        )
        if model.note and model.note not in self.notes:
            self.notes.append(model.note)
        return model

    def _traits(self, settings: Settings, layout: Layout) -> Traits:
        if (strategy := self._strategy(settings)) is None:
            return Traits()
        model, cohort = self._model(settings), participation(settings, layout.clients)
        shape = model.size, model.trainable, math.ceil(cohort * layout.clients)
        training = settings.client_optimizer, settings.client_lr
        rule = settings.aggregator, settings.tolerated
        if settings.aggregator == "krum" and shape[2] > MOST_FOR_KRUM:
            raise InputError(
                f"aggregator = krum compares every two updates, and a round has {shape[2]:,}. Set "
                f"clients_per_round to at most {MOST_FOR_KRUM:,}, or use median or trimmed-mean."
            )
        traits, warnings = self._once(
            ("traits", strategy.label, *strategy.values(settings).items(), training, rule, shape),
            lambda: strategy.inspect(settings, *shape),
        )
        self.warnings += [line for line in warnings if line not in self.warnings]
        return traits

    def _local_plan(self, settings: Settings) -> LocalPlan:
        strategy, task = self.sources.strategy(settings.strategy), self.task(settings)
        if strategy is None or self.sources.code("strategy", settings.strategy) is None:
            return task.plan(settings, None)

        def with_own_loss() -> LocalPlan:
            built = strategy.build(settings)
            return task.plan(
                settings, partial(built.call, "loss") if "loss" in built.hooks else None
            )

        plain = LocalPlan.from_settings(replace(settings, seed=0))
        return self._once(
            (plain, task, strategy.label, *strategy.values(settings).items()), with_own_loss
        )


def _rounded(value: float) -> float:
    return float(f"{value:.3g}")


def _check_pairing(
    settings: Settings, traits: Traits, mechanism: Mechanism, facts: DataFacts
) -> None:
    if settings.measure_snr and (
        mechanism.by_patient or mechanism.noises_messages or Use.SINGLE_UPDATES in traits.uses
    ):
        raise InputError(
            f"measure_snr needs the mean update before its noise, which {settings.strategy} never "
            f"has under mechanism = {settings.mechanism}. Use local or central, with a strategy "
            "that reads only the mean."
        )
    if Use.PERSONAL in traits.uses and settings.finetune_epochs:
        raise InputError(
            f"{settings.strategy} keeps a personal model for each client, so there is no one "
            "model to fine-tune. Leave finetune_epochs out."
        )
    made_up = settings.rows_per_client and not facts.whole_sites
    if made_up and (settings.score_clients or Use.PERSONAL in traits.uses):
        what = "score_clients" if settings.score_clients else f"{settings.strategy}'s own models"
        raise InputError(
            f"Synthetic clients have no test rows for {what}. Leave rows_per_client out."
        )


def _repeats_fedavg(settings: Settings, layout: Layout) -> bool:
    kind = mechanism_class(settings)
    if settings.sampling_rate is not None:
        one_batch = settings.sampling_rate == 1
    else:
        known_sizes = kind.by_patient or layout.training_rows == layout.training_patients
        one_batch = known_sizes and not settings.resample
        one_batch = one_batch and layout.sizes.max() <= settings.batch_size
    steps = settings.local_steps or (settings.local_epochs if one_batch else None)
    return equals_fedavg(
        settings.strategy,
        one_step=steps == 1,
        equal_steps=steps == 1 or (steps is not None and not settings.stragglers),
        plain_mean_of_all=participation(settings, layout.clients) == 1
        and not settings.client_dropout
        and settings.aggregator == "mean"
        and settings.attack != "sign-flip"
        and settings.client_optimizer == "sgd"
        and (
            not issubclass(kind, Private) or (kind.by_patient and Use.CLIENT_STATE in kind.allowed)
        ),
    )
