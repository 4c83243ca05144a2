"""Installs the peers, each in a venv of its own, and times the job on them."""

import secrets
import subprocess
import sys
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.harness.bench import Bench
from benchmarks.harness.page import ROOT
from benchmarks.harness.processes import ONE_CORE
from fedcvr_ray.distributed.environment import ANY_RAY, local_ray

TORCH = "torch>=2.4,<2.14"
REQUIREMENTS = {
    "jax": ["jax", "optax"],
    "flower": ["flwr[simulation]", TORCH],
    "pfl": ["pfl", TORCH],
}
VENVS = ROOT / "benchmarks" / ".peers"
XLA_FLAGS = "--xla_cpu_enable_fast_math=true --xla_cpu_prefer_vector_width=512"
JAX_MODES = ("map", "vmap")


def _python(peer: str) -> Path:
    return VENVS / peer / "bin" / "python"


def install_missing(peers: Iterable[str]) -> None:
    """The only step that needs the network."""
    for peer in REQUIREMENTS.keys() & peers:
        installed = VENVS / peer / "installed"
        if not installed.exists():
            print(f"Installing {peer} in {VENVS / peer}", file=sys.stderr)
            subprocess.run([sys.executable, "-m", "venv", VENVS / peer], check=True)
            pip = [str(_python(peer)), "-m", "pip", "install", "--quiet", *REQUIREMENTS[peer]]
            if subprocess.run(pip).returncode:
                raise SystemExit(f"pip could not install {peer}. Its message is above.")
            installed.touch()


def peer_version(bench: Bench, peer: str) -> str:
    package = {"flower": "flwr"}.get(peer, peer)
    code = f"from importlib.metadata import version; print(version({package!r}))"
    interpreter = _python(peer) if peer in REQUIREMENTS else Path(sys.executable)
    return f"{package} {bench.python('-c', code, interpreter=interpreter).output.strip()}"


class Jax:
    """The first timing at a client count tries each mode. Later ones use the fastest."""

    def __init__(self, bench: Bench, script: str = "jax_job", *arguments: str) -> None:
        self.bench, self.command = bench, (f"benchmarks.peers.{script}", *arguments)
        self.modes: dict[int, str] = {}

    def seconds(self, clients: int, cores: Sequence[int] = ONE_CORE) -> float:
        """The job's time on one core, while each of `cores` runs a copy of it."""
        if clients not in self.modes:
            tried = {mode: self._time(clients, mode, 10, ONE_CORE[0]) for mode in JAX_MODES}
            self.modes[clients] = min(tried, key=tried.__getitem__)
        one_copy = partial(self._time, clients, self.modes[clients], self.bench.size(40, 2))
        with ThreadPoolExecutor(len(cores)) as pool:
            return float(np.mean(list(pool.map(one_copy, cores))))

    def _time(self, clients: int, mode: str, rounds: int, core: int) -> float:
        return _jax_seconds(self.bench, core, *self.command, clients, rounds, mode)


def small_run_seconds(bench: Bench, rows: int, inputs: int) -> float:
    return _jax_seconds(bench, ONE_CORE[0], "benchmarks.peers.jax_small", rows, inputs)


def _jax_seconds(bench: Bench, core: int, *words: object) -> float:
    variables = {
        "XLA_FLAGS": XLA_FLAGS,
        "JAX_PLATFORMS": "cpu",
        "JAX_COMPILATION_CACHE_DIR": str(bench.scratch / "jax"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    return bench.python(
        "-m", *words, cores=[core], interpreter=_python("jax"), variables=variables
    ).answer["seconds"]


def simulator_seconds(bench: Bench, peer: str, clients: int) -> float:
    """The job on Flower or pfl, scaled from the median of a few rounds."""
    variables = _private_ray(bench) | {
        "FLWR_TELEMETRY_ENABLED": "0",
        "FLWR_DISABLE_UPDATE_CHECK": "1",
        "PFL_PYTORCH_DEVICE": "cpu",
    }
    words = "-m", f"benchmarks.peers.{peer}_job", clients, bench.size(3, 1)
    finished = bench.python(*words, cores=ONE_CORE, interpreter=_python(peer), variables=variables)
    return finished.answer["seconds"]


def opacus_step_seconds(bench: Bench) -> float:
    words = "-m", "benchmarks.peers.opacus_step", bench.size(300, 5)
    return bench.python(*words, cores=ONE_CORE).answer["seconds"]


def sgemm_seconds(bench: Bench) -> float:
    # These would hold OpenBLAS to an older processor's kernels, and understate the limit.
    unset = dict.fromkeys(["OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"])
    finished = bench.python("-m", "benchmarks.peers.sgemm", cores=ONE_CORE, variables=unset)
    return finished.answer["seconds"]


def bare_tune_seconds(bench: Bench) -> float:
    words = "-m", "benchmarks.peers.bare_tune", bench.folder()
    return bench.python(*words, variables=_private_ray(bench)).seconds


def _private_ray(bench: Bench) -> dict[str, str]:
    """The product's own means of keeping Ray on loopback and away from outside hosts."""
    home = bench.folder()
    own = {"RAY_AUTH_TOKEN": secrets.token_hex(32), "RAY_TMPDIR": str(home)}
    return ANY_RAY | local_ray(home) | own | {"PYTHONPATH": str(ROOT)}
