"""Markdown and CSV in which a user's text stays text."""

import re
from collections.abc import Sequence
from typing import Any


def markdown_text(text: str) -> str:
    """The text on one line, with everything that could be markup escaped."""
    return re.sub(r"[\\`*\[\]<>|$&~#]|\b_|_\b", r"\\\g<0>", " ".join(text.split()))


def markdown_table(rows: Sequence[Sequence[str]]) -> str:
    """The first row is the header."""
    header, *body = [[markdown_text(cell) for cell in row] for row in rows]
    lines = [header, ["---"] * len(header), *body]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def never_a_formula(value: Any) -> Any:
    """A leading apostrophe makes a spreadsheet keep the text as text."""
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return "'" + value
    return value
