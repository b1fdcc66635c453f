"""What a training run was asked to do."""

import math
from dataclasses import dataclass, field
from typing import Any

from fastweights._errors import InputError

BYTES = "bytes"
OPTIMIZERS = ("adamw", "sgd", "muon", "delta-gd", "delta-momentum", "deep-momentum", "m3")
_DEFAULT_VARIANTS = {"titans": "mag", "hope": "hope"}


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The options of `fastweights train`, under the same names. Paths are absolute."""

    texts: list[str]
    held_out: list[str] = field(default_factory=list)
    held_out_share: float = 0.05
    glob: str = "*"
    encoding: str = "utf-8"
    text_key: str = "text"
    tokenizer: str = BYTES
    preset: str = "tiny"
    model: str = "titans"
    variant: str | None = None
    changes: dict[str, Any] = field(default_factory=dict)
    steps: int = 1000
    length: int = 512
    batch_size: int = 4
    accumulate: int = 1
    optimizer: str = "adamw"
    learning_rate: float | None = None
    save_every: int = 100
    seed: int = 0

    def __post_init__(self) -> None:
        for name, choices in (("model", _DEFAULT_VARIANTS), ("optimizer", OPTIMIZERS)):
            if getattr(self, name) not in choices:
                raise InputError(
                    f"{option(name)} is {getattr(self, name)!r}; choose from {', '.join(choices)}"
                )
        if self.variant is None:
            object.__setattr__(self, "variant", _DEFAULT_VARIANTS[self.model])
        minimums = {"steps": 1, "length": 2, "batch_size": 1, "accumulate": 1, "save_every": 1}
        for name, minimum in minimums.items():
            if getattr(self, name) < minimum:
                raise InputError(f"{option(name)} is {getattr(self, name)}; use {minimum} or more")
        if not 0 <= self.seed < 2**32:
            raise InputError(f"--seed is {self.seed}; use a number from 0 to {2**32 - 1}")
        if not 0 < self.held_out_share < 1:
            raise InputError(f"--held-out-share is {self.held_out_share}; use a number between 0 and 1")
        if self.learning_rate is not None and not 0 < self.learning_rate < math.inf:
            raise InputError(f"--learning-rate is {self.learning_rate}; use a positive number")


def option(name: str) -> str:
    """A setting's name on the command line."""
    return {"texts": "TEXT", "changes": "--set"}.get(name, "--" + name.replace("_", "-"))
