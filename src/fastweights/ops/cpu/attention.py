"""Attention for one decoded token, in one pass over the history.

The next history is a copy of this one, moved on by a token. Each block of keys is turned, scored and summed
while the copying has it in the cache.
"""

import math
from typing import NamedTuple

from fastweights.ops.cpu.elementwise import clear, scale
from fastweights.ops.cpu.launch import Kernel
from fastweights.ops.cpu.plans import heads_among, rows_among
from fastweights.ops.cpu.rows import absorb, fetch_ahead
from fastweights.ops.cpu.vectors import LANES, Array, jit, load, local, store, total, zeros


class Token(NamedTuple):
    """A line is `[2 × heads, size]`: all heads' keys, and then their values. `size` fills whole vectors."""

    q: Array  # [batch, heads, size]
    new: Array  # [batch, sources] lines: this token's
    persistent: Array  # [tokens] lines
    history: Array  # [batch, tokens × sources] lines
    age: Array  # [batch]
    frequencies: Array  # [size], as in `layers.rotary`
    cos: Array  # [keys, size], for a window's keys, oldest first. Without a window, it is empty.
    sin: Array


@Kernel
def attend(first: int, stop: int, token: Token, after: Array, y: Array) -> None:
    """For heads `first` up to `stop`, counted through the batch. It fills `y` and the next history."""
    (_, heads, size), lines, sources = y.shape, after.shape[1], token.new.shape[1]
    cos, sin = token.cos, token.sin
    # For each head: its query; what a key's channel meets in that if turned by a right angle; and the query
    # without the channels that rotate, for the persistent keys.
    q, partner, still = local(y, 3, heads, size)
    running, scores, kept, pairs = local(y, heads, 2), local(y, LANES), lines - sources, size // 4
    for row in rows_among(first, stop, heads):
        # A row's heads go together, so that memory is read in the order that it is stored.
        ours, stream, age = heads_among(first, stop, heads, row), after[row], token.age[row]
        _copy_lines(stream[kept:], token.new[row], ours)
        for head in ours:
            scale(q[head], token.q[row, head], 1 / math.sqrt(size))
            for j in range(pairs):
                partner[head, j], partner[head, pairs + j] = -q[head, pairs + j], -q[head, j]
            for j in range(2 * pairs, size):
                still[head, j] = q[head, j]
            clear(y[row, head])
            running[head, 0], running[head, 1] = -math.inf, 0
            if not len(cos):  # Keys are then kept rotated.
                _rotate(q[head], age, token.frequencies)
                for line in range(kept, lines):
                    _rotate(stream[line, head], age, token.frequencies)

        earlier = token.history[row, token.history.shape[1] - kept :]
        oldest = max(kept - max(age, 0) * sources, 0)  # Lines before this one are from no document.
        _copy_lines(stream, earlier[:oldest], ours)
        for start in range(oldest, lines, LANES):
            block = stream[start : start + LANES]
            _copy_lines(block, earlier[start : start + LANES], ours)
            for head in ours:
                _score(scores, q[head], partner[head], block, head, cos[start:], sin[start:])
                absorb(y[row, head], running[head], scores, block, heads + head)
        for head in ours:
            for start in range(0, len(token.persistent), LANES):
                block = token.persistent[start : start + LANES]
                _score(scores, still[head], partner[head], block, head, cos[:0], sin[:0])
                absorb(y[row, head], running[head], scores, block, heads + head)
            scale(y[row, head], y[row, head], 1 / running[head, 1])


@jit
def _rotate(x: Array, position: int, frequencies: Array) -> None:
    pairs = len(x) // 4
    for j in range(pairs):
        # In the arrays' own type, so that it rounds as the angles of the prompt's keys did.
        angle = x.dtype.type(position) * frequencies[pairs + j]
        cos, sin, a, b = math.cos(angle), math.sin(angle), x[j], x[pairs + j]
        x[j], x[pairs + j] = a * cos - b * sin, b * cos + a * sin


@jit
def _copy_lines(target: Array, source: Array, heads: range) -> None:
    """The keys and values of these heads."""
    _, slots, size = source.shape
    for half in range(2 * len(source)):
        start = half * (slots // 2)
        for at in range((start + heads.start) * size, (start + heads.stop) * size, LANES):
            fetch_ahead(source, at)
            fetch_ahead(target, at)
            store(target, at, load(source, at))


@jit
def _score(scores: Array, q: Array, partner: Array, block: Array, head: int, cos: Array, sin: Array) -> None:
    turned = len(q) // 2 if len(cos) else 0
    for line in range(len(block)):
        sums = zeros(q)
        for j in range(0, len(q), LANES):
            query = load(q, j)
            if j < turned:  # Turning the query back gives the score that turning the key would.
                query = query * load(cos, line, j) + load(partner, j) * load(sin, line, j)
            sums += query * load(block, line, head, j)
        scores[line] = total(sums)
