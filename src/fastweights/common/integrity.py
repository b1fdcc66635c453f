"""Finding the file of a saved folder that is no longer as it was written."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path

from safetensors import SafetensorError, safe_open

from fastweights.common.errors import InputError
from fastweights.common.terminal import shell_path

# What reading a file raises if it is missing, or is not what it should be.
UNREADABLE = (FileNotFoundError, ValueError, LookupError, TypeError, AttributeError, SafetensorError)
_MODEL_PARTS = ("*config.json", "tokenizer.json", "vocab.json", "*.index.json", "*.safetensors")
# A training run writes its plan before the first step, and its metrics after the model is saved.
RUN_PLAN, RUN_METRICS = "run.json", "metrics.json"


class Damaged(InputError):
    def __init__(self, file: Path, remedy: str) -> None:
        super().__init__(f"{file} is {'damaged' if file.exists() else 'missing'}; {remedy}")


def checksums(files: Iterable[Path]) -> dict[str, str]:
    """Each file's SHA-256, by name."""
    return {file.name: _checksum(file) for file in sorted(files)}


def first_changed(folder: Path, expected: dict[str, str]) -> Path | None:
    """A file that is missing, or has another checksum than `expected`."""
    files = (folder / name for name in expected)
    return next(
        (file for file in files if not file.is_file() or _checksum(file) != expected[file.name]), None
    )


def check_model_files(folder: Path, remedy: str, needed: Iterable[str] = ()) -> None:
    """What can be told without checksums: the `needed` files are there, and none is cut or emptied."""
    present = (file for pattern in _MODEL_PARTS for file in folder.glob(pattern))
    for file in sorted({*present, *(folder / name for name in needed)}):
        try:
            if file.suffix == ".safetensors":
                with safe_open(file, "numpy"):
                    pass
            elif not isinstance(json.loads(file.read_bytes()), dict):
                raise TypeError
        except UNREADABLE:
            raise Damaged(file, remedy) from None


def check_finished(folder: Path) -> None:
    """Raises if `folder` holds a training run that has not yet saved its model."""
    if (folder / RUN_PLAN).exists() and not (folder / RUN_METRICS).exists():
        raise InputError(f"the run in {folder} has not finished; run: {resume_command(folder)}")


def resume_command(folder: Path) -> str:
    return f"fastweights train --out {shell_path(folder)} --resume"


def _checksum(file: Path) -> str:
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()
