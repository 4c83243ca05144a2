"""Time small private runs, through `fedcvr tune` and `run`, against a bare JAX script."""

from benchmarks.harness import product, rivals
from benchmarks.harness.bench import Bench, parser_for, sitting
from benchmarks.harness.page import at_most, number, table
from benchmarks.harness.processes import ONE_CORE

HEART, STROKE = (4125, 13), (15_428, 29)
"""Training rows and inputs."""
CASES: dict[str, tuple[product.Values, tuple[int, int], int]] = {
    "`secure`": ({"mechanism": "secure"}, HEART, 400),
    "`record`": ({"mechanism": "record"}, HEART, 400),
    "`central`, 500 clients": ({"mechanism": "central", "clients": 500}, HEART, 400),
    "`secure` on `ist`": ({"mechanism": "secure", "sites": "ist"}, STROKE, 400),
}


def row(bench: Bench, settings: product.Values, shape: tuple[int, int], runs: int) -> list[str]:
    job, runs = {**settings, "epsilon_patient": 1}, bench.size(runs, 3)
    one, many = (
        product.tune(bench, job | {"seed": range(count)}, *product.PLAIN, cores=ONE_CORE).seconds
        for count in (1, runs)
    )
    tune, run = (many - one) / (runs - 1), product.run_seconds(bench, job, repeats=5)
    jax = rivals.small_run_seconds(bench, *shape)
    return [*(number(1000 * each, " ms") for each in (jax, run, tune)), at_most(tune / jax, 5)]


def main() -> None:
    args = parser_for("small_runs", __doc__).parse_args()
    rivals.install_missing(["jax"])
    with sitting(args) as bench:
        rows = [[title, *row(bench, *case)] for title, case in CASES.items()]
        header = ["For each run", "JAX", "`run`", "`fedcvr tune`", "`tune`, against JAX (target)"]
        bench.show("small-runs", table(header, rows))


if __name__ == "__main__":
    main()
