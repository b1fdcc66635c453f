"""A block's norm and SwiGLU on many tokens, with their backward passes. Each is one pass over memory.

The forward kernels are a decoded token's. Widths here are multiples of `LANES`.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from fastweights.ops.cpu import rows
from fastweights.ops.cpu.elementwise import dot, silu
from fastweights.ops.cpu.launch import Kernel, for_each_task
from fastweights.ops.cpu.vectors import Array, every, load, store, total, zeros

_WORK_FOR_A_NUMBER = 30  # in multiplications: fetching it costs far more than its arithmetic
# The weight's gradient is summed in groups of rows, so that the number of threads changes no bit.
_GROUP = 64


class SwiGLU(torch.autograd.Function):
    """SiLU of the first half of the last dimension, times the second."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        y = x.new_empty(*x.shape[:-1], x.shape[-1] // 2)
        _launch(rows.swiglu, 1, y, x)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> Tensor:
        (x,) = ctx.saved_tensors
        dx = x.new_empty(x.shape)
        _launch(swiglu_backward, 1, dx, x, dy)
        return dx


class RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.epsilon, y, weight = epsilon, x.new_empty(x.shape), weight.contiguous()
        _launch(rows.rms_norm, 1, y, x, weight.data_ptr(), epsilon)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight = ctx.saved_tensors
        dx, dweight = x.new_empty(x.shape), x.new_zeros(math.ceil(x.shape[:-1].numel() / _GROUP), x.shape[-1])
        _launch(rms_norm_backward, _GROUP, dx, dweight, x, weight, dy, ctx.epsilon)
        return dx, dweight.sum(0), None


def _launch(kernel: Kernel, rows_in_a_task: int, *arguments: Any) -> None:
    """Each tensor goes to the kernel as a matrix of rows. The first is the result."""
    result, *others = (x.reshape(-1, x.shape[-1]) if isinstance(x, Tensor) else x for x in arguments)
    count = math.ceil(len(result) / rows_in_a_task)
    kernel.run_on_tensors(count, _WORK_FOR_A_NUMBER * result.numel(), result, *others)


@for_each_task
def swiglu_backward(row: int, dx: Array, x: Array, dy: Array) -> None:
    width = dy.shape[1]
    for j in every(dy[row]):
        (gate, slope, _), d = silu(load(x, row, j)), load(dy, row, j)
        store(dx, row, j, d * slope * load(x, row, width + j))
        store(dx, row, width + j, d * gate)


@for_each_task
def rms_norm_backward(
    group: int, dx: Array, dweight: Array, x: Array, weight: Array, dy: Array, epsilon: float
) -> None:
    """`dweight` has a row for each group, and starts at zero."""
    for row in range(group * _GROUP, min((group + 1) * _GROUP, len(x))):
        scale, sums = 1 / math.sqrt(dot(x[row], x[row]) / weight.size + epsilon), zeros(x)
        for j in every(weight):
            weighted = load(dy, row, j) * scale * load(x, row, j)
            store(dweight, group, j, load(dweight, group, j) + weighted)
            sums += weighted * load(weight, j)
        along = scale * total(sums) / weight.size
        for j in every(weight):
            store(dx, row, j, scale * (load(dy, row, j) * load(weight, j) - along * load(x, row, j)))
