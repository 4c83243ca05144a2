"""Each activation's value and slope on a vector, to about 1e-7, as traced code."""

import math
from collections.abc import Callable

from fedcvr_ray.simd.elementary import exp, log, polynomial
from fedcvr_ray.simd.values import FLOAT, Value, constant, fma, where
from fedcvr_ray.training.kernel.workspace import Layer
from fedcvr_ray.training.program import Function

_SATURATED = 40.0  # beyond this, gradients would only become slow subnormal numbers
# The error function, from Abramowitz and Stegun's formula 7.1.26.
_ERF_SCALE = 0.3275911
_ERF_TERMS = (0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429)
_GELU_CUBIC = 0.044715

Pair = tuple[Value, Value]


def decay(x: Value) -> Value:
    """exp(-|x|), which stops falling before it becomes subnormal."""
    return exp(-where(abs(x) > _SATURATED, _SATURATED, abs(x)))


def _logistic(x: Value) -> Pair:
    odds = decay(x)
    likely = 1 / (1 + odds)
    unlikely = odds * likely
    return where(x > 0, likely, unlikely), likely * unlikely


def _identity(x: Value, _layer: Layer) -> Pair:
    return x, constant(1, FLOAT, x.lanes)


def _leaky_relu(x: Value, layer: Layer) -> Pair:
    slope = where(x > 0, 1, layer.constant)
    return x * slope, slope


def _elu(x: Value, layer: Layer) -> Pair:
    below = decay(x) * layer.constant
    return where(x > 0, x, below - layer.constant), where(x > 0, 1, below)


def _gelu(x: Value, _layer: Layer) -> Pair:
    bell, ratio = decay(x * x * 0.5), 1 / fma(abs(x), _ERF_SCALE / math.sqrt(2), 1)
    tail = polynomial(ratio, [term / 2 for term in _ERF_TERMS]) * ratio * bell
    share = where(x > 0, 1 - tail, tail)
    return x * share, fma(x * bell, 1 / math.sqrt(2 * math.pi), share)


def _gelu_tanh(x: Value, _layer: Layer) -> Pair:
    scale, square = 2 * math.sqrt(2 / math.pi), x * x
    share, slope = _logistic(x * fma(square, scale * _GELU_CUBIC, scale))
    return x * share, fma(x * slope, fma(square, 3 * scale * _GELU_CUBIC, scale), share)


def _silu(x: Value, _layer: Layer) -> Pair:
    share, slope = _logistic(x)
    return x * share, fma(x, slope, share)


def _sigmoid(x: Value, _layer: Layer) -> Pair:
    return _logistic(x)


def _tanh(x: Value, _layer: Layer) -> Pair:
    share, slope = _logistic(x * 2)
    return fma(share, 2, -1), slope * 4


def _softplus(x: Value, layer: Layer) -> Pair:
    scaled = x * layer.constant
    soft = (where(scaled <= 0, 0, scaled) + log(1 + decay(scaled))) / layer.constant
    straight = scaled > layer.threshold
    return where(straight, x, soft), where(straight, 1, _logistic(scaled)[0])


ACTIVATIONS: dict[Function, Callable[[Value, Layer], Pair]] = {
    Function.IDENTITY: _identity,
    Function.LEAKY_RELU: _leaky_relu,
    Function.ELU: _elu,
    Function.GELU: _gelu,
    Function.GELU_TANH: _gelu_tanh,
    Function.SILU: _silu,
    Function.SIGMOID: _sigmoid,
    Function.TANH: _tanh,
    Function.SOFTPLUS: _softplus,
}
