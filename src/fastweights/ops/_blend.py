"""Products with a blend of matrices, Σ_k shares[k, t] bases[k], that differs from token to token.

Vectors are `[n, t, dim]`, shares `[k, n, t, 1]` and each basis `[n, in, out]`. Nothing here is
differentiable: these are the parts of a chunk's forward and backward passes. On a CPU, fresh memory
costs as much as arithmetic, so they add in place, and apply the shares on the narrower side.
"""

from collections.abc import Sequence

import torch
from torch import Tensor


def add_blend(total: Tensor, x: Tensor, shares: Tensor, bases: Sequence[Tensor]) -> Tensor:
    """Adds x_t · Σ_k shares[k, t] bases[k] to `total`, and returns it."""
    for share, basis in zip(shares, bases, strict=True):
        if x.shape[-1] <= total.shape[-1]:
            total.baddbmm_(x * share, basis)
        else:
            total.addcmul_(torch.bmm(x, basis), share)
    return total


def blend_backward(
    dx: Tensor, dshares: Tensor, x: Tensor, shares: Tensor, bases: Sequence[Tensor], dy: Tensor
) -> None:
    """Adds to `dx` and `dshares` their gradients, where `dy` is that of `add_blend`'s result."""
    for dshare, share, basis in zip(dshares, shares, bases, strict=True):
        through = torch.bmm(dy, basis.mT)
        dx.addcmul_(through, share)
        dshare.add_(through.mul_(x).sum(-1, keepdim=True))


def add_outer_products(totals: Sequence[Tensor], x: Tensor, shares: Tensor, y: Tensor) -> None:
    """Adds Σ_t shares[k, t] x_tᵀ y_t to each `totals[k]`."""
    for total, share in zip(totals, shares, strict=True):
        if x.shape[-1] < y.shape[-1]:
            total.baddbmm_((x * share).mT, y)
        else:
            total.baddbmm_(x.mT, y * share)


def inner_product(a: Tensor, b: Tensor) -> Tensor:
    """The sum of a ∘ b for each of n matrices, `[n, 1, 1]`."""
    return torch.bmm(a.flatten(1)[:, None], b.flatten(1)[:, None].mT)
