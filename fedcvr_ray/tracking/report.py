"""A study's comparison report in W&B. It names only keys that the study's runs have.

It uses version 1 of the report API, since version 2 cannot lift the limit of 100 averaged runs.
"""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import quote

import pandas as pd
import wandb
import wandb_workspaces.reports.v1 as wr

from fedcvr_ray.analysis.evidence.findings import Findings
from fedcvr_ray.analysis.evidence.standings import standings
from fedcvr_ray.analysis.evidence.study import Evidence
from fedcvr_ray.analysis.prose.answer import opening_answer, privacy_statement
from fedcvr_ray.analysis.prose.board import plain_answers
from fedcvr_ray.analysis.statistics import summary
from fedcvr_ray.analysis.wording import budget, plain, score_and_spread
from fedcvr_ray.measures import KIND_METRICS
from fedcvr_ray.results.assembly import records
from fedcvr_ray.results.disclosure import shareable_tables
from fedcvr_ray.results.escaping import markdown_table
from fedcvr_ray.results.folder import read_tables
from fedcvr_ray.results.tables import Tables
from fedcvr_ray.settings import DECLARED, NOISE_SETTINGS
from fedcvr_ray.tracking.content import WITHHELD
from fedcvr_ray.tracking.folder import WandbFolder
from fedcvr_ray.tracking.tracker import Job

SHOWN = ("auc", "within_auc", "calibration_slope", "observed_expected", "f1")
ALWAYS_GROUPED = ("strategy", "sigma", "clients")
MOST_TABLE_ROWS = 200


def save_report(job: Job, api: wandb.Api, entity: str, wandb_ids: Mapping[str, str]) -> str:
    """Updates the report that was saved to this project before, if any. Returns its URL."""
    folder, project = Path(job.folder), job.project
    tables, logs = shareable_tables(read_tables(folder)), WandbFolder(folder)
    if not job.diagnostics:  # The opening answer would quote the signal-to-noise ratios.
        tables = replace(tables, rounds=tables.rounds.drop(columns=[*WITHHELD], errors="ignore"))
    report = wr.Report(
        project=project,
        entity=entity,
        title=f"{tables.info.name[:100]} compared",
        description="Made by fedcvr sync, which replaces it each time. Clone it to keep edits.",
        blocks=_blocks(tables, entity, project, wandb_ids),
        width="fluid",
    )
    path = f"{entity}/{project}"
    project_url = f"{api.settings['base_url']}/{path}"
    report.viewspec["id"] = logs.report_id(project_url)
    try:
        report.save()
    except Exception:
        # The report may have been deleted. Any other failure must not lead to a second report.
        if not report.id or any(other.id == report.id for other in api.reports(path)):
            raise
        report = report.save(clone=True)
    logs.keep_report_id(project_url, report.id)
    return report.url.replace(path, quote(path), 1)


def _blocks(tables: Tables, entity: str, project: str, wandb_ids: Mapping[str, str]) -> list[Any]:
    runs = tables.runs[tables.runs["status"] != "failed"].drop_duplicates("run_id")
    keys = _grouping(runs, tables.info.axes)
    evidence = Evidence(tables)
    own = [name for kind in evidence.kinds if kind != "binary" for name in KIND_METRICS[kind]]
    shown = evidence.measured([evidence.metric, *own, *SHOWN])
    metrics = _defined(runs, shown)
    curves = [
        wr.LinePlot(
            title=name,
            x="round",
            y=[name],
            groupby_aggfunc="mean",
            groupby_rangefunc="stddev",
            max_runs_to_show=runs["cell"].nunique(),
            group_runs_limit=len(runs),
        )
        for name in _defined(tables.rounds, shown)
    ]
    privacy = [plot for x in NOISE_SETTINGS for plot in _against(runs, x, metrics)]
    sections: list[tuple[str, list[Any], list[str]]] = [
        ("Convergence", curves, keys),
        ("Scaling", _against(runs, "clients", metrics), keys),
        ("Privacy and utility", privacy, keys),
        ("Settings and results", _parallel(runs, keys, metrics), []),
    ]
    # The project may hold other studies, and runs that this one no longer asks for.
    selected = {"name": {"$in": [wandb_ids[run_id] for run_id in runs["run_id"]]}}
    answers = [
        " ".join(answer).strip()
        for answer in plain_answers(Findings(evidence), standings(evidence))
    ]
    page: list[Any] = [wr.H1("Answer"), *map(wr.P, [*answers, *opening_answer(tables)])]
    page += [wr.H1("Summary"), wr.MarkdownBlock(_summary_table(tables, metrics))]
    for title, panels, groups in sections:
        if panels:
            runset = wr.Runset(
                entity, project, "The study's runs", filters={"$or": [{"$and": [selected]}]}
            )
            # The argument `groupby` would download every run's config for each key.
            runset.spec["grouping"] = [{"section": "config", "name": f"{k}.value"} for k in groups]
            page += [wr.H1(title), wr.PanelGrid([runset], _laid_out(panels))]
    page += [wr.H1("Privacy"), *map(wr.P, privacy_statement(tables))]
    if tables.info.credits:
        page += [wr.H1("Data"), *map(wr.P, tables.info.credits)]
    return page


def _defined(frame: pd.DataFrame, names: list[str]) -> list[str]:
    return [name for name in names if name in frame and frame[name].notna().any()]


def _grouping(runs: pd.DataFrame, axes: list[str]) -> list[str]:
    """Config keys that tell all cells apart and split none, so that only replicates average."""
    keys: list[str] = []
    groups, cells = 1, runs["cell"].nunique()
    for name in _defined(runs, list(dict.fromkeys([*ALWAYS_GROUPED, *axes, *DECLARED, "cell"]))):
        splits_a_cell = runs.groupby([name, "cell"], dropna=False, observed=True).ngroups > cells
        finer = runs.groupby([*keys, name], dropna=False, observed=True).ngroups
        if not splits_a_cell and (finer > groups or name in ALWAYS_GROUPED):
            keys.append(name)
            groups = finer
    return keys


def _laid_out(panels: list[Any]) -> list[Any]:
    across = min(len(panels), 3)
    for number, panel in enumerate(panels):
        down, along = divmod(number, across)
        panel.layout = {"x": 24 // across * along, "y": 9 * down, "w": 24 // across, "h": 9}
    return panels


def _against(runs: pd.DataFrame, x: str, metrics: list[str]) -> list[wr.ScatterPlot]:
    """Nothing unless `x` takes at least two finite values. σ can be 0, so its axis is linear."""
    if runs[x].dropna().loc[lambda values: values < float("inf")].nunique() < 2:
        return []
    return [
        wr.ScatterPlot(title=f"{name} against {x}", x=f"c::{x}", y=name, log_x=x != "sigma")
        for name in metrics
    ]


def _parallel(runs: pd.DataFrame, keys: list[str], metrics: list[str]) -> list[Any]:
    varying = [name for name in keys if runs[name].nunique() > 1] or ["strategy"]
    columns = [*(f"c::{name}" for name in varying), *reversed(metrics)]
    return [wr.ParallelCoordinatesPlot(list(map(wr.PCColumn, columns)))] if metrics else []


def _summary_table(tables: Tables, metrics: list[str]) -> str:
    frame = summary(tables)
    labels = list(frame.columns[: list(frame.columns).index("ok")].drop("cell"))
    if not frame["arm"].any():
        labels.remove("arm")
    metrics = [name for name in metrics if f"{name}_mean" in frame]
    counts = ["ok", "diverged", "failed"]
    lines = [[*labels, *counts, "ε", "ε (patient)", *metrics]]
    for row in records(frame.head(MOST_TABLE_ROWS)):
        lines.append(
            [plain(row[name]) for name in (*labels, *counts)]
            + [budget(row["epsilon"]), budget(row["epsilon_patient"])]
            + [score_and_spread(row[f"{name}_mean"], row[f"{name}_std"]) for name in metrics]
        )
    return markdown_table(lines) + (
        f"\n\nThe first {MOST_TABLE_ROWS} of {len(frame):,} rows; summary.parquet has them all."
        * (len(frame) > MOST_TABLE_ROWS)
    )
