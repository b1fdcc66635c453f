"""When a fused kernel may take the place of PyTorch's operations.

A kernel reads a tensor's memory directly. It must stand aside where that would hide work from something that
is watching: a hook, a tensor subclass, a `torch.func` transform, or the compiler.
"""

from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad

from fastweights.common.errors import first_line
from fastweights.ops import workload

ORDINARY = Tensor, torch.nn.Parameter
_LOST_FOR_A_NUMBER = 4  # in `workload`'s nanoseconds
Function = TypeVar("Function", bound=Callable[..., Any])


def misfit(*tensors: Tensor) -> str | None:
    """Why the CPU kernels cannot take `tensors`, if they cannot."""
    for x in tensors:
        if not x.is_cpu:
            return f"needs tensors on the CPU, not on {x.device.type}"
    return wrapper_misfit(*tensors) or _missing_compiler()


def wrapper_misfit(*tensors: Tensor) -> str | None:
    """Kernels read a tensor's memory, which a wrapper does not have."""
    if torch.compiler.is_compiling():
        return None
    for x in tensors:
        if type(x) not in ORDINARY:
            return f"needs ordinary tensors, not a {type(x).__name__}"
    # torch has no public way to ask either of these.
    if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return "does not run under torch.func or forward-mode differentiation"
    return None


def may_fuse(backend: str, *tensors: Tensor) -> bool:
    """Whether a layer under `backend` may run a CPU kernel on `tensors`. The compiler fuses for itself."""
    if backend not in ("auto", "cpu") or torch.compiler.is_compiling() or torch.jit.is_tracing():
        return False
    x = tensors[0]
    wanted = backend == "cpu" or (x.is_cpu and workload.takes_kernels(_LOST_FOR_A_NUMBER * x.numel()))
    return wanted and not misfit(*tensors)


@cache
def kernels(name: str) -> Any:
    """The module `ops.cpu.<name>`. Numba is slow to import, so the import waits for the first call."""
    return import_module(f"fastweights.ops.cpu.{name}")


def has_hooks(*modules: torch.nn.Module | None) -> bool:
    """Whether someone watches one of `modules`, so that a kernel must not take its place."""
    return any(
        each._forward_hooks or each._forward_pre_hooks or each._backward_hooks or each._backward_pre_hooks
        for each in modules
        if each is not None
    )


def is_recorded(*tensors: Tensor) -> bool:
    """Whether autograd, the compiler or the tracer follows an operation on `tensors`."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return True
    return torch.is_grad_enabled() and any(x.requires_grad for x in tensors)


def constant_result(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, without the second that it takes to import the compiler."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


@constant_result
def _missing_compiler() -> str | None:
    return _try_numba()


@cache
def _try_numba() -> str | None:
    try:
        numba = import_module("numba")
    except (ImportError, OSError) as error:  # It refuses a NumPy newer than itself, for one.
        return f"cannot load Numba ({first_line(error)})"
    return "needs Numba's compiler, which NUMBA_DISABLE_JIT turns off" if numba.config.DISABLE_JIT else None
