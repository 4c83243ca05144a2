"""A run's guarantee in words, for a methods section."""

import math
from collections.abc import Mapping
from numbers import Real
from typing import Any

from fedcvr_ray.privacy.rounding import format_delta, format_epsilon
from fedcvr_ray.settings import BASELINES

_NEIGHBOURS = {
    "local": "one client's data against none (it then sends noise alone)",
    "central": "one client, added or removed",
    "record": "one patient, added or removed",
}
_ROSTER = (
    "Who is a patient at which site is taken to be public, and decides all sizes, rates and "
    "denominators; the guarantee covers everything in a patient's rows."
)
_NOMINAL = (
    "This ε is nominal: it takes the split, the partition and each site's scaling as given, and "
    "sizes, rates and step counts as public."
)
_OUTSIDE = (
    "The guarantee covers the weights of this one run; runs on the same rows compose. "
    "Hyperparameter tuning, evaluation metrics, tuned thresholds and training diagnostics lie "
    "outside it. The noise is simulated in floating point and is not hardened against attack."
)


def methods_paragraph(row: Mapping[str, Any]) -> str:
    """`row` is a row of the runs table."""
    epsilon = _number(row, "epsilon")
    noised = _number(row, "sigma") and row["strategy"] not in BASELINES
    sentences = [_training(row)] if noised else []
    if epsilon is None or math.isinf(epsilon):
        sentences += ["The model is not differentially private (ε = ∞).", row["privacy_note"]]
    else:
        sentences += [_guarantee(row), _accounting(row), _OUTSIDE]
    return " ".join(sentence for sentence in sentences if isinstance(sentence, str) and sentence)


def _number(row: Mapping[str, Any], name: str) -> float | None:
    """Tables spell a null as None, NaN or NA."""
    value = row.get(name)
    return float(value) if isinstance(value, Real) and not math.isnan(value) else None


def _participation(row: Mapping[str, Any]) -> float:
    cohort = _number(row, "clients_per_round")
    return min(1.0, cohort / row["clients"]) if cohort else _number(row, "participation") or 1.0


def _training(row: Mapping[str, Any]) -> str:
    rate, clip = _participation(row), _number(row, "clip")
    who = "all taking part" if rate == 1 else f"each asked with probability {rate:.4g} (Poisson)"
    opening = f"{row['clients']:,.0f} clients trained for {row['rounds']:,.0f} rounds, {who}."
    if clip is None or _number(row, "adaptive_clip"):
        bound = "a privately tracked median norm C (Andrew et al. 2021), whose cost ε includes"
    else:
        bound = f"L2 norm C = {clip:g}"
    noise = f"Gaussian noise of deviation σC (σ = {row['sigma']:.5g})"
    if row["mechanism"] == "local":
        return (
            f"{opening} Each client clipped its update to {bound} and added {noise}, so nobody "
            "is trusted."
        )
    if row["mechanism"] == "central":
        return (
            f"{opening} Each update was clipped to {bound}. A trusted server added {noise} to "
            "their sum and divided it by the expected number of clients."
        )
    batch_rate = _number(row, "sampling_rate")
    batches = f"{batch_rate:g}" if batch_rate else f"min(1, {row['batch_size']:.0f}/patients)"
    unit = "step" if _number(row, "local_steps") else "epoch"
    count = row[f"local_{unit}s"]
    varies = row.get("privacy_target") != "sigma" and (not batch_rate or rate < 1)
    return (
        f"{opening} Clients ran DP-SGD for {count:,.0f} {unit if count == 1 else unit + 's'} a "
        f"round on Poisson batches at rate {batches}, clipping each patient's gradient to "
        f"{bound} and adding {noise} to each batch's sum, so nobody is trusted."
        + " Each client's σ was calibrated to its own rate and steps; that is the largest."
        * varies
    )


def _guarantee(row: Mapping[str, Any]) -> str:
    if math.isinf(row["epsilon_patient"]):
        patient = row["privacy_note"]
    else:
        patient = (
            f"When one patient's rows are replaced by others, ε = "
            f"{format_epsilon(row['epsilon_patient'])} at the same δ."
        )
    text = (
        f"The weights are (ε = {format_epsilon(row['epsilon'])}, δ = {format_delta(row['delta'])})-"
        f"differentially private for {_NEIGHBOURS[row['mechanism']]}. {patient} "
    )
    # A run of format 1 has no such column, and its split read the labels.
    if _number(row, "benchmark_data") != 0:
        text += _NOMINAL
    else:
        text += _ROSTER
    if row["mechanism"] != "record":
        text += " Where an institution is divided into clients, ε is one client's and not its own."
    return text


def _accounting(row: Mapping[str, Any]) -> str:
    partial = _participation(row) < 1
    if row["mechanism"] == "record":
        sampled = _number(row, "sampling_rate") != 1
    else:
        sampled = row["mechanism"] == "central" and partial
    if sampled:
        text = "ε is an upper bound from privacy loss distributions (Google's dp-accounting)"
    else:
        text = "ε is exact for the composed Gaussian mechanism (Balle and Wang 2018)"
    if row["mechanism"] == "central":
        return f"{text}."
    schedule = " on a schedule drawn beforehand, with no amplification from sampling clients"
    return f"{text}, for the most exposed client{schedule * partial}."
