"""Products, norms and a softmax for single rows, which a decoded token's kernels are written in.

Their time goes into fetching weights. In products and norms, widths are free: what is left after the whole
vectors goes one by one.
"""

import math

import numpy as np

from fastweights.ops.cpu.elementwise import dot, sigmoid, silu
from fastweights.ops.cpu.launch import Kernel, for_each_task
from fastweights.ops.cpu.vectors import (
    LANES,
    Array,
    array_at,
    every,
    exp,
    inlined,
    jit,
    load,
    prefetch,
    spread,
    store,
    total,
    zeros,
)

# A weight that comes from memory takes about as long as this many multiplications in the cache.
STREAMED = 4


@Kernel
def project(y: Array, x: Array, weight_at: int, bias_at: int) -> None:
    """y = xWᵀ + bias, for `x` `[rows, in]`. Without a bias, its address is 0."""
    W, bias = array_at(weight_at, x, y.shape[1], x.shape[1]), array_at(bias_at, x, y.shape[1])
    for first in range(0, len(W), LANES):  # A block stays in the cache for all rows.
        for row in range(len(x)):
            dot_each(y[row, first:], W[first : first + LANES], x[row], row == 0)
    for row in range(len(x) if bias_at else 0):
        for i in range(len(W)):
            y[row, i] += bias[i]


@jit
def dot_each(y: Array, W: Array, x: Array, fetches: bool) -> None:
    """y = Wx. If W is in the cache already, it need not be fetched."""
    whole, last = _whole(x), len(W) - 1
    for i in range(0, len(W), 4):  # Four lines at once keep more of W on its way.
        lines = i, min(i + 1, last), min(i + 2, last), min(i + 3, last)
        a = b = c = d = zeros(x)
        for j in range(0, whole, LANES):
            if fetches:
                for n in range(4):
                    fetch_ahead(W, (i + 4 + n) * len(x) + j)
            a += load(x, j) * load(W, lines[0], j)
            b += load(x, j) * load(W, lines[1], j)
            c += load(x, j) * load(W, lines[2], j)
            d += load(x, j) * load(W, lines[3], j)
        sums = total(a), total(b), total(c), total(d)
        for n in range(4):
            y[lines[n]] = sums[n]
            for j in range(whole, len(x)):
                y[lines[n]] += x[j] * W[lines[n], j]


@jit
def add_row_product(y: Array, x: Array, W: Array) -> None:
    """y += xW."""
    whole, fours, width = _whole(W), len(W) // 4 * 4, W.shape[1]
    for i in range(0, fours, 4):  # Each line would wait for the sum that the one before has just stored.
        a, b, c, d = spread(x, i), spread(x, i + 1), spread(x, i + 2), spread(x, i + 3)
        for j in range(0, whole, LANES):
            for n in range(4):
                fetch_ahead(W, (i + 4 + n) * width + j)
            sums = a * load(W, i, j) + b * load(W, i + 1, j) + c * load(W, i + 2, j) + d * load(W, i + 3, j)
            store(y, j, load(y, j) + sums)
    for i in range(0 if whole < width else fours, len(W)):
        for j in range(whole if i < fours else 0, width):
            y[j] += x[i] * W[i, j]


@for_each_task
def swiglu(row: int, y: Array, x: Array) -> None:
    """SiLU of x's first half, times its second."""
    whole, width = _whole(y), y.shape[1]
    for j in range(0, whole, LANES):
        store(y, row, j, silu(load(x, row, j))[0] * load(x, row, width + j))
    for j in range(whole, width):
        y[row, j] = x[row, j] * sigmoid(x[row, j]) * x[row, width + j]


@for_each_task
def rms_norm(row: int, y: Array, x: Array, weight_at: int, epsilon: float) -> None:
    normalize_row(y[row], x[row], weight_at, epsilon)


@jit
def normalize_row(y: Array, x: Array, weight_at: int, epsilon: float) -> None:
    """To a root mean square of 1, and then times the weight, unless its address is 0."""
    squares, weight = dot(x, x[: _whole(x)]), array_at(weight_at, x, len(x))
    for j in range(_whole(x), len(x)):
        squares += x[j] * x[j]
    factor = x.dtype.type(1 / math.sqrt(squares / len(x) + epsilon))
    for j in range(len(x)):
        y[j] = x[j] * factor * weight[j] if weight_at else x[j] * factor


@jit
def absorb(y: Array, running: Array, scores: Array, block: Array, slot: int) -> None:
    """Takes up to `LANES` more values into a softmax that is rescaled as larger scores turn up.

    Args:
        y: Σ exp(score − peak) × value, so far.
        running: the peak, which is the largest score, and the mass, Σ exp(score − peak).
        scores: `[LANES]`, which starts with the values' scores. It is overwritten.
        block: `[lines, slots, size]`, whose values are at this `slot`.
    """
    before = peak = running[0]
    for line in range(len(block)):
        peak = max(peak, scores[line])
    scores[len(block) :] = -math.inf
    weights, shrink = exp(load(scores, 0) - peak), math.exp(before - peak)
    store(scores, 0, weights)
    running[0], running[1] = peak, shrink * running[1] + total(weights)
    for j in every(y):
        sums = shrink * load(y, j)
        for line in range(len(block)):
            sums += spread(scores, line) * load(block, line, slot, j)
        store(y, j, sums)


@inlined
def fetch_ahead(array: Array, at: int) -> None:
    """Asks for what lies half a page past an entry. The processor's own prefetcher stops at each page."""
    prefetch(np.intp(array.ctypes.data) + at * array.itemsize + 2048)


@inlined
def _whole(x: Array) -> int:
    """The columns that fill whole vectors."""
    return x.shape[-1] // LANES * LANES
