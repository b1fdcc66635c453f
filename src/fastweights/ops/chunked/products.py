"""The matrix products and derivatives that the writes and the reads share.

Vectors are `[n, t, dim]`, coefficients `[n, t, 1]` and matrices `[n, in, out]`, for n memories and t tokens.
On a CPU, a pass over memory costs as much as arithmetic. So these add in place, and apply each token's
coefficient to whichever side of a product is narrower.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from fastweights.ops.chunked.tables import Coefficients


class Layer(NamedTuple):
    """One layer of n memories, in every chunk; or the gradients of the same."""

    W: Tensor  # at the chunk's start, [chunks, n, in, out]
    D: Tensor  # W − R
    S: Tensor
    x: Tensor  # the layer's input for each key, [chunks, n, t, in]
    delta: Tensor  # the error at its output, [chunks, n, t, out]


def add_start(y: Tensor, h: Tensor, layer: Layer, at: Coefficients) -> list[Tensor]:
    """Adds h_t (W + decay_t D + carry_t S) to `y`. Returns hD and hS, if it made them on the way."""
    y.baddbmm_(h, layer.W)
    if h.shape[-1] <= y.shape[-1]:
        y.baddbmm_(h * at.decay, layer.D).baddbmm_(h * at.carry, layer.S)
        return []
    hD, hS = torch.bmm(h, layer.D), torch.bmm(h, layer.S)
    y.addcmul_(hD, at.decay).addcmul_(hS, at.carry)
    return [hD, hS]


def start_backward(
    dy: Tensor,
    h: Tensor,
    layer: Layer,
    at: Coefficients,
    made: list[Tensor],
    dh: Tensor,
    d: Layer,
    dat: Coefficients,
) -> None:
    """Adds to `dh`, to the gradients of W, D and S in `d`, and to those of the coefficients in `dat`."""
    dh.baddbmm_(dy, layer.W.mT)
    d.W.baddbmm_(h.mT, dy)
    terms = (layer.D, at.decay, d.D, dat.decay), (layer.S, at.carry, d.S, dat.carry)
    for i, (M, coefficient, dM, dcoefficient) in enumerate(terms):
        if made:
            scaled = dy * coefficient
            dh.baddbmm_(scaled, M.mT)
            dM.baddbmm_(h.mT, scaled)
            dcoefficient.add_(torch.mul(made[i], dy, out=scaled).sum(-1, keepdim=True))
        else:
            through = torch.bmm(dy, M.mT)
            dh.addcmul_(through, coefficient)
            dM.baddbmm_((h * coefficient).mT, dy)
            dcoefficient.add_(through.mul_(h).sum(-1, keepdim=True))


def add_outer_products(total: Tensor, x: Tensor, coefficient: Tensor, y: Tensor) -> None:
    """Adds Σ_t coefficient_t x_tᵀ y_t to `total`."""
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


def through_silu(dy: Tensor, z: Tensor, out: Tensor) -> Tensor:
    """dy ∘ SiLU′(z), in one pass."""
    return torch.ops.aten.silu_backward.grad_input(dy, z, grad_input=out)


def silu_derivatives(z: Tensor, silu: Tensor) -> tuple[Tensor, Tensor]:
    """SiLU′ = σ + (1 − σ) SiLU, and SiLU″ = (1 − σ)(2 SiLU′ − SiLU)."""
    sigmoid = torch.sigmoid(z)
    first = torch.lerp(silu, silu.new_ones(()), sigmoid)
    second = torch.lerp(silu, first, 2.0)
    return first, second.addcmul_(second, sigmoid, value=-1)
