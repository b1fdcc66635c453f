"""A converted model's decoded token: one block's sliding attention, its kept pairs, and its heads' memories.

Each is one call in place of about a hundred small operations. `pretrained/sliding.py`, `pretrained/kept.py`
and `layers/head_memory.py` have the equations, and check the shapes. A task is one head, counted through the
batch. Keys and values come as `[..., 2 × key heads, size]`: all keys, and then all values.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastweights.ops.cpu import elementwise
from fastweights.ops.cpu.elementwise import add, copy, dot, scale, sigmoid
from fastweights.ops.cpu.launch import for_each_task
from fastweights.ops.cpu.rows import absorb, add_row_product, fetch_ahead
from fastweights.ops.cpu.step import Matrices, Rates, write
from fastweights.ops.cpu.vectors import LANES, Array, every, inlined, jit, load, local, maximum, store, zeros
from fastweights.ops.state import state_dtype


def _bits(x: Tensor) -> Array:
    """An array, with bfloat16 as int16, for `load`. It is quicker than `arrays`, but pins x's size."""
    return (x.view(torch.int16) if x.dtype == torch.bfloat16 else x).contiguous().numpy(force=True)


class Scoring(NamedTuple):
    cos: Array  # [positions, size]
    sin: Array
    scale: float
    least_share: float


class Group(NamedTuple):
    """The queries that share a key head, and their softmaxes so far. `absorb` explains the last two."""

    q: Array  # [group, size], turned
    y: Array
    running: Array


@inlined
def _turn(y: Array, x: Array, scoring: Scoring, position: int) -> None:
    half = len(y) // 2
    for j in range(0, half, LANES):
        a, b, cos, sin = (
            load(x, j),
            load(x, half + j),
            load(scoring.cos, position, j),
            load(scoring.sin, position, j),
        )
        store(y, j, a * cos - b * sin)
        store(y, half + j, b * cos + a * sin)


@jit
def _score(scores: Array, q: Array, block: Array, head: int, positions: Array, scoring: Scoring) -> None:
    """Fills `scores` `[group, lines]`, for a block's keys at these positions."""
    key = local(q, q.shape[1])
    for line in range(len(block)):
        _turn(key, block[line, head], scoring, positions[line])
        for member in range(len(q)):
            scores[member, line] = scoring.scale * dot(key, q[member])


@jit
def _attend(group: Group, lines: Array, head: int, positions: Array, scoring: Scoring) -> None:
    """Takes one key head of `lines` into the softmaxes."""
    scores = local(group.q, len(group.q), LANES)
    for start in range(0, len(lines), LANES):
        block = lines[start : start + LANES]
        _score(scores, group.q, block, head, positions[start:], scoring)
        for member in range(len(group.q)):
            absorb(group.y[member], group.running[member], scores[member], block, lines.shape[1] // 2 + head)


@jit
def _finish(group: Group, first_scores: Array, log_shares: Array, scoring: Scoring) -> None:
    """Ends the softmaxes, and adds to `log_shares` the log of the share that each one's first score got."""
    for member, (peak, mass) in enumerate(group.running):
        scale(group.y[member], group.y[member], 1 / mass)
        log_share = first_scores[member, 0] - peak - math.log(mass)
        log_shares[member] += np.maximum(log_share, math.log(scoring.least_share))  # NaN stays NaN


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

    Both are in float32 or wider. The arguments have one type, which is not float16. Line n of `stream` stands
    at position n. Its first has just left the window, and its last is the token's own.
    """
    kind, (batch, lines, slots, _) = np.float64 if q.dtype == torch.float64 else np.float32, stream.shape
    y, share = np.empty(q.shape, kind), np.zeros(q.shape[:3], kind)
    inputs = _bits(q), _bits(stream), _bits(sink), _bits(ages), np.arange(lines, dtype=np.int32)
    scoring = Scoring(_bits(table[0]), _bits(table[1]), float(scale), least_share)
    _attend_to_window.run(batch * slots // 2, 2 * y.size * lines, inputs, scoring, keeps_sink, y, share)
    return torch.from_numpy(y), torch.from_numpy(share)


@for_each_task
def _attend_to_window(
    task: int, inputs: Any, scoring: Scoring, keeps_sink: bool, y: Array, share: Array
) -> None:
    q, stream, sink, ages, positions = inputs
    window, heads, size = stream.shape[1] - 1, stream.shape[2] // 2, stream.shape[3]
    (row, head), members = divmod(task, heads), q.shape[2] // heads
    first, sink_at, sink_scores = head * members, max(window - ages[row], 0), local(y, members, 1)
    group = Group(local(y, members, size), y[row, 0, first : first + members], local(y, members, 2))
    for member in range(members):
        _turn(group.q[member], q[row, 0, first + member], scoring, window)
    _score(sink_scores, group.q, sink[row], head, positions[sink_at:], scoring)
    if sink_at == 0 and not keeps_sink:
        sink_scores[:] = -math.inf
    for member in range(members):
        copy(group.y[member], sink[row, 0, heads + head])
        group.running[member, 0], group.running[member, 1] = sink_scores[member, 0], 1
    _attend(group, stream[row, sink_at + 1 :], head, positions[sink_at + 1 :], scoring)
    _finish(group, sink_scores, share[row, 0, first:], scoring)


# The kept pairs.


class Table(NamedTuple):
    """`kept.Table`."""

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


def run_kept(
    keeping: Keeping,
    capacity: int,
    inputs: Sequence[Tensor],
    turns: tuple[Tensor, Tensor],
    worth: Tensor,
    held: Sequence[Tensor],
) -> tuple[Tensor, Tensor, list[Tensor]]:
    """The new output and share, in float32 or wider, and the fields of the `Table` after `held`.

    `inputs` are the sinks and the first four `HeadInputs`. `worth` is `[batch, 1, tables]`.
    """
    (sink, q, leaving, *results), (batch, heads, before) = inputs, held[1].shape
    y, share = (x.to(state_dtype(q.dtype), memory_format=torch.contiguous_format, copy=True) for x in results)
    after = [x.new_empty(batch, heads, min(before + 1, capacity), *x.shape[3:]) for x in held]
    old, new = Table(*map(_bits, held)), Table(*map(_bits, after))
    token = _bits(q), _bits(sink), _bits(leaving.to(held[0].dtype)), _bits(worth), y.numpy(), share.numpy()
    scoring = Scoring(_bits(turns[0]), _bits(turns[1]), keeping.scale, keeping.least_share)
    work = (keeping.bias.shape[1] + 2) * new.pairs.size
    _attend_to_kept.run(batch * heads, work, token, keeping, scoring, old, new)
    return y, share, after


@for_each_task
def _attend_to_kept(task: int, token: Any, c: Keeping, scoring: Scoring, old: Table, new: Table) -> None:
    """It changes the window's `y` and `share` in place. `leaving` has the type of the pairs."""
    q, sink, leaving, worth, y, share = token
    (row, own), members, size, count = (
        divmod(task, len(c.chosen)),
        c.bias.shape[1],
        y.shape[3],
        new.worth.shape[2],
    )
    head, first, positions = c.chosen[own], c.chosen[own] * members, local(old.position, LANES)
    group = Group(local(y, members, size), y[row, 0, first : first + members], local(y, members, 2))

    # The window counts as one line. The sink's score and its share give the log of the window's denominator.
    window_scores = local(y, members, 1)
    for member in range(members):
        _turn(group.q[member], q[row, 0, first + member], scoring, c.window)
    _score(window_scores, group.q, sink[row], head, positions, scoring)
    for member in range(members):
        window_scores[member, 0] -= share[row, 0, first + member] + c.bias[own, member]
        group.running[member, 0], group.running[member, 1] = window_scores[member, 0], 1
        _turn(group.q[member], q[row, 0, first + member], scoring, c.reach)

    held, pairs, place = old.pairs[row, own], new.pairs[row, own], 0
    while (
        place < len(held)
        and old.worth[row, own, place] + old.position[row, own, place] / c.lifetime >= worth[row, 0, own]
    ):
        place += 1
    for start in range(0, count, LANES):  # A block is scored while the copying has it in the cache.
        stop = start
        for line in range(start, min(start + LANES, count)):
            source, priority, position = line - (line > place), worth[row, 0, own], 0
            if line != place:
                priority, position = old.worth[row, own, source], old.position[row, own, source]
            for side in range(2):
                vector = (
                    leaving[row, 0, side * leaving.shape[2] // 2 + head]
                    if line == place
                    else held[source, side]
                )
                _copy_bits(pairs[line, side], vector)
            new.worth[row, own, line], new.position[row, own, line] = priority, position - 1
            positions[line - start] = min(max(position + c.reach - c.window, 0), c.reach)
            stop += priority != -math.inf  # Empty places come last.
        _attend(group, pairs[start:stop], 0, positions, scoring)
    _finish(group, window_scores, share[row, 0, first:], scoring)


@inlined
def _copy_bits(target: Array, source: Array) -> None:
    for j in range(0, len(source), 2 * LANES):
        fetch_ahead(source, j)
        fetch_ahead(target, j)
    for j in range(len(source)):
        target[j] = source[j]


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


def run_memory(p: Parameters, c: Constants, inputs: list[Tensor], weights: Tensor) -> tuple[Tensor, Tensor]:
    """What to add to the heads' outputs, and the new weights. `inputs` are the first four `HeadInputs`."""
    old, new, (batch, heads, _, size) = _bits(weights), weights.new_empty(weights.shape), weights.shape
    added = np.empty((batch, 1, heads, size), old.dtype)
    _remember.run(batch * heads, 4 * old.size, p, c, tuple(map(_bits, inputs)), old, new.numpy(), added)
    return torch.from_numpy(added), new


@for_each_task
def _remember(
    task: int, p: Parameters, c: Constants, inputs: Any, old: Array, new: Array, added: Array
) -> None:
    """`old` and `new` are the weights, `[batch, heads, keys, size]`."""
    (q, leaving, output, share), (_, heads, keys, size) = inputs, old.shape
    (row, own), key_heads = divmod(task, heads), leaving.shape[2] // 2
    head, W = p.chosen[own], old[row, own]
    pair, centre, value_scale = head * key_heads // q.shape[2], p.centre[2, own], p.value_scale[own]
    (query, key), (value, miss, y, mixed), (reading, writing) = (
        local(q, 2, keys),
        local(q, 4, size),
        local(q, 2, 2),
    )
    _features(query, reading, p.read_weight[own], q[row, 0, head], p, c, 0, own)
    _features(key, writing, p.write_weight[own], leaving[row, 0, pair], p, c, 1, own)
    for j in range(size):
        value[j] = (leaving[row, 0, key_heads + pair, j] - centre[j]) / value_scale[j]
    add_row_product(miss, key, W)
    add(miss, value, -1 / math.sqrt(size))

    scale(value, value, c.gate_pace)
    add_row_product(writing, value, p.write_weight[own, -size:])
    logit, log_beta = writing[0] + c.bias_pace * p.write_bias[own, 0], 0.0
    strength = elementwise.write_strength(logit, c.dead_zone) ** 2
    if p.write_bias.shape[1] > 1:
        log_beta = -strength * elementwise.softplus(writing[1] + c.bias_pace * p.write_bias[own, 1])
    layer = Matrices(W, W[:0], W[:0], W[:0], new[row, own], W[:0])  # It has no momentum, and decays to zero.
    write(layer, key, miss, Rates(logit, strength, c.max_lr * strength, 0.0, log_beta), False, query, y)
    scale(y, y, math.sqrt(size))

    energy, weight = math.log(dot(y, y) / size + c.least_energy) / 2, p.read_weight[own]
    for gate in range(2):
        logit = reading[gate] + c.bias_pace * p.read_bias[own, gate]
        reading[gate] = sigmoid(
            logit + (1 + weight[-2, gate]) * share[row, 0, head] + weight[-1, gate] * energy
        )
    g, h = reading
    add_row_product(mixed, y, p.mix[own])
    for j in range(size):
        recalled = g * p.constant[own, j] + 2 * h * (y[j] + c.mix_pace * mixed[j])
        added[row, 0, own, j] = value_scale[j] * recalled + g * (centre[j] - output[row, 0, head, j])


@jit
def _features(
    features: Array,
    logits: Array,
    gate_weight: Array,
    x: Array,
    p: Parameters,
    c: Constants,
    side: int,
    own: int,
) -> None:
    """Of a query (`side` 0) or a key (1). It adds their part to the gates' `logits`."""
    centred, white, z = local(x, 3, len(x))
    copy(centred, x)
    add(centred, p.centre[side, own], -1.0)
    add_row_product(white, centred, p.whitening[side, own])
    copy(z, p.shift[side, own])
    add_row_product(z, white, p.turn[side, own])
    copy(features, p.thresholds[own])
    add_row_product(features, z, p.features[own])
    for at in every(features):
        u = maximum(zeros(x), load(features, at))  # NaN stays NaN
        store(features, at, u * u * u)
    elementwise.normalize(features, c.least_length**2)
    scale(white, white, c.gate_pace)
    add_row_product(logits, white, gate_weight[: len(x)])
    add_row_product(logits, features, gate_weight[len(x) : len(x) + len(features)])
