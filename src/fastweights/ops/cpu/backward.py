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

from typing import NamedTuple

import numpy as np

from fastweights.ops.cpu.launch import flush_subnormals, restore_subnormals
from fastweights.ops.cpu.matrices import (
    add,
    add_outer_products,
    add_product,
    add_transposed_triangular_product,
    add_triangular_product,
    clear,
    copy,
    multiply,
    multiply_to_diagonal,
    row_dot,
    scale,
    transpose,
)
from fastweights.ops.cpu.pieces import (
    ANCHOR,
    CLOSES,
    FIRST,
    GIVEN_ANCHOR,
    MOMENTUM,
    PIECE,
    RATE,
    RESTARTS,
    RETENTION,
    SCALE,
    SIZE,
    Layer,
    Memories,
    Options,
    Piece,
    Rows,
    Streams,
    activate,
    find_hidden_errors,
    find_last_inputs,
    gather,
    gather_tokens,
    heads_among,
    one_memory,
    rows_among,
    scatter,
    times_of,
)
from fastweights.ops.cpu.vectors import (
    LANES,
    Array,
    inlined_early,
    jit,
    load,
    round_up,
    silu,
    spread,
    store,
    total,
    zeros,
)

_OF_S, _OF_D, _OF_E = PIECE, PIECE + 1, PIECE + 2
TABLE_SHAPE = PIECE + 1, PIECE + LANES
_BEFORE, _AFTER = 0, 1  # what to add to a token's index to find its row


class Tables(NamedTuple):
    weights: Array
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
    dgates: Array  # of the rate, and of the logs of the other two


def backward(
    first: int,
    stop: int,
    buffers: Gradients,
    memories: Memories,
    dstate: tuple[Layer, Layer],
    tokens: Streams,
    dy: Array,
    dtokens: Streams,
) -> None:
    """Fills `dtokens`, and turns the last state's gradients into the first one's, in place."""
    mode, heads, dgates = flush_subnormals(), dy.shape[2], buffers.dgates
    for row in rows_among(first, stop, heads):
        for p in range(memories.plan.counts[row] - 1, -1, -1):
            times = times_of(memories.plan, row, p)
            for head in heads_among(first, stop, heads, row):
                gather_tokens(buffers.piece, tokens, row, head, times)
                gather(buffers.upper.d.y, dy[row], times, head)
                take_piece_backward(buffers, memories, dstate, row, head, p)
                begin_piece_backward(memories, dstate, row, head, p)
                scatter(dtokens.q[row], buffers.dq, times, head)
                scatter(dtokens.k[row], buffers.dk, times, head)
                scatter(dtokens.v[row], buffers.upper.d.delta, times, head)
                for t in range(len(times)):
                    dtokens.lr[row, times[t], head] = dgates[RATE, t]
                    dtokens.log_momentum[row, times[t], head] = dgates[MOMENTUM, t]
                    dtokens.log_retention[row, times[t], head] = dgates[RETENTION, t]
    restore_subnormals(mode)


@inlined_early
def take_piece_backward(
    buffers: Gradients, memories: Memories, dstate: tuple[Layer, Layer], row: int, head: int, p: int
) -> None:
    """Takes one memory's `dstate` back over piece p, and fills dq, dk, dgates, and dv in `upper.d.delta`.

    The buffers must hold the piece's queries, keys and gates, and in `upper.d.y` the reads' gradient.
    """
    dlower, dupper = one_memory(dstate[0], row, head), one_memory(dstate[1], row, head)
    place, kept, piece = memories.plan.pieces[row, p], memories.kept, buffers.piece
    if place[CLOSES]:
        close_backward(dlower)
        close_backward(dupper)
    copy(piece.upper.delta, kept.errors[row, head, place[FIRST] :], place[SIZE])
    if kept.hidden.size:
        copy(piece.lower.y, kept.hidden[row, head, place[FIRST] :], place[SIZE])
    lower, upper = as_it_started(memories, row, head, p)
    write_and_read_backward(buffers, lower, upper, dlower, dupper, place[SIZE], memories.options)


@jit
def begin_piece_backward(
    memories: Memories, dstate: tuple[Layer, Layer], row: int, head: int, p: int
) -> None:
    if memories.plan.pieces[row, p, RESTARTS]:
        restart_backward(one_memory(dstate[0], row, head))
        restart_backward(one_memory(dstate[1], row, head))


@jit
def as_it_started(memories: Memories, row: int, head: int, p: int) -> tuple[Layer, Layer]:
    """One memory's two layers at piece p's start."""
    anchor, kept = memories.plan.pieces[row, p, ANCHOR], memories.kept
    return (
        _from_kept(one_memory(memories.lower, row, head), kept.lower[row, head], p, anchor),
        _from_kept(one_memory(memories.upper, row, head), kept.upper[row, head], p, anchor),
    )


@jit
def _from_kept(given: Layer, kept: Array, p: int, anchor: int) -> Layer:
    return Layer(
        kept[p, 0], kept[p, 1], given.anchor if anchor == GIVEN_ANCHOR else kept[anchor, 0], given.initial
    )


@jit
def close_backward(d: Layer) -> None:
    """At a chunk's end, W became the anchor."""
    add(d.W, d.anchor, 1.0, len(d.W))
    clear(d.anchor, 0, len(d.W))


@jit
def restart_backward(d: Layer) -> None:
    close_backward(d)
    add(d.initial, d.W, 1.0, len(d.W))
    clear(d.W, 0, len(d.W))
    clear(d.S, 0, len(d.W))


@inlined_early
def write_and_read_backward(
    buffers: Gradients, lower: Layer, upper: Layer, dlower: Layer, dupper: Layer, size: int, options: Options
) -> None:
    piece, tables, below, above = buffers.piece, buffers.tables, buffers.lower, buffers.upper
    rows = round_up(size)
    clear(piece.upper.delta, size, rows)
    find_last_inputs(piece, lower.anchor, size, options)
    if options.deep:
        find_hidden_errors(piece, upper.anchor, size, options.hidden_rate)
    if options.deep and options.reads:
        clear(piece.lower.y, size, rows)
        activate(piece.upper.h, piece.lower.y, rows)
    span = _unroll(tables, piece.gates, size, options.to_initial)

    _ending_backward(above, piece.upper, upper, dupper, tables, size, span)
    if options.reads:
        _query_backward(above, piece.upper, dupper, tables, span)
    if options.deep:
        _ending_backward(below, piece.lower, lower, dlower, tables, size, span)
        if options.reads:
            times_slope(below.d.y, above.d.h, piece.lower.y, rows)
            _query_backward(below, piece.lower, dlower, tables, span)
            add(below.d.h, above.d.y, 1.0, rows)
        _hidden_errors_backward(buffers, upper.anchor, dupper.anchor, rows, options.hidden_rate)

    _last_errors_backward(buffers, upper.anchor, dupper, size, span, options)
    _finish(above, upper, dupper, tables, span)
    if options.deep:
        dz = below.outputs
        for t in range(rows):
            for j in range(0, dz.shape[1], LANES):
                store(dz, t, j, load(dz, t, j) + load(above.d.x, t, j) * load(piece.slope, t, j))
        transpose(below.spareT, lower.anchor, len(lower.anchor))
        add_product(below.d.x, dz, below.spareT, rows)
        add_outer_products(dlower.anchor, piece.k, dz, rows)
        if options.squared:
            add(below.d.x, above.d.delta, 1.0, rows)
        _finish(below, lower, dlower, tables, span)
    scale(above.d.delta, above.d.delta, -1.0, rows)  # dv = −d(M(k) − v)
    _unroll_backward(tables, piece.gates, buffers.dgates, size)


@jit
def _unroll(tables: Tables, gates: Array, size: int, to_initial: bool) -> Span:
    """Fills the tables, and clears their gradients."""
    weights, momentum, rows = tables.weights, tables.momentum, round_up(size)
    clear(momentum, 0, 1)
    clear(weights, 0, 1)
    clear(weights, size + 1, rows + 1)
    clear(tables.dweights, 0, rows + 1)
    clear(tables.dmomentum, 0, rows + 1)
    momentum[0, _OF_S] = weights[0, _OF_D] = 1
    rounding, faded = np.finfo(gates.dtype).eps, 0 if gates[MOMENTUM, 0] == 0 else rows
    for t in range(size):
        if t < faded and t % LANES == 0 and momentum[t, _OF_S] < rounding:
            faded, weights[t, _OF_E] = t, 1
        eta, beta = spread(gates, MOMENTUM, t), spread(gates, RETENTION, t)
        for j in range(0, weights.shape[1], LANES):
            S = eta * load(momentum, t, j)
            store(momentum, t + 1, j, S)
            store(weights, t + 1, j, beta * load(weights, t, j) + S)
        momentum[t + 1, t] = weights[t + 1, t] = -gates[RATE, t]

    oldest, share = size, 1.0
    while oldest and not share < rounding:
        oldest -= 1
        share *= gates[MOMENTUM, oldest]
    return Span(rows, faded, oldest // LANES * LANES, to_initial)


@jit
def _unroll_backward(tables: Tables, gates: Array, dgates: Array, size: int) -> None:
    weights, momentum, dweights, dmomentum = (
        tables.weights,
        tables.momentum,
        tables.dweights,
        tables.dmomentum,
    )
    for t in range(size - 1, -1, -1):
        eta, beta = spread(gates, MOMENTUM, t), spread(gates, RETENTION, t)
        dgates[RATE, t] = -(dweights[t + 1, t] + dmomentum[t + 1, t])
        deta = dbeta = zeros(gates)
        for j in range(0, weights.shape[1], LANES):
            dW = load(dweights, t + 1, j)
            dS = load(dmomentum, t + 1, j) + dW
            deta += dS * load(momentum, t, j)
            dbeta += dW * load(weights, t, j)
            store(dmomentum, t, j, eta * dS)
            store(dweights, t, j, load(dweights, t, j) + beta * dW)
        dgates[MOMENTUM, t], dgates[RETENTION, t] = total(eta * deta), total(beta * dbeta)


@jit
def _ending_backward(
    work: Work, rows: Rows, layer: Layer, d: Layer, tables: Tables, size: int, span: Span
) -> None:
    """Starts the layer's gradients from those of its W and S at the piece's end, and makes its transposes.

    From here until `_finish`, `d.W` is the gradient of D.
    """
    count, inputs, weights = span.rows, len(layer.W), tables.weights
    clear(work.d.x, 0, count)
    clear(work.d.delta, 0, count)
    clear(work.d.h, 0, count)
    _outer_products_backward(work, rows, d.W, weights[size], tables.dweights[size], 0, count)
    first = span.remembered
    _outer_products_backward(work, rows, d.S, tables.momentum[size], tables.dmomentum[size], first, count)

    decay, carry = spread(weights, size, _OF_D), spread(weights, size, _OF_S)
    momentum, spare = spread(tables.momentum, size, _OF_S), work.dE
    ddecay = dcarry = dmomentum = zeros(spare)
    for i in range(inputs):
        for j in range(0, spare.shape[1], LANES):
            D, S, dW, dS = load(layer.W, i, j), load(layer.S, i, j), load(d.W, i, j), load(d.S, i, j)
            if span.to_initial:
                D -= load(layer.initial, i, j)
                store(d.initial, i, j, load(d.initial, i, j) + dW)
            ddecay += D * dW
            dcarry += S * dW
            dmomentum += S * dS
            store(spare, i, j, D)
            store(d.W, i, j, decay * dW)
            store(d.S, i, j, carry * dW + momentum * dS)
    tables.dweights[size, _OF_D] += total(ddecay)
    tables.dweights[size, _OF_S] += total(dcarry)
    tables.dmomentum[size, _OF_S] += total(dmomentum)

    transpose(work.DT, spare, inputs)
    transpose(work.xT, rows.x, count)
    transpose(work.deltaT, rows.delta, count)
    if span.to_initial:
        transpose(work.RT, layer.initial, inputs)
    if span.faded:
        transpose(work.ST, layer.S, inputs)
    if 0 < span.faded < count:
        scale(work.ET, work.DT, weights[span.faded, _OF_D], len(work.ET))
        add(work.ET, work.ST, weights[span.faded, _OF_S], len(work.ET))
        clear(work.dE, 0, inputs)


@jit
def _outer_products_backward(
    work: Work, rows: Rows, dtotal: Array, shares: Array, dshares: Array, first: int, stop: int
) -> None:
    """For total = Σ_j shares[j] x_jᵀδ_j, over the tokens from `first` up to `stop`."""
    through, delta, ddelta = work.outputs, rows.delta, work.d.delta
    multiply(through[first:], rows.x[first:], dtotal, stop - first)
    for t in range(first, stop):
        share = shares[t]
        dshares[t] += row_dot(through, delta, t)
        for j in range(0, delta.shape[1], LANES):
            store(ddelta, t, j, load(ddelta, t, j) + share * load(through, t, j))
            store(through, t, j, share * load(delta, t, j))
    transpose(work.spareT, dtotal, len(dtotal))
    add_product(work.d.x[first:], through[first:], work.spareT, stop - first)


@jit
def _query_backward(work: Work, rows: Rows, d: Layer, tables: Tables, span: Span) -> None:
    """For y_t = h_t W_t."""
    _weigh(tables, rows.h, work.xT, span.rows, _AFTER)
    add_transposed_triangular_product(work.d.delta, tables.weighted, work.d.y, span.rows)
    _read_backward(work, rows.x, rows.h, work.d.h, work.d.y, d, tables, span, _AFTER)


@jit
def _weigh(tables: Tables, h: Array, xT: Array, count: int, when: int) -> None:
    """How much of each δ_j is in h_t's read."""
    multiply_to_diagonal(tables.scores, h, xT, count)
    for t in range(count):
        for j in range(0, t + 1, LANES):
            store(tables.weighted, t, j, load(tables.scores, t, j) * load(tables.weights, t + when, j))


@jit
def _read_backward(
    work: Work, x: Array, h: Array, dh: Array, dy: Array, d: Layer, tables: Tables, span: Span, when: int
) -> None:
    """All gradients but δ's of a read with h, before or after each token's write. `_weigh` goes first."""
    dscores, weights, dweights, count = tables.dscores, tables.weights, tables.dweights, span.rows
    multiply_to_diagonal(dscores, dy, work.deltaT, count)
    for t in range(count):
        for j in range(0, t + 1, LANES):
            dweighted = load(dscores, t, j)
            store(dweights, t + when, j, load(dweights, t + when, j) + dweighted * load(tables.scores, t, j))
            store(dscores, t, j, dweighted * load(weights, t + when, j))
    add_triangular_product(dh, dscores, x, count)
    add_transposed_triangular_product(work.d.x, dscores, h, count)

    if span.to_initial:
        add_product(dh, dy, work.RT, count)
        add_outer_products(d.initial, h, dy, count)
    both = span.faded or count
    for column, flipped, dmatrix, first, stop in (
        (_OF_D, work.DT, d.W, 0, both),
        (_OF_S, work.ST, d.S, 0, span.faded),
        (_OF_E, work.ET, work.dE, both, count),
    ):
        if first == stop:
            continue
        through = work.inputs
        multiply(through[first:], dy[first:], flipped, stop - first)
        for t in range(first, stop):
            share = spread(weights, t + when, column)
            dweights[t + when, column] += row_dot(through, h, t)
            for j in range(0, h.shape[1], LANES):
                store(dh, t, j, load(dh, t, j) + share * load(through, t, j))
                store(through, t, j, share * load(h, t, j))
        add_outer_products(dmatrix, through[first:], dy[first:], stop - first)


@jit
def times_slope(target: Array, source: Array, z: Array, count: int) -> None:
    """target = source ∘ SiLU′(z)."""
    for t in range(count):
        for j in range(0, z.shape[1], LANES):
            store(target, t, j, load(source, t, j) * silu(load(z, t, j))[1])


@jit
def _hidden_errors_backward(
    buffers: Gradients, anchor: Array, danchor: Array, count: int, rate: float
) -> None:
    """For δ = rate × back ∘ SiLU′(z). It leaves this part of z's gradient in `lower.outputs`."""
    piece, dback, dz = buffers.piece, buffers.lower.d.delta, buffers.lower.outputs
    for t in range(count):
        for j in range(0, dz.shape[1], LANES):
            ddelta = rate * load(dback, t, j)
            store(dback, t, j, ddelta * load(piece.slope, t, j))
            store(dz, t, j, ddelta * load(piece.bend, t, j) * load(piece.back, t, j))
    add_product(buffers.upper.d.delta, dback, anchor, count)
    add_outer_products(danchor, dback, piece.upper.delta, count)


@inlined_early
def _last_errors_backward(
    buffers: Gradients, anchor: Array, d: Layer, size: int, span: Span, options: Options
) -> None:
    """For δ = scale × miss. It turns δ's gradient into the miss's, in place."""
    work, rows = buffers.upper, buffers.piece.upper
    if options.delta:
        _delta_backward(buffers, d, size, span, options)
    if options.less_anchor or (options.squared and not options.delta):  # The miss holds x × anchor.
        transpose(work.spareT, anchor, len(anchor))
        add_product(work.d.x, work.d.delta, work.spareT, round_up(size))
        add_outer_products(d.anchor, rows.x, work.d.delta, round_up(size))


@inlined_early
def _delta_backward(buffers: Gradients, d: Layer, size: int, span: Span, options: Options) -> None:
    work, rows, tables, gates = buffers.upper, buffers.piece.upper, buffers.tables, buffers.piece.gates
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
                store(dmiss, t, j, spread(gates, SCALE, t) * derror)
            if gates[SCALE, t] < 1:
                dlength = -2 * row_dot(dmiss, rows.delta, t)
                for j in range(0, x.shape[1], LANES):
                    store(dx, t, j, load(dx, t, j) + dlength * load(x, t, j))
        if options.squared:
            add_outer_products(dmiss[:first], tables.weighted[first:], dmiss[first:], LANES)
    if options.squared:
        _read_backward(work, x, x, dx, dmiss, d, tables, span, _BEFORE)


@jit
def _finish(work: Work, layer: Layer, d: Layer, tables: Tables, span: Span) -> None:
    """For E = b_n D + c_n S, and D = W − R."""
    if 0 < span.faded < span.rows:
        decay, carry = spread(tables.weights, span.faded, _OF_D), spread(tables.weights, span.faded, _OF_S)
        ddecay = dcarry = zeros(d.W)
        for i in range(len(d.W)):
            for j in range(0, d.W.shape[1], LANES):
                D, dE = load(layer.W, i, j), load(work.dE, i, j)
                if span.to_initial:
                    D -= load(layer.initial, i, j)
                ddecay += D * dE
                dcarry += load(layer.S, i, j) * dE
                store(d.W, i, j, load(d.W, i, j) + decay * dE)
                store(d.S, i, j, load(d.S, i, j) + carry * dE)
        tables.dweights[span.faded, _OF_D] += total(ddecay)
        tables.dweights[span.faded, _OF_S] += total(dcarry)
    if span.to_initial:
        add(d.initial, d.W, -1.0, len(d.W))
