"""Names that numba, llvmlite and torch do not document. Each test fails if one of them changes.

pyproject.toml bounds these packages from above; run this file before raising a bound.
"""

from typing import NamedTuple

import numba
import numpy as np
import pytest
import torch

from fedcvr_ray.simd.flow import loop
from fedcvr_ray.simd.tracing import traced


def test_nrt_false_turns_off_numbas_memory_management():
    def allocate():
        return np.zeros(2).size

    assert numba.njit(allocate)() == 2
    with pytest.raises(numba.TypingError):
        numba.njit(_nrt=False)(allocate)()


def test_numba_compiles_through_a_dispatchers_compile():
    """compiled.py takes its lock there, and the kernel's trainer calls what it returns."""
    inner = numba.njit(lambda x: x + 1)
    outer = numba.njit(lambda x: inner(x))
    asked, original = [], inner.compile
    inner.compile = lambda types: asked.append(types) or original(types)
    assert (outer(1), inner(0.5)) == (2, 1.5)
    assert set(asked) == {(numba.int64,), (numba.float64,)}
    assert original((numba.int64,))(4) == 5


class Scaling(NamedTuple):
    values: np.ndarray
    factor: float


def test_traced_code_reads_numbas_arguments_and_marks_its_loops():
    """It uses the `make_array`, `get_data_type`, `enable_boundscheck` and `call_conv` of numba's
    context, `types.BaseNamedTuple`, `types.unliteral`, and llvmlite's `MDValue`."""

    @traced
    def scale(job, count):
        for at in loop(count):
            job.values[at] = job.values[at] * job.factor

    run = numba.njit(boundscheck=True)(lambda job, count: scale(job, count))
    job = Scaling(np.ones(3, np.float32), 2.0)
    run(job, 2)
    assert job.values.tolist() == [2, 2, 1]
    assert "llvm.loop.isvectorized" in run.inspect_llvm(run.signatures[0])
    with pytest.raises(IndexError, match="vector out of bounds"):
        run(job, 4)


def test_torchs_functional_adam_steps_as_its_class_does():
    from torch.optim.adam import adam

    ours, theirs = torch.ones(3), torch.ones(3)
    theirs.grad = gradient = torch.tensor([1.0, -2.0, 0.0])
    state = [torch.zeros(3)], [torch.zeros(3)], [], [torch.zeros(())]
    optimizer = torch.optim.Adam([theirs], lr=0.1)
    for _ in range(2):
        optimizer.step()
        adam(
            [ours], [gradient], *state, fused=True, lr=0.1, beta1=0.9, beta2=0.999, eps=1e-8,
            amsgrad=False, weight_decay=0.0, maximize=False,
        )  # fmt: skip
    torch.testing.assert_close(ours, theirs)
