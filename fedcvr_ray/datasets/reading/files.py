"""The checks and error messages that every file of the user's shares."""

import gzip
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fedcvr_ray.errors import InputError

TEXT_SUFFIXES = (".csv", ".tsv", ".data")
PARQUET_SUFFIXES = (".parquet", ".pq")
EXCEL_SUFFIXES = (".xlsx", ".xlsm")
STATISTICS_FORMATS = {
    ".dta": ("Stata", "read_dta"),
    ".sav": ("SPSS", "read_sav"),
    ".zsav": ("SPSS", "read_sav"),
    ".por": ("SPSS", "read_por"),
    ".sas7bdat": ("SAS", "read_sas7bdat"),
    ".xpt": ("SAS", "read_xport"),
}
"""By suffix, the program that writes the format and pyreadstat's function that reads it."""
OTHER_SPREADSHEETS = (".xls", ".xlsb", ".ods", ".numbers")
OTHER_FORMATS = (".rds", ".rda", ".rdata", ".json", ".zip", ".bz2", ".xz", ".feather", ".pkl")
SITE_SUFFIXES = (
    *TEXT_SUFFIXES, *PARQUET_SUFFIXES, *EXCEL_SUFFIXES, *STATISTICS_FORMATS, ".arff",
    *OTHER_SPREADSHEETS,
)  # fmt: skip


def unpacked(path: Path) -> Path:
    """The name of the file inside a gzip file. Its suffix is the format, and its stem the site."""
    return path.with_suffix("") if path.suffix.lower() == ".gz" else path


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except UnicodeDecodeError:
        raise InputError(
            f"{path} is not UTF-8 text: it is binary, or in another encoding. "
            'Save it as UTF-8 (in Excel, "CSV UTF-8").'
        ) from None
    except (OSError, EOFError, zlib.error) as error:  # the last two are gzip's
        cause = getattr(error, "strerror", None) or "it is damaged, or not what its name says"
        raise InputError(f"{path} cannot be read: {cause}. Check the path and the file.") from None


def check_file(path: Path, max_bytes: int) -> None:
    """Refuse, without opening it, what is no ordinary file or is empty or too large."""
    with reading(path):
        size = path.stat().st_size
    if not path.is_file():
        raise InputError(f"{path} is not an ordinary file. Give the path of a saved file.")
    if size == 0:
        raise InputError(f"{path} is empty. Save it again, or remove it.")
    if size > max_bytes:
        raise InputError(
            f"{path} is {size / 1e6:,.0f} MB; the limit for this kind of file is "
            f"{max_bytes / 1e6:,.0f} MB. Check that it is the right file, or make it smaller."
        )


def file_bytes(path: Path, max_bytes: int) -> bytes:
    """The content of a file, unpacked if it is a gzip file."""
    check_file(path, max_bytes)
    with reading(path):
        if unpacked(path) == path:
            return path.read_bytes()
        with gzip.open(path) as file:
            data = file.read(max_bytes + 1)
    if len(data) > max_bytes:
        raise InputError(f"{path} unpacks to over {max_bytes / 1e6:,.0f} MB. Make it smaller.")
    return data


def files_in(folder: Path) -> tuple[list[Path], list[Path]]:
    """The site files of a folder, by name, and its other entries that might hold rows."""
    with reading(folder):
        entries = sorted(folder.iterdir(), key=lambda entry: (entry.name.casefold(), entry.name))
    visible = [entry for entry in entries if not entry.name.startswith((".", "~$"))]
    sites = [entry for entry in visible if unpacked(entry).suffix.lower() in SITE_SUFFIXES]
    if not sites:
        raise InputError(
            f"{folder} holds no site file. Put one file in it for each site, such as a .csv, "
            ".parquet, .xlsx, .dta, .sav or .sas7bdat file."
        )
    expected = (*SITE_SUFFIXES, ".toml", ".md")
    return sites, [entry for entry in visible if unpacked(entry).suffix.lower() not in expected]
