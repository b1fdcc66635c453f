"""Which backend takes a call."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Literal

from torch import Tensor

from fastweights.ops import autograd, fusing, reference
from fastweights.ops.layout import join_time, span_size, split_time
from fastweights.ops.network import Tokens, Update, flatten_inputs
from fastweights.ops.state import MemoryState
from fastweights.ops.triton import fit, trust

Backend = Literal["auto", "chunked", "cpu", "reference", "triton"]
Scanned = tuple[Tensor, MemoryState, Tensor]
Scan = Callable[[Tokens, MemoryState, Update, Tensor | None, Tensor | None], Scanned]


def resolve(backend: Backend, tokens: Tokens, state: MemoryState, update: Update) -> Backend:
    """The backend for this call, never "auto". Raises if `backend` cannot take it."""
    one_token = tokens.q.shape[1] == 1
    if update.structure is not None:
        return "reference"
    if callable(update.objective):
        if backend not in ("auto", "reference"):
            raise ValueError(f'the {backend} backend takes no function as its objective; use backend="auto"')
        return "reference"
    if backend == "auto":
        if trust.auto_takes(tokens, state, update):
            backend = "triton"
        elif not (one_token and _is_recorded(tokens, state)) and not _cpu_misfit(tokens, state):
            backend = "cpu"
        else:
            backend = "reference" if one_token else "chunked"
    elif backend in ("cpu", "triton"):
        reason = _cpu_misfit(tokens, state) if backend == "cpu" else fit.misfit(tokens, state, update)
        if reason:
            raise ValueError(f'the {backend} backend {reason}; use backend="auto" or "chunked"')
    return backend


def choose(backend: Backend, tokens: Tokens, state: MemoryState, update: Update) -> Scan:
    """The function for this call. Raises if `backend` cannot take it. `state` has the scan's precision."""
    backend = resolve(backend, tokens, state, update)
    if backend == "reference":
        return reference.scan
    if backend == "cpu":
        return partial(autograd.scan, backend)
    if backend == "triton" and tokens.q.shape[1] == 1 and not _is_recorded(tokens, state):
        return import_module("fastweights.ops.triton.step").step
    return partial(_in_spans, partial(autograd.scan, backend))


def _is_recorded(tokens: Tokens, state: MemoryState) -> bool:
    return fusing.is_recorded(*flatten_inputs(tokens, state))


def _cpu_misfit(tokens: Tokens, state: MemoryState) -> str | None:
    if len(state.weights) > 2:
        return f"has kernels for depths 1 and 2, not {len(state.weights)}"
    return fusing.misfit(*tokens, state.weights[0])


def _in_spans(
    scan: Scan, tokens: Tokens, state: MemoryState, update: Update, mask: Tensor | None, reset: Tensor | None
) -> Scanned:
    reads, surprises = [], []
    for real, first, *span in split_time(span_size(tokens.q, update.chunk_size), mask, reset, *tokens):
        y, state, surprise = scan(Tokens(*span), state, update, real, first)
        reads.append(y)
        surprises.append(surprise)
    return join_time(reads), state, join_time(surprises)
