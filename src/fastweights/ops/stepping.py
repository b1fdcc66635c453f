"""Between a scan and a rule: the state, the gates and the gradients, in the form that a rule takes."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from fastweights.ops.network import Update, error_and_loss
from fastweights.ops.rules import BlockRule, FastWeight, Rule, StepGates
from fastweights.ops.state import MemoryState, Weights, where_rows


def unpack(state: MemoryState, update: Update) -> list[FastWeight]:
    """Each parameter, with tensors `[batch, heads, rows, columns]`."""
    split = update.network(state.weights).split
    values, momenta, anchors, initials = (
        split(x) for x in (state.weights, state.momentum, state.anchor, state.initial_weights)
    )
    kept = state.rule_state or [()] * len(values)
    return [
        FastWeight(W, S, own, anchor, initial, initial if update.decay_to == "initial" else None)
        for W, S, own, anchor, initial in zip(values, momenta, kept, anchors, initials, strict=True)
    ]


def pack(weights: Sequence[FastWeight], state: MemoryState, update: Update, position: Tensor) -> MemoryState:
    """`state`, with `weights` in place of what `unpack` took from it."""
    join = update.network(state.weights).join
    return MemoryState(
        join([w.value for w in weights]),
        join([w.momentum for w in weights]),
        join([w.anchor for w in weights]),
        state.initial_weights,
        position,
        tuple([w.state for w in weights]) if state.rule_state else (),
        state.recent,
    )


def fresh(state: MemoryState, update: Update) -> MemoryState:
    """What a document's first token meets."""
    return started(MemoryState.initial(state.initial_weights), update)


def started(state: MemoryState, update: Update) -> MemoryState:
    """`state` with what the rule keeps, which `MemoryState.initial` cannot know."""
    if update.has_built_in_rule or state.rule_state or state.recent is not None:
        return state
    rule = update.rule
    kept = tuple([tuple(rule.start(w)) for w in update.network(state.weights).split(state.weights)])
    recent = _no_tokens(state, update, rule) if isinstance(rule, BlockRule) else None
    return replace(state, rule_state=kept if any(kept) else (), recent=recent)


def _no_tokens(state: MemoryState, update: Update, rule: BlockRule) -> Tensor:
    """`[batch, window, heads, features]`: each token's key, value, three gates and extra gates."""
    W, window = state.weights[0], rule.window(update.chunk_size)
    if window < update.chunk_size:
        raise ValueError(f"a rule's window must cover its chunk of {update.chunk_size} tokens, got {window}")
    size = getattr(update.structure, "size", None)
    key, value = W.new_empty(size or W.shape[2]), W.new_empty(size or state.weights[-1].shape[3])
    token = torch.cat([filler(key), -filler(value), W.new_zeros(3 + len(gate_names(rule)))])
    return token.repeat(len(W), window, W.shape[1], 1)


def filler(x: Tensor) -> Tensor:
    """A unit vector for slots that hold no token. At zero, a user's norm or loss may have no gradient."""
    return x.new_full(x.shape[-1:], x.shape[-1] ** -0.5)


def gate_names(rule: Rule) -> list[str]:
    """The rule's own gates, in the order in which a scan passes them around."""
    return [*rule.extra_gates, *rule.place_gates]


def step_gates(rule: Rule, place: Tensor, gates: Sequence[Tensor]) -> StepGates:
    """From θ, log η, log β and the rule's own gates."""
    lr, log_momentum, log_retention, *extra = gates
    named = dict(zip(gate_names(rule), extra, strict=True))
    return StepGates(lr, log_momentum.exp(), log_retention.exp(), place.to(lr.dtype), named)


def split_gates(gates: StepGates, split: Callable[[Tensor], Sequence[Tensor]]) -> list[StepGates]:
    """The gates of each part, where `split` cuts one gate into its parts."""
    parts = zip(*map(split, (*gates[:-1], *gates.extra.values())), strict=True)
    return [
        StepGates(lr, momentum, retention, place, dict(zip(gates.extra, extra, strict=True)))
        for lr, momentum, retention, place, *extra in parts
    ]


def gradients(
    k: Tensor, v: Tensor, at: Sequence[Tensor], gates: StepGates, update: Update, weight: Tensor | float = 1.0
) -> tuple[Sequence[Tensor], Tensor]:
    """Each parameter's gradient of Σ weight × loss, and the losses. k and v are `[batch, heads, t, dim]`."""
    prediction, pull_back = torch.func.vjp(partial(update.network(tuple(at)).apply, k), tuple(at))[:2]
    error, loss = error_and_loss(update.objective, prediction, v)
    return pull_back(weight * update.rule.error(error, gates))[0], loss


def read(vectors: Sequence[Tensor], weights: Weights, update: Update) -> tuple[Tensor, Tensor]:
    """M(q), and the loss on k and v, without a write. `vectors` are those three, `[batch, t, heads, dim]`."""
    structure, (q, k, v) = update.network(weights), (x.transpose(1, 2) for x in vectors)
    parameters = structure.split(weights)
    with torch.no_grad():
        surprise = error_and_loss(update.objective, structure.apply(k, parameters), v)[1]
    return structure.apply(q, parameters).transpose(1, 2), surprise.mT


def end_chunk(rule: Rule, w: FastWeight) -> FastWeight:
    w = rule.end_chunk(w)
    return w._replace(anchor=w.value)


def choose_weights(rows: Tensor, chosen: FastWeight, others: FastWeight) -> FastWeight:
    """`chosen` where `rows` flags the first dimension, and `others` in the rest."""
    a, b = ((w.value, w.momentum, w.anchor, *w.state) for w in (chosen, others))
    value, momentum, anchor, *state = (
        x if x is y else where_rows(rows, (x,), (y,))[0] for x, y in zip(a, b, strict=True)
    )
    return FastWeight(value, momentum, tuple(state), anchor, others.initial, others.rest)


def choose_rows(rows: Tensor, chosen: MemoryState, others: MemoryState) -> MemoryState:
    """`chosen` in the rows flagged by `rows` `[batch]`, and `others` in the rest."""
    kept = zip(chosen.rule_state, others.rule_state, strict=True)
    recent = others.recent
    if chosen.recent is not None and recent is not None:
        recent = torch.where(rows.view(-1, 1, 1, 1), chosen.recent, recent)
    return MemoryState(
        where_rows(rows, chosen.weights, others.weights),
        where_rows(rows, chosen.momentum, others.momentum),
        where_rows(rows, chosen.anchor, others.anchor),
        others.initial_weights,
        torch.where(rows, chosen.position, others.position),
        tuple([where_rows(rows, a, b) for a, b in kept]),
        recent,
    )
