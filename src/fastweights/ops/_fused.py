"""The chunked backend's three costliest expressions, with their backward passes by hand.

Autograd would keep every intermediate of these. On a CPU, moving that memory costs as much as the
matrix products do. Each function here keeps only its inputs or its result.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable


class Blend(torch.autograd.Function):
    """h_t · Σ_k shares[k, t] bases[k], for h `[n, t, in]`, shares `[k, n, t, 1]` and bases `[n, in, out]`."""

    @staticmethod
    def forward(ctx: Any, h: Tensor, shares: Tensor, *bases: Tensor) -> Tensor:
        ctx.save_for_backward(h, shares, *bases)
        y = torch.bmm(h, bases[0]).mul_(shares[0])
        for share, basis in zip(shares[1:], bases[1:], strict=True):
            y.addcmul_(torch.bmm(h, basis), share)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, ...]:
        h, shares, *bases = ctx.saved_tensors
        through = h.new_empty(len(bases), *h.shape)
        for basis, out in zip(bases, through, strict=True):
            torch.bmm(dy, basis.mT, out=out)
        dh = through[0] * shares[0]
        for share, part in zip(shares[1:], through[1:], strict=True):
            dh.addcmul_(part, share)
        dshares = through.mul_(h).sum(-1, keepdim=True)
        if h.shape[-1] < dy.shape[-1]:
            return dh, dshares, *(torch.bmm(scaled.mT, dy) for scaled in h * shares)
        return dh, dshares, *(torch.bmm(h.mT, scaled) for scaled in dy * shares)


class RunningProducts(torch.autograd.Function):
    """From log g `[..., t, 1]`, the table g_{j+1}…g_t as `[..., t, j]`, zero above the diagonal."""

    @staticmethod
    def forward(ctx: Any, log_gate: Tensor) -> Tensor:
        width = log_gate.shape[-2]
        lower = log_gate.new_ones(width, width).tril()
        # Products far below rounding error become zero, as subnormal numbers are slow to multiply.
        floor = 2 * math.log(torch.finfo(log_gate.dtype).eps)
        # Each column sums its own terms: a difference of running sums loses them after a gate near zero.
        sums = (log_gate.clamp(min=2 * floor) * lower.tril(-1)).cumsum_(-2)
        table = F.threshold(sums.clamp_min_(2 * floor).exp_(), math.exp(floor), 0.0, inplace=True).mul_(lower)
        ctx.save_for_backward(table)
        return table

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dtable: Tensor) -> Tensor:
        (table,) = ctx.saved_tensors
        # Gate i is a factor of the entries with j < i ≤ t: all those in rows t ≥ i, less columns j ≥ i.
        dlogs = dtable * table
        return (dlogs.sum(-1) - dlogs.sum(-2)).flip(-1).cumsum(-1).flip(-1)[..., None]


class ThroughSiLU(torch.autograd.Function):
    """error · SiLU′(z): an error at SiLU's output, carried to its input."""

    @staticmethod
    def forward(ctx: Any, error: Tensor, z: Tensor) -> Tensor:
        ctx.save_for_backward(error, z)
        return torch.ops.aten.silu_backward(error, z)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor]:
        error, z = ctx.saved_tensors
        sigmoid = torch.sigmoid(z)
        # SiLU″ = σ(1 − σ)(2 + z(1 − 2σ))
        outer = torch.addcmul(z, z, sigmoid, value=-2).add_(2).mul_(error).mul_(dy)
        return torch.ops.aten.silu_backward(dy, z), torch.ops.aten.sigmoid_backward(outer, sigmoid)
