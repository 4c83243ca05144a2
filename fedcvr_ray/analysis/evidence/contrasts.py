"""The paired differences that show what noise and clients change, and what beats a baseline."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from fedcvr_ray.analysis.evidence.cells import CellResults, by_factors, grouped, matching
from fedcvr_ray.analysis.evidence.inference import Estimate, paired_test
from fedcvr_ray.analysis.evidence.study import SIZES, Evidence
from fedcvr_ray.measures import LOWER_IS_BETTER

POOLED = ("pooled-logistic", "pooled", "pooled-boosting")
_TRAINING = (
    "strategy", "model", "dropout", "preprocessing", "split", "clients", "partition", "rounds",
    "local_epochs", "local_steps", "client_optimizer", "client_lr", "weighting", "resample",
)  # fmt: skip
Pair = tuple[CellResults, CellResults]


@dataclass(frozen=True)
class Contrast:
    cell: CellResults
    reference: CellResults
    metric: str
    change: Estimate
    """The cell's metric less the reference's."""
    significant: bool

    @property
    def gain(self) -> float:
        """The change, signed so that more is better."""
        return (self.change.mean or 0) * (-1 if self.metric in LOWER_IS_BETTER else 1)


def is_noised(cell: CellResults) -> bool:
    return not cell.is_baseline and bool(cell.worst("sigma"))


def against_no_privacy(evidence: Evidence) -> list[Contrast]:
    """Each noised cell against the same training without noise, or else a pooled model."""
    noised = [cell for cell in evidence.federated if is_noised(cell)]
    quiet = [cell for cell in evidence.cells if not is_noised(cell)]
    factors = [name for name in evidence.factors if name != "noise"]
    pairs = []
    for cell, found in grouped(matching(noised, quiet, factors), lambda pair: pair[0]).items():
        others = [other for _, other in found if _same(cell, other, SIZES)]
        references = [
            *(other for other in others if other.name == cell.name),
            *(other for other in others if _trains_alike(cell, other)),
            *(other for strategy in POOLED for other in others if other.strategy == strategy),
        ]
        pairs += [(cell, reference) for reference in references[:1]]
    return _contrasts(pairs, [evidence.metric])


def against_fewest_clients(evidence: Evidence) -> list[Contrast]:
    """The most clients against the fewest, with all else equal."""
    placed = [cell for cell in evidence.federated if cell.value("clients") is not None]
    lines = (
        sorted(line, key=by_factors(["clients"])) for line in evidence.lines(placed, ["clients"])
    )
    return _contrasts([(line[-1], line[0]) for line in lines], [evidence.metric])


def against_baseline(evidence: Evidence, strategy: str, metrics: Sequence[str]) -> list[Contrast]:
    baselines = [cell for cell in evidence.baselines if cell.strategy == strategy]
    found = grouped(matching(evidence.full_size, baselines, evidence.factors), lambda pair: pair[0])
    # Where several arms hold this baseline, the one with the same scaling is the fair one.
    pairs = [
        max(own, key=lambda pair: len({cell.typical["preprocessing"] for cell in pair}) == 1)
        for own in found.values()
    ]
    return _contrasts(pairs, metrics)


def _trains_alike(noised: CellResults, quiet: CellResults) -> bool:
    """But for the noise, the clip, and whatever each searched for itself."""
    searched = [re.findall(r"\w+", cell.typical.get("searched") or "") for cell in (noised, quiet)]
    compared = [name for name in _TRAINING if not all(name in own for own in searched)]
    same_rule = noised.aggregator == quiet.aggregator
    return same_rule and _same(noised, quiet, compared) and not quiet.typical["clip_without_noise"]


def _same(a: CellResults, b: CellResults, settings: Sequence[str]) -> bool:
    return all(a.typical.get(name) == b.typical.get(name) for name in settings)


def _contrasts(pairs: Sequence[Pair], metrics: Sequence[str]) -> list[Contrast]:
    """One family of tests. A cell that lost runs is left out, and the same runs count once."""
    usable = {
        (a.run_ids, b.run_ids): (a, b)
        for a, b in pairs
        if a.complete and b.complete and a.run_ids != b.run_ids
    }
    tests = [
        (a, b, metric, test)
        for a, b in usable.values()
        for metric in metrics
        if (test := paired_test(a.ok, b.ok, metric)).difference.n
    ]
    return [
        Contrast(a, b, metric, test.difference, test.significant(len(tests)))
        for a, b, metric, test in tests
    ]
