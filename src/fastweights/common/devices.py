"""Choosing a device, timing a step on it, and saying why one failed."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist

from fastweights.common.errors import InputError, first_line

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


def default_device() -> torch.device:
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def find_device(name: str = "auto") -> torch.device:
    """The device that `--device` names, if this machine has it. "auto" is the GPU if there is one."""
    best = default_device()
    if name == "auto":
        return best
    present = ["cpu"]
    if best.type != "cpu":
        present += [best.type, *(f"{best.type}:{index}" for index in range(torch.accelerator.device_count()))]
    if name not in present:
        raise InputError(
            f"--device is {name!r}, which torch {torch.__version__} does not see here; "
            f"choose from auto, {', '.join(present)}"
        )
    return torch.device(name)


def use_device(name: str) -> torch.device:
    """`find_device` for a command. It also makes that GPU the current one, where Triton's kernels launch."""
    if (device := find_device(name)).index is not None:
        torch.accelerator.set_device_index(device)
    return device


@contextmanager
def process_group(name: str, timeout: timedelta | None = None) -> Iterator[tuple[torch.device, int, int]]:
    """Joins the processes that torchrun has started, if any. Gives the device, the rank and their number."""
    device = find_device(name)
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield device, 0, 1
        return
    if device.index is not None:
        raise InputError(
            f"--device {name} is one GPU, and each process takes its own; use --device {device.type}"
        )
    if device.type != "cpu":
        device = torch.device(device.type, int(os.environ["LOCAL_RANK"]))
        torch.accelerator.set_device_index(device)
    dist.init_process_group(dist.get_default_backend_for_device(device), timeout=timeout)
    yield device, dist.get_rank(), dist.get_world_size()
    # Not after an error: the others may be waiting in a collective, and this would wait for them.
    dist.destroy_process_group()


def is_fast_at_bfloat16(device: torch.device) -> bool:
    """Without instructions for it, bfloat16 is emulated, and is several times slower than float32."""
    if device.type == "cpu":
        return any(torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
    return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
