"""One token in one kernel, without gradients. It follows `ops.reference.write` line by line."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from fastweights.ops.network import Call, Scanned, Tokens
from fastweights.ops.state import MemoryState
from fastweights.ops.triton.fit import kernel_dtype
from fastweights.ops.triton.passes import kernel_input, launch_beside
from fastweights.ops.triton.tiles import Data, kernel, matrix, program, silu


class Matrices(NamedTuple):
    """One layer's state, each `[batch, heads, in, out]`."""

    W: Data
    S: Data
    anchor: Data
    initial: Data


class Write(NamedTuple):
    """What a token does to every layer."""

    theta: Data
    eta: Data
    beta: Data
    real: Data
    fresh: Data  # it starts a document
    closes: Data  # it is the last of its chunk


def step(call: Call) -> Scanned:
    tokens, state, update, mask, reset, _ = call
    given, dtypes = tokens.q.dtype, [kernel_dtype(tokens)] * 3 + [torch.float32] * 3
    tokens = Tokens(*map(kernel_input, tokens, dtypes))
    batch, _, heads, size = tokens.q.shape
    parts = zip(state.weights, state.momentum, state.anchor, state.initial_weights, strict=True)
    old = tuple(Matrices(*map(kernel_input, layer)) for layer in parts)
    new = tuple(Matrices._make([*map(torch.empty_like, layer[:3]), None]) for layer in old)
    rows = tuple(None if x is None else kernel_input(x) for x in (state.position, mask, reset))
    y, surprise = torch.empty_like(tokens.q), torch.empty_like(tokens.lr)
    position = state.position.new_empty(batch)
    launch_beside(
        y,
        decode,
        (batch * heads,),
        tokens,
        old,
        *rows,
        new,
        position,
        y,
        surprise,
        heads,
        update.chunk_size,
        update.hidden_rate,
        TO_INITIAL=update.decay_to == "initial",
        SIZE=size,
        HIDDEN=old[-1].W.shape[2],
        num_warps=8,
    )
    weights, momentum, anchor, _ = zip(*new, strict=True)
    return y.to(given), MemoryState(weights, momentum, anchor, state.initial_weights, position), surprise


@kernel
def decode(
    tokens: Tokens,
    old: Data,
    positions: Data,
    mask: Data,
    reset: Data,
    new: Data,
    new_positions: Data,
    y: Data,
    surprise: Data,
    heads: int,
    chunk_size: int,
    hidden_rate: float,
    TO_INITIAL: tl.constexpr,
    SIZE: tl.constexpr,
    HIDDEN: tl.constexpr,
) -> None:
    memory = program(0)
    row, channels = memory // heads, memory * SIZE + tl.arange(0, SIZE)
    real = True if mask is None else tl.load(mask + row) != 0
    fresh = False if reset is None else tl.load(reset + row) != 0
    position = (tl.where(fresh, 0, tl.load(positions + row)) + real) % chunk_size
    tl.store(new_positions + row, position, memory % heads == 0)
    eta, beta = tl.exp(_load(tokens.log_momentum + memory)), tl.exp(_load(tokens.log_retention + memory))
    write = Write(_load(tokens.lr + memory), eta, beta, real, fresh, position == 0)
    q, k, v = _load(tokens.q + channels), _load(tokens.k + channels), _load(tokens.v + channels)

    LAST: tl.constexpr = len(old) - 1
    h, target = k, v
    if LAST == 1:
        h, slope, _ = silu(_times(k, _open(old[0].anchor, old[0], fresh, SIZE, HIDDEN)))
        target = v - k
    miss = _times(h, _open(old[LAST].W, old[LAST], fresh, HIDDEN, SIZE)) - target
    error = miss / tl.maximum(tl.sum(h * h), 1.0)
    if LAST == 1:
        back = tl.sum(_open(old[1].anchor, old[1], fresh, HIDDEN, SIZE) * error[None, :], 1)
        x = silu(_times(q, _write(old[0], new[0], k, hidden_rate * slope * back, write, TO_INITIAL)))[0]
        read = q + _times(x, _write(old[1], new[1], h, error, write, TO_INITIAL))
    else:
        read = _times(q, _write(old[0], new[0], h, error, write, TO_INITIAL))
    tl.store(y + channels, tl.where(real, read, 0.0))
    tl.store(surprise + memory, tl.where(real, tl.sum(miss * miss) / 2, 0.0))


@triton.jit
def _open(weights: Data, layer: Matrices, fresh: Data, IN: tl.constexpr, OUT: tl.constexpr) -> Data:
    """The layer's W or anchor. Each use loads it anew, as a whole state does not fit in the registers."""
    return tl.load(matrix(tl.where(fresh, layer.initial, weights), program(0), IN, OUT))


@triton.jit
def _write(
    old: Matrices, new: Matrices, x: Data, delta: Data, write: Write, TO_INITIAL: tl.constexpr
) -> Data:
    """Stores the layer's new state, and returns its W."""
    IN: tl.constexpr = x.shape[0]
    OUT: tl.constexpr = delta.shape[0]
    at = matrix(0, program(0), IN, OUT)
    S = tl.where(write.fresh, 0.0, tl.load(old.S + at))
    S = tl.where(write.real, write.eta * S - x[:, None] * (write.theta * delta)[None, :], S)
    tl.store(new.S + at, S)
    # In this form, a retention of 1 leaves W exactly as it was.
    kept = (1 - write.beta) * tl.load(old.initial + at) if TO_INITIAL else 0.0
    W = _open(old.W, old, write.fresh, IN, OUT)
    W = tl.where(write.real, write.beta * W + S + kept, W)
    tl.store(new.W + at, W)
    anchor = _open(old.anchor, old, write.fresh, IN, OUT)
    tl.store(new.anchor + at, tl.where(write.real & write.closes, W, anchor))
    return W


@triton.jit
def _times(x: Data, W: Data) -> Data:
    return tl.sum(x[:, None] * W, 0)


@triton.jit
def _load(pointer: Data) -> Data:
    return tl.load(pointer).to(tl.float32)
