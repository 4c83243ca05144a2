"""Sentences for the methods section on the conditions that a study puts its methods under."""

from collections.abc import Callable
from typing import Any

from fedcvr_ray.analysis.evidence.cells import distinct
from fedcvr_ray.analysis.evidence.study import Evidence
from fedcvr_ray.analysis.wording import listed, percent, plain

_SENTENCES: dict[str, tuple[str, Callable[[Any], str]]] = {
    "split_column": ("The column {} said which rows were tested.", plain),
    "client_momentum": ("Clients' SGD had momentum {}.", plain),
    "weight_decay": ("Weight decay was {}.", plain),
    "stragglers": (
        "In each round, a client finished only some of its steps with a chance of {}.",
        percent,
    ),
    "attackers": ("Attackers were {} of the clients, fixed for the run.", percent),
    "attack_scale": ("A sign-flipper sent −{} times its protected update.", plain),
    "tolerated": ("The trimmed mean and Krum allowed for {} of attackers.", percent),
}


def conditions_paragraph(evidence: Evidence) -> list[str]:
    sentences = []
    for name, (sentence, write) in _SENTENCES.items():
        values = distinct(run.get(name) for cell in evidence.federated for run in cell.runs)
        if any(values):
            sentences.append(sentence.format(listed(map(write, sorted(values)), 8, "or")))
    if any(run.get("personal_models") for run in evidence.runs):
        sentences.append("Where clients kept personal models, each was scored with its own.")
    return [" ".join(sentences)] * bool(sentences)
