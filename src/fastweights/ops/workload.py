"""Whether a job is large enough to pay for the CPU kernels.

Loading them takes about a second, and compiling them far longer. So a process starts on PyTorch, and takes
the kernels once it has lost about that second. The loss is estimated from the calls' sizes, in nanoseconds of
a fast core. Neither a clock nor the kernels' cache has a say, so a program gives the same bits in every run.
"""

import math
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import torch

from fastweights.common.checks import check

VARIABLE = "FASTWEIGHTS_CPU_KERNELS"
_CHOICE = os.environ.get(VARIABLE) or "auto"  # read once, as a decoded token asks forty times
_ALLOWANCE = 1e9
# A job that is known in advance cannot grow, so it may lose more before it risks a wait for the compiler.
_ALLOWANCE_IF_PLANNED = 4e9
# A call may be the program's last, so within it the loss may grow to about the compiler's time.
_ALLOWANCE_IN_A_CALL = 1e10
_LOST_IN_A_CALL, _LOST_IN_A_STEP, _LOST_FOR_A_PARAMETER = 1e5, 1e7, 1 / 8

_lost = 0.0  # infinite once the process has taken the kernels
_in_a_call = ContextVar("in_a_call", default=False)
_planned_as_large = ContextVar[bool | None]("planned_as_large", default=None)


def takes_kernels(work: float = 0) -> bool:
    """Whether `backend="auto"` takes the CPU kernels for an operation. If not, that is counted as lost.

    For a scan, `work` is its tokens times the fast weights that each meets, and twice that with gradients.
    """
    global _lost
    if (large := _is_large()) is not None:
        return large
    _lost += _LOST_IN_A_CALL + work
    return _lost >= _ALLOWANCE_IN_A_CALL and bool(_is_large())


def one_call() -> AbstractContextManager[None]:
    """Around a layer's or a model's call. One that begins without the kernels ends so, unless it is huge."""
    return _setting(_in_a_call, True) if _is_large() is None else nullcontext()


def planned(steps: float, tokens: float = 0, parameters: int = 0) -> AbstractContextManager[None]:
    """Chooses once for this thread's job: `steps` passes over `tokens` in all, by a model of `parameters`.

    What the process did before has no say, so a job that is resumed computes what it would have computed.
    """
    lost = steps * _LOST_IN_A_STEP + tokens * parameters * _LOST_FOR_A_PARAMETER
    return _setting(_planned_as_large, lost >= _ALLOWANCE_IF_PLANNED)


def start_kernels() -> None:
    """From now on, every thread takes the kernels."""
    global _lost
    _lost = math.inf


def _is_large() -> bool | None:
    """Whether the job is large enough for the kernels, or None while it may still turn out to be."""
    if torch.compiler.is_compiling():
        return True
    if _CHOICE != "auto":
        if _CHOICE != "always":
            check(("auto", "always", "never"), **{VARIABLE: _CHOICE})
        return _CHOICE == "always"
    if (large := _planned_as_large.get()) is not None:
        return large
    allowance = _ALLOWANCE_IN_A_CALL if _in_a_call.get() else _ALLOWANCE
    # Activation checkpointing repeats a call, and must get the same backend. torch has no public way to ask.
    if _lost >= allowance or torch._C._autograd._top_saved_tensors_default_hooks(True):
        start_kernels()
        return True
    return None


@contextmanager
def _setting(variable: ContextVar, value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
