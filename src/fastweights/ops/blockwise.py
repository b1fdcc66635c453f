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
from fastweights.ops.network import Tokens, Update, error_and_loss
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
    inputs = [zero_padding(x, mask).to(state.weights[0].dtype) for x in (*tokens, *extra)]
    chunks = Blocks.deal(state.position, tokens.q.shape[1], update.chunk_size, mask, reset)
    reads, surprises = [], []
    with torch.autocast(tokens.q.device.type, enabled=False):
        for filled, restarts, q, k, v, *gates in chunks.each(*inputs):
            if restarts is not None:
                state = stepping.choose_rows(restarts, stepping.fresh(state, update), state)
            read, state, surprise = read_then_write(q, k, v, gates, filled, state, update)
            reads.append(read)
            surprises.append(surprise)
    return chunks.gather(reads).to(tokens.q.dtype), state, chunks.gather(surprises)


def read_then_write(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gates: Sequence[Tensor],
    filled: Tensor | None,
    state: MemoryState,
    update: Update,
) -> tuple[Tensor, MemoryState, Tensor]:
    """Takes tokens `[batch, t, heads, ...]` that lie within one chunk. Padding comes last in `filled`.

    `gates` are θ, log η, log β and the rule's own. Returns the reads, the state and the surprise.
    """
    assert state.recent is not None
    structure, weights = update.network(state.weights), stepping.unpack(state, update)
    values = [w.value for w in weights]
    if filled is not None:
        q = torch.where(filled[..., None, None], q, stepping.filler(q))
    read = structure.apply(q.transpose(1, 2), values).transpose(1, 2)
    with torch.no_grad():
        prediction = structure.apply(k.transpose(1, 2), values).transpose(1, 2)
        surprise = error_and_loss(update.objective, prediction, v)[1]

    count = k.shape[1] if filled is None else filled.sum(1)
    recent = _append(state.recent, torch.cat([k, v, torch.stack(list(gates), -1)], -1), count)
    position = (state.position + count) % update.chunk_size
    ends = (position == 0) & (count > 0)
    if known(~ends.any()):
        return read, replace(state, position=position, recent=recent), surprise

    stepped = _step(weights, recent.transpose(1, 2).split([k.shape[-1], v.shape[-1], len(gates)], -1), update)
    if not known(ends.all()):
        stepped = [stepping.choose_weights(ends, *pair) for pair in zip(stepped, weights, strict=True)]
    return read, stepping.pack(stepped, replace(state, recent=recent), update, position), surprise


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
        stepping.end_chunk(rule, stepping.take_step(rule, w, gradient, chunk)) if is_fast else w
        for w, gradient, is_fast in zip(weights, gradients, fast, strict=True)
    ]
