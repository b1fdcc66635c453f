"""The error memory's decoded token. `layers/error_memory.py` and `ops/error_scan.py` have the equations.

The time goes into fetching the table of embeddings. So one pass over it gives the logits, the expected
embedding, under a softmax that is rescaled as larger logits turn up, and the embeddings' squared length.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastweights.ops.arrays import TYPES
from fastweights.ops.cpu.launch import array, flush_subnormals, launch, restore_subnormals
from fastweights.ops.cpu.matrices import clear, scale
from fastweights.ops.cpu.rows import fetch_ahead, project
from fastweights.ops.cpu.step import add_row_product
from fastweights.ops.cpu.vectors import (
    LANES,
    Array,
    exp,
    jit,
    load,
    sigmoid,
    softplus,
    spread,
    store,
    total,
    zeros,
)

_project: Any = jit(project)


class Token(NamedTuple):
    """Each is `[batch, ·]`. The last three are the layer's projections."""

    embedding: Array
    gates: Array
    phases: Array
    context: Array


class Written(NamedTuple):
    """The parts of the state that every token changes, apart from the expected embedding."""

    codes: Array
    key: Array
    step: Array
    log_retention: Array


def step(
    first: int,
    stop: int,
    _: Any,
    token: Token,
    old: Written,
    new: Written,
    weights: Array,
    expected: Array,
    whitening: Array,
    forgetting_logit: float,
    epsilon: float,
    read: Array,
) -> None:
    """For rows `first` up to `stop`. `read` is y, as if the gain were its sigmoid alone."""
    mode, dim = flush_subnormals(), read.shape[1]
    for row in range(first, stop):
        gates, y = token.gates[row], read[row : row + 1]
        _make_key(new.key[row], new.codes[row], old.codes[row], token, row, y[0], epsilon)
        new.log_retention[row] = old.log_retention[row] - softplus(gates[2] + forgetting_logit)

        # Until the read, y holds e P.
        for j in range(dim):
            y[0, j] = token.embedding[row, j] - expected[row, j]
        for i in range(dim):
            error = token.embedding[row, i] - expected[row, i]
            for j in range(0, dim, LANES):
                fetch_ahead(whitening, i, j)
                store(y, 0, j, load(y, 0, j) + error * load(whitening, i, j))
        scale(y, y, sigmoid(gates[1]), 1)
        before, after = old.step[row], new.step[row]
        for i in range(len(before)):
            for j in range(0, dim, LANES):
                fetch_ahead(before, i, j)
                fetch_ahead(after, i, j)
                store(after, i, j, load(before, i, j) + spread(old.key, row, i) * load(y, 0, j))

        clear(y, 0, 1)
        add_row_product(y, new.key[row : row + 1], weights[row])
        scale(y, y, sigmoid(gates[0]), 1)
    restore_subnormals(mode)


@jit
def _make_key(
    key: Array, codes: Array, history: Array, token: Token, row: int, shares: Array, epsilon: float
) -> None:
    """Fills `key`, and `codes`, the next history. `shares` is spare room."""
    reach, size = history.shape
    for n in range(reach + 2):
        shares[n] = sigmoid(token.gates[row, 3 + n])
    squares = 0.0
    for i in range(size):
        gram = codes[-1, i] = math.sqrt(2) * math.sin(token.phases[row, i])
        value = shares[reach + 1] * token.context[row, i] + shares[0] * gram
        for lag in range(1, reach + 1):
            gram *= history[-lag, (i - lag) % size]
            value += shares[lag] * gram
        for place in range(1, reach):
            codes[place - 1, i] = history[place, i]
        key[i] = value
        squares += value * value
    for i in range(size):
        key[i] *= 1 / math.sqrt(squares + epsilon)


class Sums(NamedTuple):
    """For each part of the table."""

    expected: Array  # [parts, batch, dim], Σ exp(logit − peak) × embedding
    peak: Array  # [parts, batch], the largest logit
    mass: Array  # [parts, batch], Σ exp(logit − peak)
    squares: Array  # [parts], of all its numbers, in float64


def sweep(
    first: int, stop: int, _: Any, z: Array, table: Array, logits: Array, shares: Array, sums: Sums
) -> None:
    """For parts `first` up to `stop` of the table. `shares` has a spare vector for each."""
    mode, parts = flush_subnormals(), len(shares)
    for part in range(first, stop):
        end, expected = (part + 1) * len(table) // parts, sums.expected[part]
        for start in range(part * len(table) // parts, end, LANES):
            block = table[start : min(start + LANES, end)]
            _project(start, start + len(block), None, logits, z, np.intp(table.ctypes.data), 0)
            for row in range(len(z)):
                store(shares, part, 0, zeros(z) - math.inf)
                before = peak = sums.peak[part, row]
                for line in range(len(block)):
                    shares[part, line] = logits[row, start + line]
                    peak = max(peak, shares[part, line])
                store(shares, part, 0, exp(load(shares, part, 0) - peak))
                shrink, squares = math.exp(before - peak), zeros(z)
                for j in range(0, z.shape[1], LANES):
                    products, own_squares = shrink * load(expected, row, j), zeros(z)
                    for line in range(len(block)):
                        if row == 0:
                            fetch_ahead(block, line + LANES, j)
                        x = load(block, line, j)
                        products += spread(shares, part, line) * x
                        own_squares += x * x
                    store(expected, row, j, products)
                    squares += own_squares
                sums.peak[part, row] = peak
                sums.mass[part, row] = shrink * sums.mass[part, row] + total(load(shares, part, 0))
                if row == 0:
                    sums.squares[part] += total(squares)
    restore_subnormals(mode)


def run_step(token: Token, old: Written, *others: Any) -> tuple[Array, Written]:
    """`step`'s read, and what it writes. `others` are its arguments between those."""
    new, read = Written(*map(np.empty_like, old)), np.empty_like(token.embedding)
    launch(step, TYPES[read.dtype], len(read), 2 * old.step.size, token, old, new, *others, read)
    return read, new


def predict(z: Array, embeddings: Tensor) -> tuple[Array, Array, float]:
    """For `z` `[batch, dim]`: the logits, the expected embedding, and the embeddings' mean squared length."""
    table, work = array(embeddings), 2 * len(z) * embeddings.numel()
    parts, logits = min(torch.get_num_threads(), len(table)), np.empty((len(z), len(table)), z.dtype)
    peak = np.full((parts, len(z)), -np.inf, z.dtype)
    sums = Sums(np.zeros((parts, *z.shape), z.dtype), peak, np.zeros_like(peak), np.zeros(parts))
    # Each thread's vector has its own cache lines.
    launch(sweep, TYPES[z.dtype], parts, work, z, table, logits, np.empty((parts, 4 * LANES), z.dtype), sums)
    with np.errstate(all="ignore"):  # As in torch, a NaN passes in silence.
        shares = np.exp(peak - peak.max(0))
        shares /= (shares * sums.mass).sum(0)
        return logits, (shares[..., None] * sums.expected).sum(0), float(sums.squares.sum()) / len(table)
