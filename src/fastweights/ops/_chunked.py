"""The chunked backend: it deals tokens into chunks, and carries the state from each to the next."""

from collections.abc import Iterator

import torch
from torch import Tensor

from fastweights.ops._chunk import run_chunk
from fastweights.ops._layout import Blocks
from fastweights.ops._network import Tokens, Update
from fastweights.ops._state import MemoryState, where_rows
from fastweights.ops._tables import unroll


def scan(
    tokens: Tokens, state: MemoryState, update: Update, mask: Tensor | None, reset: Tensor | None
) -> tuple[Tensor, MemoryState, Tensor]:
    """Reads `[batch, time, heads, dim]`, the last state, and surprise `[batch, time, heads]`."""
    batch, time, heads, _ = tokens.q.shape
    chunks = Blocks.deal(state.position, time, update.chunk_size, mask, reset)

    def to_chunks(x: Tensor) -> Tensor:  # [batch, time, heads, dim] to [chunks, batch * heads, width, dim]
        return chunks.split(x).permute(1, 0, 3, 2, 4).contiguous().flatten(1, 2)

    def each_chunk(x: Tensor) -> Iterator[Tensor]:  # the same, copied only as each chunk is needed
        return (chunk.transpose(1, 2).contiguous().flatten(0, 1) for chunk in chunks.split(x).unbind(1))

    def to_tokens(xs: list[Tensor]) -> Tensor:
        return chunks.join(torch.stack([x.unflatten(0, (batch, heads)).transpose(1, 2) for x in xs], 1))

    def each_head(x: Tensor) -> Tensor:  # [batch, chunks, ...] to [chunks, batch * heads, ...]
        return x.transpose(0, 1).repeat_interleave(heads, 1)

    lr, log_momentum, log_retention = (to_chunks(gate[..., None]) for gate in tokens[3:])
    tables = unroll(lr, log_momentum, log_retention, each_head(chunks.filled)[..., None], update.decay_to)
    restarts, any_restarts = each_head(chunks.restarts), chunks.restarts.any(0).tolist()
    last_chunk, last_chunks = chunks.last.repeat_interleave(heads), chunks.last.tolist()
    W, S, anchor, initial = (
        tuple(w.flatten(0, 1) for w in weights)
        for weights in (state.weights, state.momentum, state.anchor, state.initial_weights)
    )

    last_anchor = anchor
    reads, surprises = [], []
    for n, (q, k, v, table) in enumerate(zip(*map(each_chunk, tokens[:3]), tables, strict=True)):
        if any_restarts[n]:
            W, anchor = where_rows(restarts[n], initial, W), where_rows(restarts[n], initial, anchor)
            S = where_rows(restarts[n], tuple(map(torch.zeros_like, S)), S)
        if n in last_chunks:
            last_anchor = where_rows(last_chunk == n, anchor, last_anchor)
        read, surprise, W, S = run_chunk(q, k, v, table, update, start=(W, S, initial, anchor))
        reads.append(read)
        surprises.append(surprise)
        anchor = W

    W, S, anchor = (tuple(w.unflatten(0, (batch, heads)) for w in weights) for weights in (W, S, last_anchor))
    finished_a_chunk = chunks.filled[:, 0, 0] & (chunks.end_position == 0)
    anchor = where_rows(finished_a_chunk, W, anchor)
    state = MemoryState(W, S, anchor, state.initial_weights, chunks.end_position)
    return to_tokens(reads), state, to_tokens(surprises)
