"""Raw values to model inputs, by the schema's constants or by a site's own rows."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from fedcvr_ray.arrays import Doubles, Floats
from fedcvr_ray.datasets.schema import Schema

Preprocessing = Literal["fixed", "site"]
_BLOCK_ROWS = 8192  # keeps the float64 intermediates small


def measurements(raw: Floats, schema: Schema, preprocessing: Preprocessing) -> Floats:
    """One column for each feature, with NaN wherever this preprocessing sees a gap.

    A value beyond its feature's `limits` becomes the nearer limit.
    """
    measured = raw[:, : len(schema.features)].astype(np.float32)
    for column, feature in zip(measured.T, schema.features.values(), strict=True):
        if preprocessing == "fixed":
            for marker in feature.not_measured:
                column[column == np.float32(marker)] = np.nan
        elif feature.stand_in:
            stand_in = raw[:, list(schema.columns).index(feature.stand_in)]
            np.copyto(column, stand_in, where=np.isnan(column))
        if feature.limits:
            column.clip(*feature.limits, out=column)
    return measured


def _encode(measured: Floats, schema: Schema) -> Doubles:
    """One column for each model input, not yet filled or scaled."""
    inputs = schema.inputs
    encoded = measured.take([one.position for one in inputs], axis=1).astype(np.float64)
    for column, one in zip(encoded.T, inputs, strict=True):
        if one.level is not None:
            np.copyto(column, column == np.float32(one.level), where=~np.isnan(column))
    return encoded


@dataclass(frozen=True)
class Scaler:
    """Each model input is (value - centre) / scale, with `fill` as the value of a gap."""

    schema: Schema
    preprocessing: Preprocessing
    fill: Doubles
    centre: Doubles
    scale: Doubles

    def apply(self, raw: Floats) -> Floats:
        inputs = np.empty((len(raw), len(self.fill)), np.float32)
        for start in range(0, len(raw), _BLOCK_ROWS):
            block = slice(start, start + _BLOCK_ROWS)
            inputs[block] = self.scaled(measurements(raw[block], self.schema, self.preprocessing))
        return inputs

    def scaled(self, measured: Floats) -> Floats:
        encoded = _encode(measured, self.schema)
        np.copyto(encoded, self.fill, where=np.isnan(encoded))
        encoded -= self.centre
        encoded /= self.scale
        return encoded.astype(np.float32)


def fixed_scaler(schema: Schema) -> Scaler:
    """Reads nothing from any row. A gap becomes 0."""
    features = list(schema.features.values())
    centre = np.array([features[one.position].centre for one in schema.inputs], np.float64)
    scale = np.array([features[one.position].scale for one in schema.inputs], np.float64)
    return Scaler(schema, "fixed", centre, centre, scale)


def fitted_scaler(raw: Floats, schema: Schema, *, like_flamby: bool = False) -> Scaler:
    """Fills gaps with these rows' median, else 0, and standardises by these rows."""
    encoded = _encode(measurements(raw, schema, "site"), schema)
    gaps = np.isnan(encoded)
    fill = np.array(
        [
            0.0 if missing.all() else np.median(column[~missing])
            for column, missing in zip(encoded.T, gaps.T, strict=True)
        ]
    )
    np.copyto(encoded, fill, where=gaps)
    if like_flamby:
        scale = encoded.std(axis=0, ddof=int(len(raw) > 1)) + 1e-9
    else:
        scale = np.where(np.ptp(encoded, axis=0) > 0, encoded.std(axis=0), 1.0)
    return Scaler(schema, "site", fill, encoded.mean(axis=0), scale)
