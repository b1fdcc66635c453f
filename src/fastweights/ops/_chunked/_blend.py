"""Products with a matrix that each token scales by its own share, and their gradients.

Vectors are `[n, t, dim]`, shares `[n, t, 1]` and matrices `[n, in, out]`. On a CPU, a pass over memory
costs as much as arithmetic, so these add in place, and apply the shares on the narrower side.
"""

import torch
from torch import Tensor


def add_product(total: Tensor, x: Tensor, share: Tensor, M: Tensor) -> Tensor | None:
    """Adds share_t x_t M to `total`. Returns xM if it was made, for `product_backward`."""
    if x.shape[-1] <= total.shape[-1]:
        total.baddbmm_(x * share, M)
        return None
    product = torch.bmm(x, M)
    total.addcmul_(product, share)
    return product


def product_backward(
    x: Tensor, share: Tensor, M: Tensor, product: Tensor | None, dy: Tensor, *, dx: Tensor, dM: Tensor
) -> Tensor:
    """Adds to `dx` and `dM`, and returns the share's gradient."""
    if product is None:
        through = torch.bmm(dy, M.mT)
        dx.addcmul_(through, share)
        dM.baddbmm_((x * share).mT, dy)
        return through.mul_(x).sum(-1, keepdim=True)
    scaled = dy * share
    dx.baddbmm_(scaled, M.mT)
    dM.baddbmm_(x.mT, scaled)
    return torch.mul(product, dy, out=scaled).sum(-1, keepdim=True)


def add_outer_products(total: Tensor, x: Tensor, share: Tensor, y: Tensor) -> None:
    """Adds Σ_t share_t x_tᵀ y_t to `total`."""
    if x.shape[-1] < y.shape[-1]:
        total.baddbmm_((x * share).mT, y)
    else:
        total.baddbmm_(x.mT, y * share)


def outer_products_backward(
    x: Tensor, share: Tensor, y: Tensor, dtotal: Tensor, *, dx: Tensor, dy: Tensor
) -> Tensor:
    """Adds to `dx` and `dy`, and returns the share's gradient."""
    if x.shape[-1] > y.shape[-1]:
        x, y, dx, dy, dtotal = y, x, dy, dx, dtotal.mT
    dy.baddbmm_(x * share, dtotal)
    through = torch.bmm(y, dtotal.mT)
    dx.addcmul_(through, share)
    return through.mul_(x).sum(-1, keepdim=True)
