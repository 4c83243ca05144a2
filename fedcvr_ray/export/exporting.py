"""Turns a stored run into an exported model and its card."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

from fedcvr_ray.arrays import Floats
from fedcvr_ray.errors import InputError
from fedcvr_ray.export.card import model_card
from fedcvr_ray.export.equation import equation
from fedcvr_ray.export.package import Package
from fedcvr_ray.export.withholding import shareable_recipe
from fedcvr_ray.results.disclosure import shareable_guarantee
from fedcvr_ray.results.packing import write_atomically
from fedcvr_ray.results.record import RunRecord
from fedcvr_ray.settings import score_column
from fedcvr_ray.study.stored import stored_run, trained_model
from fedcvr_ray.study.trained import TrainedModel

SUFFIX = ".safetensors"
_WITHOUT_A_NETWORK = {
    "site-only": "site-only trains a model for each site, and none is kept",
    "pooled-boosting": "pooled-boosting is a set of trees, not a network that torch can load",
    "site-prevalence": "site-prevalence has no model, only each site's share of positives",
}
_ON_A_BENCHMARK = (
    "This ε is nominal: the data are a benchmark, so the noise can be drawn again from the seed, "
    "and the model protects nobody."
)
_IN_FORMAT_1 = (
    "This ε is nominal: version 0.1.0 split the rows by their labels and took each row for a "
    "person, so the true ε can be higher. Make the run again for a guarantee."
)


def export_run(
    folder: Path, run_id: str, out: Path | None = None, share_diagnostics: bool = False
) -> tuple[Path, Path]:
    """Returns the paths of the model and of its card."""
    stored = stored_run(folder, run_id)
    weights = single_weights(stored.record)
    package = package_of(stored.record, trained_model(stored, weights), share_diagnostics)
    return write_export(package, out or folder / "exports", stored.record.run_id)


def write_export(package: Package, out: Path, name: str) -> tuple[Path, Path]:
    """If `out` is a folder, the file in it takes `name`."""
    path = _target(out, name)
    card_path = path.with_suffix(".card.md")
    write_atomically(path, package.to_bytes())
    write_atomically(card_path, package.card.encode())
    return path, card_path


def single_weights(record: RunRecord) -> Floats:
    """The weights of a run that has one model, which torch can load."""
    row = record.summary
    if row["status"] == "diverged":
        reason = f"it diverged in round {row['diverged_round']}. Choose an ok run"
    elif row["strategy"] in _WITHOUT_A_NETWORK:
        reason = f"{_WITHOUT_A_NETWORK[row['strategy']]}. Choose another strategy's run"
    elif score_column(row["strategy"]):
        reason = "it is a score that the file already holds. Choose another strategy's run"
    elif row["finetune_epochs"]:
        reason = "each site fine-tuned its own copy. Export the same run with finetune_epochs = 0"
    elif row.get("personal_models"):
        reason = "each site has a personal model, and none is kept. Choose another strategy's run"
    elif record.weights is None:
        reason = "it was a candidate in a search. Choose a run from runs.parquet"
    else:
        return record.weights
    raise InputError(f"Run {record.run_id} has no single model: {reason}.")


def package_of(record: RunRecord, trained: TrainedModel, share_diagnostics: bool) -> Package:
    data, weights = trained.data, single_weights(record)
    benchmark = data.people is None
    recipe, notes = shareable_recipe(trained)
    row: dict[str, Any] = record.summary | {"model": trained.name, "benchmark_data": benchmark}
    row |= _qualified_guarantee(record, trained)
    if row["nominal"] and not benchmark:
        notes = [row["privacy_note"], *notes]
    card = model_card(
        replace(record, summary=row),
        sites=data.sites,
        label=data.schema.label.name,
        features=list(data.schema.features),
        credits=data.credits,
        benchmark=benchmark,
        scaled_by_site=trained.scalers is not None,
        diagnostics=benchmark or share_diagnostics,
        notes=notes,
        terms=equation(trained, weights),
    )
    return Package(
        trained.name,
        trained.settings,
        *trained.network(weights),
        recipe,
        row["threshold"] and float(row["threshold"]),
        _privacy(row if benchmark else row | shareable_guarantee(row)),
        card,
    )


def _target(out: Path, name: str) -> Path:
    """Only an earlier export is ever overwritten."""
    if out.suffix != SUFFIX or out.is_dir():
        out /= f"{name}{SUFFIX}"
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        if out.exists():
            Package.read(out)
    except OSError as error:
        raise InputError(f"{out.parent}: {error.strerror}. Choose another place.") from None
    except InputError:
        raise InputError(f"{out} exists and is not an export. Choose another name.") from None
    return out


def _qualified_guarantee(record: RunRecord, trained: TrainedModel) -> dict[str, Any]:
    """The columns of the run's row that say what the export's ε is worth."""
    row, data = record.summary, trained.data
    changes: dict[str, Any] = {"nominal": False}
    # A guarantee covers the weights, and not statistics of the rows that travel with them.
    if trained.scalers or not data.schema.public:
        carried = (
            "each site's medians, means and deviations"
            if trained.scalers
            else "a schema whose constants are not marked as public"
        )
        note = f"This export has no privacy guarantee: it carries {carried}, without noise."
        changes |= {"epsilon": math.inf, "epsilon_patient": math.inf}
    elif math.isinf(row["epsilon"]):
        return changes
    elif data.people is None:
        note, changes["nominal"] = _ON_A_BENCHMARK, True
    elif record.description is None:
        note, changes["nominal"] = _IN_FORMAT_1, True
    else:
        return changes
    return changes | {"privacy_note": " ".join(filter(None, [row["privacy_note"], note]))}


def _privacy(row: dict[str, Any]) -> dict[str, Any]:
    """JSON has no infinity, so null stands for no guarantee."""
    epsilons = {name: row[name] for name in ("epsilon", "epsilon_patient")}
    return {name: None if math.isinf(value) else value for name, value in epsilons.items()} | {
        name: row[name] for name in ("delta", "nominal", "privacy_unit", "privacy_note")
    }
