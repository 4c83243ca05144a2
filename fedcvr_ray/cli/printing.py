"""What `fedcvr tune` prints: the plan of a dry run, and the results of a real one."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

import pandas as pd
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from fedcvr_ray.analysis.wording import defined_in, score_and_spread
from fedcvr_ray.federation.cost import run_seconds
from fedcvr_ray.privacy.rounding import format_delta, up_to_decimals
from fedcvr_ray.settings import BASELINES, NOISE_SETTINGS
from fedcvr_ray.workflow.options import Options
from fedcvr_ray.workflow.sweep import Outcome, Sweep

SHOWN_METRICS = ("auc", "within_auc")
CALIBRATION_HEADERS = {"calibration_slope": "slope", "observed_expected": "O/E"}
MOST_ROWS = 150
START_SECONDS = 6
SECONDS_TO_KEEP_A_RUN = 0.03


def print_plan(sweep: Sweep) -> None:
    plan, manifest = sweep.plan, sweep.plan.manifest()
    slots = defaultdict(list)
    for slot in plan.slots:
        slots[slot.cell.cell_id].append(slot)
    rows = []
    for cell in manifest.cells[:MOST_ROWS]:
        own = slots[cell["cell"]]
        guarantees = pd.DataFrame([vars(plan.planned(slot.final).guarantee) for slot in own])
        stored = sum(slot.decided and sweep.store.has(slot.final.run_id) for slot in own)
        counts = {"runs": str(len(own)), "stored": str(stored)}
        rows.append(_labels(cell, own[0].final.asked.strategy) | _privacy(guarantees) | counts)
    _print_table(rows, len(manifest.cells))
    runs, cores = sweep.expected, sweep.machine.cores
    work = sum(run_seconds(run) + SECONDS_TO_KEEP_A_RUN for run in runs)
    time = timedelta(seconds=round(START_SECONDS * bool(runs) + work / cores))
    searching = sum(run.validating for run in runs)
    print(
        f"Runs to make: {len(runs):,}{f', {searching:,} of them to search' if searching else ''}. "
        f"Expected time on {cores} core(s): {time}. Nothing was started."
    )


def print_outcome(outcome: Outcome, out: Path, options: Options) -> None:
    results = outcome.results
    runs, cells = results.runs, results.cells.to_dict("records")
    metrics = list(dict.fromkeys([*SHOWN_METRICS, *runs["report_metric"]]))
    by_cell = dict(list(runs.groupby("cell")))
    rows = [
        _labels(cell, own["strategy"].iloc[0])
        | _privacy(own)
        | {metric: _mean(own, metric, spread=True) for metric in metrics}
        | {header: _mean(own, name, spread=False) for name, header in CALIBRATION_HEADERS.items()}
        | {"runs": _run_count(own["status"])}
        for cell in cells[:MOST_ROWS]
        if (own := by_cell.get(cell["cell"])) is not None
    ]
    _print_table(rows, len(cells))
    for line in (*_notes(runs), *_errors(runs)):
        print(line)
    failed = f", {outcome.failed:,} failed" if outcome.failed else ""
    print(
        f"Runs: {outcome.made:,} made, {outcome.reused:,} reused, "
        f"{outcome.left_out:,} stored but left out{failed}."
    )
    print(f"Tables: {out / 'runs.parquet'} and its neighbours")
    if options.report:
        print(f"Report: {out / 'report.html'}")
    if options.wandb != "disabled":
        print(f"W&B:    {out / 'wandb'} (`fedcvr sync {out}` uploads and builds a W&B report)")


def _labels(cell: Mapping[Any, Any], strategy: str) -> dict[str, str]:
    """The noise settings are left to `_privacy`, which shows what the runs really had."""
    skipped = ("cell", "arm", *NOISE_SETTINGS)
    labels = {"arm": cell["arm"]} if cell["arm"] else {}
    return (
        labels
        | {"strategy": strategy}
        | {name: _text(value) for name, value in cell.items() if name not in skipped}
    )


def _privacy(runs: pd.DataFrame) -> dict[str, str]:
    return {
        "σ": f"{runs['sigma'].max():.3g}",
        "ε": _rounded_up(runs["epsilon"].max()),
        "ε patient": _rounded_up(runs["epsilon_patient"].max()),
    }


def _rounded_up(epsilon: float) -> str:
    return "∞" if math.isinf(epsilon) else f"{up_to_decimals(epsilon, 2):.2f}"


def _text(value: Any) -> str:
    return "-" if pd.isna(value) else f"{value:.10g}" if isinstance(value, float) else str(value)


def _mean(runs: pd.DataFrame, metric: str, spread: bool) -> str:
    values = runs[metric].dropna()
    if values.empty:
        return "-"
    deviation = values.std() if spread and len(values) > 1 else None
    finished = int((runs["status"] == "ok").sum())
    return score_and_spread(values.mean(), deviation, metric) + defined_in(len(values), finished)


def _run_count(statuses: Iterable[str]) -> str:
    counts = Counter(statuses)
    others = [f"{count} {status}" for status, count in counts.items() if status != "ok"]
    return " + ".join([str(counts["ok"]), *others])


def _notes(runs: pd.DataFrame) -> Iterable[str]:
    yield "Mean ± standard deviation over the runs of a row, on held-out rows."
    yield "Right risks have a calibration slope and an O/E (observed/expected) of 1."
    finite = runs[runs["epsilon"] < math.inf]
    if len(finite):
        units = " or ".join(dict.fromkeys(finite["privacy_unit"]))
        yield (
            f"ε protects one {units}, ε patient one whole patient, over all rounds of one run "
            f"(δ ≤ {format_delta(finite['delta'].max())})."
        )
    void = runs[(runs["sigma"] > 0) & (runs["epsilon_patient"] == math.inf)]
    yield from (f"∞: {note}" for note in dict.fromkeys(void["privacy_note"]))
    federated = runs[~runs["strategy"].isin(BASELINES)]
    if searched := _names(federated["searched"]):
        some = "" if (federated["searched"] != "").all() else " in some rows"
        yield f"Tuned on validation rows{some}: {searched}."
    if "_lr" not in searched:
        yield "Learning rates were not tuned: they are the defaults, or as you gave them."
    if on_edge := _names(runs["search_edge"]):
        count = (runs["search_edge"] != "").sum()
        yield f"In {count} of {len(runs)} runs the winner lay on the grid's edge: {on_edge}."


def _names(column: Iterable[str]) -> str:
    return ", ".join(dict.fromkeys(name for text in column for name in text.split(",") if name))


def _errors(runs: pd.DataFrame) -> Iterable[str]:
    for message, count in Counter(runs["error"].dropna()).items():
        yield f"Failed ({count}), and tried again by the same command: {message}"


def _print_table(rows: Sequence[Mapping[str, str]], cells: int) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    names = list(dict.fromkeys(name for row in rows for name in row))
    for name in names:
        table.add_column(Text(name), justify="left" if name in ("arm", "strategy") else "right")
    for row in rows:
        table.add_row(*(Text(row.get(name, "")) for name in names))
    Console(width=1000).print(table)  # A cut figure would be worse than a wrapped line.
    if cells > MOST_ROWS:
        print(f"... and {cells - MOST_ROWS:,} more rows, which summary.parquet will hold.")
