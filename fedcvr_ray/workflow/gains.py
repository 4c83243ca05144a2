"""The gain from joining: a run's loss on each patient, against that of the site training alone.

The predictions are made again from the stored weights. Each patient's losses are averaged over the
splits that tested them, in memory, and only the means of sites and bands of sites are kept.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import stdtrit

from fedcvr_ray.arrays import Doubles, Floats, Integers, spans
from fedcvr_ray.datasets.held_out import HeldOut, held_out, held_out_rows, site_training_rows
from fedcvr_ray.datasets.members import is_drawn
from fedcvr_ray.datasets.sites import Dataset
from fedcvr_ray.evaluation.conclusion import site_slices
from fedcvr_ray.results.disclosure import withheld_sites
from fedcvr_ray.results.small_counts import is_small
from fedcvr_ray.settings import Settings
from fedcvr_ray.study.plan import StudyPlan
from fedcvr_ray.study.planner import Identity
from fedcvr_ray.tasks.binary import Binary
from fedcvr_ray.tasks.ridge import intercept_shifts

Row = dict[str, Any]
_Band = tuple[int, int]
"""The fewest and the most patients that a site in the band may have."""
BAND_EDGES = np.array([step * 10**power for power in range(1, 9) for step in (2, 5, 10)])
FEWEST_IN_A_BAND = 10
"""A band with fewer tested patients of any class joins its neighbour."""
MOST_CACHED_BYTES = 500_000_000


class _Patients:
    """A data set's patients, numbered site by site. One who is at two sites counts at each."""

    def __init__(self, dataset: Dataset, classes: Integers) -> None:
        sites = dataset.sites
        lengths = [len(site.labels) for site in sites]
        self.first_rows = np.cumsum([0, *lengths])
        own = [np.arange(len(s.labels)) if s.patients is None else s.patients for s in sites]
        keys = np.repeat(np.arange(len(sites)), lengths) << 32 | np.concatenate(own)
        keys, self.of_row = np.unique(keys, return_inverse=True)
        self.site, self.classes = keys >> 32, classes
        self.sizes = np.bincount(self.site, minlength=len(sites))

    def by_class(self, rows: Integers) -> Integers:
        """For each class and site, the patients who have such a row among these."""
        has = np.zeros((self.classes.max() + 1, len(self.site)), bool)
        has[self.classes[rows], self.of_row[rows]] = True
        return np.array([np.bincount(self.site[own], minlength=len(self.sizes)) for own in has])


@dataclass(frozen=True)
class _Split:
    test: HeldOut
    rows: Integers
    """Each test row's position among all the data set's rows."""
    sites: Integers
    alone: Doubles
    """Each test row's loss under its site's own model."""
    training: tuple[Floats, Floats, Integers]
    """The features, labels and sites of the training rows."""


class Gains:
    """Cells that share a split share its test rows and the models trained alone."""

    def __init__(self, plan: StudyPlan) -> None:
        self.plan, self.planner = plan, plan.planner
        self._patients: dict[str, _Patients] = {}
        self._splits: dict[tuple[Any, ...], _Split] = {}
        self._cached_bytes = 0

    def of_cell(self, runs: list[Identity]) -> list[Row]:
        """Nothing for a cell that holds sites out, has one site, or keeps no weights."""
        settings = runs[0].settings
        dataset = self.planner.dataset(settings)
        if settings.holdout is not None or settings.rows_per_client or len(dataset.sites) < 2:
            return []
        task, tested, losses, splits = self.planner.task(settings), [], [], set()
        for run in runs:
            record = self.plan.store.read(run.run_id, described=False)
            if record.weights is None or record.summary["personal_models"]:
                continue
            split = self._split(dataset, run.settings)
            outputs = self._outputs(run, record.weights, split)
            joined, adjusted = task.row_losses(outputs, split.test.labels), np.nan * split.alone
            if isinstance(task, Binary) and not settings.finetune_epochs:
                features, labels, sites = split.training
                fitted = self.planner.final_model(settings).logits(record.weights[None], features)[
                    0
                ]
                shifts = intercept_shifts(fitted, labels, sites, len(dataset.sites))
                adjusted = task.row_losses(outputs + shifts[split.sites], split.test.labels)
            members = np.array([is_drawn(site, run.settings) for site in dataset.sites])
            kept = members[split.sites] & np.isfinite(split.alone)
            tested.append(split.rows[kept])
            losses.append(np.array([split.alone, joined, adjusted])[:, kept])
            splits.add(hash(split.rows.tobytes()))
        if not any(map(len, tested)):
            return []
        common = {"splits": len(splits), "loss": task.loss_name}
        patients = self._patients_of(dataset, settings)
        rows = _summaries(dataset, patients, np.concatenate(tested), np.hstack(losses))
        if len(splits) == 1 and is_small(patients.by_class(split.rows)).any():
            # One split's sums are those of its runs, whose tables withhold sites of their own.
            whole = all(len(each) == len(split.rows) for each in tested)
            for row in rows[whole:]:
                row["withheld"] = True
        return [row | common for row in rows]

    def _outputs(self, identity: Identity, weights: Floats, split: _Split) -> Floats:
        settings, test = identity.settings, split.test
        model = self.planner.final_model(settings)
        if not settings.finetune_epochs:
            return model.logits(weights[None], test.features)[0]
        from fedcvr_ray.baselines.networks import fine_tuned

        run = self.plan.planned(identity)
        evaluator = run.task.evaluator(self.planner.dataset(settings), settings, run.model, False)
        own = fine_tuned(run, evaluator, weights)
        parts = [
            model.logits(own.get(site, weights)[None], test.features[rows])[0]
            for site, rows in site_slices(test).items()
        ]
        return np.concatenate(parts, axis=-1)

    def _patients_of(self, dataset: Dataset, settings: Settings) -> _Patients:
        if dataset.digest not in self._patients:
            labels = np.concatenate([site.labels for site in dataset.sites])
            classes = self.planner.task(settings).row_classes(labels)
            self._patients[dataset.digest] = _Patients(dataset, classes)
        return self._patients[dataset.digest]

    def _split(self, dataset: Dataset, settings: Settings) -> _Split:
        # Only these settings decide a site's own rows. Every site trains alone, drawn or not.
        alone = Settings(
            split=settings.split,
            split_column=settings.split_column,
            preprocessing=settings.preprocessing,
            row_share=settings.row_share,
            seed=settings.seed if settings.row_share < 1 else 0,
            split_seed=settings.split_seed,
        )
        if found := self._splits.get(key := (dataset.digest, repr(alone))):
            return found
        task, test = self.planner.task(settings), held_out(dataset, alone, False)
        parts, outputs, training = held_out_rows(dataset, alone, False), [], []
        for (site, _), rows in zip(parts, site_slices(test).values(), strict=True):
            features, labels = site_training_rows(site, dataset.schema, alone, False)
            training.append((features, labels, np.full(len(labels), site.number)))
            if not len(labels):  # Its outputs only keep the shape; its losses are set aside.
                features, labels = test.features[rows], test.labels[rows]
            outputs.append(task.train_alone(features, labels)(test.features[rows]))
        losses, sizes = (
            task.row_losses(np.concatenate(outputs, axis=-1), test.labels),
            np.diff(test.bounds),
        )
        trained = [len(labels) > 0 for _, labels, _ in training]
        features, labels, owners = map(np.concatenate, zip(*training, strict=True))
        first_rows = self._patients_of(dataset, settings).first_rows
        split = _Split(
            test,
            np.concatenate([first_rows[site.number] + rows for site, rows in parts]),
            np.repeat([site.number for site, _ in parts], sizes),
            np.where(np.repeat(trained, sizes), losses, np.nan),
            (features, labels, owners),
        )
        self._cached_bytes += test.features.nbytes + features.nbytes
        if self._cached_bytes < MOST_CACHED_BYTES:
            self._splits[key] = split
        return split


def _summaries(dataset: Dataset, patients: _Patients, rows: Integers, losses: Doubles) -> list[Row]:
    """`losses` holds those alone, joined and adjusted, each time that one of `rows` was tested."""
    owners, count = patients.of_row[rows], len(patients.site)
    tested = np.flatnonzero(times := np.bincount(owners, minlength=count))
    means = np.array([np.bincount(owners, each, count)[tested] for each in losses]) / times[tested]
    site_of, people = patients.site[tested], patients.by_class(rows)
    sites, firsts = np.unique(site_of), site_of.searchsorted(np.arange(len(dataset.sites) + 1))
    bands = dict(_bands(sites, patients.sizes, people))

    def summary(scope: str, members: Integers, band: _Band | None, withheld: Any) -> Row:
        own = means[:, spans(firsts[members], firsts[members + 1])[0]]
        return {
            "scope": scope,
            "site": dataset.sites[members[0]].name if scope == "site" else None,
            "band_from": band and band[0],
            "band_to": band and band[1],
            "sites": len(members),
            "size": int(patients.sizes[members].sum()),
            **_paired(own),
            "withheld": bool(withheld or is_small(people[:, members].sum(axis=1)).any()),
        }

    found = [summary("all", sites, None, False)]
    found += [summary("band", members, band, False) for band, members in bands.items()]
    # The model that a site trains alone rests on its untested patients too.
    people_behind = np.vstack([people, patients.by_class(np.arange(len(patients.of_row)))])
    for band, members in bands.items():
        for at, hidden in enumerate(withheld_sites(people_behind[:, members])):
            found.append(summary("site", members[at : at + 1], band, hidden))
    return found


def _paired(losses: Doubles) -> Row:
    """The mean gains, and their 95% intervals by Student's t over the patients."""
    count, (alone, joined, adjusted) = losses.shape[1], losses.mean(axis=1)
    halves = np.full(2, np.nan)
    if count > 1:
        halves = stdtrit(count - 1, 0.975) * (losses[0] - losses[1:]).std(1, ddof=1) / count**0.5
    row = {"patients": count, "loss_alone": alone, "loss_joined": joined}
    for prefix, gain, half in zip(
        ("", "adjusted_"), alone - [joined, adjusted], halves, strict=True
    ):
        row |= {f"{prefix}gain": gain, f"{prefix}low": gain - half, f"{prefix}high": gain + half}
    return row


def _bands(sites: Integers, sizes: Integers, people: Integers) -> Iterator[tuple[_Band, Integers]]:
    """Each band of sizes with its sites, from the smallest."""
    present = people.sum(axis=1) > 0

    def enough(members: Integers) -> bool:
        return bool((people[present][:, members].sum(axis=1) >= FEWEST_IN_A_BAND).all())

    steps, start = BAND_EDGES.searchsorted(sizes[sites], "right"), 0
    for step in np.unique(steps):
        members, rest = sites[(steps >= start) & (steps <= step)], sites[steps > step]
        if len(rest) and not (enough(members) and enough(rest)):
            continue
        first = steps[steps >= start].min()
        yield (int(BAND_EDGES[first - 1]) if first else 1, int(BAND_EDGES[step]) - 1), members
        start = step + 1
