"""The chunked form for users' parts: any objective, any linear rule, and a network of linear layers.

`chaining` finds each token's gradient as an outer product xᵀδ. With `unrolling`'s coefficients, a query's
product with its own token's weights is then

    h_t W_t = a_t (h_t W_0) + b_t (h_t S_0) + … + Σ_j A[t,j] (h_t·x_j) δ_j

so no token's matrix is ever made. A bias or a scale is small, and is made for every token.

The tokens go in pieces that divide a chunk, so a large chunk costs no more than a small one. Only the writes
go a piece at a time; all reads run at once. Autograd differentiates all of it. Below, n is batch × heads.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fastweights.ops import chaining, stepping
from fastweights.ops.gradients import Gradients
from fastweights.ops.layout import Blocks, each_memory, known
from fastweights.ops.network import Call, Scanned, Update
from fastweights.ops.rules import step_gates
from fastweights.ops.state import map_tensors, split_tensors
from fastweights.ops.stepping import FastWeights, filler
from fastweights.ops.structure import Structure
from fastweights.ops.unrolling import VALUE, Coefficients, TokenWeights, advance, terms_of, unroll

_PIECE = 64


@stepping.in_state_precision
def scan(call: Call) -> Scanned:
    state, update, (batch, time, heads, _) = call.state, call.update, call.tokens.q.shape
    structure, size = update.network(state.weights), _piece_size(update)
    pieces = Blocks.deal(state.position % size, time, size, call.mask, call.reset)
    q, k, v, *inputs = map(pieces.split_heads, call.inputs)
    starts, ends, position = _positions(pieces, state.position, update.chunk_size)
    starts, ends, restarts, filled = map_tensors(
        lambda x: each_memory(x, heads), (starts, ends, pieces.restarts, pieces.filled[..., None])
    )
    if known(filled.all()):
        filled = None
    else:
        q, k, v = q.where(filled, filler(q)), k.where(filled, filler(k)), v.where(filled, -filler(v))
    place = starts[..., None, None] + torch.arange(q.shape[2], device=q.device)[:, None]
    before, gates = stepping.unpack(state, update), step_gates(update.rule, place, inputs)
    unrolled = unroll(update, len(before[0].state), gates, filled)

    weights, begun, found = map_tensors(lambda x: x.flatten(0, 1), before), [], []
    fresh = () if restarts is None else stepping.fresh_weights(weights, update)
    each = split_tensors(Tensor.unbind, (k, v, gates, unrolled.at, unrolled.end, restarts, ends))
    for keys, values, their_gates, at, end, restart, ends_chunk in each:
        if restart is not None and not known(~restart.any()):
            weights = stepping.choose(restart, fresh, weights)
        begun.append(weights)
        found.append(chaining.gradients(keys, values, weights, at, their_gates, update))
        written = zip(weights, found[-1].writes(structure), structure.fast, strict=True)
        weights = tuple(advance(w, writes, end) if fast else w for w, writes, fast in written)
        weights = stepping.end_chunks(ends_chunk, weights, update)

    weights = map_tensors(lambda x: x.unflatten(0, (batch, heads)), weights)
    state = stepping.pack(weights, before, replace(state, position=position), update)
    y, surprise = _read(q, unrolled.values, begun, found, structure), torch.stack([g.loss for g in found])
    return pieces.join_heads(y), state, pieces.join_heads(surprise)


def _piece_size(update: Update) -> int:
    # Where `chaining` runs a whole network for each token, each also copies all of the piece before it.
    in_turn = update.is_delta and update.structure is not None and not update.structure.affine
    best, chunk_size = _PIECE / 2 if in_turn else _PIECE, update.chunk_size
    divisors = (size for size in range(1, chunk_size + 1) if chunk_size % size == 0)
    return min(divisors, key=lambda size: abs(math.log(size / best)))


def _positions(pieces: Blocks, position: Tensor, chunk_size: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each piece's place in its chunk and whether it ends one, `[batch, pieces]`, and the last position."""
    starts, ends = [], []
    for i, count in enumerate(pieces.filled.sum(2).unbind(1)):
        starts.append(position if pieces.restarts is None else position * ~pieces.restarts[:, i])
        position = (starts[-1] + count) % chunk_size
        ends.append((position == 0) & (count > 0))
    return torch.stack(starts, 1), torch.stack(ends, 1), position


def _read(
    q: Tensor, at: Coefficients, begun: list[FastWeights], found: list[Gradients], structure: Structure
) -> Tensor:
    """M(q) for `[pieces, n, t, size]`, with the weights after each token's own write."""

    def join(tensors: Sequence[Any]) -> Any:
        return tensors[0] if len(tensors) == 1 or tensors[0] is None else torch.cat(list(tensors))

    (at,) = split_tensors(lambda x: [x.flatten(0, 1)], at)
    terms = [
        {term: join([terms_of(w)[term] for w in weights]) for term in (at.of_terms if fast else [VALUE])}
        for fast, *weights in zip(structure.fast, *begun, strict=True)
    ]
    inputs, errors, losses = zip(*found, strict=True)
    xs, deltas = ([join(use) for use in zip(*field, strict=True)] for field in (inputs, errors))
    writes = Gradients(xs, deltas, join(losses)).writes(structure)
    y = structure.run(q.flatten(0, 1), TokenWeights(terms, writes, at, structure.fast))
    return y.unflatten(0, q.shape[:2])
