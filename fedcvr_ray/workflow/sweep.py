"""Brings a results folder up to date with a study: checks, runs on Ray, tables, W&B and report."""

import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from fedcvr_ray.algorithm.run import Run
from fedcvr_ray.arrays import Floats
from fedcvr_ray.distributed import environment, leftovers
from fedcvr_ray.distributed.capacity import fit, this_machine
from fedcvr_ray.distributed.connection import caller_has_ray, connected
from fedcvr_ray.errors import FedCVRError, InputError
from fedcvr_ray.results import folder
from fedcvr_ray.results.earlier import keep_outdated, place_for_outdated
from fedcvr_ray.results.packing import Packed, write_atomically
from fedcvr_ray.results.store import Store
from fedcvr_ray.study.plan import StudyPlan
from fedcvr_ray.study.study import Study
from fedcvr_ray.study.trained import Describer
from fedcvr_ray.tracking.content import listings
from fedcvr_ray.tracking.tracker import Tracker, check_wandb
from fedcvr_ray.workflow.in_process import compile_once
from fedcvr_ray.workflow.options import Options
from fedcvr_ray.workflow.origin import Origin
from fedcvr_ray.workflow.progress import Meter
from fedcvr_ray.workflow.results import Results

if TYPE_CHECKING:
    from fedcvr_ray.distributed.driver import StepResult


@dataclass(frozen=True)
class Outcome:
    results: Results
    made: int
    reused: int
    left_out: int
    """Runs in the store that the study, as now asked for, does not use."""
    failed: int


class Sweep:
    """Creating one makes every check that can be made up front, and changes nothing on disk."""

    def __init__(self, study: Study, out: Path, options: Options) -> None:
        self.study, self.out, self.options = study, out, options
        folder.check_usable(out)
        check_wandb(options.wandb, options.project, options.entity)
        self.store, self.secret = Store(out), folder.read_secret(out)
        self.plan = plan = StudyPlan(study, self.store, self.secret)
        self.machine = this_machine(options.cpus, options.oversubscribe)
        self.own_ray = not (options.address or caller_has_ray())
        self.expected = plan.missing_candidates() + plan.stand_ins() + plan.missing_runs()
        datasets = plan.planner.datasets
        if self.expected and self.own_ray:
            features = {each.digest: len(each.feature_names) for each in datasets}
            fit(self.expected, features, self.machine, options.actors)
        for warning in plan.warnings():
            print(f"Warning: {warning}", file=sys.stderr)
        for note in plan.planner.notes:
            print(note, file=sys.stderr)
        if place := place_for_outdated(out):
            print(
                f"{out} was made by another version of fedcvr-ray, whose runs this one does not "
                "repeat exactly (CHANGELOG.md says what changed), so the runs are made again. "
                f"The old results are kept in {place}, which you can load, report and export from.",
                file=sys.stderr,
            )
        self.describer = Describer()
        self.runs: dict[str, Run] = {}
        """The runs that this command has started."""

    def complete(self) -> Outcome:
        options, plan = self.options, self.plan
        with ExitStack() as stack:
            self.scratch = stack.enter_context(leftovers.scratch_folder())
            # What our child processes leave in their temporary folder then goes with ours.
            stack.enter_context(environment.variables({"TMPDIR": str(self.scratch)}))
            ray = stack.enter_context(ExitStack())
            if self.expected and not self.own_ray:
                execute = self._executor(ray)  # A cluster that refuses us must change nothing.
            stack.enter_context(folder.locked(self.out))
            self._begin()
            destination = options.wandb, options.project, options.entity
            self.tracker = stack.enter_context(
                Tracker(self.out, *destination, plan.manifest().info, options.share_diagnostics)
            )
            with ray:
                self._track_stored()
                if self.expected and self.own_ray:
                    compile_once()
                    execute = self._executor(ray)
                if candidates := plan.missing_candidates():
                    execute("Search", candidates)
                if not all(slot.decided for slot in plan.slots):
                    plan.decide()
                    plan.manifest().write(self.out)
                    self._track_stored()
                if runs := plan.missing_runs():
                    execute("Runs", runs)
            results = self._publish()
        used, stored = plan.run_ids(), self.store.run_ids()
        made, reused = used & stored & set(self.runs), used & stored - set(self.runs)
        return Outcome(results, len(made), len(reused), len(stored - used), len(used - stored))

    def _begin(self) -> None:
        keep_outdated(self.out)
        self.store.refresh()
        for path in self.store.set_aside_unreadable():
            print(f"{path} is damaged. The runs that it held are made again.", file=sys.stderr)
        manifest = self.plan.manifest()
        if not (self.out / folder.MANIFEST).exists():
            manifest.write(self.out)  # First, since it is what marks the folder as ours.
        if not manifest.info.public_data:
            folder.keep_secret(self.out, self.secret)
        folder.withdraw_tables(self.out)
        write_atomically(self.out / folder.STUDY_FILE, self.study.to_toml().encode())
        manifest.write(self.out)

    def _executor(self, stack: ExitStack) -> Callable[[str, Sequence[Run]], None]:
        datasets, options = self.plan.planner.datasets, self.options
        data_bytes = sum(
            getattr(value, "nbytes", 0)
            for dataset in datasets
            for site in dataset.sites
            for value in vars(site).values()
        )
        stack.enter_context(connected(options.address, self.scratch, self.machine, data_bytes))
        from fedcvr_ray.distributed.tuning import Tuner

        local = self.machine if self.own_ray else None
        tuner = Tuner(
            datasets, self.store, self._receive, self.scratch, options.actors, options.cpus, local
        )
        if not self.own_ray:
            tuner.allocate(self.expected)

        def execute(title: str, runs: Sequence[Run]) -> None:
            self.runs |= {run.run_id: run for run in runs}
            for run in runs:
                if self.store.is_damaged(run.run_id):
                    print(
                        f"The stored run {run.run_id} is damaged. It is made again.",
                        file=sys.stderr,
                    )
            allocation = tuner.allocate(runs)
            cores = allocation.groups * allocation.group_cores
            with Meter(title, allocation.seconds, cores).shown() as self.meter:
                tuner.execute(runs, allocation)

        return execute

    def _receive(self, step: "StepResult") -> None:
        if step.records:
            descriptions = {
                record.run_id: self._description(record.run_id, record.weights)
                for record in step.records
                if record.weights is not None
            }
            self.store.write_batch(step.records, descriptions)
        for record in step.records:
            self._track(record.run_id)
        for run_id, saved in step.checkpoints.items():
            self.store.write_checkpoint(run_id, saved)
        self.meter.update([record.run_id for record in step.records], step.shares_done)

    def _description(self, run_id: str, weights: Floats) -> Packed:
        """What an export needs beside the weights. It rests on the rows, which drivers lack."""
        run = self.runs[run_id]
        dataset = self.plan.planner.dataset(run.settings)
        return self.describer.describe(dataset, run.settings, run.model, weights).packed()

    def _track_stored(self) -> None:
        self.untracked = listings(self.plan.manifest())
        for run_id in list(self.untracked):
            self._track(run_id)

    def _track(self, run_id: str) -> None:
        if run_id in self.untracked and self.store.has(run_id):
            self.tracker.submit(self.untracked[run_id])

    def _publish(self) -> Results:
        manifest = self.plan.manifest()
        manifest.write(self.out)
        origin = Origin(self.out.absolute(), self.plan)
        results = Results.of(folder.stored_tables(self.store, manifest), origin)
        names = [*folder.STATISTICS, *folder.TABLE_NAMES]
        # These take a second or more, which a study that has no use for them is spared.
        if self.options.report or "site-only" in set(results.runs.get("strategy", ())):
            names += folder.STUDY_TABLES
        folder.write_tables(self.out, {name: results[name] for name in names})
        if self.options.report:
            from fedcvr_ray.analysis.report import write_report

            try:
                write_report([results], self.out)
            except InputError as error:  # Work has been done by now, so this is no bad input.
                raise FedCVRError(f"{error} The runs and their tables are stored.") from None
        return results
