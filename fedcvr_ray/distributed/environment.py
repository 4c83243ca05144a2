"""The environment that keeps Ray quiet, on loopback and away from outside hosts."""

import gc
import logging
import os
import signal
import site
import tempfile
import threading
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

PACKAGE = Path(__file__).parents[1]
REAL_HOME = "FEDCVR_REAL_HOME"

ONE_THREAD = dict.fromkeys(
    ["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"], "1"
)

ANY_RAY = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Ray's crash handler prints a stack on SIGTERM, and removes our handler when it goes.
    "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1",
    "RAY_AIR_NEW_OUTPUT": "0",
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    # Studies resume from our own store, and Tune's snapshots get slower with every trial.
    "TUNE_GLOBAL_CHECKPOINT_S": "1000000000",
}


def local_ray(private_home: Path) -> dict[str, str]:
    """Returns the variables for starting a Ray of our own. Its processes inherit them."""
    # A head asks cloud metadata addresses who hosts it, unless this file is in its home folder.
    (private_home / "ray_bootstrap_config.yaml").write_text("{}")
    checkout = None if "site-packages" in PACKAGE.parts else str(PACKAGE.parent)
    return ONE_THREAD | {
        "HOME": str(private_home),
        REAL_HOME: str(Path.home()),
        "TMPDIR": tempfile.gettempdir(),  # The user's own, which may hold compiled code.
        "PYTHONUSERBASE": site.getuserbase(),
        "PYTHONPATH": os.pathsep.join(filter(None, [checkout, os.environ.get("PYTHONPATH")])),
        # Despite its name, this is what makes Ray bind loopback and not the LAN address.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }


def restore_home() -> None:
    """Gives a worker the user's own home back, where compiled code and user modules are."""
    if REAL_HOME in os.environ:
        os.environ["HOME"] = os.environ[REAL_HOME]


def collect_garbage_seldom() -> None:
    """For an actor whose imports are done. Python's default takes a tenth of a small run's time."""
    gc.freeze()
    gc.set_threshold(50_000)
    gc.enable()


@contextmanager
def variables(values: Mapping[str, str]) -> Iterator[None]:
    """Sets environment variables for a while, then undoes that and whatever else was set."""
    before = dict(os.environ)
    os.environ.update(values)
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before.items() - os.environ.items())


@contextmanager
def ctrl_c_deferred() -> Iterator[None]:
    """Holds Ctrl-C back until the end, because `ray.shutdown` cannot stop a half-started Ray."""
    handler, pressed = signal.getsignal(signal.SIGINT), []
    if handler is None or threading.current_thread() is not threading.main_thread():
        yield
        return
    signal.signal(signal.SIGINT, lambda *_: pressed.append(True))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if pressed:
            signal.raise_signal(signal.SIGINT)


@contextmanager
def signal_handlers_kept() -> Iterator[None]:
    """Restores the handlers of SIGTERM and SIGUSR1, which Ray and Tune replace for good."""
    numbers = [getattr(signal, name) for name in ("SIGTERM", "SIGUSR1") if hasattr(signal, name)]
    handlers = {number: signal.getsignal(number) for number in numbers}
    try:
        yield
    finally:
        if threading.current_thread() is threading.main_thread():
            for number, handler in handlers.items():
                if handler is not None:
                    signal.signal(number, handler)


@contextmanager
def silenced() -> Iterator[None]:
    """Turns off Ray's logging and warnings for a while."""
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", module=r"ray\b")
        for logger in map(logging.getLogger, ["ray", "ray.tune"]):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.CRITICAL)
        yield
