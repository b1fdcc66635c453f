"""A continuum's reads for one decoded token. `layers/continuum.py` has the equations. Widths are free."""

from functools import partial

import numpy as np

from fastweights.ops.arrays import TYPES
from fastweights.ops.cpu.launch import launch
from fastweights.ops.cpu.rows import STREAMED, add_row_product, matrix_at, normalize_row
from fastweights.ops.cpu.vectors import LANES, Array, load, round_up, sigmoid, silu, store


def read_levels(
    first: int,
    stop: int,
    hidden: Array,
    x: Array,
    levels: Array,
    max_lr: Array,
    width: int,
    shares_at: int,
    strength: Array,
    epsilon: float,
    y: Array,
    keys: Array,
    lr: Array,
) -> None:
    """For rows `first` up to `stop`. `hidden` is a buffer of whole vectors, at least `width` wide."""
    dim, shares = x.shape[2], matrix_at(shares_at, x, 0, 1, len(levels))
    for row in range(first, stop):
        for i in range(len(levels)):
            at, key = levels[i], keys[i, row]
            for j in range(dim):
                key[0, j] = x[row, 0, j] if shares_at else x[row, 0, j] + y[row, 0, j]
            normalize_row(key, key, 0, at[0], epsilon)

            rate, logit = matrix_at(at[1], x, 0, 1, dim), matrix_at(at[2], x, 0, 1, 1)[0, 0]
            for j in range(dim):
                logit += key[0, j] * rate[0, j]
            lr[i, row, 0, 0] = sigmoid(logit) * max_lr[i] * strength[row, 0]

            for j in range(hidden.shape[1]):
                hidden[0, j] = 0
            add_row_product(hidden, key, matrix_at(at[3], x, row, dim, width))
            share = shares[0, i] if shares_at else 1
            for j in range(0, width, LANES):
                store(hidden, 0, j, share * silu(load(hidden, 0, j))[0])
            add_row_product(y[row], hidden, matrix_at(at[4], x, row, width, dim))


def run(
    x: Array,
    levels: list[tuple[int, ...]],
    max_lr: list[float],
    width: int,
    shares_at: int,
    strength: Array,
    epsilon: float,
) -> tuple[Array, Array, Array]:
    """What the levels add, shaped like `x`. Then each level's input, and its rate `[batch, 1, 1]`.

    Args:
        x: `[batch, 1, dim]`.
        levels: for each, the addresses of its norm's weight, its rate's weight and bias, and its matrices.
        width: their hidden size.
        shares_at: the address of the levels' shares if they run side by side, and 0 if in sequence.
        strength: `[batch, 1]`.
    """
    y, keys = np.zeros(x.shape, x.dtype), np.empty((len(levels), *x.shape), x.dtype)
    lr, hidden = (
        np.empty((len(levels), len(x), 1, 1), x.dtype),
        partial(np.empty, (1, round_up(width)), x.dtype),
    )
    arguments = (
        x,
        np.array(levels, np.int64),
        np.array(max_lr),
        width,
        shares_at,
        strength,
        epsilon,
        y,
        keys,
        lr,
    )
    launch(read_levels, TYPES[x.dtype], len(x), STREAMED * 2 * keys.size * width, *arguments, scratch=hidden)
    return y, keys, lr
