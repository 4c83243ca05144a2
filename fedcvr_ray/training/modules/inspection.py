"""Tries a user's module on made-up rows, so that what would go wrong is refused before any work."""

import re
from collections.abc import Callable

import torch
from torch import Tensor

from fedcvr_ray.errors import InputError
from fedcvr_ray.training.modules.gradients import Batch, RowGradients, mean_gradient
from fedcvr_ray.training.modules.network import Network
from fedcvr_ray.training.torch_state import isolated, reseed
from fedcvr_ray.usercode.definition import UserCode, UserCodeError

_ROWS = 7
_RESHAPING = re.compile(
    r"(Unsafe)?View|Reshape|(Uns|S)queeze|Select|Slice|Clone|Alias|ToCopy|Clamp"
)
_SQUASHING = re.compile(r"(Log)?(Sigmoid|Softmax)")
_USE_LAYER_NORM = "In place of BatchNorm, use LayerNorm or GroupNorm."


def inspect_module(
    code: UserCode, features: int, mechanism: str | None, by_patient: bool
) -> tuple[int, int, str]:
    """The number of trainable parameters, the length of the flat vector, and a digest."""
    network = Network(code, features, shares_state=mechanism is None)
    digest = network.digest()
    with isolated(), code.user_errors():
        # A layer that starts at zero would hide whatever lies below it.
        network.weights += 0.02 * torch.randn_like(network.weights)
        rows = torch.randn(_ROWS, features, dtype=torch.float32)
        batch = Batch(rows, (torch.arange(_ROWS) % 2).float())
        _check_output(network, rows)
        _check_views(network)
        _check_scoring(network, rows)
        _check_step(network, batch)
        if mechanism and (changed := network.changed_state()):
            raise InputError(
                f"{code.label}: {changed[0]} changes in training, so it would carry "
                f"patients' values past the noise of mechanism = {mechanism}. {_USE_LAYER_NORM}"
            )
        if mechanism and by_patient:
            _check_row_gradients(network, batch, mechanism)
    return network.trainable, network.size, digest


def _check_output(network: Network, rows: Tensor) -> None:
    label = network.code.label
    for training in (True, False):
        network.module.train(training)
        logits = network.logits(rows.clone())
        if training and not logits.requires_grad:
            raise InputError(
                f"{label}: no gradient leads from its output to its parameters. "
                "Return the logits as they are, not detached or rounded."
            )
        last = logits.grad_fn
        while last is not None and _RESHAPING.match(last.name()):
            last = last.next_functions[0][0]
        if last is not None and (squashing := _SQUASHING.match(last.name())):
            raise InputError(
                f"{label} ends in a {squashing[0].lower()}. The loss and the scores apply a "
                "sigmoid themselves, so risks would be squashed twice. Return the logits."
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
        with network.code.user_errors():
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
        f"({cause}). Keep each parameter in a layer that is called with rows first, change no "
        "layer's output in place, or choose another mechanism."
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
