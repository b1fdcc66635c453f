"""The scan of a `BlockRule`: a chunk reads the weights that it starts with, and then they take one step.

The state keeps the last `window` tokens, and a step takes its gradient on those. So any split of a stream
gives one result, and nothing is quadratic in the chunk's size.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from fastweights.ops import stepping
from fastweights.ops.layout import Blocks, known, take, zero_padding
from fastweights.ops.network import Tokens, Update
from fastweights.ops.rules import FastWeight, StepGates
from fastweights.ops.state import MemoryState


def scan(
    tokens: Tokens,
    state: MemoryState,
    update: Update,
    mask: Tensor | None,
    reset: Tensor | None,
    *extra: Tensor,
) -> tuple[Tensor, MemoryState, Tensor]:
    """As `reference.scan`, a chunk at a time."""
    inputs = (zero_padding(x, mask).to(state.weights[0].dtype) for x in (*tokens, *extra))
    q, k, v, *gates = inputs
    chunks = Blocks.deal(state.position, q.shape[1], update.chunk_size, mask, reset)
    starts = []
    with torch.autocast(q.device.type, enabled=False):
        for filled, restarts, pairs in chunks.each(as_recent(k, v, gates)):
            if restarts is not None:
                state = stepping.choose_rows(restarts, stepping.fresh(state, update), state)
            starts.append(state.weights)
            state = write(pairs, k.shape[-1], filled, state, update)

        # Only the writes depend on each other. The reads take each chunk as a row of its own.
        weights = tuple(torch.stack(each, 1).flatten(0, 1) for each in zip(*starts, strict=True))
        filled = chunks.filled[..., None, None]
        rows = (torch.where(filled, chunks.split(x), stepping.filler(x)).flatten(0, 1) for x in (q, k, v))
        y, surprise = (x.unflatten(0, filled.shape[:2]) for x in stepping.read(tuple(rows), weights, update))
    return chunks.join(y).to(tokens.q.dtype), state, chunks.join(surprise)


def as_recent(k: Tensor, v: Tensor, gates: Sequence[Tensor]) -> Tensor:
    """Tokens as a state keeps them, `[batch, t, heads, features]`. `gates` are as in `reference.write`."""
    return torch.cat([k, v, torch.stack(list(gates), -1)], -1)


def write(
    pairs: Tensor, key_size: int, filled: Tensor | None, state: MemoryState, update: Update
) -> MemoryState:
    """Takes tokens from `as_recent` that lie within one chunk, and steps if they end it.

    Padding comes last in `filled` `[batch, t]`.
    """
    assert state.recent is not None
    count = pairs.shape[1] if filled is None else filled.sum(1)
    recent, position = _append(state.recent, pairs, count), (state.position + count) % update.chunk_size
    state, ends = replace(state, position=position, recent=recent), (position == 0) & (count > 0)
    if known(~ends.any()):
        return state

    weights, gates = stepping.unpack(state, update), 3 + len(stepping.gate_names(update.rule))
    window = recent.transpose(1, 2).split([key_size, recent.shape[-1] - key_size - gates, gates], -1)
    stepped = _step(weights, window, update)
    if not known(ends.all()):
        stepped = [stepping.choose_weights(ends, *pair) for pair in zip(stepped, weights, strict=True)]
    return stepping.pack(stepped, state, update, position)


def _append(recent: Tensor, new: Tensor, count: Tensor | int) -> Tensor:
    """The last `window` of `recent` `[batch, window, ...]` and the first `count` of `new`."""
    window = recent.shape[1]
    if isinstance(count, int):
        return new if count == window else torch.cat([recent[:, count:], new], 1)
    return take(torch.cat([recent, new], 1), count[:, None] + torch.arange(window, device=count.device))


def _step(weights: Sequence[FastWeight], window: Sequence[Tensor], update: Update) -> list[FastWeight]:
    """`window` has the keys, the values and the gates, each `[batch, heads, window, ...]`."""
    rule, size, (k, v, gates) = update.rule, update.chunk_size, window
    place = torch.arange(-k.shape[2], 0, device=k.device)[:, None] % size
    tokens = stepping.step_gates(rule, place, gates.split(1, -1))
    gradients, _ = stepping.gradients(k, v, [w.value for w in weights], tokens, update, weight=tokens.lr)

    def mean(gate: Tensor) -> Tensor:
        return gate[..., -size:, :].mean(-2, keepdim=True)

    retention = gates[..., -size:, 2:3].sum(-2, keepdim=True).exp()
    extra = {name: mean(gate) for name, gate in tokens.extra.items()}
    chunk = StepGates(torch.ones_like(retention), mean(tokens.momentum), retention, mean(tokens.place), extra)
    fast = update.network(tuple(w.value for w in weights)).fast
    return [
        stepping.end_chunk(rule, rule.step(w, gradient, chunk)) if is_fast else w
        for w, gradient, is_fast in zip(weights, gradients, fast, strict=True)
    ]
