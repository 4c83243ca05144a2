"""The disk cache, in a package that holds only compiled.py and two small modules."""

import os
import shutil
import subprocess
import sys
import time

import pytest

from fedcvr_ray import compiled

SAMPLE = """
from fedcvr_ray.compiled import jit
from fedcvr_ray import errors, constants

@jit
def inner(x):
    return x * constants.FACTOR

@jit(_nrt=False)
def outer(x):
    return inner(x) + 1
"""
SCRIPT = """
import sys
from fedcvr_ray.sample import inner, outer

sys.stdin.read()
print(outer(10), sum(len(each.stats.cache_misses) for each in (inner, outer)))
"""
COMPILED, LOADED = (21, 2), (21, 0)


class Install:
    def __init__(self, folder):
        self.folder, self.package = folder, folder / "fedcvr_ray"
        self.package.mkdir()
        shutil.copy(compiled.__file__, self.package)
        modules = {"__init__": "", "errors": "", "sample": SAMPLE, "constants": "FACTOR = 2"}
        for name, text in modules.items():
            (self.package / f"{name}.py").write_text(text)
        (folder / "temporary").mkdir()
        self.env = {k: v for k, v in os.environ.items() if not k.startswith(("NUMBA_", "XDG_"))}
        self.env |= {"HOME": str(folder / "home"), "TMPDIR": str(folder / "temporary")}

    def start(self, script=SCRIPT):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        command = [sys.executable, "-B", "-c", script]
        return subprocess.Popen(command, cwd=self.folder, env=self.env, text=True, **pipes)

    def run(self, script=SCRIPT):
        """The answer, and the number of functions that had to be compiled."""
        return tuple(map(int, self.start(script).communicate(timeout=120)[0].split()))

    def cached(self, place="."):
        return list((self.folder / place).rglob("*.nbc"))


@pytest.fixture
def install(tmp_path):
    return Install(tmp_path)


def test_code_is_compiled_again_only_when_a_module_that_it_imports_changes(install):
    assert install.run() == COMPILED
    (install.package / "unrelated.py").write_text("FACTOR = 5")
    assert install.run() == LOADED
    (install.package / "constants.py").write_text("FACTOR = 3")
    outdated = set(install.cached())
    assert install.run() == (31, 2)
    assert len(install.cached()) == 2
    assert outdated.isdisjoint(install.cached())


def test_processes_that_start_cold_together_compile_once(install):
    # Each says when it is ready, and waits for its input to close.
    script = SCRIPT.replace("sys.stdin", "print(flush=True); sys.stdin")
    processes = [install.start(script) for _ in range(3)]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        process.stdin.close()
    answers = []
    for process in processes:
        with process:
            answers.append(tuple(map(int, process.stdout.read().split())))
    assert sorted(answers) == [LOADED, LOADED, COMPILED]


@pytest.mark.parametrize(("blocked", "used"), [([], "home"), (["home"], "temporary")])
def test_a_read_only_install_keeps_its_cache_elsewhere(install, blocked, used):
    # A file in a folder's place stops every user, where permissions would not stop root.
    for place in ["fedcvr_ray/__pycache__", *blocked]:
        (install.folder / place).touch()
    assert [install.run(), install.run()] == [COMPILED, LOADED]
    assert install.cached(used) == install.cached() != []


def test_other_compiler_options_get_their_own_folder(install):
    install.env["NUMBA_CACHE_DIR"] = str(install.folder / "chosen")
    assert install.run() == COMPILED
    install.env["NUMBA_BOUNDSCHECK"] = "1"
    assert install.run() == COMPILED
    assert len(list((install.folder / "chosen").iterdir())) == 2


def test_a_new_cache_deletes_those_that_have_lain_unused(install):
    parent = install.package / "__pycache__"
    days = {"fedcvr-ray-" + "a" * 16: 40, "fedcvr-ray-" + "b" * 16: 20, "fedcvr-ray-notes": 40}
    for name, age in days.items():
        (parent / name).mkdir(parents=True)
        os.utime(parent / name, (time.time() - age * 86_400,) * 2)
    install.run("from fedcvr_ray.compiled import cache_folder; cache_folder()")
    assert [(parent / name).exists() for name in days] == [False, True, True]


def test_another_users_folder_is_not_read(install):
    assert install.run() == COMPILED
    assert install.run("import os; os.getuid = lambda: 54321" + SCRIPT) == COMPILED


def test_a_users_own_numba_code_keeps_its_cache_and_options(install):
    install.env["NUMBA_CACHE_LOCATOR_CLASSES"] = "InTreeCacheLocator"
    (install.folder / "own.py").write_text("import numba\nf = numba.njit(cache=True)(lambda: 1)")
    script = (
        "import os, numba; state = lambda: (dict(os.environ), dict(vars(numba.config)));"
        "before = state(); import fedcvr_ray.sample, own;"
        "print(+(state() == before), own.f(), fedcvr_ray.sample.outer(10))"
    )
    assert install.run(script) == (1, 1, 21)
    assert len(install.cached("__pycache__")) == 1
    assert len(list(install.package.glob("__pycache__/fedcvr-ray-*/**/*.nbc"))) == 2


def test_a_full_disk_costs_only_the_cache(install):
    no_room = "import resource as r; r.setrlimit(r.RLIMIT_FSIZE, (100, 100))"
    assert install.run(no_room + SCRIPT) == COMPILED
    assert not install.cached()


@pytest.mark.parametrize("pattern", ["*.nbi", "*.nbc"])
def test_a_damaged_cache_is_rebuilt(install, pattern):
    install.run()
    for path in install.folder.rglob(pattern):
        path.write_bytes(path.read_bytes()[:40])
    assert [install.run(), install.run()] == [COMPILED, LOADED]


def test_the_mark_lasts_until_compiled_code_changes(install):
    ask = "from fedcvr_ray.compiled import *; print(+is_compiled()); mark_compiled()"
    assert install.run(ask) == (0,)
    (install.package / "unrelated.py").write_text("FACTOR = 5")
    assert install.run(ask) == (1,)
    (install.package / "constants.py").write_text("FACTOR = 3")
    assert install.run(ask) == (0,)
