"""What a study's runs guarantee, in words."""

import math

from fedcvr_ray.analysis.evidence.cells import CellResults, grouped
from fedcvr_ray.analysis.evidence.featured import WEAK_EPSILON
from fedcvr_ray.analysis.evidence.inference import Row
from fedcvr_ray.analysis.evidence.study import Evidence
from fedcvr_ray.analysis.wording import (
    budget,
    budgets,
    capital,
    counted,
    listed,
    span,
)
from fedcvr_ray.privacy.accounting import gaussian_epsilon
from fedcvr_ray.results.disclosure import is_benchmark
from fedcvr_ray.rounding import format_delta

_WHO_IS_ONE = (
    "A patient's ε takes the schema's word for which rows are one person, and that nobody is a "
    "patient at two sites. "
)


def holds(epsilon: float | None) -> bool:
    return epsilon is not None and math.isfinite(epsilon)


def guarantee(cell: CellResults) -> str:
    if holds(patient := cell.worst("epsilon_patient")):
        return f"patient ε = {budget(patient)}"
    if holds(epsilon := cell.worst("epsilon")):
        return f"ε = {budget(epsilon)}, none per patient"
    return "no guarantee"


def withheld_rounds(evidence: Evidence) -> list[str]:
    short = {run["run_id"]: run for run in evidence.runs if run.get("rounds_withheld")}.values()
    if not short:
        return []
    withheld, rounds = (sum(run[name] for run in short) for name in ("rounds_withheld", "rounds"))
    return [
        f"In {counted(len(short), 'run')}, {withheld:,.0f} of {rounds:,.0f} rounds released "
        "nothing, because too few clients answered for their shares of the noise to be enough."
    ]


def together(runs: list[Row]) -> tuple[float, float]:
    """The patient ε and δ of publishing all these runs' weights.

    Gaussian runs compose exactly. The ε and δ of any others are added, which is a looser bound.
    """
    gaussian = [run for run in runs if run.get("privacy_mu")]
    others = [run for run in runs if not run.get("privacy_mu")]
    epsilon, delta = (
        math.fsum(run[name] for run in others) for name in ("epsilon_patient", "delta")
    )
    if gaussian:
        shared = max(run["delta"] for run in gaussian)
        epsilon += gaussian_epsilon(math.hypot(*(run["privacy_mu"] for run in gaussian)), shared)
        delta += shared
    return epsilon, delta


def all_together(evidence: Evidence) -> list[str]:
    runs = {run["run_id"]: run for run in evidence.runs if run["status"] != "failed"}.values()
    private = [run for run in runs if holds(run["epsilon_patient"])]
    if len(private) < 2:
        return []

    def cost(some: list[Row]) -> str:
        epsilon, delta = together(some)
        return f"patient ε = {budget(epsilon)} at δ = {format_delta(min(delta, 1))}"

    text = f"Publishing the weights of all {len(private):,} private runs would cost {cost(private)}"
    strong = [run for run in private if run["epsilon_patient"] <= WEAK_EPSILON]
    if 1 < len(strong) < len(private):
        text += (
            f", and those of the {len(strong):,} whose ε is at most {WEAK_EPSILON}, {cost(strong)}"
        )
    text += ". This takes every patient to have trained in every run."
    if len(private) < len(runs):
        text += " The study's other runs promise a patient nothing."
    return [text]


def privacy_paragraphs(evidence: Evidence) -> list[str]:
    runs = [run for run in evidence.runs if run["status"] != "failed"]
    covered = [run for run in runs if holds(run["epsilon"])]
    paragraphs = []
    by_unit = grouped(covered, lambda run: (run["mechanism"], run["privacy_unit"]))
    for (mechanism, unit), group in by_unit.items():
        patient = [run["epsilon_patient"] for run in group if holds(run["epsilon_patient"])]
        deltas = [run["delta"] for run in group]
        text = (
            f"Under the {mechanism} mechanism ({counted(len(group), 'run')}), "
            f"ε = {budgets([run['epsilon'] for run in group])} at "
            f"δ = {span(format_delta(min(deltas)), format_delta(max(deltas)))}, over all rounds. "
            f"Its unit is one {unit}."
        )
        if patient:
            text += f" When all of one patient's data are replaced, ε = {budgets(patient)}."
        if len(patient) < len(group):
            text += f" For {len(group) - len(patient):,} of them there is no per-patient guarantee."
        if mechanism == "secure":
            shares = listed((f"{run['honest_share']:.0%}" for run in group), joiner="or")
            text += (
                " It holds only if the server sees nothing but the sum of the messages, and "
                f"{shares} of the quorum of clients add their share of the noise and keep it "
                "secret. The secure aggregation protocol itself is not simulated."
            )
        paragraphs.append(text)
    paragraphs += withheld_rounds(evidence) + all_together(evidence)
    if not covered:
        paragraphs.append("No run has a privacy guarantee (ε = ∞).")
    elif uncovered := sum(not (holds(run["epsilon"]) or run["privacy_note"]) for run in runs):
        paragraphs.append(f"There is no guarantee (ε = ∞) for {counted(uncovered, 'run')}.")
    for note, group in grouped(runs, lambda run: run["privacy_note"]).items():
        if note:
            paragraphs.append(f"{capital(note).rstrip('.')} ({counted(len(group), 'run')}).")
    if covered:
        divided = (
            "Where a site is divided into clients, an ε for one client does not cover it all. "
        )
        paragraphs.append(
            "Each ε covers the weights of one run, and runs on the same rows compose. Tuning, "
            "tuned thresholds, diagnostics and every metric in this report lie outside it. "
            + _WHO_IS_ONE * (not evidence.info.public_data)
            + divided * any(unit == "client" for _, unit in by_unit)
            + "The noise is floating-point and is not hardened: this is a simulation."
        )
    if nominal := sum(is_benchmark(run, evidence.info) for run in covered):
        paragraphs.append(
            f"The data of {counted(nominal, 'run')} with an ε are a public benchmark. That ε is "
            "nominal: the noise can be drawn again from the seed, so it protects nobody."
        )
    return paragraphs
