"""Time the report of the default study, of one of its runs, and of ten times its runs.

python -m benchmarks.report [DIR]

Without DIR, the default study is run first, and the report's share of its time is printed.
"""

import argparse
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import pandas as pd

from fedcvr_ray.analysis.report import write_report
from fedcvr_ray.cli.main import main as fedcvr
from fedcvr_ray.results.folder import TABLE_NAMES, read_tables
from fedcvr_ray.results.tables import Tables

PER_RUN = [name for name in TABLE_NAMES if name != "cells"]


def first_run(tables: Tables) -> Tables:
    frames = {name: getattr(tables, name) for name in PER_RUN}
    run_id = tables.runs.run_id[0]
    return replace(tables, **{name: f[f.run_id == run_id] for name, f in frames.items()})


def tenfold(tables: Tables, new_cells: bool) -> Tables:
    """Ten copies of each run: as further seeds, or as further values of a swept setting."""

    def copy(frame: pd.DataFrame, number: int) -> pd.DataFrame:
        frame = frame.copy()
        for column in {"run_id", "cell"} & set(frame):
            if column == "run_id" or new_cells:
                frame[column] = frame[column].astype(str) + f"-{number}"
        if new_cells and "cell" in frame:
            frame["batch_size"] = 2**number
        elif "seed" in frame:
            frame[["seed", "split_seed"]] += 1000 * number
        return frame

    frames = {
        name: pd.concat([copy(getattr(tables, name), number) for number in range(10)])
        for name in (TABLE_NAMES if new_cells else PER_RUN)
    }
    axes = tables.info.axes + ["batch_size"] * new_cells
    return replace(tables, info=replace(tables.info, axes=axes), **frames)


def timed(name: str, tables: Tables, folder: Path) -> float:
    wall, cpu = time.perf_counter(), time.process_time()
    write_report([tables], folder / name)
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    print(f"{name:26}{len(tables.runs):5} runs {wall:6.2f} s wall {cpu:6.2f} s CPU")
    return wall


def main() -> None:
    parser = argparse.ArgumentParser(description="Time the report, imports aside.")
    parser.add_argument("study", nargs="?", type=Path, metavar="DIR", help="a finished study")
    study = parser.parse_args().study
    with tempfile.TemporaryDirectory() as scratch:
        folder, study_seconds = Path(scratch), None
        if study is None:
            study, start = folder / "default", time.perf_counter()
            fedcvr(["tune", "--out", str(study), "--wandb", "disabled"])
            study_seconds = time.perf_counter() - start
        tables = read_tables(study)
        seconds = timed("the study", tables, folder)
        timed("one run", first_run(tables), folder)
        larger = [
            timed("ten times the seeds", tenfold(tables, new_cells=False), folder),
            timed("ten times the settings", tenfold(tables, new_cells=True), folder),
        ]
    print(f"Ten times the runs take at most {max(larger) / seconds:.1f} times as long.")
    if study_seconds:
        print(
            f"The report takes {seconds / study_seconds:.1%} of the study's {study_seconds:.1f} s."
        )


if __name__ == "__main__":
    main()
