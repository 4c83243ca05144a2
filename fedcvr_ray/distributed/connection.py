"""Starts a private Ray, or joins a cluster, and leaves nothing behind."""

import logging
import os
import secrets
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from pathlib import Path
from typing import Any

import psutil

from fedcvr_ray.distributed import environment
from fedcvr_ray.distributed.capacity import BATCH_BYTES, Capacity
from fedcvr_ray.distributed.leftovers import check_space
from fedcvr_ray.distributed.probe import probe
from fedcvr_ray.distributed.vitals import watched
from fedcvr_ray.errors import FedCVRError, InputError


@contextmanager
def connected(
    address: str | None, scratch: Path, local: Capacity, data_bytes: int
) -> Iterator[None]:
    """Connects to Ray for a while. A Ray that the caller has started is used, and left running."""
    if caller_has_ray() and address not in (None, "auto"):
        raise InputError(
            f"address={address!r} was given, but this process is already connected to a Ray. "
            "Leave the address out to use that one, or call ray.shutdown() first."
        )
    with ExitStack() as stack:
        stack.enter_context(environment.variables(environment.ANY_RAY))
        stack.enter_context(environment.signal_handlers_kept())
        import ray  # noqa: F401  It sets up its loggers, which must come before we silence them.

        stack.enter_context(environment.silenced())
        if not caller_has_ray():
            # Ray prints a notice for each worker that dies, which must not go among the results.
            stack.enter_context(redirect_stdout(sys.stderr))
            stack.enter_context(
                _joined(address, scratch) if address else _started(scratch, local, data_bytes)
            )
        yield


def caller_has_ray() -> bool:
    return "ray" in sys.modules and sys.modules["ray"].is_initialized()


def object_store_bytes(data_bytes: int, memory: int) -> int:
    """Makes room for the rows and a few batches. Ray keeps on disk whatever does not fit."""
    # Ray refuses more than 2 GiB on macOS, and elsewhere more than 10 GB with a small /dev/shm.
    most = 2 * 2**30 if sys.platform == "darwin" else 10**10
    return min(2 * data_bytes + 4 * BATCH_BYTES, max(BATCH_BYTES, memory // 3), most)


def _local_variables(scratch: Path, cores: int) -> dict[str, str]:
    return {
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_TMPDIR": str(scratch),
        # Where `ray[default]` is installed, metrics would be served on a port with no token.
        "RAY_enable_metrics_collection": "0",
        # Tune's actors cannot use workers that were started early, and each costs a second of CPU.
        "RAY_enable_worker_prestart": "0",
        "RAY_prestart_worker_first_driver": "0",
        # Ray lowers its workers' priority, so any other busy program would starve them.
        "RAY_worker_niceness": "0",
        # Ray prints a warning once it has four times this many workers.
        "RAY_worker_maximum_startup_concurrency": str(2 * cores + 2),
    }


@contextmanager
def _started(scratch: Path, capacity: Capacity, data_bytes: int) -> Iterator[None]:
    with _session(_local_variables(scratch, capacity.cores), ENABLE_RAY_CLUSTER=False):
        with environment.variables(environment.local_ray(scratch)):
            _init(
                scratch,
                address="local",
                num_cpus=capacity.cores,
                num_gpus=0,
                include_dashboard=False,
                object_store_memory=object_store_bytes(data_bytes, capacity.memory),
            )
        _end_idle_services(scratch)
        with watched(scratch):
            yield


def _end_idle_services(scratch: Path) -> None:
    """Ends our Ray's autoscaler and log monitor, which `ray.init` has no option to leave out.

    Neither has work here. They take 2% of a core, and the first delays the shutdown by a second.
    """
    for child in psutil.Process().children():
        with suppress(Exception):  # On macOS, psutil may raise OSError or SystemError as well.
            words = child.cmdline()
            is_ours = any(str(scratch) in word for word in words)
            if is_ours and {"monitor.py", "log_monitor.py"} & {Path(word).name for word in words}:
                child.kill()


@contextmanager
def _joined(address: str, scratch: Path) -> Iterator[None]:
    runtime_env = {
        "py_modules": [str(environment.PACKAGE)],
        "excludes": ["__pycache__"],
        "env_vars": environment.ONE_THREAD | environment.ANY_RAY,
    }
    with _session({"RAY_AUTH_MODE": os.environ.get("RAY_AUTH_MODE", "token")}):
        probe(address)
        _init(scratch, address=address, runtime_env=runtime_env)
        yield


@contextmanager
def _session(variables: dict[str, str], **constants: bool) -> Iterator[None]:
    """Applies the settings of one connection, and shuts that connection down at the end.

    Ray reads its variables once in a process, and has no public way to read them again. Without
    these private names, a caller who had imported Ray would get one that listens on the LAN, and
    a second connection would keep the first one's token.
    """
    from unittest.mock import patch

    import ray
    from ray._private import ray_constants
    from ray._raylet import AuthenticationTokenLoader, Config  # type: ignore[attr-defined]

    def read_again() -> None:
        Config.initialize("")
        AuthenticationTokenLoader.instance().reset_cache()

    # Under `uv run`, Ray would otherwise send the whole working folder to its workers.
    constants["RAY_ENABLE_UV_RUN_RUNTIME_ENV"] = False
    with ExitStack() as stack:
        stack.callback(read_again)
        stack.enter_context(environment.variables(variables))
        for name, value in constants.items():
            stack.enter_context(patch.object(ray_constants, name, value))
        read_again()
        stack.callback(ray.shutdown, wait_for_processes=True)
        yield


def _init(scratch: Path, **options: Any) -> None:
    import ray

    try:
        with environment.ctrl_c_deferred(), environment.signal_handlers_kept():
            ray.init(logging_level=logging.CRITICAL, log_to_driver=False, **options)
    except Exception as error:
        check_space(scratch)
        raise FedCVRError(
            f"Ray did not start: {' '.join(str(error).split())[:400]} Run the same command again."
        ) from error
