"""Turns a stored run into an exported model and its card."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

from fedcvr_ray.datasets.held_out import site_scaler
from fedcvr_ray.datasets.scaling import Scaler, fixed_scaler
from fedcvr_ray.datasets.sites import Dataset
from fedcvr_ray.errors import InputError
from fedcvr_ray.export.card import model_card
from fedcvr_ray.export.package import ANY_SITE, Package, probe_logits
from fedcvr_ray.results.packing import write_atomically
from fedcvr_ray.results.record import RunRecord
from fedcvr_ray.settings import Settings
from fedcvr_ray.study.stored import stored_run
from fedcvr_ray.training.model import build_model

SUFFIX = ".safetensors"
_WITHOUT_A_NETWORK = {
    "site-only": "site-only trains a model for each site, and none is kept",
    "pooled-boosting": "pooled-boosting is a set of trees, not a network that torch can load",
    "site-prevalence": "site-prevalence has no model, only each site's share of positives",
}


def export_run(
    folder: Path, run_id: str, out: Path | None = None, share_diagnostics: bool = False
) -> tuple[Path, Path]:
    """Returns the paths of the model and of its card."""
    run, dataset, record = stored_run(folder, run_id)
    settings, model, inputs = run.settings, run.model, len(dataset.feature_names)
    if (reason := _obstacle(settings, record)) or record.weights is None:
        raise InputError(f"Run {record.run_id} has no single model to export: {reason}.")
    if settings.strategy == "pooled-logistic":
        settings = replace(settings, model="logistic")
        model = build_model(settings, inputs, None)
    path = _target(out or folder / "exports", record.run_id)

    scalers = _scalers(dataset, settings)
    row = record.summary | {"model": settings.model} | _voided(dataset, scalers, record.summary)
    diagnostics = dataset.public or share_diagnostics
    card = model_card(
        replace(record, summary=row),
        sites=[site.name for site in dataset.sites],
        label=dataset.schema.label.name,
        features=list(dataset.schema.features),
        credits=dataset.credits,
        benchmark=bool(
            dataset.public if settings.benchmark_data is None else settings.benchmark_data
        ),
        scaled_by_site=ANY_SITE not in scalers,
        diagnostics=diagnostics,
    )
    package = Package(
        settings.model,
        model.state_dict(record.weights),
        dataset.schema,
        scalers,
        float(row["threshold"]),
        probe_logits(model, record.weights, inputs),
        _privacy(row),
        card,
    )
    card_path = path.with_suffix(".card.md")
    write_atomically(path, package.to_bytes())
    write_atomically(card_path, card.encode())
    return path, card_path


def _obstacle(settings: Settings, record: RunRecord) -> str | None:
    if record.summary["status"] == "diverged":
        return f"it diverged in round {record.summary['diverged_round']}. Choose an ok run"
    if settings.strategy in _WITHOUT_A_NETWORK:
        return f"{_WITHOUT_A_NETWORK[settings.strategy]}. Choose another strategy's run"
    if settings.finetune_epochs:
        return "each site fine-tuned its own copy. Export the same run with finetune_epochs = 0"
    return None


def _target(out: Path, run_id: str) -> Path:
    """Only an earlier export is ever overwritten."""
    if out.suffix != SUFFIX or out.is_dir():
        out /= f"{run_id}{SUFFIX}"
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        if out.exists():
            Package.read(out)
    except OSError as error:
        raise InputError(f"--out {out.parent}: {error.strerror}. Choose another place.") from None
    except InputError:
        raise InputError(f"--out {out} exists and is not an export. Choose another name.") from None
    return out


def _scalers(dataset: Dataset, settings: Settings) -> dict[str, Scaler]:
    if settings.preprocessing == "fixed":
        return {ANY_SITE: fixed_scaler(dataset.schema)}
    return {site.name: site_scaler(site, dataset.schema, settings, False) for site in dataset.sites}


def _voided(dataset: Dataset, scalers: dict[str, Scaler], row: dict[str, Any]) -> dict[str, Any]:
    """A guarantee covers the weights, and not statistics of the rows that travel with them."""
    if ANY_SITE not in scalers:
        carried = "each site's medians, means and deviations"
    elif not dataset.schema.public:
        carried = "a schema whose constants are not marked as public"
    else:
        return {}
    note = f"This export has no privacy guarantee: it carries {carried}, without noise."
    notes = " ".join(filter(None, [row["privacy_note"], note]))
    return {"epsilon": math.inf, "epsilon_patient": math.inf, "privacy_note": notes}


def _privacy(row: dict[str, Any]) -> dict[str, Any]:
    """JSON has no infinity, so null stands for no guarantee."""
    epsilons = {name: row[name] for name in ("epsilon", "epsilon_patient")}
    return {name: None if math.isinf(value) else value for name, value in epsilons.items()} | {
        name: row[name] for name in ("delta", "privacy_unit", "privacy_note")
    }
