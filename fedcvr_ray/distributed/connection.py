"""Starts a private Ray, or joins a cluster, and leaves nothing behind."""

import logging
import os
import secrets
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from fedcvr_ray.distributed import environment
from fedcvr_ray.distributed.capacity import BATCH_BYTES, Capacity
from fedcvr_ray.distributed.leftovers import end_ray
from fedcvr_ray.distributed.probe import probe
from fedcvr_ray.errors import FedCVRError, InputError

LOCAL_CONFIG = {
    # A batch's weights then travel inside the call, without a trip through the object store.
    "max_direct_call_object_size": 4 * 2**20,
    "task_rpc_inlined_bytes_limit": 32 * 2**20,
    "task_events_report_interval_ms": 0,
    "enable_metrics_collection": False,
    # Tune's actors have an environment of their own, so they could not use these workers.
    "enable_worker_prestart": False,
    "prestart_worker_first_driver": False,
}


@contextmanager
def connected(
    address: str | None, scratch: Path, local: Capacity, data_bytes: int
) -> Iterator[None]:
    """A Ray that the caller has started is used and left up."""
    if caller_has_ray() and address not in (None, "auto"):
        raise InputError(
            f"address={address!r} was given, but this process is already connected to a Ray. "
            "Leave the address out to use that one, or call ray.shutdown() first."
        )
    with ExitStack() as stack:
        stack.enter_context(environment.variables(environment.ANY_RAY))
        stack.enter_context(environment.signal_handlers_kept())
        stack.callback(end_ray, scratch)
        import ray  # noqa: F401  It sets up its loggers, which must come before we silence them.

        stack.enter_context(environment.silenced())
        if not caller_has_ray():
            stack.enter_context(
                _joined(address) if address else _started(scratch, local, data_bytes)
            )
        yield


def caller_has_ray() -> bool:
    return "ray" in sys.modules and sys.modules["ray"].is_initialized()


def cluster_capacity(cpus: int | None) -> Capacity:
    import ray

    resources = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    working = [each for each in resources if each.get("CPU", 0) >= 1]
    cores = [int(each["CPU"]) for each in working]
    memory = int(sum(each.get("memory", 0) for each in working))
    return Capacity(cores, memory, min(sum(cores), cpus or sum(cores)))


def object_store_bytes(data_bytes: int, memory: int) -> int:
    """Makes room for the rows and a few batches. Ray keeps on disk whatever does not fit."""
    # Ray refuses more than 2 GiB on macOS, and elsewhere more than 10 GB with a small /dev/shm.
    most = 2 * 2**30 if sys.platform == "darwin" else 10**10
    return min(2 * data_bytes + 4 * BATCH_BYTES, max(BATCH_BYTES, memory // 3), most)


@contextmanager
def _started(scratch: Path, capacity: Capacity, data_bytes: int) -> Iterator[None]:
    token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    with _session(token, ENABLE_RAY_CLUSTER=False):
        with environment.variables(environment.local_ray(scratch)):
            _init(
                address="local",
                num_cpus=capacity.cores,
                num_gpus=0,
                include_dashboard=False,
                object_store_memory=object_store_bytes(data_bytes, capacity.memory),
                _temp_dir=str(scratch),
                _node_ip_address="127.0.0.1",
                _system_config=dict(LOCAL_CONFIG),
            )
        yield


@contextmanager
def _joined(address: str) -> Iterator[None]:
    runtime_env = {
        "py_modules": [str(environment.PACKAGE)],
        "excludes": ["__pycache__"],
        "env_vars": environment.ONE_THREAD | environment.ANY_RAY,
    }
    with _session({"RAY_AUTH_MODE": os.environ.get("RAY_AUTH_MODE", "token")}):
        probe(address)
        _init(address=address, runtime_env=runtime_env)
        yield


@contextmanager
def _session(variables: dict[str, str], **constants: bool) -> Iterator[None]:
    """Settings for one connection. Ray reads them once per process, which may have come before us.

    It has no public way to read them again, so its private names are used here.
    """
    import ray
    from ray._private import ray_constants, worker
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
            stack.enter_context(environment.replaced(ray_constants, name, value))
        # Whatever its log level, Ray would print each dead worker's notice among our results.
        stack.enter_context(environment.replaced(worker, "print_to_stdstream", _say_nothing))
        read_again()
        stack.callback(ray.shutdown)
        yield


def _say_nothing(*_: Any, **__: Any) -> None:
    pass


def _init(**options: Any) -> None:
    import ray

    try:
        with environment.signal_handlers_kept():
            ray.init(logging_level=logging.CRITICAL, log_to_driver=False, **options)
    except Exception as error:
        raise FedCVRError(
            f"Ray did not start: {' '.join(str(error).split())[:400]} "
            "See that the temporary folder has space, and run the same command again."
        ) from error
