"""Keeps the results of an earlier version in a subfolder, which is a results folder itself."""

from itertools import count
from pathlib import Path

from fedcvr_ray.results.folder import CHECKSUMS, STUDY_FILE
from fedcvr_ray.results.manifest import MANIFEST, Manifest
from fedcvr_ray.results.packing import PARTIAL, write_atomically
from fedcvr_ray.results.store import RUNS
from fedcvr_ray.version import RESULTS_VERSION

_PREFIX = "earlier-"
_MOVED = (RUNS, "report.html", "figures", "tables", ".report-files")


def earlier_folders(folder: Path) -> list[Path]:
    return sorted(path.parent for path in folder.glob(f"{_PREFIX}*/{MANIFEST}"))


def place_for_outdated(folder: Path) -> Path | None:
    """Where the folder's results are to be kept. None unless another version made them."""
    if not (folder / MANIFEST).exists() or Manifest.read(folder).results_version == RESULTS_VERSION:
        return None
    places = (folder / f"{_PREFIX}{number}" for number in count(1))
    return next(place for place in places if _is_free(place, folder))


def _is_free(place: Path, folder: Path) -> bool:
    """A place is also free if a killed command had begun to move these same results to it."""
    if (place / MANIFEST).exists():
        return (place / MANIFEST).read_bytes() == (folder / MANIFEST).read_bytes()
    return not place.exists() or (
        place.is_dir() and all(path.name == MANIFEST + PARTIAL for path in place.iterdir())
    )


def keep_outdated(folder: Path) -> None:
    """Safe to kill and to repeat: the folder's own manifest and tables are left as they are.

    The runs move in one rename, after all that describes them has been copied.
    """
    if (place := place_for_outdated(folder)) is None:
        return
    place.mkdir(exist_ok=True)
    described = [folder / name for name in (MANIFEST, STUDY_FILE, CHECKSUMS)]
    for path in (*described, *folder.glob("*.parquet")):
        # The folder's study file may be the new one by now, so a finished copy is never replaced.
        if path.exists() and not (place / path.name).exists():
            write_atomically(place / path.name, path.read_bytes())
    for name in _MOVED:
        if (folder / name).exists() and not (place / name).exists():
            (folder / name).rename(place / name)
