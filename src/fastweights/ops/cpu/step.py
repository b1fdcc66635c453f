"""A memory layer's whole step for one decoded token, from its first projections to its last.

A step does little arithmetic. Its cost is the number of operations, and the passes over the state. So this is
one call, which reads each matrix in the order that it is stored, and writes the new state beside the old.

Parameters and states come as addresses, from `ops.arrays.address`. `layers/decoding` checks their shapes.
"""

import math
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from fastweights.ops.arrays import TYPES
from fastweights.ops.cpu.launch import flush_subnormals, launch, restore_subnormals
from fastweights.ops.cpu.matrices import add, clear, copy, normalize_rows, row_dot
from fastweights.ops.cpu.passes import options_of, thread_buffers
from fastweights.ops.cpu.pieces import Options, activate
from fastweights.ops.cpu.rows import STREAMED, add_row_product, fetch_ahead, matrix_at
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
from fastweights.ops.network import Update
from fastweights.ops.rules import DELTA

_STREAMS = 6  # the fields of `Matrices`


class Convolution(NamedTuple):
    x: Array  # [batch, 1, channels]
    weight_at: int  # [taps, channels]
    history_at: int  # [batch, taps − 1, channels]
    new_history: Array


class Around(NamedTuple):
    """What comes before a layer's memory, and after it."""

    qkv: Convolution
    features: Convolution  # what the gates are made from
    norm_at: int  # [size]: RMSNorm's weight
    gate: Array  # [batch, 1, heads × size], before SiLU
    y: Array
    trace: Array  # [6, batch, 1, heads]: the fields of a `MemoryTrace`
    epsilon: float


class Stack(NamedTuple):
    """One layer of all memories: the addresses of `Matrices`, each `[batch, heads, rows, columns]`."""

    at: tuple[int, ...]
    rows: int
    columns: int


Network = tuple[Stack, Stack]
NO_LAYER = Stack((0,) * 6, 0, 0)  # the lower one, at depth 1


class Matrices(NamedTuple):
    """One layer's state in one memory."""

    W: Array
    S: Array  # It is not read if η is 0.
    anchor: Array
    initial: Array
    new_W: Array
    new_S: Array  # It has no rows if its address is 0, for a memory that keeps no S.


class Rates(NamedTuple):
    """One token's gates."""

    logit: float
    strength: float
    theta: float
    eta: float
    log_beta: float


class Scratch(NamedTuple):
    """For one memory. Each is a matrix of one row."""

    q: Array
    k: Array
    v: Array
    z: Array
    hidden: Array
    hidden_error: Array
    hidden_read: Array
    error: Array
    read: Array
    scale: Array


# A thread has one buffer, which the kernels cut up. Numba would take longer over each array than they do.
_SCRATCH_ROWS = len(Scratch._fields)


@jit
def _scratch(buffer: Array, size: int, hidden: int, out: int) -> Scratch:
    """In the first rows of `buffer`."""
    at, apart = np.intp(buffer.ctypes.data), buffer.strides[0]
    return Scratch(
        matrix_at(at, buffer, 0, 1, size),
        matrix_at(at + apart, buffer, 0, 1, size),
        matrix_at(at + 2 * apart, buffer, 0, 1, out),
        matrix_at(at + 3 * apart, buffer, 0, 1, hidden),
        matrix_at(at + 4 * apart, buffer, 0, 1, hidden),
        matrix_at(at + 5 * apart, buffer, 0, 1, hidden),
        matrix_at(at + 6 * apart, buffer, 0, 1, hidden),
        matrix_at(at + 7 * apart, buffer, 0, 1, out),
        matrix_at(at + 8 * apart, buffer, 0, 1, out),
        buffer[9],
    )


def _buffer(new: Any, rows: int, width: int) -> Array:
    return new(rows, width)


# What every memory's step is made of.


@jit
def _one_memory(layer: Stack, memory: int, like: Array) -> Matrices:
    at, rows, columns = layer
    return Matrices(
        matrix_at(at[0], like, memory, rows, columns),
        matrix_at(at[1], like, memory, rows, columns),
        matrix_at(at[2], like, memory, rows, columns),
        matrix_at(at[3], like, memory, rows, columns),
        matrix_at(at[4], like, memory, rows, columns),
        matrix_at(at[5], like, memory, rows if at[5] else 0, columns),
    )


@jit
def _convolve(y: Array, convolution: Convolution, row: int, first: int, remembers: bool) -> None:
    """SiLU of the channels from `first` on. If it `remembers`, it fills their new history."""
    new_history, (_, reach, channels) = convolution.new_history[row], convolution.new_history.shape
    weight = matrix_at(convolution.weight_at, y, 0, reach + 1, channels)
    history = matrix_at(convolution.history_at, y, row, reach, channels)
    for j in range(0, y.shape[1], LANES):
        x = load(convolution.x[row], 0, first + j)
        z = x * load(weight, 0, first + j)
        for lag in range(1, reach + 1):
            if remembers:
                store(new_history, reach - lag, first + j, x)
            x = load(history, reach - lag, first + j)
            z += x * load(weight, lag, first + j)
        store(y, 0, j, silu(z)[0])


@jit
def _begin(scratch: Scratch, around: Around, row: int, head: int) -> None:
    """The head's q, k and v."""
    heads, size = around.trace.shape[3], scratch.q.shape[1]
    for part, vector in enumerate((scratch.q, scratch.k, scratch.v)):
        _convolve(vector, around.qkv, row, (part * heads + head) * size, True)
        normalize_rows(vector, scratch.scale, around.epsilon, 1)


@jit
def _finish(around: Around, read: Array, surprise: float, rates: Rates, row: int, head: int) -> None:
    """The head's part of y, and of the trace."""
    size = read.shape[1]
    norm = matrix_at(around.norm_at, read, 0, 1, size)
    scale = 1 / math.sqrt(row_dot(read, read, 0) / size + around.epsilon)
    for j in range(0, size, LANES):
        normed = scale * load(read, 0, j) * load(norm, 0, j)
        gate = silu(load(around.gate[row], 0, head * size + j))[0]
        store(around.y[row], 0, head * size + j, normed * gate)
    fields = surprise, rates.strength, rates.theta, rates.eta, -math.expm1(rates.log_beta), rates.logit
    for i, value in enumerate(fields):
        around.trace[i, row, 0, head] = value


@jit
def _read(y: Array, x: Array, hidden: Array, lower: Array, upper: Array) -> None:
    """y = M(x). `hidden` is a buffer."""
    if hidden.size:
        clear(hidden, 0, 1)
        add_row_product(hidden, x, lower)
        activate(hidden, hidden, 1)
        copy(y, x, 1)
    else:
        clear(y, 0, 1)
    add_row_product(y, hidden if hidden.size else x, upper)


@jit
def _learn(scratch: Scratch, lower: Matrices, upper: Matrices, rates: Rates, options: Options) -> float:
    """Writes the pair k and v, and reads q. Returns the surprise."""
    surprise = _find_errors(scratch, lower, upper, options)
    if options.deep:
        _write(lower, scratch.k, scratch.hidden_error, rates, scratch.q, scratch.z, options)
        activate(scratch.hidden_read, scratch.z, 1)
    x, h = (scratch.hidden, scratch.hidden_read) if options.deep else (scratch.k, scratch.q)
    _write(upper, x, scratch.error, rates, h, scratch.read, options)
    if options.deep:
        add(scratch.read, scratch.q, 1.0, 1)
    return surprise


@jit
def _find_errors(scratch: Scratch, lower: Matrices, upper: Matrices, options: Options) -> float:
    """Each layer's δ, and the upper one's input. Returns the loss."""
    x, error = scratch.hidden if options.deep else scratch.k, scratch.error
    if options.deep:
        clear(scratch.z, 0, 1)
        add_row_product(scratch.z, scratch.k, lower.anchor)
        activate(x, scratch.z, 1)
    if options.less_anchor:
        clear(error, 0, 1)
        add_row_product(error, x, upper.anchor)
        add(scratch.v, error, -1.0, 1)
    clear(error, 0, 1)
    add_row_product(error, x, upper.W if options.delta else upper.anchor)
    if options.deep:
        add(error, scratch.k, 1.0, 1)
    scale, losses = 1 / max(row_dot(x, x, 0), 1) if options.delta else 1.0, zeros(error)
    for j in range(0, error.shape[1], LANES):
        output, v = load(error, 0, j), load(scratch.v, 0, j)
        miss = output - v if options.squared else 0 - v
        losses += 0.5 * miss * miss if options.squared else output * miss
        store(error, 0, j, scale * miss)

    back = scratch.hidden_error
    for i in range(back.shape[1]):
        sums = zeros(error)
        for j in range(0, error.shape[1], LANES):
            fetch_ahead(upper.anchor, i, j)
            sums += load(error, 0, j) * load(upper.anchor, i, j)
        back[0, i] = total(sums)
    for j in range(0, back.shape[1], LANES):
        store(back, 0, j, options.hidden_rate * load(back, 0, j) * silu(load(scratch.z, 0, j))[1])
    return np.float64(total(losses))


@jit
def _write(
    layer: Matrices, x: Array, delta: Array, rates: Rates, h: Array, y: Array, options: Options
) -> None:
    """Writes xᵀδ, and reads y = hW."""
    theta, eta, beta = zeros(y) + rates.theta, zeros(y) + rates.eta, zeros(y) + math.exp(rates.log_beta)
    clear(y, 0, 1)
    for i in range(len(layer.W)):
        step = theta * spread(x, 0, i)
        for j in range(0, y.shape[1], LANES):
            fetch_ahead(layer.W, i, j)
            fetch_ahead(layer.new_W, i, j)
            S, R = 0 - step * load(delta, 0, j), zeros(y)
            if rates.eta != 0:  # A matrix that has no effect is not fetched.
                fetch_ahead(layer.S, i, j)
                S += eta * load(layer.S, i, j)
            if options.to_initial:
                fetch_ahead(layer.initial, i, j)
                R = load(layer.initial, i, j)
            W = beta * load(layer.W, i, j) + ((1 - beta) * R + S)
            if len(layer.new_S):
                fetch_ahead(layer.new_S, i, j)
                store(layer.new_S, i, j, S)
            store(layer.new_W, i, j, W)
            store(y, 0, j, load(y, 0, j) + spread(h, 0, i) * W)


def _launch(kernel: Any, around: Around, weights: int, buffer: tuple[int, int], *arguments: Any) -> None:
    """Runs `kernel` on each row and head. `buffer` is the shape of a thread's."""
    dtype, count = TYPES[around.y.dtype], around.trace.size // len(around.trace)
    buffers = partial(thread_buffers, _buffer, buffer, dtype)
    launch(kernel, dtype, count, count * weights * _STREAMS * STREAMED, around, *arguments, scratch=buffers)


# `NeuralMemory`.


class Gates(NamedTuple):
    # Each has the addresses of a weight, `[heads, features]`, and a bias. They are 0 if the gate is off.
    strength: tuple[int, int]
    momentum: tuple[int, int]
    forgetting: tuple[int, int]
    max_lr: float
    max_momentum: float
    dead_zone: float
    write: bool


def step(
    first: int,
    stop: int,
    buffer: Array,
    around: Around,
    options: Options,
    gates: Gates,
    state: Network,
) -> None:
    """For memories `first` up to `stop`."""
    mode, heads, size = flush_subnormals(), around.trace.shape[3], state[1].columns
    work = _scratch(buffer, size, state[0].columns, size)
    features = matrix_at(
        np.intp(buffer[_SCRATCH_ROWS:].ctypes.data), buffer, 0, 1, around.features.x.shape[2]
    )
    for memory in range(first, stop):
        row, head = divmod(memory, heads)
        _begin(work, around, row, head)
        _convolve(features, around.features, row, 0, head == 0)
        rates = _rates(features, gates, head)
        lower, upper = _one_memory(state[0], memory, features), _one_memory(state[1], memory, features)
        _finish(around, work.read, _learn(work, lower, upper, rates, options), rates, row, head)
    restore_subnormals(mode)


@jit
def _rates(features: Array, gates: Gates, head: int) -> Rates:
    logit, strength, eta, log_beta = _logit(features, gates.strength, head), 0.0, 0.0, 0.0
    if gates.write:
        strength = write_strength(logit, gates.dead_zone)
        if gates.momentum[0]:
            eta = gates.max_momentum * sigmoid(_logit(features, gates.momentum, head))
        if gates.forgetting[0]:
            log_beta = -strength * softplus(_logit(features, gates.forgetting, head))
    return Rates(logit, strength, gates.max_lr * strength, eta, log_beta)


@jit
def _logit(features: Array, at: tuple[int, int], head: int) -> float:
    weight, bias = (
        matrix_at(at[0], features, head, 1, features.shape[1]),
        matrix_at(at[1], features, head, 1, 1),
    )
    return np.float64(row_dot(features, weight, 0) + bias[0, 0])


def run(update: Update, around: Around, gates: Gates, state: Network) -> None:
    """Fills the new histories, the new matrices, y and the trace."""
    size, hidden = state[1].columns, state[0].columns
    buffer = _SCRATCH_ROWS + 1, max(size, hidden, around.features.x.shape[2])
    _launch(
        step,
        around,
        size * (2 * hidden or size),
        buffer,
        options_of(update, 2 if hidden else 1),
        gates,
        state,
    )


# `SelfModifyingMemory`. `layers/self_modifying.py` has the equations.


# Its states. The second has the key memories' heads, and then the value memories'.
_MAIN, _KEY_VALUE, _GATE = range(3)
_STATE_OF = _MAIN, _KEY_VALUE, _KEY_VALUE, _GATE


class OwnGates(NamedTuple):
    bias_at: int  # [heads, 2]
    share_bias_at: int  # [3 × heads]: of the key, value and gate memories
    rate: float  # the main memory's share
    dead_zone: float
    bound: float
    write: bool


def self_modifying_step(
    first: int,
    stop: int,
    buffer: Array,
    around: Around,
    options: tuple[Options, ...],
    gates: OwnGates,
    states: tuple[Network, ...],
) -> None:
    """For heads `first` up to `stop`, counted through the batch."""
    mode, heads, size = flush_subnormals(), around.trace.shape[3], states[_MAIN][0].rows
    works = (
        _scratch(buffer, size, states[_MAIN][0].columns, size),
        _scratch(buffer[_SCRATCH_ROWS:], size, states[_KEY_VALUE][0].columns, size),
        _scratch(buffer[2 * _SCRATCH_ROWS :], size, 0, LANES),
    )
    made = _scratch(buffer[3 * _SCRATCH_ROWS :], size, 0, size)
    main, context, k, v = works[_MAIN], made.q, made.k, made.v
    # A gate memory has two columns. It is copied into whole vectors, whose other columns affect nothing.
    at, apart = int(np.intp(buffer[4 * _SCRATCH_ROWS :].ctypes.data)), LANES * buffer.strides[0]
    wide = _one_memory(Stack((at, at, at + apart, at + 2 * apart, at + 3 * apart, 0), size, LANES), 0, k)
    bias, share_bias = (
        matrix_at(gates.bias_at, k, 0, heads, 2),
        matrix_at(gates.share_bias_at, k, 0, 3, heads),
    )
    for each in range(first, stop):
        row, head = divmod(each, heads)
        _begin(main, around, row, head)
        _convolve(context, around.features, row, head * size, True)
        places = each, each + row * heads, each + (row + 1) * heads, each  # of its memories, in their states
        narrow = _one_memory(states[_GATE][1], each, k)
        _copy_columns(wide.W, narrow.W)
        _copy_columns(wide.anchor, narrow.anchor)
        _copy_columns(wide.initial, narrow.initial)

        for i, (source, result) in enumerate(((main.k, k), (main.v, v))):  # equation 86
            lower = _one_memory(states[_KEY_VALUE][0], places[1 + i], k)
            upper = _one_memory(states[_KEY_VALUE][1], places[1 + i], k)
            _read(result, source, works[_KEY_VALUE].z, lower.anchor, upper.anchor)
            normalize_rows(result, main.scale, around.epsilon, 1)
        logits = works[_GATE].read
        clear(logits, 0, 1)
        add_row_product(logits, context, wide.anchor)
        logit = np.float64(logits[0, 0] + bias[head, 0])
        strength = write_strength(logit, gates.dead_zone) * gates.write
        log_beta = -strength * softplus(np.float64(logits[0, 1] + bias[head, 1]))

        for memory, kind in enumerate(_STATE_OF):
            work, lower = works[kind], _one_memory(states[kind][0], places[memory], k)
            upper = wide if kind == _GATE else _one_memory(states[kind][1], places[memory], k)
            copy(work.k, k, 1)
            _read(work.v, v, work.z, lower.anchor, upper.anchor)  # 87
            if kind == _GATE:
                for j in range(narrow.W.shape[1]):
                    work.v[0, j] = gates.bound * math.tanh(work.v[0, j] / gates.bound)
            else:
                normalize_rows(work.v, work.scale, around.epsilon, 1)
            share = gates.rate if kind == _MAIN else sigmoid(np.float64(share_bias[memory - 1, head]))
            rates = Rates(logit, strength, share * strength, 0.0, log_beta)
            surprise = _learn(work, lower, upper, rates, options[kind])  # 90
            if kind == _MAIN:
                _finish(around, work.read, surprise, rates, row, head)
        _copy_columns(narrow.new_W, wide.new_W)
    restore_subnormals(mode)


@jit
def _copy_columns(target: Array, source: Array) -> None:
    """Those that both have."""
    for i in range(len(source)):
        for j in range(min(target.shape[1], source.shape[1])):
            target[i, j] = source[i, j]


def run_self_modifying(
    chunk_sizes: tuple[int, ...], squared: bool, around: Around, gates: OwnGates, states: tuple[Network, ...]
) -> None:
    """As `run`, for the main memories, the key and value memories, and the gate memories."""
    main, key_value = states[_MAIN][0], states[_KEY_VALUE][0]
    buffer = 4 * (_SCRATCH_ROWS + LANES), max(main.rows, main.columns, key_value.columns)
    weights = 2 * main.rows * (main.columns + 2 * key_value.columns)
    _launch(self_modifying_step, around, weights, buffer, _own_options(chunk_sizes, squared), gates, states)


@cache
def _own_options(chunk_sizes: tuple[int, ...], squared: bool) -> tuple[Options, ...]:
    updates = (Update(DELTA, "initial", size) for size in chunk_sizes)
    return tuple(options_of(update, depth, squared) for update, depth in zip(updates, (2, 2, 1), strict=True))


# MAC's recall: its query's convolution, and a read of the memory without a write.


def convolve(first: int, stop: int, scale: Array, convolution: Convolution, epsilon: float, y: Array) -> None:
    """For heads `first` up to `stop`, counted through the batch. `y` has a row for each."""
    size = y.shape[1]
    for each in range(first, stop):
        row, head = divmod(each, convolution.x.shape[2] // size)
        _convolve(y[each:], convolution, row, head * size, True)
        normalize_rows(y[each:], scale, epsilon, 1)


def run_convolution(convolution: Convolution, heads: int, epsilon: float) -> Array:
    """`[batch, 1, heads, size]`, each of unit length. It fills the new history."""
    x = convolution.x
    y = np.empty((len(x) * heads, x.shape[2] // heads), x.dtype)
    scale = partial(np.empty, 1, x.dtype)
    launch(convolve, TYPES[x.dtype], len(y), 0, convolution, epsilon, y, scratch=scale)
    return y.reshape(len(x), 1, heads, y.shape[1])


def recall(first: int, stop: int, hidden: Array, q: Array, lower_at: int, upper_at: int, y: Array) -> None:
    """For memories `first` up to `stop`. `q` and `y` have a row for each."""
    mode, size, width = flush_subnormals(), q.shape[1], hidden.shape[1]
    for memory in range(first, stop):
        lower, upper = (
            matrix_at(lower_at, q, memory, size, width),
            matrix_at(upper_at, q, memory, width or size, size),
        )
        _read(y[memory:], q[memory:], hidden, lower, upper)
    restore_subnormals(mode)


def run_recall(q: Array, lower_at: int, upper_at: int, hidden: int) -> Array:
    """The reads for `q` `[..., size]`, shaped like it. At depth 1, `hidden` is 0."""
    size = q.shape[-1]
    y, buffer = np.empty_like(q), partial(np.empty, (1, hidden), q.dtype)
    arguments = q.reshape(-1, size), lower_at, upper_at, y.reshape(-1, size)
    launch(
        recall,
        TYPES[q.dtype],
        q.size // size,
        STREAMED * q.size * (2 * hidden or size),
        *arguments,
        scratch=buffer,
    )
    return y
