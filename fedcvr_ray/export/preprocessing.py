"""How an export turns rows into model inputs, and that recipe as JSON."""

import math
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedcvr_ray.arrays import Doubles, Floats
from fedcvr_ray.datasets.scaling import Preprocessing, Scaler
from fedcvr_ray.datasets.schema import OTHER, Input, Schema

ANY_SITE = ""
"""The key of the only scaler, when all sites are scaled alike."""
WITHHELD = math.inf
"""The level of an input whose code or feature is withheld. No value equals it."""
_LEVEL_WORDS: dict[float | None, str] = {OTHER: "other", WITHHELD: "withheld"}
_CONSTANTS = ("fill", "centre", "scale")


@dataclass(frozen=True)
class _SchemaWithInputs(Schema):
    """A schema that lists fewer codes than the model has inputs for."""

    model_inputs: tuple[Input, ...] = ()

    @cached_property
    def inputs(self) -> list[Input]:
        return list(self.model_inputs)


@dataclass(frozen=True)
class InputRecipe:
    schema: Schema
    kind: Preprocessing
    inputs: list[Input]
    scalers: dict[str, Doubles]
    """By site, three rows: each input's fill, centre and scale."""
    incomplete: list[str]
    """The features of which some codes are withheld."""

    @property
    def reading_schema(self) -> Schema:
        """It reads an unlisted code of an incomplete feature as `OTHER`, and does not refuse it."""
        features = self.schema.features
        tolerant = {name: replace(features[name], other=True) for name in self.incomplete}
        return replace(self.schema, features=features | tolerant)

    def unknown_codes(self, raw: Floats) -> dict[str, NDArray[np.bool_]]:
        """By feature, the rows with an unlisted code for which the model has no pooled input."""
        names = [name for name in self.incomplete if not self.schema.features[name].other]
        return {name: raw[:, self.schema.position(name)] == OTHER for name in names}

    def apply(self, raw: Floats, site: str) -> Floats:
        raw = raw.copy()
        for name, rows in self.unknown_codes(raw).items():
            raw[rows, self.schema.position(name)] = np.nan
        keys = {each.name: getattr(self.schema, each.name) for each in fields(Schema)}
        schema = _SchemaWithInputs(**keys, model_inputs=tuple(self.inputs))
        return Scaler(schema, self.kind, *self.scalers[site]).apply(raw)

    def to_json(self) -> dict[str, Any]:
        """It repeats parts of the schema, for readers that do not parse TOML."""
        features, inputs = list(self.schema.features.items()), []
        for one in self.inputs:
            column, feature = features[one.position]
            inputs.append(
                {
                    "name": one.name,
                    "columns": [column, *filter(None, [self.kind == "site" and feature.stand_in])],
                    "gaps": feature.not_measured if self.kind == "fixed" else (),
                    "limits": feature.limits,
                    "equals": _LEVEL_WORDS.get(one.level, one.level),
                }
            )
        codes = {
            name: {"words": feature.words, "listed": feature.levels, "other": feature.other}
            for name, feature in features
            if feature.codes
        }
        scalers = {
            site: dict(zip(_CONSTANTS, constants.tolist(), strict=True))
            for site, constants in self.scalers.items()
        }
        label = self.schema.label
        return {
            "label": {"kind": label.kind, "centre": label.centre, "scale": label.scale},
            "kind": self.kind,
            "inputs": inputs,
            "codes": codes,
            "incomplete": self.incomplete,
            "scalers": scalers,
        }

    @classmethod
    def from_json(cls, schema: Schema, content: dict[str, Any]) -> "InputRecipe":
        levels = {word: level for level, word in _LEVEL_WORDS.items()}
        positions = {name: position for position, name in enumerate(schema.features)}
        inputs = [
            Input(
                one["name"], positions[one["columns"][0]], levels.get(one["equals"], one["equals"])
            )
            for one in content["inputs"]
        ]
        scalers = {
            site: np.array([own[name] for name in _CONSTANTS], np.float64).reshape(3, len(inputs))
            for site, own in content["scalers"].items()
        }
        return cls(schema, content["kind"], inputs, scalers, content.get("incomplete", []))
