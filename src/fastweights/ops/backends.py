"""Which backend takes a call, and the scan that it then runs. A rule may also bring a `scan` of its own."""

import warnings
from dataclasses import replace
from functools import cache, partial
from importlib import import_module
from typing import get_args

import torch
from torch import Tensor

from fastweights.common.options import BackendName
from fastweights.ops import autograd, fusing, reference, workload
from fastweights.ops.chunked import blockwise, layerwise, unrolling
from fastweights.ops.layout import (
    join_time,
    latest,
    lengths,
    none_of,
    span_size,
    split_time,
    spoil,
    zero_padding,
)
from fastweights.ops.network import Call, Scan, Scanned, Tokens, Update, flatten_inputs
from fastweights.ops.rules import DELTA, BlockRule, gate_names
from fastweights.ops.state import MemoryState
from fastweights.ops.stepping import filler
from fastweights.ops.triton import fit

Backend = BackendName
NAMES = get_args(Backend)


def refusal(backend: Backend, update: Update, depth: int) -> str | None:
    """Why no call with a user's parts could run on `backend`, to follow "the … backend"; or None."""
    if update.is_built_in or backend in ("auto", "reference", *_rules_backends(update, depth)):
        return None
    if backend == "chunked":
        reason = _why_not_chunked(update)
        return reason and f"cannot take this memory: {reason}"
    if update.structure is not None or callable(update.objective):
        return "takes only the built-in parts"
    return f"does not fit the rule {update.rule.name} with these options"


def resolve(backend: Backend, tokens: Tokens, state: MemoryState, update: Update) -> Backend:
    """The backend for this call, never "auto". Raises if `backend` cannot take it."""
    time, depth = tokens.q.shape[1], len(state.weights)
    if backend != "auto":
        reason = refusal(backend, update, depth)
        if update.is_built_in and backend in ("cpu", "triton"):
            reason = _cpu_misfit(tokens, state) if backend == "cpu" else fit.misfit(tokens, state, update)
        if reason:
            raise ValueError(f'the {backend} backend {reason}; use backend="auto"')
        return backend

    if "cpu" in _rules_backends(update, depth):  # A rule's own scan decides as it runs. This is a guess.
        update = Update(DELTA, update.decay_to, update.chunk_size)
    if not update.is_built_in:
        return "reference" if time == 1 or _why_not_chunked(update) else "chunked"
    recorded = fusing.is_recorded(*flatten_inputs(tokens, state))
    if time == 1 and recorded:  # For one token's gradient, a kernel would run a whole chunk.
        return "reference"
    if _is_on_gpu(tokens.q):
        from fastweights.ops.triton import trust  # Its imports take a tenth of a second.

        if trust.auto_takes(tokens, state, update):
            return "triton"
    elif tokens.q.is_cpu:
        work = time * sum(w.numel() for w in state.weights) * (1 + recorded)
        if workload.takes_kernels(work) and not _cpu_misfit(tokens, state):
            return "cpu"
    return "reference" if time == 1 else "chunked"


def scan(call: Call, backend: Backend) -> Scanned:
    """Runs `call` on the backend that `resolve` gives."""
    tokens, state, update = call.tokens, call.state, call.update
    offered = _rules_backends(update, len(state.weights))
    if backend in offered or (offered and backend == "auto"):
        return _rules_scan(call, backend)
    one_token, by_block = tokens.q.shape[1] == 1, isinstance(update.rule, BlockRule)
    wants_chunks = backend == "chunked" or (backend == "auto" and not one_token)
    wants_layerwise = wants_chunks and not (update.is_built_in or by_block)
    if wants_layerwise and torch.compiler.is_compiling():  # The compiler cannot follow it.
        if _needs_one_graph(backend):
            return reference.scan(call)
        return torch.compiler.disable(scan)(call, backend)

    chosen = resolve(backend, tokens, state, update)
    if chosen == "cpu":
        return autograd.scan(chosen, call)
    if chosen == "reference":
        if wants_layerwise:
            _say_slow(_why_not_chunked(update))
        return reference.scan(call if backend == "reference" or update.is_built_in else _layered(call))
    if by_block:  # No token reads its own chunk, so a NaN cannot reach an earlier one.
        return _in_spans(blockwise.scan, _layered(call))
    if chosen == "triton" and one_token and not fusing.is_recorded(*flatten_inputs(tokens, state)):
        return import_module("fastweights.ops.triton.step").step(call)
    in_chunks = partial(autograd.scan, chosen) if update.is_built_in else layerwise.scan
    return _causal(partial(_in_spans, in_chunks), call)


def _is_on_gpu(x: Tensor) -> bool:
    return x.is_cuda


def _cpu_misfit(tokens: Tokens, state: MemoryState) -> str | None:
    if len(state.weights) > 2:
        return f"has kernels for depths 1 and 2, not {len(state.weights)}"
    return fusing.misfit(*tokens, state.weights[0])


def _why_not_chunked(update: Update) -> str | None:
    if isinstance(update.rule, BlockRule):
        return None
    return (update.structure and update.structure.misfit) or unrolling.misfit(update)


def _layered(call: Call) -> Call:
    """`call`, set to run a layered structure without `vmap`. The compiler cannot follow that."""
    fits = not (torch.compiler.is_compiling() or (call.update.structure and call.update.structure.misfit))
    return call._replace(update=replace(call.update, layered=fits))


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


@cache
def _say_slow(reason: str) -> None:
    message = f"this memory runs a token at a time, which is slow: {reason}; see docs/memory.md"
    warnings.warn(message, stacklevel=1)


def _rules_backends(update: Update, depth: int) -> tuple[str, ...]:
    if update.structure is not None or callable(update.objective):
        return ()
    return update.rule.backends(depth, update.objective, update.decay_to)


def _rules_scan(call: Call, backend: Backend) -> Scanned:
    tokens, state, update, mask, reset, extra = call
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


def _causal(scan: Scan, call: Call) -> Scanned:
    """`scan`, in which a write that is not finite spoils its head from that token to the document's end."""
    tokens, _, _, mask, reset, extra = call
    if tokens.q.shape[1] == 1:
        return scan(call)
    with torch.no_grad():  # A log gate may be −inf, and a logit may be either infinity.
        gates = tokens.lr + (tokens.log_momentum + tokens.log_retention).exp() + sum(map(torch.tanh, extra))
        bad = ~zero_padding(lengths(tokens.k) + lengths(tokens.v) + gates, mask).isfinite()
    if none_of(bad):
        return scan(call)

    k, v = (torch.where(bad[..., None], sign * filler(x), x) for x, sign in ((tokens.k, 1), (tokens.v, -1)))
    closed = [gate.masked_fill(bad, 0) for gate in (*tokens.gates, *extra)]
    y, state, surprise = scan(call.with_inputs([tokens.q, k, v, *closed]))

    spoiled = latest(bad) >= (0 if reset is None else latest(reset).clamp(min=0)[..., None])
    state = replace(state, weights=tuple(spoil(W, spoiled[:, -1]) for W in state.weights))
    spoiled = spoiled if mask is None else spoiled & mask[..., None]
    return spoil(y, spoiled), state, spoil(surprise, spoiled)


def _in_spans(scan: Scan, call: Call) -> Scanned:
    state, reads, surprises = call.state, [], []
    size = span_size(call.tokens.q, call.update.chunk_size)
    for mask, reset, *inputs in split_time(size, call.mask, call.reset, *call.inputs):
        y, state, surprise = scan(call.with_inputs(inputs)._replace(state=state, mask=mask, reset=reset))
        reads.append(y)
        surprises.append(surprise)
    return join_time(reads), state, join_time(surprises)
