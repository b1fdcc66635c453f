"""What the scan's forward and backward kernels share: their arguments, and a piece's buffers and errors."""

from typing import Any, NamedTuple

import numpy as np

from fastweights.ops.cpu import matrices
from fastweights.ops.cpu.elementwise import clear, dot, silu
from fastweights.ops.cpu.plans import PIECE, Cut, Plan, cut_of, gather
from fastweights.ops.cpu.vectors import LANES, Array, every, exp, jit, load, round_up, store
from fastweights.ops.network import Tokens, Update


class Options(NamedTuple):
    deep: bool
    delta: bool  # the rule; otherwise "minibatch"
    squared: bool  # the objective; otherwise the dot product
    to_initial: bool
    reads: bool
    hidden_rate: float
    less_anchor: bool  # the target is v − (the last layer's output at the anchor), as in Hope's equation 93

    @staticmethod
    def of(update: Update, depth: int, less_anchor: bool = False) -> "Options":
        squared, to_initial = update.objective == "squared_error", update.decay_to == "initial"
        return Options(
            depth == 2, update.is_delta, squared, to_initial, update.reads, update.hidden_rate, less_anchor
        )


class Layer(NamedTuple):
    """One layer's state, or its gradients. At depth 1, the lower layer is empty."""

    W: Array  # [in, out]
    S: Array
    anchor: Array
    initial: Array


class Kept(NamedTuple):
    """What the forward pass keeps for the backward pass. If there will be none, all are empty."""

    lower: Array  # [pieces, 2, in, out]: W and S at each piece's start
    upper: Array
    errors: Array  # [time, out]: the last layer's δ, for the real tokens in order
    hidden: Array  # [time, hidden]: the lower layer's reads


class Memories(NamedTuple):
    """A call's memories of one shape. The arrays of the last three start with `[batch, heads]`."""

    plan: Plan
    options: Options
    lower: Layer
    upper: Layer
    kept: Kept


class Memory(NamedTuple):
    """One of them, at one piece."""

    cut: Cut
    options: Options
    lower: Layer
    upper: Layer
    kept: Kept


@jit
def one_memory(memories: Memories, row: int, head: int, p: int) -> Memory:
    plan, options, lower, upper, kept = memories
    layers = Layer(*_own(lower, row, head)), Layer(*_own(upper, row, head))
    return Memory(cut_of(plan, row, p), options, layers[0], layers[1], Kept(*_own(kept, row, head)))


@jit
def _own(four: Any, row: int, head: int) -> tuple[Array, Array, Array, Array]:
    return four[0][row, head], four[1][row, head], four[2][row, head], four[3][row, head]


class Rows(NamedTuple):
    """One layer's vectors for a piece's tokens, or their gradients. Each has `PIECE` rows."""

    x: Array  # its input for the key
    delta: Array  # the error at its output
    h: Array  # its input for the query
    y: Array  # its output for the query


class Gates(NamedTuple):
    """θ, η and β for a piece's tokens. Or the gradients of θ, log η and log β."""

    rate: Array
    momentum: Array
    retention: Array


class Piece(NamedTuple):
    """One thread's buffers for the forward pass."""

    lower: Rows
    upper: Rows
    k: Array  # the first layer's x
    q: Array  # the first layer's h
    v: Array
    gates: Gates
    scales: Array  # what the last layer's errors are multiplied by
    slope: Array  # SiLU′ at the lower layer's output for the key
    bend: Array  # SiLU″ there
    back: Array  # the upper layer's error, carried back to its input
    prediction: Array  # the last layer's output for the key
    flipped_anchor: Array  # the upper layer's, transposed
    strip: Array  # see `_sweep` in forward.py
    ahead: Array  # [4, 2]: for the next piece's q, k, v and y, an address and the bytes from token to token


def make_rows(new: Any, inputs: int, outputs: int) -> Rows:
    return Rows(new(PIECE, inputs), new(PIECE, outputs), new(PIECE, inputs), new(PIECE, outputs))


def make_piece(new: Any, size: int, hidden: int, out: int) -> Piece:
    lower, upper = make_rows(new, size if hidden else 0, hidden), make_rows(new, hidden or size, out)
    first = lower if hidden else upper
    return Piece(
        lower,
        upper,
        k=first.x,
        q=first.h,
        v=new(PIECE, out),
        gates=Gates(*new(3, PIECE)),
        scales=new(PIECE),
        slope=new(PIECE, hidden),
        bend=new(PIECE, hidden),
        back=new(PIECE, hidden),
        prediction=new(PIECE, out),
        flipped_anchor=new(out, hidden),
        strip=new(max(size, hidden), 3 * LANES),
        ahead=np.zeros((4, 2), np.intp),
    )


@jit
def gather_tokens(piece: Piece, tokens: Tokens, row: int, head: int, times: Array) -> None:
    gather(piece.q, tokens.q[row], times, head)
    gather(piece.k, tokens.k[row], times, head)
    gather(piece.v, tokens.v[row], times, head)
    rate, momentum, retention = piece.gates
    for t, time in enumerate(times):
        rate[t] = tokens.lr[row, time, head]
        momentum[t] = tokens.log_momentum[row, time, head]
        retention[t] = tokens.log_retention[row, time, head]
    for t in every(times):
        store(momentum, t, exp(load(momentum, t)))
        store(retention, t, exp(load(retention, t)))


@jit
def find_last_inputs(piece: Piece, lower_anchor: Array, size: int, options: Options) -> None:
    """The last layer's input for each key, and the scale of its error."""
    x = piece.upper.x[: round_up(size)]
    if options.deep:
        matrices.multiply(x, piece.k, lower_anchor, len(x))
        for at in every(x):
            value, slope, bend = silu(load(x, at))
            store(x, at, value)
            store(piece.slope, at, slope)
            store(piece.bend, at, bend)
    for t in range(size):
        piece.scales[t] = 1 / max(dot(x[t], x[t]), 1) if options.delta else 1


@jit
def find_hidden_errors(piece: Piece, upper_anchor: Array, size: int, rate: float) -> None:
    """The lower layer's errors, from the upper one's."""
    delta = piece.lower.delta
    matrices.transpose(piece.flipped_anchor, upper_anchor, len(upper_anchor))
    matrices.multiply(piece.back, piece.upper.delta, piece.flipped_anchor, round_up(size))
    for at in every(delta[:size]):
        store(delta, at, rate * load(piece.back, at) * load(piece.slope, at))
    clear(delta[size : round_up(size)])
