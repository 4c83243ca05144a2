"""The one place that decides whether a run's guarantee holds."""

from collections.abc import Iterator
from typing import NamedTuple

from fedcvr_ray.settings import BASELINES, Settings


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


def breaches(settings: Settings, data: DataFacts, *, control_variates: bool) -> Iterator[Breach]:
    """Each way in which data reach the model other than through the clipped, noised sum.

    Holdout, dropout and class weights are absent on purpose: the first two ignore the data, and
    clipping comes last. Resampling stays within a client, whose weight is counted before it.
    """
    mechanism = settings.mechanism
    if settings.strategy in BASELINES:
        yield Breach(
            f"{settings.strategy} is a baseline, which trains without noise",
            "Give the baseline an arm of its own with sigma = 0",
        )
        return
    if settings.sigma == 0:
        yield Breach("no noise is added", "Set sigma or epsilon")
        return
    if settings.finetune_epochs:
        yield Breach(
            "fine-tuning trains on each site's rows without noise", "Set finetune_epochs = 0"
        )

    if not settings.benchmark_data:
        yield from _moving_others(settings, data, by_row=mechanism == "record")
    if data.patient_at_two_sites:
        yield Breach(
            "some patients have rows at two sites, and each site clips them apart",
            "Keep each patient at one site or, if each site numbers its own patients, set "
            "patient_per_site = true in the schema",
            patient_only=mechanism != "record",
        )
    if column := data.repeating_identifier:
        yield Breach(
            f"the column {column} looks like an identifier and repeats, so one person may have "
            "several rows",
            f'Set patient = "{column}" in the schema or, if it names no person, add it to '
            "not_patient there",
            patient_only=mechanism != "record",
        )
    if settings.resample and mechanism == "record":
        yield Breach("SMOTETomek spreads one row over many", "Use positive_weight in its place")
    elif (
        (settings.resample or data.by_patient)
        and control_variates
        and settings.local_steps is None
        and mechanism != "record"
    ):
        yield Breach(
            "a control variate reveals the number of local steps, which resampling or repeated "
            "visits make depend on the data",
            "Set local_steps",
        )

    if mechanism == "central" and settings.weighting == "rows":
        yield Breach(
            "weighting by rows lets a large client move the sum by more than the central noise "
            "covers",
            "Use weighting = equal",
        )
    if mechanism == "central" and control_variates:
        yield Breach(
            "under central, control variates reach the server and the clients without noise",
            "Use mechanism = local or record, or another strategy",
        )
    if settings.rows_per_client is not None:
        yield Breach(
            "one patient's row shapes all the synthetic clients of its site",
            "Ask for epsilon, or leave rows_per_client out",
            patient_only=True,
        )


def _moving_others(settings: Settings, data: DataFacts, by_row: bool) -> Iterator[Breach]:
    """The ways in which one patient's data change what other protected units contribute."""
    or_public = " (or benchmark_data = true, if the rows are public)"
    if settings.preprocessing == "fixed" and not data.public_schema:
        yield Breach(
            "the features are scaled by numbers that were computed from the rows",
            "Use a schema whose centres and scales are public constants",
        )
    if not data.whole_sites and settings.partition in ("label", "feature"):
        yield Breach(
            f"the {settings.partition} partition lets one patient's data move others between "
            "clients",
            f"Use partition = iid or quantity{or_public}",
        )
    # What happens inside a site stays within one clipped message if the site is one client.
    if by_row or not data.whole_sites:
        if settings.split != "random":
            yield Breach(
                f"the {settings.split} split lets one patient's label move others in and out of "
                "the training rows",
                f"Use split = random{or_public}",
            )
        if settings.preprocessing != "fixed":
            yield Breach(
                "site preprocessing scales each row by statistics of the site's other "
                + ("rows" if by_row else "clients"),
                f"Use preprocessing = fixed{or_public}",
            )
