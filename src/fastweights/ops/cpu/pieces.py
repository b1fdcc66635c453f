"""What the forward and backward kernels share: a call cut into pieces, and the buffers of one piece.

A piece is up to `PIECE` real tokens of one row, all in one chunk. A thread takes one memory through a whole
piece at a time, so all that a piece needs stays in that core's cache.
"""

from typing import NamedTuple

from fastweights.ops.cpu.matrices import clear, multiply, row_dot, transpose
from fastweights.ops.cpu.vectors import LANES, Array, exp, inlined_early, jit, load, round_up, silu, store

PIECE = 64
# The rows of a piece's `gates`. The scale is what the last layer's error is multiplied by.
RATE, MOMENTUM, RETENTION, SCALE = range(4)
# The columns of a plan's `pieces`.
FIRST, SIZE, RESTARTS, CLOSES, ANCHOR = range(5)
GIVEN_ANCHOR = -1


class Plan(NamedTuple):
    tokens: Array  # [batch, time]: the times of the row's real tokens, in order
    # [batch, pieces, 5]. FIRST is where the piece starts in `tokens`, and SIZE its length. RESTARTS says that
    # it starts a document, and CLOSES that it ends a chunk. Its anchor is the W that piece ANCHOR started
    # with.
    pieces: Array
    counts: Array  # [batch]: the row's pieces


class Options(NamedTuple):
    deep: bool
    delta: bool  # the rule; otherwise "minibatch"
    squared: bool  # the objective; otherwise the dot product
    to_initial: bool
    reads: bool
    hidden_rate: float
    less_anchor: bool  # the target is v − (the last layer's output at the anchor), as in Hope's equation 93


class Layer(NamedTuple):
    """One layer's state, or its gradients. At depth 1, the lower layer has no columns."""

    W: Array  # [in, out] for one memory, and [batch, heads, in, out] for all
    S: Array
    anchor: Array
    initial: Array


class Streams(NamedTuple):
    """`Tokens`, or their gradients."""

    q: Array
    k: Array
    v: Array
    lr: Array
    log_momentum: Array
    log_retention: Array


class Kept(NamedTuple):
    """What the forward pass keeps for the backward pass. All start with `[batch, heads]`."""

    lower: Array  # [pieces, 2, in, out]: W and S at each piece's start
    upper: Array
    errors: Array  # [time, out]: the last layer's δ, for the real tokens in order
    hidden: Array  # [time, hidden]: the lower layer's reads


class Memories(NamedTuple):
    """A call's memories of one shape, one for each row and head."""

    plan: Plan
    options: Options
    lower: Layer
    upper: Layer
    kept: Kept


class Rows(NamedTuple):
    """One layer's vectors for a piece's tokens, or their gradients. Each has `PIECE` rows."""

    x: Array  # its input for the key
    delta: Array  # the error at its output
    h: Array  # its input for the query
    y: Array  # its output for the query


class Piece(NamedTuple):
    """One thread's buffers for the forward pass."""

    lower: Rows
    upper: Rows
    k: Array  # the first layer's x
    q: Array  # the first layer's h
    v: Array
    gates: Array  # [4, PIECE]
    slope: Array  # SiLU′ at the lower layer's output for the key
    bend: Array  # SiLU″ there
    back: Array  # the upper layer's error, carried back to its input
    prediction: Array  # the last layer's output for the key
    flipped_anchor: Array  # the upper layer's, transposed
    strip: Array  # see `_sweep` in forward.py
    ahead: Array  # [4, 2]: for the next piece's q, k, v and y, an address and the bytes from token to token


def plan(
    _: int, batch: int, __: tuple, made: Plan, positions: Array, sizes: Array, mask: Array, reset: Array
) -> None:
    """Fills `made`, and moves `positions` `[levels, batch]` to the call's end.

    The plan is for chunks of `sizes[0]`. Its pieces also end where the other levels' chunks do.
    An empty `mask` or `reset` stands for None.
    """
    for row in range(batch):
        pieces, count, real, anchor, is_open = made.pieces[row], 0, 0, GIVEN_ANCHOR, False
        for t in range(made.tokens.shape[1]):
            if mask.size and not mask[row, t]:
                continue
            restarts = reset.size > 0 and reset[row, t]
            if restarts:
                anchor = count
            if restarts or not is_open:
                pieces[count, FIRST], pieces[count, SIZE] = real, 0
                pieces[count, RESTARTS], pieces[count, ANCHOR] = restarts, anchor
                count += 1
            made.tokens[row, real] = t
            real += 1
            pieces[count - 1, SIZE] += 1
            is_open = pieces[count - 1, SIZE] < PIECE
            for level in range(len(sizes)):
                positions[level, row] = (1 if restarts else positions[level, row] + 1) % sizes[level]
                is_open &= positions[level, row] != 0
            pieces[count - 1, CLOSES] = positions[0, row] == 0
            if positions[0, row] == 0:
                anchor = count
        made.counts[row] = count


@inlined_early
def times_of(plan: Plan, row: int, p: int) -> Array:
    """Where piece p's tokens are in the row."""
    first = plan.pieces[row, p, FIRST]
    return plan.tokens[row, first : first + plan.pieces[row, p, SIZE]]


@jit
def rows_among(first: int, stop: int, heads: int) -> range:
    """The rows of memories `first` up to `stop`, which are numbered row by row."""
    return range(first // heads, (stop + heads - 1) // heads)


@jit
def heads_among(first: int, stop: int, heads: int, row: int) -> range:
    """Those memories' heads in one row. They take a piece in turn, as their tokens lie side by side."""
    return range(max(first - row * heads, 0), min(stop - row * heads, heads))


@jit
def one_memory(layer: Layer, row: int, head: int) -> Layer:
    return Layer(layer.W[row, head], layer.S[row, head], layer.anchor[row, head], layer.initial[row, head])


@jit
def gather(target: Array, stream: Array, times: Array, head: int) -> None:
    """One head's vectors at `times`, from `[time, heads, dim]`. Zeros follow, up to a multiple of `LANES`."""
    for t in range(len(times)):
        token = stream[times[t]]
        for j in range(0, target.shape[1], LANES):
            store(target, t, j, load(token, head, j))
    clear(target, len(times), round_up(len(times)))


@jit
def scatter(stream: Array, source: Array, times: Array, head: int) -> None:
    """The inverse of `gather`."""
    for t in range(len(times)):
        token = stream[times[t]]
        for j in range(0, source.shape[1], LANES):
            store(token, head, j, load(source, t, j))


@jit
def gather_tokens(piece: Piece, tokens: Streams, row: int, head: int, times: Array) -> None:
    gather(piece.q, tokens.q[row], times, head)
    gather(piece.k, tokens.k[row], times, head)
    gather(piece.v, tokens.v[row], times, head)
    gates = piece.gates
    for t in range(len(times)):
        gates[RATE, t] = tokens.lr[row, times[t], head]
        gates[MOMENTUM, t] = tokens.log_momentum[row, times[t], head]
        gates[RETENTION, t] = tokens.log_retention[row, times[t], head]
    for t in range(0, len(times), LANES):
        store(gates, MOMENTUM, t, exp(load(gates, MOMENTUM, t)))
        store(gates, RETENTION, t, exp(load(gates, RETENTION, t)))


@jit
def activate(target: Array, z: Array, rows: int) -> None:
    for t in range(rows):
        for j in range(0, z.shape[1], LANES):
            store(target, t, j, silu(load(z, t, j))[0])


@jit
def find_last_inputs(piece: Piece, lower_anchor: Array, size: int, options: Options) -> None:
    """The last layer's input for each key, and the scale of its error."""
    x = piece.upper.x
    if options.deep:
        multiply(x, piece.k, lower_anchor, round_up(size))
        for t in range(round_up(size)):
            for j in range(0, x.shape[1], LANES):
                value, slope, bend = silu(load(x, t, j))
                store(x, t, j, value)
                store(piece.slope, t, j, slope)
                store(piece.bend, t, j, bend)
    for t in range(size):
        piece.gates[SCALE, t] = 1 / max(row_dot(x, x, t), 1) if options.delta else 1


@jit
def find_hidden_errors(piece: Piece, upper_anchor: Array, size: int, rate: float) -> None:
    """The lower layer's errors, from the upper one's."""
    back, delta = piece.back, piece.lower.delta
    transpose(piece.flipped_anchor, upper_anchor, len(upper_anchor))
    multiply(back, piece.upper.delta, piece.flipped_anchor, round_up(size))
    for t in range(size):
        for j in range(0, back.shape[1], LANES):
            store(delta, t, j, rate * load(back, t, j) * load(piece.slope, t, j))
    clear(delta, size, round_up(size))
