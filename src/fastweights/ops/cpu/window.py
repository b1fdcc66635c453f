"""Attention from many tokens, each to a window of keys, forward and backward.

PyTorch's fused attention takes a window only as a mask, and computes what the mask hides. Here a block of
queries meets just the keys that one of them sees. Scores have a row for each key and a lane for each query,
so the keys need no transposing, and a softmax sums down the rows.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from fastweights.ops.cpu.launch import array, flush_subnormals, launch, restore_subnormals
from fastweights.ops.cpu.matrices import add_outer_products, add_product, clear, multiply, scale, transpose
from fastweights.ops.cpu.pieces import gather, scatter
from fastweights.ops.cpu.vectors import LANES, Array, exp, jit, load, maximum, round_up, store, zeros

_QUERIES = 2 * LANES
_KEYS_IN_CACHE = 128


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
        return torch.cat([x for pair in zip(parts, fillings, strict=True) for x in pair], 2)

    stop = stop.clamp(1, keys[1].shape[1])  # The kernels check no index.
    first = torch.minimum(first.clamp(min=0), stop - 1).expand(batch, time)
    windows = Windows(array(first + round_up(count)), array(stop + round_up(count)), np.arange(time), count)
    return _Attend.apply(q.contiguous(), joined(*keys).contiguous(), joined(*values).contiguous(), windows)


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, windows: Windows) -> Tensor:
        ctx.save_for_backward(q, k, v)
        ctx.windows, y = windows, torch.empty_like(q)
        _launch(forward, -(-q.shape[1] // _QUERIES), (q, k, v), windows, array(y))
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v = inputs = ctx.saved_tensors
        d = torch.empty_like(q), torch.zeros_like(k), torch.zeros_like(v)
        _launch(backward, 1, inputs, ctx.windows, array(dy), Inputs(*map(array, d)))
        return *d, None


def _launch(kernel: Any, tasks_in_a_head: int, inputs: Any, windows: Windows, *others: Any) -> None:
    q, k, _ = inputs
    batch, _, heads, size = q.shape
    work = 2 * heads * size * int((windows.stop - windows.first).sum())
    count, scratch = batch * heads * tasks_in_a_head, partial(_block, size, k.shape[2], q.dtype)
    launch(kernel, q.dtype, count, work, Inputs(*map(array, inputs)), windows, *others, scratch=scratch)


def _block(size: int, keys: int, dtype: torch.dtype) -> Block:
    shapes = (_QUERIES, size), (_QUERIES, size), (size, _QUERIES), (keys, _QUERIES), (keys, _QUERIES)
    return Block(*(torch.empty(shape, dtype=dtype, device="cpu").numpy() for shape in shapes))


def forward(first: int, stop: int, block: Block, inputs: Inputs, windows: Windows, y: Array) -> None:
    """For blocks of queries `first` up to `stop`, which are numbered by row, then head, then time."""
    mode, (_, time, heads, _) = flush_subnormals(), y.shape
    blocks = (time + _QUERIES - 1) // _QUERIES
    for task in range(first, stop):
        (row, head), start = divmod(task // blocks, heads), task % blocks * _QUERIES
        times = windows.times[start : start + _QUERIES]
        spans = _weigh(block, inputs, windows, row, head, times)
        _sum_over_keys(block.y, block.weights, inputs.v[row, head], spans)
        scatter(y[row], block.y, times, head)
    restore_subnormals(mode)


def backward(
    first: int, stop: int, block: Block, inputs: Inputs, windows: Windows, dy: Array, d: Inputs
) -> None:
    """For heads `first` up to `stop`, numbered row by row. `d.k` and `d.v` start at zero."""
    mode, (_, time, heads, size) = flush_subnormals(), dy.shape
    weights, dweights = block.weights, block.dweights
    for task in range(first, stop):
        row, head = divmod(task, heads)
        for start in range(0, time, _QUERIES):
            times = windows.times[start : start + _QUERIES]
            spans = _weigh(block, inputs, windows, row, head, times)
            _gather(block.y, dy[row], times, head)
            transpose(block.flipped, block.y, _QUERIES)
            for key, at, count in spans:
                multiply(dweights[at:], inputs.v[row, head, key:], block.flipped, count)
                add_product(d.v[row, head, key:], weights[at:], block.y, count)

            for lane in range(0, _QUERIES, LANES):
                mean = zeros(weights)
                for i in range(_total(spans)):
                    mean += load(weights, i, lane) * load(dweights, i, lane)
                for i in range(_total(spans)):
                    store(dweights, i, lane, load(weights, i, lane) * (load(dweights, i, lane) - mean))

            for key, at, count in spans:
                add_product(d.k[row, head, key:], dweights[at:], block.q, count)
            _sum_over_keys(block.y, dweights, inputs.k[row, head], spans)
            scale(block.y, block.y, 1 / math.sqrt(size), _QUERIES)
            scatter(d.q[row], block.y, times, head)
    restore_subnormals(mode)


# Runs of keys, for the persistent ones and for the others: the first key, its row in `weights`, and how many.
Spans = tuple[tuple[int, int, int], tuple[int, int, int]]


@jit
def _weigh(block: Block, inputs: Inputs, windows: Windows, row: int, head: int, times: Array) -> Spans:
    """Fills `block.q` and `block.weights`, for the queries at `times`."""
    weights, persistent = block.weights, round_up(windows.persistent)
    first, stop = inputs.k.shape[2], 0
    for t in times:
        first, stop = min(first, windows.first[row, t]), max(stop, windows.stop[t])
    count = round_up(stop - first)
    first = min(first, inputs.k.shape[2] - count)
    spans = (0, 0, persistent), (first, persistent, count)

    _gather(block.q, inputs.q[row], times, head)
    scale(block.q, block.q, 1 / math.sqrt(block.q.shape[1]), _QUERIES)
    transpose(block.flipped, block.q, _QUERIES)
    for key, at, keys in spans:
        multiply(weights[at:], inputs.k[row, head, key:], block.flipped, keys)
    for lane, t in enumerate(times):
        for i in range(windows.persistent, persistent + windows.first[row, t] - first):
            weights[i, lane] = -np.inf
        for i in range(persistent + windows.stop[t] - first, persistent + count):
            weights[i, lane] = -np.inf

    for lane in range(0, _QUERIES, LANES):
        highest, sums = load(weights, 0, lane), zeros(weights)
        for i in range(_total(spans)):
            highest = maximum(highest, load(weights, i, lane))
        for i in range(_total(spans)):
            weight = exp(load(weights, i, lane) - highest)
            store(weights, i, lane, weight)
            sums += weight
        share = 1 / sums
        for i in range(_total(spans)):
            store(weights, i, lane, load(weights, i, lane) * share)
    return spans


@jit
def _sum_over_keys(sums: Array, weights: Array, vectors: Array, spans: Spans) -> None:
    clear(sums, 0, _QUERIES)
    for key, at, count in spans:
        for i in range(0, count, _KEYS_IN_CACHE):
            add_outer_products(sums, weights[at + i :], vectors[key + i :], min(_KEYS_IN_CACHE, count - i))


@jit
def _gather(target: Array, stream: Array, times: Array, head: int) -> None:
    gather(target, stream, times, head)
    clear(target, len(times), _QUERIES)


@jit
def _total(spans: Spans) -> int:
    return spans[1][1] + spans[1][2]
