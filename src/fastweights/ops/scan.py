"""The public memory operations: their checks, and the choice of backend."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fastweights.common.checks import Size, check
from fastweights.ops import backends, stepping
from fastweights.ops.backends import Backend
from fastweights.ops.fusing import constant_result
from fastweights.ops.layout import checked_flags
from fastweights.ops.network import Call, Objective, Scanned, Tokens, Update
from fastweights.ops.rules import DecayTo, Rule, RuleName, as_rule, check_rule, gate_names
from fastweights.ops.state import MemoryState, state_dtype, where_rows
from fastweights.ops.structure import MLP


def memory_scan(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    state: MemoryState,
    *,
    lr: Tensor,
    rule: RuleName | Rule,
    objective: Objective = "squared_error",
    log_momentum: Tensor | None = None,
    log_retention: Tensor | None = None,
    extra_gates: Mapping[str, Tensor] | None = None,
    decay_to: DecayTo = "initial",
    chunk_size: int = 64,
    mask: Tensor | None = None,
    reset: Tensor | None = None,
    backend: Backend = "auto",
    return_surprise: bool = False,
) -> tuple[Any, ...]:
    """Writes each key and value to the memory, and reads it with that token's query.

    With g_t the gradient of the objective on M(k_t) and v_t:

        S_t = η_t S_{t−1} − θ_t g_t
        W_t = R + β_t (W_{t−1} − R) + S_t
        y_t = M(q_t), with W_t

    Any split of a stream into calls gives the result of one call. Autograd runs through the writes.

    Args:
        q, k: `[batch, time, heads, in]`.
        v: `[batch, time, heads, out]`.
        state: from `MemoryState.initial` or an earlier call. It is not changed.
        lr: θ, `[batch, time, heads]`. It is applied as given, and a large one diverges.
        rule: "minibatch" takes g_t at the weights that t's chunk started from, as the paper does.
            "delta" takes the last layer's error at its current weights. A `Rule` replaces the first two
            equations.
        objective: "squared_error" is ½‖M(k) − v‖², and "dot_product" is −M(k)·v. A function from M(k)
            and v, `[..., out]`, to losses `[...]` serves too.
        log_momentum: log η, shaped like `lr`; −inf is allowed. None is no momentum.
        log_retention: log β, shaped like `lr`; −inf is allowed. None is no decay.
        extra_gates: the gates that a `Rule` names for itself, each shaped like `lr`.
        decay_to: R, the "initial" weights or "zero".
        chunk_size: real tokens in a chunk. It changes the result, so keep it for the whole stream.
        mask: `[batch, time]`, True for real tokens. Padding leaves the state alone and reads zero.
        reset: `[batch, time]`, True at a document's first token, which meets a fresh memory.
        backend: "cpu" and "triton" run fused kernels, and say why if those do not fit the call. "auto"
            takes them where it can, and "chunked" otherwise. "reference" goes token by token.
        return_surprise: also return each token's loss, `[batch, time, heads]`, without gradient.

    Returns:
        y `[batch, time, heads, out]` in q's type, and the state after the last token.

    Example:
        One write at a rate of 1 stores a pair, and its key then reads its value.

        >>> state = fw.ops.MemoryState.initial([torch.zeros(1, 1, 2, 2)])
        >>> k, v = torch.tensor([[[[1.0, 0.0]]]]), torch.tensor([[[[3.0, 4.0]]]])
        >>> y, state = fw.ops.memory_scan(k, k, v, state, lr=torch.ones(1, 1, 1), rule="delta")
        >>> y.flatten().tolist()
        [3.0, 4.0]
    """
    rule = as_rule(rule)
    _check_names(decay_to, "squared_error" if callable(objective) else objective)
    names, given = gate_names(rule), extra_gates or {}
    if set(given) != set(names):
        raise ValueError(f"the rule {rule.name} needs the extra_gates {names}, got {list(given)}")
    tokens = Tokens.of(q, k, v, lr, log_momentum, log_retention)
    update = Update(rule, decay_to, chunk_size, objective)
    if not torch.compiler.is_compiling():
        check(Size, chunk_size=chunk_size)
        if not update.has_built_in_rule:
            _check_queries(q, state)
            check_rule(rule, state.weights[0].shape[2:])
    y, state, surprise = run_scan(tokens, state, update, mask, reset, backend, *map(given.__getitem__, names))
    return (y, state, surprise) if return_surprise else (y, state)


def run_scan(
    tokens: Tokens,
    state: MemoryState,
    update: Update,
    mask: Tensor | None,
    reset: Tensor | None,
    backend: Backend,
    *extra: Tensor,
) -> Scanned:
    """`memory_scan` with the surprise, for an `update` that is already checked. It may have a structure.

    `extra` are the rule's own gates.
    """
    if backend not in backends.NAMES:
        check(Backend, backend=backend)
    if update.structure is None:
        _check_queries(tokens.q, state)
        _check_tokens(tokens, state, dict(zip(gate_names(update.rule), extra, strict=True)))
    mask, reset = checked_flags(tokens.q, mask, reset)
    if 0 in tokens.q.shape[:2]:
        return tokens.v.to(tokens.q.dtype), state, tokens.lr.detach()
    state = stepping.started(state._wide_enough(tokens.q.dtype), update)
    return backends.scan(Call(tokens, state, update, mask, reset, extra), backend)


def read_only(
    tokens: Tokens, state: MemoryState, update: Update, mask: Tensor | None, reset: Tensor | None
) -> Scanned:
    """`run_scan` without the rule. A user's rule may move the weights even when all its gates are closed."""
    state = stepping.started(state._wide_enough(tokens.q.dtype), update)
    return _read_only(Call(tokens, state, update, mask, reset))


@stepping.in_state_precision
def _read_only(call: Call) -> Scanned:
    tokens, state, update, _, reset, _ = call
    y, surprise = stepping.read(tokens.vectors, state.weights, update)
    if reset is None:
        return y, state, surprise
    restarted = reset.cumsum(1)[..., None] > 0
    fresh_y, fresh_surprise = stepping.read(tokens.vectors, state.initial_weights, update)
    state = where_rows(reset.any(1), stepping.fresh(state, update), state)
    return fresh_y.where(restarted[..., None], y), state, fresh_surprise.where(restarted, surprise)


def memory_read(q: Tensor, state: MemoryState) -> Tensor:
    """M(q) with the state's weights: `[batch, time, heads, in]` to `[batch, time, heads, out]`. No write."""
    _check_queries(q, state)
    dtype = torch.promote_types(state_dtype(q.dtype), state.weights[0].dtype)
    with torch.autocast(q.device.type, enabled=False):
        y = MLP(len(state.weights)).apply(q.transpose(1, 2).to(dtype), [w.to(dtype) for w in state.weights])
    return y.transpose(1, 2).to(q.dtype)


@constant_result  # The compiler cannot follow `check` without a warning.
def _check_names(decay_to: str, objective: str) -> None:
    check(DecayTo, decay_to=decay_to)
    check(Objective, objective=objective)


def _check_queries(q: Tensor, state: MemoryState) -> None:
    if not isinstance(state, MemoryState):
        raise TypeError(f"state must be a MemoryState, got {type(state).__name__}; use MemoryState.initial")
    if q.ndim != 4:
        raise ValueError(f"q must be [batch, time, heads, dim], got {list(q.shape)}")
    have, need = list(state.weights[0].shape[:3]), [q.shape[0], *q.shape[2:]]
    if have != need:
        raise ValueError(
            f"the state is for [batch, heads, dim] = {have} but q has {need}; "
            "pass the state that this memory returned for this batch"
        )


def _check_tokens(tokens: Tokens, state: MemoryState, extra: Mapping[str, Tensor]) -> None:
    gate = list(tokens.q.shape[:3])
    shapes = [list(tokens.q.shape)] * 2 + [[*gate, state.weights[-1].shape[-1]]] + [gate] * (3 + len(extra))
    for name, x, shape in zip((*Tokens._fields, *extra), (*tokens, *extra.values()), shapes, strict=True):
        if list(x.shape) != shape:
            raise ValueError(f"{name} must have shape {shape} to match q and the state, got {list(x.shape)}")
