"""A training run from start to end.

What is done depends on what the run's folder holds:

    nothing                 check the options and the text, `prepare`, then `fit`
    run.json                `check_prepared`, then `fit` from the latest checkpoint
    run.json and metrics    only read the metrics

Under `torchrun` the first process does all of that, and the others only `follow` its training steps.
"""

import errno
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fastweights.common.errors import FailedRun, InputError, Unavailable
from fastweights.common.integrity import Damaged
from fastweights.training.folder import RESTORE, RunFolder
from fastweights.training.settings import AUTOMATIC, Compute, TrainingSettings, option

# Importing torch takes seconds. Modules that need it are imported late, so that bad input is refused at once.
if TYPE_CHECKING:
    from fastweights.training.processes import Processes


def train(
    out: Path, options: dict[str, Any], resume: bool = False, compute: Compute = AUTOMATIC
) -> dict[str, Any] | None:
    """Trains a model into `out`, and returns its metrics. Under `torchrun`, other processes return None.

    `options` holds only those fields of `TrainingSettings` that the user gave. A new run takes the defaults
    for the rest, and a resumed run takes what it stored.
    """
    folder = RunFolder(out)
    folder.check_name()
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        return _lead(folder, options, resume, compute, None)

    from fastweights.training.processes import joined
    from fastweights.training.stages import follow

    with joined(compute.device) as processes:
        if not processes.rank:
            return _lead(folder, options, resume, compute, processes)
        if (step := processes.await_start()) is not None:
            follow(folder, processes, step, compute)
    return None


def _lead(
    folder: RunFolder,
    options: dict[str, Any],
    resume: bool,
    compute: Compute,
    processes: "Processes | None",
) -> dict[str, Any]:
    """The work of the first process, or of the only one if `processes` is None."""
    new = not (folder.has_plan() and resume)
    settings = _new_settings(folder, options, resume) if new else _stored_settings(folder, options)
    if processes:
        settings.check_processes(processes.count)
    split = settings.split_texts(folder.path) if new and settings.texts else None

    if folder.metrics_file.exists():
        metrics = folder.read_metrics()  # before `claim`, which clears a finished run's checkpoints away
        if not folder.work.exists():
            return metrics

    with folder.claim():
        if not folder.metrics_file.exists():
            from fastweights.training.processes import Processes
            from fastweights.training.stages import check_prepared, prepare

            if new:
                prepare(settings, split, folder, compute)
            else:
                check_prepared(folder)
            _fit(folder, processes or Processes(compute.device), compute, new)
    return folder.read_metrics()


def _fit(folder: RunFolder, processes: "Processes", compute: Compute, new: bool) -> None:
    """Calls `fit`. If that fails, clears up a run with nothing to keep, or else says how to go on."""
    from fastweights.training.stages import fit

    try:
        fit(folder, processes, compute)
    except InputError as error:
        if new and not folder.has_checkpoints():
            folder.plan_file.unlink()  # There is nothing to keep. Without a plan, `claim` clears up.
        elif isinstance(error, FailedRun):
            raise FailedRun(f"{error}, in another --out ({folder.path} keeps its checkpoints)") from None
        raise
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise Unavailable(
            f"cannot write {error.filename or folder.path} ({error.strerror}); make room, and go on with: "
            f"{folder.resume_command()}"
        ) from None


def _new_settings(folder: RunFolder, options: dict[str, Any], resume: bool) -> TrainingSettings:
    if folder.has_checkpoints() and not folder.has_plan():
        raise Damaged(folder.plan_file, RESTORE)  # A new run would take these checkpoints for its own.
    if options.get("texts") or options.get("dataset"):
        folder.check_free()
        return TrainingSettings(**options)
    if resume:
        raise InputError(
            f"{folder.path} holds no run to resume (run.json is missing); "
            "check --out, or give TEXT to start one"
        )
    raise InputError("there is no text to train on; give one or more files or folders, or --dataset")


def _stored_settings(folder: RunFolder, options: dict[str, Any]) -> TrainingSettings:
    stored = folder.read_plan().settings
    for name, value in options.items():
        if value != (before := getattr(stored, name)):
            raise InputError(
                f"the run in {folder.path} began with {option(name)} {before}, not {value}; "
                f"leave {option(name)} out to resume it, or choose another --out"
            )
    if not (folder.metrics_file.exists() or folder.work.exists()):
        raise InputError(
            f"{folder.work} is missing, and so is metrics.json, so the run cannot go on; "
            "start anew in another --out"
        )
    return stored
