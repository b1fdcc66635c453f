"""The gates of each chunk, unrolled into the coefficients of its matrix form.

With x_j a layer's input, δ_j the error at its output, and W_0 and S_0 from the chunk's start:

    W_t = b_t W_0 + c_t S_0 + (1 − b_t) R − Σ_j A[t,j] θ_j x_jᵀδ_j
    S_t =           m_t S_0               − Σ_j E[t,j] θ_j x_jᵀδ_j

where E[t,j] = η_{j+1}…η_t, B[t,j] = β_{j+1}…β_t, m_t = η_1…η_t, b_t = β_1…β_t, A = B·E and c = B·m.
"""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from fastweights.ops._network import DecayTo


class Tables(NamedTuple):
    """One chunk's coefficients, for n memories. `shares` weigh W_0, S_0 and R (unless R is zero)."""

    shares: Tensor  # of W_t, [2 or 3, n, t, 1]
    shares_before: Tensor  # of W_{t−1}
    writes: Tensor  # A, [n, t, j]
    lr: Tensor  # θ, [n, t, 1]
    last_writes: Tensor  # the last rows of A and E, [2, n, j, 1]
    last_momentum: Tensor  # m at the chunk's end, [n, 1, 1]


def unroll(
    lr: Tensor, log_momentum: Tensor, log_retention: Tensor, filled: Tensor, decay_to: DecayTo
) -> list[Tables]:
    """The tables of each chunk, from gates `[chunks, n, t, 1]` that are zero in slots not `filled`."""
    m, b = log_momentum.cumsum(-2).exp(), log_retention.cumsum(-2).exp()
    A, c, last_writes = _WriteTables.apply(log_momentum, log_retention, m.detach(), filled)

    def shares(b: Tensor, c: Tensor) -> Tensor:
        return torch.stack([b, c, 1 - b] if decay_to == "initial" else [b, c], 1)

    delay = (0, 0, 1, -1)
    before = shares(F.pad(b, delay, value=1.0), F.pad(c, delay))
    return [
        Tables(*chunk) for chunk in zip(shares(b, c), before, A, lr, last_writes, m[:, :, -1:], strict=True)
    ]


class _WriteTables(torch.autograd.Function):
    """A, c, and the last rows of A and E."""

    @staticmethod
    def forward(
        ctx: Any, log_momentum: Tensor, log_retention: Tensor, m: Tensor, filled: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        E = _running_products(log_momentum)
        # An empty slot must not add the momentum to the weights once more.
        B = _running_products(log_retention).mul_(filled.mT.to(E.dtype))
        A, c = B @ E, B @ m
        ctx.save_for_backward(A, B, E, c, m)
        return A, c, torch.stack([A[:, :, -1:].mT, E[:, :, -1:].mT], 1)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dA: Tensor, dc: Tensor, dlast: Tensor) -> tuple[Tensor, Tensor, None, None]:
        # Every entry is a sum over paths: a write at j is carried as momentum up to i, and as weights
        # up to t. A log gate's gradient is the total of (gradient × value) over the paths that cross
        # it, which is those that end at or after it, less those that start there.
        A, B, E, c, m = ctx.saved_tensors
        dlast_A, dlast_E = dlast.mT.unbind(1)
        dA = dA.clone()
        dA[:, :, -1:] += dlast_A
        dE = B.mT @ dA
        whole = dA.mul_(A)
        by_t = whole.sum(-1, keepdim=True) + dc * c
        by_i = dE.mul_(E).sum(-1, keepdim=True) + (B.mT @ dc) * m
        by_j = whole.sum(-2, keepdim=True).mT
        last_momentum = (dlast_E * E[:, :, -1:]).mT
        earlier = last_momentum.cumsum(-2) - last_momentum
        return _sum_from(by_i - by_j) + earlier, _sum_from(by_t - by_i), None, None


def _running_products(log_gate: Tensor) -> Tensor:
    """From log g `[..., t, 1]`, the table g_{j+1}…g_t as `[..., t, j]`, zero above the diagonal."""
    width = log_gate.shape[-2]
    lower = log_gate.new_ones(width, width).tril()
    # Products far below rounding error become zero, as subnormal numbers are slow to multiply.
    floor = 2 * math.log(torch.finfo(log_gate.dtype).eps)
    # Each column sums its own terms: a difference of running sums loses them after a gate near zero.
    sums = (log_gate.clamp(min=2 * floor) * lower.tril(-1)).cumsum_(-2)
    table = F.threshold(sums.clamp_min_(2 * floor).exp_(), math.exp(floor), 0.0, inplace=True)
    return table.mul_(lower)


def _sum_from(x: Tensor) -> Tensor:
    """Σ_{s ≥ t} x_s, for `[..., t, 1]`."""
    return x.flip(-2).cumsum(-2).flip(-2)
