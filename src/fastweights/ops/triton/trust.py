"""Whether `backend="auto"` takes the kernels: only where a check has found them right and faster.

`check.py` runs in a child process, because a kernel that faults a GPU spoils its whole process. The `Verdict`
is kept in a JSON file, and holds while the `Setup` stays the same.
"""

import hashlib
import logging
import math
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import torch
from filelock import FileLock, Timeout
from pydantic import BaseModel, BeforeValidator, Field, PositiveFloat

from fastweights.common.checks import check
from fastweights.common.errors import first_line
from fastweights.common.files import write_whole
from fastweights.ops.fusing import constant_result
from fastweights.ops.network import Tokens, Update
from fastweights.ops.state import MemoryState
from fastweights.ops.triton.fit import Sizes, arrows, chip_of, kernel_dtype, misfit, sizes_of

SETTING_VARIABLE, CACHE_VARIABLE = "FASTWEIGHTS_GPU_KERNELS", "FASTWEIGHTS_CACHE"
# Twice what the tests allow in the interpreter, as tensor cores add in another order.
TOLERANCE = {"bfloat16": 2e-2, "float32": 2e-3}
# Each timed use of the kernels, with the backend that "auto" takes in their place.
RIVALS: dict[str, Any] = {"forward": "chunked", "forward and backward": "chunked", "decoding": "reference"}
# Scans get one answer with gradients and without, so that a pass that is recomputed gives the same result.
_MUST_WIN = {"scans": {"forward", "forward and backward"}, "decoding": {"decoding"}}
# The kernels, their rivals and the check itself: a change to any of them can change a verdict.
_SOURCE = Path(__file__).parents[1]
_PROGRAM = "fastweights.ops.triton.check"
# The other ranks of a job wait meanwhile, and NCCL gives up after 600. A model may have two sizes to check.
TIMEOUT_SECONDS, _LOCK_SECONDS = 240, 270
# With these, a library in the child could take it for a rank of the user's job.
_RENDEZVOUS = re.compile(r"(LOCAL_|GROUP_)?(RANK|WORLD_SIZE)|(MASTER|ROLE|TORCHELASTIC)_.*")
# A user, a scheduler or a system short of memory sends these. A kernel does not.
_FROM_OUTSIDE = ("SIGHUP", "SIGINT", "SIGKILL", "SIGTERM")
_log = logging.getLogger("fastweights")


def auto_takes(tokens: Tokens, state: MemoryState, update: Update) -> bool:
    """For a call on a GPU. The first for a GPU, size and type may run the check."""
    if (chosen := setting()) == "never" or misfit(tokens, state, update):
        return False
    work = "scans" if tokens.q.shape[1] > 1 else "decoding"
    return chosen == "trust" or _takes(tokens.q.device, sizes_of(tokens, state), kernel_dtype(tokens), work)


@constant_result
def setting() -> str:
    value = os.environ.get(SETTING_VARIABLE) or "check"
    check(("check", "trust", "never"), **{SETTING_VARIABLE: value})
    return value


@constant_result  # It runs while the compiler traces, and stays out of the graph.
def _takes(device: torch.device, sizes: Sizes, dtype: torch.dtype, work: str) -> bool:
    return work in _taken_for(device, sizes, str(dtype).removeprefix("torch."))


@cache  # A process never changes its mind, as a recomputed pass must take the backend that the first took.
def _taken_for(device: torch.device, sizes: Sizes, dtype: str) -> list[str]:
    try:
        verdict, news, not_kept = find_verdict(device, setup_of(device, sizes, dtype))
    except (ImportError, OSError) as error:  # Triton is there, but broken.
        _log.warning('fastweights: "auto" does not take the Triton kernels (%s)', first_line(error))
        return []
    advice = ""
    if verdict.temporary:
        advice = f"; run `fastweights bench --check` on an idle GPU, or set {SETTING_VARIABLE}=never"
    elif not_kept:
        advice = f"; the verdict is not kept ({not_kept}), so set {CACHE_VARIABLE} to another folder"
    # With no handler set up, Python prints a warning on standard error.
    _log.log(logging.WARNING if news else logging.INFO, "fastweights: %s%s", verdict, advice)
    return verdict.taken_for


class Setup(BaseModel, frozen=True):
    """The GPU, software and size that were checked."""

    gpu: str
    architecture: str
    torch: str
    triton: str
    source: str
    sizes: Sizes
    dtype: str

    @property
    def file(self) -> Path:
        caches = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
        folder = os.environ.get(CACHE_VARIABLE) or Path(caches, "fastweights")
        name = hashlib.sha256(self.model_dump_json().encode()).hexdigest()[:32]
        # Path's own method raises where there is no home.
        return Path(os.path.expanduser(folder), "kernels", f"{name}.json")  # noqa: PTH111

    def __str__(self) -> str:
        return f"{arrows(self.sizes)} in {self.dtype} on {self.gpu}"


def setup_of(device: torch.device, sizes: Sizes, dtype: str) -> Setup:
    gpu, architecture, _ = chip_of(device)
    source = hashlib.sha256(b"".join(map(Path.read_bytes, sorted(_SOURCE.rglob("*.py"))))).hexdigest()
    versions = dict(torch=str(torch.__version__), triton=import_module("triton").__version__)
    return Setup(gpu=gpu, architecture=architecture, source=source, sizes=sizes, dtype=dtype, **versions)


class Race(BaseModel):
    """Seconds for one call."""

    kernels: PositiveFloat
    rival: PositiveFloat


# JSON has no infinity, so null stands for it.
_Error = Annotated[float, Field(ge=0), BeforeValidator(lambda error: math.inf if error is None else error)]


class Verdict(BaseModel):
    """What one check found."""

    format_version: Literal[1] = 1
    subject: Setup
    checked_at: float = Field(default_factory=time.time)
    failure: str | None = None  # why the check did not end with figures
    temporary: bool = False  # The failure says nothing about the kernels, so another try may go better.
    shape: tuple[int, ...] = ()  # the batch, time and heads of the scans
    errors: dict[str, dict[str, _Error]] = {}  # by case and result, relative, in the worst row
    seconds: dict[str, Race] = {}  # by use, as in `RIVALS`. Wrong kernels are not timed.

    def worst(self) -> tuple[float, str, str]:
        """The largest error, with its case and its result."""
        found = ((error, case, name) for case, row in self.errors.items() for name, error in row.items())
        return max(found, default=(math.inf, "no case", "no result"))

    @property
    def right(self) -> bool:
        return self.failure is None and self.worst()[0] <= TOLERANCE[self.subject.dtype]

    @property
    def taken_for(self) -> list[str]:
        """Those of "scans" and "decoding" for which "auto" takes the kernels."""
        won = {use for use, race in self.seconds.items() if self.right and race.kernels < race.rival}
        return [work for work, uses in _MUST_WIN.items() if uses <= won]

    def __str__(self) -> str:
        if self.failure is not None:
            found = f"{'could not be checked' if self.temporary else 'failed'} ({self.failure})"
        elif not self.right:
            found = "are wrong ({1}: {2} has a relative error of {0:.2g})".format(*self.worst())
        else:
            speeds = (f"{use} {race.rival / race.kernels:.3g}×" for use, race in self.seconds.items())
            found = f"are right; their speed against PyTorch is {', '.join(speeds)}"
        choice = f"takes them for {' and '.join(self.taken_for)}" if self.taken_for else "does not take them"
        return f'the Triton kernels for {self.subject} {found}, so "auto" {choice}'


class Finding(NamedTuple):
    verdict: Verdict
    news: bool = True  # this process reached the verdict, so nobody else will report it
    not_kept: str | None = None  # why later processes will not find it


def kept_verdict(setup: Setup) -> Verdict | None:
    """A file that is damaged, or of a later format, is as good as none: the next check replaces it."""
    with suppress(OSError, ValueError):
        if (verdict := Verdict.model_validate_json(setup.file.read_bytes())).subject == setup:
            return verdict
    return None


def find_verdict(device: torch.device, setup: Setup, again: bool = False) -> Finding:
    """The kept verdict; or, if there is none or `again` is set, that of a new check, which is then kept.

    Of the processes that ask at once, one runs the check and the others wait for its verdict. A temporary
    failure reaches only those, so that the ranks of a job do not each wait out the same timeout in turn.
    """
    before, lock, verdict = kept_verdict(setup), setup.file.with_suffix(".lock"), None
    if before and not before.temporary and not again:  # This takes no lock, so the cache may be read-only.
        return Finding(before, news=False)
    try:
        lock.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(lock, timeout=_LOCK_SECONDS):
            latest = kept_verdict(setup)
            if latest and latest != before and not again:
                return Finding(latest, news=False)
            verdict = check_in_child(device, setup)
            if not verdict.temporary or not latest or latest.temporary:
                write_whole(setup.file, verdict.model_dump_json(indent=1).encode())
        return Finding(verdict)
    except Timeout:
        return Finding(Verdict(subject=setup, failure=f"another process holds {lock}", temporary=True))
    except (OSError, NotImplementedError) as error:  # the second, where the file system has no locks
        return Finding(verdict or check_in_child(device, setup), not_kept=first_line(error))


def check_in_child(device: torch.device, setup: Setup) -> Verdict:
    """Every way in which the child can fail is a verdict."""
    try:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            return _run_child(device, setup, Path(folder, "verdict.json"))
    except subprocess.TimeoutExpired:
        return Verdict(subject=setup, failure=f"no answer in {TIMEOUT_SECONDS:g} s", temporary=True)
    except (OSError, ValueError) as error:
        return Verdict(subject=setup, failure=first_line(error), temporary=True)


def _run_child(device: torch.device, setup: Setup, answer: Path) -> Verdict:
    if not sys.executable or getattr(sys, "frozen", False):  # A frozen program would start itself again.
        raise OSError("this program has no Python interpreter to start")
    # The user's variables give the child the same GPUs and packages, and the same cache of builds.
    variables = {name: value for name, value in os.environ.items() if not _RENDEZVOUS.fullmatch(name)}
    variables["PYTHONPATH"] = os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)
    # Unlike multiprocessing, this never imports the user's main module.
    command = [sys.executable, "-P", "-m", _PROGRAM, str(answer), str(device), setup.model_dump_json()]
    with (log := answer.with_name("log")).open("wb") as out:
        status = subprocess.call(
            command, env=variables, stdin=subprocess.DEVNULL, stdout=out, stderr=out, timeout=TIMEOUT_SECONDS
        )
    if status == 0:
        return Verdict.model_validate_json(answer.read_bytes())

    cause = f"status {status}"
    with suppress(ValueError):
        cause = signal.Signals(-status).name
    last_words = log.read_text("utf-8", "replace").strip().splitlines()[-1:]
    failure = ": ".join([f"the child process ended with {cause}", *last_words])[:300]
    # The child makes the file, empty, just before it runs its first kernel.
    return Verdict(subject=setup, failure=failure, temporary=cause in _FROM_OUTSIDE or not answer.exists())
