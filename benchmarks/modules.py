"""Time users' torch modules on the kernel, against the built-in network and against JAX."""

from functools import partial

from benchmarks.harness import product, rivals
from benchmarks.harness.bench import Bench, parser_for, sitting
from benchmarks.harness.page import ROOT, at_least, at_most, number, table
from benchmarks.peers.workload import ROUNDS

PEERS = ROOT / "benchmarks" / "peers"
MODELS = {
    "built in": "mlp-64-32",
    "module": f"{PEERS / 'network.py'}:Network",
    "wide-and-deep": f"{ROOT / 'examples' / 'own_model.py'}:WideAndDeep",
    "residual": f"{PEERS / 'residual.py'}:Residual",
}
AGAINST_JAX = {"wide-and-deep": "examples/own_model.py", "residual": "A residual network"}


def column(bench: Bench, clients: int) -> dict[str, str]:
    """The table's cells for this many clients, by their row's name."""
    job = product.JOB | {"clients": clients, "rounds": bench.size(ROUNDS, 1)}
    cases = [job | {"model": model} for model in MODELS.values()]
    timings = product.time_runs(bench, cases, bench.repeats)
    ours = {name: timing.seconds for name, timing in zip(MODELS, timings, strict=True)}
    peers = {name: rivals.Jax(bench, "jax_modules", name) for name in AGAINST_JAX}
    theirs = bench.medians({name: partial(peer.seconds, clients) for name, peer in peers.items()})
    cells = {
        "The paper's network as a module": number(ours["module"], " s"),
        "Its time, against the built-in's": at_most(ours["module"] / ours["built in"], 1.15),
    }
    for name, title in AGAINST_JAX.items():
        cells[title] = number(ours[name], " s")
        cells[f"{title}: speed, against JAX"] = at_least(theirs[name] / ours[name], 2)
    return cells


def main() -> None:
    args = parser_for("modules", __doc__).parse_args()
    rivals.install_missing(["jax"])
    with sitting(args) as bench:
        columns = {
            f"{count} clients": column(bench, count) for count in bench.size([5, 100, 500], [5])
        }
        names = next(iter(columns.values()))
        rows = [[name, *(cells[name] for cells in columns.values())] for name in names]
        bench.show("modules", table(["", *columns], rows))


if __name__ == "__main__":
    main()
