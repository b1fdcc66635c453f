"""A converted model's decoded token: one block's sliding attention, its kept pairs, and its heads' memories.

Each is one call in place of about a hundred small operations. `pretrained/sliding.py`, `pretrained/kept.py`
and `layers/head_memory.py` have the equations, and check the shapes.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from llvmlite import ir
from numba import types
from torch import Tensor

from fastweights.ops.cpu.launch import flush_subnormals, launch, quick_array, restore_subnormals
from fastweights.ops.cpu.matrices import clear, copy, row_dot
from fastweights.ops.cpu.matrices import scale as rescale
from fastweights.ops.cpu.passes import thread_buffers
from fastweights.ops.cpu.rows import fetch_ahead
from fastweights.ops.cpu.step import add_row_product
from fastweights.ops.cpu.vectors import (
    LANES,
    Array,
    Emitter,
    Vector,
    exp,
    inlined,
    intrinsic,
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


def bits(x: Tensor) -> Array:
    """`quick_array`, with bfloat16 as int16, as NumPy has no such type. `load_wide` reads it."""
    return quick_array(x.view(torch.int16) if x.dtype == torch.bfloat16 else x)


@intrinsic
def load_wide(_: Any, matrix: Any, row: Any, column: Any) -> Any:
    """`load`, which takes int16 for the upper half of a float32."""
    is_narrow = matrix.dtype == types.int16
    dtype = types.float32 if is_narrow else matrix.dtype

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        emit = Emitter(context, builder, dtype)
        address = emit.address(matrix, *arguments)
        if not is_narrow:
            return emit.load(address)
        narrow, wide = (ir.VectorType(ir.IntType(size), LANES) for size in (16, 32))
        halves = builder.load(builder.bitcast(address, narrow.as_pointer()), typ=narrow, align=2)
        return builder.bitcast(builder.shl(builder.zext(halves, wide), wide([16] * LANES)), emit.type)

    return Vector(dtype)(matrix, types.intp, types.intp), generate


class WindowScratch(NamedTuple):
    q: Array  # [group, size], turned
    key: Array  # [1, size], turned
    scores: Array  # [group, lines and padding]
    sums: Array  # [group, size]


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
    least_share: float,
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
            _score(scratch, line, lines, own, keys, table, line, scale)

        _softmax(scores)
        clear(scratch.sums, 0, group)
        _add_values(scratch, sink_at, sink[row], values)
        _add_values(scratch, sink_at + 1, stream[row, sink_at + 1 :], values)
        copy(y[row, head * group :], scratch.sums, group)
        for member in range(group):
            share[row, head * group + member] = _logarithm(scores[member, sink_at], least_share)
    restore_subnormals(mode)


@inlined
def _score(
    scratch: WindowScratch,
    line: int,
    keys: Array,
    row: int,
    column: int,
    table: tuple[Array, Array],
    position: int,
    scale: float,
) -> None:
    """Fills a `line` of the scores, for the key that starts at `keys[row, column]`."""
    _turn(scratch.key, keys, row, column, table, position)
    for member in range(len(scratch.q)):
        sums = zeros(scratch.q)
        for j in range(0, scratch.q.shape[1], LANES):
            sums += load(scratch.key, 0, j) * load(scratch.q, member, j)
        scratch.scores[member, line] = scale * total(sums)


@jit
def _softmax(scores: Array) -> None:
    """Of each row, in place."""
    for row in range(len(scores)):
        peak, sums = scores[row, 0], zeros(scores)
        for line in range(scores.shape[1]):
            peak = max(peak, scores[row, line])
        for line in range(0, scores.shape[1], LANES):
            store(scores, row, line, exp(load(scores, row, line) - peak))
            sums += load(scores, row, line)
        rescale(scores[row:], scores[row:], 1 / total(sums), 1)


@jit
def _add_values(scratch: WindowScratch, first: int, lines: Array, column: int) -> None:
    """Adds the values that start at `column` to the sums, by the scores from `first` on."""
    for start in range(0, len(lines), LANES):  # A block stays in the nearest cache.
        for member in range(len(scratch.q)):
            for j in range(0, scratch.q.shape[1], LANES):
                sums = load(scratch.sums, member, j)
                for line in range(start, min(start + LANES, len(lines))):
                    sums += spread(scratch.scores, member, first + line) * load_wide(lines, line, column + j)
                store(scratch.sums, member, j, sums)


@jit
def _logarithm(share: float, least: float) -> float:
    return math.log(np.maximum(share, least))  # NaN stays NaN


@inlined
def _turn(y: Array, x: Array, row: int, column: int, table: tuple[Array, Array], position: int) -> None:
    """`y[0]` is the head that starts at `x[row, column]`, rotated."""
    half = y.shape[1] // 2
    for j in range(0, half, LANES):
        a, b = load_wide(x, row, column + j), load_wide(x, row, column + half + j)
        cos, sin = load_wide(table[0], position, j), load_wide(table[1], position, j)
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
    least_share: float,
) -> tuple[Tensor, Tensor]:
    """The output, shaped like `q` `[batch, 1, query heads, size]`, and the log of the sink's share.

    Both are in float32 or wider. The arguments have one type, which is not float16.
    """
    (batch, _, query_heads, size), lines, heads = q.shape, stream.shape[1], stream.shape[2] // 2
    dtype, kind = _wide_types(q)
    y, share = np.empty((batch, 1, query_heads, size), kind), np.empty((batch, 1, query_heads), kind)
    launch(
        attend,
        q.dtype,
        batch * heads,
        2 * y.size * lines,
        bits(q)[:, 0],
        bits(stream).reshape(batch, lines, -1),
        bits(sink).reshape(batch, 1, -1),
        quick_array(ages),
        tuple(map(bits, table)),
        float(scale),
        keeps_sink,
        least_share,
        y[:, 0],
        share[:, 0],
        scratch=partial(thread_buffers, _window_scratch, (query_heads // heads, size, lines), dtype),
    )
    return torch.from_numpy(y), torch.from_numpy(share)


def _wide_types(x: Tensor) -> tuple[torch.dtype, Any]:
    return (torch.float64, np.float64) if x.dtype == torch.float64 else (torch.float32, np.float32)


def _window_scratch(new: Any, group: int, size: int, lines: int) -> WindowScratch:
    return WindowScratch(new(group, size), new(1, size), new(group, round_up(lines)), new(group, size))


# The kept pairs.


class Kept(NamedTuple):
    """`kept.Table`, with each pair in one line."""

    pairs: Array
    worth: Array
    position: Array


class Keeping(NamedTuple):
    """The settings of a `KeptPairs`, and how its block scores."""

    chosen: Array
    bias: Array
    lifetime: int  # the tokens in which a pair loses one unit of priority
    window: int
    reach: int
    scale: float
    least_share: float


def attend_to_kept(
    first: int,
    stop: int,
    scratch: WindowScratch,
    c: Keeping,
    q: Array,
    sink: Array,
    table: tuple[Array, Array],
    leaving: Array,
    worth: Array,
    old: Kept,
    new: Kept,
    y: Array,
    share: Array,
) -> None:
    """For tables `first` up to `stop`. It changes the window's `y` and `share` in place.

    `leaving` `[batch, 2 × key heads, size]` has the type of the pairs. `worth` is its worth for each table.
    """
    mode, (group, size), count = flush_subnormals(), scratch.q.shape, new.worth.shape[2]
    scores = scratch.scores
    for index in range(first, stop):
        row, own = divmod(index, len(c.chosen))
        head, pairs, heads = c.chosen[own], new.pairs[row, own], leaving.shape[1] // 2
        place = 0
        while place < old.worth.shape[2] and (
            old.worth[row, own, place] + old.position[row, own, place] / c.lifetime >= worth[row, own]
        ):
            place += 1

        # The last score stands for the window. The sink's score and its share give that denominator's log.
        scores[:] = -math.inf
        for member in range(group):
            _turn(scratch.q[member:], q[row], head * group + member, 0, table, c.window)
        _score(scratch, count, sink[row], head, 0, table, 0, c.scale)
        for member in range(group):
            scores[member, count] -= share[row, head * group + member] + c.bias[own, member]
            _turn(scratch.q[member:], q[row], head * group + member, 0, table, c.reach)

        filled, held = 0, old.pairs[row, own]
        for line in range(count):
            if line == place:
                for j in range(size):
                    pairs[line, j], pairs[line, size + j] = (
                        leaving[row, head, j],
                        leaving[row, heads + head, j],
                    )
                priority, position = worth[row, own], 0
            else:
                source = line - (line > place)
                for j in range(0, 2 * size, 2 * LANES):
                    fetch_ahead(held, source, j)
                    fetch_ahead(pairs, line, j)
                for j in range(2 * size):
                    pairs[line, j] = held[source, j]
                priority, position = old.worth[row, own, source], old.position[row, own, source]
            new.worth[row, own, line], new.position[row, own, line] = priority, position - 1
            if priority != -math.inf:  # Empty places come last.
                at, filled = min(max(position + c.reach - c.window, 0), c.reach), line + 1
                _score(scratch, line, pairs, line, 0, table, at, c.scale)

        _softmax(scores)
        output = y[row, head * group :]
        for member in range(group):
            rescale(scratch.sums[member:], output[member:], scores[member, count], 1)
            share[row, head * group + member] += _logarithm(scores[member, count], c.least_share)
        _add_values(scratch, 0, pairs[:filled], size)
        copy(output, scratch.sums, group)
    restore_subnormals(mode)


def run_kept(
    keeping: Keeping,
    capacity: int,
    inputs: tuple[Tensor, ...],
    table: tuple[Tensor, Tensor],
    worth: Tensor,
    held: tuple[Tensor, ...],
) -> tuple[Tensor, Tensor, list[Tensor]]:
    """The new output and share, in float32 or wider, and the fields of the `Table` after `held`.

    `inputs` are the sinks and the first four `HeadInputs`. `worth` is `[batch, 1, tables]`.
    """
    (sink, q, leaving, *results), (batch, heads, before, _, size) = inputs, held[0].shape
    count, dtype = min(before + 1, capacity), _wide_types(q)[0]
    y, share = (x.to(dtype, memory_format=torch.contiguous_format, copy=True) for x in results)
    after = [x.new_empty(batch, heads, count, *x.shape[3:]) for x in held]
    old, new = (
        Kept(bits(pairs).reshape(batch, heads, pairs.shape[2], 2 * size), *map(quick_array, others))
        for pairs, *others in (held, after)
    )
    group = keeping.bias.shape[1]
    launch(
        attend_to_kept,
        q.dtype,
        batch * heads,
        (group + 2) * new.pairs.size,
        keeping,
        bits(q)[:, 0],
        bits(sink)[:, 0],
        tuple(map(bits, table)),
        bits(leaving.to(held[0].dtype))[:, 0],
        quick_array(worth)[:, 0],
        old,
        new,
        y.numpy()[:, 0],
        share.numpy()[:, 0],
        scratch=partial(thread_buffers, _window_scratch, (group, size, capacity + 1), dtype),
    )
    return y, share, after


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
        *(quick_array(x)[:, 0] for x in inputs),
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
