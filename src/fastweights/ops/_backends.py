"""Which backend takes a call."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Literal

import torch
from torch import Tensor

from fastweights.ops import _autograd, _gpu, _reference
from fastweights.ops._network import Tokens, Update
from fastweights.ops._state import MemoryState

Backend = Literal["auto", "chunked", "reference", "triton"]
Scan = Callable[
    [Tokens, MemoryState, Update, Tensor | None, Tensor | None], tuple[Tensor, MemoryState, Tensor]
]


def choose(backend: Backend, tokens: Tokens, state: MemoryState, update: Update) -> Scan:
    """The function for this call. Raises if "triton" cannot take it. `state` has the scan's precision."""
    one_token = tokens.q.shape[1] == 1
    if callable(update.objective):
        if backend not in ("auto", "reference"):
            raise ValueError(f'the {backend} backend takes no function as its objective; use backend="auto"')
        return _reference.scan
    if backend == "triton" and (reason := _gpu.misfit(tokens, state, update)):
        raise ValueError(f'the triton backend {reason}; use backend="auto" or "chunked"')
    if backend == "auto":
        fused = _gpu.auto_takes(tokens, state, update)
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
