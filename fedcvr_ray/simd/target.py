"""The vector width and register count of the CPU that numba compiles for."""

import platform
from typing import Any

from llvmlite.binding import get_host_cpu_features
from numba import config


def vector_shape(machine: str, features: str) -> tuple[int, int]:
    """Floats in a vector register, and the number of such registers."""
    enabled = features.split(",")
    if "+avx512f" in enabled:
        return 16, 32
    if "+avx" in enabled:
        return 8, 16
    return 4, 32 if machine.lower() in ("arm64", "aarch64") else 16


def _features() -> str:
    """The CPU's features, unless NUMBA_CPU_FEATURES replaces them or NUMBA_ENABLE_AVX is 0."""
    options = vars(config)
    if options["CPU_FEATURES"] is not None:
        return options["CPU_FEATURES"]
    return get_host_cpu_features().flatten() if options["ENABLE_AVX"] else ""


LANES, REGISTERS = vector_shape(platform.machine(), _features())


def padded(count: Any) -> Any:
    """`count` rounded up to whole vectors. It may be a traced value."""
    return (count + (LANES - 1)) & -LANES
