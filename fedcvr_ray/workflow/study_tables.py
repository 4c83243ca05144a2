"""The tables that belong to a study and to no single run. They hold aggregates only."""

from collections import defaultdict
from collections.abc import Callable

import pandas as pd

from fedcvr_ray.export.equation import Term, equation
from fedcvr_ray.settings import is_linear_model
from fedcvr_ray.study.plan import StudyPlan
from fedcvr_ray.study.planner import Identity
from fedcvr_ray.study.trained import Describer, TrainedModel, model_name
from fedcvr_ray.workflow.cohort import describe_cohort
from fedcvr_ray.workflow.gains import Gains

MOST_RUNS = 50
"""Of a cell, for its gains. By then every patient has been tested about ten times."""


def _stored_runs(plan: StudyPlan) -> dict[str, list[Identity]]:
    by_cell = defaultdict(list)
    for slot in plan.slots:
        if slot.decided and plan.store.has(slot.final.run_id):
            by_cell[slot.cell.cell_id].append(slot.final)
    return by_cell


def _gains(plan: StudyPlan) -> pd.DataFrame:
    gains = Gains(plan)
    rows = [
        {"cell": cell} | row
        for cell, runs in _stored_runs(plan).items()
        for row in gains.of_cell(runs[:MOST_RUNS])
    ]
    return pd.DataFrame(rows)


def _cohort(plan: StudyPlan) -> pd.DataFrame:
    planner, rows = plan.planner, []
    by_data = {id(planner.dataset(slot.final.settings)): slot.final.settings for slot in plan.slots}
    for settings in by_data.values():
        name = settings.sites
        if len(by_data) > 1:
            name += f", {settings.heterogeneity or settings.schema}"
        found = describe_cohort(planner.dataset(settings), planner.task(settings))
        rows += [{"data": name} | row for row in found]
    return pd.DataFrame(rows)


def _coefficients(plan: StudyPlan) -> pd.DataFrame:
    """An equation is one model's, so each cell gives that of its first run."""
    describer, rows = Describer(), []
    for cell, (first, *_) in _stored_runs(plan).items():
        settings, planner = first.settings, plan.planner
        if not is_linear_model(model_name(settings)) or settings.finetune_epochs:
            continue
        record = plan.store.read(first.run_id)
        if record.weights is None or record.summary["personal_models"]:
            continue
        if record.description:
            trained = TrainedModel.unpack(record.description)
        else:
            model = planner.final_model(settings)
            trained = describer.describe(planner.dataset(settings), settings, model, record.weights)
        rows += [(cell, first.run_id, *term) for term in equation(trained, record.weights)]
    frame = pd.DataFrame(rows, columns=["cell", "run_id", *Term._fields])
    return frame.astype(dict.fromkeys(Term._fields[2:], float)).assign(withheld=False)


MAKERS: dict[str, Callable[[StudyPlan], pd.DataFrame]] = {
    "gains": _gains,
    "cohort": _cohort,
    "coefficients": _coefficients,
}
