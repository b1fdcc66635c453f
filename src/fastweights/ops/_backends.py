"""Which backend takes a call."""

import os
from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Literal

import torch
from torch import Tensor

from fastweights.ops import _autograd, _reference
from fastweights.ops._network import Tokens, Update
from fastweights.ops._state import MemoryState

Backend = Literal["auto", "chunked", "reference", "triton"]
Scan = Callable[
    [Tokens, MemoryState, Update, Tensor | None, Tensor | None], tuple[Tensor, MemoryState, Tensor]
]

# The size of a memory's input, then of each layer's output.
KERNEL_SIZES = ((32, 32), (64, 64), (128, 128), (32, 64, 32), (64, 128, 64))
KERNEL_CHUNK = 64
# Set this once `benchmarks/gpu.py` has passed on a GPU. Until then, only `backend="triton"` runs a kernel.
_KERNELS_PROVEN = False
_HAS_TRITON = find_spec("triton") is not None


def choose(backend: Backend, tokens: Tokens, state: MemoryState, update: Update) -> Scan:
    """The function for this call. Raises if "triton" cannot take it. `state` has the scan's precision."""
    q, one_token = tokens.q, tokens.q.shape[1] == 1
    if callable(update.objective):
        if backend not in ("auto", "reference"):
            raise ValueError(f'the {backend} backend takes no function as its objective; use backend="auto"')
        return _reference.scan
    if backend == "triton" and (reason := _misfit(q, state, update)):
        raise ValueError(f'the triton backend {reason}; use backend="auto" or "chunked"')
    if backend == "auto":
        fused = _KERNELS_PROVEN and _is_hopper(q.device) and not _misfit(q, state, update)
        backend = "triton" if fused else "reference" if one_token else "chunked"
    if backend == "reference":
        return _reference.scan
    if backend == "triton" and one_token and not _is_recorded(tokens, state):
        return import_module("fastweights.ops._triton").step
    return partial(_autograd.scan, backend)


def _is_recorded(tokens: Tokens, state: MemoryState) -> bool:
    """Whether autograd or the compiler follows the call."""
    inputs = *tokens, *state.weights, *state.momentum, *state.anchor, *state.initial_weights
    return torch.compiler.is_compiling() or (torch.is_grad_enabled() and any(x.requires_grad for x in inputs))


def _misfit(q: Tensor, state: MemoryState, update: Update) -> str | None:
    sizes = (q.shape[-1], *(w.shape[-1] for w in state.weights))
    if update.rule != "delta":
        return f'has only the rule "delta", not "{update.rule}"'
    if update.objective != "squared_error":
        return f'has only the objective "squared_error", not "{update.objective}"'
    if sizes not in KERNEL_SIZES:
        return (
            f"has kernels for memories of sizes {', '.join(map(_arrows, KERNEL_SIZES))}, not {_arrows(sizes)}"
        )
    if update.chunk_size > KERNEL_CHUNK:
        return f"needs a chunk_size of at most {KERNEL_CHUNK}, not {update.chunk_size}"
    if state.weights[0].dtype != torch.float32:
        return "does not compute in float64"
    if not _HAS_TRITON:
        return "needs the triton package (pip install triton)"
    if not _runs_on(q.device):
        return f"needs tensors on a CUDA device, not on {q.device.type}"
    return None


def _arrows(sizes: tuple[int, ...]) -> str:
    return "→".join(map(str, sizes))


def _runs_on(device: torch.device) -> bool:
    return device.type == "cuda" or (device.type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1")


def _is_hopper(device: torch.device) -> bool:
    """The kernels are sized for its shared memory."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 9
