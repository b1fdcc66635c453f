"""A block's small operations on the few rows of a decoded token.

Each row of a matrix is a token. Widths are free here: what is left after the whole vectors goes one by one.
"""

import math
from typing import Any

import numpy as np
from numba import types
from numba.np.arrayobj import populate_array

from fastweights.ops.cpu.vectors import (
    LANES,
    Array,
    exp,
    intrinsic,
    jit,
    load,
    prefetch,
    sigmoid,
    spread,
    store,
    total,
    zeros,
)

# A weight that comes from memory takes about as long as this many multiplications in the cache.
STREAMED = 4


def project(first: int, stop: int, _: Any, y: Array, x: Array, weight_at: int, bias_at: int) -> None:
    """y = xWᵀ + bias, for outputs `first` up to `stop`. Without a bias, its address is 0."""
    W, bias = matrix_at(weight_at, x, 0, y.shape[1], x.shape[1]), matrix_at(bias_at, x, 0, 1, y.shape[1])
    whole, last = _whole(x), stop - 1
    for i in range(first, stop, 4):
        # The time goes into fetching W, and four rows at once keep more of it on its way.
        outputs = i, min(i + 1, last), min(i + 2, last), min(i + 3, last)
        for row in range(len(x)):
            a = b = c = d = zeros(x)
            for j in range(0, whole, LANES):
                inputs = load(x, row, j)
                if row == 0:
                    for n in range(4):
                        fetch_ahead(W, i + 4 + n, j)
                a += inputs * load(W, outputs[0], j)
                b += inputs * load(W, outputs[1], j)
                c += inputs * load(W, outputs[2], j)
                d += inputs * load(W, outputs[3], j)
            sums = total(a), total(b), total(c), total(d)
            for n in range(4):
                value = sums[n] + bias[0, outputs[n]] if bias_at else sums[n]
                for j in range(whole, x.shape[1]):
                    value += x[row, j] * W[outputs[n], j]
                y[row, outputs[n]] = value


def rms_norm(first: int, stop: int, _: Any, y: Array, x: Array, weight_at: int, epsilon: float) -> None:
    for row in range(first, stop):
        normalize_row(y, x, row, weight_at, epsilon)


@jit
def normalize_row(y: Array, x: Array, row: int, weight_at: int, epsilon: float) -> None:
    """To a root mean square of 1, and then times the weight, unless its address is 0."""
    whole, width, sums = _whole(x), x.shape[1], zeros(x)
    for j in range(0, whole, LANES):
        sums += load(x, row, j) * load(x, row, j)
    squares = total(sums)
    for j in range(whole, width):
        squares += x[row, j] * x[row, j]
    scale, weight = 1 / math.sqrt(squares / width + epsilon), matrix_at(weight_at, x, 0, 1, width)
    for j in range(0, whole, LANES):
        scaled = load(x, row, j) * scale
        store(y, row, j, scaled * load(weight, 0, j) if weight_at else scaled)
    for j in range(whole, width):
        y[row, j] = x[row, j] * scale * (weight[0, j] if weight_at else 1)


@jit
def add_row_product(y: Array, x: Array, W: Array) -> None:
    """y += xW, for the first row of each."""
    whole, fours = _whole(W), len(W) // 4 * 4
    for i in range(0, fours, 4):  # Each row would wait for the sum that the row before has just stored.
        a, b, c, d = spread(x, 0, i), spread(x, 0, i + 1), spread(x, 0, i + 2), spread(x, 0, i + 3)
        for j in range(0, whole, LANES):
            for n in range(4):
                fetch_ahead(W, i + 4 + n, j)
            sums = a * load(W, i, j) + b * load(W, i + 1, j) + c * load(W, i + 2, j) + d * load(W, i + 3, j)
            store(y, 0, j, load(y, 0, j) + sums)
    for i in range(0 if whole < W.shape[1] else fours, len(W)):
        for j in range(whole if i < fours else 0, W.shape[1]):
            y[0, j] += x[0, i] * W[i, j]


def swiglu(first: int, stop: int, _: Any, y: Array, x: Array) -> None:
    """SiLU of x's first half, times its second."""
    whole, width = _whole(y), y.shape[1]
    for row in range(first, stop):
        for j in range(0, whole, LANES):
            gate = load(x, row, j)
            store(y, row, j, gate / (1 + exp(0 - gate)) * load(x, row, width + j))
        for j in range(whole, width):
            y[row, j] = x[row, j] * sigmoid(x[row, j]) * x[row, width + j]


def blend(first: int, stop: int, _: Any, y: Array, start: Array, end: Array, logit: Array) -> None:
    """From `start` toward `end`, by the sigmoid of `logit`."""
    whole = _whole(y)
    for row in range(first, stop):
        for j in range(0, whole, LANES):
            a, b = load(start, row, j), load(end, row, j)
            store(y, row, j, a + (b - a) / (1 + exp(0 - load(logit, row, j))))
        for j in range(whole, y.shape[1]):
            y[row, j] = start[row, j] + (end[row, j] - start[row, j]) * sigmoid(logit[row, j])


@intrinsic
def matrix_at(_: Any, address: Any, like: Any, index: Any, rows: Any, columns: Any) -> Any:
    """Matrix `index` of the stack that starts at an `ops.arrays.address`, in the type of the array `like`."""
    kind = types.Array(like.dtype, 2, "C")

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        start, _, number, height, width = arguments
        matrix, size = context.make_array(kind)(context, builder), width.type(like.dtype.bitwidth // 8)
        before = builder.mul(number, builder.mul(height, width))
        data = builder.gep(builder.inttoptr(start, matrix.data.type), [before])
        populate_array(matrix, data, [height, width], [builder.mul(width, size), size], size, None)
        return matrix._getvalue()

    return kind(types.intp, like, types.intp, types.intp, types.intp), generate


@jit
def fetch_ahead(matrix: Array, row: int, column: int) -> None:
    """Asks for what lies half a page past an entry. The processor's own prefetcher stops at each page."""
    prefetch(np.intp(matrix.ctypes.data) + (row * matrix.shape[1] + column) * matrix.itemsize + 2048)


@jit
def _whole(x: Array) -> int:
    """The columns that fill whole vectors."""
    return x.shape[1] // LANES * LANES
