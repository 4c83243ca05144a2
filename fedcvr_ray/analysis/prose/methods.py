"""A description of the study that can be adapted for a paper's methods section."""

import math

from fedcvr_ray.analysis.evidence.cells import CellResults, distinct, grouped
from fedcvr_ray.analysis.evidence.contrasts import is_noised
from fedcvr_ray.analysis.evidence.inference import Row
from fedcvr_ray.analysis.evidence.study import Evidence
from fedcvr_ray.analysis.prose.conditions import conditions_paragraph
from fedcvr_ray.analysis.prose.outcomes import outcome_methods
from fedcvr_ray.analysis.wording import counted, listed, plain
from fedcvr_ray.privacy.statement import methods_paragraph

_UNITS = {
    "seed": "seeds on one split, whose intervals say nothing about other test rows",
    "split": "random splits, with the Nadeau-Bengio correction for the rows that they share",
    "fold": "held-out sites, with the Nadeau-Bengio correction and seeds averaged within a site",
}


def methods_paragraphs(evidence: Evidence) -> list[str]:
    def opening(cell: CellResults) -> str:
        name = cell.typical["mechanism"]
        quiet = name == "local" and not is_noised(cell)
        return "Without noise, the" if quiet else f"Under the {name} mechanism, the"

    groups = grouped(evidence.federated, opening)
    paragraphs = [
        _training(evidence, cells, words if len(groups) > 1 else "The")
        for words, cells in groups.items()
    ]
    paragraphs += outcome_methods(evidence)
    paragraphs += conditions_paragraph(evidence)
    private = [c for c in evidence.federated if c.ok and math.isfinite(c.typical["epsilon"])]
    for same in grouped(private, lambda cell: cell.typical["mechanism"]).values():
        cell = min(same, key=lambda cell: (cell.is_drawn, cell.worst("epsilon") or math.inf))
        weakest = max(cell.ok, key=lambda run: run["epsilon"])
        example = f"For {cell.label}: " if len(evidence.cells) > 1 else ""
        paragraphs.append(example + methods_paragraph(weakest))
    estimates = [cell.estimate(evidence.metric) for cell in evidence.cells]
    if units := distinct(_UNITS[each.unit] for each in estimates if each.n > 1):
        paragraphs.append(
            "Only replicates are averaged. Intervals and two-sided paired tests use Student's t "
            f"over {'; or over '.join(units)}. A difference is beyond noise when its "
            "Bonferroni-corrected p is below 0.05."
        )
    return paragraphs + _draws_and_folds(evidence)


def _draws_and_folds(evidence: Evidence) -> list[str]:
    sentences = []
    if any(cell.is_drawn for cell in evidence.cells):
        sentences.append(
            "Smaller federations trained on sites, or on a share of each site's training patients, "
            "drawn anew in each replicate. All were tested on the test rows of every site."
        )
    if groups := distinct(run.get("holdout_by") for run in evidence.runs):
        sentences.append(
            f"Sites were held out in groups, by {listed(groups)}, and tested on all their rows."
        )
    return [" ".join(sentences)] * bool(sentences)


def _training(evidence: Evidence, cells: list[CellResults], opening: str) -> str:
    runs = [run for cell in cells for run in cell.runs]

    def values(name: str, some: list[Row] = runs) -> str:
        found = distinct(run.get(name) for run in some)
        if len(found) > 5 and not any(isinstance(value, str) for value in found):
            return f"{plain(min(found))} to {plain(max(found))}"
        ordered = found if any(isinstance(value, str) for value in found) else sorted(found)
        return listed(map(plain, ordered), joiner="or") if found else ""

    work = [
        f"{values(name)} {noun}{'' if values(name) == '1' else 's'}"
        for name, noun in (("local_epochs", "epoch"), ("local_steps", "step"))
        if values(name)
    ]
    by_strategy = grouped(runs, lambda run: run["strategy"])
    strategies = [
        evidence.strategy_name(name)
        + (f" (rate {rate})" if (rate := values("server_lr", own)) else "")
        for name, own in by_strategy.items()
    ]
    seeds = distinct(run["seed"] for run in runs)
    clients = "client" if values("clients") == "1" else "clients"
    return (
        f"{opening} model ({values('model')}) was trained on the {values('sites')} data with "
        f"{values('preprocessing')} preprocessing, by {values('clients')} simulated {clients} "
        f"({values('partition')} partition), for {values('rounds')} rounds. In a round, a client "
        f"took {' or '.join(work)} of {values('client_optimizer')} at a rate of "
        f"{values('client_lr')}. The server used {listed(strategies, 12)}. Metrics are those of "
        f"the final model on held-out rows, with {counted(len(seeds), 'seed')} "
        f"({listed((str(int(seed)) for seed in seeds), 10)}). runs.parquet lists every setting."
    )
