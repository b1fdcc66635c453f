"""The error memory's decoded token. `layers/error_memory.py` and `ops/error_scan.py` have the equations.

The time goes into fetching the table of embeddings. So one pass over it gives the logits, the expected
embedding under their softmax, and the embeddings' squared length.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastweights.ops.cpu.elementwise import add, copy, scale, sigmoid, softplus
from fastweights.ops.cpu.launch import arrays, for_each_task
from fastweights.ops.cpu.rows import absorb, add_row_product, dot_each, fetch_ahead
from fastweights.ops.cpu.vectors import LANES, Array, every, jit, load, local, spread, store, total, zeros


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


def run_step(token: Token, old: Written, *others: Any) -> tuple[Array, Written]:
    """y, as if the gain were its sigmoid alone, and what is written. `_step` names the `others`."""
    new, y = Written(*map(np.empty_like, old)), np.zeros_like(token.embedding)
    _step.run(len(y), 2 * old.step.size, token, old, new, y, others)
    return y, new


@for_each_task
def _step(row: int, token: Token, old: Written, new: Written, y: Array, others: Any) -> None:
    weights, expected, whitening, forgetting_logit, epsilon = others
    gates, (error, whitened) = token.gates[row], local(y, 2, y.shape[1])
    _make_key(new.key[row], new.codes[row], old.codes[row], token, row, epsilon)
    new.log_retention[row] = old.log_retention[row] - softplus(gates[2] + forgetting_logit)

    copy(error, token.embedding[row])
    add(error, expected[row], -1.0)
    copy(whitened, error)
    add_row_product(whitened, error, whitening)
    scale(whitened, whitened, sigmoid(gates[1]))
    before, after = old.step[row], new.step[row]
    for i in range(len(before)):
        for j in every(error):
            fetch_ahead(before, i * len(error) + j)
            fetch_ahead(after, i * len(error) + j)
            store(after, i, j, load(before, i, j) + spread(old.key, row, i) * load(whitened, j))

    add_row_product(y[row], new.key[row], weights[row])
    scale(y[row], y[row], sigmoid(gates[0]))


@jit
def _make_key(key: Array, codes: Array, history: Array, token: Token, row: int, epsilon: float) -> None:
    """Fills `key`, and `codes`, the next history."""
    reach, size = history.shape
    shares, squares = local(key, reach + 2), 0.0
    for n in range(reach + 2):
        shares[n] = sigmoid(token.gates[row, 3 + n])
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


def predict(z: Array, embeddings: Tensor) -> tuple[Array, Array, float]:
    """For `z` `[batch, dim]`: the logits, the expected embedding, and the embeddings' mean squared length."""
    table, parts = arrays(embeddings), min(torch.get_num_threads(), len(embeddings))
    logits, squares = np.empty((len(z), len(table)), z.dtype), np.empty(parts)
    sums, running = np.zeros((parts, *z.shape), z.dtype), np.full((parts, len(z), 2), (-np.inf, 0), z.dtype)
    _sweep.run(parts, 2 * len(z) * table.size, z, table, table[:, None], logits, sums, running, squares)
    with np.errstate(all="ignore"):  # As in torch, a NaN passes in silence.
        shares = np.exp(running[..., :1] - running[..., :1].max(0))
        expected = (shares * sums).sum(0) / (shares * running[..., 1:]).sum(0)
    return logits, expected, float(squares.sum()) / len(table)


@for_each_task
def _sweep(
    part: int,
    z: Array,
    table: Array,
    values: Array,
    logits: Array,
    sums: Array,
    running: Array,
    squares: Array,
) -> None:
    """For one part of the table, which `values` holds in `absorb`'s shape. The last three are by part."""
    scores, own_squares, end = local(z, LANES), 0.0, (part + 1) * len(table) // len(sums)
    for start in range(part * len(table) // len(sums), end, LANES):
        block, block_squares = table[start : min(start + LANES, end)], zeros(z)
        for row in range(len(z)):
            dot_each(scores, block, z[row], row == 0)
            for line in range(len(block)):
                logits[row, start + line] = scores[line]
            absorb(sums[part, row], running[part, row], scores, values[start : start + len(block)], 0)
        for j in every(z[0]):
            column_squares = zeros(z)
            for line in range(len(block)):
                fetch_ahead(block, (line + LANES) * z.shape[1] + j)
                column_squares += load(block, line, j) * load(block, line, j)
            block_squares += column_squares
        own_squares += total(block_squares)
    squares[part] = own_squares
