"""What `fedcvr tune` prints: the plan of a dry run, and the results of a real one."""

import math
import shlex
import textwrap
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

from fedcvr_ray.analysis.evidence.cells import CellResults
from fedcvr_ray.analysis.evidence.findings import Findings
from fedcvr_ray.analysis.evidence.standings import standings
from fedcvr_ray.analysis.evidence.study import Evidence
from fedcvr_ray.analysis.prose.board import plain_answers
from fedcvr_ray.analysis.prose.context import tuning
from fedcvr_ray.analysis.prose.guarantees import withheld_rounds
from fedcvr_ray.analysis.prose.outcomes import SHOWN
from fedcvr_ray.analysis.wording import counted, defined_in, score_and_spread, unit_name
from fedcvr_ray.federation.cost import run_seconds
from fedcvr_ray.results.disclosure import shareable_tables
from fedcvr_ray.rounding import format_delta, up_to_decimals
from fedcvr_ray.settings import NOISE_SETTINGS, is_baseline
from fedcvr_ray.workflow.options import Options
from fedcvr_ray.workflow.sweep import Outcome, Sweep

SHOWN_METRICS = {
    "auc": "auc", "within_auc": "within", "brier": "brier",
    "calibration_slope": "slope", "observed_expected": "O/E",
}  # fmt: skip
"""Each with its column's header."""
_LEGEND = {
    "within_auc": "`within` is the AUC within sites.",
    "observed_expected": "Right risks have slope and O/E (observed/expected) 1.",
    "r2": "Right predictions have slope 1.",
}
WIDTH = 100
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
    runs, evidence = results.runs, Evidence(results.as_stored())
    leading = set(runs["report_metric"])
    names = [name for kind in evidence.kinds if kind != "binary" for name in SHOWN[kind]]
    names = evidence.measured([*names, *SHOWN_METRICS, *sorted(leading)])
    headers = {name: name if name in leading else SHOWN_METRICS.get(name, name) for name in names}
    by_cell = dict(list(runs.groupby("cell")))
    counts = {cell: _run_count(own["status"]) for cell, own in by_cell.items()}
    alike = len(set(counts.values())) == 1 and set(runs["status"]) == {"ok"}
    rows = []
    for cell in evidence.cells[:MOST_ROWS]:
        own = by_cell[cell.asked["cell"]]
        rows.append(
            _labels(cell.asked | {"arm": cell.arm}, cell.typical["strategy"])
            | ({"held out": _held_out(cell)} if "test" in evidence.factors else {})
            | _privacy(own)
            | {header: _mean(own, name, name in leading) for name, header in headers.items()}
            | ({} if alike else {"runs": counts[cell.asked["cell"]]})
        )
    _print_table(rows, len(evidence.cells))
    size = counted(len(evidence.cells[0].runs), "run") if alike else "a row's runs"
    notes = [
        f"Means (± deviation) of {size} on held-out rows.",
        *(text for name, text in _LEGEND.items() if name in headers),
        *_privacy_notes(runs),
        *withheld_rounds(evidence),
        *tuning(evidence),
    ]
    print(_wrapped(" ".join(notes)))
    if options.report and not evidence.info.public_data:  # The verdicts must be the report's.
        evidence = Evidence(shareable_tables(evidence.tables))
    findings = Findings(evidence)
    for answer in plain_answers(findings, standings(evidence)):
        print(_wrapped(f"{answer.question} {answer.verdict}", "- ", "  "))
    for line in _errors(runs):
        print(line)
    failed = f", {outcome.failed:,} failed" if outcome.failed else ""
    print(
        f"Runs: {outcome.made:,} made, {outcome.reused:,} reused, "
        f"{outcome.left_out:,} stored but left out{failed}."
    )
    print(f"Tables: {out / 'runs.parquet'} and its neighbours")
    if options.report:
        print(f"Report: {out / 'report.html'}")
    folder = shlex.quote(str(out))
    if findings.cell and _has_one_model(judged := findings.cell.typical):
        print(f"Model:  `fedcvr export {folder} {judged['run_id'][:8]}` saves the judged one")
    if options.wandb != "disabled":
        print(f"W&B:    {out / 'wandb'} (`fedcvr sync {folder}` uploads it, with a report)")


def _has_one_model(run: Mapping[str, Any]) -> bool:
    return not (is_baseline(run["strategy"]) or run["finetune_epochs"] or run["personal_models"])


def _labels(cell: Mapping[Any, Any], strategy: str) -> dict[str, str]:
    """The noise settings are left to `_privacy`, which shows what the runs really had."""
    skipped = ("cell", "arm", *NOISE_SETTINGS)
    labels = {"arm": cell["arm"]} if cell["arm"] else {}
    return (
        labels
        | {"strategy": strategy}
        | {name: _text(value) for name, value in cell.items() if name not in skipped}
    )


def _held_out(cell: CellResults) -> str:
    return "-" if cell.typical["holdout"] is None else cell.test.removesuffix(" held out")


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


def _wrapped(text: str, first: str = "", later: str = "") -> str:
    return textwrap.fill(
        text, WIDTH, initial_indent=first, subsequent_indent=later, break_on_hyphens=False
    )


def _privacy_notes(runs: pd.DataFrame) -> Iterable[str]:
    finite = runs[runs["epsilon"] < math.inf]
    if len(finite):
        units = " or ".join(dict.fromkeys(map(unit_name, finite["privacy_unit"])))
        yield (
            f"ε is for one {units} added or removed, and ε patient for all of a patient's data "
            f"replaced, over all rounds of one run (δ ≤ {format_delta(finite['delta'].max())})."
        )
    void = runs[(runs["sigma"] > 0) & (runs["epsilon_patient"] == math.inf)]
    yield from (f"∞: {note.rstrip('.')}." for note in dict.fromkeys(void["privacy_note"]))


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
