"""A block's norm and SwiGLU on many tokens, with their backward passes. Each is one pass over memory.

The forward kernels are a decoded token's. Widths here are multiples of `LANES`.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from fastweights.ops.cpu import rows
from fastweights.ops.cpu.launch import array, launch
from fastweights.ops.cpu.matrices import row_dot
from fastweights.ops.cpu.vectors import LANES, Array, load, silu, store, total, zeros

_WORK_FOR_A_NUMBER = 30  # in multiplications: fetching it costs far more than its arithmetic
# The weight's gradient is summed in groups of rows, so that the number of threads changes no bit.
_GROUP = 64


class SwiGLU(torch.autograd.Function):
    """SiLU of the first half of the last dimension, times the second."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        y = x.new_empty(*x.shape[:-1], x.shape[-1] // 2)
        _launch(rows.swiglu, x, 1, _rows(y), _rows(x))
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> Tensor:
        (x,) = ctx.saved_tensors
        dx = x.new_empty(x.shape)
        _launch(swiglu_backward, x, 1, _rows(dx), _rows(x), _rows(dy))
        return dx


class RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.epsilon, y, weight = epsilon, x.new_empty(x.shape), weight.contiguous()
        _launch(rows.rms_norm, x, 1, _rows(y), _rows(x), weight.data_ptr(), epsilon)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight = ctx.saved_tensors
        dx, dweight = x.new_empty(x.shape), x.new_zeros(_groups(x, _GROUP), x.shape[-1])
        _launch(rms_norm_backward, x, _GROUP, *map(_rows, (dx, dweight, x, weight, dy)), ctx.epsilon)
        return dx, dweight.sum(0), None


def _rows(x: Tensor) -> Array:
    return array(x).reshape(-1, x.shape[-1])


def _groups(x: Tensor, size: int) -> int:
    return -(-x.shape[:-1].numel() // size)


def _launch(kernel: Any, x: Tensor, group: int, *arguments: Any) -> None:
    launch(kernel, x.dtype, _groups(x, group), _WORK_FOR_A_NUMBER * x.numel(), *arguments)


def swiglu_backward(first: int, stop: int, _: Any, dx: Array, x: Array, dy: Array) -> None:
    width = dy.shape[1]
    for row in range(first, stop):
        for j in range(0, width, LANES):
            (gate, slope, _bend), d = silu(load(x, row, j)), load(dy, row, j)
            store(dx, row, j, d * slope * load(x, row, width + j))
            store(dx, row, width + j, d * gate)


def rms_norm_backward(
    first: int,
    stop: int,
    _: Any,
    dx: Array,
    dweight: Array,
    x: Array,
    weight: Array,
    dy: Array,
    epsilon: float,
) -> None:
    """For groups of rows `first` up to `stop`. `dweight` has a row for each group, and starts at zero."""
    width = x.shape[1]
    for row in range(first * _GROUP, min(stop * _GROUP, len(x))):
        scale, sums = 1 / math.sqrt(row_dot(x, x, row) / width + epsilon), zeros(x)
        for j in range(0, width, LANES):
            weighted = load(dy, row, j) * scale * load(x, row, j)
            store(dweight, row // _GROUP, j, load(dweight, row // _GROUP, j) + weighted)
            sums += weighted * load(weight, 0, j)
        along = scale * total(sums) / width
        for j in range(0, width, LANES):
            store(dx, row, j, scale * (load(dy, row, j) * load(weight, 0, j) - along * load(x, row, j)))
