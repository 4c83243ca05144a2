"""The setting `site_epsilon`. It is kept as one line of TOML, so that it fits a table's cell."""

import json
import re
import tomllib
from collections.abc import Mapping
from typing import Any

from fedcvr_ray.errors import InputError
from fedcvr_ray.settings import Positive
from fedcvr_ray.study.values import checked


def budgets_text(given: Any, place: str) -> str | None:
    """One spelling for a table of sites and their ε, or for text such as `cleveland=4, va=2`."""
    if given is None or (isinstance(given, str) and given.strip().lower() == "none"):
        return None
    try:
        table = given if isinstance(given, Mapping) else site_budgets(str(given))
    except tomllib.TOMLDecodeError:
        raise InputError(
            f"{place}: site_epsilon = {given!r} is not allowed. Name each site once with its ε, as "
            """in cleveland=4,hungarian=2, and quote a name with spaces or dots: "St. Mary"=4."""
        ) from None
    entries = []
    for site, value in table.items():
        if isinstance(value, Mapping):
            raise InputError(
                f"{place}: site_epsilon has a dot after {site}. Put quotes around the site's name."
            )
        epsilon = checked(str(site), value, f"{place}, site_epsilon", Positive)
        entries.append(f"{_key(str(site))} = {epsilon!r}")
    return ", ".join(sorted(entries)) or None


def site_budgets(text: str | None) -> dict[str, float]:
    budgets: dict[str, float] = tomllib.loads(f"sites = {{{text}}}")["sites"] if text else {}
    return budgets


def _key(site: str) -> str:
    return site if re.fullmatch(r"[A-Za-z0-9_-]+", site) else json.dumps(site, ensure_ascii=False)
