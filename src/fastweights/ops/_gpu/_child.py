"""Runs the check in a process of its own. A kernel that faults a GPU spoils only that process's context."""

import os
import re
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import torch

from fastweights._errors import first_line
from fastweights.ops._gpu._fit import chip_of
from fastweights.ops._gpu._verdict import Subject, Verdict

_PROGRAM = "fastweights.ops._gpu._check"
# The other ranks of a job wait meanwhile, and NCCL gives up after 600. A model may have two sizes to check.
TIMEOUT_SECONDS = 240
# With these, a library in the child could take it for a rank of the user's job.
_RENDEZVOUS = re.compile(r"(LOCAL_|GROUP_)?(RANK|WORLD_SIZE)|(MASTER|ROLE|TORCHELASTIC)_.*")
# A user, a scheduler or a system short of memory sends these. A kernel does not.
_FROM_OUTSIDE = ("SIGHUP", "SIGINT", "SIGKILL", "SIGTERM")


def check(device: torch.device, subject: Subject) -> Verdict:
    """Every way in which the child can fail is a verdict."""
    if not sys.executable or getattr(sys, "frozen", False):  # A frozen program would start itself again.
        return _failed(subject, "this program has no Python interpreter to start", temporary=True)
    try:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            return _run(chip_of(device).uuid, subject, Path(folder))
    except subprocess.TimeoutExpired:
        return _failed(subject, f"no answer in {TIMEOUT_SECONDS:g} s", temporary=True)
    except (OSError, ValueError) as error:
        return _failed(subject, first_line(error), temporary=True)


def _run(uuid: str, subject: Subject, folder: Path) -> Verdict:
    answer, log = folder / "verdict.json", folder / "log"
    arguments = answer, uuid, subject.dtype, 2 * TIMEOUT_SECONDS, *subject.sizes
    # Unlike multiprocessing, this never imports the user's main module.
    command = [sys.executable, "-P", "-m", _PROGRAM, *map(str, arguments)]
    with log.open("wb") as stream:
        status = subprocess.run(
            command,
            env=_environment(),
            stdin=subprocess.DEVNULL,
            stdout=stream,
            stderr=stream,
            timeout=TIMEOUT_SECONDS,
        ).returncode
    if status == 0:
        verdict = Verdict.from_json(answer.read_text("utf-8"))
        if verdict.subject != subject:
            return _failed(subject, "the child process found other code or another GPU", temporary=True)
        return verdict

    cause = f"status {status}"
    with suppress(ValueError):
        cause = signal.Signals(-status).name
    last_words = log.read_text("utf-8", "replace").strip().splitlines()[-1:]
    failure = ": ".join([f"the child process ended with {cause}", *last_words])[:300]
    # The child makes the file, empty, just before it runs its first kernel.
    return _failed(subject, failure, temporary=cause in _FROM_OUTSIDE or not answer.exists())


def _environment() -> dict[str, str]:
    """The user's, so that the child has the same GPUs and packages, and fills the same cache of builds."""
    kept = {name: value for name, value in os.environ.items() if not _RENDEZVOUS.fullmatch(name)}
    return kept | {"PYTHONPATH": os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)}


def _failed(subject: Subject, failure: str, temporary: bool) -> Verdict:
    return Verdict(subject, failure=failure, temporary=temporary)
