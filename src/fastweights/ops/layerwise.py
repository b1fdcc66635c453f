"""The chunked form for users' parts: any objective, any linear rule, and a network of linear layers.

A token's gradient for a matrix is an outer product xᵀδ, of the layer's input and the error at its output.
With `unrolling`'s coefficients, a query's product with its own token's weights is then

    h_t W_t = a_t (h_t W_0) + b_t (h_t S_0) + … + Σ_j A[t,j] (h_t·x_j) δ_j

so no token's matrix is ever made. A bias or a scale is small, and is made for every token.

The tokens go in pieces that divide a chunk, so a large chunk costs no more than a small one. Only the writes
go a piece at a time; all reads run at once. Autograd differentiates all of it. Below, n is batch × heads.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fastweights.ops import stepping
from fastweights.ops.layout import Blocks, known, zero_padding
from fastweights.ops.network import Tokens, Update, error_and_loss
from fastweights.ops.rules import FastWeight, StepGates
from fastweights.ops.state import MemoryState, map_tensors
from fastweights.ops.structure import Structure
from fastweights.ops.unrolling import VALUE, Sum, changing, terms_of, unroll

_PIECE = 64


class Write(NamedTuple):
    """Each token's gradient for one use of a parameter, as leftᵀ right. Both are `[n, t, size]`."""

    left: Tensor | None  # None for a vector, whose gradient is `right`
    right: Tensor


class Ending(NamedTuple):
    """A `Sum` at the end of one piece, taken apart."""

    of_terms: dict[int, Tensor]  # [n, 1, 1] for each starting tensor that counts
    of_gradients: Tensor  # [n, t, 1]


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
    size = _piece_size(update.chunk_size)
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


def _piece_size(chunk_size: int) -> int:
    divisors = (size for size in range(1, chunk_size + 1) if chunk_size % size == 0)
    return min(divisors, key=lambda size: abs(math.log(size / _PIECE)))


def _scan_pieces(
    q: Tensor, k: Tensor, v: Tensor, gates: list[Tensor], pieces: Blocks, state: MemoryState, update: Update
) -> tuple[Tensor, MemoryState, Tensor]:
    rule, structure, (batch, heads) = update.rule, update.network(state.weights), state.weights[0].shape[:2]

    def to_memories(x: Tensor) -> Tensor:
        """`[batch, pieces, ...]` to `[pieces, n, ...]`."""
        return x.repeat_interleave(heads, 0).transpose(0, 1)

    def unpack(state: MemoryState) -> list[FastWeight]:
        weights = stepping.unpack(state, update)
        return [FastWeight(*map_tensors(lambda x: x.flatten(0, 1), tuple(w))) for w in weights]

    starts, ends, position = _positions(pieces, state.position, update.chunk_size)
    place = to_memories(starts)[..., None, None] + torch.arange(q.shape[2], device=q.device)[:, None]
    filled = None if known(pieces.filled.all()) else to_memories(pieces.filled)[..., None]
    if filled is not None:
        q, k = (torch.where(filled, x, stepping.filler(x)) for x in (q, k))
        v = torch.where(filled, v, -stepping.filler(v))
    weights, token_gates = unpack(state), stepping.step_gates(rule, place, gates)
    unrolled = unroll(update, len(weights[0].state), token_gates, filled)
    restarts = None if pieces.restarts is None else to_memories(pieces.restarts)
    fresh = [] if restarts is None else unpack(stepping.fresh(state, update))

    begun, written, surprises = [], [], []
    endings = zip(*(_endings(end, *q.shape[::2]) for end in unrolled.end), strict=True)
    by_piece = stepping.split_gates(token_gates, Tensor.unbind)
    each = zip(k.unbind(), v.unbind(), by_piece, endings, to_memories(ends), strict=True)
    for i, (keys, values, piece_gates, ending, ends_chunk) in enumerate(each):
        if restarts is not None and not known(~restarts[i].any()):
            weights = [stepping.choose_weights(restarts[i], *w) for w in zip(fresh, weights, strict=True)]
        writes, surprise = _writes(keys, values, [w.anchor for w in weights], piece_gates, structure, update)
        begun.append(weights)
        written.append(writes)
        surprises.append(surprise)
        weights = [
            _finish(_advance(w, own, ending), ends_chunk, update) if fast else w
            for w, own, fast in zip(weights, writes, structure.fast, strict=True)
        ]

    reading = _TokenWeights(begun, written, unrolled.values, structure.fast)
    y = structure.run(q.flatten(0, 1), reading).unflatten(0, q.shape[:2])
    last = [FastWeight(*map_tensors(lambda x: x.unflatten(0, (batch, heads)), tuple(w))) for w in weights]
    return y, stepping.pack(last, state, update, position), torch.stack(surprises)


def _positions(pieces: Blocks, position: Tensor, chunk_size: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each piece's place in its chunk and whether it ends one, `[batch, pieces]`, and the last position."""
    starts, ends = [], []
    for i, count in enumerate(pieces.filled.sum(2).unbind(1)):
        starts.append(position if pieces.restarts is None else position * ~pieces.restarts[:, i])
        position = (starts[-1] + count) % chunk_size
        ends.append((position == 0) & (count > 0))
    return torch.stack(starts, 1), torch.stack(ends, 1), position


def _endings(total: Sum | None, pieces: int, tokens: int) -> list[Ending | None]:
    if total is None:
        return [None] * pieces
    of_terms, of_gradients = _split(total.coefficients, tokens)
    each = {term: of_terms[term].unbind() for term in sorted(total.terms)}
    return [
        Ending({term: each[term][i] for term in each}, column)
        for i, column in enumerate(of_gradients.mT.unbind())
    ]


class _Tapped:
    """`Parameters` at the anchor, with a zero added to each product and vector. Its gradient is δ."""

    def __init__(
        self, anchors: Sequence[Tensor], outputs: Sequence[Tensor], vectors: dict[int, Tensor]
    ) -> None:
        self.anchors, self.outputs, self.vectors = anchors, outputs, vectors
        self.inputs: list[Tensor] = []

    def product(self, x: Tensor, index: int, transposed: bool) -> Tensor:
        W, zero = self.anchors[index], self.outputs[len(self.inputs)]
        self.inputs.append(x)
        return torch.baddbmm(zero, x, W.mT if transposed else W)

    def vector(self, index: int) -> Tensor:
        return self.anchors[index] + self.vectors[index]


def _writes(
    k: Tensor, v: Tensor, anchors: Sequence[Tensor], gates: StepGates, structure: Structure, update: Update
) -> tuple[list[list[Write]], Tensor]:
    """Each parameter's writes from one piece's pairs `[n, t, size]`, and their losses."""

    def zeros(size: int) -> Tensor:
        return k.new_zeros(()).expand(*k.shape[:2], size)

    def predict(outputs: list[Tensor], vectors: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        tapped = _Tapped(anchors, outputs, dict(zip(structure.vectors, vectors, strict=True)))
        return structure.run(k, tapped), tapped.inputs

    outputs = [
        zeros(anchors[index].shape[1 if transposed else 2]) for index, transposed in structure.products
    ]
    vectors = [zeros(anchors[index].shape[2]) for index in structure.vectors]
    prediction, pull_back, *inputs = torch.func.vjp(predict, outputs, vectors, has_aux=True)
    error, loss = error_and_loss(update.objective, prediction, v)
    deltas, vector_gradients = pull_back(update.rule.error(error, gates))

    writes: list[list[Write]] = [[] for _ in anchors]
    for (index, transposed), x, delta in zip(structure.products, inputs[0], deltas, strict=True):
        writes[index].append(Write(delta, x) if transposed else Write(x, delta))
    for index, gradient in zip(structure.vectors, vector_gradients, strict=True):
        writes[index].append(Write(None, gradient))
    return writes, loss


def _advance(w: FastWeight, writes: Sequence[Write], ending: Sequence[Ending | None]) -> FastWeight:
    """A parameter after a piece."""
    terms = terms_of(w)

    def evaluate(of_terms: dict[int, Tensor], of_gradients: Tensor) -> Tensor:
        result = _weighted_sum([(coefficient, terms[i]) for i, coefficient in of_terms.items()], w.value)
        for left, right in writes:
            if left is None:
                result.baddbmm_(of_gradients.mT, right)
            elif left.shape[-1] < right.shape[-1]:
                result.baddbmm_((left * of_gradients).mT, right)
            else:
                result.baddbmm_(left.mT, right * of_gradients)
        return result

    before = changing(w)
    value, momentum, *state = (x if e is None else evaluate(*e) for x, e in zip(before, ending, strict=True))
    return w.replace(value=value, momentum=momentum, state=tuple(state))


def _split(coefficients: Tensor, tokens: int) -> tuple[list[Tensor], Tensor]:
    """A `Sum`'s coefficient for each starting tensor, and those of the gradients."""
    *of_terms, of_gradients = coefficients.split([*[1] * (coefficients.shape[-1] - tokens), tokens], -1)
    return of_terms, of_gradients


def _weighted_sum(pairs: Sequence[tuple[Tensor, Tensor]], like: Tensor) -> Tensor:
    if not pairs:
        return torch.zeros_like(like)
    total = pairs[0][0] * pairs[0][1]
    for coefficient, x in pairs[1:]:
        total.addcmul_(coefficient, x)
    return total


def _finish(w: FastWeight, ends_chunk: Tensor, update: Update) -> FastWeight:
    if known(~ends_chunk.any()):
        return w
    ended = stepping.end_chunk(update.rule, w)
    return ended if known(ends_chunk.all()) else stepping.choose_weights(ends_chunk, ended, w)


class _TokenWeights:
    """`Parameters` that give each token the weights after its own write. Its memories are `pieces × n`."""

    def __init__(
        self,
        begun: Sequence[Sequence[FastWeight]],
        written: Sequence[Sequence[Sequence[Write]]],
        values: Sum,
        fast: Sequence[bool],
    ) -> None:
        self.begun, self.written, self.fast, self.terms = begun, written, fast, sorted(values.terms)
        coefficients, self.tokens = values.coefficients.flatten(0, 1), values.coefficients.shape[2]
        self.of_terms, self.of_gradients = _split(coefficients, self.tokens)

    def product(self, x: Tensor, index: int, transposed: bool) -> Tensor:
        def start(term: int) -> Tensor:
            return self._term(index, term).mT if transposed else self._term(index, term)

        if not self.fast[index]:
            return torch.bmm(x, start(VALUE))
        # On a CPU, a pass over memory costs as much as a product. So add in place, and scale the narrow side.
        y = x.new_zeros(*x.shape[:2], self.begun[0][index].value.shape[1 if transposed else 2])
        for left, right in self._writes(index):
            assert left is not None
            inputs, errors = (right, left) if transposed else (left, right)
            y.baddbmm_(torch.bmm(x, inputs.mT) * self.of_gradients, errors)
        for term in self.terms:
            if x.shape[-1] <= y.shape[-1]:
                y.baddbmm_(x * self.of_terms[term], start(term))
            else:
                y.addcmul_(torch.bmm(x, start(term)), self.of_terms[term])
        return y

    def vector(self, index: int) -> Tensor:
        start = self._term(index, VALUE).expand(-1, self.tokens, -1)
        if not self.fast[index]:
            return start
        total = _weighted_sum([(self.of_terms[term], self._term(index, term)) for term in self.terms], start)
        return torch.baddbmm(total, self.of_gradients, self._writes(index)[0].right)

    def _term(self, index: int, term: int) -> Tensor:
        return torch.cat([terms_of(weights[index])[term] for weights in self.begun])

    def _writes(self, index: int) -> list[Write]:
        """A parameter's writes, in all pieces at once."""
        joined = []
        for use in zip(*(writes[index] for writes in self.written), strict=True):
            lefts = [write.left for write in use if write.left is not None]
            joined.append(
                Write(torch.cat(lefts) if lefts else None, torch.cat([write.right for write in use]))
            )
        return joined
