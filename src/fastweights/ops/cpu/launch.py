"""Compiling a kernel, and running it on torch's own threads.

A second pool of threads would compete with torch's, which keep spinning between operations.
"""

import ctypes
import gc
import sys
from collections.abc import Callable
from functools import cache, lru_cache, partial
from pathlib import Path
from threading import get_ident
from typing import Any

import numpy as np
import torch
from numba.core.registry import CPUDispatcher
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from fastweights.ops.cpu.caching import KernelCache
from fastweights.ops.cpu.vectors import OPTIONS, Array, jit

# Waking the other threads, which must each take Python's lock, costs about this many multiplications.
_WORK_FOR_A_THREAD = 20_000_000
_SMALLEST_NORMAL = sys.float_info.min
_RANGE = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)
Scratch = Callable[[], Any] | None


class Kernel(CPUDispatcher):
    """A function that is compiled when it first meets its arguments' types. A call runs it on this thread.

    For `run`, it takes `(first, stop, *arguments)`, and does the tasks from `first` up to `stop`.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        super().__init__(function, targetoptions=dict(nopython=True, nogil=True, **OPTIONS))
        self._cache = KernelCache(function)

    def run(self, count: int, work: int, *arguments: Any, scratch: Scratch = None) -> None:
        """Shares out `count` tasks, of about `work` multiplications in all, among the threads.

        `scratch` gives a thread its own buffers, which come before the other arguments.
        """
        if count == 1 or work < _WORK_FOR_A_THREAD or torch.get_num_threads() == 1:
            return self._run_share(0, count, arguments, scratch)
        self._run_share(0, 0, arguments, scratch)  # Here, and not in a thread, Ctrl-C can stop the compiler.
        errors = []

        def share(first: int, stop: int, _: None) -> None:
            try:
                self._run_share(first, stop, arguments, scratch)
            except BaseException as error:  # ctypes would print it, and go on.
                errors.append(error)

        if _parallel_for()(0, count, 1, _RANGE(share), None):
            raise RuntimeError("torch could not run the kernel on its threads")
        if errors:
            raise errors[0]

    def run_on_tensors(self, count: int, work: int, *arguments: Any, scratch: Scratch = None) -> None:
        """`run`, for arguments that hold tensors. Those that the kernel writes to must be contiguous."""
        self.run(count, work, *arrays(arguments), scratch=scratch)

    def _run_share(self, first: int, stop: int, arguments: tuple[Any, ...], scratch: Scratch) -> None:
        arguments = (scratch(), *arguments) if scratch else arguments
        flushed = _flush_subnormals(True)
        try:
            self(first, stop, *arguments)
        finally:
            torch.set_flush_denormal(flushed)

    def compile(self, signature: Any) -> Any:
        collects, flushed = gc.isenabled(), _flush_subnormals(False)
        gc.disable()  # Walking all of torch's objects, again and again, would add a sixth to the wait.
        try:
            return super().compile(signature)
        finally:
            torch.set_flush_denormal(flushed)
            if collects:
                gc.enable()


def for_each_task(function: Callable[..., None]) -> Kernel:
    """The kernel that calls `function(task, *arguments)` for each of its tasks."""
    one_task = jit(function)

    def loop(first: int, stop: int, *arguments: Any) -> None:
        for task in range(first, stop):
            one_task(task, *arguments)

    loop.__module__, loop.__name__ = function.__module__, function.__name__  # The cache knows it by these.
    loop.__qualname__ = f"{function.__name__}.loop"
    return Kernel(loop)


def _flush_subnormals(flush: bool) -> bool:
    """Sets whether this thread takes subnormal numbers as zero. Returns whether it did.

    Momentum decays into them whenever a gate closes, and x86 is then up to a hundred times slower.
    """
    flushed = _SMALLEST_NORMAL / 2 == 0
    torch.set_flush_denormal(flush)
    return flushed


@cache
def _parallel_for() -> Any:
    """`at::parallel_for`, from torch's stable C interface."""
    name = {"win32": "torch_cpu.dll", "darwin": "libtorch_cpu.dylib"}.get(sys.platform, "libtorch_cpu.so")
    bundled = Path(torch.__file__).parent / "lib" / name
    function = ctypes.CDLL(str(bundled) if bundled.exists() else name).torch_parallel_for
    function.argtypes = [*[ctypes.c_int64] * 3, _RANGE, ctypes.c_void_p]
    return function


def arrays(value: Any) -> Any:
    """`value` with a C-contiguous array for each tensor in it, which shares a contiguous tensor's memory."""
    if isinstance(value, Tensor):
        # `numpy` forbids resizing a tensor's storage for good, and FSDP frees parameters by resizing them.
        # `np.from_dlpack` gives a read-only array before NumPy 2.2.5. So a second tensor stands between.
        return torch.from_dlpack(to_dlpack(value.detach().contiguous())).numpy()
    if isinstance(value, tuple | list):
        return getattr(value, "_make", tuple)(map(arrays, value))
    return value


def flags(x: Tensor | None) -> Array:
    """A `mask` or `reset` for a kernel. None is empty."""
    return np.zeros((0, 0), bool) if x is None else arrays(x)


def new_buffer(dtype: torch.dtype, *shape: int) -> Array:
    """Zeros. torch starts them on a cache line, where NumPy does not."""
    return torch.zeros(shape, dtype=dtype, device="cpu").numpy()


def kept_buffers(make: Callable[..., Any], dtype: torch.dtype, *sizes: Any) -> Scratch:
    """A `scratch` that is `make(new, *sizes)`, where `new(*shape)` gives a buffer.

    A thread keeps it from call to call, as fresh pages cost more than a short call's work.
    """
    return lambda: _buffers(get_ident(), make, dtype, sizes)


@lru_cache(4 * (torch.get_num_threads() + 8))
def _buffers(thread: int, make: Callable[..., Any], dtype: torch.dtype, sizes: tuple[Any, ...]) -> Any:
    return make(partial(new_buffer, dtype), *sizes)
