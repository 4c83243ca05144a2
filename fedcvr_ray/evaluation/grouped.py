"""What the evaluation of classes, numbers and times to an event has in common.

Each measures groups of rows. All the test rows are one such group, and so is a site or a subgroup.
"""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from fedcvr_ray.arrays import Doubles, Floats, Integers, Table, stacked
from fedcvr_ray.datasets.schema import Label
from fedcvr_ray.evaluation.calibration import BINS
from fedcvr_ray.evaluation.conclusion import Evaluation, Scorer, site_slices
from fedcvr_ray.evaluation.evaluator import LOGITS_AT_ONCE, Evaluator
from fedcvr_ray.evaluation.metrics import ratio
from fedcvr_ray.evaluation.patients import count_patients, total_counts


class Groups:
    """Group `g` owns the rows `bounds[g]:bounds[g + 1]`. A subclass is a kind of outcome."""

    def __init__(
        self, label: Label, labels: Floats, patients: Integers | None, bounds: Integers
    ) -> None:
        self.label, self.labels, self.patients, self.bounds = label, labels, patients, bounds
        self.sizes = np.diff(bounds)

    def metrics(self, logits: Floats) -> Table:
        """Those that rank models, by set of logits and by group."""
        raise NotImplementedError

    def details(self, logits: Floats) -> Table:
        """One model's further figures."""
        raise NotImplementedError

    def tables(self, logits: Floats) -> dict[str, Table]:
        """The curves and tables of one model on one group."""
        raise NotImplementedError

    def parts(self) -> dict[str, np.ndarray]:
        """By name, the rows of each part that every figure rests on."""
        return {}

    def counts(self) -> Table:
        """The rows and patients, and what else the rule on small counts needs."""
        everyone, parts = np.ones(len(self.labels), bool), self.parts()
        return (
            {"rows": self.sizes, "patients": self.people(everyone)}
            | {name: count_patients(None, self.bounds, own) for name, own in parts.items()}
            | {"fewest_patients": self.fewest(everyone, *parts.values())}
        )

    def described(self, logits: Floats) -> Table:
        metrics = {name: values[0] for name, values in self.metrics(logits[None]).items()}
        return self.counts() | metrics | self.details(logits)

    def of(self, members: Sequence[Integers]) -> tuple["Groups", Integers]:
        """Other groups of these rows, and their rows one group after another."""
        index, bounds = np.concatenate(members), np.cumsum([0, *map(len, members)])
        patients = None if self.patients is None else self.patients[index]
        return type(self)(self.label, self.labels[index], patients, bounds), index

    def tenths(self, scores: Floats | Doubles) -> tuple["Groups", Integers]:
        """The rows in bins, from the lowest scores. Equal scores share one, and may empty one."""
        bins = np.searchsorted(np.quantile(scores, np.arange(1, BINS) / BINS), scores)
        return self.of([np.flatnonzero(bins == each) for each in range(BINS)])

    def people(self, chosen: np.ndarray) -> Integers:
        return count_patients(self.patients, self.bounds, chosen)

    def fewest(self, *classes: np.ndarray) -> Integers:
        """The patients in the smallest of these classes that each group has."""
        counts = np.array([self.people(each) for each in classes])
        return np.where(counts > 0, counts, counts.max(axis=0)).min(axis=0)

    def sums(self, values: np.ndarray) -> Doubles:
        """Over each group's rows, which are the last axis."""
        sums, filled = np.zeros((*values.shape[:-1], len(self.sizes))), self.sizes > 0
        if filled.any():
            sums[..., filled] = np.add.reduceat(values, self.bounds[:-1][filled], -1, np.float64)
        return sums

    def means(self, values: np.ndarray) -> Doubles:
        return ratio(self.sums(values), self.sizes)

    def centred(self, values: np.ndarray) -> Doubles:
        return values - np.repeat(self.means(values), self.sizes)


def curve(name: str, x: Any, y: Any, counts: Table) -> Table:
    columns = {"x": x, "y": y} | counts
    return {"curve": np.full(len(x), name)} | {k: np.array(v, float) for k, v in columns.items()}


class GroupedEvaluator(Evaluator):
    kind: ClassVar[type[Groups]]

    @cached_property
    def everyone(self) -> Groups:
        test = self.test
        bounds = test.bounds[[0, -1]]
        return self.kind(self.dataset.schema.label, test.labels, test.patients, bounds)

    def score(self, weights: Floats) -> Table:
        features = self.test.features
        block = max(1, LOGITS_AT_ONCE // len(features))
        blocks = (weights[start : start + block] for start in range(0, len(weights), block))
        return stacked([self.score_logits(self.model.logits(each, features)) for each in blocks])

    def score_logits(self, logits: Floats) -> Table:
        finite = np.isfinite(logits).reshape(len(logits), -1).all(axis=1)
        with np.errstate(all="ignore"):
            metrics = self.everyone.metrics(logits)
        return {name: np.where(finite, values[:, 0], np.nan) for name, values in metrics.items()}

    def mean_logits(self, logits: Iterable[Floats], count: int) -> Floats:
        return np.asarray(sum(logits)) / np.float32(count)

    def conclude_scores(self, scorer: Scorer, one_model: bool = False) -> Evaluation:
        test = self.test
        slices = {test.sites[0]: slice(None)} if one_model else site_slices(test)
        parts = [scorer(site, test.features[rows]) for site, rows in slices.items()]
        return self.conclude_logits(np.concatenate(parts, axis=-1, dtype=np.float32))

    def by_group(self, logits: Floats, index: Integers, bounds: Integers) -> Table:
        groups, _ = self.everyone.of(np.split(index, bounds[1:-1]))
        return groups.described(logits[..., index])

    def conclude_logits(self, logits: Floats) -> Evaluation:
        test, everyone = self.test, self.everyone
        summary = {name: float(each[0]) for name, each in self.score_logits(logits[None]).items()}
        if not np.isfinite(logits).all():
            return Evaluation(summary)

        by_site = self.kind(everyone.label, test.labels, test.patients, test.bounds)
        sites = {"site": np.array(test.sites)} | by_site.described(logits)
        if "auc" in sites:
            weights = np.isfinite(sites["auc"]) * sites["rows"]
            summary["within_auc"] = float(ratio(np.nansum(sites["auc"] * weights), weights.sum()))
        if self.validating:
            return Evaluation(summary)

        for name, values in (everyone.counts() | everyone.details(logits)).items():
            summary[f"test_{name}" if values.dtype.kind == "i" else name] = values.item()
        summary["four_patients_rows"] = total_counts(test)["four_patients_rows"]
        tables = {"sites": sites} | everyone.tables(logits)
        if any(own.any() for own in test.subgroups.values()):
            groups, index = everyone.of([np.flatnonzero(own) for own in test.subgroups.values()])
            names = dict(zip(("attribute", "group"), np.array(list(test.subgroups)).T, strict=True))
            tables["subgroups"] = names | groups.described(logits[..., index])
        return Evaluation(summary, tables)
