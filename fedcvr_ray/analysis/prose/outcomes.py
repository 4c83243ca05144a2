"""What is said of a time to an event, of classes and of a number."""

import math

from fedcvr_ray.analysis.evidence.cells import CellResults, distinct
from fedcvr_ray.analysis.evidence.study import Evidence
from fedcvr_ray.analysis.wording import METRIC_NAMES, listed, percent, plain, rough, score

SHOWN = {
    "binary": ("auc", "brier"),
    "survival": ("c_index", "auc", "brier"),
    "classes": ("accuracy", "log_loss", "auc"),
    "number": ("r2", "mse"),
}
_METHODS = {
    "survival": (
        "The time to the event was modelled by interval hazards, with one risk score and an "
        "intercept for each interval. Concordance is Harrell's, with follow-up cut at the horizon. "
        "The AUC, Brier score and calibration are at the horizon, with inverse probability of "
        "censoring weights. Competing risks are not modelled."
    ),
    "classes": (
        "Classes were modelled by a softmax. The AUC is the mean of each class's against the rest, "
        "and the Brier score is summed over the classes."
    ),
    "number": "The number was fitted by least squares. Errors are in the label's own unit.",
}


def outcome_methods(evidence: Evidence) -> list[str]:
    return distinct(_METHODS.get(kind) for kind in evidence.kinds)


def main_figures(cell: CellResults, but: str = "") -> str:
    """Such as "accuracy 0.476 and log loss 1.143". It is empty if none is known."""
    means = {name: cell.estimate(name).mean for name in SHOWN[cell.kind] if name != but}
    known = [f"{METRIC_NAMES[n]} {score(mean, n)}" for n, mean in means.items() if mean is not None]
    return listed(known) if known else ""


def what_it_means(cell: CellResults, leading: str) -> list[str]:
    """The sentences that put a model's leading figure in context."""

    def mean(name: str) -> float | None:
        return cell.estimate(name).mean

    if cell.kind == "binary":
        return []
    sentences = ["A concordance of 0.5 is chance, and 1 is perfect."] * (leading == "c_index")
    sentences += ["An R² of 0 is no better than the mean, and 1 is perfect."] * (leading == "r2")
    if others := main_figures(cell, but=leading):
        sentences.append(f"It has {others}.")
    if (error := mean("mse")) is not None:
        sentences.append(f"A prediction is typically off by {rough(math.sqrt(error))}.")
    if mean("observed_risk") is not None:
        sentences.append(
            f"By time {plain(cell.typical['horizon'])}, it predicts an event for "
            f"{percent(mean('mean_risk'))}, against {percent(mean('observed_risk'))} observed. "
            "Competing risks are not modelled."
        )
    return sentences
