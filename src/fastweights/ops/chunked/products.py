"""The matrix products and derivatives that the writes and the reads share.

Vectors are `[n, t, dim]`, coefficients `[n, t, 1]` and matrices `[n, in, out]`, for n memories and t tokens.
On a CPU, a pass over memory costs as much as arithmetic. So these add in place, and apply each token's
coefficient to whichever side of a product is narrower.
"""

from typing import NamedTuple

import torch
from torch import Tensor


def add_product(total: Tensor, x: Tensor, coefficient: Tensor, M: Tensor) -> Tensor | None:
    """Adds share_t x_t M to `total`. Returns xM if it was made, for `product_backward`."""
    if x.shape[-1] <= total.shape[-1]:
        total.baddbmm_(x * coefficient, M)
        return None
    product = torch.bmm(x, M)
    total.addcmul_(product, coefficient)
    return product


def product_backward(
    x: Tensor, coefficient: Tensor, M: Tensor, product: Tensor | None, dy: Tensor, *, dx: Tensor, dM: Tensor
) -> Tensor:
    """Adds to `dx` and `dM`, and returns the coefficient's gradient."""
    if product is None:
        through = torch.bmm(dy, M.mT)
        dx.addcmul_(through, coefficient)
        dM.baddbmm_((x * coefficient).mT, dy)
        return through.mul_(x).sum(-1, keepdim=True)
    scaled = dy * coefficient
    dx.baddbmm_(scaled, M.mT)
    dM.baddbmm_(x.mT, scaled)
    return torch.mul(product, dy, out=scaled).sum(-1, keepdim=True)


def add_outer_products(total: Tensor, x: Tensor, coefficient: Tensor, y: Tensor) -> None:
    """Adds Σ_t share_t x_tᵀ y_t to `total`."""
    if x.shape[-1] < y.shape[-1]:
        total.baddbmm_((x * coefficient).mT, y)
    else:
        total.baddbmm_(x.mT, y * coefficient)


def outer_products_backward(
    x: Tensor, coefficient: Tensor, y: Tensor, dtotal: Tensor, *, dx: Tensor, dy: Tensor
) -> Tensor:
    """Adds to `dx` and `dy`, and returns the coefficient's gradient."""
    if x.shape[-1] > y.shape[-1]:
        x, y, dx, dy, dtotal = y, x, dy, dx, dtotal.mT
    dy.baddbmm_(x * coefficient, dtotal)
    through = torch.bmm(y, dtotal.mT)
    dx.addcmul_(through, coefficient)
    return through.mul_(x).sum(-1, keepdim=True)


class Layer(NamedTuple):
    """One layer of n memories, in every chunk; or the gradients of the same."""

    W: Tensor  # at the chunk's start, [chunks, n, in, out]
    D: Tensor  # W − R
    S: Tensor
    x: Tensor  # the layer's input for each key, [chunks, n, t, in]
    delta: Tensor  # the error at its output, [chunks, n, t, out]


def through_silu(dy: Tensor, z: Tensor, out: Tensor) -> Tensor:
    """dy ∘ SiLU′(z), in one pass."""
    return torch.ops.aten.silu_backward.grad_input(dy, z, grad_input=out)


def silu_derivatives(z: Tensor, silu: Tensor) -> tuple[Tensor, Tensor]:
    """SiLU′ = σ + (1 − σ) SiLU, and SiLU″ = (1 − σ)(2 SiLU′ − SiLU)."""
    sigmoid = torch.sigmoid(z)
    first = torch.lerp(silu, silu.new_ones(()), sigmoid)
    second = torch.lerp(silu, first, 2.0)
    return first, second.addcmul_(second, sigmoid, value=-1)
