"""The chunked form for users' parts: any objective, any linear rule, and a network of linear layers.

`gradients` finds each token's gradient as an outer product xᵀδ, or `chaining` does where it depends on the
writes before. With `unrolling`'s coefficients, a query's product with its own token's weights is then

    h_t W_t = a_t (h_t W_0) + b_t (h_t S_0) + … + Σ_j A[t,j] (h_t·x_j) δ_j

so no token's matrix is ever made. A bias or a scale is small, and is made for every token.

The tokens go in pieces that divide a chunk, so a large chunk costs no more than a small one. Only the writes
go a piece at a time; all reads run at once. Autograd differentiates all of it. Below, n is batch × heads.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fastweights.ops import chaining, stepping
from fastweights.ops.gradients import Write, backpropagate
from fastweights.ops.layout import Blocks, known, zero_padding
from fastweights.ops.network import Tokens, Update
from fastweights.ops.rules import FastWeight
from fastweights.ops.state import MemoryState, map_tensors
from fastweights.ops.structure import Constant, Structure
from fastweights.ops.unrolling import (
    VALUE,
    Coefficients,
    TokenWeights,
    add_product,
    add_scaled,
    changing,
    terms_of,
    unroll,
)

_PIECE = 64


def scan(
    tokens: Tokens,
    state: MemoryState,
    update: Update,
    mask: Tensor | None,
    reset: Tensor | None,
    *extra: Tensor,
) -> tuple[Tensor, MemoryState, Tensor]:
    """As `reference.scan`, a piece at a time."""
    batch, time, heads, _ = tokens.q.shape
    size = _piece_size(update)
    pieces = Blocks.deal(state.position % size, time, size, mask, reset)

    def to_pieces(x: Tensor) -> Tensor:
        """`[batch, time, heads, ...]` to `[pieces, n, t, size]`."""
        x = pieces.split(zero_padding(x, mask).to(state.weights[0].dtype))
        return x.reshape(*x.shape[:4], -1).permute(1, 0, 3, 2, 4).flatten(1, 2)

    def to_tokens(x: Tensor) -> Tensor:
        return pieces.join(x.unflatten(1, (batch, heads)).movedim(3, 2).transpose(0, 1))

    with torch.autocast(tokens.q.device.type, enabled=False):
        q, k, v, *gates = map(to_pieces, (*tokens, *extra))
        y, state, surprise = _scan_pieces(q, k, v, gates, pieces, state, update)
    return to_tokens(y).to(tokens.q.dtype), state, to_tokens(surprise)


def _piece_size(update: Update) -> int:
    # Where `chaining` runs a whole network for each token, each also copies all of the piece before it.
    in_turn = update.is_delta and update.structure is not None and not update.structure.affine
    best, chunk_size = _PIECE / 2 if in_turn else _PIECE, update.chunk_size
    divisors = (size for size in range(1, chunk_size + 1) if chunk_size % size == 0)
    return min(divisors, key=lambda size: abs(math.log(size / best)))


def _scan_pieces(
    q: Tensor, k: Tensor, v: Tensor, gates: list[Tensor], pieces: Blocks, state: MemoryState, update: Update
) -> tuple[Tensor, MemoryState, Tensor]:
    rule, structure, (batch, heads) = update.rule, update.network(state.weights), state.weights[0].shape[:2]

    def to_memories(x: Tensor) -> Tensor:
        """`[batch, pieces, ...]` to `[pieces, n, ...]`."""
        return x.repeat_interleave(heads, 0).transpose(0, 1)

    def flat(weights: Sequence[FastWeight]) -> list[FastWeight]:
        return [FastWeight(*map_tensors(lambda x: x.flatten(0, 1), tuple(w))) for w in weights]

    starts, ends, position = _positions(pieces, state.position, update.chunk_size)
    place = to_memories(starts)[..., None, None] + torch.arange(q.shape[2], device=q.device)[:, None]
    filled = None if known(pieces.filled.all()) else to_memories(pieces.filled)[..., None]
    if filled is not None:
        q, k = (torch.where(filled, x, stepping.filler(x)) for x in (q, k))
        v = torch.where(filled, v, -stepping.filler(v))
    before, token_gates = stepping.unpack(state, update), stepping.step_gates(rule, place, gates)
    unrolled = unroll(update, len(before[0].state), token_gates, filled)
    restarts = None if pieces.restarts is None else to_memories(pieces.restarts)
    fresh = [] if restarts is None else flat(stepping.unpack(stepping.fresh(state, update), update))

    def each_piece(table: Coefficients | None) -> Sequence[Coefficients | None]:
        return [None] * len(q) if table is None else table.cut(Tensor.unbind)

    weights, begun, written, surprises = flat(before), [], [], []
    tables = zip(*map(each_piece, (unrolled.at, *unrolled.end)), strict=True)
    each = zip(k, v, stepping.split_gates(token_gates, Tensor.unbind), tables, to_memories(ends), strict=True)
    for i, (keys, values, piece_gates, (at, *ending), ends_chunk) in enumerate(each):
        if restarts is not None and not known(~restarts[i].any()):
            weights = stepping.choose_weights(restarts[i], fresh, weights)
        if at is None:
            anchors, adjust = [w.anchor for w in weights], partial(rule.error, gates=piece_gates)
            found = backpropagate(keys, values, Constant(anchors, keys.shape[1]), anchors, adjust, update)
        else:
            found = chaining.gradients(keys, values, weights, at, piece_gates, update)
        begun.append(weights)
        written.append(found.writes(structure))
        surprises.append(found.loss)
        weights = [
            _advance(w, own, ending) if fast else w
            for w, own, fast in zip(weights, written[-1], structure.fast, strict=True)
        ]
        weights = stepping.end_chunks(ends_chunk, weights, update)

    last = [FastWeight(*map_tensors(lambda x: x.unflatten(0, (batch, heads)), tuple(w))) for w in weights]
    state = stepping.pack(last, before, replace(state, position=position), update)
    return _read(q, unrolled.values, begun, written, structure), state, torch.stack(surprises)


def _positions(pieces: Blocks, position: Tensor, chunk_size: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each piece's place in its chunk and whether it ends one, `[batch, pieces]`, and the last position."""
    starts, ends = [], []
    for i, count in enumerate(pieces.filled.sum(2).unbind(1)):
        starts.append(position if pieces.restarts is None else position * ~pieces.restarts[:, i])
        position = (starts[-1] + count) % chunk_size
        ends.append((position == 0) & (count > 0))
    return torch.stack(starts, 1), torch.stack(ends, 1), position


def _advance(w: FastWeight, writes: Sequence[Write], ending: Sequence[Coefficients | None]) -> FastWeight:
    """A parameter after a piece."""
    terms = terms_of(w)

    def evaluate(of_terms: dict[int, Tensor], of_gradients: Tensor) -> Tensor:
        result = None
        for left, right in writes:
            if left is None:
                result = add_product(result, of_gradients, right)
            elif left.shape[-1] < right.shape[-1]:
                result = add_product(result, left.mT * of_gradients, right)
            else:
                result = add_product(result, left.mT, right * of_gradients.mT)
        for term, coefficient in of_terms.items():
            result = add_scaled(result, terms[term], coefficient)
        assert result is not None
        return result

    before = changing(w)
    value, momentum, *state = (x if e is None else evaluate(*e) for x, e in zip(before, ending, strict=True))
    return w.replace(value=value, momentum=momentum, state=tuple(state))


def _read(
    q: Tensor,
    at: Coefficients,
    begun: Sequence[Sequence[FastWeight]],
    written: Sequence[Sequence[Sequence[Write]]],
    structure: Structure,
) -> Tensor:
    """M(q) for `[pieces, n, t, size]`, with the weights after each token's own write."""

    def join(tensors: Sequence[Any]) -> Any:
        return tensors[0] if len(tensors) == 1 or tensors[0] is None else torch.cat(list(tensors))

    (at,) = at.cut(lambda x: [x.flatten(0, 1)])
    terms, writes = [], []
    for fast, weights, own in zip(
        structure.fast, zip(*begun, strict=True), zip(*written, strict=True), strict=True
    ):
        terms.append({t: join([terms_of(w)[t] for w in weights]) for t in (at.of_terms if fast else [VALUE])})
        writes.append([Write(*map(join, zip(*use, strict=True))) for use in zip(*own, strict=True)])
    return structure.run(q.flatten(0, 1), TokenWeights(terms, writes, at, structure.fast)).unflatten(
        0, q.shape[:2]
    )
