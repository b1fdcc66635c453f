"""A model's `memory_backend`: handing it to the layers, and finding what they will then run on."""

from typing import Any

import torch
from torch import nn

from fastweights.common.checks import check
from fastweights.layers import ContinuumMemory, ErrorMemory, NeuralMemory, SelfModifyingMemory
from fastweights.layers.functional import FollowsBackend
from fastweights.layers.head_memory import HeadMemory
from fastweights.ops.backends import Backend, refusal, resolve
from fastweights.ops.network import Tokens, Update
from fastweights.ops.rules import DELTA
from fastweights.ops.state import MemoryState

_FUSED = ("cpu", "triton")
_SLOWEST_FIRST: tuple[Backend, ...] = ("reference", "chunked", "cpu", "triton")
_Memory = NeuralMemory | SelfModifyingMemory | HeadMemory
# These are a few large matrix products, which a kernel of ours would not improve on.
_Plain = ContinuumMemory | ErrorMemory


def set_backend(model: nn.Module, backend: Backend) -> None:
    """Gives `backend` to every memory in `model`. If one has no such backend, it raises and changes none."""
    check(Backend, memory_backend=backend)
    memories, plain = _layers(model)
    if reason := _refusal(backend, memories, plain):
        raise ValueError(f'the {backend} backend {reason}; use backend="auto"')
    for memory in memories:
        memory.backend = backend
    for layer in plain:
        layer.backend = "auto" if backend == "cpu" or backend == "triton" else backend
    for module in model.modules():
        if isinstance(module, FollowsBackend):
            module._backend = backend


def running_backend(model: nn.Module, device: torch.device, dtype: torch.dtype) -> Backend | None:
    """What the memories of `model` run a text on, given activations of `dtype` on `device`.

    It is None without a memory, never "auto", and the slowest if they differ. It raises as a forward pass
    would if the backend does not fit. Only shapes are read, so `model` may be on the meta device.
    """
    memories, plain = _layers(model)
    if not memories:
        return next(("reference" if m.backend == "reference" else "chunked" for m in plain), None)
    # A hybrid's memories may differ, and any of them may refuse the backend.
    running = {_running_backend(memory, device, dtype) for memory in memories}
    return next(backend for backend in _SLOWEST_FIRST if backend in running)


def _running_backend(memory: Any, device: torch.device, dtype: torch.dtype) -> Backend:
    weights = [torch.zeros(1, *w.shape, device=device, dtype=dtype) for w in memory._first_weights()[0]]
    v = weights[0].new_zeros(1, 2, memory.heads, memory.head_size)
    k = v.new_zeros(1, 2, memory.heads, memory.key_size) if isinstance(memory, HeadMemory) else v
    is_hope = isinstance(memory, SelfModifyingMemory)
    update = Update(DELTA, "initial", memory.chunk_size) if is_hope else memory._update
    tokens = Tokens.of(k, k, v, v[..., 0], None, None)
    return resolve(memory.backend, tokens, MemoryState.initial(weights), update)


def _layers(model: nn.Module) -> tuple[list[_Memory], list[_Plain]]:
    modules = list(model.modules())
    return [m for m in modules if isinstance(m, _Memory)], [m for m in modules if isinstance(m, _Plain)]


def _refusal(backend: Backend, memories: list[_Memory], plain: list[_Plain]) -> str | None:
    """Why no call could run on `backend`. What depends on the call, such as its device, is checked then."""
    if backend != "auto" and not (memories or plain):
        return "is for a Titans or Hope memory, and this model has none"
    if backend in _FUSED and not memories:
        return "has no kernels for a continuum or an error memory, and this model has no other memory"
    if backend == "triton" and any(isinstance(memory, SelfModifyingMemory) for memory in memories):
        return "has no kernels for a self-modifying memory"
    own = (m for m in memories if isinstance(m, NeuralMemory | HeadMemory) and not m._update.is_built_in)
    return next(filter(None, (refusal(backend, m._update, len(m._first_weights()[0])) for m in own)), None)
