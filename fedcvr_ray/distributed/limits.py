"""What Linux's control groups allow this process, in a container or in a scheduler's job.

Ray reads only the topmost group, but SLURM and systemd set their limits on nested ones.
"""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

MEMBERSHIP = Path("/proc/self/cgroup")
MOUNT = Path("/sys/fs/cgroup")


def core_limits() -> Iterator[int]:
    """Yields each CPU quota that applies, in whole cores."""
    for group in _groups("cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):  # With no quota, version 2 says "max".
                words = " ".join((group / name).read_text() for name in names).split()
                quota, period = map(int, words)
                if quota > 0:
                    yield max(1, quota // period)


def memory_limits() -> Iterator[int]:
    """Yields the bytes left under each memory limit. Cached files give way, so they are free."""
    for group in _groups("memory"):
        for limit, used in (("memory.max", "anon"), ("memory.limit_in_bytes", "total_rss")):
            with suppress(OSError, ValueError):
                usage = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
                yield max(0, int((group / limit).read_text()) - int(usage.get(used, 0)))


def _groups(controller: str) -> Iterator[Path]:
    """Yields the folders of this process's group and of those above it, in versions 1 and 2."""
    with suppress(OSError):
        for line in MEMBERSHIP.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                mount, group = MOUNT / (controller if controllers else ""), Path(path.lstrip("/"))
                yield from (mount / each for each in (group, *group.parents))
