import os
import sys
from contextlib import suppress
from mmap import PAGESIZE
from pathlib import Path

import numpy as np
import psutil
import pytest

from fedcvr_ray.datasets.loading import load_dataset

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads memory through /proc")
RUNS = 1750
DRIVER = (
    "ray::(Driver|_Inner)"  # While it works, it has the name of the class that Tune wraps it in.
)


def private_memory(process):
    """The pages that the process has written to, but for the object store, which is shared."""
    folder, pages = Path(f"/proc/{process.pid}"), []
    with (folder / "mem").open("rb") as memory, (folder / "pagemap").open("rb") as table:
        for line in (folder / "maps").read_text().splitlines():
            span, rights = line.split()[:2]
            first, last = (int(address, 16) // PAGESIZE for address in span.split("-"))
            if rights == "rw-p":
                entries = np.frombuffer(
                    os.pread(table.fileno(), 8 * (last - first), 8 * first), "u8"
                )
                for page in first + np.flatnonzero(entries >> 62):  # In memory, or swapped out.
                    with suppress(OSError):
                        pages.append(os.pread(memory.fileno(), PAGESIZE, page * PAGESIZE))
    return b"".join(pages)


def peak_memory(process):
    """The present size would depend on how far the actor is into a batch."""
    return 1024 * int(Path(f"/proc/{process.pid}/status").read_text().split("VmHWM:")[1].split()[0])


def holds_any(process, rows):
    memory = private_memory(process)
    return any(row in memory for row in rows)


@pytest.fixture(scope="module")
def watched(new_desk):
    """Each actor's peak memory after five batches, when its heap has settled, and after seven."""
    desk = new_desk()
    # The runs beyond those keep the actors alive.
    seeds = ["--seed", *range(RUNS + 500), "--rounds", 2, "--local-epochs", 1]
    command = desk.tune(*seeds, "--cpus", 1, "--actors", 2, *desk.QUICK)
    sizes = []
    for count in (1250, RUNS):
        desk.wait(lambda count=count: len(desk.stored()) >= count, command)
        actors = [*desk.processes(DRIVER), *desk.processes("ray::WorkerActor")]
        sizes.append({actor: peak_memory(actor) for actor in actors})
    psutil.Process(command.pid).suspend()
    yield desk, sizes
    desk.clear()


def test_reused_actors_keep_their_memory_flat(watched):
    _, (early, late) = watched

    assert len(early) == 4
    assert late.keys() == early.keys()
    assert max(late[actor] - early[actor] for actor in early) < 15 * 2**20


def test_no_patient_row_reaches_the_driver(watched):
    desk, _ = watched
    sites = load_dataset("cardio5").sites
    rows = [row.tobytes() for s in sites for each in (s.features, s.values) for row in each[:4]]
    (driver,) = desk.processes(DRIVER)

    try:
        assert not holds_any(driver, rows)
    except PermissionError:
        pytest.skip("this system does not let a process read its descendants' memory")
    assert any(holds_any(actor, rows) for actor in desk.processes("ray::WorkerActor"))
