"""Compiling a kernel, and running it on torch's own threads.

A second pool of threads would compete with torch's, which keep spinning between operations.
"""

import ctypes
import gc
import hashlib
import platform
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import FunctionType
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils, event
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from fastweights.ops.cpu.caching import KernelCache
from fastweights.ops.cpu.vectors import OPTIONS, Array, intrinsic

# Waking the other threads, which must each take Python's lock, costs about this many multiplications.
_WORK_FOR_A_THREAD = 20_000_000
_IS_X86 = platform.machine().lower() in ("x86_64", "amd64")
_FLUSH_SUBNORMALS = 0x8040  # in x86's MXCSR register: results, and operands
_NO_FLAGS = np.zeros((0, 0), bool)
_RANGE = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)


def array(x: Tensor) -> Array:
    """A C-contiguous array of `x`. It shares x's memory if that is contiguous."""
    # Through a second tensor, as `np.from_dlpack` gives a read-only array before NumPy 2.2.5.
    return torch.from_dlpack(to_dlpack(x.detach().contiguous())).numpy()


def quick_array(x: Tensor) -> Array:
    """The same in half the time, for a tensor that shares no memory with a parameter.

    It forbids resizing x's storage for good, and FSDP frees parameters by resizing them.
    """
    return x.contiguous().numpy(force=True)


def flags(x: Tensor | None) -> Array:
    """A `mask` or `reset` for a kernel. None is empty."""
    return _NO_FLAGS if x is None else array(x)


def launch(
    kernel: Callable[..., None],
    dtype: torch.dtype,
    count: int,
    work: int,
    *arguments: Any,
    scratch: Callable[[], Any] = tuple,
) -> None:
    """Shares out `range(count)` among calls of `kernel(first, stop, scratch(), *arguments)`.

    `work` is about the number of multiplications in all. `dtype` must decide the arguments' types.
    """
    compiled = _compiled(kernel, dtype)
    if not compiled.overloads:  # Here, and not in a thread, Ctrl-C can stop it.
        _load_or_compile(compiled, (0, 0, scratch(), *arguments))
    if count == 1 or work < _WORK_FOR_A_THREAD or torch.get_num_threads() == 1:
        return compiled(0, count, scratch(), *arguments)
    errors = []

    def run(first: int, stop: int, _: None) -> None:
        try:
            compiled(first, stop, scratch(), *arguments)
        except BaseException as error:  # ctypes would print it, and go on.
            errors.append(error)

    if _parallel_for()(0, count, 1, _RANGE(run), None):
        raise RuntimeError("torch could not run the kernel on its threads")
    if errors:
        raise errors[0]


@cache
def _parallel_for() -> Any:
    """`at::parallel_for`, from torch's stable C interface."""
    name = {"win32": "torch_cpu.dll", "darwin": "libtorch_cpu.dylib"}.get(sys.platform, "libtorch_cpu.so")
    bundled = Path(torch.__file__).parent / "lib" / name
    function = ctypes.CDLL(str(bundled) if bundled.exists() else name).torch_parallel_for
    function.argtypes = [*[ctypes.c_int64] * 3, _RANGE, ctypes.c_void_p]
    return function


@cache
def _compiled(kernel: Any, dtype: torch.dtype) -> Any:
    # The cache knows a kernel by its name, so that stands for all the files that it is made from.
    function = FunctionType(kernel.__code__, kernel.__globals__)
    function.__qualname__ = f"{kernel.__name__}_{str(dtype).removeprefix('torch.')}_{_source_digest()}"
    compiled: Any = numba.njit(function, nogil=True, **OPTIONS)
    compiled._cache = KernelCache(function)
    return compiled


@cache
def _source_digest() -> str:
    files = sorted(Path(__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()[:12]


def _load_or_compile(compiled: Any, arguments: tuple[Any, ...]) -> None:
    collects = gc.isenabled()
    gc.disable()  # Walking all of torch's objects, again and again, would add a sixth to the wait.
    try:
        with event.install_listener("numba:compile", _NOTICE):
            compiled(*arguments)
    finally:
        if collects:
            gc.enable()


class _Notice(event.Listener):
    """Explains the pause, once in a process. Loading a kernel from the cache raises no event."""

    given = False

    def on_start(self, _: Any) -> None:
        if not self.given:
            self.given = True
            print(
                "fastweights: compiling CPU kernels for this machine; later runs reuse them", file=sys.stderr
            )

    def on_end(self, _: Any) -> None:
        pass


_NOTICE = _Notice()


@intrinsic
def flush_subnormals(_: Any) -> Any:
    """Makes this thread take subnormal numbers as zero, and returns the mode for `restore_subnormals`.

    Momentum decays into them whenever a gate closes, and x86 is then up to a hundred times slower.
    """

    def generate(_: Any, builder: ir.IRBuilder, *__: Any) -> Any:
        mode = cgutils.alloca_once_value(builder, ir.IntType(32)(0))
        _move_mode(builder, "stmxcsr", mode)
        before = builder.load(mode)
        builder.store(builder.or_(before, before.type(_FLUSH_SUBNORMALS)), mode)
        _move_mode(builder, "ldmxcsr", mode)
        return before

    return types.int32(), generate


@intrinsic
def restore_subnormals(_: Any, mode: Any) -> Any:
    def generate(_: Any, builder: ir.IRBuilder, __: Any, arguments: Any) -> None:
        _move_mode(builder, "ldmxcsr", cgutils.alloca_once_value(builder, arguments[0]))

    return types.none(types.int32), generate


def _move_mode(builder: ir.IRBuilder, instruction: str, place: ir.Value) -> None:
    if _IS_X86:
        kind = ir.FunctionType(ir.VoidType(), [place.type])
        builder.call(
            cgutils.get_or_insert_function(builder.module, kind, f"llvm.x86.sse.{instruction}"), [place]
        )
