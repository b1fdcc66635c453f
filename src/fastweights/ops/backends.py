"""Which backend takes a call.

The built-in parts have kernels and a hand-written chunked form. A rule may bring a `scan` of its own. For
other parts, "chunked" means `blockwise` under a block rule, and otherwise `layerwise`.
"""

import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from importlib import import_module
from typing import Literal

import torch
from torch import Tensor

from fastweights.ops import autograd, blockwise, fusing, layerwise, reference, unrolling, workload
from fastweights.ops.layout import join_time, span_size, split_time
from fastweights.ops.network import Tokens, Update, flatten_inputs
from fastweights.ops.rules import DELTA, BlockRule
from fastweights.ops.spoiling import Scanned, causal_scan
from fastweights.ops.state import MemoryState
from fastweights.ops.stepping import gate_names
from fastweights.ops.triton import fit, trust

Backend = Literal["auto", "chunked", "cpu", "reference", "triton"]
# From the tokens, the state, the update, the mask, the reset and then the rule's own gates.
Scan = Callable[..., Scanned]


def refusal(backend: Backend, update: Update, depth: int) -> str | None:
    """Why no call with these parts could run on `backend`, to follow "the … backend"; or None."""
    if backend in ("auto", "reference") or backend in _rules_backends(update, depth):
        return None
    if backend == "chunked":
        reason = _why_not_chunked(update)
        return reason and f"cannot take this memory: {reason}"
    if update.structure is not None or callable(update.objective):
        return "takes only the built-in parts"
    return f"does not fit the rule {update.rule.name} with these options"


def resolve(backend: Backend, tokens: Tokens, state: MemoryState, update: Update) -> Backend:
    """The backend for this call, never "auto". Raises if `backend` cannot take it."""
    one_token, depth = tokens.q.shape[1] == 1, len(state.weights)
    if not update.is_built_in:
        if reason := refusal(backend, update, depth):
            raise ValueError(f'the {backend} backend {reason}; use backend="auto"')
        if backend != "auto":
            return backend
        if "cpu" in _rules_backends(update, depth):  # A rule's own scan decides as it runs. This is a guess.
            return resolve(backend, tokens, state, Update(DELTA, update.decay_to, update.chunk_size))
        return "reference" if one_token or refusal("chunked", update, depth) else "chunked"
    if backend == "auto":
        if trust.auto_takes(tokens, state, update):
            backend = "triton"
        elif _auto_takes_cpu(tokens, state):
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
    if not update.is_built_in:
        return _choose_for_parts(backend, tokens, state, update)
    backend = resolve(backend, tokens, state, update)
    if backend == "reference":
        return reference.scan
    if backend == "cpu":
        return partial(autograd.scan, backend)
    if backend == "triton" and tokens.q.shape[1] == 1 and not _is_recorded(tokens, state):
        return import_module("fastweights.ops.triton.step").step
    return partial(causal_scan, partial(_in_spans, partial(autograd.scan, backend)))


def _choose_for_parts(backend: Backend, tokens: Tokens, state: MemoryState, update: Update) -> Scan:
    offered = _rules_backends(update, len(state.weights))
    if backend in offered or (offered and backend == "auto"):
        return partial(_rules_scan, backend)
    fast = backend == "chunked" or (backend == "auto" and tokens.q.shape[1] > 1)
    if fast and torch.compiler.is_compiling() and not isinstance(update.rule, BlockRule):
        # The compiler cannot follow `layerwise`, which is best run outside its graph.
        if not _needs_one_graph(backend):
            return torch.compiler.disable(partial(_choose_and_scan, backend))
        return reference.scan
    if resolve(backend, tokens, state, update) == "chunked":
        if isinstance(update.rule, BlockRule):  # No token reads its own chunk.
            return partial(_layered, partial(_in_spans, blockwise.scan))
        return partial(causal_scan, partial(_in_spans, layerwise.scan))
    if fast:
        _say_slow(_why_not_chunked(update))
    return reference.scan if backend == "reference" else partial(_layered, reference.scan)


def _layered(
    scan: Scan, tokens: Tokens, state: MemoryState, update: Update, *others: Tensor | None
) -> Scanned:
    """`scan`, which runs a layered structure without `vmap`. The compiler cannot follow that."""
    fits = not (torch.compiler.is_compiling() or (update.structure and update.structure.misfit))
    return scan(tokens, state, replace(update, layered=fits), *others)


def _choose_and_scan(
    backend: Backend, tokens: Tokens, state: MemoryState, update: Update, *others: Tensor | None
) -> Scanned:
    return choose(backend, tokens, state, update)(tokens, state, update, *others)


@fusing.constant_result
def _needs_one_graph(backend: Backend) -> bool:
    """Whether this trace allows no graph break. Only the token loop can serve it, and this says so."""
    # torch has no public way to ask about `fullgraph`.
    from torch._dynamo.symbolic_convert import InstructionTranslator

    if not (torch.compiler.is_exporting() or InstructionTranslator.current_tx().one_graph):
        return False
    reason = "a whole graph cannot hold the chunked form of these parts"
    if backend == "chunked":
        raise ValueError(f'{reason}; use backend="auto", or compile without fullgraph')
    _say_slow(reason)
    return True


def _rules_backends(update: Update, depth: int) -> tuple[str, ...]:
    if update.structure is not None or callable(update.objective):
        return ()
    return update.rule.backends(depth, update.objective, update.decay_to)


def _why_not_chunked(update: Update) -> str | None:
    if isinstance(update.rule, BlockRule):
        return None
    return (update.structure and update.structure.misfit) or unrolling.misfit(update)


@cache
def _say_slow(reason: str) -> None:
    warnings.warn(
        f"this memory runs a token at a time, which is slow: {reason}; see docs/rules.md",
        stacklevel=1,
    )


def _rules_scan(
    backend: Backend,
    tokens: Tokens,
    state: MemoryState,
    update: Update,
    mask: Tensor | None,
    reset: Tensor | None,
    *extra: Tensor,
) -> Scanned:
    return update.rule.scan(
        *tokens.vectors,
        state,
        lr=tokens.lr,
        objective=update.objective,
        log_momentum=tokens.log_momentum,
        log_retention=tokens.log_retention,
        extra_gates=dict(zip(gate_names(update.rule), extra, strict=True)),
        decay_to=update.decay_to,
        chunk_size=update.chunk_size,
        mask=mask,
        reset=reset,
        backend=backend,
    )


def _is_recorded(tokens: Tokens, state: MemoryState) -> bool:
    return fusing.is_recorded(*flatten_inputs(tokens, state))


def _auto_takes_cpu(tokens: Tokens, state: MemoryState) -> bool:
    time, recorded = tokens.q.shape[1], _is_recorded(tokens, state)
    if not tokens.q.is_cpu or (time == 1 and recorded):
        return False
    work = time * sum(w.numel() for w in state.weights) * (1 + recorded)
    return workload.takes_kernels(work) and not _cpu_misfit(tokens, state)


def _cpu_misfit(tokens: Tokens, state: MemoryState) -> str | None:
    if len(state.weights) > 2:
        return f"has kernels for depths 1 and 2, not {len(state.weights)}"
    return fusing.misfit(*tokens, state.weights[0])


def _in_spans(
    scan: Scan,
    tokens: Tokens,
    state: MemoryState,
    update: Update,
    mask: Tensor | None,
    reset: Tensor | None,
    *extra: Tensor,
) -> Scanned:
    reads, surprises, count = [], [], len(tokens)
    size = span_size(tokens.q, update.chunk_size)
    for real, first, *span in split_time(size, mask, reset, *tokens, *extra):
        y, state, surprise = scan(Tokens(*span[:count]), state, update, real, first, *span[count:])
        reads.append(y)
        surprises.append(surprise)
    return join_time(reads), state, join_time(surprises)
