"""A run's folder: who may write to it, and the two files that record its stages.

    run.json       the `Plan`. It appears once the corpus and the config are stored.
    metrics.json   the results. It appears once the trained model is saved.

Each is written atomically, as the last act of its stage. So a run that is killed at any moment is either
before a stage or after it, and can go on from there.
"""

import hashlib
import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from fastweights.common.errors import InputError
from fastweights.common.files import DRAFT, publishing, write_whole
from fastweights.common.integrity import UNREADABLE, Damaged, RunPaths, check_model_files
from fastweights.training.settings import TrainingSettings

# The remedy for a damaged run.
RESTORE = "restore it from a copy, or start anew in another --out"
_PLAN_VERSION, _METRICS_VERSION = 2, 1
_MODEL_FILES = ("config.json", "model.safetensors", "tokenizer_config.json")


@dataclass(frozen=True)
class Plan:
    """The content of `run.json`.

    Attributes:
        train_bytes, held_out_bytes: the size of the text in each file of tokens.
        dtype: the `--dtype` that the run began with. Version 1 lacks it.
        checksums: the SHA-256 of each file that was stored before the first step. Version 1 lacks them.
    """

    settings: TrainingSettings
    train_bytes: int
    held_out_bytes: int
    dtype: str = "auto"
    checksums: dict[str, str] | None = None


@contextmanager
def saving(folder: Path) -> Iterator[Path]:
    """Like `publishing`, but a full disk always raises `OSError`.

    safetensors and tokenizers raise errors of their own, with "(os error 28)" in the text.
    """
    with publishing(folder) as draft:
        try:
            yield draft
        except Exception as error:
            if isinstance(error, InputError) or not (code := re.search(r"\(os error (\d+)\)", str(error))):
                raise
            raise OSError(int(code[1]), os.strerror(int(code[1]))) from error


class RunFolder(RunPaths):
    """Reads and writes the files of one run."""

    def has_checkpoints(self) -> bool:
        return any(self.work.glob("checkpoint-*"))

    def check_name(self) -> None:
        """Refuses a path that is not UTF-8, as tokenizers and safetensors could not write to it."""
        try:
            (path := os.path.realpath(self.path)).encode()
        except UnicodeError:
            raise InputError(f"the path {path} is not UTF-8; rename it, or choose another --out") from None

    def check_free(self) -> None:
        """Refuses a folder that holds anything but what a run leaves if it is killed before its plan."""
        if self.has_plan():
            raise InputError(
                f"{self.path} already holds a run; add --resume to go on with it, or choose another --out"
            )
        # A kill while the plan was being written leaves a draft of it.
        if self.path.exists() and not (
            self.path.is_dir()
            and all(path == self.work or path.suffix == DRAFT for path in self.path.iterdir())
        ):
            raise InputError(f"{self.path} exists and is not an empty folder; choose another --out")

    @contextmanager
    def claim(self) -> Iterator[None]:
        """Makes the folder, and locks it against other runs.

        At the end, the tokens and checkpoints are removed if the run has finished. If the block has written
        no plan, everything that was made here is removed.
        """
        created = [folder for folder in (self.path, *self.path.parents) if not folder.exists()]
        self.work.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.work / "lock").acquire(blocking=False)
        except Timeout:
            raise InputError(
                f"another process is training in {self.path}; stop it or choose another --out"
            ) from None
        try:
            with lock:
                yield
        finally:
            if self.metrics_file.exists() or not self.plan_file.exists():
                shutil.rmtree(self.work)
            for folder in created:
                if not any(folder.iterdir()):
                    folder.rmdir()

    def write_plan(self, plan: Plan) -> None:
        content = asdict(plan)
        _write(self.plan_file, _PLAN_VERSION, {**content, "checksum": _checksum(content)})

    def read_plan(self) -> Plan:
        version, content = _read(self.plan_file, _PLAN_VERSION)
        try:
            # A finished run's plan may be edited, say to remove private paths before it is shared.
            stored = content.pop("checksum", None)
            if version > 1 and stored != _checksum(content) and not self.metrics_file.exists():
                raise ValueError
            if not min(content["train_bytes"], content["held_out_bytes"]) > 0:
                raise ValueError
            return Plan(**{**content, "settings": TrainingSettings(**content["settings"])})
        except UNREADABLE:
            raise Damaged(self.plan_file, RESTORE) from None

    def write_metrics(self, metrics: dict[str, Any]) -> None:
        _write(self.metrics_file, _METRICS_VERSION, metrics)

    def read_metrics(self) -> dict[str, Any]:
        """A finished run's metrics. Raises if they, or the model's files, are damaged."""
        remedy = (
            "remove metrics.json, and --resume saves the model again" if self.has_checkpoints() else RESTORE
        )
        check_model_files(self.path, remedy, needed=_MODEL_FILES)
        _, metrics = _read(self.metrics_file, _METRICS_VERSION, remedy)
        counts = (metrics.get(name) for name in ("parameters", "training_tokens", "held_out_bytes"))
        if not all(isinstance(count, int) for count in counts) or not (
            {"variant", "bits_per_byte", "bits_per_byte_without_writes"} <= metrics.keys()
        ):
            raise Damaged(self.metrics_file, remedy)
        return metrics


def _write(file: Path, version: int, content: dict[str, Any]) -> None:
    write_whole(file, (json.dumps({"format_version": version, **content}, indent=2) + "\n").encode())


def _read(file: Path, known_version: int, remedy: str = RESTORE) -> tuple[int, dict[str, Any]]:
    try:
        content = json.loads(file.read_bytes())
        newer = (version := content.pop("format_version")) > known_version
    except (ValueError, KeyError, TypeError, AttributeError):
        raise InputError(f"{file} is damaged, or is not from fastweights; {remedy}") from None
    if newer:
        raise InputError(f"{file} was written by a later release; upgrade fastweights")
    return version, content


def _checksum(content: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
