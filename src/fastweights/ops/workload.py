"""Whether a job is large enough to pay for the CPU kernels.

Loading them takes about a second, and compiling them far longer. So a process starts on PyTorch, and takes
the kernels once it has lost about that second. The loss is estimated from the calls' sizes, in nanoseconds of
a fast core. Neither a clock nor the kernels' cache has a say, so a program gives the same bits in every run.
"""

import math
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch

from fastweights.common.checks import check_choice

VARIABLE = "FASTWEIGHTS_CPU_KERNELS"
_ALLOWANCE = 1e9
# A call may be the program's last, so within it the loss may grow to about the compiler's time.
_ALLOWANCE_IN_A_CALL = 1e10
# A job that is known in advance cannot grow, so it may lose more before it risks a wait for the compiler.
_ALLOWANCE_IF_PLANNED = 4e9
_LOST_IN_A_CALL, _LOST_IN_A_STEP, _LOST_FOR_A_PARAMETER = 1e5, 1e7, 1 / 8

_lost, _allowance = 0.0, _ALLOWANCE
_planned_as_large: bool | None = None


def is_large() -> bool:
    """Whether `backend="auto"` takes the CPU kernels now."""
    global _lost
    if torch.compiler.is_compiling():
        return True
    if (choice := os.environ.get(VARIABLE) or "auto") != "auto":
        check_choice(VARIABLE, choice, ("auto", "always", "never"))
        return choice == "always"
    if _planned_as_large is not None:
        return _planned_as_large
    # Activation checkpointing repeats a call, and must get the same backend. torch has no public way to ask.
    if _lost < math.inf and (
        _lost >= _allowance or torch._C._autograd._top_saved_tensors_default_hooks(True)
    ):
        _lost = math.inf
    return _lost == math.inf


def takes_kernels(work: float = 0) -> bool:
    """`is_large`, for a call that runs now. If it must go without kernels, that is counted.

    For a scan, `work` is its tokens times the fast weights that each meets, and twice that with gradients.
    """
    global _lost
    if is_large():
        return True
    if _planned_as_large is not None:
        return False
    _lost += _LOST_IN_A_CALL + work
    return _lost >= _ALLOWANCE_IN_A_CALL and is_large()


def one_call() -> AbstractContextManager[None]:
    """Around a layer's or a model's call. One that begins without the kernels ends so, unless it is huge."""
    return nullcontext() if is_large() else _allowing(_ALLOWANCE_IN_A_CALL)


@contextmanager
def _allowing(allowance: float) -> Iterator[None]:
    global _allowance
    before, _allowance = _allowance, allowance
    try:
        yield
    finally:
        _allowance = before


@contextmanager
def planned(steps: float, tokens: float = 0, parameters: int = 0) -> Iterator[None]:
    """Chooses once, for a whole job: `steps` passes over `tokens` in all, by a model of `parameters`.

    What the process did before has no say, so a job that is resumed computes what it would have computed.
    """
    global _planned_as_large
    before = _planned_as_large
    lost = steps * _LOST_IN_A_STEP + tokens * parameters * _LOST_FOR_A_PARAMETER
    _planned_as_large = lost >= _ALLOWANCE_IF_PLANNED
    try:
        yield
    finally:
        _planned_as_large = before
