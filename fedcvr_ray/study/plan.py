"""What a study still needs, given what is stored: first a search's candidates, then its runs."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from itertools import product
from platform import python_version

from fedcvr_ray.algorithm.run import Run
from fedcvr_ray.errors import InputError
from fedcvr_ray.measures import ALL_METRICS
from fedcvr_ray.results.manifest import Entry, Manifest, StudyInfo
from fedcvr_ray.results.store import Store
from fedcvr_ray.settings import Settings, is_baseline, score_column
from fedcvr_ray.study.cells import Cell, Replicate, expand, located
from fedcvr_ray.study.planner import Identity, Planner
from fedcvr_ray.study.resolver import unused_settings
from fedcvr_ray.study.search import Choice, choose, needs_validation
from fedcvr_ray.study.site_budgets import site_budgets
from fedcvr_ray.study.sources import SOURCE_SETTINGS
from fedcvr_ray.study.study import Study
from fedcvr_ray.version import __version__

RECORDED_PACKAGES = ("numpy", "numba", "ray", "torch", "scikit-learn", "dp-accounting")


@dataclass
class Slot:
    """A replicate on its way to a final run."""

    cell: Cell
    replicate: Replicate
    trials: list[Identity]
    """The candidates' runs on validation rows; empty if nothing is chosen."""
    final: Identity
    """Until the choice is made, the middle candidate stands in."""
    choice: Choice | None = None
    entry: Entry | None = None
    """Its line in the manifest, once that can no longer change."""

    @property
    def decided(self) -> bool:
        return self.choice is not None or not self.trials


class StudyPlan:
    """Creating one reads the data and checks every run, but starts nothing."""

    def __init__(self, study: Study, store: Store, secret: bytes) -> None:
        self.study, self.store = study, store
        self.planner = Planner(study.sources, secret, study.named_columns())
        self.expansion = expand(study, self.planner)
        self._planned: dict[str, Run] = {}
        self.slots = [
            self._slot(cell, replicate)
            for cell in self.expansion.cells
            for replicate in cell.replicates.values()
        ]
        self._check_compared_sites()
        self._check_compared_metrics()
        self.decide()
        for slot in self.slots:
            with located(slot.cell.place):
                self._missing([*slot.trials, slot.final])

    def _slot(self, cell: Cell, replicate: Replicate) -> Slot:
        identify, candidates = self.planner.identify, replicate.candidates
        with located(cell.place):
            trials = [identify(each, True) for each in candidates if needs_validation(replicate)]
            return Slot(cell, replicate, trials, identify(candidates[len(candidates) // 2]))

    def _check_compared_sites(self) -> None:
        names = [site.name for dataset in self.planner.datasets for site in dataset.sites]
        for entry in self.study.compare:
            if "site" in entry and entry["site"] not in names:
                raise InputError(
                    f"{self.study.top.place}, [[compare]]: there is no site called "
                    f"{entry['site']!r}. Choose from: {', '.join(dict.fromkeys(names))}."
                )

    def _check_compared_metrics(self) -> None:
        for entry in self.study.compare:
            own = {s.cell.arm: s.final.settings for s in self.slots if s.cell.arm in entry["arms"]}
            for settings, metric in product(
                own.values(), {*entry.get("metrics", ())} & {*ALL_METRICS}
            ):
                self.planner.task(settings).check_metric("[[compare]] metrics", metric)

    def decide(self) -> None:
        """Makes each choice whose candidates are all stored."""
        for slot in self.slots:
            if not slot.decided and all(self.store.has(each.run_id) for each in slot.trials):
                records = [self.store.read(trial.run_id) for trial in slot.trials]
                slot.choice = choose(slot.replicate, records)
                slot.final = self.planner.identify(slot.choice.settings)

    def planned(self, identity: Identity) -> Run:
        if identity.run_id not in self._planned:
            self._planned[identity.run_id] = self.planner.plan(identity)
        return self._planned[identity.run_id]

    def _missing(self, identities: Iterable[Identity]) -> list[Run]:
        unique = {identity.run_id: identity for identity in identities}
        return [self.planned(each) for each in unique.values() if not self.store.has(each.run_id)]

    def missing_candidates(self) -> list[Run]:
        return self._missing(trial for slot in self.slots for trial in slot.trials)

    def missing_runs(self) -> list[Run]:
        return self._missing(slot.final for slot in self.slots if slot.decided)

    def stand_ins(self) -> list[Run]:
        """For each run whose search is not over, one that is like it."""
        waiting = {slot.trials[0].run_id: slot.final for slot in self.slots if not slot.decided}
        return [self.planned(identity) for identity in waiting.values()]

    def warnings(self) -> list[str]:
        """What the user should hear before the runs are made."""
        repeats = [
            f"{slot.final.asked.strategy} with {_local_steps(slot)} is the same as "
            f"{slot.final.settings.strategy}, so their run is made and counted once. "
            "Give several local_epochs to tell them apart."
            for slot in self.slots
            if slot.final.asked != slot.final.settings
        ]
        about_data = [line for each in self.planner.datasets for line in each.warnings]
        return list(dict.fromkeys(about_data + self.planner.warnings + repeats))

    def run_ids(self) -> set[str]:
        """All that the study is known to use, candidates included."""
        finals = {slot.final.run_id for slot in self.slots if slot.decided}
        return finals | {trial.run_id for slot in self.slots for trial in slot.trials}

    def manifest(self) -> Manifest:
        axes, datasets = self.expansion.axes, self.planner.datasets
        info = StudyInfo(
            name=self.study.name,
            axes=axes,
            compare=self.study.compare,
            credits=list(dict.fromkeys(line for each in datasets for line in each.credits)),
            public_data=all(slot.final.settings.benchmark_data for slot in self.slots),
            versions=_versions(),
            command="fedcvr tune study.toml",
            names=self.study.names,
        )
        cells = {
            slot.cell.cell_id: {"cell": slot.cell.cell_id, "arm": slot.cell.arm}
            | {name: _asked(slot, name, self.planner) for name in axes}
            for slot in self.slots
        }
        entries = [entry for slot in self.slots if (entry := slot.entry or self._entry(slot))]
        return Manifest(info, list(cells.values()), entries)

    def _entry(self, slot: Slot) -> Entry | None:
        values = slot.final.asked.flat()
        named = {*SOURCE_SETTINGS, "site_column", "validation_share"}
        named |= {"search_metric", "report_metric", "margin"}
        named |= {
            name for name, value in slot.final.settings.flat().items() if value != values[name]
        }
        labels = {name: values[name] for name in named - unused_settings(values)} | {
            "arm": slot.cell.arm,
            "cell": slot.cell.cell_id,
            "noise_asked": _noise_asked(slot.final.asked),
            "searched": ",".join(slot.choice.searched) if slot.choice else "",
            "search_edge": ",".join(slot.choice.on_edge) if slot.choice else "",
        }
        group, search = slot.cell.title, slot.choice.candidates if slot.choice else []
        if slot.decided:
            slot.entry = Entry(slot.final.run_id, labels, group, search)
            return slot.entry
        # A choice among fewer candidates would be unfair, so the failed one stands for the run.
        failed = (each.run_id for each in slot.trials if self.store.has_failed(each.run_id))
        return next((Entry(run_id, labels, group) for run_id in failed), None)


def _noise_asked(settings: Settings) -> float | None:
    """The σ or ε of the study, which a run's row replaces by what it spent. Of sites', the most."""
    asked = settings.epsilon or settings.epsilon_patient
    return max([asked, *site_budgets(settings.site_epsilon).values()]) if asked else settings.sigma


def _local_steps(slot: Slot) -> str:
    one = (slot.final.asked.local_steps or slot.final.asked.local_epochs) == 1
    return "one local step a round" if one else "as many local steps at each client"


def _asked(slot: Slot, name: str, planner: Planner) -> object:
    value = slot.cell.asked.get(name)
    if name == "clients" and value is None and not is_baseline(slot.final.settings.strategy):
        return slot.final.layout.clients
    if name == "site_count" and value is None and not score_column(slot.final.settings.strategy):
        return len(planner.dataset(slot.final.settings).sites)
    return value


@cache
def _versions() -> dict[str, str]:
    packages = {name: version(name) for name in RECORDED_PACKAGES}
    return {"fedcvr-ray": __version__, "python": python_version()} | packages
