"""Timing a step on any device, and saying why one failed."""

import time
from collections.abc import Callable

import torch

from fastweights._errors import first_line

Step = Callable[[], object]
OUT_OF_MEMORY = "out of memory"


def seconds_of(step: Step) -> float:
    wait = torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None
    wait()
    start = time.perf_counter()
    step()
    wait()
    return time.perf_counter() - start


def failure_of(error: BaseException) -> str:
    """`OUT_OF_MEMORY`, or else the error in one line."""
    # Only torch's GPU allocator has an error class. Its CPU allocator, CUDA and cuBLAS say it in words.
    signs = "DefaultCPUAllocator", "out of memory", "CUBLAS_STATUS_ALLOC_FAILED"
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or any(sign in str(error) for sign in signs):
        return OUT_OF_MEMORY
    return f"{type(error).__name__}: {first_line(error)}"
