"""What a user waits for first: the default study, its memory, and starting up."""

from collections.abc import Callable
from functools import partial

from benchmarks.harness import product, rivals
from benchmarks.harness.bench import Bench
from benchmarks.harness.page import at_most, number, table
from benchmarks.harness.processes import ALL_CORES
from benchmarks.harness.product import PLAIN

TWO_CORES = ALL_CORES[:2]


def study(bench: Bench) -> str:
    settings = bench.size({}, {"rounds": 1})
    seconds = bench.medians(
        {
            "The whole command": lambda: product.tune(bench, settings, cores=TWO_CORES).seconds,
            "Without W&B and the report": partial(product.tune_seconds, bench, settings, TWO_CORES),
        },
        most_repeats=2,
    )
    rows = [[title, number(each, " s")] for title, each in seconds.items()]
    return table([f"On {len(TWO_CORES)} cores", "Time"], rows)


def memory(bench: Bench) -> str:
    settings, rows, last = bench.size({}, {"rounds": 1}), [], None
    for cpus in bench.size((1, 2, 4, 8), (1, 2)):
        options = "--cpus", cpus, "--oversubscribe"
        peak = product.tune(bench, settings, *options, watch_memory=True).memory
        pss = at_most(peak.pss, 2.5, " GB") if cpus == 2 else number(peak.pss, " GB")
        added = at_most((peak.pss - last[1]) / (cpus - last[0]), 0.5, " GB") if last else ""
        rows.append([str(cpus), f"{peak.processes:.0f}", pss, number(peak.rss, " GB"), added])
        last = cpus, peak.pss
    return table(
        ["`--cpus`", "Processes", "PSS (target)", "RSS", "PSS for each further core"], rows
    )


def start_up(bench: Bench) -> str:
    def command(*words: object, status: int = 0) -> Callable[[], float]:
        return lambda: product.fedcvr(bench, *words, status=status).seconds

    finished = bench.folder()
    product.tune(bench, {"rounds": 1}, out=finished)
    seconds = bench.medians(
        {
            "bare": partial(rivals.bare_tune_seconds, bench),
            "tune": lambda: product.tune(bench, {"rounds": 1}).seconds,
            "plain": partial(product.tune_seconds, bench, {"rounds": 1}),
            "one": lambda: product.tune(bench, {"rounds": 1}, *PLAIN, "--actors", 1).seconds,
            "again": lambda: product.tune(bench, {"rounds": 1}, out=finished).seconds,
            "help": command("--help"),
            "tune help": command("tune", "--help"),
            "misspelt": command("tune", "--sigam", 1, status=2),
        }
    )
    rows = [
        ["A bare script with one empty Ray Tune trial", number(seconds["bare"], " s")],
        ["`fedcvr tune --rounds 1`", number(seconds["tune"], " s")],
        ["... against the bare script", at_most(seconds["tune"] / seconds["bare"], 2)],
        ["... without W&B and the report", at_most(seconds["plain"] / seconds["bare"], 1.4)],
        ["... and with `--actors 1`", at_most(seconds["one"] / seconds["bare"], 1.15)],
        ["... run again when finished", number(seconds["again"], " s")],
        ["`fedcvr --help`", at_most(seconds["help"], 1, " s")],
        ["`fedcvr tune --help`", at_most(seconds["tune help"], 1, " s")],
        ["A misspelt setting", at_most(seconds["misspelt"], 1, " s")],
    ]
    return table(["", "Time (target)"], rows)
