"""A run's folder: who may write to it, and the two files that record its stages.

    run.json       the `Plan`. It appears once the corpus and the config are stored.
    metrics.json   the results. It appears once the trained model is saved.

Each is written atomically, as the last act of its stage. So a run that is killed at any moment is either
before a stage or after it, and can go on from there.

An extension of a finished run has a `run.json` of its own among the checkpoints, and leaves the finished run
as it is until its end. It then copies the finished run to `step-N/`, and replaces it. Removing its own
`run.json` is its last act.
"""

import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from pydantic import BaseModel

from fastweights.common import integrity
from fastweights.common.checks import Size, check_fields, check_format
from fastweights.common.errors import InputError
from fastweights.common.files import DRAFT, publishing, sync, write_whole
from fastweights.common.integrity import ADAPTER_FILE, UNREADABLE, Damaged, RunPaths
from fastweights.common.options import TrainingDtypeName
from fastweights.lab.training.settings import TRACKERS, Compute, TrainingSettings

RESTORE = "restore it from a copy, or start anew in another --out"  # the remedy for a damaged run
_PLAN_VERSION, _METRICS_VERSION = 5, 2
_Curve = list[tuple[int, float]]  # steps and their values


@dataclass(frozen=True)
class Plan:
    """The content of `run.json`. What is None is unknown, as an earlier release began the run."""

    settings: TrainingSettings
    train_bytes: Size
    held_out_bytes: Size
    dtype: TrainingDtypeName  # as the run began, and so are its trackers
    checksums: dict[str, str] | None  # of each file that was stored before the first step
    trackers: list[str]
    code: dict[str, str] | None  # `Code.digests` of what the run trains with

    def __post_init__(self) -> None:
        check_fields(self)

    def continued(self, compute: Compute) -> Compute:
        """A run keeps the type and the trackers that it began with, unless it is given others."""
        dtype = self.dtype if compute.dtype == "auto" else compute.dtype
        trackers = self.trackers if compute.trackers is None else compute.trackers
        return replace(compute, dtype=dtype, trackers=trackers)


class _Metrics(BaseModel):
    """The content of `metrics.json`. Version 1 may lack the fields that have defaults."""

    variant: str | None
    parameters: int
    training_tokens: int
    held_out_bytes: int
    bits_per_byte: float | None
    bits_per_byte_without_writes: float | None
    recall: dict[str, float] | None = None
    recall_without_writes: dict[str, float] | None = None
    training_bits_per_byte: _Curve
    training_answer_loss: _Curve = []
    validation_bits_per_byte: _Curve = []
    validation_recall: dict[str, _Curve] = {}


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

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.extension_file = self.work / "run.json"
        self.first_weights = self.work / "model.safetensors"  # with `--init-from`
        self.origin = path / "origin.safetensors"  # the same, which an extension with `--dreams` needs
        self.last_step = path / "last-step"  # what an extension needs beside the model

    def is_finished(self) -> bool:
        return self.metrics_file.exists() and not self.extension_file.exists()

    def has_checkpoints(self, but: int = 0) -> bool:
        """Whether there is one of any step `but` this."""
        return any(path.name != f"checkpoint-{but}" for path in self.work.glob("checkpoint-*"))

    def check_name(self) -> None:
        """Refuses a path that is not UTF-8, as tokenizers and safetensors could not write to it."""
        try:
            (path := os.path.realpath(self.path)).encode()
        except UnicodeError:
            raise InputError(f"the path {path} is not UTF-8; rename it, or choose another --out") from None

    def check_free(self) -> None:
        """Refuses a folder that holds anything but what a run leaves if it is killed before its plan."""
        if self.has_plan():
            raise InputError(f"{self.path} already holds a run; add --resume, or choose another --out")
        # A kill while the plan was being written leaves a draft of it.
        others = self.path.is_dir() and any(x != self.work and x.suffix != DRAFT for x in self.path.iterdir())
        if others or (self.path.exists() and not self.path.is_dir()):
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
            raise InputError(f"another process trains in {self.path}; stop it, or change --out") from None
        try:
            with lock:
                yield
        finally:
            if self.is_finished() or not self.plan_file.exists():
                shutil.rmtree(self.work)
            for folder in created:
                if not any(folder.iterdir()):
                    folder.rmdir()

    def write_plan(self, plan: Plan, file: Path | None = None) -> None:
        """Begins a run, or an extension, unless it is given the `file` to write."""
        content = asdict(plan)
        file = file or (self.extension_file if plan.settings.extended_at else self.plan_file)
        write_record(file, _PLAN_VERSION, content | {"checksum": checksum_of(content)})

    def accept_code(self, digests: dict[str, str]) -> None:
        """Makes this the finished run's code, so that other commands load its model with it."""
        with self.claim():
            if self.is_finished():
                self.write_plan(replace(self.read_plan(), code=digests), self.plan_file)

    def withdraw_plan(self) -> None:
        """Undoes `write_plan`, so that `claim` clears up."""
        if self.extension_file.exists():
            self.extension_file.unlink()
            return
        for name in TRACKERS:
            shutil.rmtree(self.path / name, ignore_errors=True)
        self.plan_file.unlink()

    def read_plan(self) -> Plan:
        """The plan of the extension that is under way, or else of the run."""
        file, remedy = self.plan_file, RESTORE
        if self.extension_file.exists():
            file, remedy = self.extension_file, f"remove {self.work} to go back to the finished run"
        version, content = read_record(file, _PLAN_VERSION, remedy)
        with suppress(*UNREADABLE):
            if version < _PLAN_VERSION:
                from fastweights.lab.training.old_formats import upgraded_plan

                content = upgraded_plan(version, content)
            # A finished run's plan may be edited, say to remove private paths before it is shared.
            if content.pop("checksum", None) == checksum_of(content) or self.is_finished():
                return Plan(TrainingSettings(**content.pop("settings")), **content)
        raise Damaged(file, remedy)

    def weights_file(self) -> Path:
        """Where the finished run has what it trained, under the names that a checkpoint uses."""
        return self.path / (ADAPTER_FILE if self.read_plan().settings.base else "model.safetensors")

    def kept_at(self, step: int) -> Path:
        """Where an extension keeps the run that had finished at `step`."""
        return self.path / f"step-{step}"

    def keep_finished(self, step: int, names: Iterable[str]) -> None:
        """Copies the files that an extension from `step` will replace: these `names`, and the two records."""
        if (kept := self.kept_at(step)).exists():  # An earlier attempt may have replaced some already.
            return
        # Not by `publishing`, as each copy must keep its file's mode.
        (draft := self.work / kept.name).mkdir(exist_ok=True)
        for file in (self.plan_file, self.metrics_file, *(self.path / name for name in names)):
            if file.is_file():
                (copy := draft / file.name).unlink(missing_ok=True)
                shutil.copyfile(file, copy)
                sync(copy)
                shutil.copymode(file, copy)
        sync(draft)
        draft.rename(kept)
        sync(self.path)

    def finish(self, metrics: dict[str, Any]) -> None:
        """Marks the run as finished. Its model must have been saved."""
        if self.extension_file.exists():
            self.write_plan(self.read_plan(), self.plan_file)
        write_record(self.metrics_file, _METRICS_VERSION, metrics)
        self.extension_file.unlink(missing_ok=True)

    def read_metrics(self, with_model: bool = True) -> dict[str, Any]:
        """A finished run's metrics. Raises if they are damaged, or `with_model` if the model's files are."""
        remedy = "remove metrics.json, and --resume saves anew" if self.has_checkpoints() else RESTORE
        if with_model:
            config = [] if (weights := self.weights_file().name) == ADAPTER_FILE else ["config.json"]
            integrity.check_model_files(self.path, remedy, needed=[*config, weights, "tokenizer_config.json"])
        _, content = read_record(self.metrics_file, _METRICS_VERSION, remedy)
        with suppress(ValueError):
            metrics = _Metrics.model_validate(content)
            if metrics.training_bits_per_byte or metrics.training_answer_loss:
                return metrics.model_dump()
        raise Damaged(self.metrics_file, remedy)


def write_record(file: Path, version: int, content: dict[str, Any]) -> None:
    write_whole(file, (json.dumps({"format_version": version, **content}, indent=2) + "\n").encode())


def read_record(file: Path, newest: int, remedy: str) -> tuple[int, dict[str, Any]]:
    try:
        content = json.loads(file.read_bytes())
        version = int(content.pop("format_version"))
    except UNREADABLE:
        raise InputError(f"{file} is damaged, or is not from fastweights; {remedy}") from None
    check_format(version, newest, str(file))
    return version, content


def checksum_of(content: dict[str, Any]) -> str:
    return integrity.text_digest(json.dumps(content, sort_keys=True))
