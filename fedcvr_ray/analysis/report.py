"""A report on some studies: report.html, figures/ and tables/."""

import base64
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cache
from html import escape
from os import PathLike
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined, Template

from fedcvr_ray.analysis.contents import sections
from fedcvr_ray.analysis.drawing import WIDTH, png_and_pdf
from fedcvr_ray.analysis.evidence.combining import combined
from fedcvr_ray.analysis.evidence.study import Evidence
from fedcvr_ray.analysis.tables.table_files import as_csv, as_latex
from fedcvr_ray.analysis.wording import counted
from fedcvr_ray.errors import InputError, suggestion
from fedcvr_ray.measures import ALL_METRICS
from fedcvr_ray.results.disclosure import shareable_tables
from fedcvr_ray.results.folder import STUDY_TABLES
from fedcvr_ray.results.tables import Tables
from fedcvr_ray.study.reading import display_names

MOST_ROWS = 200
"""Of one table on the page. Its files hold every row."""
NARROWEST, WIDEST = 2.5, 12
"""Of a figure, in inches."""
_MANIFEST = ".report-files"
_OWN_FILE = re.compile(r"(figures|tables)/\w+\.(png|pdf|csv|tex)")


@dataclass(frozen=True, repr=False)
class Figure:
    """One of a report's figures. A notebook shows it."""

    png: bytes
    pdf: bytes

    def _repr_png_(self) -> bytes:
        return self.png


@dataclass(frozen=True, repr=False)
class Report:
    """A report in memory. A notebook shows it."""

    page: str
    figures: dict[str, Figure]
    tables: dict[str, bytes]
    """The CSV and LaTeX files, by name."""

    def save(self, folder: str | PathLike[str]) -> Path:
        """Writes report.html, figures/ and tables/, and returns the page's path."""
        folder = Path(folder).expanduser()
        files = {f"tables/{name}": data for name, data in self.tables.items()}
        for name, figure in self.figures.items():
            files |= {f"figures/{name}.png": figure.png, f"figures/{name}.pdf": figure.pdf}
        try:
            _replace_files(folder, files)
            (folder / "report.html").write_text(self.page, encoding="utf-8")
        except OSError as error:
            raise InputError(
                f"{error.filename or folder}: the report cannot be written ({error.strerror}). "
                "Copy the study to a folder that you can write to."
            ) from error
        return folder / "report.html"

    def _repr_html_(self) -> str:
        # A frame keeps the page's styles from changing the notebook's.
        style = "width: 100%; height: 40em; border: 0"
        return f'<iframe sandbox style="{style}" srcdoc="{escape(self.page)}"></iframe>'

    def __repr__(self) -> str:
        return f"Report(figures: {', '.join(self.figures)})"


def write_report(studies: Sequence[Tables], folder: Path) -> Path:
    return make_report(studies).save(folder)


def make_report(
    studies: Sequence[Tables],
    metric: str | None = None,
    width: float | None = None,
    names: Mapping[str, str] | None = None,
) -> Report:
    """One report on the studies together.

    `metric` leads it, its figures are `width` inches wide, and `names` adds to the studies' own.
    """
    if width is not None and not NARROWEST <= width <= WIDEST:
        raise InputError(
            f"A width of {width:g} is not allowed. Give inches, from {NARROWEST} to {WIDEST}."
        )
    points = 72 * width if width else WIDTH
    if empty := [tables.info.name for tables in studies if tables.runs.empty]:
        raise InputError(f"{empty[0]}: no run has finished yet. Resume it with fedcvr tune.")
    arms = [arm for tables in studies for arm in tables.cells["arm"]]
    strategies = [name for tables in studies for name in tables.runs["strategy"]]
    names = display_names(names or {}, arms, "names", strategies)
    shared = [shareable_tables(_as_asked(tables, metric, names)) for tables in studies]
    study = Evidence(combined(shared))
    contents = sections(study)
    figures = {
        chart.name: Figure(*png_and_pdf(chart, points))
        for section in contents
        for chart in section.charts
    }
    images = {name: base64.b64encode(figure.png).decode() for name, figure in figures.items()}
    tables = {}
    for section in contents:
        for table in (*section.tables, *section.files_only):
            tables[f"{table.name}.csv"] = as_csv(table).encode()
            tables[f"{table.name}.tex"] = as_latex(table).encode()
    page = _template().render(
        info=study.info,
        size=f"{counted(len(study.runs), 'run')} of {counted(len(study.cells), 'configuration')}",
        sections=contents,
        images=images,
        most_rows=MOST_ROWS,
        wide=points > 1.4 * WIDTH,
    )
    return Report(page, figures, tables)


def _as_asked(tables: Tables, metric: str | None, names: Mapping[str, str]) -> Tables:
    if not (metric or names):
        return tables
    runs = tables.runs
    known = [name for name in ALL_METRICS if name in runs and runs[name].notna().any()]
    if metric and metric not in known:
        raise InputError(
            f"{tables.info.name} has no metric called {metric!r}.{suggestion(metric, known)} Use "
            f"one of: {', '.join(known)}."
        )
    parts = {each.name: getattr(tables, each.name) for each in fields(Tables)}
    parts["study_tables"] = {name: tables.study_table(name) for name in STUDY_TABLES}
    parts["info"] = replace(tables.info, names={**tables.info.names, **names})
    return Tables(**parts | {"runs": runs.assign(report_metric=metric) if metric else runs})


@cache
def _template() -> Template:
    environment = Environment(
        loader=PackageLoader("fedcvr_ray.analysis", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template("report.html.j2")


def _replace_files(folder: Path, files: dict[str, bytes]) -> None:
    """Write the files, and delete those that only an earlier report wrote."""
    manifest = folder / _MANIFEST
    earlier = manifest.read_text("utf-8", "replace").splitlines() if manifest.exists() else []
    for name in set(earlier) - files.keys():
        if _OWN_FILE.fullmatch(name):
            (folder / name).unlink(missing_ok=True)
    for name in ("figures", "tables"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    manifest.write_text("\n".join(files), encoding="utf-8")
    for name, data in files.items():
        (folder / name).write_bytes(data)
