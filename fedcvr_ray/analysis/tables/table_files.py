"""A table as text for the page, as CSV at full precision, and as LaTeX."""

import csv
import io
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from fedcvr_ray.analysis.evidence.inference import Row
from fedcvr_ray.analysis.wording import MISSING
from fedcvr_ray.results.escaping import never_a_formula

_ROWS_ON_A_PAGE = 45
_LATEX = {character: "\\" + character for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}",
    "<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}",
    "*": "{*}", '"': "''", "`": r"\textasciigrave{}", "σ": r"$\sigma$", "ε": r"$\varepsilon$",
    "α": r"$\alpha$", "δ": r"$\delta$", "η": r"$\eta$", "β": r"$\beta$", "μ": r"$\mu$",
    "τ": r"$\tau$", "∞": r"$\infty$", "±": r"$\pm$", "−": "$-$", "–": "--", "—": "---",
    "×": r"$\times$", "≥": r"$\geq$", "≤": r"$\leq$", "≈": r"$\approx$", "†": r"\dag{}",
    "…": r"\dots{}", "²": r"$^2$",
}  # fmt: skip
_LATEX_LETTERS = "ÀÁÂÃÄÅÆÇÈÉÊËÌÍÎÏÑÒÓÔÕÖØÙÚÛÜÝßàáâãäåæçèéêëìíîïñòóôõöøùúûüýÿČčŁłŃńŘřŚśŠšŽžŐőŰű"


class Bold(str):
    """A cell's text that the page and LaTeX set in bold."""

    is_bold = True


@dataclass(frozen=True)
class Column:
    header: str
    text: Callable[[Row], str]
    numeric: bool = True


@dataclass(frozen=True)
class ReportTable:
    """The CSV holds `rows`, but for keys that start with _. `columns` say how they read."""

    name: str
    title: str
    note: str
    rows: list[Row]
    columns: list[Column]

    @cached_property
    def printed(self) -> tuple[list[Column], list[tuple[str, ...]]]:
        """The columns that have something to say, and the rows' text in them."""
        texts = [(column, [column.text(row) for row in self.rows]) for column in self.columns]
        kept = [(column, cells) for column, cells in texts if set(cells) - {"", MISSING}]
        return [column for column, _ in kept], list(zip(*(cells for _, cells in kept), strict=True))


def as_csv(table: ReportTable) -> str:
    names = [name for name in table.rows[0] if not name.startswith("_")]
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(never_a_formula, names))
    writer.writerows([never_a_formula(row.get(name)) for name in names] for row in table.rows)
    return text.getvalue()


def as_latex(table: ReportTable) -> str:
    """A tabular for \\input, or a longtable if it would not fit on a page."""
    columns, rows = table.printed
    long = len(rows) > _ROWS_ON_A_PAGE
    kind = "longtable" if long else "tabular"
    alignment = "".join("r" if column.numeric else "l" for column in columns)
    header, *body = (
        " & ".join(map(_latex, row)) + r" \\" for row in ([c.header for c in columns], *rows)
    )
    # A tabular shrinks to the line's width if it must. A longtable cannot, so its type is small.
    package, opening = (
        ("longtable", r"{\scriptsize\setlength{\tabcolsep}{2pt}%")
        if long
        else ("graphicx", r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%")
    )
    lines = [
        f"% {table.title}. Needs \\usepackage{{booktabs,{package}}}.",
        opening,
        f"\\begin{{{kind}}}{{{alignment}}}",
        r"\toprule",
        header,
        r"\midrule" + r"\endhead" * long,
        *body,
        r"\bottomrule",
        f"\\end{{{kind}}}}}",
    ]
    return "\n".join(lines) + "\n"


def _latex(text: str) -> str:
    safe = re.sub(r"[^A-Za-z0-9 .,:;()=+/'!?@-]", lambda match: _latex_character(match[0]), text)
    return rf"\textbf{{{safe}}}" if isinstance(text, Bold) else safe


def _latex_character(character: str) -> str:
    if character in _LATEX_LETTERS:
        return character
    # pdflatex stops at a character that it has no glyph for.
    return " " if character.isspace() else _LATEX.get(character, f"(U+{ord(character):04X})")
