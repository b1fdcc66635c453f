"""Whether `backend="auto"` takes the kernels: only where a check has found them right and faster."""

import logging
import os
import re
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

import torch
from filelock import FileLock, Timeout

from fastweights.common.checks import check
from fastweights.common.errors import first_line
from fastweights.common.files import write_whole
from fastweights.ops.fusing import constant_result
from fastweights.ops.network import Tokens, Update
from fastweights.ops.state import MemoryState
from fastweights.ops.triton.fit import Sizes, chip_of, kernel_dtype, misfit, sizes_of
from fastweights.ops.triton.verdict import CACHE_VARIABLE, JSON, Setup, Verdict

SETTING_VARIABLE = "FASTWEIGHTS_GPU_KERNELS"
_LOCK_GRACE_SECONDS = 30
_log = logging.getLogger("fastweights")


class Finding(NamedTuple):
    verdict: Verdict
    news: bool  # this process reached the verdict, so nobody else will report it
    not_kept: str | None = None  # why later processes will not find it


# A process never changes its mind, as a recomputed forward pass must take the backend that the first took.
_decided: dict[tuple[torch.device, Sizes, torch.dtype], Verdict | None] = {}


def auto_takes(tokens: Tokens, state: MemoryState, update: Update) -> bool:
    """For a call on a GPU. The first for a GPU, size and type may run the check."""
    if (chosen := setting()) == "never" or misfit(tokens, state, update):
        return False
    # A branch gives a plain bool, where the compiler would keep the comparison as a symbol.
    use = "scan" if tokens.q.shape[1] > 1 else "step"
    return chosen == "trust" or _takes(tokens.q.device, sizes_of(tokens, state), kernel_dtype(tokens), use)


@constant_result
def setting() -> str:
    value = os.environ.get(SETTING_VARIABLE) or "check"
    check(("check", "trust", "never"), **{SETTING_VARIABLE: value})
    return value


def find_verdict(device: torch.device, sizes: Sizes, dtype: str, again: bool = False) -> Finding:
    """The kept verdict; or, if there is none or `again` is set, that of a new check, which is then kept.

    Of the processes that ask at once, one runs the check and the others wait for its verdict. A temporary
    failure reaches only those, so that the ranks of a job do not each wait out the same timeout in turn.
    """
    setup = Setup.of(device, sizes, dtype)
    before = Verdict.load(setup)
    if before and not before.temporary and not again:  # This takes no lock, so the cache may be read-only.
        return Finding(before, news=False)

    file = setup.file
    with ExitStack() as stack:
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            patience = TIMEOUT_SECONDS + _LOCK_GRACE_SECONDS
            stack.enter_context(FileLock(file.with_suffix(".lock"), timeout=patience))
        except Timeout:
            failure = f"another process holds {file.with_suffix('.lock')}"
            return Finding(Verdict(setup, failure=failure, temporary=True), news=True)
        except (OSError, NotImplementedError) as error:  # the second, where the file system has no locks
            return Finding(check_in_child(device, setup), news=True, not_kept=first_line(error))

        latest = Verdict.load(setup)
        if latest and latest != before and not again:
            return Finding(latest, news=False)
        verdict = check_in_child(device, setup)
        try:
            if not verdict.temporary or not latest or latest.temporary:
                write_whole(file, verdict.to_json())
        except OSError as error:
            return Finding(verdict, news=True, not_kept=first_line(error))
    return Finding(verdict, news=True)


@constant_result  # It runs while the compiler traces, and stays out of the graph.
def _takes(device: torch.device, sizes: Sizes, dtype: torch.dtype, use: str) -> bool:
    key = device, sizes, dtype
    verdict = _decided[key] if key in _decided else _decided.setdefault(key, _decide(*key))
    return verdict is not None and (verdict.takes_scans if use == "scan" else verdict.takes_steps)


def _decide(device: torch.device, sizes: Sizes, dtype: torch.dtype) -> Verdict | None:
    try:
        verdict, news, not_kept = find_verdict(device, sizes, str(dtype).removeprefix("torch."))
    except (ImportError, OSError) as error:  # Triton is there, but broken.
        _log.warning('fastweights: "auto" does not take the Triton kernels (%s)', first_line(error))
        return None
    advice = ""
    if verdict.temporary:
        advice = f"; run `fastweights bench --check` on an idle GPU, or set {SETTING_VARIABLE}=never"
    elif not_kept:
        advice = f"; the verdict is not kept ({not_kept}), so set {CACHE_VARIABLE} to another folder"
    # With no handler set up, Python prints a warning on standard error.
    _log.log(logging.WARNING if news else logging.INFO, "fastweights: %s%s", verdict, advice)
    return verdict


# The check runs in a process of its own, because a kernel that faults a GPU spoils its process's context.


_PROGRAM = "fastweights.ops.triton.check"
# The other ranks of a job wait meanwhile, and NCCL gives up after 600. A model may have two sizes to check.
TIMEOUT_SECONDS = 240
# With these, a library in the child could take it for a rank of the user's job.
_RENDEZVOUS = re.compile(r"(LOCAL_|GROUP_)?(RANK|WORLD_SIZE)|(MASTER|ROLE|TORCHELASTIC)_.*")
# A user, a scheduler or a system short of memory sends these. A kernel does not.
_FROM_OUTSIDE = ("SIGHUP", "SIGINT", "SIGKILL", "SIGTERM")


def check_in_child(device: torch.device, setup: Setup) -> Verdict:
    """Every way in which the child can fail is a verdict."""
    try:
        if not sys.executable or getattr(sys, "frozen", False):  # A frozen program would start itself again.
            raise OSError("this program has no Python interpreter to start")
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            return _run(chip_of(device).uuid, setup, Path(folder))
    except subprocess.TimeoutExpired:
        return Verdict(setup, failure=f"no answer in {TIMEOUT_SECONDS:g} s", temporary=True)
    except (OSError, ValueError) as error:
        return Verdict(setup, failure=first_line(error), temporary=True)


def _run(uuid: str, setup: Setup, folder: Path) -> Verdict:
    answer, log = folder / "verdict.json", folder / "log"
    arguments = answer, uuid, setup.dtype, 2 * TIMEOUT_SECONDS, *setup.sizes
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
        verdict = JSON.validate_json(answer.read_bytes())
        if verdict.setup != setup:
            raise ValueError("the child process found other code or another GPU")
        return verdict

    cause = f"status {status}"
    with suppress(ValueError):
        cause = signal.Signals(-status).name
    last_words = log.read_text("utf-8", "replace").strip().splitlines()[-1:]
    failure = ": ".join([f"the child process ended with {cause}", *last_words])[:300]
    # The child makes the file, empty, just before it runs its first kernel.
    return Verdict(setup, failure=failure, temporary=cause in _FROM_OUTSIDE or not answer.exists())


def _environment() -> dict[str, str]:
    """The user's, so that the child has the same GPUs and packages, and fills the same cache of builds."""
    kept = {name: value for name, value in os.environ.items() if not _RENDEZVOUS.fullmatch(name)}
    return kept | {"PYTHONPATH": os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)}
