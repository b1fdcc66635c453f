"""Attention from many tokens, each to a window of keys, forward and backward.

PyTorch's fused attention takes a window only as a mask, and computes what the mask hides. Here a block of
queries meets just the keys that one of them sees. Scores have a row for each key and a lane for each query,
so the keys need no transposing, and a softmax sums down the rows.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from fastweights.ops.cpu.elementwise import clear, scale
from fastweights.ops.cpu.launch import Kernel, arrays, for_each_task, new_buffer
from fastweights.ops.cpu.matrices import add_outer_products, add_product, multiply, transpose
from fastweights.ops.cpu.plans import gather, scatter
from fastweights.ops.cpu.vectors import LANES, Array, exp, jit, load, maximum, round_up, store, zeros

_QUERIES = 2 * LANES
_KEYS_IN_CACHE = 128
# Runs of keys, for the persistent ones and for the others: the first key, its row in `weights`, and how many.
Spans = tuple[tuple[int, int, int], tuple[int, int, int]]


class Inputs(NamedTuple):
    """The vectors, or their gradients."""

    q: Array  # [batch, time, heads, size]
    k: Array  # [batch, heads, keys, size]: the persistent keys and then the others, each filled up to `LANES`
    v: Array


class Windows(NamedTuple):
    first: Array  # [batch, time]: the first key that a query sees, apart from the persistent ones
    stop: Array  # [time]
    times: Array  # 0, 1, 2 and so on
    persistent: int


class Block(NamedTuple):
    """One thread's buffers."""

    q: Array  # [_QUERIES, size], scaled
    y: Array  # the same shape, for y or its gradient
    flipped: Array  # [size, _QUERIES]
    weights: Array  # [keys, _QUERIES]: for the persistent keys, and then for the block's own
    dweights: Array


def attend(q: Tensor, keys: list[Tensor], values: list[Tensor], first: Tensor, stop: Tensor) -> Tensor:
    """Softmax attention, shaped like `q` `[batch, time, heads, size]`. `size` is a multiple of `LANES`.

    Args:
        keys, values: the persistent ones `[tokens, heads, size]`, which every query sees, and then the
            others, `[batch, keys, heads, size]`.
        first, stop: each query sees those others from `first` `[batch, time]` up to `stop` `[time]`.
    """
    (batch, time, heads, size), count = q.shape, len(keys[0])

    def joined(persistent: Tensor, others: Tensor) -> Tensor:
        parts = persistent.expand(batch, -1, -1, -1).transpose(1, 2), others.transpose(1, 2)
        fillings = (q.new_zeros(batch, heads, -x.shape[2] % LANES, size) for x in parts)
        return torch.cat([x for pair in zip(parts, fillings, strict=True) for x in pair], 2).contiguous()

    stop = stop.clamp(1, keys[1].shape[1])  # The kernels check no index.
    first = torch.minimum(first.clamp(min=0), stop - 1).expand(batch, time)
    windows = Windows(arrays(first + round_up(count)), arrays(stop + round_up(count)), np.arange(time), count)
    return _Attend.apply(q.contiguous(), joined(*keys), joined(*values), windows)


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, windows: Windows) -> Tensor:
        ctx.save_for_backward(q, k, v)
        ctx.windows, y = windows, torch.empty_like(q)
        _run(_forward, math.ceil(q.shape[1] / _QUERIES), Inputs(q, k, v), windows, y)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v = inputs = Inputs(*ctx.saved_tensors)
        d = Inputs(torch.empty_like(q), torch.zeros_like(k), torch.zeros_like(v))
        _run(_backward, 1, inputs, ctx.windows, dy, d)
        return *d, None


def _run(kernel: Kernel, tasks_in_a_head: int, inputs: Inputs, windows: Windows, *others: Any) -> None:
    batch, heads, keys, size = inputs.k.shape
    shapes = (_QUERIES, size), (_QUERIES, size), (size, _QUERIES), (keys, _QUERIES), (keys, _QUERIES)

    def block() -> Block:
        return Block(*(new_buffer(inputs.q.dtype, *shape) for shape in shapes))

    work = 2 * heads * size * int((windows.stop - windows.first).sum())
    kernel.run_on_tensors(batch * heads * tasks_in_a_head, work, inputs, windows, *others, scratch=block)


@for_each_task
def _forward(task: int, block: Block, inputs: Inputs, windows: Windows, y: Array) -> None:
    """For one block of queries. They are numbered by row, then head, then time."""
    blocks = (y.shape[1] + _QUERIES - 1) // _QUERIES
    (row, head), start = divmod(task // blocks, y.shape[2]), task % blocks * _QUERIES
    times = windows.times[start : start + _QUERIES]
    spans = _weigh(block, inputs, windows, row, head, times)
    _sum_over_keys(block.y, block.weights, inputs.v[row, head], spans)
    scatter(y[row], block.y, times, head)


@for_each_task
def _backward(task: int, block: Block, inputs: Inputs, windows: Windows, dy: Array, d: Inputs) -> None:
    """For one head of one row. `d.k` and `d.v` start at zero."""
    (row, head), weights, dweights = divmod(task, dy.shape[2]), block.weights, block.dweights
    for start in range(0, dy.shape[1], _QUERIES):
        times = windows.times[start : start + _QUERIES]
        spans = _weigh(block, inputs, windows, row, head, times)
        gather(block.y, dy[row], times, head)
        _score(dweights, block.y, len(times), block.flipped, inputs.v[row, head], spans)
        for lane in range(0, _QUERIES, LANES):
            mean, used = zeros(weights), range(spans[0][2] + spans[1][2])
            for i in used:
                mean += load(weights, i, lane) * load(dweights, i, lane)
            for i in used:
                store(dweights, i, lane, load(weights, i, lane) * (load(dweights, i, lane) - mean))

        for key, at, count in spans:
            add_product(d.v[row, head, key:], weights[at:], block.y, count)
            add_product(d.k[row, head, key:], dweights[at:], block.q, count)
        _sum_over_keys(block.y, dweights, inputs.k[row, head], spans)
        scale(block.y, block.y, 1 / math.sqrt(dy.shape[3]))
        scatter(d.q[row], block.y, times, head)


@jit
def _weigh(block: Block, inputs: Inputs, windows: Windows, row: int, head: int, times: Array) -> Spans:
    """Fills `block.q` and `block.weights`, for the queries at `times`."""
    weights, persistent = block.weights, round_up(windows.persistent)
    first, stop = inputs.k.shape[2], 0
    for t in times:
        first, stop = min(first, windows.first[row, t]), max(stop, windows.stop[t])
    count = round_up(stop - first)
    first = min(first, inputs.k.shape[2] - count)
    spans, used = ((0, 0, persistent), (first, persistent, count)), range(persistent + count)

    gather(block.q, inputs.q[row], times, head)
    scale(block.q, block.q, 1 / math.sqrt(block.q.shape[1]))
    _score(weights, block.q, len(times), block.flipped, inputs.k[row, head], spans)
    for lane, t in enumerate(times):
        weights[windows.persistent : persistent + windows.first[row, t] - first, lane] = -np.inf
        weights[persistent + windows.stop[t] - first : persistent + count, lane] = -np.inf

    for lane in range(0, _QUERIES, LANES):
        highest, sums = load(weights, 0, lane), zeros(weights)
        for i in used:
            highest = maximum(highest, load(weights, i, lane))
        for i in used:
            weight = exp(load(weights, i, lane) - highest)
            store(weights, i, lane, weight)
            sums += weight
        share = 1 / sums
        for i in used:
            store(weights, i, lane, load(weights, i, lane) * share)
    return spans


@jit
def _score(scores: Array, queries: Array, size: int, flipped: Array, keys: Array, spans: Spans) -> None:
    """The products of the first `size` queries with the keys. It clears the other queries."""
    clear(queries[size:])
    transpose(flipped, queries, _QUERIES)
    for key, at, count in spans:
        multiply(scores[at:], keys[key:], flipped, count)


@jit
def _sum_over_keys(sums: Array, weights: Array, vectors: Array, spans: Spans) -> None:
    clear(sums)
    for key, at, count in spans:
        for i in range(0, count, _KEYS_IN_CACHE):
            add_outer_products(sums, weights[at + i :], vectors[key + i :], min(_KEYS_IN_CACHE, count - i))
