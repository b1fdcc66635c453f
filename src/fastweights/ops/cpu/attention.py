"""Attention for one decoded token, in one pass over the history.

The next history is a copy of this one, moved on by a token. Each block of keys is turned, scored and summed
while the copying has it in the cache, under a softmax that is rescaled as larger scores turn up.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastweights.ops.cpu.launch import flush_subnormals, launch, restore_subnormals
from fastweights.ops.cpu.passes import thread_buffers
from fastweights.ops.cpu.rows import fetch_ahead
from fastweights.ops.cpu.vectors import LANES, Array, exp, jit, load, spread, store, total, zeros


class Scratch(NamedTuple):
    """Each has a row for each head."""

    q: Array  # scaled for the softmax
    partner: Array  # what a key's channel meets in q when it is turned by a right angle
    still: Array  # q without the channels that rotate, for the persistent keys
    scores: Array  # a block's
    peak: Array  # one column: the largest score so far
    mass: Array  # one column: the sum of exp(score − peak) so far


def attend(
    first: int,
    stop: int,
    scratch: Scratch,
    q: Array,
    new: Array,
    persistent: Array,
    history: Array,
    age: Array,
    frequencies: Array,
    cos: Array,
    sin: Array,
    after: Array,
    next_age: Array,
    y: Array,
) -> None:
    """For heads `first` up to `stop`, counted through the batch.

    A line of `new`, `history`, `after` or `persistent` is all heads' keys, then all heads' values. `cos` and
    `sin` have a row for each line of `after`, or none if the keys are kept rotated.
    """
    mode, (heads, size) = flush_subnormals(), scratch.q.shape
    lines, sources = after.shape[1], new.shape[1]
    kept = lines - sources
    for row in range(first // heads, (stop - 1) // heads + 1):
        # A row's heads go together, so that memory is read in the order that it is stored.
        group = max(first - row * heads, 0), min(stop - row * heads, heads)
        stream, columns = after[row], (group[0] * size, group[1] * size)
        if group[0] == 0:
            next_age[row] = age[row] + 1
        _copy_lines(stream[kept:], new[row], columns)
        for head in range(*group):
            _start(scratch, q[row], y[row], head)
            if not len(cos):
                _rotate(scratch.q[head:], 0, age[row], frequencies)
                for line in range(kept, lines):
                    _rotate(stream[line:], head * size, age[row], frequencies)

        earlier = history[row, history.shape[1] - kept :]
        oldest = max(kept - max(age[row], 0) * sources, 0)  # Lines before this one are from no document.
        _clear_lines(stream[:oldest], columns)
        for start in range(oldest, lines, LANES):
            end = min(start + LANES, lines)
            _copy_lines(stream[start:], earlier[start:end], columns)
            for head in range(*group):
                _absorb(y[row], scratch, scratch.q, head, stream[start:end], cos[start:], sin[start:])
        for head in range(*group):
            for start in range(0, len(persistent), LANES):
                block = persistent[start : start + LANES]
                _absorb(y[row], scratch, scratch.still, head, block, cos[:0], sin[:0])
            for j in range(head * size, (head + 1) * size, LANES):
                store(y[row], 0, j, load(y[row], 0, j) / scratch.mass[head, 0])
    restore_subnormals(mode)


@jit
def _start(scratch: Scratch, q: Array, y: Array, head: int) -> None:
    size = scratch.q.shape[1]
    pairs, scale = size // 4, 1 / math.sqrt(size)
    for j in range(0, size, LANES):
        store(scratch.q, head, j, scale * load(q, 0, head * size + j))
        store(y, 0, head * size + j, zeros(y))
    # The other channels of `partner` and `still` are never written, and stay zero.
    for j in range(pairs):
        scratch.partner[head, j] = -scratch.q[head, pairs + j]
        scratch.partner[head, pairs + j] = -scratch.q[head, j]
    for j in range(2 * pairs, size):
        scratch.still[head, j] = scratch.q[head, j]
    scratch.peak[head, 0], scratch.mass[head, 0] = -math.inf, 0


@jit
def _rotate(x: Array, first: int, position: int, frequencies: Array) -> None:
    """Turns the head that starts at `x[0, first]`, in place."""
    pairs = len(frequencies) // 4
    for j in range(first, first + pairs):
        # In the arrays' own type, so that it rounds as the angles of the prompt's keys did.
        angle = x.dtype.type(position) * frequencies[j - first + pairs]
        cos, sin = math.cos(angle), math.sin(angle)
        a, b = x[0, j], x[0, j + pairs]
        x[0, j], x[0, j + pairs] = a * cos - b * sin, b * cos + a * sin


@jit
def _copy_lines(target: Array, source: Array, columns: tuple[int, int]) -> None:
    """The keys in `columns`, and their values."""
    for line in range(len(source)):
        for half in (0, source.shape[1] // 2):
            for j in range(half + columns[0], half + columns[1], LANES):
                fetch_ahead(source, line, j)
                fetch_ahead(target, line, j)
                store(target, line, j, load(source, line, j))


@jit
def _clear_lines(target: Array, columns: tuple[int, int]) -> None:
    for line in range(len(target)):
        for half in (0, target.shape[1] // 2):
            for j in range(half + columns[0], half + columns[1], LANES):
                store(target, line, j, zeros(target))


@jit
def _absorb(y: Array, scratch: Scratch, q: Array, head: int, block: Array, cos: Array, sin: Array) -> None:
    """Adds at most `LANES` lines to a head's running sums."""
    size, scores = q.shape[1], scratch.scores
    keys, values = head * size, block.shape[1] // 2 + head * size
    turned = size // 2 if len(cos) else 0
    peak = scratch.peak[head, 0]
    store(scores, head, 0, zeros(y) - math.inf)
    for line in range(len(block)):
        sums = zeros(y)
        for j in range(0, size, LANES):
            query = load(q, head, j)
            if j < turned:  # Turning the query back gives the score that turning the key would.
                query = query * load(cos, line, j) + load(scratch.partner, head, j) * load(sin, line, j)
            sums += query * load(block, line, keys + j)
        scores[head, line] = total(sums)
        peak = max(peak, scores[head, line])

    weights, shrink = exp(load(scores, head, 0) - peak), math.exp(scratch.peak[head, 0] - peak)
    store(scores, head, 0, weights)
    scratch.peak[head, 0], scratch.mass[head, 0] = peak, shrink * scratch.mass[head, 0] + total(weights)
    for j in range(0, size, LANES):
        sums = shrink * load(y, 0, keys + j)
        for line in range(len(block)):
            sums += spread(scores, head, line) * load(block, line, values + j)
        store(y, 0, keys + j, sums)


def run(
    q: Array,
    new: Array,
    persistent: Array | None,
    history: Array,
    age: Array,
    frequencies: Array,
    cos: Array,
    sin: Array,
) -> tuple[Array, Tensor, Tensor]:
    """The heads' results, shaped like `q`, then the next history and the next age.

    Args:
        q: `[batch, 1, heads × size]`. The size is a multiple of `LANES`.
        new: `[batch, sources, 2 × heads × size]`, this token's keys and values.
        persistent: `[tokens, 2 × heads × size]`.
        history, age: as in `AttentionState`.
        frequencies: `[size]`, as in `layers.rotary`.
        cos, sin: `[keys, size]`, for each key of a window, oldest first. Without a window they are empty.
    """
    batch, tokens, sources, _, heads, size = history.shape
    line, lasting = 2 * heads * size, tokens if len(cos) else tokens + 1
    persistent = np.empty((0, line), q.dtype) if persistent is None else persistent
    # The kernel checks no index.
    given = q.shape, new.shape, persistent.shape[1:], age.shape, cos.shape
    needed = (
        (batch, 1, line // 2),
        (batch, sources, line),
        (line,),
        (batch,),
        (len(cos) and tokens * sources, size),
    )
    if given != needed or not lasting:
        raise ValueError(
            f"the state, {list(history.shape)}, does not fit this token's keys and values, "
            f"{list(new.shape)}; pass a context to every call of a stream, or to none"
        )
    dtype = torch.float32 if q.itemsize == 4 else torch.float64
    after = torch.empty(batch, lasting, sources, 2, heads, size, dtype=dtype, device="cpu")
    y, next_age = np.empty(q.shape, q.dtype), np.empty(batch, np.int64)
    launch(
        attend,
        dtype,
        batch * heads,
        2 * after.numel(),
        q,
        new,
        persistent,
        history.reshape(batch, tokens * sources, line),
        age,
        frequencies,
        cos,
        sin,
        after.numpy().reshape(batch, lasting * sources, line),
        next_age,
        y,
        scratch=partial(thread_buffers, _scratch, (heads, size), dtype),
    )
    return y, after, torch.from_numpy(next_age)


def _scratch(new: Any, heads: int, size: int) -> Scratch:
    return Scratch._make([new(heads, width) for width in (size, size, size, LANES, 1, 1)])
