"""The exported file: a torch state dict in safetensors, with all else as text in its header."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from fedcvr_ray.arrays import Doubles, Table
from fedcvr_ray.datasets.reading.schema_file import parse_schema
from fedcvr_ray.datasets.schema import schema_text
from fedcvr_ray.errors import InputError
from fedcvr_ray.export.preprocessing import InputRecipe

FORMAT = "fedcvr-ray model"
FORMAT_VERSION = 2


@dataclass(frozen=True)
class Package:
    model: str
    """`logistic`, `mlp-W-W...`, or the name of a user's module. Never any code."""
    model_settings: dict[str, Any]
    state: Table
    probe: Doubles
    """The model's `probe_logits`, by which a wrong module or a damaged file is noticed."""
    recipe: InputRecipe
    threshold: float | None
    """Only a binary label has one."""
    privacy: dict[str, Any]
    card: str

    def to_bytes(self) -> bytes:
        header = {
            "format": "pt",  # what other loaders of torch weights look for
            "content": FORMAT,
            "format_version": str(FORMAT_VERSION),
            "model": self.model,
            "model_settings": json.dumps(self.model_settings),
            "schema": schema_text(self.recipe.schema),
            "preprocessing": json.dumps(self.recipe.to_json()),
            "threshold": json.dumps(self.threshold),
            "probe": json.dumps(self.probe.tolist()),
            "privacy": json.dumps(self.privacy),
            "card": self.card,
        }
        state = {name: np.array(array, order="C") for name, array in self.state.items()}
        return safetensors.numpy.save(state, header)

    @classmethod
    def read(cls, path: Path) -> "Package":
        if not path.is_file():
            raise InputError(f"{path} is not a file. Give the one that `fedcvr export` wrote.")
        try:
            with safetensors.safe_open(path, "numpy") as file:
                header = file.metadata() or {}
                _check_format(path, header)
                state = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            schema = parse_schema(header["schema"], f"the schema in {path}")
            return cls(
                header["model"],
                json.loads(header.get("model_settings", "{}")),  # Format 1 has none.
                state,
                np.array(json.loads(header["probe"]), np.float64),
                InputRecipe.from_json(schema, json.loads(header["preprocessing"])),
                json.loads(header["threshold"]),
                json.loads(header["privacy"]),
                header["card"],
            )
        except InputError:
            raise
        except (safetensors.SafetensorError, OSError, LookupError, TypeError, ValueError) as error:
            raise InputError(
                f"{path} cannot be read as an exported model ({error}). "
                "Give the .safetensors file that `fedcvr export` wrote."
            ) from None


def _check_format(path: Path, header: dict[str, str]) -> None:
    if header.get("content") != FORMAT:
        raise InputError(f"{path} is not an exported model. Make one with `fedcvr export`.")
    if int(header["format_version"]) > FORMAT_VERSION:
        raise InputError(
            f"{path} has format {header['format_version']}, and this version of fedcvr-ray reads "
            f"up to {FORMAT_VERSION}. Upgrade fedcvr-ray."
        )
