"""A run's guarantee in words, for a methods section."""

import math
from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np

from fedcvr_ray.privacy.mechanisms import MECHANISMS
from fedcvr_ray.rounding import format_delta, format_epsilon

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


def methods_paragraph(given: Mapping[str, Any]) -> str:
    """`given` is a row of the runs table."""
    row = {name: value for name, value in given.items() if _is_known(value)}
    noised = row.get("sigma") and "mechanism" in row  # A baseline without noise has none.
    sentences = [_training(row)] if noised else []
    if math.isinf(row.get("epsilon", math.inf)):
        sentences += [
            "The model is not differentially private (ε = ∞).",
            row.get("privacy_note", ""),
        ]
    else:
        sentences += [_guarantee(row), row.get("privacy_accounting", ""), _OUTSIDE]
    return " ".join(filter(None, sentences))


def _is_known(value: Any) -> bool:
    """Tables spell a null as None, NaN or NA."""
    return isinstance(value, str | np.bool_) or (isinstance(value, Real) and not math.isnan(value))


def _training(row: Mapping[str, Any]) -> str:
    if row.get("adaptive_clip") or not isinstance(row.get("clip"), Real):
        bound = "a privately tracked median norm C (Andrew et al. 2021), whose cost ε includes"
    else:
        bound = f"L2 norm C = {row['clip']:g}"
    noise = f"Gaussian noise of deviation σC (σ = {row['sigma']:.5g})"
    sentences = [_who_trained(row), MECHANISMS[row["mechanism"]].describe(row, bound, noise)]
    if row.get("bound") == "inputs":
        sentences.append("Before clipping, rows were weighted down by the norm of their inputs.")
    if share := row.get("average_last"):
        sentences.append(f"The model is the mean of the last {share:.0%} of the rounds' weights.")
    if epochs := row.get("finetune_epochs"):
        sentences.append(f"Each site then fine-tuned the model (epochs: {epochs:,.0f}).")
    return " ".join(sentences)


def _who_trained(row: Mapping[str, Any]) -> str:
    rounds = f"for {row['rounds']:,.0f} rounds"
    if row["strategy"] == "site-only":
        return f"Each site trained alone {rounds}, as a client with no server."
    if row["strategy"] == "pooled":
        return f"One trusted client held all sites' rows, and trained {rounds}."
    cohort = row.get("clients_per_round")
    rate = min(1.0, cohort / row["clients"]) if cohort else row.get("participation", 1.0)
    who = "all taking part" if rate == 1 else f"each asked with probability {rate:.4g} (Poisson)"
    clients = "One client" if row["clients"] == 1 else f"{row['clients']:,.0f} clients"
    return f"{clients} trained {rounds}, {who}."


def _guarantee(row: Mapping[str, Any]) -> str:
    mechanism = MECHANISMS[row["mechanism"]]
    sentences = [
        f"The weights are (ε = {format_epsilon(row['epsilon'])}, δ = {format_delta(row['delta'])})-"
        f"differentially private for {mechanism.neighbours}.",
        ""
        if math.isinf(row["epsilon_patient"])
        else "When one patient's rows are replaced by others, "
        f"ε = {format_epsilon(row['epsilon_patient'])} at the same δ.",
        row.get("privacy_note", ""),
        # A run of format 1 has no such column, and its split read the labels.
        _NOMINAL if row.get("benchmark_data", True) else _ROSTER,
    ]
    if not mechanism.by_patient:
        sentences.append("Where an institution is divided into clients, ε is one client's.")
    return " ".join(filter(None, sentences))
