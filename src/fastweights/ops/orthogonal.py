"""Newton-Schulz steps, which bring a matrix's singular values close to 1. Muon and ATLAS take them."""

from typing import Any

import torch
from torch import Tensor

from fastweights.ops.fusing import is_recorded, wrapper_misfit
from fastweights.ops.matrices import as_matrices, norms, product, suits_onednn, widened

# Muon's polynomial. It gives up convergence for a steep slope at zero.
_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
# From this many columns for each row, the steps are cheaper on the Gram matrix alone.
_WIDE = 3
# Each step multiplies that matrix's rounding errors by 12. After three, it is made again from the wide one.
_STEPS_ON_ONE_GRAM = 3


def newton_schulz(x: Tensor, steps: int = 5) -> Tensor:
    """`x` `[..., rows, columns]`, with each matrix's singular values brought close to 1. Zero stays zero.

    Example:
        >>> fw.ops.newton_schulz(torch.diag(torch.tensor([100.0, 10.0]))).diag().round().tolist()
        [1.0, 1.0]
    """
    y = widened(x.reshape(-1, *x.shape[-2:]))
    tall = y.shape[1] > y.shape[2]
    y = (y.mT if tall else y) / norms(y)
    is_plain = y.is_cpu and not (torch.compiler.is_compiling() or torch.is_autocast_enabled("cpu"))
    if is_plain and steps and y.shape[2] >= _WIDE * y.shape[1]:
        y = product(_whitening(y, steps), y)
    else:
        by_hand = is_plain and not torch.jit.is_tracing() and is_recorded(y) and not wrapper_misfit(y)
        for _ in range(steps):
            y = _Step.apply(y) if by_hand else _step(y)[0]
    return (y.mT if tall else y).reshape(x.shape).to(x.dtype)


def _step(y: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Py, G = yyᵀ and P."""
    gram = product(y, y.mT)
    polynomial = _polynomial(gram)
    return product(polynomial, y), gram, polynomial


def _polynomial(gram: Tensor) -> Tensor:
    """P = a + bG + cG²."""
    a, b, c = _NEWTON_SCHULZ
    polynomial = _add_product(b, gram, c, gram, gram)
    polynomial.diagonal(dim1=1, dim2=2).add_(a)
    return polynomial


class _Step(torch.autograd.Function):
    """G and P are symmetric, so the backward pass takes four products where autograd would take six."""

    @staticmethod
    def forward(ctx: Any, y: Tensor) -> Tensor:
        stepped, *kept = _step(y)
        ctx.save_for_backward(y, *kept)
        return stepped

    @staticmethod
    def backward(ctx: Any, dstepped: Tensor) -> Tensor:
        (y, gram, polynomial), (_, b, c) = ctx.saved_tensors, _NEWTON_SCHULZ
        if torch.is_grad_enabled():  # A second derivative must see them made from y.
            _, gram, polynomial = _step(y)
        dpolynomial = product(dstepped, y.mT)
        dpolynomial = dpolynomial + dpolynomial.mT
        half = _add_product(b / 2, dpolynomial, c, gram, dpolynomial)
        return _add_product(1, product(polynomial, dstepped), 1, half + half.mT, y)


def _whitening(y: Tensor, steps: int) -> Tensor:
    """The product Q of every step's P. A step takes G to PGP, so it need not touch a wide `y`."""
    gram = product(y, y.mT)
    whole = last = _polynomial(gram)
    for done in range(1, steps):
        gram = product(product(last, gram), last)
        if done % _STEPS_ON_ONE_GRAM == 0:
            stepped = product(whole.detach(), y.detach())
            gram = gram + (product(stepped, stepped.mT) - gram.detach())  # This changes only its rounding.
        last = _polynomial(gram)
        whole = product(last, whole)
    return whole


def _add_product(beta: float, x: Tensor, alpha: float, a: Tensor, b: Tensor) -> Tensor:
    """βx + αab."""
    if suits_onednn(a, b):
        return torch.add(beta * x, product(a, b), alpha=alpha)
    return torch.baddbmm(x, a, b, beta=beta, alpha=alpha)


def orthogonalized(x: Tensor, steps: int) -> Tensor:
    """`newton_schulz` for a parameter of any shape, taken `as_matrices`."""
    return newton_schulz(as_matrices(x), steps).reshape(x.shape)
