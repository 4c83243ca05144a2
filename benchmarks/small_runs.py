"""Time small private runs, through `fedcvr tune` and `run`, against a bare JAX script."""

from collections.abc import Callable
from functools import partial

import pandas as pd

from benchmarks.harness import product, rivals
from benchmarks.harness.bench import Bench, parser_for, sitting
from benchmarks.harness.page import at_most, number, table
from benchmarks.harness.processes import ONE_CORE
from fedcvr_ray.datasets.reading.schema_file import BUNDLED

RUNS = 400
HEART, STROKE = (4125, 13), (15_428, 29)
"""Training rows and inputs."""
HOSPITALS, FEWER = "`secure` on `ist`", "... with a tenth of the sites"


def cases(bench: Bench) -> dict[str, tuple[product.Values, tuple[int, int]]]:
    rows, path = pd.read_csv(BUNDLED / "ist.csv.gz"), bench.folder() / "merged.csv"
    rows.assign(HOSPNUM=pd.factorize(rows["HOSPNUM"])[0] // 10).to_csv(path, index=False)
    merged = {"sites": str(path), "site_column": "HOSPNUM", "schema": "ist", "benchmark_data": True}
    return {
        "`secure`": ({"mechanism": "secure"}, HEART),
        "`record`": ({"mechanism": "record"}, HEART),
        "`central`, 500 clients": ({"mechanism": "central", "clients": 500}, HEART),
        HOSPITALS: ({"mechanism": "secure", "sites": "ist"}, STROKE),
        FEWER: ({"mechanism": "secure", **merged}, STROKE),
    }


def describe(bench: Bench) -> str:
    runs, shapes = bench.size(RUNS, 3), dict[str, tuple[int, int]]()
    measures: dict[tuple[str, object], Callable[[], float]] = {}
    for title, (settings, shapes[title]) in cases(bench).items():
        job, shape = {**settings, "epsilon_patient": 1}, shapes[title]
        sweep = job | {"seed": range(runs)}
        measures.setdefault(("one", shape), partial(product.tune_seconds, bench, job, ONE_CORE))
        measures["many", title] = partial(product.tune_seconds, bench, sweep, ONE_CORE)
        measures["run", title] = partial(product.run_seconds, bench, job, repeats=5)
        measures["jax", title] = partial(rivals.small_run_seconds, bench, *shape)
    seconds, tune, rows = bench.medians(measures), {}, []
    for title, shape in shapes.items():
        tune[title] = (seconds["many", title] - seconds["one", shape]) / (runs - 1)
        times = seconds["jax", title], seconds["run", title], tune[title]
        ratio = at_most(tune[title] / times[0], 5)
        rows.append([title, *(number(1000 * each, " ms") for each in times), ratio])
    header = ["For each run", "JAX", "`run`", "`fedcvr tune`", "`tune`, against JAX (target)"]
    growth = at_most(tune[HOSPITALS] / tune[FEWER], 1.5)
    return (
        f"{table(header, rows)}\n\nTen times the sites, at the same rows, take {growth} the time."
    )


def main() -> None:
    args = parser_for("small_runs", __doc__).parse_args()
    rivals.install_missing(["jax"])
    with sitting(args) as bench:
        bench.show("small-runs", describe(bench))


if __name__ == "__main__":
    main()
