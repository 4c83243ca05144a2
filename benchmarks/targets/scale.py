"""How time and memory grow with the work, and how time falls with a second core."""

from functools import partial

from benchmarks.harness import product
from benchmarks.harness.bench import Bench
from benchmarks.harness.page import at_least, at_most, number, table
from benchmarks.harness.processes import ALL_CORES
from benchmarks.harness.product import JOB

CROWD = JOB | {"clients": 10_000, "rows_per_client": 20, "clients_per_round": 1000}


def growth(bench: Bench) -> str:
    crowd = CROWD | {"rounds": bench.size(50, 1)}
    million, rounds = crowd | {"clients": 1_000_000}, bench.size(100, 1)
    pairs = {
        "10,000 to 1,000,000 clients, 1,000 a round": (crowd, million, 1.5),
        "100 to 1,000 clients a round": (crowd | {"clients_per_round": 100}, crowd, 11),
        "100 to 1,000 rounds": (JOB | {"rounds": rounds}, JOB | {"rounds": 10 * rounds}, 11),
    }
    rows = []
    for title, (*cases, target) in pairs.items():
        # A process each, since a process's peak memory never falls.
        small, large = (product.time_runs(bench, [case], bench.repeats)[0] for case in cases)
        rows.append(_row(title, (small.seconds, large.seconds), (small.peak, large.peak), target))

    sweeps = [JOB | {"rounds": rounds, "seed": range(runs)} for runs in (8, 80)]
    few, many = (product.tune(bench, each, watch_memory=True) for each in sweeps)
    seconds, peaks = (few.seconds, many.seconds), (few.memory.pss, many.memory.pss)
    rows.append(_row("8 to 80 runs of `fedcvr tune`", seconds, peaks, 11))
    peak = product.tune(bench, million, watch_memory=True).memory.pss
    return (
        f"{table(['From, to', 'Seconds', 'Time (target)', 'Peak GB'], rows)}\n\n"
        f"Through `fedcvr tune`, the million clients peak at {at_most(peak, 2, ' GB')}."
    )


def _row(
    title: str, seconds: tuple[float, float], peaks: tuple[float, float], target: float
) -> list[str]:
    ratio = at_most(seconds[1] / seconds[0], target)
    return [title, " to ".join(map(number, seconds)), ratio, " to ".join(map(number, peaks))]


def cores(bench: Bench) -> str:
    if len(ALL_CORES) < 2:
        return "This part needs two cores."
    rounds = {"rounds": bench.size(100, 2)}
    jobs = {
        "A sweep of 48 runs": (JOB | rounds | {"clients": 100, "seed": range(48)}, 1.8),
        "One run of 20,000 clients": (
            CROWD | rounds | {"clients": 20_000, "clients_per_round": 20_000},
            1.7,
        ),
    }
    measures = {}
    for count in (1, 2):
        used = ALL_CORES[:count]
        measures["start-up", count] = partial(product.start_up_seconds, bench, JOB, used)
        for title, (job, _) in jobs.items():
            measures[title, count] = partial(product.tune_seconds, bench, job, used)
    seconds, rows = bench.medians(measures, most_repeats=2), []
    for title, (_, target) in jobs.items():
        one, two = (seconds[title, count] - seconds["start-up", count] for count in (1, 2))
        rows.append([title, number(one, " s"), number(two, " s"), at_least(one / two, target)])
    return table(["", "1 core", "2 cores", "Speed (target)"], rows)
