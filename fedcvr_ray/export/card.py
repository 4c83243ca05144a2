"""The model card: what an export is, how well it did, and what it does and does not protect."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fedcvr_ray.arrays import Table
from fedcvr_ray.export.equation import Term
from fedcvr_ray.export.plain_torch import PLAIN_TORCH
from fedcvr_ray.measures import ALL_FIGURES, CALIBRATION, EQUATION_NOTES, MANY_SITES
from fedcvr_ray.privacy.statement import methods_paragraph
from fedcvr_ray.results.disclosure import RULE, shareable_record
from fedcvr_ray.results.escaping import markdown_table, markdown_text
from fedcvr_ray.results.record import DIAGNOSTICS, RunRecord
from fedcvr_ray.settings import DECLARED, NOISE_SETTINGS, is_built_in_model
from fedcvr_ray.version import __version__

_LEFT_OUT = ("seed", "split_seed", *NOISE_SETTINGS, "delta", "threshold")
"""The seeds would help to repeat the split, and the others are stated elsewhere on the card."""
_GROUP_COLUMNS = (
    "site", "attribute", "group", "rows", "positives", "auc", "recall", "precision", "brier",
    "c_index", "r2", "mse", *CALIBRATION,
)  # fmt: skip


def model_card(
    record: RunRecord,
    *,
    sites: Sequence[str],
    label: str,
    features: Sequence[str],
    credits: Sequence[str],
    benchmark: bool,
    scaled_by_site: bool,
    diagnostics: bool,
    notes: Sequence[str] = (),
    terms: Sequence[Term] = (),
) -> str:
    """Takes the run as stored, and applies the rule on small counts itself.

    `features` are the schema's names. The names of the model's inputs would show rare codes.
    """
    record = shareable_record(record, benchmark)
    row = record.summary
    flags = " --site NAME" * scaled_by_site
    flags += "" if is_built_in_model(row["model"]) else " --model file.py:Name"
    settings = [name for name in DECLARED if name not in _LEFT_OUT and row.get(name) is not None]
    named = ", ".join(sites) if len(sites) <= MANY_SITES else f"{len(sites):,}"
    parts = [
        f"# Model card: {markdown_text(row['model'])}, trained by {markdown_text(row['strategy'])}",
        "**Not for clinical use.** This model comes from a simulation, for research on federated "
        "learning. It is not a medical device and has not been validated for any patient's care.",
        f"Run {record.run_id}, exported by fedcvr-ray {__version__}. {_outputs(row)}",
        "## Data",
        markdown_text(
            f"Sites: {named}. {_sizes(row)}Label: {label}. Features: {', '.join(features)}."
        ),
        *map(markdown_text, credits),
        "## Results on held-out rows",
        *([] if benchmark else [RULE]),
        _pairs({name: row[name] for name in ALL_FIGURES if name in row}, "metric"),
        *filter(None, (_groups(record.tables.get(name, {})) for name in ("sites", "subgroups"))),
        *_equation(terms, row.get("label_kind") or "binary"),
        "## Privacy",
        markdown_text(methods_paragraph(row)),
        *_scope(row, benchmark),
        *map(markdown_text, notes),
        "## Settings",
        _pairs({name: str(row[name]) for name in settings}, "setting"),
        *(_diagnostics(record.tables.get("rounds", {})) if diagnostics else []),
        "## Use",
        f"```sh\nfedcvr predict MODEL.safetensors rows.csv{flags}\n```",
        f"With torch alone:\n\n```python\n{PLAIN_TORCH}```",
    ]
    return "\n\n".join(parts) + "\n"


def _outputs(row: dict[str, Any]) -> str:
    kind = row.get("label_kind") or "binary"
    if kind == "binary":
        return f"A row counts as positive from a risk of {row['threshold']:g}."
    if kind == "survival":
        return (
            f"It gives the risk of an event by the end of each interval, up to {row['horizon']:g}. "
            "Competing risks are not modelled."
        )
    return "It predicts a number." if kind == "number" else "It gives each class's probability."


def _equation(terms: Sequence[Term], kind: str) -> list[str]:
    if not terms:
        return []
    rows = [["term", "coefficient", "odds ratio", "95% interval", "a gap counts as"]]
    for term in terms:
        name = f"{term.term} ({term.against})" if term.against else term.term
        ends = "–" if term.low is None else f"{term.low:.4g} to {term.high:.4g}"
        ratio, gap = ("–" if n is None else f"{n:.4g}" for n in (term.odds_ratio, term.gap_value))
        rows.append([name, f"{term.coefficient:.6g}", ratio, ends, gap])
    if all(term.low is None for term in terms):
        rows = [row[:3] + row[4:] for row in rows]
    if kind == "number":
        rows = [row[:2] + row[3:] for row in rows]
    return ["## Equation", EQUATION_NOTES[kind], markdown_table(rows)]


def _sizes(row: dict[str, Any]) -> str:
    sentences = ""
    for part, name in (("training", "Training"), ("test", "Test")):
        rows, patients = row.get(f"{part}_rows"), row.get(f"{part}_patients")
        if rows is not None:
            whose = "" if patients in (None, rows) else f", of {patients:,} patients"
            sentences += f"{name} rows: {rows:,}{whose}. "
    if (unlabelled := row.get("unlabelled_rows", 0)) != 0:
        count = "withheld" if unlabelled is None else f"{unlabelled:,}"
        sentences += f"Rows with no label, which were not used: {count}. "
    return sentences


def _scope(row: dict[str, Any], benchmark: bool) -> list[str]:
    if math.isinf(row["epsilon"]):
        return []
    if benchmark:
        return [
            "**This model protects nobody, and its ε is nominal.** The data are a public "
            "benchmark, so the noise can be drawn again from the seed."
        ]
    return ["The counts and results on this card carry no noise."]


def _diagnostics(rounds: Table) -> list[str]:
    last = {name: rounds[name][-1] for name in DIAGNOSTICS if name in rounds}
    heading = ["## Diagnostics", "From the last round. They lie outside any guarantee."]
    return [*heading, _pairs(last, "diagnostic")] if last else []


def _pairs(values: dict[str, Any], kind: str) -> str:
    return markdown_table([[kind, "value"], *([name, _shown(values[name])] for name in values)])


def _groups(table: Table) -> str:
    """A row for each site or subgroup that has held-out rows to show."""
    if not table or not len(shown := np.flatnonzero(table["rows"] > 0)):
        return ""
    note, count = "", len(shown)
    if count > MANY_SITES:
        shown = np.argsort(-np.nan_to_num(table["rows"]), kind="stable")[:MANY_SITES]
        note = f"\n\nThese are the {MANY_SITES} largest of {count:,}."
    columns = {
        name: table[name][shown].astype(int)
        if name in ("rows", "positives")
        else table[name][shown]
        for name in _GROUP_COLUMNS
        if name in table
    }
    rows = zip(*(column.tolist() for column in columns.values()), strict=True)
    return markdown_table([list(columns), *(list(map(_shown, row)) for row in rows)]) + note


def _shown(value: Any) -> str:
    if isinstance(value, float):
        return "–" if math.isnan(value) else f"{value:.3f}"
    return "–" if value is None else str(value)
