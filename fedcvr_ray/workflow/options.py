"""How a study is run. None of this changes a result."""

import os
from dataclasses import dataclass, field
from typing import Literal

from fedcvr_ray.errors import InputError

MOST_LOCAL_CPUS = 512


@dataclass(frozen=True)
class Options:
    address: str | None = None
    cpus: int | None = None
    oversubscribe: bool = False
    actors: Literal["auto", "client"] | int = "auto"
    wandb: str = field(default_factory=lambda: os.environ.get("WANDB_MODE") or "auto")
    project: str | None = None
    entity: str | None = None
    share_diagnostics: bool = False
    report: bool = True

    def __post_init__(self) -> None:
        if self.cpus is not None and not _is_count(self.cpus):
            raise InputError(f"--cpus {self.cpus} is not allowed. Give a whole number, at least 1.")
        if not self.address and (self.cpus or 0) > MOST_LOCAL_CPUS:
            raise InputError(f"--cpus {self.cpus}: at most {MOST_LOCAL_CPUS} without --address.")
        if self.actors not in ("auto", "client") and not _is_count(self.actors):
            raise InputError(
                f"--actors {self.actors} is not allowed. Give auto, client or a number, at least 1."
            )


def _is_count(value: object) -> bool:
    return isinstance(value, int) and value >= 1
