"""Whether `backend="auto"` takes the kernels: only where a check has found them right and faster."""

import logging
import os
from contextlib import ExitStack
from typing import NamedTuple

import torch
from filelock import FileLock, Timeout
from torch import Tensor

from fastweights._errors import InputError, first_line
from fastweights.ops._autograd import flatten
from fastweights.ops._gpu import _child
from fastweights.ops._gpu._fit import Sizes, kernel_dtype, misfit, sizes_of
from fastweights.ops._gpu._verdict import CACHE_VARIABLE, Subject, Verdict
from fastweights.ops._host import is_recorded
from fastweights.ops._network import Tokens, Update
from fastweights.ops._state import MemoryState

SETTING_VARIABLE = "FASTWEIGHTS_GPU_KERNELS"
_SETTINGS = ("check", "trust", "never")
_LOCK_GRACE_SECONDS = 30
_log = logging.getLogger("fastweights")


class Finding(NamedTuple):
    verdict: Verdict
    news: bool  # this process reached the verdict, so nobody else will report it
    not_kept: str | None = None  # why later processes will not find it


class _Uses(NamedTuple):
    scans: bool
    steps: bool


# A process never changes its mind, as a recomputed forward pass must take the backend that the first took.
_decided: dict[tuple[torch.device, Sizes, torch.dtype], _Uses] = {}


def auto_takes(tokens: Tokens, state: MemoryState, update: Update) -> bool:
    """The first call for a GPU, size and type may run the check."""
    if not _is_on_gpu(tokens.q) or (chosen := setting()) == "never" or misfit(tokens, state, update):
        return False
    # A branch gives a plain bool, where the compiler would keep the comparison as a symbol.
    if tokens.q.shape[1] > 1:
        use = "scans"
    elif is_recorded(*flatten(tokens, state)):
        return False  # The decoding kernel has no gradient, and the others would run 64 slots for one token.
    else:
        use = "steps"
    return chosen == "trust" or _takes(tokens.q.device, sizes_of(tokens, state), kernel_dtype(tokens), use)


@torch.compiler.assume_constant_result
def setting() -> str:
    value = os.environ.get(SETTING_VARIABLE) or "check"
    if value not in _SETTINGS:
        raise InputError(f"{SETTING_VARIABLE} is {value!r}; set it to one of {', '.join(_SETTINGS)}")
    return value


def find_verdict(device: torch.device, sizes: Sizes, dtype: str, again: bool = False) -> Finding:
    """The kept verdict; or, if there is none or `again` is set, that of a new check, which is then kept.

    Of the processes that ask at once, one runs the check and the others wait for its verdict. A temporary
    failure reaches only those, so that the ranks of a job do not each wait out the same timeout in turn.
    """
    subject = Subject.of(device, sizes, dtype)
    before = Verdict.load(subject)
    if before and not before.temporary and not again:  # This takes no lock, so the cache may be read-only.
        return Finding(before, news=False)

    file = subject.file
    with ExitStack() as stack:
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            patience = _child.TIMEOUT_SECONDS + _LOCK_GRACE_SECONDS
            stack.enter_context(FileLock(file.with_suffix(".lock"), timeout=patience))
        except Timeout:
            failure = f"another process holds {file.with_suffix('.lock')}"
            return Finding(Verdict(subject, failure=failure, temporary=True), news=True)
        except (OSError, NotImplementedError) as error:  # the second, where the file system has no locks
            return Finding(_child.check(device, subject), news=True, not_kept=first_line(error))

        latest = Verdict.load(subject)
        if latest and latest != before and not again:
            return Finding(latest, news=False)
        verdict = _child.check(device, subject)
        try:
            if not verdict.temporary or not latest or latest.temporary:
                verdict.save()
        except OSError as error:
            return Finding(verdict, news=True, not_kept=first_line(error))
    return Finding(verdict, news=True)


def _is_on_gpu(x: Tensor) -> bool:
    return x.is_cuda


@torch.compiler.assume_constant_result  # It runs while the compiler traces, and stays out of the graph.
def _takes(device: torch.device, sizes: Sizes, dtype: torch.dtype, use: str) -> bool:
    key = device, sizes, dtype
    return getattr(_decided.get(key) or _decided.setdefault(key, _decide(*key)), use)


def _decide(device: torch.device, sizes: Sizes, dtype: torch.dtype) -> _Uses:
    try:
        verdict, news, not_kept = find_verdict(device, sizes, str(dtype).removeprefix("torch."))
    except (ImportError, OSError) as error:  # Triton is there, but broken.
        _log.warning('fastweights: "auto" does not take the Triton kernels (%s)', first_line(error))
        return _Uses(False, False)
    advice = ""
    if verdict.temporary:
        advice = f"; run `fastweights bench --check` on an idle GPU, or set {SETTING_VARIABLE}=never"
    elif not_kept:
        advice = f"; the verdict is not kept ({not_kept}), so set {CACHE_VARIABLE} to another folder"
    # With no handler set up, Python prints a warning on standard error.
    _log.log(logging.WARNING if news else logging.INFO, "fastweights: %s%s", verdict, advice)
    return _Uses(verdict.takes_scans, verdict.takes_steps)
