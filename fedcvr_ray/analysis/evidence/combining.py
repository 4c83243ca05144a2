"""Several studies as one, in which each study's arms carry its name."""

from collections import Counter
from collections.abc import Sequence

import pandas as pd

from fedcvr_ray.analysis.evidence.cells import distinct
from fedcvr_ray.results.folder import STUDY_TABLES, TABLE_NAMES
from fedcvr_ray.results.manifest import PART, StudyInfo
from fedcvr_ray.results.tables import Tables
from fedcvr_ray.settings import NOISE_SETTINGS


def combined(studies: Sequence[Tables]) -> Tables:
    if len(studies) == 1:
        return studies[0]
    axes = distinct(axis for study in studies for axis in study.info.axes)
    parts: dict[str, list[pd.DataFrame]] = {table: [] for table in (*TABLE_NAMES, *STUDY_TABLES)}
    compare, names, seen = [], _names(studies), set[str]()
    shown: dict[str, str] = {}
    for name, study in zip(names, studies, strict=True):

        def renamed(arm: str, name: str = name) -> str:
            return f"{name}, {arm}" if arm else name

        first = sum(map(len, parts["cells"]))
        numbers = {cell: first + at for at, cell in enumerate(study.cells.cell)}
        for table in parts:
            frame = _cells(study, axes) if table == "cells" else getattr(study, table)
            if table in ("runs", "cells"):
                frame = frame.assign(cell=frame.cell.map(numbers), arm=frame.arm.map(renamed))
            elif "cell" in frame:
                frame = frame.assign(cell=frame.cell.map(numbers))
            elif len(frame) and table not in STUDY_TABLES:
                frame = frame[~frame.run_id.isin(seen)]  # Two studies may hold the same run.
            parts[table].append(frame)
        seen.update(study.runs.run_id[study.runs.status == "ok"])
        arms = {whole for arm in study.cells.arm for whole in (arm, arm.split(PART)[0])}
        for key, text in study.info.names.items():
            shown |= {renamed(key): renamed(text)} if key in arms else {key: text}
        compare += [each | {"arms": [*map(renamed, each["arms"])]} for each in study.info.compare]
    packages = distinct(package for study in studies for package in study.info.versions)
    info = StudyInfo(
        name=" and ".join(names),
        axes=axes,
        compare=compare,
        credits=distinct(credit for study in studies for credit in study.info.credits),
        public_data=all(study.info.public_data for study in studies),
        versions={
            package: ", ".join(distinct(study.info.versions.get(package) for study in studies))
            for package in packages
        },
        command="\n".join(study.info.command for study in studies),
        names=shown,
    )
    frames = {
        table: pd.concat([frame for frame in found if len(frame)] or found, ignore_index=True)
        for table, found in parts.items()
    }
    of_study = {table: frames.pop(table).drop_duplicates() for table in STUDY_TABLES}
    return Tables(info, **frames, study_tables=of_study)


def _names(studies: Sequence[Tables]) -> list[str]:
    names = [study.info.name for study in studies]
    uses = Counter(names)
    return [name if uses[name] == 1 else f"{name} {at}" for at, name in enumerate(names, 1)]


def _cells(study: Tables, axes: list[str]) -> pd.DataFrame:
    """The study's cells, with the one value that it gave to each of the others' axes."""
    cells = study.cells.copy()
    for axis in axes:
        if axis not in cells:
            cells[axis] = None
            if axis in study.runs and axis not in NOISE_SETTINGS:
                values = study.runs.groupby("cell")[axis]
                cells[axis] = cells.cell.map(values.first().where(values.nunique() == 1))
    return cells
