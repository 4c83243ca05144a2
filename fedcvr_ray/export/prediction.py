"""Risks for new rows, through the same reader, scaler and kernel as a run's test rows."""

import sys
from collections.abc import Iterator, Mapping
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fedcvr_ray.arrays import Floats, Table
from fedcvr_ray.datasets.loading import read_for_prediction
from fedcvr_ray.datasets.reading.formats import Source
from fedcvr_ray.datasets.reading.rows import WILD_SCALES
from fedcvr_ray.datasets.scaling import measurements
from fedcvr_ray.errors import InputError, suggestion
from fedcvr_ray.export.exporting import write_export
from fedcvr_ray.export.package import Package
from fedcvr_ray.export.preprocessing import ANY_SITE, InputRecipe
from fedcvr_ray.settings import Settings, is_built_in_model
from fedcvr_ray.study.trained import probe_logits
from fedcvr_ray.tasks.kinds import task_of
from fedcvr_ray.training.model import Model, build_model
from fedcvr_ray.usercode.definition import UserCode

_BASE = 2**16


class RiskModel:
    """A trained model, with its preprocessing and its threshold. It is what an export holds."""

    def __init__(self, package: Package, code: UserCode | None, name: str) -> None:
        self._package, self._code, self._name = package, code, name
        self.threshold, self.privacy, self.card = package.threshold, package.privacy, package.card

    @classmethod
    def read(cls, path: Path, module: Any = None) -> "RiskModel":
        return cls(Package.read(path), user_module(module), path.stem)

    def predict(
        self, rows: Source, site: str | None = None, units: Mapping[str, str] | None = None
    ) -> pd.DataFrame:
        """The prediction for each row of a DataFrame or a file. A DataFrame's index is kept."""
        recipe, site = self._package.recipe, _scaling_site(self._package, site)
        model, weights = self._network
        if not isinstance(rows, Source):
            raise InputError(
                f"predict() got a {type(rows).__name__}. Give a DataFrame or a file, whose columns "
                "have the schema's names."
            )
        raw, positions = read_for_prediction(rows, recipe.reading_schema, units)
        for warning in _warnings(raw, recipe, site):
            print(f"Warning: {warning}", file=sys.stderr)
        logits = model.logits(weights[None], recipe.apply(raw, site))[0]
        if not (finite := np.isfinite(np.atleast_2d(logits)).all(axis=0)).all():
            row = positions[finite.argmin()] + 1
            raise InputError(f"Row {row} makes the model overflow. Check its values and units.")
        columns = task_of(recipe.schema.label).predicted(logits, self.threshold)
        table = pd.DataFrame({"row": positions + 1} | columns)
        return table.set_axis(rows.index[positions]) if isinstance(rows, pd.DataFrame) else table

    def save(self, path: str | PathLike[str]) -> Path:
        """Writes the .safetensors file and, beside it, the model card. Returns the file's path."""
        return write_export(self._package, Path(path).expanduser(), self._name)[0]

    @cached_property
    def _network(self) -> tuple[Model, Floats]:
        model = _model(self._package, self._code)
        if (weights := _weights(self._package, model)) is None:
            raise InputError(
                f"{self._code.label} does not give the logits of the model that was trained. "
                f"Give {self._package.model} as it was then."
                if self._code
                else f"{self._name} is damaged: its weights are not those that were exported. "
                "Export again."
            )
        return model, weights

    def __repr__(self) -> str:
        return f"RiskModel({self._package.model}, {len(self._package.recipe.inputs)} inputs)"

    def _repr_markdown_(self) -> str:
        return self.card


def user_module(given: Any) -> UserCode | None:
    """A torch module, from `file.py:Name` or from the class itself."""
    if given is None:
        return None
    if not (isinstance(given, str) or callable(given)):
        raise InputError(f"module = {given!r} is no torch module. Give its class, or file.py:Name.")
    return UserCode.from_reference(given) if isinstance(given, str) else UserCode.from_object(given)


def _warnings(raw: Floats, recipe: InputRecipe, site: str) -> Iterator[str]:
    """About rows whose risk does not mean what it seems to."""

    def among(rows: np.ndarray) -> str:
        return f"in {rows.sum():,} of {len(raw):,} rows, first in row {rows.argmax() + 1}"

    for name, unknown in recipe.unknown_codes(raw).items():
        if unknown.any():
            yield (
                f"{name} has a code that this export does not list {among(unknown)}. It counts as "
                "a gap."
            )
    schema, (_, centres, scales) = recipe.schema, recipe.scalers[site]
    features = list(schema.features.items())
    for one, centre, scale in zip(recipe.inputs, centres, scales, strict=True):
        name, feature = features[one.position]
        # A range was checked in reading, and vouches for all that it allows.
        if one.level is not None or feature.codes or feature.range:
            continue
        reach = np.inf if (centre, scale) == (0, 1) else WILD_SCALES * scale
        low, high = np.array(feature.limits or (centre - reach, centre + reach), np.float32)
        values = raw[:, one.position]
        if (
            wild := ((values < low) | (values > high)) & ~np.isin(values, feature.not_measured)
        ).any():
            effect = "It counts as the nearer limit" if feature.limits else "Its risk is a guess"
            yield (
                f"{name} is outside {low:g} to {high:g} {among(wild)}. {effect}. Check the value "
                "and its unit."
            )
    gaps = np.isnan(measurements(raw, schema, recipe.kind)).T
    if absent := [name for name, own in zip(schema.features, gaps, strict=True) if own.all()]:
        yield f"no row has a value of {', '.join(absent)}, so the risks rest on the other features."
    if (blank := np.logical_and.reduce(gaps)).any():
        yield f"every feature is a gap {among(blank)}. Such a risk says nothing about the patient."


def _scaling_site(package: Package, site: str | None) -> str:
    sites = list(package.recipe.scalers)
    if ANY_SITE in sites or (site is None and len(sites) == 1):
        return sites[0]
    if site is None or site not in sites:
        raise InputError(
            "This model scales rows by their site's own statistics. Give --site (or site=), one of "
            f"those that it has statistics for: {', '.join(sites)}." + suggestion(site or "", sites)
        )
    return site


def _model(package: Package, code: UserCode | None) -> Model:
    """Code runs only if the user names it here, whatever the export says."""
    if is_built_in_model(package.model) and code:
        raise InputError(f"This is the built-in {package.model}. Leave --model (or module=) out.")
    if not is_built_in_model(package.model) and not code:
        raise InputError(
            f"This export holds the weights of {package.model}, but no code. "
            "Give that module as --model file.py:Name, or in Python as module=."
        )
    name = code.label if code else package.model
    settings = Settings(model=name, clip=None, model_settings=package.model_settings)
    objective = task_of(package.recipe.schema.label).objective
    return build_model(settings, len(package.recipe.inputs), code, objective=objective)


def _weights(package: Package, model: Model) -> Floats | None:
    """The model's flat vector; None if the state dict is not this model's."""
    # The state dict of a vector of positions says where each entry of a tensor belongs. It is
    # asked for in two digits, because float32 cannot count to the largest model's size.
    digits = np.divmod(np.arange(model.size), _BASE)
    high, low = (model.state_dict(digit.astype(np.float32)) for digit in digits)
    if _shapes(low) != _shapes(package.state):
        return None
    weights = np.zeros(model.size, np.float32)
    blank, filled = model.state_dict(weights.copy()), model.state_dict(weights + 1)
    for name, tensor in package.state.items():
        # Constant buffers and frozen parameters may lie outside the flat vector.
        if not np.array_equal(blank[name], filled[name], equal_nan=True):
            weights[high[name].astype(np.int64) * _BASE + low[name].astype(np.int64)] = tensor
    probed = probe_logits(model, weights, len(package.recipe.inputs))
    tolerance = 1e-4 * (1 + np.abs(package.probe).max())
    return weights if np.allclose(probed, package.probe, 0, tolerance, equal_nan=True) else None


def _shapes(state: Table) -> dict[str, tuple[int, ...]]:
    return {name: tensor.shape for name, tensor in state.items()}
