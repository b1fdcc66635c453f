"""A converted model's decoded token: one block's sliding attention, and the step of its heads' memories.

Each is one call in place of about a hundred small operations. `pretrained/sliding.py` and
`layers/head_memory.py` have the equations, and check the shapes.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastweights.ops.cpu.launch import flush_subnormals, launch, quick_array, restore_subnormals
from fastweights.ops.cpu.matrices import clear, copy, row_dot
from fastweights.ops.cpu.passes import thread_buffers
from fastweights.ops.cpu.step import add_row_product
from fastweights.ops.cpu.vectors import (
    LANES,
    Array,
    exp,
    jit,
    load,
    round_up,
    sigmoid,
    softplus,
    spread,
    store,
    total,
    write_strength,
    zeros,
)


class WindowScratch(NamedTuple):
    q: Array  # [group, size], turned
    key: Array  # [1, size], turned
    scores: Array  # [group, window + 1 and padding]


def attend(
    first: int,
    stop: int,
    scratch: WindowScratch,
    q: Array,
    stream: Array,
    sink: Array,
    ages: Array,
    table: tuple[Array, Array],
    scale: float,
    keeps_sink: bool,
    y: Array,
    share: Array,
) -> None:
    """For key heads `first` up to `stop`, counted through the batch.

    A line of `stream` `[batch, window + 1, ·]` or `sink` `[batch, 1, ·]` is all keys, and then all values.
    Line n stands at position n. The first has just left the window, and the last is the token's own.
    """
    mode, scores = flush_subnormals(), scratch.scores
    (group, size), window = scratch.q.shape, stream.shape[1] - 1
    heads = stream.shape[2] // (2 * size)
    for index in range(first, stop):
        row, head = divmod(index, heads)
        keys, values, sink_at = head * size, (heads + head) * size, max(window - ages[row], 0)
        for member in range(group):
            _turn(scratch.q[member:], q[row], head * group + member, 0, table, window)
        scores[:] = -math.inf
        for line in range(sink_at if keeps_sink else max(sink_at, 1), window + 1):
            lines, own = (sink[row], 0) if line == sink_at else (stream[row], line)
            _turn(scratch.key, lines, own, keys, table, line)
            for member in range(group):
                scores[member, line] = scale * row_dot(scratch.key, scratch.q[member:], 0)

        for member in range(group):
            peak, sums, out = -math.inf, zeros(scores), head * group + member
            for line in range(window + 1):
                peak = max(peak, scores[member, line])
            for line in range(0, scores.shape[1], LANES):
                store(scores, member, line, exp(load(scores, member, line) - peak))
                sums += load(scores, member, line)
            mass = total(sums)
            share[row, out] = scores[member, sink_at] / mass
            for j in range(0, size, LANES):
                sums = spread(scores, member, sink_at) * load(sink[row], 0, values + j)
                for line in range(sink_at + 1, window + 1):
                    sums += spread(scores, member, line) * load(stream[row], line, values + j)
                store(y[row], out, j, sums / mass)
    restore_subnormals(mode)


@jit
def _turn(y: Array, x: Array, row: int, column: int, table: tuple[Array, Array], position: int) -> None:
    """`y[0]` is the head that starts at `x[row, column]`, rotated."""
    half = y.shape[1] // 2
    for j in range(0, half, LANES):
        a, b = load(x, row, column + j), load(x, row, column + half + j)
        cos, sin = load(table[0], position, j), load(table[1], position, j)
        store(y, 0, j, a * cos - b * sin)
        store(y, 0, half + j, b * cos + a * sin)


def run_attention(
    q: Tensor,
    stream: Tensor,
    sink: Tensor,
    ages: Tensor,
    table: tuple[Tensor, Tensor],
    scale: float,
    keeps_sink: bool,
) -> tuple[Tensor, Tensor]:
    """The output, shaped like `q` `[batch, 1, query heads, size]`, and the sink's share."""
    (batch, _, query_heads, size), lines, heads = q.shape, stream.shape[1], stream.shape[2] // 2
    queries = quick_array(q[:, 0])
    y, share = np.empty_like(queries), np.empty((batch, query_heads), queries.dtype)
    launch(
        attend,
        q.dtype,
        batch * heads,
        2 * q.numel() * lines,
        queries,
        *(quick_array(x).reshape(batch, -1, 2 * heads * size) for x in (stream, sink)),
        quick_array(ages),
        tuple(map(quick_array, table)),
        float(scale),
        keeps_sink,
        y,
        share,
        scratch=partial(thread_buffers, _window_scratch, (query_heads // heads, size, lines), q.dtype),
    )
    return torch.from_numpy(y[:, None]), torch.from_numpy(share[:, None])


def _window_scratch(new: Any, group: int, size: int, lines: int) -> WindowScratch:
    return WindowScratch(new(group, size), new(1, size), new(group, round_up(lines)))


# The memories.


class Parameters(NamedTuple):
    """`HeadMemory`'s tensors of the same names."""

    chosen: Array
    centre: Array
    whitening: Array
    value_scale: Array
    turn: Array
    shift: Array
    features: Array
    thresholds: Array
    write_weight: Array
    write_bias: Array
    read_weight: Array
    read_bias: Array
    mix: Array
    constant: Array


class Constants(NamedTuple):
    bias_pace: float
    gate_pace: float
    mix_pace: float
    least_length: float
    least_energy: float
    dead_zone: float
    max_lr: float


class MemoryScratch(NamedTuple):
    """Each is a matrix of one row, or of two: the query's and the key's."""

    x: Array
    white: Array  # two rows
    z: Array
    features: Array  # two rows
    value: Array
    error: Array
    y: Array


def step(
    first: int,
    stop: int,
    scratch: MemoryScratch,
    p: Parameters,
    c: Constants,
    q: Array,
    leaving: Array,
    output: Array,
    share: Array,
    old: Array,
    new: Array,
    added: Array,
) -> None:
    """For memories `first` up to `stop`. `old` and `new` are their weights, `[batch, heads, keys, size]`."""
    mode, (_, heads, rows, size) = flush_subnormals(), old.shape
    key_heads, y, error = leaving.shape[1] // 2, scratch.y, scratch.error
    for index in range(first, stop):
        row, own = divmod(index, heads)
        head = p.chosen[own]
        pair = head * key_heads // q.shape[1]
        _features(scratch, p, c, 0, own, q[row, head])
        _features(scratch, p, c, 1, own, leaving[row, pair])
        query, key = scratch.features[:1], scratch.features[1:]
        for j in range(size):
            scratch.value[0, j] = (leaving[row, key_heads + pair, j] - p.centre[2, own, j]) / p.value_scale[
                own, j
            ]

        theta, beta = _write_gates(scratch, p, c, own)
        clear(error, 0, 1)
        add_row_product(error, key, old[row, own])
        for j in range(0, size, LANES):
            miss = theta * (load(error, 0, j) - load(scratch.value, 0, j) / math.sqrt(size))
            read = zeros(y)
            for i in range(rows):
                W = beta * load(old[row, own], i, j) - spread(key, 0, i) * miss
                store(new[row, own], i, j, W)
                read += spread(query, 0, i) * W
            store(y, 0, j, read * math.sqrt(size))

        energy = math.log(row_dot(y, y, 0) / size + c.least_energy) / 2
        g = _read_gate(scratch, p, c, own, 0, share[row, head], energy)
        h = _read_gate(scratch, p, c, own, 1, share[row, head], energy)
        clear(error, 0, 1)
        add_row_product(error, y, p.mix[own])
        for j in range(size):
            recalled = g * p.constant[own, j] + 2 * h * (y[0, j] + c.mix_pace * error[0, j])
            lost = p.centre[2, own, j] - output[row, head, j]
            added[row, own, j] = p.value_scale[own, j] * recalled + g * lost
    restore_subnormals(mode)


@jit
def _features(scratch: MemoryScratch, p: Parameters, c: Constants, side: int, own: int, x: Array) -> None:
    white, features = scratch.white[side:], scratch.features[side:]
    for j in range(len(x)):
        scratch.x[0, j] = x[j] - p.centre[side, own, j]
    clear(white, 0, 1)
    add_row_product(white, scratch.x, p.whitening[side, own])
    copy(scratch.z, p.shift[side, own:], 1)
    add_row_product(scratch.z, white, p.turn[side, own])
    copy(features, p.thresholds[own:], 1)
    add_row_product(features, scratch.z, p.features[own])
    for i in range(features.shape[1]):
        u = (features[0, i] + abs(features[0, i])) / 2
        features[0, i] = u * u * u
    scale = 1 / math.sqrt(row_dot(features, features, 0) + c.least_length**2)
    for i in range(0, features.shape[1], LANES):
        store(features, 0, i, scale * load(features, 0, i))


@jit
def _write_gates(scratch: MemoryScratch, p: Parameters, c: Constants, own: int) -> tuple[float, float]:
    """θ and β."""
    weight, size = p.write_weight[own], scratch.value.shape[1]
    write = _logit(scratch, c, 1, weight, 0) + c.gate_pace * _dot(scratch.value[0], weight[-size:], 0)
    strength = write_strength(write + c.bias_pace * p.write_bias[own, 0], c.dead_zone) ** 2
    if weight.shape[1] == 1:
        return c.max_lr * strength, 1.0
    forget = _logit(scratch, c, 1, weight, 1) + c.gate_pace * _dot(scratch.value[0], weight[-size:], 1)
    return c.max_lr * strength, math.exp(-strength * softplus(forget + c.bias_pace * p.write_bias[own, 1]))


@jit
def _read_gate(
    scratch: MemoryScratch, p: Parameters, c: Constants, own: int, gate: int, share: float, energy: float
) -> float:
    weight = p.read_weight[own]
    logit = _logit(scratch, c, 0, weight, gate) + c.bias_pace * p.read_bias[own, gate]
    return sigmoid(logit + (1 + weight[-2, gate]) * share + weight[-1, gate] * energy)


@jit
def _logit(scratch: MemoryScratch, c: Constants, side: int, weight: Array, gate: int) -> float:
    """The part that the query or the key gives."""
    by_features = _dot(scratch.features[side], weight[scratch.white.shape[1] :], gate)
    return c.gate_pace * _dot(scratch.white[side], weight, gate) + by_features


@jit
def _dot(x: Array, matrix: Array, column: int) -> float:
    sums = 0.0
    for i in range(len(x)):
        sums += x[i] * matrix[i, column]
    return sums


def run_memory(
    parameters: Parameters, constants: Constants, inputs: list[Tensor], weights: Tensor
) -> tuple[Tensor, Tensor]:
    """What to add to the heads' outputs, and the new weights. `inputs` are the first four `HeadInputs`."""
    old, (batch, heads, rows, size) = quick_array(weights), weights.shape
    new, added = torch.empty(weights.shape, dtype=weights.dtype), np.empty((batch, heads, size), old.dtype)
    launch(
        step,
        weights.dtype,
        batch * heads,
        4 * old.size,
        parameters,
        constants,
        *(quick_array(x[:, 0]) for x in inputs),
        old,
        new.numpy(),
        added,
        scratch=partial(thread_buffers, _memory_scratch, (rows, size), weights.dtype),
    )
    return torch.from_numpy(added[:, None]), new


def _memory_scratch(new: Any, rows: int, size: int) -> MemoryScratch:
    return MemoryScratch(
        new(1, size), new(2, size), new(1, size), new(2, rows), *(new(1, size) for _ in range(3))
    )
