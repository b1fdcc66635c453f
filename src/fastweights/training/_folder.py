"""A run's folder. Each stage ends with one atomic write, so a kill at any moment can be resumed."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from fastweights._errors import InputError
from fastweights.training._settings import Settings

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Plan:
    """The content of `run.json`."""

    settings: Settings
    train_bytes: int
    held_out_bytes: int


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

    def check_free(self) -> None:
        if self.plan_file.exists():
            raise InputError(
                f"{self.path} already holds a run; add --resume to go on with it, or choose another --out"
            )
        if self.path.exists() and not (self.path.is_dir() and set(self.path.iterdir()) <= {self.work}):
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
        self._write(self.plan_file, asdict(plan))

    def read_plan(self) -> Plan:
        content = self._read(self.plan_file)
        return Plan(**{**content, "settings": Settings(**content["settings"])})

    def write_metrics(self, metrics: dict[str, Any]) -> None:
        self._write(self.metrics_file, metrics)

    def read_metrics(self) -> dict[str, Any]:
        return self._read(self.metrics_file)

    def _write(self, file: Path, content: dict[str, Any]) -> None:
        draft = self.work / file.name
        draft.write_text(json.dumps({"format_version": FORMAT_VERSION, **content}, indent=2) + "\n", "utf-8")
        draft.replace(file)

    def _read(self, file: Path) -> dict[str, Any]:
        try:
            content = json.loads(file.read_bytes())
            newer = content.pop("format_version") > FORMAT_VERSION
        except (ValueError, KeyError, TypeError, AttributeError):
            raise InputError(f"{file} is damaged, or is not from fastweights; choose another --out") from None
        if newer:
            raise InputError(f"{file} was written by a later release; upgrade fastweights")
        return content
