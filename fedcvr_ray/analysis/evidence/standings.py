"""What was best in each setting, and whether by more than noise."""

from dataclasses import dataclass
from itertools import combinations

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
    duplicates: list[list[CellResults]]
    """Groups of cells with the very same runs. Only the first of each is ranked."""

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
    """Baselines are references, and compete only in a study of nothing else.

    Smaller federations answer another question, so they do not compete beside whole ones.
    """
    fields = [
        (levels(setting), grouped(cells, lambda cell: cell.run_ids))
        for setting, cells in by_setting(evidence.full_size or evidence.cells, evidence.factors)
    ]
    # The leader is picked after the fact, so every pair that could have been tested counts.
    family = len({frozenset(pair) for _, field in fields for pair in combinations(field, 2)})
    found = []
    for setting, field in fields:
        order = ranked([same[0] for same in field.values()], evidence.metric)
        tests = [paired_test(order[0].ok, other.ok, evidence.metric) for other in order[1:]]
        duplicates = [same for same in field.values() if len(same) > 1]
        found.append(Standing(setting, order, tests, family, duplicates))
    return found
