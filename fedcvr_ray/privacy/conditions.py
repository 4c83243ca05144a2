"""The conditions of a guarantee that all mechanisms share. Each mechanism adds its own."""

from collections.abc import Iterator
from typing import NamedTuple

from fedcvr_ray.settings import DECLARED, Settings

REVIEWED = frozenset({
    # These choose the data, and `of_data` judges them.
    "sites", "site_column", "schema", "heterogeneity", "benchmark_data", "split", "preprocessing",
    "clients", "partition", "alpha", "rows_per_client",
    # These read no patient's data, or act inside a client before anything is clipped.
    "holdout", "participation", "clients_per_round", "client_dropout", "rounds", "model", "dropout",
    "init", "local_epochs", "local_steps", "batch_size", "client_optimizer", "client_lr",
    "positive_weight", "server_lr", "beta1", "beta2", "tau", "mu", "seed", "split_seed",
    "holdout_by", "site_count", "row_share",
    "q", "client_momentum", "weight_decay",
    # A straggler is charged all its steps.
    "stragglers",
    # Each mechanism judges these.
    "strategy", "resample", "weighting", "mechanism", "sigma", "epsilon", "epsilon_patient",
    "delta", "clip", "clip_without_noise", "sampling_rate", "honest_share", "bound",
    "site_epsilon", "aggregator", "tolerated", "finetune_epochs", "attack", "attackers",
    "attack_scale",
    # These only process what the mechanism has released.
    "average_last",
    # These concern results that no guarantee claims to cover.
    "threshold", "search_metric", "report_metric", "validation_share", "measure_snr", "margin",
    "score_clients",
    # Like the site, a patient's side of an official split is part of the public roster.
    "split_column",
})  # fmt: skip
"""The settings whose bearing on a guarantee is known. Using any other one voids it."""


class Breach(NamedTuple):
    """Why a guarantee fails, and what restores it. Some leave the mechanism's own unit covered."""

    reason: str
    remedy: str
    patient_only: bool = False


class DataFacts(NamedTuple):
    """What a guarantee needs to know about a run's data. The defaults are the harmless case."""

    whole_sites: bool = True
    """Each site is a single client."""
    public_schema: bool = True
    by_patient: bool = False
    """The schema says which rows are one person."""
    patient_at_two_sites: bool = False
    repeating_identifier: str | None = None


def of_settings(settings: Settings) -> Iterator[Breach]:
    for name in DECLARED.keys() - REVIEWED:
        if (value := getattr(settings, name)) != DECLARED[name].default:
            yield Breach(
                f"{name} = {value} uses the rows outside the mechanism", f"Leave {name} out"
            )


def of_data(settings: Settings, data: DataFacts, by_patient: bool) -> Iterator[Breach]:
    """`by_patient` says that the mechanism's own unit is a patient, and not a client."""
    if not settings.benchmark_data:
        yield from _moving_others(settings, data, by_patient)
    if data.patient_at_two_sites:
        yield Breach(
            "some patients have rows at two sites, and each site clips them apart",
            "Keep each patient at one site, as docs/data.md shows, or, only if each site numbers "
            "its own patients, set patient_per_site = true in the schema",
            patient_only=not by_patient,
        )
    if column := data.repeating_identifier:
        yield Breach(
            f"the column {column} looks like an identifier and repeats, so one person may have "
            "several rows",
            f'Set patient = "{column}" in the schema or, if it names no person, add it to '
            "not_patient there",
            patient_only=not by_patient,
        )
    if settings.rows_per_client is not None:
        yield Breach(
            "one patient's row shapes all the synthetic clients of its site",
            "Ask for epsilon, or leave rows_per_client out",
            patient_only=True,
        )


def _moving_others(settings: Settings, data: DataFacts, by_patient: bool) -> Iterator[Breach]:
    """The ways in which one patient's data change what other protected units contribute."""
    or_public = " (or benchmark_data = true, if the rows are public)"
    if settings.preprocessing == "fixed" and not data.public_schema:
        yield Breach(
            "the features are scaled by numbers that were computed from the rows",
            "Use a schema whose centres and scales are public constants",
        )
    if not data.whole_sites and settings.partition in ("dirichlet", "label", "feature"):
        yield Breach(
            f"the {settings.partition} partition lets one patient's data move others between "
            "clients",
            f"Use partition = iid or quantity{or_public}",
        )
    # What happens inside a site stays within one clipped message if the site is one client.
    if by_patient or not data.whole_sites:
        if settings.split != "random":
            yield Breach(
                f"the {settings.split} split lets one patient's label move others in and out of "
                "the training rows",
                f"Use split = random{or_public}",
            )
        if settings.preprocessing != "fixed":
            yield Breach(
                "site preprocessing scales each row by statistics of the site's other "
                + ("rows" if by_patient else "clients"),
                f"Use preprocessing = fixed{or_public}",
            )
