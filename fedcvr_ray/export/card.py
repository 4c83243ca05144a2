"""The model card: what an export is, how well it did, and what it does and does not protect."""

import math
from typing import Any

from fedcvr_ray.arrays import Table
from fedcvr_ray.datasets.sites import Dataset
from fedcvr_ray.measures import METRICS
from fedcvr_ray.privacy.statement import methods_paragraph
from fedcvr_ray.results.markdown import markdown_table, markdown_text
from fedcvr_ray.results.record import DIAGNOSTICS, RunRecord
from fedcvr_ray.settings import DECLARED, NOISE_SETTINGS, is_built_in_model
from fedcvr_ray.version import __version__

PLAIN_TORCH = """\
import json, torch
from safetensors import safe_open
from safetensors.torch import load_file


def risks(path, rows, site="", module=None):
    \"""Each row is a dict of numbers under the schema's names. Leave gaps out.\"""
    with safe_open(path, "pt") as file:
        preprocessing = json.loads(file.metadata()["preprocessing"])
    state = load_file(path)
    if module is None:
        layers = []
        for i in range(0, len(state) // 2 * 3, 3):
            outputs, inputs = state[f"{i}.weight"].shape
            layers += [torch.nn.Linear(inputs, outputs), torch.nn.ReLU(), torch.nn.Dropout()]
        module = torch.nn.Sequential(*layers[:-2])
    module.load_state_dict(state)

    def value(row, one):
        found = next((row[name] for name in one["columns"] if name in row), None)
        if found is None or found in one["gaps"]:
            return torch.nan
        return found if one["equals"] is None else found == one["equals"]

    x = [[float(value(row, one)) for one in preprocessing["inputs"]] for row in rows]
    x = torch.tensor(x, dtype=torch.float32).double()
    scaler = {k: x.new_tensor(v) for k, v in preprocessing["scalers"][site].items()}
    x = (torch.where(x.isnan(), scaler["fill"], x) - scaler["centre"]) / scaler["scale"]
    with torch.no_grad():
        return module.eval()(x.float()).reshape(-1).double().sigmoid()
"""
_LEFT_OUT = ("seed", "split_seed", *NOISE_SETTINGS, "delta", "threshold")
"""Seeds are no one else's business, and the others have a section of their own."""


def model_card(record: RunRecord, dataset: Dataset, diagnostics: bool) -> str:
    row = record.summary
    settings = [name for name in DECLARED if name not in _LEFT_OUT and row.get(name) is not None]
    parts = [
        f"# Model card: {markdown_text(row['model'])}, trained by {markdown_text(row['strategy'])}",
        "**Not for clinical use.** This model comes from a simulation, for research on federated "
        "learning. It is not a medical device and has not been validated for any patient's care.",
        f"Run {record.run_id}, exported by fedcvr-ray {__version__}. A row counts as positive "
        f"from a risk of {row['threshold']:g}.",
        "## Data",
        markdown_text(
            f"Sites: {', '.join(site.name for site in dataset.sites)}. "
            f"{row['training_rows']:,} rows trained it, and {row['test_rows']:,} tested it. "
            f"Label: {dataset.schema.label.name}. Inputs: {', '.join(dataset.feature_names)}."
        ),
        *map(markdown_text, dataset.credits),
        "## Results on held-out rows",
        _pairs({name: row[name] for name in METRICS}, "metric"),
        *(_table(record.tables[name]) for name in ("sites", "subgroups") if name in record.tables),
        "## Privacy",
        markdown_text(methods_paragraph(row)),
        *_caveats(row, dataset),
        "## Settings",
        _pairs({name: str(row[name]) for name in settings}, "setting"),
        *(_diagnostics(record.tables.get("rounds", {})) if diagnostics else []),
        "## Use",
        f"```sh\nfedcvr predict MODEL.safetensors rows.csv{_flags(row, dataset)}\n```",
        f"With torch alone:\n\n```python\n{PLAIN_TORCH}```",
    ]
    return "\n\n".join(parts) + "\n"


def _caveats(row: dict[str, Any], dataset: Dataset) -> list[str]:
    if math.isinf(row["epsilon"]):
        return []
    repeatable = (
        " These data are public, so the noise can be drawn again from the study's settings: "
        "ε is what the same run would guarantee with a secret key."
    )
    return ["The counts and results on this card carry no noise." + repeatable * dataset.public]


def _flags(row: dict[str, Any], dataset: Dataset) -> str:
    by_site = row["preprocessing"] == "site" or any(site.like_flamby for site in dataset.sites)
    own_model = not is_built_in_model(row["model"])
    return " --site NAME" * by_site + " --model file.py:Name" * own_model


def _diagnostics(rounds: Table) -> list[str]:
    last = {name: rounds[name][-1] for name in DIAGNOSTICS if name in rounds}
    heading = ["## Diagnostics", "From the last round. They lie outside any guarantee."]
    return [*heading, _pairs(last, "diagnostic")] if last else []


def _pairs(values: dict[str, Any], kind: str) -> str:
    return markdown_table([[kind, "value"], *([name, _shown(values[name])] for name in values)])


def _table(table: Table) -> str:
    rows = zip(*(column.tolist() for column in table.values()), strict=True)
    return markdown_table([list(table), *(list(map(_shown, row)) for row in rows)])


def _shown(value: Any) -> str:
    if isinstance(value, float):
        return "–" if math.isnan(value) else f"{value:.3f}"
    return "–" if value is None else str(value)
