"""From logits to risks, in one place, so that a run and its export flag the same rows."""

import numpy as np

from fedcvr_ray.arrays import Doubles, Floats


def risks(logits: Floats | Doubles) -> Doubles:
    """The logistic function, in double precision."""
    odds_against = np.negative(logits, dtype=np.float64)
    with np.errstate(over="ignore"):
        np.exp(odds_against, out=odds_against)
    odds_against += 1
    return np.reciprocal(odds_against, out=odds_against)


def logits_of(risk: Doubles) -> Floats:
    """The inverse of `risks`, kept finite at 0 and 1."""
    inside = np.clip(risk, 1e-15, 1 - 1e-15)
    return (np.log(inside) - np.log1p(-inside)).astype(np.float32)


def class_log_chances(logits: Floats | Doubles) -> Doubles:
    """The logarithm of the softmax. The classes are the last axis but one."""
    logs = np.subtract(logits, logits.max(axis=-2, keepdims=True), dtype=np.float64)
    logs -= np.log(np.exp(logs).sum(axis=-2, keepdims=True))
    return logs


def interval_hazards(logits: Floats) -> Floats:
    """Minus the logarithm of the chance of surviving each interval, so that they add up."""
    hazards = np.exp(np.minimum(logits, np.float32(80)))
    np.log1p(hazards, out=hazards)
    return np.maximum(hazards, logits, out=hazards)


def risks_from_hazards(cumulative: Floats) -> Doubles:
    return -np.expm1(-cumulative, dtype=np.float64)
