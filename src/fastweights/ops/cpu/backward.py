"""The backward kernel. It takes each piece in the chunked form, from the state that the piece started with.

The recurrence would need every token's weights again. With x_j a layer's input, δ_j the error at its output,
W and S from the piece's start, and D = W − R:

    W_t = W + (b_t − 1) D + c_t S + Σ_j weights[t, j] x_jᵀδ_j
    S_t =                   m_t S + Σ_j momentum[t, j] x_jᵀδ_j

Row t of a table is for the state after t tokens. b and c are stored as two more columns of `weights`, and m
as one of `momentum`. Each row then follows from the last by the memory's own recurrence.

A name that starts with d is a gradient. The *miss* is M(k) − v, before the rule "delta" scales it.
"""

from typing import NamedTuple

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

_OF_S, _OF_D = PIECE, PIECE + 1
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
    WT: Array
    DT: Array
    ST: Array
    spareT: Array
    dD: Array
    inputs: Array  # spare, [PIECE, in]
    outputs: Array  # spare, [PIECE, out]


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
    carries = _unroll(tables, piece.gates, size)

    _ending_backward(above, piece.upper, upper, dupper, tables, size, carries, options.to_initial)
    if options.reads:
        _query_backward(above, piece.upper, dupper, tables, rows, carries)
    if options.deep:
        _ending_backward(below, piece.lower, lower, dlower, tables, size, carries, options.to_initial)
        if options.reads:
            times_slope(below.d.y, above.d.h, piece.lower.y, rows)
            _query_backward(below, piece.lower, dlower, tables, rows, carries)
            add(below.d.h, above.d.y, 1.0, rows)
        _hidden_errors_backward(buffers, upper.anchor, dupper.anchor, rows, options.hidden_rate)

    _last_errors_backward(buffers, upper.anchor, dupper, size, carries, options)
    _finish(above.dD, dupper, options.to_initial)
    if options.deep:
        dz = below.d.y
        times_slope(dz, above.d.x, piece.z, rows)
        add(dz, below.outputs, 1.0, rows)
        transpose(below.spareT, lower.anchor, len(lower.anchor))
        add_product(below.d.x, dz, below.spareT, rows)
        add_outer_products(dlower.anchor, piece.k, dz, rows)
        if options.squared:
            add(below.d.x, above.d.delta, 1.0, rows)
        _finish(below.dD, dlower, options.to_initial)
    scale(above.d.delta, above.d.delta, -1.0, rows)  # dv = −d(M(k) − v)
    _unroll_backward(tables, piece.gates, buffers.dgates, size)


@jit
def _unroll(tables: Tables, gates: Array, size: int) -> bool:
    """Fills the tables, and clears their gradients. Returns whether any token keeps some momentum."""
    weights, momentum, rows = tables.weights, tables.momentum, round_up(size) + 1
    clear(momentum, 0, 1)
    clear(weights, 0, 1)
    clear(weights, size + 1, rows)
    clear(tables.dweights, 0, rows)
    clear(tables.dmomentum, 0, rows)
    momentum[0, _OF_S] = weights[0, _OF_D] = 1
    carries = False
    for t in range(size):
        eta, beta = spread(gates, MOMENTUM, t), spread(gates, RETENTION, t)
        carries |= gates[MOMENTUM, t] != 0
        for j in range(0, weights.shape[1], LANES):
            S = eta * load(momentum, t, j)
            store(momentum, t + 1, j, S)
            store(weights, t + 1, j, beta * load(weights, t, j) + S)
        momentum[t + 1, t] = weights[t + 1, t] = -gates[RATE, t]
    return carries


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
    work: Work, rows: Rows, layer: Layer, d: Layer, tables: Tables, size: int, carries: bool, to_initial: bool
) -> None:
    """Starts the layer's gradients from those of its W and S at the piece's end, and makes its transposes."""
    count, inputs = round_up(size), len(layer.W)
    clear(work.d.x, 0, count)
    clear(work.d.delta, 0, count)
    clear(work.d.h, 0, count)
    _outer_products_backward(work, rows, d.W, tables.weights[size], tables.dweights[size], 0, count)
    # Without momentum, S holds the last write alone.
    first = 0 if carries else count - LANES
    _outer_products_backward(work, rows, d.S, tables.momentum[size], tables.dmomentum[size], first, count)

    decay, carry = spread(tables.weights, size, _OF_D) - 1, spread(tables.weights, size, _OF_S)
    momentum, D = spread(tables.momentum, size, _OF_S), work.dD
    copy(D, layer.W, inputs)
    if to_initial:
        add(D, layer.initial, -1.0, inputs)
    transpose(work.DT, D, inputs)
    transpose(work.WT, layer.W, inputs)
    if carries:
        transpose(work.ST, layer.S, inputs)
    transpose(work.xT, rows.x, count)
    transpose(work.deltaT, rows.delta, count)
    ddecay = dcarry = dmomentum = zeros(D)
    for i in range(inputs):
        for j in range(0, D.shape[1], LANES):
            S, dW, dS = load(layer.S, i, j), load(d.W, i, j), load(d.S, i, j)
            ddecay += load(D, i, j) * dW
            dcarry += S * dW
            dmomentum += S * dS
            store(work.dD, i, j, decay * dW)
            store(d.S, i, j, carry * dW + momentum * dS)
    tables.dweights[size, _OF_D] += total(ddecay)
    tables.dweights[size, _OF_S] += total(dcarry)
    tables.dmomentum[size, _OF_S] += total(dmomentum)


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
def _query_backward(work: Work, rows: Rows, d: Layer, tables: Tables, count: int, carries: bool) -> None:
    """For y_t = h_t W_t."""
    _weigh(tables, rows.h, work.xT, count, _AFTER)
    add_transposed_triangular_product(work.d.delta, tables.weighted, work.d.y, count)
    _read_backward(work, rows.x, rows.h, work.d.h, work.d.y, d, tables, count, _AFTER, carries)


@jit
def _weigh(tables: Tables, h: Array, xT: Array, count: int, when: int) -> None:
    """How much of each δ_j is in h_t's read."""
    multiply_to_diagonal(tables.scores, h, xT, count)
    for t in range(count):
        for j in range(0, t + 1, LANES):
            store(tables.weighted, t, j, load(tables.scores, t, j) * load(tables.weights, t + when, j))


@jit
def _read_backward(
    work: Work,
    x: Array,
    h: Array,
    dh: Array,
    dy: Array,
    d: Layer,
    tables: Tables,
    count: int,
    when: int,
    carries: bool,
) -> None:
    """All gradients but δ's of a read with h, before or after each token's write. `_weigh` goes first."""
    dscores, weights, dweights = tables.dscores, tables.weights, tables.dweights
    multiply_to_diagonal(dscores, dy, work.deltaT, count)
    for t in range(count):
        for j in range(0, t + 1, LANES):
            dweighted = load(dscores, t, j)
            store(dweights, t + when, j, load(dweights, t + when, j) + dweighted * load(tables.scores, t, j))
            store(dscores, t, j, dweighted * load(weights, t + when, j))
    add_triangular_product(dh, dscores, x, count)
    add_transposed_triangular_product(work.d.x, dscores, h, count)

    add_product(dh, dy, work.WT, count)
    add_outer_products(d.W, h, dy, count)
    for column in range(_OF_S if carries else _OF_D, _OF_D + 1):
        flipped, dmatrix, offset = (work.ST, d.S, 0) if column == _OF_S else (work.DT, work.dD, 1)
        through = work.inputs
        multiply(through, dy, flipped, count)
        for t in range(count):
            share = spread(weights, t + when, column) - offset
            dweights[t + when, column] += row_dot(through, h, t)
            for j in range(0, h.shape[1], LANES):
                store(dh, t, j, load(dh, t, j) + share * load(through, t, j))
                store(through, t, j, share * load(h, t, j))
        add_outer_products(dmatrix, through, dy, count)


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
            _, slope, bend = silu(load(piece.z, t, j))
            ddelta = rate * load(dback, t, j)
            store(dback, t, j, ddelta * slope)
            store(dz, t, j, ddelta * bend * load(piece.back, t, j))
    add_product(buffers.upper.d.delta, dback, anchor, count)
    add_outer_products(danchor, dback, piece.upper.delta, count)


@inlined_early
def _last_errors_backward(
    buffers: Gradients, anchor: Array, d: Layer, size: int, carries: bool, options: Options
) -> None:
    """For δ = scale × miss. It turns δ's gradient into the miss's, in place."""
    work, rows = buffers.upper, buffers.piece.upper
    if options.delta:
        _delta_backward(buffers, d, size, carries, options)
    if options.less_anchor or (options.squared and not options.delta):  # The miss holds x × anchor.
        transpose(work.spareT, anchor, len(anchor))
        add_product(work.d.x, work.d.delta, work.spareT, round_up(size))
        add_outer_products(d.anchor, rows.x, work.d.delta, round_up(size))


@jit
def _delta_backward(buffers: Gradients, d: Layer, size: int, carries: bool, options: Options) -> None:
    work, rows, tables, gates = buffers.upper, buffers.piece.upper, buffers.tables, buffers.piece.gates
    x, dx, dmiss, count = rows.x, work.d.x, work.d.delta, round_up(size)
    if options.squared:
        _weigh(tables, x, work.xT, count, _BEFORE)
    for t in range(size - 1, -1, -1):
        factor = spread(gates, SCALE, t)
        for j in range(0, dmiss.shape[1], LANES):
            done = factor * load(dmiss, t, j)
            store(dmiss, t, j, done)
            # Each miss read the errors before it.
            for earlier in range(t if options.squared else 0):
                store(dmiss, earlier, j, load(dmiss, earlier, j) + spread(tables.weighted, t, earlier) * done)
        if gates[SCALE, t] < 1:
            dlength = -2 * row_dot(dmiss, rows.delta, t)
            for j in range(0, x.shape[1], LANES):
                store(dx, t, j, load(dx, t, j) + dlength * load(x, t, j))
    if options.squared:
        _read_backward(work, x, x, dx, dmiss, d, tables, count, _BEFORE, carries)


@jit
def _finish(dD: Array, d: Layer, to_initial: bool) -> None:
    """For D = W − R."""
    add(d.W, dD, 1.0, len(dD))
    if to_initial:
        add(d.initial, dD, -1.0, len(dD))
