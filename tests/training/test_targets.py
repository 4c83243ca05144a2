"""The kernel as it is compiled for other CPUs, and with every access checked."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest
from llvmlite.binding import get_host_cpu_features

HERE = Path(__file__).parent
SSE2 = {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": "+sse2"}
AVX2 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma"}
CHECKED = {"NUMBA_BOUNDSCHECK": "1"}

OVERRUN = """
import numpy as np
from fedcvr_ray.training.dense import DenseModel
from fedcvr_ray.training.kernel import scoring, workspace
from fedcvr_ray.training.program import dense_program

model, space = DenseModel((13, 20, 1)), workspace.allocate(dense_program((13, 20, 1)), 16)
weights, rows = model.initial_weights(0)[None], np.zeros((16, 13), np.float32)
scoring._score(space, weights, rows, np.empty((1, 16), np.float32))
print("within bounds", flush=True)
# The memory behind the shortened view is still this workspace's own.
shortened = space._replace(memory=space.memory[: space.row_vectors])
scoring._score(shortened, weights, rows, np.empty((1, 16), np.float32))
"""
ARM = """
import re
from llvmlite import binding as llvm
from fedcvr_ray import compiled
from fedcvr_ray.simd import target

target.LANES, target.REGISTERS = target.vector_shape("arm64", "+neon")
compiled.cache_folder = lambda: None
from fedcvr_ray.training.kernel import local_training, trainer

trainer._entry_point()
(code,) = local_training.train_clients.inspect_llvm().values()
module = llvm.parse_assembly(re.sub(r'"(target|tune)-(cpu|features)"="[^"]*"', "", code))
llvm.initialize_all_targets()
llvm.initialize_all_asmprinters()
machine = llvm.Target.from_triple("arm64-apple-macosx").create_target_machine("apple-m1")
module.triple, module.data_layout = "arm64-apple-macosx", str(machine.target_data)
print(machine.emit_assembly(module))
"""


def python(*words, env):
    return subprocess.run(
        [sys.executable, *map(str, words)],
        cwd=HERE.parents[1],
        env=os.environ | env,
        capture_output=True,
        text=True,
    )


@pytest.mark.parametrize(
    ("env", "needs", "lanes"),
    [(SSE2, "+sse2", 4), (AVX2, "+avx2", 8), (CHECKED, None, None)],
    ids=["sse2", "avx2", "bounds-checked"],
)
def test_parity_holds(env, needs, lanes):
    if needs:
        if needs not in get_host_cpu_features().flatten().split(","):
            pytest.skip(f"this CPU has no {needs[1:]}")
        asked = "from fedcvr_ray.simd.target import LANES; print(LANES)"
        assert int(python("-c", asked, env=env).stdout) == lanes
    files = HERE / "test_parity.py", HERE / "test_module_parity.py"
    options = "-qx", "-n0", "-p", "no:cacheprovider", "-k", "not whole_round"
    done = python("-m", "pytest", *options, *files, env=env)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_bounds_check_can_fail():
    done = python("-c", OVERRUN, env=CHECKED)
    assert "within bounds" in done.stdout
    assert "IndexError: vector out of bounds" in done.stderr


@pytest.mark.skipif(
    platform.machine().lower() not in ("x86_64", "amd64"), reason="compiled natively"
)
def test_the_vector_code_compiles_for_arm64():
    done = python("-c", ARM, env=SSE2)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("fmla.4s") > 100
