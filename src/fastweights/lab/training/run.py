"""A training run from start to end.

What is done depends on what the run's folder holds:

    nothing                 check the options and the text, `prepare`, then `fit`
    run.json                check the stored files, then `fit` from the latest checkpoint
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
from fastweights.common.integrity import Damaged, first_changed
from fastweights.data.documents import FileSplit
from fastweights.lab.training import old_formats
from fastweights.lab.training.code import CODE_SETTINGS, Code, code_flags, without_files
from fastweights.lab.training.folder import RESTORE, RunFolder
from fastweights.lab.training.settings import AUTOMATIC, Compute, TrainingSettings, flag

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

    from fastweights.lab.training.fit import follow
    from fastweights.lab.training.prepared import Prepared
    from fastweights.lab.training.processes import joined

    with joined(compute.device) as processes:
        if not processes.rank:
            return _lead(folder, options, resume, compute, processes)
        if (step := processes.await_start()) is not None:
            code = Code.load(options, folder.read_plan().settings)
            with _reporting_out_of_memory():
                follow(Prepared(folder, processes, compute, code), step)
    return None


def _lead(
    folder: RunFolder, options: dict[str, Any], resume: bool, compute: Compute, processes: "Processes | None"
) -> dict[str, Any]:
    """The work of the first process, or of the only one if `processes` is None."""
    new, stage = not (folder.has_plan() and resume), _stage(folder)
    settings = _new_settings(folder, options, resume) if new else _stored_settings(folder, options)
    if processes:
        settings.check_processes(processes.count)
    if folder.is_finished():
        metrics = folder.read_metrics()  # before `claim`, which clears a finished run's checkpoints away
        if settings.steps == (plan := folder.read_plan()).settings.steps:
            if compute.accept_edits and plan.code:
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
        from fastweights.lab.training.fit import fit
        from fastweights.lab.training.prepared import Prepared, prepare
        from fastweights.lab.training.processes import Processes

        if _stage(folder) != stage:  # Reading the text takes time, and the folder was not locked meanwhile.
            raise InputError(f"another process has just trained in {folder.path}; run the command again")
        if beginning:
            with _reporting_out_of_memory():
                prepare(settings, split, folder, compute, code)
        else:
            _take_up(folder, settings, compute, code)
        with _failing_cleanly(folder, settings, beginning, code_flags(options)), _reporting_out_of_memory():
            fit(Prepared(folder, processes or Processes(compute.device), compute, code))
    return folder.read_metrics()


def _take_up(folder: RunFolder, settings: TrainingSettings, compute: Compute, code: Code) -> None:
    """Checks the files that a stopped run stored, and notes where its base and what its code now are."""
    from fastweights.lab.training.origin import stored_adapter
    from fastweights.lab.training.prepared import Prepared
    from fastweights.lab.training.processes import Processes

    plan, alone = folder.read_plan(), Processes("cpu")
    if plan.checksums is None:
        old_formats.check_without_checksums(Prepared(folder, alone))
    elif changed := first_changed(folder.work, plan.checksums):
        raise Damaged(changed, RESTORE)
    if moved := settings.base != plan.settings.base:
        stored_adapter(folder.work, settings, plan.continued(compute), alone.device)  # refuses another model
    if moved or code.digests != (plan.code or {}):
        folder.write_plan(replace(plan, settings=settings, code=code.digests))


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
        raise InputError(f"{error} (an extension reads the text again: if it has moved, give TEXT)") from None


@contextmanager
def _failing_cleanly(
    folder: RunFolder, settings: TrainingSettings, beginning: bool, code: str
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
        cause = f"cannot write {error.filename or folder.path} ({error.strerror})"
        raise Unavailable(f"{cause}; make room, and go on with: {folder.resume_command()}{code}") from None


@contextmanager
def _reporting_out_of_memory() -> Iterator[None]:
    from fastweights.common.devices import OUT_OF_MEMORY, failure_of

    try:
        yield
    except RuntimeError as error:
        if failure_of(error) != OUT_OF_MEMORY:
            raise
        lower = "--batch-size (--accumulate makes up for it), a lower --length or a smaller model"
        raise FailedRun(f"the run does not fit in memory; start anew with a lower {lower}") from None


def _new_settings(folder: RunFolder, options: dict[str, Any], resume: bool) -> TrainingSettings:
    if folder.has_checkpoints() and not folder.has_plan():
        raise Damaged(folder.plan_file, RESTORE)  # A new run would take these checkpoints for its own.
    if not (options.get("texts") or options.get("dataset")):
        if resume:
            raise InputError(f"{folder.path} holds no run to resume; check --out, or give TEXT to start one")
        raise InputError("there is no text to train on; give one or more files or folders, or --dataset")
    if (origin := options.get("init_from")) and Path(origin).resolve() == folder.path.resolve():
        raise InputError(f"--init-from leaves {folder.path} as it is; give the new run another --out")
    folder.check_free()
    settings = TrainingSettings(**options)
    if origin:
        from fastweights.lab.training.origin import settled_by_origin

        settings = TrainingSettings(**options | settled_by_origin(Path(origin), settings, options))
    settings.check_new(options)
    return settings


def _stored_settings(folder: RunFolder, options: dict[str, Any]) -> TrainingSettings:
    """The run's own settings, or those of an extension if it has finished and `options` has more steps."""
    stored = (plan := folder.read_plan()).settings
    options = old_formats.upgraded_options(plan, options)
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
        raise Damaged(folder.work, RESTORE)
    return stored
