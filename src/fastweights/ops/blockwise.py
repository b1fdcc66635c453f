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
from fastweights.ops.state import MemoryState, where_rows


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
    reads, surprises = [], []
    weights = before = stepping.unpack(state, update)
    with torch.autocast(q.device.type, enabled=False):
        for filled, restarts, *vectors, pairs in chunks.each(q, k, v, _as_recent(k, v, gates)):
            if restarts is not None:
                fresh = stepping.fresh(state, update)
                weights = stepping.choose_weights(restarts, stepping.unpack(fresh, update), weights)
                recent = where_rows(restarts, (_recent(fresh),), (_recent(state),))[0]
                state = replace(state, position=state.position * ~restarts, recent=recent)
            if filled is not None:
                vectors = [torch.where(filled[..., None, None], x, stepping.filler(x)) for x in vectors]
            queries, keys, values = (x.transpose(1, 2) for x in vectors)
            start, loss = [w.value for w in weights], None
            reads.append(stepping.apply(queries, start, update).transpose(1, 2))

            state, ends = _take(pairs, filled, state, update)
            if not known(~ends.any()):
                weights, loss = _step(ends, weights, _recent(state), k.shape[-1], update)
            # A step finds the losses at the same weights, and a full chunk comes last in its window.
            if loss is None or filled is not None:
                loss = stepping.surprise(keys, values, start, update)
            surprises.append(loss[..., -pairs.shape[1] :].mT)
    state = stepping.pack(weights, before, state, update)
    return chunks.gather(reads).to(tokens.q.dtype), state, chunks.gather(surprises)


def write(k: Tensor, v: Tensor, gates: Sequence[Tensor], state: MemoryState, update: Update) -> MemoryState:
    """Takes one pair as `reference.write` does, and steps if it ends a chunk."""
    state, ends = _take(_as_recent(k, v, gates), None, state, update)
    if known(~ends.any()):
        return state
    before = stepping.unpack(state, update)
    return stepping.pack(_step(ends, before, _recent(state), k.shape[-1], update)[0], before, state, update)


def _as_recent(k: Tensor, v: Tensor, gates: Sequence[Tensor]) -> Tensor:
    """Tokens as a state keeps them, `[batch, t, heads, features]`."""
    return torch.cat([k, v, torch.stack(list(gates), -1)], -1)


def _recent(state: MemoryState) -> Tensor:
    assert state.recent is not None
    return state.recent


def _take(
    pairs: Tensor, filled: Tensor | None, state: MemoryState, update: Update
) -> tuple[MemoryState, Tensor]:
    """Keeps tokens from `_as_recent` that lie within one chunk. Also returns the rows in which they end it.

    Padding comes last in `filled` `[batch, t]`.
    """
    count = pairs.shape[1] if filled is None else filled.sum(1)
    recent, position = _append(_recent(state), pairs, count), (state.position + count) % update.chunk_size
    return replace(state, position=position, recent=recent), (position == 0) & (count > 0)


def _append(recent: Tensor, new: Tensor, count: Tensor | int) -> Tensor:
    """The last `window` of `recent` `[batch, window, ...]` and the first `count` of `new`."""
    window = recent.shape[1]
    if isinstance(count, int):
        return new if count == window else torch.cat([recent[:, count:], new], 1)
    return take(torch.cat([recent, new], 1), count[:, None] + torch.arange(window, device=count.device))


def _step(
    ends: Tensor, weights: Sequence[FastWeight], recent: Tensor, key_size: int, update: Update
) -> tuple[list[FastWeight], Tensor]:
    """The weights after a step in the rows that `ends` flags, and the losses `[batch, heads, window]`."""
    size, count = update.chunk_size, 3 + len(stepping.gate_names(update.rule))
    k, v, gates = recent.transpose(1, 2).split([key_size, recent.shape[-1] - key_size - count, count], -1)
    place = torch.arange(-k.shape[2], 0, device=k.device)[:, None] % size
    tokens = stepping.step_gates(update.rule, place, gates.split(1, -1))
    gradients, loss = stepping.gradients(k, v, [w.value for w in weights], tokens, update, weight=tokens.lr)

    def mean(gate: Tensor) -> Tensor:
        return gate[..., -size:, :].mean(-2, keepdim=True)

    retention = gates[..., -size:, 2:3].sum(-2, keepdim=True).exp()
    extra = {name: mean(gate) for name, gate in tokens.extra.items()}
    chunk = StepGates(torch.ones_like(retention), mean(tokens.momentum), retention, mean(tokens.place), extra)
    stepped = stepping.end_chunks(ends, stepping.step(weights, gradients, chunk, update), update)
    return stepping.choose_weights(ends, stepped, weights), loss
