"""The memory a chunk at a time, in matrix products. No token's own weights are ever built."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastweights.ops import _network as network
from fastweights.ops._fused import Blend, ThroughSiLU
from fastweights.ops._layout import Blocks
from fastweights.ops._network import Tokens, Update
from fastweights.ops._state import MemoryState, Weights, where_rows
from fastweights.ops._tables import Tables, unroll

# One layer at a chunk's start: W_0, S_0, and R unless it is zero. Each is [batch * heads, in, out].
Bases = tuple[Tensor, ...]


class Write(NamedTuple):
    """A chunk's writes to one layer. Token j adds x_jᵀ step_j to the momentum."""

    x: Tensor  # [batch * heads, width, in]
    step: Tensor  # −θδ, [batch * heads, width, out]


def scan(
    tokens: Tokens, state: MemoryState, update: Update, mask: Tensor | None, reset: Tensor | None
) -> tuple[Tensor, MemoryState, Tensor]:
    """Reads `[batch, time, heads, dim]`, the last state, and surprise `[batch, time, heads]`."""
    batch, time, heads, _ = tokens.q.shape
    chunks = Blocks.deal(state.position, time, update.chunk_size, mask, reset)

    def to_chunks(x: Tensor) -> Tensor:  # [batch, time, heads, dim] to [chunks, batch * heads, width, dim]
        return chunks.split(x).permute(1, 0, 3, 2, 4).contiguous().flatten(1, 2)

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
    for n, (q, k, v, table) in enumerate(zip(*map(to_chunks, tokens[:3]), tables, strict=True)):
        if any_restarts[n]:
            W, anchor = where_rows(restarts[n], initial, W), where_rows(restarts[n], initial, anchor)
            S = where_rows(restarts[n], tuple(map(torch.zeros_like, S)), S)
        if n in last_chunks:
            last_anchor = where_rows(last_chunk == n, anchor, last_anchor)
        layers = [bases[: len(table.shares)] for bases in zip(W, S, initial, strict=True)]
        writes, surprise = _writes(k, v, layers[-1], anchor, table, update)
        reads.append(_read(q, layers, writes, table))
        surprises.append(surprise)
        W, S = zip(*(_advance(*layer, table) for layer in zip(layers, writes, strict=True)), strict=True)
        anchor = W

    W, S, anchor = (tuple(w.unflatten(0, (batch, heads)) for w in weights) for weights in (W, S, last_anchor))
    finished_a_chunk = chunks.filled[:, 0, 0] & (chunks.end_position == 0)
    anchor = where_rows(finished_a_chunk, W, anchor)
    state = MemoryState(W, S, anchor, state.initial_weights, chunks.end_position)
    return to_tokens(reads), state, to_tokens(surprises)


def _writes(
    k: Tensor, v: Tensor, last_layer: Bases, anchor: Weights, table: Tables, update: Update
) -> tuple[list[Write], Tensor]:
    """Every layer's writes, and each token's surprise."""
    inputs, preactivations = network.layer_inputs(k, anchor)
    h, target = inputs[-1], network.last_layer_target(k, v, len(anchor))
    if update.rule == "minibatch":
        miss = error = torch.bmm(h, anchor[-1]) - target
    else:
        # e_t depends on the writes before t, which makes a triangular system:
        #   max(1, ‖h_t‖²) e_t + Σ_{j<t} A[t−1,j] θ_j (h_t·h_j) e_j = unwritten_t − target_t
        scale = network.delta_scale(h)
        earlier = F.pad(table.writes * table.lr.mT, (0, 0, 1, -1))
        system = torch.addcmul(torch.diag_embed(scale[..., 0]), earlier, torch.bmm(h, h.mT))
        unwritten = Blend.apply(h, table.shares_before, *last_layer)
        error = torch.linalg.solve_triangular(system, unwritten - target, upper=False)
        miss = error.detach() * scale.detach()

    steps = [error * -table.lr]
    step = steps[0] * update.hidden_rate
    for z, w in zip(reversed(preactivations), reversed(anchor[1:]), strict=True):
        step = ThroughSiLU.apply(torch.bmm(step, w.mT), z)
        steps.insert(0, step)
    return list(map(Write, inputs, steps)), network.surprise(miss)


def _read(q: Tensor, layers: list[Bases], writes: list[Write], table: Tables) -> Tensor:
    """M(q_t) with W_t: each layer's starting weights, plus the chunk's writes weighed as in attention."""
    y = q
    for i, (bases, (x, step)) in enumerate(zip(layers, writes, strict=True)):
        h = F.silu(y) if i else y
        y = Blend.apply(h, table.shares, *bases).baddbmm_(torch.bmm(h, x.mT) * table.writes, step)
    return y if len(layers) == 1 else q + y


def _advance(bases: Bases, write: Write, table: Tables) -> tuple[Tensor, Tensor]:
    """One layer's W and S at the chunk's end."""
    (W, S, *R), (x, step) = bases, write

    def add_writes(start: Tensor, shares: Tensor) -> Tensor:
        if x.shape[-1] < step.shape[-1]:
            return start.baddbmm_((x * shares).mT, step)
        return start.baddbmm_(x.mT, step * shares)

    decayed = torch.lerp(R[0], W, table.last_retention) if R else W * table.last_retention
    return (
        add_writes(decayed.addcmul_(S, table.last_carry), table.last_writes),
        add_writes(S * table.last_momentum, table.last_momentum_writes),
    )
