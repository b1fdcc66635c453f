"""A memory layer's whole step for one decoded token, from its first projections to its last.

A step does little arithmetic. Its cost is the number of operations, and the passes over the state. So this is
one call, which reads each matrix in the order that it is stored, and writes the new state beside the old.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastweights.ops.cpu.launch import flush_subnormals, launch, quick_array, restore_subnormals
from fastweights.ops.cpu.matrices import add, clear, copy, normalize_rows, row_dot
from fastweights.ops.cpu.passes import layers_of, options_of, thread_buffers
from fastweights.ops.cpu.pieces import Layer, Options, activate, one_memory
from fastweights.ops.cpu.rows import fetch_ahead
from fastweights.ops.cpu.vectors import (
    LANES,
    Array,
    jit,
    load,
    sigmoid,
    silu,
    softplus,
    spread,
    store,
    total,
    write_strength,
    zeros,
)
from fastweights.ops.network import Start, Update
from fastweights.ops.state import Weights


class Convolution(NamedTuple):
    x: Array  # [batch, 1, channels]
    weight: Array  # [taps, channels]
    history: Array  # [batch, taps − 1, channels]
    new_history: Array


class Logit(NamedTuple):
    weight: Array  # [heads, features]; no rows if the gate is off
    bias: Array


class Gates(NamedTuple):
    strength: Logit
    momentum: Logit
    forgetting: Logit
    max_lr: float
    max_momentum: float
    dead_zone: float
    write: bool


class Output(NamedTuple):
    norm: Array  # [size]: RMSNorm's weight
    gate: Array  # [batch, 1, heads × size], before SiLU
    y: Array
    epsilon: float


class Scratch(NamedTuple):
    """Each is a matrix of one row."""

    q: Array
    k: Array
    v: Array
    features: Array
    z: Array
    hidden: Array
    hidden_error: Array
    hidden_read: Array
    error: Array
    read: Array
    scale: Array


def step(
    first: int,
    stop: int,
    scratch: Scratch,
    options: Options,
    qkv: Convolution,
    features: Convolution,
    gates: Gates,
    state: tuple[Layer, Layer],
    written: tuple[Layer, Layer],
    output: Output,
) -> None:
    """For memories `first` up to `stop`. Of `written`, only W and S are used."""
    mode, heads, size = flush_subnormals(), state[1].W.shape[1], len(output.norm)
    for memory in range(first, stop):
        row, head = divmod(memory, heads)
        for part, vector in enumerate((scratch.q, scratch.k, scratch.v)):
            _convolve(vector, qkv, row, (part * heads + head) * size, True)
            normalize_rows(vector, scratch.scale, output.epsilon, 1)
        _convolve(scratch.features, features, row, 0, head == 0)

        lower, upper = one_memory(state[0], row, head), one_memory(state[1], row, head)
        new_lower, new_upper = one_memory(written[0], row, head), one_memory(written[1], row, head)
        _find_errors(scratch, lower, upper, options)
        values = _gate_values(scratch.features, gates, head)
        if options.deep:
            _write(new_lower, lower, scratch.k, scratch.hidden_error, values, scratch.q, scratch.z, options)
            activate(scratch.hidden_read, scratch.z, 1)
        x, h = (scratch.hidden, scratch.hidden_read) if options.deep else (scratch.k, scratch.q)
        _write(new_upper, upper, x, scratch.error, values, h, scratch.read, options)
        if options.deep:
            add(scratch.read, scratch.q, 1.0, 1)

        scale = 1 / math.sqrt(row_dot(scratch.read, scratch.read, 0) / size + output.epsilon)
        for j in range(0, size, LANES):
            normed = scale * load(scratch.read, 0, j) * load(output.norm[None], 0, j)
            gate = silu(load(output.gate[row], 0, head * size + j))[0]
            store(output.y[row], 0, head * size + j, normed * gate)
    restore_subnormals(mode)


@jit
def _convolve(y: Array, convolution: Convolution, row: int, first: int, remembers: bool) -> None:
    """SiLU of the channels from `first` on. If it `remembers`, it fills their new history."""
    history, new_history = convolution.history[row], convolution.new_history[row]
    for j in range(0, y.shape[1], LANES):
        x = load(convolution.x[row], 0, first + j)
        z = x * load(convolution.weight, 0, first + j)
        for lag in range(1, len(convolution.weight)):
            if remembers:
                store(new_history, len(history) - lag, first + j, x)
            x = load(history, len(history) - lag, first + j)
            z += x * load(convolution.weight, lag, first + j)
        store(y, 0, j, silu(z)[0])


@jit
def _gate_values(features: Array, gates: Gates, head: int) -> tuple[float, float, float]:
    """θ, η and β."""
    if not gates.write:
        return 0.0, 0.0, 1.0
    strength, eta, beta = write_strength(_logit(features, gates.strength, head), gates.dead_zone), 0.0, 1.0
    if len(gates.momentum.weight):
        eta = gates.max_momentum * sigmoid(_logit(features, gates.momentum, head))
    if len(gates.forgetting.weight):
        beta = math.exp(-strength * softplus(_logit(features, gates.forgetting, head)))
    return gates.max_lr * strength, eta, beta


@jit
def _logit(features: Array, logit: Logit, head: int) -> float:
    return row_dot(features, logit.weight[head:], 0) + logit.bias[head]


@jit
def _find_errors(scratch: Scratch, lower: Layer, upper: Layer, options: Options) -> None:
    """Each layer's δ, and the upper one's input."""
    x, error = scratch.hidden if options.deep else scratch.k, scratch.error
    if options.deep:
        clear(scratch.z, 0, 1)
        add_row_product(scratch.z, scratch.k, lower.anchor)
        activate(x, scratch.z, 1)
    clear(error, 0, 1)
    if options.squared:
        add_row_product(error, x, upper.W if options.delta else upper.anchor)
    if options.squared and options.deep:
        add(error, scratch.k, 1.0, 1)
    scale = 1 / max(row_dot(x, x, 0), 1) if options.delta else 1.0
    for j in range(0, error.shape[1], LANES):
        store(error, 0, j, scale * (load(error, 0, j) - load(scratch.v, 0, j)))

    back = scratch.hidden_error
    for i in range(back.shape[1]):
        sums = zeros(error)
        for j in range(0, error.shape[1], LANES):
            fetch_ahead(upper.anchor, i, j)
            sums += load(error, 0, j) * load(upper.anchor, i, j)
        back[0, i] = total(sums)
    for j in range(0, back.shape[1], LANES):
        store(back, 0, j, options.hidden_rate * load(back, 0, j) * silu(load(scratch.z, 0, j))[1])


@jit
def add_row_product(y: Array, x: Array, W: Array) -> None:
    for i in range(len(W)):
        for j in range(0, W.shape[1], LANES):
            fetch_ahead(W, i, j)
            store(y, 0, j, load(y, 0, j) + spread(x, 0, i) * load(W, i, j))


@jit
def _write(
    new: Layer,
    old: Layer,
    x: Array,
    delta: Array,
    gates: tuple[float, ...],
    h: Array,
    y: Array,
    options: Options,
) -> None:
    """Writes xᵀδ, and reads y = hW."""
    theta, eta, beta = (zeros(y) + gates[0], zeros(y) + gates[1], zeros(y) + gates[2])
    clear(y, 0, 1)
    for i in range(len(old.W)):
        step = theta * spread(x, 0, i)
        for j in range(0, y.shape[1], LANES):
            for matrix in (old.S, old.W, old.initial, new.S, new.W):
                fetch_ahead(matrix, i, j)
            S = eta * load(old.S, i, j) - step * load(delta, 0, j)
            R = load(old.initial, i, j) if options.to_initial else zeros(y)
            W = beta * load(old.W, i, j) + ((1 - beta) * R + S)
            store(new.S, i, j, S)
            store(new.W, i, j, W)
            store(y, 0, j, load(y, 0, j) + spread(h, 0, i) * W)


def run(
    update: Update,
    qkv: Convolution,
    features: Convolution,
    gates: Gates,
    state: Start,
    output: Output,
) -> tuple[Weights, Weights]:
    """Fills the new histories and `output.y`. Returns the new W and S."""
    depth, dtype = len(state.weights), state.weights[0].dtype
    W, S = (
        tuple([torch.empty_like(w, memory_format=torch.contiguous_format) for w in matrices])
        for matrices in (state.weights, state.momentum)
    )
    lower, upper = old = layers_of(state, quick_array)
    new_upper = Layer(W[-1].numpy(), S[-1].numpy(), upper.anchor, upper.initial)
    new_lower = Layer(W[0].numpy(), S[0].numpy(), lower.anchor, lower.initial) if depth == 2 else lower
    batch, heads, _, size = upper.W.shape
    launch(
        step,
        dtype,
        batch * heads,
        2 * (lower.W.size + upper.W.size),
        options_of(update, depth),
        qkv,
        features,
        gates,
        old,
        (new_lower, new_upper),
        output,
        scratch=partial(thread_buffers, _scratch, (size, lower.W.shape[3], features.x.shape[2]), dtype),
    )
    return W, S


def _scratch(new: Any, size: int, hidden: int, features: int) -> Scratch:
    widths = *[size] * 3, features, *[hidden] * 4, size, size
    return Scratch._make([*(new(1, width) for width in widths), new(1)])


# MAC's recall for one decoded token: its query's convolution, and a read of the memory without a write.


Shape = tuple[int, ...]


class RecallScratch(NamedTuple):
    """Each is a matrix of one row."""

    q: Array
    hidden: Array
    scale: Array


def recall(
    first: int,
    stop: int,
    scratch: RecallScratch,
    queries: Convolution,
    lower: Array,
    upper: Array,
    epsilon: float,
    y: Array,
) -> None:
    """For memories `first` up to `stop`. `y` has a row for each. At depth 1, `lower` has no columns."""
    mode, heads, size = flush_subnormals(), upper.shape[1], upper.shape[3]
    for memory in range(first, stop):
        row, head = divmod(memory, heads)
        read = y[memory : memory + 1]
        _convolve(scratch.q, queries, row, head * size, True)
        normalize_rows(scratch.q, scratch.scale, epsilon, 1)
        if lower.shape[3]:
            clear(scratch.hidden, 0, 1)
            add_row_product(scratch.hidden, scratch.q, lower[row, head])
            activate(scratch.hidden, scratch.hidden, 1)
            copy(read, scratch.q, 1)
            add_row_product(read, scratch.hidden, upper[row, head])
        else:
            clear(read, 0, 1)
            add_row_product(read, scratch.q, upper[row, head])
    restore_subnormals(mode)


def recall_fits(x: Shape, taps: Shape, history: Shape, weights: list[Shape]) -> bool:
    """Whether `run_recall` takes arguments of these shapes. The kernel checks no index."""
    batch, heads, size, hidden = weights[0]
    layers = [(size, size)] if len(weights) == 1 else [(size, hidden), (hidden, size)]
    return (
        size % LANES == hidden % LANES == 0
        and weights == [(batch, heads, *each) for each in layers]
        and x == (batch, 1, heads * size) == (batch, 1, taps[1])
        and history == (batch, taps[0] - 1, heads * size)
    )


def run_recall(
    x: Array, taps: Array, history: Array, weights: list[Array], epsilon: float
) -> tuple[Array, Tensor]:
    """The reads, shaped like `x`, and the convolution's next history. They must pass `recall_fits`."""
    upper = weights[-1]
    batch, heads, _, size = upper.shape
    if x.shape != (batch, 1, heads * size):  # A hook on the projection could have changed it.
        raise ValueError(f"the queries must be {[batch, 1, heads * size]}, got {list(x.shape)}")
    lower = weights[0] if len(weights) == 2 else np.empty((batch, heads, size, 0), x.dtype)
    dtype = torch.float32 if x.itemsize == 4 else torch.float64
    y, after = np.empty_like(x), torch.empty(history.shape, dtype=dtype, device="cpu")
    launch(
        recall,
        dtype,
        batch * heads,
        lower.size + upper.size,
        Convolution(x, taps, history, after.numpy()),
        lower,
        upper,
        epsilon,
        y.reshape(batch * heads, size),
        scratch=partial(thread_buffers, _recall_scratch, (size, lower.shape[3]), dtype),
    )
    return y, after


def _recall_scratch(new: Any, size: int, hidden: int) -> RecallScratch:
    return RecallScratch(new(1, size), new(1, hidden), new(1))
