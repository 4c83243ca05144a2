"""Where a study's results came from: its weights, and the rows that they were tested on."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fedcvr_ray.datasets.held_out import held_out, held_out_rows
from fedcvr_ray.errors import InputError
from fedcvr_ray.export.exporting import package_of, single_weights
from fedcvr_ray.export.prediction import RiskModel, user_module
from fedcvr_ray.results.folder import STUDY_FILE, read_secret
from fedcvr_ray.results.record import RunRecord
from fedcvr_ray.results.store import Store
from fedcvr_ray.study.plan import StudyPlan
from fedcvr_ray.study.planner import Identity
from fedcvr_ray.study.reading import study_from
from fedcvr_ray.study.stored import stored_run, trained_model
from fedcvr_ray.study.trained import Describer, model_name


@dataclass(frozen=True)
class Origin:
    """`run` gives a plan, `load` a folder, and `sweep` both. Only a plan has the rows at hand."""

    folder: Path | None = None
    plan: StudyPlan | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickled copy of the results must not take the patients' rows and the secret along."""
        return Origin, (self.folder,)

    def model(self, run_id: str, module: Any) -> RiskModel:
        identity = _identity(self.plan, run_id) if self.plan else None
        if self.folder:
            stored = stored_run(self.folder, run_id)
            record, trained = stored.record, trained_model(stored, single_weights(stored.record))
        else:
            record = self._record(run_id)
            assert self.plan is not None and identity is not None
            run, weights = self.plan.planned(identity), single_weights(record)
            dataset = self.plan.planner.dataset(run.settings)
            trained = Describer().describe(dataset, run.settings, run.model, weights)
            record = replace(record, description=trained.packed())
        code = user_module(module)
        if code is None and self.plan and identity:
            code = self.plan.study.sources.code("model", model_name(identity.settings))
        return RiskModel(package_of(record, trained, share_diagnostics=False), code, run_id)

    def predictions(self, run_id: str) -> pd.DataFrame:
        record = self._record(run_id)
        weights, plan = single_weights(record), self.plan or self._plan_again()
        if (identity := _identity(plan, run_id)) is None:
            raise self._rows_gone("they or the settings no longer give this run")
        settings = identity.settings
        dataset, model = plan.planner.dataset(settings), plan.planner.final_model(settings)
        test = held_out(dataset, settings, validating=False)
        positions = [
            rows if site.positions is None else site.positions[rows]
            for site, rows in held_out_rows(dataset, settings, validating=False)
        ]
        logits = model.logits(weights[None], test.features)[0]
        task, sites = plan.planner.task(settings), np.repeat(test.sites, np.diff(test.bounds))
        return pd.DataFrame(
            {"site": sites, "row": np.concatenate(positions) + 1}
            | task.observed(test.labels)
            | task.predicted(logits, record.summary["threshold"])
        )

    def study_table(self, name: str) -> pd.DataFrame:
        if self.plan is None:
            return pd.DataFrame()
        from fedcvr_ray.workflow.study_tables import MAKERS

        return MAKERS[name](self.plan)

    def _record(self, run_id: str) -> RunRecord:
        if self.folder:
            return stored_run(self.folder, run_id).record
        if self.plan is None:
            raise InputError("A pickled copy of run()'s results has only the tables. Use sweep().")
        labels = next(each.labels for each in self.plan.manifest().entries if each.run_id == run_id)
        record = self.plan.store.read(run_id)
        return replace(record, summary=record.summary | labels)

    def _plan_again(self) -> StudyPlan:
        assert self.folder is not None
        try:
            study = study_from(self.folder / STUDY_FILE, {})
            return StudyPlan(study, Store(self.folder), read_secret(self.folder))
        except InputError as error:
            raise self._rows_gone(str(error).rstrip(".")) from None

    def _rows_gone(self, cause: str) -> InputError:
        return InputError(
            f"{self.folder} stores no patient's row, so predictions() reads the study's files "
            f"again, but {cause}.\nCall sweep() as before and use what it returns; it reuses the "
            "stored runs. Or give the rows to model().predict()."
        )


def _identity(plan: StudyPlan, run_id: str) -> Identity | None:
    return next((slot.final for slot in plan.slots if slot.final.run_id == run_id), None)
