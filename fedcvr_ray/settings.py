"""Every setting of a run, declared once: its type, limits, default and help text."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Annotated, Any, Literal

from annotated_types import Interval

from fedcvr_ray.measures import Metric
from fedcvr_ray.streams import derive_key

MAX_CLIENTS = 1_000_000

Count = Annotated[int, Interval(ge=1, le=1_000_000)]
Seed = Annotated[int, Interval(ge=0, le=2**32 - 1)]
Positive = Annotated[float, Interval(gt=0)]
NonNegative = Annotated[float, Interval(ge=0)]
Share = Annotated[float, Interval(gt=0, le=1)]
BelowOne = Annotated[float, Interval(ge=0, lt=1)]
Inside = Annotated[float, Interval(gt=0, lt=1)]
BASELINES = ("site-only", "pooled", "pooled-logistic", "pooled-boosting", "site-prevalence")
NETWORK_BASELINES = ("site-only", "pooled")
"""These train the study's own model, and can do so privately."""
SCORE_PREFIX = "column:"
BUILT_IN_SITES = ("cardio5", "ist", "flamby", "synthetic")
BUILT_IN_SCHEMAS = ("cardio", "ist", "ist-early-death", "ist-recovery", "ist-survival")
EPSILON_SETTINGS = ("epsilon", "epsilon_patient")
NOISE_SETTINGS = ("sigma", *EPSILON_SETTINGS)
"""The three ways to set the noise. A run has one."""


STRATEGY_SETTINGS = ("server_lr", "beta1", "beta2", "tau", "mu", "q")
"""Those that matter only to a strategy whose constructor has them."""


def score_column(strategy: str) -> str | None:
    """The NAME of the baseline `column:NAME`. None for any other strategy."""
    return strategy.removeprefix(SCORE_PREFIX) if strategy.startswith(SCORE_PREFIX) else None


def is_baseline(strategy: str) -> bool:
    return strategy in BASELINES or strategy.startswith(SCORE_PREFIX)


def is_built_in_model(name: str) -> bool:
    return re.fullmatch(r"logistic|linear|mlp(-[1-9][0-9]{0,17})+", name) is not None


def is_linear_model(name: str) -> bool:
    return name in ("logistic", "linear")


def setting(
    default: Any,
    group: str,
    text: str,
    *,
    shown: str | None = None,
    needs: Literal["federation", "network"] | None = None,
    search: Literal["list", "grid"] | None = None,
) -> Any:
    """A field of `Settings`.

    `shown` describes a default that depends on other settings. `needs` says what a run must have
    for it to matter. `search` says that it can be searched, and whether it has a built-in grid.
    """
    facts = {"group": group, "help": text, "shown": shown, "needs": needs, "search": search}
    return field(default=default, metadata=facts)


@dataclass(frozen=True)
class Settings:
    """One run. Once resolved, an optional setting that cannot affect the run is None."""

    sites: str = setting(
        "cardio5",
        "Data",
        "cardio5, ist, flamby, synthetic, a folder of site files, or one file with site_column",
    )
    site_column: str | None = setting(None, "Data", "the column that names each row's site")
    schema: str = setting(
        "cardio",
        "Data",
        f"{', '.join(BUILT_IN_SCHEMAS)}, or a TOML file that describes the columns",
        shown="the data set's own; cardio for your files",
    )
    heterogeneity: Annotated[float, Interval(ge=0, le=3)] | None = setting(
        None, "Data", "how much the synthetic sites differ; 0 makes them alike", shown="1"
    )
    benchmark_data: bool | None = setting(
        None,
        "Data",
        "the rows are public: noise follows the seed, small counts show, and epsilon is nominal",
        shown="true for bundled data",
    )
    split: Literal["random", "stratified", "flamby"] = setting(
        "random",
        "Data",
        "how each site's test rows are chosen: blind to the rows, by label, or as FLamby does",
    )
    split_column: str | None = setting(
        None, "Data", "a column of train and test, which replaces the drawn split"
    )
    preprocessing: Literal["fixed", "site", "flamby"] = setting(
        "fixed",
        "Data",
        "scale by the schema's constants, or by each site's training rows (flamby: as FLamby does)",
    )
    holdout: str | None = setting(
        None,
        "Data",
        "a site or group that does not train and is the whole test set; each sweeps them",
        shown="each with holdout_by, else none",
    )
    holdout_by: str | None = setting(
        None, "Data", "a column that groups sites, such as their country; holdout then names groups"
    )
    site_count: Count | Literal["all"] | None = setting(
        None,
        "Data",
        "train on this many sites, drawn by the seed; the test rows stay the same",
        shown="all",
    )
    row_share: Share = setting(
        1.0, "Data", "train on this share of each site's training patients, drawn by the seed"
    )
    resample: Literal["smote-tomek"] | None = setting(
        None, "Data", "balance the classes in each client's training rows"
    )

    clients: Annotated[int, Interval(ge=1, le=MAX_CLIENTS)] | None = setting(
        None, "Federation", "clients in all, shared among sites by their rows", shown="one per site"
    )
    partition: Literal["iid", "dirichlet", "label", "quantity", "feature"] = setting(
        "iid", "Federation", "how a site's rows are divided among its clients", needs="federation"
    )
    alpha: Positive | None = setting(
        0.5,
        "Federation",
        "Dirichlet concentration of dirichlet, label and quantity; lower is more skewed",
        needs="federation",
    )
    rows_per_client: Count | None = setting(
        None,
        "Federation",
        "draw synthetic clients of this size in place of dividing the real rows",
        needs="federation",
    )
    participation: Share | None = setting(
        1.0, "Federation", "the chance that a client is asked in a round", needs="federation"
    )
    clients_per_round: Count | None = setting(
        None,
        "Federation",
        "the expected number of clients asked; replaces participation",
        needs="federation",
    )
    client_dropout: BelowOne = setting(
        0.0, "Federation", "the share of those asked that never answer", needs="federation"
    )
    stragglers: Annotated[float, Interval(ge=0, le=1)] = setting(
        0.0,
        "Federation",
        "the share of those who answer that finish only some of their local steps",
        needs="federation",
    )
    attack: Literal["label-flip", "sign-flip"] | None = setting(
        None,
        "Federation",
        "label-flip trains attackers on wrong labels; sign-flip reverses their updates",
        needs="federation",
    )
    attackers: BelowOne = setting(
        0.0, "Federation", "the share of clients that attack, rounded down", needs="federation"
    )
    attack_scale: Annotated[float, Interval(gt=0, le=1_000_000)] | None = setting(
        10.0, "Federation", "how many times sign-flip enlarges an update", needs="federation"
    )
    rounds: Count = setting(
        100, "Federation", "communication rounds", needs="network", search="list"
    )

    model: str = setting(
        "mlp-64-32",
        "Local training",
        "logistic (or linear), mlp-W-W..., or file.py:Name",
        needs="network",
    )
    dropout: BelowOne | None = setting(
        0.3, "Local training", "dropout after each hidden layer", needs="network", search="list"
    )
    init: Literal["xavier", "torch", "zeros", "prevalence"] = setting(
        "xavier",
        "Local training",
        "a built-in model's first weights: Xavier-uniform, nn.Linear's after manual_seed, "
        "zeros (linear models), or a last layer that predicts the privately estimated prevalence",
        needs="network",
    )
    local_epochs: Count | None = setting(
        5, "Local training", "passes over a client's rows a round", needs="network", search="list"
    )
    local_steps: Count | None = setting(
        None,
        "Local training",
        "steps a round; replaces local_epochs; epochs run on across rounds",
        needs="network",
        search="list",
    )
    batch_size: Count = setting(
        32, "Local training", "rows in a step", needs="network", search="list"
    )
    client_optimizer: Literal["adam", "sgd"] = setting(
        "adam",
        "Local training",
        "the clients' optimiser, fresh each round",
        needs="network",
        search="list",
    )
    client_lr: Positive = setting(
        0.001, "Local training", "the clients' learning rate", needs="network", search="grid"
    )
    client_momentum: BelowOne = setting(
        0.0, "Local training", "the momentum of the clients' SGD", needs="network", search="list"
    )
    weight_decay: NonNegative = setting(
        0.0,
        "Local training",
        "each gradient gains this times the weights, as in torch's SGD and Adam",
        needs="network",
        search="list",
    )
    positive_weight: Positive = setting(
        1.0, "Local training", "a positive row's weight in the loss", search="grid"
    )
    finetune_epochs: Annotated[int, Interval(ge=0, le=10_000)] = setting(
        0,
        "Local training",
        "epochs for which each site personalises the final model",
        needs="federation",
        search="list",
    )

    strategy: str = setting(
        "fedcvr",
        "Strategy",
        "fedavg, fedavgm, fedprox, scaffold, fedadam, fedyogi, fedadagrad, fedcvr, fednova, "
        "feddyn, qfedavg, mr-mtl, ditto, file.py:Name, "
        f"or a baseline: {', '.join(BASELINES)}, or column:NAME for a risk score in the file",
    )
    server_lr: Positive | None = setting(
        None, "Strategy", "the server's learning rate", shown="by strategy", search="grid"
    )
    beta1: BelowOne | None = setting(
        None, "Strategy", "first-moment decay", shown="by strategy", search="list"
    )
    beta2: BelowOne | None = setting(
        None, "Strategy", "second-moment decay", shown="by strategy", search="list"
    )
    tau: Positive | None = setting(
        None,
        "Strategy",
        "added to the root of the second moment",
        shown="by strategy",
        search="grid",
    )
    mu: NonNegative | None = setting(
        None,
        "Strategy",
        "the weight of the pull towards the global weights (fedprox, feddyn, mr-mtl, ditto)",
        shown="by strategy",
        search="grid",
    )
    q: NonNegative | None = setting(
        None,
        "Strategy",
        "the power of its loss by which qfedavg weights a client",
        shown="1",
        search="grid",
    )
    weighting: Literal["rows", "equal", "capped"] = setting(
        "rows",
        "Strategy",
        "a client's weight in the mean update: its patients, 1, or its patients up to the average",
        needs="federation",
        search="list",
    )
    aggregator: Literal["mean", "median", "trimmed-mean", "krum"] = setting(
        "mean", "Strategy", "how the updates are made into one", needs="federation"
    )
    tolerated: Annotated[float, Interval(ge=0, lt=0.5)] | None = setting(
        0.2,
        "Strategy",
        "the share of attackers that trimmed-mean and krum allow for",
        needs="federation",
        search="list",
    )
    average_last: Annotated[float, Interval(ge=0, le=1)] = setting(
        0.0,
        "Strategy",
        "the share of the last rounds whose weights are averaged into the model",
        needs="federation",
        search="list",
    )

    mechanism: Literal["local", "central", "record", "secure"] = setting(
        "local",
        "Privacy",
        "who adds noise: each client to its update, the server to the sum, each client to each "
        "step (DP-SGD), or all clients a share each under secure aggregation",
        needs="federation",
    )
    sigma: Annotated[float, Interval(ge=0, le=1e6)] | None = setting(
        0.0, "Privacy", "noise deviation as a multiple of clip; 0 means no noise and no clipping"
    )
    epsilon: Positive | None = setting(
        None,
        "Privacy",
        "choose sigma to spend this much on the mechanism's own unit; inf means no noise",
    )
    epsilon_patient: Positive | None = setting(
        None,
        "Privacy",
        "choose sigma to spend this much when one patient's rows are replaced; inf means no noise",
    )
    site_epsilon: str | None = setting(
        None,
        "Privacy",
        "some sites' own epsilon or epsilon_patient (record), as in cleveland=4,hungarian=2",
        needs="federation",
    )
    delta: Inside | None = setting(
        None,
        "Privacy",
        "the delta of the guarantee",
        shown="1e-5, or 0.1/patients if smaller",
        needs="federation",
    )
    clip: Positive | Literal["adaptive", "auto"] | None = setting(
        1.0,
        "Privacy",
        "the L2 bound; auto follows from the clients' sizes; "
        "adaptive tracks the median norm privately (central)",
        needs="federation",
        search="grid",
    )
    bound: Literal["inputs", "gradient"] | None = setting(
        "gradient",
        "Privacy",
        "how a patient's influence is limited before the clip: by weighting rows with large inputs "
        "down, which keeps risks calibrated, or by the clip alone",
        needs="federation",
    )
    clip_without_noise: bool = setting(
        False, "Privacy", "clip even when sigma is 0", needs="federation"
    )
    sampling_rate: Share | None = setting(
        None,
        "Privacy",
        "the chance that a patient is in a batch (record, secure)",
        shown="from batch_size",
        needs="federation",
        search="list",
    )

    honest_share: Share | None = setting(
        0.8,
        "Privacy",
        "the share of those who answer whose noise can be counted on (secure)",
        needs="federation",
    )

    threshold: Inside | Literal["tuned"] = setting(
        0.5,
        "Evaluation",
        "the risk from which a row counts as positive; tuned maximises F1 on validation rows",
    )
    search_metric: Metric = setting("log_loss", "Evaluation", "what a search optimises")
    report_metric: Metric = setting("auc", "Evaluation", "what leads the report")
    margin: NonNegative = setting(
        0.01,
        "Evaluation",
        "the loss in report_metric, against the pooled model, that counts as none",
    )
    validation_share: Inside = setting(
        0.2, "Evaluation", "the share of training rows that a search validates on"
    )
    score_clients: bool | None = setting(
        None,
        "Evaluation",
        "deal a divided site's test rows to its clients, and score each client",
        shown="true unless the partition is iid and all clients have one model",
        needs="federation",
    )
    measure_snr: bool = setting(
        False,
        "Evaluation",
        "record signal-to-noise ratios, which read the un-noised update",
        needs="federation",
    )

    seed: Seed = setting(
        42, "Seeds", "first weights, partition, batches and dropout, with the split and fold"
    )
    split_seed: Seed | None = setting(None, "Seeds", "the train/test split", shown="as seed")

    strategy_settings: Mapping[str, Any] = field(default_factory=dict)
    """The further settings that a user's strategy declares."""
    model_settings: Mapping[str, Any] = field(default_factory=dict)
    """The arguments of a user's model."""
    drawn_sites: frozenset[int] | None = None
    """The numbers of the `site_count` sites. The planner draws them."""

    def training_seed(self, validating: bool) -> int:
        """The seed of the first weights, the partition, the batches and a benchmark's noise.

        Replicates must be independent, so it differs between splits and folds, and between a
        search and its final run. It reads no other setting, so rivals share it.
        """
        if self.split_seed in (None, self.seed) and self.holdout is None and not validating:
            return self.seed
        place = (self.seed, self.split_seed or 0, self.holdout or "", int(validating))
        return 2**32 + int.from_bytes(derive_key("training seed", *place)[:7], "little")

    @property
    def averaged_rounds(self) -> int:
        """How many of the last rounds' weights make up the model."""
        return max(1, round(self.average_last * self.rounds))

    def flat(self) -> dict[str, Any]:
        """Every setting by its flat name."""
        values = dict(vars(self))
        del values["strategy_settings"], values["model_settings"], values["drawn_sites"]
        return values | self.own()

    def own(self) -> dict[str, Any]:
        """The settings that a user's code declares."""
        return {**self.strategy_settings, **self.model_settings}


DECLARED = {declared.name: declared for declared in fields(Settings) if declared.metadata}


def declared_with(**facts: Any) -> list[str]:
    """The names of the settings that were declared with these arguments of `setting`."""
    return [name for name, each in DECLARED.items() if facts.items() <= each.metadata.items()]
