"""Whether a saved folder is finished and whole, and if not, which file is at fault.

Training writes these folders, but loading a model and searching for text must recognise them too. That is why
this module sits below all three.
"""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path

from safetensors import SafetensorError, safe_open

from fastweights.common.errors import InputError
from fastweights.common.terminal import shell_path

# What reading a file raises if it is missing, or is not what it should be.
UNREADABLE = (FileNotFoundError, ValueError, LookupError, TypeError, AttributeError, SafetensorError)
ADAPTER_FILE = "memory_adapter.safetensors"
CONVERSION_WORK = "unfinished-conversion"  # what `convert` keeps until it has finished
_MODEL_PARTS = ("*config.json", "tokenizer.json", "vocab.json", "*.index.json", "*.safetensors")


def text_digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


class RunPaths:
    """Where a training run keeps its files. Which of them exist says how far it has come."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.plan_file = path / "run.json"  # written once the corpus is whole
        self.metrics_file = path / "metrics.json"  # written once the model is saved
        self.work = path / "unfinished-run"  # tokens and checkpoints, removed at the end

    def has_plan(self) -> bool:
        try:
            return self.plan_file.exists()
        except PermissionError as error:
            # It is the folder that cannot be entered. It may hold no run.json, and the user named none.
            raise PermissionError(error.errno, error.strerror, str(self.path)) from None

    def holds_run(self) -> bool:
        """Whether this is a run's folder. `run.json` is not proof, as other programs use that name too."""
        signs = self.work, self.path / "modeling_fastweights.py", self.path / ADAPTER_FILE
        return self.has_plan() and any(sign.exists() for sign in signs)

    def resume_command(self) -> str:
        return f"fastweights train --out {shell_path(self.path)} --resume"


class Damaged(InputError):
    """A stored file is missing, or is not as it was written."""

    def __init__(self, file: Path, remedy: str) -> None:
        super().__init__(f"{file} is {'damaged' if file.exists() else 'missing'}; {remedy}")


def checksums(files: Iterable[Path]) -> dict[str, str]:
    """Each file's SHA-256, by name."""
    return {file.name: _checksum(file) for file in sorted(files)}


def first_changed(folder: Path, expected: dict[str, str]) -> Path | None:
    """The first file in `expected` that is missing from `folder`, or has another checksum."""
    files = (folder / name for name in expected)
    return next(
        (file for file in files if not file.is_file() or _checksum(file) != expected[file.name]), None
    )


def check_model_files(folder: Path, remedy: str, needed: Iterable[str] = ()) -> None:
    """Raises `Damaged` if a `needed` file is missing, or if a model's or tokenizer's file does not parse.

    That finds a file that was cut short or emptied. Finding a changed byte takes checksums.
    """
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
    """Raises if `folder` holds a training run or a conversion that has not yet saved its model."""
    run = RunPaths(folder)
    if run.has_plan() and not run.metrics_file.exists():
        raise InputError(f"the run in {folder} has not finished; run: {run.resume_command()}")
    if (folder / CONVERSION_WORK).is_dir() and not (folder / ADAPTER_FILE).exists():
        raise InputError(f"the conversion in {folder} has not finished; repeat its command")


def _checksum(file: Path) -> str:
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()
