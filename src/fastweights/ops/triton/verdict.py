"""What a check of the kernels is about, what it found, and the JSON file that keeps it."""

import hashlib
import json
import math
import os
import time
from dataclasses import asdict, dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch

from fastweights.common.files import write_whole
from fastweights.ops.triton.fit import Sizes, arrows, chip_of

FORMAT_VERSION = 1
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

    kernels: float
    rival: float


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

    setup: Setup
    checked_at: float = field(default_factory=time.time)
    failure: str | None = None
    temporary: bool = False
    shape: tuple[int, ...] = ()
    errors: dict[str, dict[str, float]] = field(default_factory=dict)
    seconds: dict[str, Race] = field(default_factory=dict)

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

    @classmethod
    def load(cls, setup: Setup) -> Self | None:
        """A file that cannot be used is as good as none: the next check replaces it."""
        try:
            verdict = cls.from_json(setup.file.read_text("utf-8"))
        except (OSError, ValueError):
            return None
        return verdict if verdict.setup == setup else None

    def save(self) -> None:
        """The caller holds the file's lock."""
        write_whole(self.setup.file, f"{self.to_json()}\n".encode())

    def to_json(self) -> str:
        """JSON has no infinity, so null stands for it."""
        errors = {
            case: {name: error if math.isfinite(error) else None for name, error in row.items()}
            for case, row in self.errors.items()
        }
        seconds = {use: race._asdict() for use, race in self.seconds.items()}
        content = {"format_version": FORMAT_VERSION, **asdict(self), "errors": errors, "seconds": seconds}
        content["subject"] = content.pop("setup")
        return json.dumps(content, allow_nan=False)

    @classmethod
    def from_json(cls, text: str) -> Self:
        """Raises `ValueError` on anything but a whole verdict in this format."""
        try:
            content = json.loads(text)
            if content["format_version"] != FORMAT_VERSION:
                raise ValueError(f"the verdict has format {content['format_version']}, not {FORMAT_VERSION}")
            errors, seconds = content["errors"].items(), content["seconds"].items()
            return cls(
                Setup(**content["subject"] | {"sizes": tuple(content["subject"]["sizes"])}),
                float(content["checked_at"]),
                None if content["failure"] is None else str(content["failure"]),
                bool(content["temporary"]),
                tuple(map(int, content["shape"])),
                {case: {name: _read_error(x) for name, x in row.items()} for case, row in errors},
                {use: Race(_read_time(x["kernels"]), _read_time(x["rival"])) for use, x in seconds},
            )
        except (AttributeError, KeyError, OverflowError, RecursionError, TypeError) as error:
            raise ValueError(f"the verdict is damaged: {error!r}") from None


def _read_error(value: Any) -> float:
    return float(value) if value is not None and value >= 0 else math.inf


def _read_time(value: Any) -> float:
    if not 0 < value < math.inf:
        raise ValueError(f"the verdict has a time of {value} seconds")
    return float(value)
