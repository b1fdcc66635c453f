"""The public memory operations: their checks, and the choice of backend."""

from collections.abc import Mapping
from typing import Literal, NotRequired, TypedDict, Unpack, overload

import torch
from torch import Tensor

from fastweights.common.checks import check_choice, check_sizes
from fastweights.ops import stepping
from fastweights.ops.backends import Backend, choose
from fastweights.ops.layout import checked_flags, zero_padding
from fastweights.ops.network import NamedObjective, Objective, Tokens, Update
from fastweights.ops.rule_checks import check_rule
from fastweights.ops.rules import DecayTo, Rule, RuleName, as_rule
from fastweights.ops.state import MemoryState, state_dtype
from fastweights.ops.structure import MLP


class _Options(TypedDict):
    lr: Tensor
    rule: RuleName | Rule
    objective: NotRequired[Objective]
    log_momentum: NotRequired[Tensor | None]
    log_retention: NotRequired[Tensor | None]
    extra_gates: NotRequired[Mapping[str, Tensor] | None]
    decay_to: NotRequired[DecayTo]
    chunk_size: NotRequired[int]
    mask: NotRequired[Tensor | None]
    reset: NotRequired[Tensor | None]
    backend: NotRequired[Backend]


@overload
def memory_scan(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    state: MemoryState,
    *,
    return_surprise: Literal[False] = False,
    **options: Unpack[_Options],
) -> tuple[Tensor, MemoryState]: ...
@overload
def memory_scan(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    state: MemoryState,
    *,
    return_surprise: Literal[True],
    **options: Unpack[_Options],
) -> tuple[Tensor, MemoryState, Tensor]: ...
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
) -> tuple[Tensor, MemoryState] | tuple[Tensor, MemoryState, Tensor]:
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
    check_choice("decay_to", decay_to, DecayTo)
    check_objective(objective)
    check_sizes(chunk_size=chunk_size)
    names, given = stepping.gate_names(rule), extra_gates or {}
    if set(given) != set(names):
        raise ValueError(f"the rule {rule.name} needs the extra_gates {names}, got {list(given)}")
    tokens = Tokens.of(q, k, v, lr, log_momentum, log_retention)
    update = Update(rule, decay_to, chunk_size, objective)
    if not (update.has_built_in_rule or torch.compiler.is_compiling()):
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
) -> tuple[Tensor, MemoryState, Tensor]:
    """`memory_scan` with the surprise, for an `update` that is already checked. It may have a structure.

    `extra` are the rule's own gates.
    """
    check_choice("backend", backend, Backend)
    if update.structure is None:
        _check_queries(tokens.q, state)
        _check_tokens(tokens, state, dict(zip(stepping.gate_names(update.rule), extra, strict=True)))
    mask, reset = checked_flags(tokens.q, mask, reset)
    if 0 in tokens.q.shape[:2]:
        return tokens.v.to(tokens.q.dtype), state, tokens.lr.detach()
    state = stepping.started(state._wide_enough(tokens.q.dtype), update)
    return choose(backend, tokens, state, update)(tokens, state, update, mask, reset, *extra)


def read_only(
    tokens: Tokens, state: MemoryState, update: Update, mask: Tensor | None, reset: Tensor | None
) -> tuple[Tensor, MemoryState, Tensor]:
    """`run_scan` without the rule. A user's rule may move the weights even when all its gates are closed."""
    state = stepping.started(state._wide_enough(tokens.q.dtype), update)
    vectors = [zero_padding(x, mask).to(state.weights[0].dtype) for x in tokens.vectors]
    with torch.autocast(tokens.q.device.type, enabled=False):
        y, surprise = stepping.read(vectors, state.weights, update)
        if reset is not None:
            restarted = reset.cumsum(1)[..., None] > 0
            fresh_y, fresh_surprise = stepping.read(vectors, state.initial_weights, update)
            y, surprise = fresh_y.where(restarted[..., None], y), fresh_surprise.where(restarted, surprise)
            state = stepping.choose_rows(reset.any(1), stepping.fresh(state, update), state)
    return zero_padding(y, mask).to(tokens.q.dtype), state, zero_padding(surprise, mask)


def memory_read(q: Tensor, state: MemoryState) -> Tensor:
    """M(q) with the state's weights: `[batch, time, heads, in]` to `[batch, time, heads, out]`. No write."""
    _check_queries(q, state)
    dtype = torch.promote_types(state_dtype(q.dtype), state.weights[0].dtype)
    with torch.autocast(q.device.type, enabled=False):
        y = MLP(len(state.weights)).apply(q.transpose(1, 2).to(dtype), [w.to(dtype) for w in state.weights])
    return y.transpose(1, 2).to(q.dtype)


def check_objective(objective: object) -> None:
    if not callable(objective):
        check_choice("objective, unless it is a function,", objective, NamedObjective)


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
