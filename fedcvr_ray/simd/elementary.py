"""exp, log, sine and cosine on vectors, to float32 precision. LLVM would call libm lane by lane."""

import math
from collections.abc import Sequence

from fedcvr_ray.simd.values import FLOAT, WORD, Value, fma

_MANTISSA_BITS = 23
_ONE, _ROOT_HALF = 0x3F800000, 0x3F3504F3
_ROUNDER = 1.5 * 2**_MANTISSA_BITS  # adding it leaves the nearest integer in the low bits
_LN2_HEAD = 0.693359375  # few enough bits for its multiples to be exact


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    result = fma(x, coefficients[-1], coefficients[-2])
    for coefficient in reversed(coefficients[:-2]):
        result = fma(result, x, coefficient)
    return result


def exp(x: Value) -> Value:
    """For |x| < 87."""
    shifted = fma(x, 1 / math.log(2), _ROUNDER)
    twos = shifted - _ROUNDER
    rest = fma(twos, _LN2_HEAD - math.log(2), fma(twos, -_LN2_HEAD, x))
    power_of_two = ((shifted.bits_as(WORD) << _MANTISSA_BITS) + _ONE).bits_as(FLOAT)
    return polynomial(rest, [1 / math.factorial(n) for n in range(8)]) * power_of_two


def log(x: Value) -> Value:
    """For positive, normal x, as 2^k m with m near 1 and log m = 2 artanh((m - 1) / (m + 1))."""
    bits = x.bits_as(WORD) + (_ONE - _ROOT_HALF)
    twos = (bits >> _MANTISSA_BITS).to_float() - 127
    mantissa = ((bits & (2**_MANTISSA_BITS - 1)) + _ROOT_HALF).bits_as(FLOAT)
    ratio = (mantissa - 1) / (mantissa + 1)
    series = polynomial(ratio * ratio, [2 / n for n in range(1, 11, 2)])
    return fma(twos, math.log(2), ratio * series)


def sin_cos(x: Value) -> tuple[Value, Value]:
    """For |x| <= pi / 2."""
    terms = [(-1) ** (n // 2) / math.factorial(n) for n in range(14)]
    return x * polynomial(x * x, terms[1::2]), polynomial(x * x, terms[0::2])
