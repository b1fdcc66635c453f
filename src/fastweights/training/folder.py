"""A run's folder. Each stage ends with one atomic write, so a kill at any moment can be resumed."""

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
from fastweights.common.integrity import UNREADABLE, Damaged, check_model_files
from fastweights.common.terminal import shell_path
from fastweights.training.settings import Settings

RESTORE = "restore it from a copy, or start anew in another --out"
_PLAN_VERSION, _METRICS_VERSION = 2, 1
_MODEL_FILES = ("config.json", "model.safetensors", "tokenizer_config.json")


@dataclass(frozen=True)
class Plan:
    """The content of `run.json`. Version 1 has neither `dtype` nor the `checksums` of the prepared files."""

    settings: Settings
    train_bytes: int
    held_out_bytes: int
    dtype: str = "auto"
    checksums: dict[str, str] | None = None


@contextmanager
def saving(folder: Path) -> Iterator[Path]:
    """`publishing`, for libraries written in Rust, which report a full disk in an error's text alone."""
    with publishing(folder) as draft:
        try:
            yield draft
        except Exception as error:
            if isinstance(error, InputError) or not (code := re.search(r"\(os error (\d+)\)", str(error))):
                raise
            raise OSError(int(code[1]), os.strerror(int(code[1]))) from error


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.plan_file = path / "run.json"  # written once the corpus is whole
        self.metrics_file = path / "metrics.json"  # written once the model is saved
        self.work = path / "unfinished-run"  # tokens and checkpoints, removed at the end

    def holds_run(self) -> bool:
        """Whether this is a run's folder. Other programs write a `run.json` too."""
        return self.plan_file.exists() and (
            self.work.exists() or (self.path / "modeling_fastweights.py").exists()
        )

    def resume_command(self) -> str:
        return f"fastweights train --out {shell_path(self.path)} --resume"

    def has_checkpoints(self) -> bool:
        return any(self.work.glob("checkpoint-*"))

    def check_name(self) -> None:
        """tokenizers and safetensors take only paths in UTF-8."""
        try:
            (path := os.path.realpath(self.path)).encode()
        except UnicodeError:
            raise InputError(f"the path {path} is not UTF-8; rename it, or choose another --out") from None

    def check_free(self) -> None:
        if self.plan_file.exists():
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
        """Keeps other processes out. If the block fails before it has written a plan, nothing is left."""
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
            # A finished run's plan is only a record, from which its owner may have struck the paths.
            stored = content.pop("checksum", None)
            if version > 1 and stored != _checksum(content) and not self.metrics_file.exists():
                raise ValueError
            if not min(content["train_bytes"], content["held_out_bytes"]) > 0:
                raise ValueError
            return Plan(**{**content, "settings": Settings(**content["settings"])})
        except UNREADABLE:
            raise Damaged(self.plan_file, RESTORE) from None

    def write_metrics(self, metrics: dict[str, Any]) -> None:
        _write(self.metrics_file, _METRICS_VERSION, metrics)

    def read_metrics(self) -> dict[str, Any]:
        """Those of a finished run whose model is whole."""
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
