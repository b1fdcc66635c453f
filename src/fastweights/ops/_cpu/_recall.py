"""What MAC recalls for one decoded token: its query's convolution, and a read of the memory."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastweights.ops._cpu._launch import flush_subnormals, launch, restore_subnormals
from fastweights.ops._cpu._matrices import clear, copy, normalize_rows
from fastweights.ops._cpu._passes import thread_buffers
from fastweights.ops._cpu._pieces import activate
from fastweights.ops._cpu._step import Convolution, _add_row_product, _convolve
from fastweights.ops._cpu._vectors import LANES, Array

Shape = tuple[int, ...]


class Scratch(NamedTuple):
    """Each is a matrix of one row."""

    q: Array
    hidden: Array
    scale: Array


def recall(
    first: int,
    stop: int,
    scratch: Scratch,
    queries: Convolution,
    lower: Array,
    upper: Array,
    epsilon: float,
    y: Array,
) -> None:
    """For memories `first` up to `stop`. `y` has a row for each. At depth 1, `lower` has no columns."""
    mode, heads, size = flush_subnormals(), upper.shape[1], upper.shape[3]
    for memory in range(first, stop):
        row, head = divmod(memory, heads)
        read = y[memory : memory + 1]
        _convolve(scratch.q, queries, row, head * size, True)
        normalize_rows(scratch.q, scratch.scale, epsilon, 1)
        if lower.shape[3]:
            clear(scratch.hidden, 0, 1)
            _add_row_product(scratch.hidden, scratch.q, lower[row, head])
            activate(scratch.hidden, scratch.hidden, 1)
            copy(read, scratch.q, 1)
            _add_row_product(read, scratch.hidden, upper[row, head])
        else:
            clear(read, 0, 1)
            _add_row_product(read, scratch.q, upper[row, head])
    restore_subnormals(mode)


def fits(x: Shape, taps: Shape, history: Shape, weights: list[Shape]) -> bool:
    """Whether `run` takes arguments of these shapes. The kernel checks no index."""
    batch, heads, size, hidden = weights[0]
    layers = [(size, size)] if len(weights) == 1 else [(size, hidden), (hidden, size)]
    return (
        size % LANES == hidden % LANES == 0
        and weights == [(batch, heads, *each) for each in layers]
        and x == (batch, 1, heads * size) == (batch, 1, taps[1])
        and history == (batch, taps[0] - 1, heads * size)
    )


def run(x: Array, taps: Array, history: Array, weights: list[Array], epsilon: float) -> tuple[Array, Tensor]:
    """The reads, shaped like `x`, and the convolution's next history. The arguments must pass `fits`."""
    upper = weights[-1]
    batch, heads, _, size = upper.shape
    if x.shape != (batch, 1, heads * size):  # A hook on the projection could have changed it.
        raise ValueError(f"the queries must be {[batch, 1, heads * size]}, got {list(x.shape)}")
    lower = weights[0] if len(weights) == 2 else np.empty((batch, heads, size, 0), x.dtype)
    dtype = torch.float32 if x.itemsize == 4 else torch.float64
    y, after = np.empty_like(x), torch.empty(history.shape, dtype=dtype, device="cpu")
    launch(
        recall,
        dtype,
        batch * heads,
        lower.size + upper.size,
        Convolution(x, taps, history, after.numpy()),
        lower,
        upper,
        epsilon,
        y.reshape(batch * heads, size),
        scratch=partial(thread_buffers, _scratch, (size, lower.shape[3]), dtype),
    )
    return y, after


def _scratch(new: Any, size: int, hidden: int) -> Scratch:
    return Scratch(new(1, size), new(1, hidden), new(1))
