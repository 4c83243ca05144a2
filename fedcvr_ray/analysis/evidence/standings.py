"""What was best in each setting, and whether by more than noise."""

from dataclasses import dataclass
from math import comb

from fedcvr_ray.analysis.evidence.cells import CellResults, by_setting, grouped
from fedcvr_ray.analysis.evidence.comparisons import equal_epsilon, verdict
from fedcvr_ray.analysis.evidence.inference import PairedTest, paired_test
from fedcvr_ray.analysis.evidence.study import Evidence
from fedcvr_ray.analysis.wording import levels
from fedcvr_ray.measures import LOWER_IS_BETTER


@dataclass(frozen=True)
class Standing:
    """The cells that compete in one setting."""

    setting: str
    ranked: list[CellResults]
    """Best mean first. A cell that lost runs ranks below those that did not."""
    tests: list[PairedTest]
    """The first against each of the others."""
    family: int

    @property
    def verdicts(self) -> list[str]:
        first, *others = self.ranked
        return [
            verdict(test, self.family, first.complete and other.complete)
            for test, other in zip(self.tests, others, strict=True)
        ]

    @property
    def verdict(self) -> str:
        """Beyond noise only if the first is clear of every rival that finished."""
        contested = [outcome for outcome in self.verdicts if outcome != "runs lost"]
        unclear = [outcome for outcome in contested if outcome != "beyond noise"]
        if not contested:
            return "runs lost" if self.tests else "no rival"
        return unclear[0] if unclear else "beyond noise"

    @property
    def equal_epsilon(self) -> bool:
        return equal_epsilon(self.ranked)


def ranked(cells: list[CellResults], metric: str) -> list[CellResults]:
    sign = 1 if metric in LOWER_IS_BETTER else -1

    def rank(cell: CellResults) -> tuple[bool, bool, float]:
        mean = cell.estimate(metric).mean
        return mean is None, not cell.complete, sign * (mean or 0)

    return sorted(cells, key=rank)


def standings(evidence: Evidence) -> list[Standing]:
    """Baselines are references, and compete only in a study of nothing else."""
    settings = [
        (levels(setting), ranked(_each_once(field), evidence.metric))
        for setting, field in by_setting(evidence.federated or evidence.cells, evidence.factors)
    ]
    # The leader is picked after the fact, so every pair that could have been tested counts.
    family = sum(comb(len(field), 2) for _, field in settings)
    return [
        Standing(
            setting,
            field,
            [paired_test(field[0].ok, other.ok, evidence.metric) for other in field[1:]],
            family,
        )
        for setting, field in settings
    ]


def _each_once(cells: list[CellResults]) -> list[CellResults]:
    """Runs that appear under two arms are not their own rivals."""
    same = grouped(cells, lambda cell: frozenset(run["run_id"] for run in cell.runs))
    return [first for first, *_ in same.values()]
