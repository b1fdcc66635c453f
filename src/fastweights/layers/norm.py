"""Normalisation that gives the same function in every floating-point type."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from fastweights.ops.state import state_dtype

EPSILON = 1e-6


def normalize(x: Tensor, length: float = 1.0) -> Tensor:
    """`x` scaled to `length` along its last dimension, in float32 or wider. Zero stays zero."""
    return _Normalize.apply(x.to(state_dtype(x.dtype)), length)


class _Normalize(torch.autograd.Function):
    """Autograd's backward pass for this takes twice as many passes over memory, and keeps the input."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, length: float) -> Tensor:
        squares = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square()
        scale = torch.rsqrt(squares / length**2 + EPSILON)
        y = x * scale
        ctx.length = length
        ctx.save_for_backward(y, scale)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None]:
        y, scale = ctx.saved_tensors
        scratch = dy * y
        along = scratch.sum(-1, keepdim=True)
        return torch.addcmul(dy, y, along, value=-(ctx.length**-2), out=scratch).mul_(scale), None


class RMSNorm(nn.Module):
    """Scales the last dimension to a root mean square of 1, then by learned weights.

    Unlike `nn.RMSNorm`, it has a starting scale, and works in float32 when input and weights are narrower.
    """

    def __init__(self, dim: int, initial_scale: float = 1.0) -> None:
        super().__init__()
        self.initial_scale = initial_scale
        self.weight = nn.Parameter(torch.empty(dim))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.constant_(self.weight, self.initial_scale)

    def forward(self, x: Tensor) -> Tensor:
        # torch's own is one call, and one kernel on a GPU. On a CPU, its backward pass is the slower.
        if x.dtype == self.weight.dtype == state_dtype(x.dtype) and not (
            x.is_cpu and torch.is_grad_enabled()
        ):
            return F.rms_norm(x, self.weight.shape, self.weight, EPSILON)
        return (normalize(x, x.shape[-1] ** 0.5) * self.weight).to(x.dtype)
