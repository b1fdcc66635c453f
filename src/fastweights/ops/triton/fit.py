"""Which calls the kernels can take, and on which GPUs."""

import os
from functools import cache
from importlib.util import find_spec
from operator import index
from typing import NamedTuple

import torch

from fastweights.ops.fusing import constant_result, wrapper_misfit
from fastweights.ops.network import Tokens, Update
from fastweights.ops.state import MemoryState

# The size of a memory's input, then of each layer's output.
Sizes = tuple[int, ...]
KERNEL_SIZES: tuple[Sizes, ...] = ((32, 32), (64, 64), (128, 128), (32, 64, 32), (64, 128, 64))
KERNEL_CHUNK = 64
_SHARED_OPERANDS = range(90, 120)  # Their products read shared memory. The others' read only registers.
_HAS_TRITON = find_spec("triton") is not None


class Chip(NamedTuple):
    name: str
    architecture: str  # "sm_90" from NVIDIA, or "gfx942" from AMD
    multiprocessors: int

    @property
    def capability(self) -> int | None:
        """90 for sm_90. None if the chip is not NVIDIA's."""
        return int(self.architecture[3:]) if self.architecture.startswith("sm_") else None


INTERPRETER = Chip("Triton's interpreter", "none", 1)


def misfit(tokens: Tokens, state: MemoryState, update: Update) -> str | None:
    """Why the kernels cannot take the call, to follow "the triton backend"; or None if they can."""
    if not update.is_delta:
        return f'has only the rule "delta", not "{update.rule.name}"'
    if update.objective != "squared_error":
        return f'has only the objective "squared_error", not "{update.objective}"'
    if update.chunk_size > KERNEL_CHUNK:
        return f"needs a chunk_size of at most {KERNEL_CHUNK}, not {update.chunk_size}"
    if state.weights[0].dtype != torch.float32:
        return "does not compute in float64"
    device, tensors = tokens.q.device, (*tokens, state.weights[0])
    for x in tensors:
        if x.device != device:  # A kernel would follow the pointer, and fault the GPU.
            return f"needs the tokens and the state on one device, not on {device} and {x.device}"
    reason = wrapper_misfit(*tensors) or device_misfit(device)
    return reason or build_misfit(device, sizes_of(tokens, state), kernel_dtype(tokens))


@constant_result
def device_misfit(device: torch.device) -> str | None:
    """An architecture that the tests do not compile for is let through, for the check to judge."""
    if not _HAS_TRITON:
        return "needs the triton package (pip install triton)"
    if interpreting() and device.type in ("cpu", "cuda"):
        return None
    if device.type != "cuda":
        return f"needs tensors on a CUDA device, not on {device.type}"
    chip = chip_of(device)
    if chip.capability is None:
        return f"is built only for NVIDIA's GPUs, not for {chip.name} ({chip.architecture})"
    if chip.capability < 80:
        return f"needs the bfloat16 tensor cores of sm_80 or later, and {chip.name} is {chip.architecture}"
    return None


@constant_result
def build_misfit(device: torch.device, sizes: Sizes, dtype: torch.dtype) -> str | None:
    """For a device that can run some of the kernels."""
    if sizes not in KERNEL_SIZES:
        return f"has kernels for the sizes {', '.join(map(arrows, KERNEL_SIZES))}, not {arrows(sizes)}"
    chip = chip_of(device)
    # On sm_86, three of these kernels spill 15 KB a thread or more, and they take minutes to compile.
    if sizes == (128, 128) and dtype == torch.float32 and chip.capability not in (None, *_SHARED_OPERANDS):
        return f"takes 128→128 only in bfloat16 on {chip.name} ({chip.architecture}), for want of registers"
    return None


def interpreting() -> bool:
    """Triton's own reading of its variable, without its import."""
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "y", "yes")


def chip_of(device: torch.device) -> Chip:
    """What runs the kernels for a tensor on `device`. Off a GPU, only the interpreter can."""
    return _describe_gpu(device.index) if device.type == "cuda" and not interpreting() else INTERPRETER


@cache
def _describe_gpu(number: int) -> Chip:
    gpu = torch.cuda.get_device_properties(number)
    # ROCm calls its devices "cuda" too, and gives them capabilities such as 9.4.
    architecture = gpu.gcnArchName.partition(":")[0] if torch.version.hip else f"sm_{gpu.major}{gpu.minor}"
    return Chip(gpu.name, architecture, gpu.multi_processor_count)


def sizes_of(tokens: Tokens, state: MemoryState) -> Sizes:
    """Plain numbers, even where `torch.compile` would take them as symbols."""
    return tuple(index(x.shape[-1]) for x in (tokens.q, *state.weights))


def kernel_dtype(tokens: Tokens) -> torch.dtype:
    """The type in which the kernels get q, k and v. They are built for these two."""
    return torch.bfloat16 if all(x.dtype == torch.bfloat16 for x in tokens.vectors) else torch.float32


def arrows(sizes: Sizes) -> str:
    return "→".join(map(str, sizes))
