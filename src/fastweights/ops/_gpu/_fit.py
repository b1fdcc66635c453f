"""Which calls the kernels can take."""

import os
from importlib.util import find_spec

import torch

from fastweights.ops._network import Tokens, Update
from fastweights.ops._state import MemoryState

# The size of a memory's input, then of each layer's output.
KERNEL_SIZES = ((32, 32), (64, 64), (128, 128), (32, 64, 32), (64, 128, 64))
KERNEL_CHUNK = 64
_HAS_TRITON = find_spec("triton") is not None


def misfit(tokens: Tokens, state: MemoryState, update: Update) -> str | None:
    """Why the kernels cannot take the call, to follow "the triton backend"; or None if they can."""
    q = tokens.q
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
