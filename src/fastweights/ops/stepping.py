"""Between a scan and a rule: the state, the gates and the gradients, in the form that a rule takes."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce
from operator import add

import torch
from torch import Tensor

from fastweights.ops.gradients import Write, backpropagate
from fastweights.ops.layout import known
from fastweights.ops.network import Update, error_and_loss
from fastweights.ops.rules import BlockRule, FastWeight, Rule, StepGates
from fastweights.ops.state import MemoryState, Weights, where_rows
from fastweights.ops.structure import Constant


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


def pack(
    weights: Sequence[FastWeight], before: Sequence[FastWeight], state: MemoryState, update: Update
) -> MemoryState:
    """`state`, with `weights` in place of those that `unpack` took from it `before`."""

    def joined(field: str, old: Weights) -> Weights:
        new = [getattr(w, field) for w in weights]
        if all(x is getattr(w, field) for x, w in zip(new, before, strict=True)):
            return old
        return update.network(old).join(new)

    value = joined("value", state.weights)
    anchored = all(w.anchor is w.value for w in weights)
    return replace(
        state,
        weights=value,
        momentum=joined("momentum", state.momentum),
        anchor=value if anchored else joined("anchor", state.anchor),
        rule_state=tuple([w.state for w in weights]) if state.rule_state else (),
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


def apply(x: Tensor, parameters: Sequence[Tensor], update: Update) -> Tensor:
    """`Structure.apply`, by the faster way if `update` allows it."""
    structure = update.network(tuple(parameters))
    if not update.layered:
        return structure.apply(x, parameters)
    constant = Constant([p.flatten(0, 1) for p in parameters], x.shape[2])
    return structure.run(x.flatten(0, 1), constant).unflatten(0, x.shape[:2])


def gradients(
    k: Tensor, v: Tensor, at: Sequence[Tensor], gates: StepGates, update: Update, weight: Tensor | None = None
) -> tuple[Sequence[Tensor], Tensor]:
    """Each fast parameter's gradient of Σ weight × loss, and the losses, for `[batch, heads, t, dim]`."""
    structure = update.network(tuple(at))

    def weighted(error: Tensor) -> Tensor:
        error = update.rule.error(error, gates)
        return error if weight is None else weight * error

    def predict(*written: Tensor) -> Tensor:
        left = list(written)
        return structure.apply(k, [left.pop(0) if f else p for p, f in zip(at, structure.fast, strict=True)])

    if update.layered:
        return _layered_gradients(k, v, at, weighted, update)
    fast = [p for p, f in zip(at, structure.fast, strict=True) if f]
    prediction, pull_back = torch.func.vjp(predict, *fast)[:2]
    error, loss = error_and_loss(update.objective, prediction, v)
    return pull_back(weighted(error)), loss


def _layered_gradients(
    k: Tensor, v: Tensor, at: Sequence[Tensor], adjust: Callable[[Tensor], Tensor], update: Update
) -> tuple[Sequence[Tensor], Tensor]:
    structure, memories = update.network(tuple(at)), k.shape[:2]
    k, v, *flat = (x.flatten(0, 1) for x in (k, v, *at))

    def adjust_flat(error: Tensor) -> Tensor:
        return adjust(error.unflatten(0, memories)).flatten(0, 1)

    found = backpropagate(k, v, Constant(flat, k.shape[1]), flat, adjust_flat, update)
    totals = [
        reduce(add, map(Write.total, own)).view_as(p) if own else torch.zeros_like(p)
        for own, p, fast in zip(found.writes(structure), at, structure.fast, strict=True)
        if fast
    ]
    return totals, found.loss.unflatten(0, memories)


def step(
    weights: Sequence[FastWeight], gradients: Sequence[Tensor], gates: StepGates, update: Update
) -> list[FastWeight]:
    """The rule's step on each fast parameter."""
    left, fast = list(gradients), update.network(tuple([w.value for w in weights])).fast
    return [update.rule.step(w, left.pop(0), gates) if f else w for w, f in zip(weights, fast, strict=True)]


def end_chunks(ends: Tensor, weights: Sequence[FastWeight], update: Update) -> list[FastWeight]:
    """`weights`, after the end of a chunk where `ends` flags their first dimension."""
    if known(~ends.any()):
        return list(weights)
    ended = []
    for w, fast in zip(weights, update.network(tuple([w.value for w in weights])).fast, strict=True):
        w = update.rule.end_chunk(w) if fast else w
        ended.append(w._replace(anchor=w.value))
    return choose_weights(ends, ended, weights)


def read(vectors: Sequence[Tensor], weights: Weights, update: Update) -> tuple[Tensor, Tensor]:
    """M(q), and the loss on k and v, without a write. `vectors` are those three, `[batch, t, heads, dim]`."""
    parameters, (q, k, v) = update.network(weights).split(weights), (x.transpose(1, 2) for x in vectors)
    if update.layered and q.shape[2] == 1 and not torch.is_grad_enabled():  # Two tokens cost as much as one.
        y, prediction = apply(torch.cat([q, k], 2), parameters, update).chunk(2, 2)
        return y.transpose(1, 2), error_and_loss(update.objective, prediction, v)[1].mT
    return apply(q, parameters, update).transpose(1, 2), surprise(k, v, parameters, update).mT


def surprise(k: Tensor, v: Tensor, parameters: Sequence[Tensor], update: Update) -> Tensor:
    """The loss on pairs `[batch, heads, t, dim]`."""
    with torch.no_grad():
        return error_and_loss(update.objective, apply(k, parameters, update), v)[1]


def choose_weights(
    rows: Tensor, chosen: Sequence[FastWeight], others: Sequence[FastWeight]
) -> list[FastWeight]:
    """`chosen` where `rows` flags the first dimension, and `others` in the rest."""
    if known(rows.all()):
        return list(chosen)

    def choose(new: FastWeight, old: FastWeight) -> FastWeight:
        a, b = ((w.value, w.momentum, w.anchor, *w.state) for w in (new, old))
        value, momentum, anchor, *state = (
            x if x is y else where_rows(rows, (x,), (y,))[0] for x, y in zip(a, b, strict=True)
        )
        return FastWeight(value, momentum, tuple(state), anchor, old.initial, old.rest)

    return [choose(*pair) for pair in zip(chosen, others, strict=True)]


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
