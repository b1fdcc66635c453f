"""The backward kernel. It takes each piece in the chunked form, from the state that the piece started with.

The recurrence would need every token's weights again. With x_j a layer's input, δ_j the error at its output,
W and S from the piece's start, and D = W − R:

    W_t = R + b_t D + c_t S + Σ_j weights[t, j] x_jᵀδ_j
    S_t =             m_t S + Σ_j momentum[t, j] x_jᵀδ_j

Row t of a table is for the state after t tokens. b and c are stored as two more columns of `weights`, and m
as one of `momentum`. Each row then follows from the last by the memory's own recurrence.

Momentum soon fades. Once m_n is below rounding, D and S only decay together, and later tokens need a product
with one matrix in place of two: b_t D + c_t S = e_t E, where E = b_n D + c_n S. e is a third such column.

A name that starts with d is a gradient. The *miss* is M(k) − v, before the rule "delta" scales it.
"""

from typing import Any, NamedTuple

import numpy as np

from fastweights.ops.cpu import matrices, pieces, vectors
from fastweights.ops.cpu.elementwise import activate, add, clear, copy, dot, scale, times_slope
from fastweights.ops.cpu.launch import Kernel
from fastweights.ops.cpu.pieces import Gates, Layer, Memories, Memory, Options, Piece, Rows
from fastweights.ops.cpu.plans import GIVEN_ANCHOR, PIECE, gather, heads_among, rows_among, scatter
from fastweights.ops.cpu.vectors import LANES, Array, every, inlined_early, jit, load, spread, store, total
from fastweights.ops.network import Tokens

_OF_S, _OF_D, _OF_E = PIECE, PIECE + 1, PIECE + 2
_BEFORE, _AFTER = 0, 1  # what to add to a token's index to find its row


class Tables(NamedTuple):
    weights: Array  # [PIECE + 1, PIECE + LANES]
    momentum: Array
    dweights: Array
    dmomentum: Array
    scores: Array  # [PIECE, PIECE]: h_t·x_j
    weighted: Array  # the same, times `weights`
    dscores: Array


class Work(NamedTuple):
    """One layer's buffers. A name that ends in T is a transposed copy."""

    d: Rows
    xT: Array
    deltaT: Array
    RT: Array
    DT: Array
    ST: Array
    ET: Array
    spareT: Array
    D: Array
    dE: Array
    inputs: Array  # spare, [PIECE, in]
    outputs: Array  # spare, [PIECE, out]


class Span(NamedTuple):
    """What a piece's gates and options leave to be computed. The first three are multiples of `LANES`."""

    rows: int
    faded: int  # n: tokens from here on take E in place of D and S. At 0, S has no part in any read.
    remembered: int  # the last S holds nothing of the tokens before this
    to_initial: bool


class Gradients(NamedTuple):
    """One thread's buffers for the backward pass."""

    piece: Piece
    lower: Work
    upper: Work
    tables: Tables
    dk: Array  # the first layer's d.x
    dq: Array  # the first layer's d.h
    dgates: Gates


def make_gradients(new: Any, size: int, hidden: int, out: int) -> Gradients:
    def work(inputs: int, outputs: int) -> Work:
        shapes = [(inputs, PIECE), (outputs, PIECE), *[(outputs, inputs)] * 5, *[(inputs, outputs)] * 2]
        shapes += [(PIECE, inputs), (PIECE, outputs)]
        return Work(pieces.make_rows(new, inputs, outputs), *(new(*shape) for shape in shapes))

    lower, upper = work(size if hidden else 0, hidden), work(hidden or size, out)
    tables = Tables(*new(4, PIECE + 1, PIECE + LANES), *new(3, PIECE, PIECE))
    piece, first = pieces.make_piece(new, size, hidden, out), lower.d if hidden else upper.d
    return Gradients(piece, lower, upper, tables, first.x, first.h, Gates(*new(3, PIECE)))


@Kernel
def backward(
    first: int,
    stop: int,
    buffers: Gradients,
    memories: Memories,
    dmemories: Memories,
    tokens: Tokens,
    dy: Array,
    dtokens: Tokens,
) -> None:
    """Fills `dtokens`, and turns the last state's gradients into the first one's, in place."""
    for row in rows_among(first, stop, dy.shape[2]):
        for p in range(memories.plan.counts[row] - 1, -1, -1):
            for head in heads_among(first, stop, dy.shape[2], row):
                memory, d = (
                    pieces.one_memory(memories, row, head, p),
                    pieces.one_memory(dmemories, row, head, p),
                )
                times = memory.cut.times
                pieces.gather_tokens(buffers.piece, tokens, row, head, times)
                gather(buffers.upper.d.y, dy[row], times, head)
                take_piece_backward(buffers, as_it_started(memory), d)
                begin_piece_backward(d)
                scatter(dtokens.q[row], buffers.dq, times, head)
                scatter(dtokens.k[row], buffers.dk, times, head)
                scatter(dtokens.v[row], buffers.upper.d.delta, times, head)
                for t, time in enumerate(times):
                    dtokens.lr[row, time, head] = buffers.dgates.rate[t]
                    dtokens.log_momentum[row, time, head] = buffers.dgates.momentum[t]
                    dtokens.log_retention[row, time, head] = buffers.dgates.retention[t]


@jit
def as_it_started(memory: Memory) -> Memory:
    """With the state that its piece started from."""
    cut, options, lower, upper, kept = memory
    lower = _from_kept(lower, kept.lower, cut.number, cut.anchor)
    return Memory(cut, options, lower, _from_kept(upper, kept.upper, cut.number, cut.anchor), kept)


@jit
def _from_kept(given: Layer, kept: Array, p: int, anchor: int) -> Layer:
    anchor_matrix = given.anchor if anchor == GIVEN_ANCHOR else kept[anchor, 0]
    return Layer(kept[p, 0], kept[p, 1], anchor_matrix, given.initial)


@jit
def begin_piece_backward(d: Memory) -> None:
    if d.cut.restarts:
        for layer in (d.lower, d.upper):
            _move(layer.W, layer.anchor)
            _move(layer.initial, layer.W)
            clear(layer.S)


@jit
def _move(doriginal: Array, dcopy: Array) -> None:
    """For a matrix that was overwritten with a copy of another."""
    add(doriginal, dcopy, 1.0)
    clear(dcopy)


@inlined_early
def take_piece_backward(buffers: Gradients, memory: Memory, d: Memory) -> None:
    """Takes the state's gradients `d` back over a piece, and fills dq, dk, dgates, and dv in `upper.d.delta`.

    The buffers must hold the piece's queries, keys and gates, and in `upper.d.y` the reads' gradient.
    """
    piece, below, above, tables = buffers.piece, buffers.lower, buffers.upper, buffers.tables
    (cut, options, lower, upper, kept), size = memory, len(memory.cut.times)
    rows = vectors.round_up(size)
    if cut.closes:
        _move(d.lower.W, d.lower.anchor)
        _move(d.upper.W, d.upper.anchor)

    copy(piece.upper.delta, kept.errors[cut.first : cut.first + size])
    clear(piece.upper.delta[size:rows])
    pieces.find_last_inputs(piece, lower.anchor, size, options)
    if options.deep:
        pieces.find_hidden_errors(piece, upper.anchor, size, options.hidden_rate)
    if options.deep and options.reads:
        copy(piece.lower.y, kept.hidden[cut.first : cut.first + size])
        clear(piece.lower.y[size:rows])
        activate(piece.upper.h, piece.lower.y[:rows])
    span = _unroll(tables, piece.gates, size, options.to_initial)

    _ending_backward(above, piece.upper, upper, d.upper, tables, size, span)
    if options.reads:
        _query_backward(above, piece.upper, d.upper, tables, span)
    if options.deep:
        _ending_backward(below, piece.lower, lower, d.lower, tables, size, span)
        if options.reads:
            times_slope(below.d.y, above.d.h, piece.lower.y[:rows])
            _query_backward(below, piece.lower, d.lower, tables, span)
            add(below.d.h, above.d.y[:rows], 1.0)
        _hidden_errors_backward(buffers, upper.anchor, d.upper.anchor, rows, options.hidden_rate)

    # For δ = scale × miss. δ's gradient turns into the miss's, in place.
    dmiss = above.d.delta[:rows]
    if options.delta:
        _delta_backward(buffers, d.upper, size, span, options)
    if options.less_anchor or (options.squared and not options.delta):  # The miss holds x × anchor.
        product_backward(above.d.x, d.upper.anchor, dmiss, piece.upper.x, upper.anchor, above.spareT)
    _finish(above, upper, d.upper, tables, span)
    if options.deep:
        dz = below.outputs[:rows]
        for at in every(dz):
            store(dz, at, load(dz, at) + load(above.d.x, at) * load(piece.slope, at))
        product_backward(below.d.x, d.lower.anchor, dz, piece.k, lower.anchor, below.spareT)
        if options.squared:
            add(below.d.x, dmiss, 1.0)
        _finish(below, lower, d.lower, tables, span)
    scale(dmiss, dmiss, -1.0)  # dv = −d(M(k) − v)
    _unroll_backward(tables, piece.gates, buffers.dgates, size)


@jit
def product_backward(dx: Array, dW: Array, dy: Array, x: Array, W: Array, spareT: Array) -> None:
    """For y = xW, in the rows that `dy` has. It adds to `dx` and `dW`."""
    matrices.transpose(spareT, W, len(W))
    matrices.add_product(dx, dy, spareT, len(dy))
    matrices.add_outer_products(dW, x, dy, len(dy))


@jit
def _unroll(tables: Tables, gates: Gates, size: int, to_initial: bool) -> Span:
    """Fills the tables, and clears their gradients."""
    weights, momentum, rows = tables.weights, tables.momentum, vectors.round_up(size)
    for table in (momentum[:1], weights[:1], weights[size + 1 : rows + 1]):
        clear(table)
    clear(tables.dweights[: rows + 1])
    clear(tables.dmomentum[: rows + 1])
    momentum[0, _OF_S] = weights[0, _OF_D] = 1
    rounding, faded = np.finfo(weights.dtype).eps, 0 if gates.momentum[0] == 0 else rows
    for t in range(size):
        if t < faded and t % LANES == 0 and momentum[t, _OF_S] < rounding:
            faded, weights[t, _OF_E] = t, 1
        eta, beta = spread(gates.momentum, t), spread(gates.retention, t)
        for j in range(0, weights.shape[1], LANES):
            S = eta * load(momentum, t, j)
            store(momentum, t + 1, j, S)
            store(weights, t + 1, j, beta * load(weights, t, j) + S)
        momentum[t + 1, t] = weights[t + 1, t] = -gates.rate[t]

    oldest, share = size, 1.0
    while oldest and not share < rounding:
        oldest -= 1
        share *= gates.momentum[oldest]
    return Span(rows, faded, oldest // LANES * LANES, to_initial)


@jit
def _unroll_backward(tables: Tables, gates: Gates, dgates: Gates, size: int) -> None:
    weights, momentum, dweights, dmomentum = tables[:4]
    for t in range(size - 1, -1, -1):
        eta, beta = spread(gates.momentum, t), spread(gates.retention, t)
        dgates.rate[t] = -(dweights[t + 1, t] + dmomentum[t + 1, t])
        deta = dbeta = vectors.zeros(weights)
        for j in range(0, weights.shape[1], LANES):
            dW = load(dweights, t + 1, j)
            dS = load(dmomentum, t + 1, j) + dW
            deta += dS * load(momentum, t, j)
            dbeta += dW * load(weights, t, j)
            store(dmomentum, t, j, eta * dS)
            store(dweights, t, j, load(dweights, t, j) + beta * dW)
        dgates.momentum[t], dgates.retention[t] = total(eta * deta), total(beta * dbeta)


@jit
def _ending_backward(
    work: Work, rows: Rows, layer: Layer, d: Layer, tables: Tables, size: int, span: Span
) -> None:
    """Starts the layer's gradients from those of its W and S at the piece's end, and makes its transposes.

    From here until `_finish`, `d.W` is the gradient of D.
    """
    count, inputs = span.rows, len(layer.W)
    weights, momentum = tables.weights[size], tables.momentum[size]
    dweights, dmomentum = tables.dweights[size], tables.dmomentum[size]
    for gradient in (work.d.x, work.d.delta, work.d.h):
        clear(gradient[:count])
    _outer_products_backward(work, rows, d.W, weights, dweights, 0, count)
    _outer_products_backward(work, rows, d.S, momentum, dmomentum, span.remembered, count)

    b, c, m = spread(weights, _OF_D), spread(weights, _OF_S), spread(momentum, _OF_S)
    db = dc = dm = vectors.zeros(weights)
    for at in every(layer.W):
        D, S, dW, dS = load(layer.W, at), load(layer.S, at), load(d.W, at), load(d.S, at)
        if span.to_initial:
            D -= load(layer.initial, at)
            store(d.initial, at, load(d.initial, at) + dW)
        db += D * dW
        dc += S * dW
        dm += S * dS
        store(work.D, at, D)
        store(d.W, at, b * dW)
        store(d.S, at, c * dW + m * dS)
    dweights[_OF_D] += total(db)
    dweights[_OF_S] += total(dc)
    dmomentum[_OF_S] += total(dm)

    matrices.transpose(work.DT, work.D, inputs)
    matrices.transpose(work.xT, rows.x, count)
    matrices.transpose(work.deltaT, rows.delta, count)
    if span.to_initial:
        matrices.transpose(work.RT, layer.initial, inputs)
    if span.faded:
        matrices.transpose(work.ST, layer.S, inputs)
    if 0 < span.faded < count:
        scale(work.ET, work.DT, tables.weights[span.faded, _OF_D])
        add(work.ET, work.ST, tables.weights[span.faded, _OF_S])
        clear(work.dE)


@jit
def _outer_products_backward(
    work: Work, rows: Rows, dtotal: Array, shares: Array, dshares: Array, first: int, stop: int
) -> None:
    """For total = Σ_j shares[j] x_jᵀδ_j, over the tokens from `first` up to `stop`."""
    through = work.outputs
    matrices.multiply(through[first:], rows.x[first:], dtotal, stop - first)
    for t in range(first, stop):
        dshares[t] += _share_backward(work.d.delta, through, rows.delta, t, shares[t])
    matrices.transpose(work.spareT, dtotal, len(dtotal))
    matrices.add_product(work.d.x[first:], through[first:], work.spareT, stop - first)


@vectors.inlined
def _share_backward(dx: Array, through: Array, x: Array, t: int, share: float) -> float:
    """For share × x[t], whose gradient in `through[t]` it then replaces. Returns the share's gradient."""
    dshare = vectors.zeros(x)
    for j in range(0, x.shape[1], LANES):
        dshare += load(through, t, j) * load(x, t, j)
        store(dx, t, j, load(dx, t, j) + share * load(through, t, j))
        store(through, t, j, share * load(x, t, j))
    return total(dshare)


@jit
def _query_backward(work: Work, rows: Rows, d: Layer, tables: Tables, span: Span) -> None:
    """For y_t = h_t W_t."""
    _weigh(tables, rows.h, work.xT, span.rows, _AFTER)
    matrices.add_transposed_triangular_product(work.d.delta, tables.weighted, work.d.y, span.rows)
    _read_backward(work, rows.x, rows.h, work.d.h, work.d.y, d, tables, span, _AFTER)


@jit
def _weigh(tables: Tables, h: Array, xT: Array, count: int, when: int) -> None:
    """How much of each δ_j is in h_t's read."""
    matrices.multiply_to_diagonal(tables.scores, h, xT, count)
    for t in range(count):
        for j in range(0, t + 1, LANES):
            store(tables.weighted, t, j, load(tables.scores, t, j) * load(tables.weights, t + when, j))


@jit
def _read_backward(
    work: Work, x: Array, h: Array, dh: Array, dy: Array, d: Layer, tables: Tables, span: Span, when: int
) -> None:
    """All gradients but δ's of a read with h, before or after each token's write. `_weigh` goes first."""
    dscores, weights, dweights, count = (
        tables.dscores,
        tables.weights[when:],
        tables.dweights[when:],
        span.rows,
    )
    matrices.multiply_to_diagonal(dscores, dy, work.deltaT, count)
    for t in range(count):
        for j in range(0, t + 1, LANES):
            dweighted = load(dscores, t, j)
            store(dweights, t, j, load(dweights, t, j) + dweighted * load(tables.scores, t, j))
            store(dscores, t, j, dweighted * load(weights, t, j))
    matrices.add_triangular_product(dh, dscores, x, count)
    matrices.add_transposed_triangular_product(work.d.x, dscores, h, count)

    if span.to_initial:
        matrices.add_product(dh, dy, work.RT, count)
        matrices.add_outer_products(d.initial, h, dy, count)
    both, through = span.faded or count, work.inputs
    for column, flipped, dmatrix, first, stop in (
        (_OF_D, work.DT, d.W, 0, both),
        (_OF_S, work.ST, d.S, 0, span.faded),
        (_OF_E, work.ET, work.dE, both, count),
    ):
        if first < stop:
            matrices.multiply(through[first:], dy[first:], flipped, stop - first)
            for t in range(first, stop):
                dweights[t, column] += _share_backward(dh, through, h, t, weights[t, column])
            matrices.add_outer_products(dmatrix, through[first:], dy[first:], stop - first)


@jit
def _hidden_errors_backward(
    buffers: Gradients, anchor: Array, danchor: Array, count: int, rate: float
) -> None:
    """For δ = rate × back ∘ SiLU′(z). It leaves this part of z's gradient in `lower.outputs`."""
    piece, dback, dz = buffers.piece, buffers.lower.d.delta, buffers.lower.outputs
    for at in every(dz[:count]):
        ddelta = rate * load(dback, at)
        store(dback, at, ddelta * load(piece.slope, at))
        store(dz, at, ddelta * load(piece.bend, at) * load(piece.back, at))
    matrices.add_product(buffers.upper.d.delta, dback, anchor, count)
    matrices.add_outer_products(danchor, dback, piece.upper.delta, count)


@inlined_early
def _delta_backward(buffers: Gradients, d: Layer, size: int, span: Span, options: Options) -> None:
    work, rows, tables, scales = buffers.upper, buffers.piece.upper, buffers.tables, buffers.piece.scales
    x, dx, dmiss = rows.x, work.d.x, work.d.delta
    if options.squared:
        _weigh(tables, x, work.xT, span.rows, _BEFORE)
    # Each miss read the errors before it: those of its own band one by one, and the earlier in a product.
    for first in range(span.rows - LANES, -1, -LANES):
        stop = min(first + LANES, size)
        for t in range(stop - 1, first - 1, -1):
            for j in range(0, dmiss.shape[1], LANES):
                derror = load(dmiss, t, j)
                for later in range(stop - 1 if options.squared else t, t, -1):
                    derror += spread(tables.weighted, later, t) * load(dmiss, later, j)
                store(dmiss, t, j, spread(scales, t) * derror)
            if scales[t] < 1:  # It is 1 / ‖x‖².
                add(dx[t], x[t], -2 * dot(dmiss[t], rows.delta[t]))
        if options.squared:
            matrices.add_outer_products(dmiss[:first], tables.weighted[first:], dmiss[first:], LANES)
    if options.squared:
        _read_backward(work, x, x, dx, dmiss, d, tables, span, _BEFORE)


@jit
def _finish(work: Work, layer: Layer, d: Layer, tables: Tables, span: Span) -> None:
    """For E = b_n D + c_n S, and D = W − R."""
    if 0 < span.faded < span.rows:
        for column, matrix, dmatrix in ((_OF_D, work.D, d.W), (_OF_S, layer.S, d.S)):
            tables.dweights[span.faded, column] += dot(matrix, work.dE)
            add(dmatrix, work.dE, tables.weights[span.faded, column])
    if span.to_initial:
        add(d.initial, d.W, -1.0)
