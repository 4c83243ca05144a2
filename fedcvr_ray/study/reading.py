"""Reads a study from a file, flags or a dict, and checks each name and value where it stands."""

import tomllib
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from annotated_types import Interval

from fedcvr_ray.errors import InputError, suggestion
from fedcvr_ray.measures import MEASURES
from fedcvr_ray.results.manifest import PART
from fedcvr_ray.settings import BASELINES, DECLARED, declared_with
from fedcvr_ray.strategies.recipes import BUILT_IN
from fedcvr_ray.study.ranges import DEFAULT_CANDIDATES, Range, read_range
from fedcvr_ray.study.site_budgets import budgets_text
from fedcvr_ray.study.sources import SOURCE_SETTINGS, Sources
from fedcvr_ray.study.study import ALTERNATIVES, CANDIDATES, GRID, Level, Study
from fedcvr_ray.study.values import checked

DEFAULT_STUDY = Path(__file__).with_name("default.toml")
SEARCHABLE = [*declared_with(search="grid"), *declared_with(search="list")]
LARGEST_FILE = 1_000_000
Candidates = Annotated[int, Interval(ge=2, le=10_000)]


def study_from(
    given: Path | Mapping[str, Any] | None,
    flags: Mapping[str, Any],
    flags_place: str = "command line",
) -> Study:
    """With neither a study nor a flag, this is the default study."""
    if isinstance(given, Path):
        name, place, base, document = given.stem, str(given), given.parent, _read_toml(given)
    elif given is None and not flags:
        name, place, base, document = "default", "default study", Path(), _read_toml(DEFAULT_STUDY)
    else:
        name, place, base, document = "custom", "study", Path(), dict(given or {})
    arm_tables = _tables(document.pop("arm", []), "arm", place)
    compare_tables = _tables(document.pop("compare", []), "compare", place)
    arm_names = _arm_names(arm_tables, place)
    names = display_names(document.pop("names", {}), arm_names, f"{place}, [names]")
    raw = [(document, place, base), (dict(flags), flags_place, Path())] + [
        (
            {key: value for key, value in table.items() if key != "name"},
            f"{place}, arm {arm!r}",
            base,
        )
        for table, arm in zip(arm_tables, arm_names, strict=True)
    ]
    reader = _LevelReader()
    for table, where, start in raw:
        reader.learn_settings(table, where, start)
    top, later, *arms = [reader.level(*each) for each in raw]
    return Study(
        name,
        replace(top.under(later), place=place if given is not None else later.place),
        [replace(arm.without(later), name=n) for arm, n in zip(arms, arm_names, strict=True)],
        [_comparison(table, arm_names, place) for table in compare_tables],
        reader.sources,
        names,
    )


class _LevelReader:
    def __init__(self) -> None:
        self.sources = Sources()
        self.own_types: dict[str, type] = {}

    def learn_settings(self, table: Mapping[str, Any], place: str, base: Path) -> None:
        """Notes the settings that users' code declares, which any level may then use."""
        for kind in ("strategy", "model"):
            for value in _listed(table.get(kind, [])):
                label = self.sources.add(kind, value, base, place)
                for name, default in self.sources.defaults(kind, label).items():
                    if name not in DECLARED:
                        self.own_types[name] = type(default)

    def level(self, table: Mapping[str, Any], place: str, base: Path) -> Level:
        values = {
            name: self._values(name, given, place, base)
            for name, given in table.items()
            if name != "search"
        }
        search = self._search(table["search"], place, base) if "search" in table else None
        chosen = [name for name, each in values.items() if each != [None]] + list(search or ())
        for name in chosen:
            group = next((group for group in ALTERNATIVES if name in group), (name,))
            clash = [other for other in chosen if other in group]
            if len(set(clash)) > 1:
                raise InputError(
                    f"{place}: {clash[0]} and {clash[1]} are two ways to set one thing. Keep one."
                )
            if len(clash) > 1:
                raise InputError(f"{place}: {name} is both set and searched. Keep one.")
        count = table["search"].get(CANDIDATES) if "search" in table else None
        if count is not None:
            count = checked(CANDIDATES, count, f"{place}, [search]", Candidates)
        elif any(isinstance(each, Mapping) for each in (search or {}).values()):
            count = DEFAULT_CANDIDATES
        return Level(place, values, search, count)

    def _values(self, name: str, given: Any, place: str, base: Path) -> list[Any]:
        if name not in DECLARED and name not in self.own_types:
            hint = suggestion(str(name).replace("-", "_"), [*DECLARED, *self.own_types, "search"])
            raise InputError(
                f"{place}: there is no setting called {name}.{hint} "
                "`fedcvr tune --help` lists them all."
            )
        if not (listed := _listed(given)):
            raise InputError(f"{place}: {name} is an empty list. Give a value, or leave it out.")
        values: list[Any]
        if name in SOURCE_SETTINGS:
            values = [self.sources.add(name, value, base, place) for value in listed]
        elif name == "site_epsilon":
            values = [budgets_text(value, place) for value in listed]
        else:
            values = [checked(name, value, place, self.own_types.get(name)) for value in listed]
        return list(dict.fromkeys(values))

    def _search(self, table: Any, place: str, base: Path) -> dict[str, list[Any] | Range | str]:
        place += ", [search]"
        if not isinstance(table, Mapping):
            raise InputError(f'{place}: must be a table, such as server_lr = "grid".')
        search: dict[str, list[Any] | Range | str] = {}
        for name, given in table.items():
            if name == CANDIDATES:
                continue
            if name not in SEARCHABLE and name not in self.own_types:
                hint = suggestion(name, [*SEARCHABLE, CANDIDATES])
                raise InputError(
                    f"{place}: {name} cannot be searched.{hint} "
                    f"These can: {', '.join([*SEARCHABLE, *self.own_types])}."
                )
            if isinstance(given, Mapping):
                check = partial(checked, name, place=place, annotation=self.own_types.get(name))
                search[name] = read_range(name, given, check, place)
            elif isinstance(given, str) and given.lower() == GRID:
                search[name] = GRID
            elif None in (values := self._values(name, given, place, base)):
                raise InputError(f"{place}: {name} cannot be none in a search. Give values.")
            else:
                search[name] = values
        return search


def _listed(given: Any) -> list[Any]:
    is_vector = getattr(given, "ndim", None) == 1
    return list(given) if is_vector or isinstance(given, (list, tuple, range)) else [given]


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > LARGEST_FILE:
            raise InputError(
                f"{path} is over 1 MB, so it is no study file. Give data with --sites."
            )
        text = path.read_text(encoding="utf-8-sig")
        if not text.strip():
            raise InputError(f"{path} is empty. Write the settings in it, or leave the file out.")
        return tomllib.loads(text)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Give the path of a TOML study file.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise InputError(
            f"{path} is not valid TOML: {error}. Write each setting as name = value, with text in "
            'quotes, as in strategy = ["fedavg", "fedcvr"].'
        ) from None


def _tables(given: Any, key: str, place: str) -> list[Mapping[str, Any]]:
    if not (isinstance(given, list) and all(isinstance(table, Mapping) for table in given)):
        raise InputError(f"{place}: write each {key} under [[{key}]], with two pairs of brackets.")
    return given


def _arm_names(tables: list[Mapping[str, Any]], place: str) -> list[str]:
    names = [table.get("name") for table in tables]
    for number, name in enumerate(names, 1):
        if not isinstance(name, str) or not name.strip():
            raise InputError(f'{place}: arm {number} has no name. Add name = "...".')
        if names.count(name) > 1:
            raise InputError(f"{place}: two arms are called {name!r}. Rename one.")
    return [str(name) for name in names]


def display_names(
    given: Any, arms: Iterable[str], place: str, strategies: Iterable[str] | None = None
) -> dict[str, str]:
    """By strategy or arm. A user's strategy goes by its file's name, without the folder.

    Until the study's `strategies` are known, any `file.py:Name` is taken for one.
    """
    if not isinstance(given, Mapping):
        raise InputError(f'{place}: must be a table, such as fedavg = "Plain averaging".')
    own = [name for name in dict.fromkeys(strategies or ()) if ":" in name]
    known = [*BUILT_IN, *BASELINES, *(name for arm in arms for name in (arm, arm.split(PART)[0]))]
    names: dict[str, str] = {}
    for written, text in given.items():
        key = Path(written).name if written not in known and ".py:" in written else written
        if key not in (*known, *own) and (strategies is not None or ":" not in key):
            hint = f" Your own are called {', '.join(own)}." if own else suggestion(key, known)
            raise InputError(
                f"{place}: there is no strategy or arm called {written!r}.{hint} Put quotes around "
                "a key that has spaces or dots."
            )
        if not isinstance(text, str) or not text.strip() or text in names.values():
            raise InputError(f"{place}: {key} = {text!r} is not allowed. Give a text of its own.")
        names[key] = text
    return names


def _comparison(table: Mapping[str, Any], arm_names: list[str], place: str) -> dict[str, Any]:
    place += ", [[compare]]"
    arms, metrics = _listed(table.get("arms", [])), _listed(table.get("metrics", []))
    for kind, words, known in (
        ("key", table, ["arms", "metrics", "site"]),
        ("arm", arms, arm_names),
        ("metric", metrics, MEASURES),
    ):
        if unknown := [word for word in words if word not in known]:
            raise InputError(
                f"{place}: there is no {kind} called {unknown[0]!r}. "
                f"Choose from: {', '.join(known) or 'none, as the study has no [[arm]]'}."
            )
    if len(set(arms)) < 2 or ("metrics" in table and not metrics):
        raise InputError(f"{place}: name at least two arms and one metric.")
    return {**table, "arms": arms} | ({"metrics": metrics} if metrics else {})
