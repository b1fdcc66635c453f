"""A training run from start to end, new or resumed, in one process or under `torchrun`."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fastweights._errors import FailedRun, InputError
from fastweights.training._folder import RunFolder
from fastweights.training._settings import Settings, option
from fastweights.training._split import Split

# Importing torch takes seconds, so bad files are reported before it.
if TYPE_CHECKING:
    from fastweights.ops._backends import Backend
    from fastweights.training._processes import Processes


def train(
    out: Path, options: dict[str, Any], resume: bool = False, backend: "Backend" = "auto"
) -> dict[str, Any] | None:
    """Trains a model into `out`. `options` are the `Settings` given. The first process gets its metrics.

    `backend` is not one of them, as it is not stored.
    """
    folder = RunFolder(out)
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        return _lead(folder, options, resume, backend, None)

    from fastweights.training._fit import follow
    from fastweights.training._processes import joined

    with joined() as processes:
        if not processes.rank:
            return _lead(folder, options, resume, backend, processes)
        if (step := processes.await_start()) is not None:
            follow(folder, processes, step, backend)
    return None


def _lead(
    folder: RunFolder,
    options: dict[str, Any],
    resume: bool,
    backend: "Backend",
    processes: "Processes | None",
) -> dict[str, Any]:
    new = not (resume and folder.plan_file.exists())
    settings = _new_settings(folder, options, resume) if new else _stored_settings(folder, options)
    if processes:
        settings.check_processes(processes.count)
    split = Split.plan(settings, folder.path) if new and settings.texts else None

    with folder.claim():
        if not folder.metrics_file.exists():
            from fastweights.training._fit import fit, prepare
            from fastweights.training._processes import Processes

            if new:
                prepare(settings, split, folder, backend)
            try:
                fit(folder, processes or Processes(), backend)
            except InputError as error:
                if new and not any(folder.work.glob("checkpoint-*")):
                    folder.plan_file.unlink()  # There is nothing to keep. Without a plan, `claim` clears up.
                elif isinstance(error, FailedRun):
                    raise FailedRun(
                        f"{error}, in another --out ({folder.path} keeps its checkpoints)"
                    ) from None
                raise
    return folder.read_metrics()


def _new_settings(folder: RunFolder, options: dict[str, Any], resume: bool) -> Settings:
    if options.get("texts") or options.get("dataset"):
        folder.check_free()
        return Settings(**options)
    if resume:
        raise InputError(f"{folder.path} holds no run to resume; check --out, or give TEXT to start one")
    raise InputError("there is no text to train on; give one or more files or folders, or --dataset")


def _stored_settings(folder: RunFolder, options: dict[str, Any]) -> Settings:
    stored = folder.read_plan().settings
    for name, value in options.items():
        if value != (before := getattr(stored, name)):
            raise InputError(
                f"the run in {folder.path} began with {option(name)} {before}, not {value}; "
                f"leave {option(name)} out to resume it, or choose another --out"
            )
    if not (folder.metrics_file.exists() or folder.work.exists()):
        raise InputError(f"{folder.work} is missing, so the run cannot go on; start anew in another --out")
    return stored
