"""What a check of the kernels is about, what it found, and the JSON file that keeps it."""

import hashlib
import json
import math
import os
import time
from dataclasses import asdict, dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Annotated, Literal, NamedTuple, Self

import torch
from pydantic import BeforeValidator, Field, PlainSerializer, TypeAdapter

from fastweights.ops.triton.fit import Sizes, arrows, chip_of

CACHE_VARIABLE = "FASTWEIGHTS_CACHE"
# Twice what the tests allow in the interpreter, as tensor cores add in another order.
TOLERANCE = {"bfloat16": 2e-2, "float32": 2e-3}
# Each timed use of the kernels, with the backend that "auto" takes in their place.
RIVALS = {"forward": "chunked", "forward and backward": "chunked", "decoding": "reference"}
# The kernels, their rivals and the check itself: a change to any of them can change a verdict.
_SOURCE = Path(__file__).parents[1]
_Device = torch.device  # Inside `Setup`, `torch` is a field.


@dataclass(frozen=True)
class Setup:
    """The GPU, software and size that were checked. A verdict holds while all of this stays the same."""

    gpu: str
    architecture: str
    torch: str
    triton: str
    source: str
    sizes: Sizes
    dtype: str

    @classmethod
    def of(cls, device: _Device, sizes: Sizes, dtype: str) -> Self:
        chip, source = chip_of(device), hashlib.sha256()
        for file in sorted(_SOURCE.rglob("*.py")):
            source.update(file.read_bytes())
        versions = str(torch.__version__), import_module("triton").__version__
        return cls(chip.name, chip.architecture, *versions, source.hexdigest(), sizes, dtype)

    @property
    def file(self) -> Path:
        caches = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
        folder = os.environ.get(CACHE_VARIABLE) or Path(caches, "fastweights")
        name = hashlib.sha256(json.dumps(asdict(self)).encode()).hexdigest()[:32]
        # Path's own method raises where there is no home.
        return Path(os.path.expanduser(folder), "kernels", f"{name}.json")  # noqa: PTH111

    def __str__(self) -> str:
        return f"{arrows(self.sizes)} in {self.dtype} on {self.gpu}"


class Race(NamedTuple):
    """Seconds for one call."""

    kernels: Annotated[float, Field(gt=0, allow_inf_nan=False)]
    rival: Annotated[float, Field(gt=0, allow_inf_nan=False)]


# JSON has no infinity, so null stands for it.
_Error = Annotated[float, Field(ge=0), BeforeValidator(lambda error: math.inf if error is None else error)]


@dataclass(frozen=True)
class Verdict:
    """What one check found.

    Attributes:
        checked_at: seconds since 1970.
        failure: why the check did not end with figures.
        temporary: the failure says nothing about the kernels, so another try may go better.
        shape: the batch, time and heads of the scans.
        errors: by case and result, the relative error in the worst row. NaN counts as infinite.
        seconds: by use, as in `RIVALS`. Wrong kernels are not timed.
    """

    setup: Annotated[Setup, Field(alias="subject")]
    checked_at: float = field(default_factory=time.time)
    failure: str | None = None
    temporary: bool = False
    shape: tuple[int, ...] = ()
    errors: dict[str, dict[str, _Error]] = field(default_factory=dict)
    seconds: dict[str, Annotated[Race, PlainSerializer(Race._asdict)]] = field(default_factory=dict)
    format_version: Literal[1] = 1

    def worst(self) -> tuple[float, str, str]:
        """The largest error, with its case and its result."""
        found = ((error, case, name) for case, row in self.errors.items() for name, error in row.items())
        return max(found, default=(math.inf, "no case", "no result"))

    @property
    def right(self) -> bool:
        return self.failure is None and self.worst()[0] <= TOLERANCE[self.setup.dtype]

    @property
    def takes_scans(self) -> bool:
        """One answer with gradients and without, so that a pass that is recomputed gives the same result."""
        return self._wins("forward") and self._wins("forward and backward")

    @property
    def takes_steps(self) -> bool:
        return self._wins("decoding")

    def _wins(self, use: str) -> bool:
        return self.right and use in self.seconds and self.seconds[use].kernels < self.seconds[use].rival

    def __str__(self) -> str:
        kernels = f"the Triton kernels for {self.setup}"
        if self.failure is not None:
            found = f"could not be checked ({self.failure})" if self.temporary else f"failed ({self.failure})"
            return f'{kernels} {found}, so "auto" does not take them'
        if not self.right:
            error, case, name = self.worst()
            size = f"is off by {error:.2g}" if math.isfinite(error) else "is not a number, or not the same"
            return f'{kernels} are wrong ({case}: {name} {size}), so "auto" does not take them'
        speeds = ", ".join(f"{use} {race.rival / race.kernels:.3g}×" for use, race in self.seconds.items())
        choice = {
            (True, True): "takes them",
            (True, False): "takes them, except to decode",
            (False, True): "takes them only to decode",
            (False, False): "does not take them",
        }[self.takes_scans, self.takes_steps]
        return f'{kernels} are right; their speed against PyTorch is {speeds}, so "auto" {choice}'

    @staticmethod
    def load(setup: Setup) -> "Verdict | None":
        """A file that is damaged, or of a later format, is as good as none: the next check replaces it."""
        try:
            verdict = JSON.validate_json(setup.file.read_bytes())
        except (OSError, ValueError):
            return None
        return verdict if verdict.setup == setup else None

    def to_json(self) -> bytes:
        return JSON.dump_json(self, by_alias=True, indent=1) + b"\n"


JSON = TypeAdapter(Verdict)
