"""A training run from start to end.

What is done depends on what the run's folder holds:

    nothing                 check the options and the text, `prepare`, then `fit`
    run.json                `check_prepared`, then `fit` from the latest checkpoint
    run.json and metrics    only read the metrics; or, given more steps, `prepare` and `fit` an extension

Under `torchrun` the first process does all of that, and the others only `follow` its training steps.
"""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fastweights.common.errors import FailedRun, InputError, Unavailable
from fastweights.common.integrity import Damaged
from fastweights.data.documents import FileSplit
from fastweights.lab.training.code import CODE_SETTINGS, Code, code_flags, without_files
from fastweights.lab.training.folder import RESTORE, RunFolder
from fastweights.lab.training.settings import AUTOMATIC, PAPERS_OPTIMIZERS, Compute, TrainingSettings, flag

# Importing torch takes seconds. Modules that need it are imported late, so that bad input is refused at once.
if TYPE_CHECKING:
    from fastweights.lab.training.processes import Processes

# An extension reads these again, and they may have moved. It checks that their content is the same.
_PATHS = ("texts", "held_out", "babi", "dataset", "base")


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

    from fastweights.lab.training.processes import joined
    from fastweights.lab.training.stages import follow

    with joined(compute.device) as processes:
        if not processes.rank:
            return _lead(folder, options, resume, compute, processes)
        if (step := processes.await_start()) is not None:
            follow(folder, processes, step, compute, Code.load(options, folder.read_plan().settings))
    return None


def resume_command(folder: RunFolder, options: dict[str, Any]) -> str:
    """The command that goes on with the run which these `options` began or resumed."""
    return folder.resume_command() + code_flags(options)


def _lead(
    folder: RunFolder,
    options: dict[str, Any],
    resume: bool,
    compute: Compute,
    processes: "Processes | None",
) -> dict[str, Any]:
    """The work of the first process, or of the only one if `processes` is None."""
    new, stage = not (folder.has_plan() and resume), _stage(folder)
    settings = _new_settings(folder, options, resume) if new else _stored_settings(folder, options)
    if processes:
        settings.check_processes(processes.count)
    if folder.is_finished():
        metrics = folder.read_metrics()  # before `claim`, which clears a finished run's checkpoints away
        if settings.steps == folder.read_plan().settings.steps:
            if compute.accept_edits and folder.read_plan().code:
                folder.accept_code(Code.load(options, settings).digests)
            elif folder.work.exists():
                with folder.claim():
                    pass
            return metrics

    beginning = new or folder.is_finished()
    split = _split(settings, folder) if beginning and settings.texts else None
    if beginning and settings.extended_at and (kept := folder.kept_at(settings.first_step)).exists():
        raise InputError(f"an extension keeps the finished model in {kept}, which exists; move that away")
    code = Code.load(options, settings)
    if not (new or compute.accept_edits):
        code.check_unedited(folder.read_plan().code)
    with folder.claim():
        from fastweights.lab.training.processes import Processes
        from fastweights.lab.training.stages import check_prepared, fit, follow_changes, prepare

        if _stage(folder) != stage:  # Reading the text takes time, and the folder was not locked meanwhile.
            raise InputError(f"another process has just trained in {folder.path}; run the command again")
        if beginning:
            prepare(settings, split, folder, compute, code)
        else:
            check_prepared(folder)
            follow_changes(folder, settings, compute, code)
        with _failing_cleanly(folder, settings, beginning, resume_command(folder, options)):
            fit(folder, processes or Processes(compute.device), compute, code)
    return folder.read_metrics()


def _stage(folder: RunFolder) -> list[int | None]:
    """Changes whenever a run or an extension begins or ends."""
    files = folder.plan_file, folder.metrics_file, folder.extension_file
    return [file.stat().st_mtime_ns if file.exists() else None for file in files]


def _split(settings: TrainingSettings, folder: RunFolder) -> FileSplit:
    try:
        return settings.split_texts(folder.path)
    except InputError as error:
        if not settings.extended_at:
            raise
        raise InputError(
            f"{error} (an extension reads the text again: if it has moved, give TEXT and any --held-out)"
        ) from None


@contextmanager
def _failing_cleanly(
    folder: RunFolder, settings: TrainingSettings, beginning: bool, command: str
) -> Iterator[None]:
    """If the block fails, clears up a run or an extension with nothing to keep, or else says how to go on."""
    try:
        yield
    except InputError as error:
        if beginning and not folder.has_checkpoints(but=settings.first_step):
            folder.withdraw_plan()
        elif isinstance(error, FailedRun) and settings.extended_at:
            raise FailedRun(f"{error}, or remove {folder.work} to go back to the finished run") from None
        elif isinstance(error, FailedRun):
            raise FailedRun(f"{error}, in another --out ({folder.path} keeps its checkpoints)") from None
        raise
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise Unavailable(
            f"cannot write {error.filename or folder.path} ({error.strerror}); make room, and go on with: "
            f"{command}"
        ) from None


def _new_settings(folder: RunFolder, options: dict[str, Any], resume: bool) -> TrainingSettings:
    if folder.has_checkpoints() and not folder.has_plan():
        raise Damaged(folder.plan_file, RESTORE)  # A new run would take these checkpoints for its own.
    if options.get("texts") or options.get("dataset"):
        if (origin := options.get("init_from")) and Path(origin).resolve() == folder.path.resolve():
            raise InputError(f"--init-from leaves {folder.path} as it is; give the new run another --out")
        folder.check_free()
        settings = TrainingSettings(**options)
        if settings.init_from:
            from fastweights.lab.training.origin import settled_by_origin

            settings = TrainingSettings(**options | settled_by_origin(settings, options))
        settings.check_new(options)
        return settings
    if resume:
        raise InputError(
            f"{folder.path} holds no run to resume (run.json is missing); "
            "check --out, or give TEXT to start one"
        )
    raise InputError("there is no text to train on; give one or more files or folders, or --dataset")


def _stored_settings(folder: RunFolder, options: dict[str, Any]) -> TrainingSettings:
    """The run's own settings, or those of an extension if it has finished and `options` has more steps."""
    stored = (plan := folder.read_plan()).settings
    if plan.code is None and PAPERS_OPTIMIZERS.get(options.get("optimizer", "")) == stored.optimizer:
        options = options | {"optimizer": stored.optimizer}  # the command that began it, before version 5
    if (steps := options.get("steps", 0)) > stored.steps and folder.is_finished():
        moved = {name: options[name] for name in _PATHS if name in options and getattr(stored, name)}
        stored = replace(stored, steps=steps, extended_at=[*stored.extended_at, stored.steps], **moved)
    elif stored.base and not folder.is_finished():
        stored = replace(stored, base=options.get("base", stored.base))  # It may have moved.
    stored.check_applicable(options)
    for name, value in options.items():
        before = getattr(stored, name)
        if without_files(value) != without_files(before) if name in CODE_SETTINGS else value != before:
            remedy = f"leave {flag(name)} out to resume it, or choose another --out"
            if name == "steps":
                remedy = "leave --steps out to resume it, or give more once it has finished"
            elif flags := code_flags({name: before}):
                remedy = f"give{flags}"
            began = f"the default {flag(name)}" if before is None else f"{flag(name)} {before}"
            raise InputError(f"the run in {folder.path} began with {began}, not {value}; {remedy}")
    if not (folder.metrics_file.exists() or folder.work.exists()):
        raise InputError(
            f"{folder.work} is missing, and so is metrics.json, so the run cannot go on; "
            "start anew in another --out"
        )
    return stored
