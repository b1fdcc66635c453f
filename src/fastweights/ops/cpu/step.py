"""A memory layer's whole step for one decoded token, from its first projections to its last.

A step does little arithmetic. Its cost is the number of operations, and the passes over the state. So this is
one call, which reads each matrix in the order that it is stored, and writes the new state beside the old.

A task is one head, counted through the batch. Parameters and states come as addresses, which
`layers/decoding` finds and checks.
"""

import math
from typing import NamedTuple

import numpy as np

from fastweights.ops.cpu.elementwise import (
    activate,
    add,
    clear,
    copy,
    dot,
    normalize,
    scale,
    sigmoid,
    silu,
    softplus,
    times_slope,
    write_strength,
)
from fastweights.ops.cpu.launch import for_each_task
from fastweights.ops.cpu.pieces import Options
from fastweights.ops.cpu.rows import add_row_product, dot_each, fetch_ahead, normalize_row
from fastweights.ops.cpu.vectors import Array, array_at, every, jit, load, local, spread, store, zeros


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


class Matrices(NamedTuple):
    """One layer's state in one memory."""

    W: Array
    S: Array  # It is not read if η is 0.
    anchor: Array
    initial: Array
    new_W: Array
    new_S: Array  # It has no rows if its address is 0, for a memory that keeps no S.


# One layer of all memories: the addresses of `Matrices`, each `[batch, heads, in, out]`, and those sizes.
Stack = tuple[tuple[int, ...], int, int]
Network = tuple[Stack, Stack]
NO_LAYER: Stack = (0,) * 6, 0, 0  # the lower one, at depth 1


class Rates(NamedTuple):
    """One token's gates."""

    logit: float
    strength: float
    theta: float
    eta: float
    log_beta: float


# What every memory's step is made of.


@jit
def _matrices(stack: Stack, memory: int, like: Array) -> Matrices:
    at, rows, columns = stack
    before = memory * rows * columns * like.itemsize
    return Matrices(
        array_at(at[0] + before, like, rows, columns),
        array_at(at[1] + before, like, rows, columns),
        array_at(at[2] + before, like, rows, columns),
        array_at(at[3] + before, like, rows, columns),
        array_at(at[4] + before, like, rows, columns),
        array_at(at[5] + before, like, rows if at[5] else 0, columns),
    )


@jit
def _convolve(y: Array, convolution: Convolution, row: int, first: int, remembers: bool) -> None:
    """SiLU of the channels from `first` on. If it `remembers`, it fills their new history."""
    batch, reach, channels = convolution.new_history.shape
    weight = array_at(convolution.weight_at, y, reach + 1, channels)
    history = array_at(convolution.history_at, y, batch, reach, channels)
    for j in every(y):
        x = load(convolution.x, row, 0, first + j)
        z = x * load(weight, 0, first + j)
        for lag in range(1, reach + 1):
            if remembers:
                store(convolution.new_history, row, reach - lag, first + j, x)
            x = load(history, row, reach - lag, first + j)
            z += x * load(weight, lag, first + j)
        store(y, j, silu(z)[0])


@jit
def _begin(qkv: Array, around: Around, row: int, head: int) -> None:
    """Fills the head's q, k and v."""
    for part, vector in enumerate(qkv):
        _convolve(vector, around.qkv, row, (part * around.trace.shape[3] + head) * len(vector), True)
        normalize(vector, around.epsilon)


@jit
def _finish(around: Around, read: Array, surprise: float, rates: Rates, row: int, head: int) -> None:
    """The head's part of y, and of the trace."""
    normalize_row(read, read, around.norm_at, around.epsilon)
    for j in every(read):
        at = head * len(read) + j
        store(around.y, row, 0, at, load(read, j) * silu(load(around.gate, row, 0, at))[0])
    fields = surprise, rates.strength, rates.theta, rates.eta, -math.expm1(rates.log_beta), rates.logit
    for i, value in enumerate(fields):
        around.trace[i, row, 0, head] = value


@jit
def _read(y: Array, x: Array, lower: Array, upper: Array) -> None:
    """y = M(x)."""
    hidden = local(x, lower.shape[1])
    clear(y)
    if lower.size:
        add_row_product(hidden, x, lower)
        activate(hidden, hidden)
        copy(y, x)
    add_row_product(y, hidden if lower.size else x, upper)


@jit
def _learn(
    y: Array, q: Array, k: Array, v: Array, lower: Matrices, upper: Matrices, rates: Rates, options: Options
) -> float:
    """Writes the pair k and v, and reads q into y. Returns the surprise. It may overwrite v."""
    (z, hidden, back, hidden_read), error = local(k, 4, lower.W.shape[1]), local(k, len(v))
    x, h = (hidden, hidden_read) if options.deep else (k, q)
    if options.deep:
        add_row_product(z, k, lower.anchor)
        activate(hidden, z)
    if options.less_anchor:
        add_row_product(error, x, upper.anchor)
        add(v, error, -1.0)
        clear(error)
    if options.deep:
        copy(error, k)
    add_row_product(error, x, upper.W if options.delta else upper.anchor)  # So far, it is M(k).
    surprise = -dot(error, v)
    if not options.squared:
        clear(error)
    add(error, v, -1.0)
    surprise = dot(error, error) / 2 if options.squared else surprise
    if options.delta:
        scale(error, error, 1 / max(dot(x, x), 1))

    if options.deep:
        dot_each(back, upper.anchor, error, True)
        times_slope(back, back, z)
        scale(back, back, options.hidden_rate)
        write(lower, k, back, rates, options.to_initial, q, z)
        activate(hidden_read, z)
    write(upper, x, error, rates, options.to_initial, h, y)
    if options.deep:
        add(y, q, 1.0)
    return np.float64(surprise)


@jit
def write(
    layer: Matrices, x: Array, delta: Array, rates: Rates, to_initial: bool, h: Array, y: Array
) -> None:
    """Writes xᵀδ, and reads y = hW."""
    theta, eta, beta = zeros(y) + rates.theta, zeros(y) + rates.eta, zeros(y) + math.exp(rates.log_beta)
    clear(y)
    for i in range(len(layer.W)):
        step = theta * spread(x, i)
        for j in every(y):
            at, S, R = i * len(y) + j, 0 - step * load(delta, j), zeros(y)
            fetch_ahead(layer.W, at)
            fetch_ahead(layer.new_W, at)
            if rates.eta != 0:  # A matrix that has no effect is not fetched.
                fetch_ahead(layer.S, at)
                S += eta * load(layer.S, at)
            if to_initial:
                fetch_ahead(layer.initial, at)
                R = load(layer.initial, at)
            W = beta * load(layer.W, at) + ((1 - beta) * R + S)
            if len(layer.new_S):
                fetch_ahead(layer.new_S, at)
                store(layer.new_S, at, S)
            store(layer.new_W, at, W)
            store(y, j, load(y, j) + spread(h, i) * W)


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


@for_each_task
def step(task: int, around: Around, options: Options, gates: Gates, state: Network) -> None:
    """Fills the new histories, the new matrices, y and the trace."""
    (row, head), size = divmod(task, around.trace.shape[3]), state[1][2]
    qkv, read, features = (
        local(around.y, 3, size),
        local(around.y, size),
        local(around.y, around.features.x.shape[2]),
    )
    _begin(qkv, around, row, head)
    _convolve(features, around.features, row, 0, head == 0)
    logit, strength, eta, log_beta = _logit(features, gates.strength, head), 0.0, 0.0, 0.0
    if gates.write:
        strength = write_strength(logit, gates.dead_zone)
        if gates.momentum[0]:
            eta = gates.max_momentum * sigmoid(_logit(features, gates.momentum, head))
        if gates.forgetting[0]:
            log_beta = -strength * softplus(_logit(features, gates.forgetting, head))
    rates = Rates(logit, strength, gates.max_lr * strength, eta, log_beta)
    lower, upper = _matrices(state[0], task, read), _matrices(state[1], task, read)
    surprise = _learn(read, qkv[0], qkv[1], qkv[2], lower, upper, rates, options)
    _finish(around, read, surprise, rates, row, head)


@jit
def _logit(features: Array, at: tuple[int, int], head: int) -> float:
    weight, bias = array_at(at[0], features, head + 1, len(features)), array_at(at[1], features, head + 1)
    return np.float64(dot(features, weight[head]) + bias[head])


# `SelfModifyingMemory`. `layers/self_modifying.py` has the equations.


class OwnSettings(NamedTuple):
    bias_at: int  # [heads, 2]
    share_bias_at: int  # [3, heads]: of the key, value and gate memories
    rate: float  # the main memory's share
    dead_zone: float
    bound: float
    write: bool
    chunk_sizes: tuple[int, int]  # the main memory's, and the others'
    less_anchor: bool


@for_each_task
def self_modifying_step(task: int, around: Around, own: OwnSettings, states: tuple[Network, ...]) -> None:
    """As `step`. The states hold the main memories, the key and then the value memories, and the gates'."""
    heads, size, like = around.trace.shape[3], states[0][0][1], around.y
    (row, head), qkv, made, logits = (
        divmod(task, heads),
        local(like, 3, size),
        local(like, 2, size),
        local(like, 2),
    )
    (k, v), (context, target, read), gates = made, local(like, 3, size), _matrices(states[2][1], task, like)
    bias, share_bias = array_at(own.bias_at, k, heads, 2), array_at(own.share_bias_at, k, 3, heads)
    places = (0, task), (1, task + row * heads), (1, task + (row + 1) * heads)  # of the deep memories
    _begin(qkv, around, row, head)
    _convolve(context, around.features, row, head * size, True)

    for i, (state, place) in enumerate(places[1:]):  # equation 86
        lower, upper = _matrices(states[state][0], place, k), _matrices(states[state][1], place, k)
        _read(made[i], qkv[1 + i], lower.anchor, upper.anchor)
        normalize(made[i], around.epsilon)
    add_row_product(logits, context, gates.anchor)
    logit = np.float64(logits[0] + bias[head, 0])
    strength = write_strength(logit, own.dead_zone) * own.write
    log_beta = -strength * softplus(np.float64(logits[1] + bias[head, 1]))

    for i, (state, place) in enumerate(places):
        lower, upper = _matrices(states[state][0], place, k), _matrices(states[state][1], place, k)
        _read(target, v, lower.anchor, upper.anchor)  # 87
        normalize(target, around.epsilon)
        share = sigmoid(np.float64(share_bias[i - 1, head])) if i else own.rate
        rates, hidden_rate = (
            Rates(logit, strength, share * strength, 0.0, log_beta),
            1 / own.chunk_sizes[state],
        )
        options = Options(True, True, True, True, True, hidden_rate, own.less_anchor)
        surprise = _learn(read, qkv[0], k, target, lower, upper, rates, options)  # 90
        if i == 0:
            _finish(around, read, surprise, rates, row, head)
    _teach_gates(gates, k, v, sigmoid(np.float64(share_bias[2, head])) * strength, math.exp(log_beta), own)


@jit
def _teach_gates(layer: Matrices, k: Array, v: Array, theta: float, beta: float, own: OwnSettings) -> None:
    """The same for the gate memory, whose two columns fill no vector. Its target is bounded."""
    (target, output), rate = local(k, 2, 2), theta / max(dot(k, k), 1)
    add_row_product(target, v, layer.anchor)
    add_row_product(output, k, layer.W)
    if own.less_anchor:
        add_row_product(output, k, layer.anchor)
    for j in range(2):
        step = rate * (output[j] - own.bound * math.tanh(target[j] / own.bound))
        for i in range(len(k)):
            layer.new_W[i, j] = beta * layer.W[i, j] + ((1 - beta) * layer.initial[i, j] - step * k[i])


# MAC's recall: its query's convolution, and a read without a write. `y` is `[batch, 1, heads, size]`.


@for_each_task
def convolve(task: int, convolution: Convolution, epsilon: float, y: Array) -> None:
    """It scales each head to unit length, and fills the new history."""
    row, head = divmod(task, y.shape[2])
    _convolve(y[row, 0, head], convolution, row, head * y.shape[3], True)
    normalize(y[row, 0, head], epsilon)


@for_each_task
def recall(task: int, q: Array, lower_at: int, upper_at: int, hidden: int, y: Array) -> None:
    """At depth 1, `hidden` is 0."""
    (row, head), size = divmod(task, y.shape[2]), y.shape[3]
    lower, upper = (
        array_at(lower_at, q, task + 1, size, hidden),
        array_at(upper_at, q, task + 1, hidden or size, size),
    )
    _read(y[row, 0, head], q[row, 0, head], lower[task], upper[task])
