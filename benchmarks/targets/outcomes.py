"""What each further kind of outcome costs, against a binary one on the same rows."""

from dataclasses import replace

from benchmarks.harness import product
from benchmarks.harness.bench import Bench
from benchmarks.harness.page import at_most, number, table
from fedcvr_ray.datasets.reading.schema_file import load_schema
from fedcvr_ray.datasets.schema import Label
from fedcvr_ray.settings import Settings
from fedcvr_ray.tasks.kinds import task_of
from fedcvr_ray.training.model import build_model

JOBS: dict[str, product.Values] = {
    "`secure`, linear": {"model": "linear", "mechanism": "secure", "epsilon_patient": 1},
    "Linear": {"model": "linear"},
    "`mlp-64-32`": {"model": "mlp-64-32"},
}


def outcomes(bench: Bench) -> str:
    days = bench.folder() / "days.toml"
    label = Label("TD", kind="number", centre=180, scale=100)
    days.write_text(str(replace(load_schema("ist"), label=label)))
    schemas = {"classes": "ist-recovery", "survival": "ist-survival", "number": str(days)}
    rows = []
    for title, job in JOBS.items():
        plain = {**job, "sites": "ist", "rounds": bench.size(100, 1)}
        cases = [plain | {"schema": schema} for schema in ("ist", *schemas.values())]
        binary, *others = product.time_runs(bench, cases, bench.repeats)
        for kind, timing in zip(schemas, others, strict=True):
            time = timing.seconds / binary.seconds
            work = _flops(job["model"], schemas[kind]) / _flops(job["model"], "ist")
            ratios = number(time, "x"), number(work, "x"), at_most(time / work, 1.5)
            rows.append([title, f"`{kind}`", *ratios])
    return table(["Run", "Kind", "Time", "FLOPs", "Time over FLOPs (target)"], rows)


def _flops(model: str, name: str) -> float:
    schema = load_schema(name)
    objective = task_of(schema.label).objective
    return build_model(Settings(model=model), len(schema.inputs), objective=objective).row_flops
