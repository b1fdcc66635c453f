"""The forward kernel. It runs the recurrence itself, which takes less arithmetic than the chunked form."""

from typing import Any

import numpy as np

from fastweights.ops.cpu import matrices, pieces, vectors
from fastweights.ops.cpu.elementwise import activate, add, clear, copy, scale
from fastweights.ops.cpu.launch import Kernel
from fastweights.ops.cpu.pieces import Layer, Memories, Memory, Options, Piece, Rows
from fastweights.ops.cpu.plans import heads_among, rows_among, scatter
from fastweights.ops.cpu.vectors import LANES, Array, inlined, inlined_early, jit, load, spread, store, zeros
from fastweights.ops.network import Tokens

# Each row of a strip holds a vector of each of these. D is W − R, which saves a multiplication.
_D, _S, _R = 0, LANES, 2 * LANES


@Kernel
def forward(
    first: int, stop: int, piece: Piece, memories: Memories, tokens: Tokens, y: Array, surprise: Array
) -> None:
    """Takes memories `first` up to `stop` through their tokens, and changes their state in place."""
    for row in rows_among(first, stop, y.shape[2]):
        heads = heads_among(first, stop, y.shape[2], row)
        for p in range(memories.plan.counts[row]):
            for head in heads:
                memory = pieces.one_memory(memories, row, head, p)
                times = memory.cut.times
                following = (times[0], head + 1) if head + 1 < heads.stop else (times[-1] + 1, heads.start)
                _look_ahead(piece.ahead, (tokens.q, tokens.k, tokens.v, y), row, *following)
                begin_piece(memory)
                pieces.gather_tokens(piece, tokens, row, head, times)
                take_piece(piece, memory)
                scatter(y[row], piece.upper.y, times, head)
                report_losses(surprise[row], piece, times, head, memories.options)


@jit
def _look_ahead(ahead: Array, streams: tuple[Array, ...], row: int, time: int, head: int) -> None:
    """Says what to fetch from main memory during this piece's arithmetic. A wrong guess does no harm."""
    for i, stream in enumerate(streams):
        per_row, per_token, per_head, _ = stream.strides
        ahead[i, 0] = np.intp(stream.ctypes.data) + row * per_row + time * per_token + head * per_head
        ahead[i, 1] = per_token


@jit
def begin_piece(memory: Memory) -> None:
    """Gives the memory the state that its piece starts from."""
    for layer, kept in ((memory.lower, memory.kept.lower), (memory.upper, memory.kept.upper)):
        if memory.cut.restarts:
            copy(layer.W, layer.initial)
            copy(layer.anchor, layer.initial)
            clear(layer.S)
        if kept.size:
            copy(kept[memory.cut.number, 0], layer.W)
            copy(kept[memory.cut.number, 1], layer.S)


@inlined_early
def take_piece(piece: Piece, memory: Memory) -> None:
    """Takes the memory through the tokens in `piece`, and leaves the reads in `piece.upper.y`."""
    (cut, options, lower, upper, kept), size = memory, len(memory.cut.times)
    _write_and_read(piece, lower, upper, size, options)
    if kept.errors.size:
        copy(kept.errors[cut.first :], piece.upper.delta[:size])
    if kept.hidden.size:
        copy(kept.hidden[cut.first :], piece.lower.y[:size])
    if cut.closes:
        copy(lower.anchor, lower.W)
        copy(upper.anchor, upper.W)


@inlined_early
def _write_and_read(piece: Piece, lower: Layer, upper: Layer, size: int, options: Options) -> None:
    rows, prediction = vectors.round_up(size), piece.prediction[:size]
    pieces.find_last_inputs(piece, lower.anchor, size, options)
    if options.less_anchor or not options.delta:
        matrices.multiply(piece.prediction, piece.upper.x, upper.anchor, rows)
    if options.less_anchor:
        add(piece.v, prediction, -1.0)
    # The error is M(k) − v, and a deep M(k) is k + the last layer's output. These are the terms that no write
    # changes. Under "delta", `_sweep` adds that output token by token.
    errors, reads = piece.upper.delta, options.reads
    scale(errors, piece.v[:rows], -1.0)
    if options.deep and options.squared:
        add(errors, piece.k[:size], 1.0)
    if options.squared and not options.delta:
        add(errors, prediction, 1.0)

    if not options.deep:
        _sweep(piece, piece.upper, upper, size, options, options.delta, reads, True)
        return
    # The upper layer's reads wait for the lower one's, which wait for the upper one's errors.
    if options.delta:
        _sweep(piece, piece.upper, upper, size, options, True, False, not reads)
    pieces.find_hidden_errors(piece, upper.anchor, size, options.hidden_rate)
    _sweep(piece, piece.lower, lower, size, options, False, reads, True)
    if reads:
        activate(piece.upper.h, piece.lower.y[:size])
    if reads or not options.delta:
        _sweep(piece, piece.upper, upper, size, options, False, reads, True)
    if reads:
        add(piece.upper.y, piece.q[:size], 1.0)


@jit
def _sweep(
    piece: Piece,
    rows: Rows,
    layer: Layer,
    size: int,
    options: Options,
    predicts: bool,
    reads: bool,
    keeps: bool,
) -> None:
    """One layer's recurrence over the piece.

    Columns are independent, so a strip of `LANES` of them goes through all the tokens while it is in the
    first-level cache. One pass over the strip applies a write, reads it, and predicts the next value. Two
    tokens in a pass would be a fifth faster with AVX-512, but spill registers with AVX2, and lose as much.

    Args:
        predicts: finish the errors by the rule "delta", and fill `piece.prediction`.
        reads: fill `rows.y`.
        keeps: move the layer's state on.
    """
    x, h, delta, gates, strip = rows.x, rows.h, rows.delta, piece.gates, piece.strip
    inputs, nothing, ahead = len(layer.W), zeros(strip), piece.ahead
    for column in range(0, layer.W.shape[1], LANES):
        prediction = nothing
        for i in range(inputs):
            W, R = load(layer.W, i, column), load(layer.initial, i, column) if options.to_initial else nothing
            store(strip, i, _D, W - R)
            store(strip, i, _S, load(layer.S, i, column))
            store(strip, i, _R, R)
            prediction += spread(x, 0, i) * W

        for t in range(size):
            for stream in range(4):
                vectors.prefetch(ahead[stream, 0] + t * ahead[stream, 1] + column * x.itemsize)
            error = load(delta, t, column)
            if predicts:
                store(piece.prediction, t, column, prediction)
                error = (error + prediction if options.squared else error) * spread(piece.scales, t)
                store(delta, t, column, error)
            write = error * (0 - spread(gates.rate, t)), spread(gates.momentum, t), spread(gates.retention, t)
            token = strip, inputs, x, h, t, min(t + 1, size - 1), write
            if t + 1 < size and gates.momentum[t] == gates.momentum[t + 1] == 0:  # Nothing will read S.
                read, prediction = _specialised(token, reads, predicts, False)
            else:
                read, prediction = _specialised(token, reads, predicts, True)
            if reads:
                store(rows.y, t, column, read)

        if keeps:
            for i in range(inputs):
                W, D = load(layer.W, i, column), load(strip, i, _D)
                # In this form, closed gates leave W exactly as it was.
                store(layer.W, i, column, W + (D - (W - load(strip, i, _R))) if options.to_initial else D)
                store(layer.S, i, column, load(strip, i, _S))


@inlined
def _specialised(token: Any, reads: bool, predicts: bool, carries: bool) -> tuple[Any, Any]:
    """Each call is inlined with its flags as constants, which takes their tests out of its loop."""
    if reads and predicts:
        return _write_strip(token, True, True, carries)
    if reads:
        return _write_strip(token, True, False, carries)
    if predicts:
        return _write_strip(token, False, True, carries)
    return _write_strip(token, False, False, carries)


@inlined
def _write_strip(token: Any, reads: bool, predicts: bool, carries: bool) -> tuple[Any, Any]:
    """Applies token t's write. Returns its read, and the prediction for the `following` token."""
    strip, inputs, x, h, t, following, write = token
    step, eta, beta = write
    # Two sums of each kind, as one addition would have to wait for the last.
    read = other_read = prediction = other_prediction = zeros(strip)
    for i in range(0, inputs, 2):
        W = _write_row(strip, i, spread(x, t, i) * step, eta, beta, carries)
        other_W = _write_row(strip, i + 1, spread(x, t, i + 1) * step, eta, beta, carries)
        if reads:
            read += spread(h, t, i) * W
            other_read += spread(h, t, i + 1) * other_W
        if predicts:
            prediction += spread(x, following, i) * W
            other_prediction += spread(x, following, i + 1) * other_W
    return read + other_read, prediction + other_prediction


@inlined
def _write_row(strip: Array, i: int, step: Any, eta: Any, beta: Any, carries: bool) -> Any:
    """Returns the row of W after the write."""
    S = step
    if carries:
        S += eta * load(strip, i, _S)
        store(strip, i, _S, S)
    D = beta * load(strip, i, _D) + S
    store(strip, i, _D, D)
    return D + load(strip, i, _R)


@jit
def report_losses(surprise: Array, piece: Piece, times: Array, head: int, options: Options) -> None:
    """The objective on each token's key and value, where the rule took its error, into `[time, heads]`."""
    for t in range(len(times)):
        sums = zeros(piece.v)
        for j in range(0, piece.v.shape[1], LANES):
            output, v = load(piece.prediction, t, j), load(piece.v, t, j)
            if options.deep:
                output += load(piece.k, t, j)
            sums += 0.5 * (output - v) * (output - v) if options.squared else 0 - output * v
        surprise[times[t], head] = vectors.total(sums)
