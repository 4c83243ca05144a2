"""The product beside tuned JAX, Flower, pfl, Opacus and the core's sgemm rate, on the same job."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

import numpy as np

from benchmarks.harness import plot, product, rivals
from benchmarks.harness.bench import Bench, parser_for, sitting
from benchmarks.harness.page import PAGE, at_least, number, table
from benchmarks.harness.processes import ALL_CORES, ONE_CORE
from benchmarks.harness.product import JOB
from benchmarks.peers import workload

PEERS = ("jax", "flower", "pfl", "opacus", "sgemm")
CLIENTS, FURTHER_CLIENTS = (5, 100, 500), (20, 250, 2000)
SEEDS = 48
TUNE_CORES = {"tune": ONE_CORE, "tune on all": ALL_CORES}
SIMULATOR_TARGETS = {5: 60, 100: 100, 500: 180}
NAMES = {
    "run": "`fedcvr_ray.run`",
    "tune": "`fedcvr tune`, 1 core",
    "tune on all": f"`fedcvr tune`, {len(ALL_CORES)} cores, per core",
    "jax": "Tuned JAX",
    "flower": "Flower",
    "pfl": "pfl",
    "torch": "The torch trainer",
}
RECORD_JOB = JOB | {
    "mechanism": "record",
    "model": "mlp-64-32",
    "batch_size": workload.BATCH,
    "clip": workload.CLIP,
    "sampling_rate": "none",
    "local_epochs": workload.EPOCHS,
    "client_optimizer": "adam",
    "client_lr": workload.CLIENT_LR,
    "dropout": workload.DROPOUT,
}
Seconds = Mapping[tuple[str, int], float]
"""By what was timed and the client count, which is 0 where it does not matter."""


def measure(
    bench: Bench, peers: Sequence[str], clients: Sequence[int], further: Sequence[int]
) -> Seconds:
    jax, rounds = rivals.Jax(bench), bench.size(workload.ROUNDS, 2)
    repeated: dict[tuple[str, int], Callable[[], float]] = {}
    for name, cores in TUNE_CORES.items():
        repeated[f"{name}, start-up", 0] = partial(product.start_up_seconds, bench, JOB, cores)
    for count in sorted({*clients, *further}):
        job = JOB | {"clients": count, "rounds": rounds}
        repeated["run", count] = partial(product.run_seconds, bench, job)
        if "jax" in peers:
            repeated["jax", count] = partial(jax.seconds, count)
        for name, cores in TUNE_CORES.items() if count in clients else ():
            sweep = job | {"seed": range(SEEDS)}
            repeated[name, count] = partial(product.tune_seconds, bench, sweep, cores)
    seconds = bench.medians(repeated) | bench.medians(_slow(bench, peers, clients), most_repeats=1)
    for name, cores in TUNE_CORES.items():
        for count in clients:
            net = seconds[name, count] - seconds[f"{name}, start-up", 0]
            seconds[name, count] = net * len(cores) / SEEDS if net > 0 else np.nan
    return seconds


def _slow(
    bench: Bench, peers: Sequence[str], clients: Sequence[int]
) -> dict[tuple[str, int], Callable[[], float]]:
    """These repeat inside their process, since each takes seconds to start."""
    measures: dict[tuple[str, int], Callable[[], float]] = {}
    for count in clients:
        for peer in _simulators(peers):
            measures[peer, count] = partial(rivals.simulator_seconds, bench, peer, count)
        if "pfl" in peers:
            measures["torch", count] = partial(_torch_trainer_seconds, bench, count)
    if "opacus" in peers:
        measures["record", 0] = partial(_record_step_seconds, bench)
        measures["opacus", 0] = partial(rivals.opacus_step_seconds, bench)
    if "sgemm" in peers:
        measures["sgemm", 0] = partial(rivals.sgemm_seconds, bench)
    return measures


def _simulators(peers: Sequence[str]) -> list[str]:
    return [peer for peer in ("flower", "pfl") if peer in peers]


def _torch_trainer_seconds(bench: Bench, clients: int) -> float:
    rounds = bench.size(3, 1)
    job = JOB | {"clients": clients, "rounds": rounds, "model": product.torch_model(bench)}
    return product.run_seconds(bench, job) * workload.ROUNDS / rounds


def _record_step_seconds(bench: Bench) -> float:
    [timing] = product.time_runs(bench, [RECORD_JOB | {"rounds": bench.size(50, 2)}], repeats=3)
    return timing.seconds / timing.steps


def _ratio_rows(
    seconds: Seconds, peers: Sequence[str], clients: Sequence[int]
) -> Iterator[list[str]]:
    def row(ours: str, theirs: Sequence[str], target: Callable[[int], float | None]) -> list[str]:
        against = " and ".join(NAMES[name] for name in theirs).replace("Tuned", "tuned")
        cells = [f"{NAMES[ours]}, against {'the faster of ' * (len(theirs) > 1)}{against}"]
        for count in clients:
            ratio = np.min([seconds[name, count] for name in theirs]) / seconds[ours, count]
            goal = target(count)
            cells.append(at_least(ratio, goal) if goal else number(ratio, "x"))
        return cells

    if "jax" in peers:
        yield row("run", ["jax"], lambda _: 2)
        yield row("tune", ["jax"], lambda _: 3.5)
        yield row("tune on all", ["jax"], lambda _: 3)
    if simulators := _simulators(peers):
        yield from (row(name, simulators, SIMULATOR_TARGETS.get) for name in TUNE_CORES)
    if "pfl" in peers:
        yield row("torch", ["pfl"], lambda _: 1)
    if "sgemm" in peers:
        shares = (100 * seconds["sgemm", 0] / seconds["run", count] for count in clients)
        yield [f"{NAMES['run']}, share of the sgemm limit", *(number(s, "%") for s in shares)]


def describe(
    seconds: Seconds, peers: Sequence[str], clients: Sequence[int], further: Sequence[int]
) -> Iterator[str]:
    columns = [f"{count:,} clients" for count in clients]
    yield table(["Speed per core (target)", *columns], _ratio_rows(seconds, peers, clients))
    rows = [
        [title, *(number(seconds[name, count]) for count in clients)]
        for name, title in NAMES.items()
        if (name, clients[0]) in seconds
    ]
    yield table(["Seconds a run", *columns], rows)
    if further:
        pairs = {count: (seconds["run", count], seconds["jax", count]) for count in further}
        rows = [
            [f"{count:,}", number(ours, " s"), number(theirs, " s"), at_least(theirs / ours, 2)]
            for count, (ours, theirs) in pairs.items()
        ]
        yield table(["Clients", NAMES["run"], NAMES["jax"], "Speed (target)"], rows)
    if "opacus" in peers:
        ours, theirs = 1e6 * seconds["record", 0], 1e6 * seconds["opacus", 0]
        yield (
            f"A DP-SGD step takes {number(ours, ' µs')} under `record` and "
            f"{number(theirs, ' µs')} in Opacus: {at_least(theirs / ours, 50)}."
        )
    if "sgemm" in peers:
        rate = workload.job_flops() / seconds["sgemm", 0] / 1e9
        yield (
            f"The core's sgemm rate is {number(rate)} GFLOP/s, at which the job would take "
            f"{number(seconds['sgemm', 0], ' s')}."
        )


def main() -> None:
    parser = parser_for("headline", __doc__)
    add = parser.add_argument
    add("--peers", nargs="+", choices=PEERS, default=PEERS, help="(default: all)")
    add("--clients", nargs="+", type=int, metavar="N", help="only these client counts")
    add("--install", action="store_true", help="install the peers, and measure nothing")
    args = parser.parse_args()
    clients = sorted(set(args.clients or CLIENTS))
    fewest, most = len(workload.SITE_ROWS), sum(workload.SITE_ROWS)
    if clients[0] < fewest or clients[-1] > most:
        parser.error(f"--clients: the job has room for {fewest} to {most}")
    further = FURTHER_CLIENTS if "jax" in args.peers and not args.clients else ()
    rivals.install_missing(args.peers)
    if args.install:
        return
    with sitting(args) as bench:
        seconds = measure(bench, args.peers, clients, further)
        blocks = list(describe(seconds, args.peers, clients, further))
        if versions := [rivals.peer_version(bench, p) for p in args.peers if p != "sgemm"]:
            blocks.append(f"The peers: {', '.join(versions)}.")
        figure = "![Seconds a run, for each simulator](figures/speed.png)"
        bench.show("headline", "\n\n".join([figure] * bench.write + blocks))
        drawn = ["run", "tune"]
        drawn += [name for name in ("jax", "pfl", "flower") if name in args.peers]
        bars = {c: {NAMES[n].replace("`", ""): seconds[n, c] for n in drawn} for c in clients}
        plot.draw(bars, (PAGE.parent if bench.write else bench.scratch) / "figures" / "speed.png")


if __name__ == "__main__":
    main()
