"""Tries a user's module on made-up rows, so that what would go wrong is refused before any work."""

import re
import warnings
from collections.abc import Callable
from functools import lru_cache
from itertools import product

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from fedcvr_ray.errors import InputError
from fedcvr_ray.training.modules.comparison import compare
from fedcvr_ray.training.modules.gradients import Batch, RowGradients, mean_gradient
from fedcvr_ray.training.modules.listing import Unsupported, list_operations
from fedcvr_ray.training.modules.network import Network
from fedcvr_ray.training.objective import Loss, Objective
from fedcvr_ray.training.program import Program
from fedcvr_ray.training.torch_state import isolated, reseed
from fedcvr_ray.usercode.definition import UserCode, UserCodeError

_ROWS = 7
_RESHAPING = re.compile(
    r"(Unsafe)?View|Reshape|(Uns|S)queeze|Select|Slice|Clone|Alias|ToCopy|Clamp"
)
_SQUASHING = re.compile(r"(Log)?(Sigmoid|Softmax)")
_SPECTRAL_VECTOR = re.compile(r"(.+?)\.(?:parametrizations\.\w+\.\d+\.|weight)_[uv]")
_USE_LAYER_NORM = "In place of BatchNorm, use LayerNorm or GroupNorm."
_REPLACEMENTS = {
    nn.LSTM: "opacus.layers.DPLSTM",
    nn.GRU: "opacus.layers.DPGRU",
    nn.RNN: "opacus.layers.DPRNN",
    nn.MultiheadAttention: "opacus.layers.DPMultiheadAttention, called from a forward of your own",
    nn.EmbeddingBag: "nn.Embedding, followed by a mean or a sum",
}
"""torch's layers that Opacus fails on, and what does the same work."""


Findings = tuple[int, int, str, Program | None, str]
"""The fields of a `UserModel`, from `trainable` to `obstacle`."""


def inspect_module(
    code: UserCode, features: int, mechanism: str | None, by_patient: bool, objective: Objective
) -> Findings:
    digest = Network(code, features, objective, shares_state=False).digest()
    return _inspect(code, digest, features, mechanism, by_patient, objective)


@lru_cache(maxsize=64)
def _inspect(
    code: UserCode,
    digest: str,
    features: int,
    mechanism: str | None,
    by_patient: bool,
    objective: Objective,
) -> Findings:
    """The trial can take longer than a run, so a process makes it once for each module as built."""
    network = Network(code, features, objective, shares_state=mechanism is None)
    with isolated(), code.user_errors():
        # A layer that starts at zero would hide whatever lies below it.
        network.weights += 0.02 * torch.randn_like(network.weights)
        rows = torch.randn(_ROWS, features, dtype=torch.float32)
        batch = Batch(rows, torch.from_numpy(objective.made_up_labels(_ROWS)))
        _check_output(network, rows)
        _check_views(network)
        _check_scoring(network, rows)
        _check_step(network, batch)
        if mechanism and (changed := network.changed_state()):
            raise InputError(f"{code.label}: {_explain_change(changed[0], mechanism)}")
        program, obstacle = None, ""
        try:
            program = _checked_program(network, batch)
        except Unsupported as reason:
            obstacle = str(reason)
        if program is None and mechanism and by_patient:
            network.reset()
            _check_row_gradients(network, batch, mechanism)
    return network.trainable, network.size, digest, program, obstacle


def _checked_program(network: Network, batch: Batch) -> Program:
    traced = Network(network.code, network.features, network.objective, shares_state=True)
    program = list_operations(traced, batch.features)
    compare(program, network, batch)
    return program


def _explain_change(name: str, mechanism: str) -> str:
    if spectral := _SPECTRAL_VECTOR.fullmatch(name):
        return (
            f"the spectral norm of its layer {spectral[1]} keeps vectors that change in training, "
            f"and the noise of mechanism = {mechanism} would not cover them. In its place, use "
            "nn.utils.parametrizations.weight_norm."
        )
    return (
        f"{name} changes in training, so it would carry patients' values past the noise of "
        f"mechanism = {mechanism}. {_USE_LAYER_NORM}"
    )


def _check_output(network: Network, rows: Tensor) -> None:
    label = network.code.label
    for training in (True, False):
        network.module.train(training)
        try:
            with network.code.user_errors():
                logits = network.outputs(rows.clone())
        except UserCodeError as error:
            given = f"It was given {len(rows)} rows of {network.features} features."
            raise UserCodeError(f"{str(error).rstrip('.')}. {given}") from None
        if training and not logits.requires_grad:
            raise InputError(
                f"{label}: no gradient leads from its output to its parameters. "
                "Return the logits as they are, not detached or rounded."
            )
        last = None if network.objective.loss == Loss.SQUARED else logits.grad_fn
        while last is not None and _RESHAPING.match(last.name()):
            last = last.next_functions[0][0]
        if last is not None and (squashing := _SQUASHING.match(last.name())):
            raise InputError(
                f"{label} ends in a {squashing[0].lower()}. The loss and the scores apply a "
                "sigmoid or softmax, so risks would be squashed twice. Return the logits."
            )


def _check_views(network: Network) -> None:
    memory = network.weights.untyped_storage().data_ptr()
    if any(each.untyped_storage().data_ptr() != memory for each in network.parameters):
        raise InputError(
            f"{network.code.label} replaces a parameter's data in forward, which hides it "
            "from the optimiser. Change it in place, as in `weight.data.clamp_(-1, 1)`."
        )


def _check_scoring(network: Network, rows: Tensor) -> None:
    def score(features: Tensor) -> Tensor:
        network.reset()
        network.module.eval()
        with torch.no_grad():
            return network.logits(features)

    if _mixes_rows(score, rows):
        raise InputError(
            f"{network.code.label} mixes the rows of a batch even in eval mode, so a patient's "
            "risk would depend on who else is scored. Keep running statistics, or use LayerNorm."
        )


def _check_step(network: Network, batch: Batch) -> None:
    label, gradients = network.code.label, []
    for _ in range(2):
        network.reset()
        reseed(0)
        for count in (1, _ROWS):
            mean_gradient(network, Batch(batch.features[:count].clone(), batch.labels[:count]))
        gradients.append(network.gradient.clone())
    if not _agree(gradients[0], gradients[1]):
        raise InputError(
            f"{label} gives two different gradients for the same rows and seed, so runs would not "
            "repeat. Keep its state in buffers, and draw random numbers with torch's functions."
        )


def _check_row_gradients(network: Network, batch: Batch, mechanism: str) -> None:
    label = network.code.label

    def train(features: Tensor) -> Tensor:
        network.reset()
        return network.logits(features).detach()

    if _mixes_rows(train, batch.features):
        raise InputError(
            f"{label} mixes the rows of a batch, so clipping each row's gradient would not bound "
            f"one patient's effect, as mechanism = {mechanism} needs. {_USE_LAYER_NORM}"
        )
    try:
        with network.code.user_errors(), warnings.catch_warnings(action="ignore"):
            by_row = RowGradients(network)
            by_row.of(Batch(batch.features[:1].clone(), batch.labels[:1]))
            if not _agree(by_row.of(batch)[1].sum(0), network.gradient):
                cause = "they do not add up to the batch's gradient"
            elif _mixes_rows(
                lambda rows: by_row.of(Batch(rows, rows.new_ones(len(rows))))[1], batch.features
            ):
                cause = "they depend on the other rows"
            else:
                return
    except UserCodeError as error:
        cause = str(error).partition("\n")[0]
    raise InputError(
        f"{label}: Opacus cannot give each row's gradient, which mechanism = {mechanism} needs "
        f"({cause}). {_way_out(network)}, or choose another mechanism."
    )


def _way_out(network: Network) -> str:
    layers = list(network.module.modules())
    for layer, (kind, replacement) in product(layers, _REPLACEMENTS.items()):
        if isinstance(layer, kind):
            return f"Replace {network.describe(layer)} with {replacement}"
    for path, layer in network.module.named_modules():
        if list(layer.children()) and not is_parametrized(layer):
            for name, _ in layer.named_parameters(path, recurse=False):
                return f"Move the parameter {name} into a small module that holds nothing else"
    return (
        "Keep each parameter in a layer that is called with rows first, change no layer's output "
        "in place"
    )


def _mixes_rows(function: Callable[[Tensor], Tensor], rows: Tensor) -> bool:
    """Whether a row's result changes with the other rows' values, or with their number."""

    def result(features: Tensor, seed: int = 0) -> Tensor:
        reseed(seed)
        return function(features.clone())

    expected = result(rows)
    for kept in (0, _ROWS // 2, _ROWS - 1):
        others = 1 - 3 * rows
        others[kept] = rows[kept]
        if not _agree(result(others)[kept], expected[kept], 1e-6):
            return True
    draws_nothing = all(_agree(result(rows, seed), expected, 0) for seed in (1, 2))
    return draws_nothing and not _agree(result(rows[1:]), expected[1:])


def _agree(first: Tensor, second: Tensor, share: float = 1e-3) -> bool:
    """Whether they are equal, to within a share of the largest entry."""
    largest = second.nan_to_num(0, 0, 0).abs().max().item()
    return torch.allclose(first, second, 0, share * largest, equal_nan=True)
