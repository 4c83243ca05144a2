"""The decorator that all numba code in the package uses, and where its machine code is kept."""

import hashlib
import os
import re
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import llvmlite.binding
import numba
from platformdirs import user_cache_path

PACKAGE = Path(__file__).parent
_OWN_IMPORT = re.compile(r"^(?:from|import) fedcvr_ray([\w.]*)(?: import (\([^)]*|.*))?", re.M)
_CODE_OPTIONS = (
    "BOUNDSCHECK", "CPU_FEATURES", "CPU_NAME", "DEBUGINFO_DEFAULT", "ENABLE_AVX",
    "LOOP_VECTORIZE", "OPT", "SLP_VECTORIZE",
)  # fmt: skip
"""The options in `numba.config` that change the machine code."""
_UNUSED_SECONDS = 30 * 24 * 3600


def jit(function: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """`numba.njit` with a disk cache; use it as `@jit` or `@jit(**options)`.

    numba watches only the file that defines a function, so each module's cache is kept in a folder
    that is named by a hash of the module and its imports.
    """
    if function is None:
        return partial(jit, **options)
    # Python's error model checks every division, which keeps loops from being vectorised.
    options.setdefault("error_model", "numpy")
    options.setdefault("nogil", True)
    root = cache_folder()
    if root is None or vars(numba.config)["DISABLE_JIT"]:
        return numba.njit(**options)(function)
    folder = _module_folder(root, Path(function.__code__.co_filename))
    with _caching_in(folder):
        dispatcher: Any = numba.njit(cache=True, **options)(function)
    dispatcher.compile = partial(_load_or_compile, dispatcher.compile, function.__name__, folder)
    return dispatcher


def is_compiled() -> bool:
    """Whether `mark_compiled` was called for this code, so that a run will not stop to compile."""
    if folder := cache_folder():
        with suppress(OSError):
            return (folder / "compiled").read_text() == _package_hash()
    return False


def mark_compiled() -> None:
    """Record that a warm-up run has filled the cache."""
    if folder := cache_folder():
        with suppress(OSError):
            (folder / "compiled").write_text(_package_hash())


@cache
def cache_folder() -> Path | None:
    """This user's folder for the machine code of this install and CPU, if one can be written."""
    cpu = llvmlite.binding.get_host_cpu_name(), llvmlite.binding.get_host_cpu_features().flatten()
    options = [getattr(numba.config, name) for name in _CODE_OPTIONS]
    name = "fedcvr-ray-" + _hash(PACKAGE, sys.version, cpu, options)
    for parent in _cache_parents():
        folder = parent / name
        with suppress(OSError):
            if not folder.exists():
                folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                _remove_unused(parent)
            # The cache holds machine code, so a folder that someone else made is never trusted.
            if _is_ours(folder):
                tempfile.TemporaryFile(dir=folder).close()
                os.utime(folder)
                return folder
    return None


def _cache_parents() -> Iterator[Path]:
    if chosen := vars(numba.config)["CACHE_DIR"]:
        yield Path(chosen).absolute()
    yield PACKAGE / "__pycache__"
    yield user_cache_path()
    with suppress(OSError):
        yield Path(tempfile.gettempdir())


def _is_ours(folder: Path) -> bool:
    return not hasattr(os, "getuid") or folder.lstat().st_uid == os.getuid()


def _remove_unused(parent: Path) -> None:
    """Delete the caches of other installs and CPUs that nothing has opened for a month."""
    for folder in parent.glob("fedcvr-ray-" + "[0-9a-f]" * 16):
        with suppress(OSError):
            if _is_ours(folder) and folder.stat().st_mtime < time.time() - _UNUSED_SECONDS:
                shutil.rmtree(folder)


def _module_folder(root: Path, source: Path) -> Path:
    """The folder for this version of a module. Those of its other versions are deleted."""
    module = ".".join(source.relative_to(PACKAGE).with_suffix("").parts)
    folder = root / f"{module}-{_source_hash(source)}"
    if not folder.exists():
        for outdated in set(root.glob(f"{module}-*")) - {folder}:
            shutil.rmtree(outdated, ignore_errors=True)
    return folder


@contextmanager
def _caching_in(folder: Path) -> Iterator[None]:
    """numba reads these options as it decorates a function, so a user's code never sees ours."""
    config = vars(numba.config)
    ours = {"CACHE_DIR": str(folder), "CACHE_LOCATOR_CLASSES": ""}
    theirs = {name: config[name] for name in ours}
    config.update(ours)
    try:
        yield
    finally:
        config.update(theirs)


def _load_or_compile(compile_for: Callable[[Any], Any], name: str, folder: Path, types: Any) -> Any:
    """numba's `compile`, under a lock until its result is stored, so that one process compiles."""
    stored = folder / f"{name}-{_hash(types)}.stored"
    if stored.exists():
        with suppress(OSError, EOFError, UnpicklingError):  # A damaged file is mended below.
            return compile_for(types)
    from filelock import FileLock

    with ExitStack() as stack:
        with suppress(OSError, NotImplementedError):  # Some cluster file systems have no locks.
            stack.enter_context(FileLock(folder.parent / "lock", is_singleton=True))
        try:
            result = compile_for(types)
        except (OSError, EOFError, UnpicklingError):
            # A damaged file is compiled anew. On a full disk, numba has the code in memory by now.
            shutil.rmtree(folder, ignore_errors=True)
            result = compile_for(types)
        with suppress(OSError):
            stored.touch()
    return result


def _hash(*parts: object) -> str:
    return hashlib.blake2b(repr(parts).encode(), digest_size=8).hexdigest()


@cache
def _package_hash() -> str:
    modules = (path for path in sorted(PACKAGE.rglob("*.py")) if b"\n@jit" in path.read_bytes())
    return _hash(*map(_source_hash, modules))


@cache
def _source_hash(path: Path) -> str:
    """A hash of a module, of the package's modules that it imports at any depth, and of numba."""
    sources: dict[Path, str] = {}
    waiting = [path]
    while waiting:
        file = waiting.pop()
        if file not in sources and file.is_file():
            sources[file] = file.read_text("utf-8")
            for module, names in _OWN_IMPORT.findall(sources[file]):
                imported = PACKAGE.joinpath(*module.split("."))
                waiting.append(imported.with_suffix(".py"))
                waiting += [imported / f"{name}.py" for name in re.findall(r"\w+", names)]
    return _hash(numba.__version__, llvmlite.__version__, *sources.values())
