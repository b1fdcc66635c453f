"""The scan of a `BlockRule`: a chunk reads the weights that it starts with, and then they take one step.

The state keeps the last `window` tokens, and a step takes its gradient on those. So any split of a stream
gives one result, and nothing is quadratic in the chunk's size.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from fastweights.ops import stepping
from fastweights.ops.layout import Blocks, known, take
from fastweights.ops.network import Call, Scanned, Update
from fastweights.ops.rules import StepGates, gate_names, step_gates
from fastweights.ops.state import MemoryState, where_rows
from fastweights.ops.stepping import FastWeights


@stepping.in_state_precision
def scan(call: Call) -> Scanned:
    (q, k, v, *gates), state, update = call.inputs, call.state, call.update
    chunks = Blocks.deal(state.position, q.shape[1], update.chunk_size, call.mask, call.reset)
    reads, surprises = [], []
    weights = before = stepping.unpack(state, update)
    for filled, restarts, *vectors, pairs in chunks.each(q, k, v, _as_recent(k, v, gates)):
        if restarts is not None:
            weights = stepping.choose(restarts, stepping.fresh_weights(weights, update), weights)
            recent = where_rows(restarts, stepping.fresh(state, update).recent, state.recent)
            state = replace(state, position=state.position * ~restarts, recent=recent)
        if filled is not None:
            vectors = [torch.where(filled[..., None, None], x, stepping.filler(x)) for x in vectors]
        queries, keys, values = (x.transpose(1, 2) for x in vectors)
        start, loss = [w.value for w in weights], None
        reads.append(stepping.apply(queries, start, update).transpose(1, 2))

        state, ends = _take(pairs, filled, state, update)
        if not known(~ends.any()):
            weights, loss = _step(ends, weights, state, k.shape[-1], update)
        # A step finds the losses at the same weights, and a full chunk comes last in its window.
        if loss is None or filled is not None:
            loss = stepping.surprise(keys, values, start, update)
        surprises.append(loss[..., -pairs.shape[1] :].mT)
    return chunks.gather(reads), stepping.pack(weights, before, state, update), chunks.gather(surprises)


def write(k: Tensor, v: Tensor, gates: Sequence[Tensor], state: MemoryState, update: Update) -> MemoryState:
    """Takes one pair as `reference.write` does, and steps if it ends a chunk."""
    state, ends = _take(_as_recent(k, v, gates), None, state, update)
    if known(~ends.any()):
        return state
    before = stepping.unpack(state, update)
    return stepping.pack(_step(ends, before, state, k.shape[-1], update)[0], before, state, update)


def _as_recent(k: Tensor, v: Tensor, gates: Sequence[Tensor]) -> Tensor:
    """Tokens as a state keeps them, `[batch, t, heads, features]`."""
    return torch.cat([k, v, torch.stack(list(gates), -1)], -1)


def _take(
    pairs: Tensor, filled: Tensor | None, state: MemoryState, update: Update
) -> tuple[MemoryState, Tensor]:
    """Keeps tokens from `_as_recent` that lie within one chunk. Also returns the rows in which they end it.

    Padding comes last in `filled` `[batch, t]`.
    """
    assert state.recent is not None
    window, count = state.recent.shape[1], pairs.shape[1] if filled is None else filled.sum(1)
    if isinstance(count, int):
        recent = pairs if count == window else torch.cat([state.recent[:, count:], pairs], 1)
    else:
        places = count[:, None] + torch.arange(window, device=count.device)
        recent = take(torch.cat([state.recent, pairs], 1), places)
    position = (state.position + count) % update.chunk_size
    return replace(state, position=position, recent=recent), (position == 0) & (count > 0)


def _step(
    ends: Tensor, weights: FastWeights, state: MemoryState, key_size: int, update: Update
) -> tuple[FastWeights, Tensor]:
    """The weights after a step in the rows that `ends` flags, and the losses `[batch, heads, window]`."""
    assert state.recent is not None
    rule, size, recent = update.rule, update.chunk_size, state.recent.transpose(1, 2)
    count = 3 + len(gate_names(rule))
    k, v, gates = recent.split([key_size, recent.shape[-1] - key_size - count, count], -1)
    place = torch.arange(-k.shape[2], 0, device=k.device)[:, None] % size
    tokens, at = step_gates(rule, place, gates.split(1, -1)), [w.value for w in weights]
    gradients, loss = stepping.gradients(k, v, at, lambda e: tokens.lr * rule.error(e, tokens), update)

    def mean(gate: Tensor) -> Tensor:
        return gate[..., -size:, :].mean(-2, keepdim=True)

    retention = gates[..., -size:, 2:3].sum(-2, keepdim=True).exp()
    extra = {name: mean(gate) for name, gate in tokens.extra.items()}
    chunk = StepGates(torch.ones_like(retention), mean(tokens.momentum), retention, mean(tokens.place), extra)
    stepped = stepping.end_chunks(ends, stepping.step(weights, gradients, chunk, update), update)
    return stepping.choose(ends, stepped, weights), loss
