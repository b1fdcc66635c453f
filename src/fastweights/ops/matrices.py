"""Operations on stacks of matrices, for layers, update rules and optimizers alike."""

from typing import Any

import torch
from torch import Tensor

from fastweights.ops.fusing import is_recorded, wrapper_misfit

# torch multiplies with MKL, which holds back on AMD's processors: on a Zen 5, oneDNN is twice as fast.
_ONEDNN_IS_FASTER = (
    torch.backends.mkl.is_available()
    and torch.backends.mkldnn.is_available()
    and "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")
)
# Below these, oneDNN's setting up costs more than it saves.
_FEWEST_MULTIPLICATIONS, _SHORTEST_SIDE = 2**22, 16


def product(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b`, by the faster of torch's two libraries. `b` is one matrix, or a stack like `a`."""
    if not suits_onednn(a, b):
        return a @ b
    if b.ndim == 3 and len(b) == 1:  # Stacking would copy the result.
        return product(a[0], b[0])[None]
    if b.ndim > 2:
        # Taken apart as it lies in memory, a transposed stack gets a gradient that lies the same way.
        each = [x.T for x in b.mT.flatten(0, -3)] if b.stride(-2) == 1 else list(b.flatten(0, -3))
        pairs = zip(a.flatten(0, -3), each, strict=True)
        return torch.stack([product(*pair) for pair in pairs]).unflatten(0, a.shape[:-2])
    multiply = _Product.apply if is_recorded(a, b) else _onednn_product
    return multiply(a.flatten(0, -2), b).unflatten(0, a.shape[:-1])


def plus_product(total: Tensor, a: Tensor, b: Tensor, *, in_place: bool = False) -> Tensor:
    """`total + a @ b`, for three stacks."""
    if suits_onednn(a, b):
        return total.add_(product(a, b)) if in_place else product(a, b).add_(total)
    return total.baddbmm_(a, b) if in_place else torch.baddbmm(total, a, b)


def suits_onednn(a: Tensor, b: Tensor) -> bool:
    """Whether `product` differs from `@` for these."""
    if not (_ONEDNN_IS_FASTER and a.is_cpu and b.is_cpu and a.dtype == b.dtype == torch.float32):
        return False
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or torch.is_autocast_enabled("cpu"):
        return False
    if min(a.ndim, b.ndim) < 2 or a.shape[-1] != b.shape[-2] or b.shape[:-2] not in ((), a.shape[:-2]):
        return False
    rows, (inner, columns) = a.shape[:-1].numel() if b.ndim == 2 else a.shape[-2], b.shape[-2:]
    return (
        rows * inner * columns >= _FEWEST_MULTIPLICATIONS
        and min(rows, inner, columns) >= _SHORTEST_SIDE
        and a.numel() > 0
        and a.layout == b.layout == torch.strided
        and bool(torch.backends.mkldnn.enabled)
        and not wrapper_misfit(a, b)
    )


def _onednn_product(a: Tensor, b: Tensor) -> Tensor:
    """torch offers this only as the operation that its compiler emits for `nn.Linear`."""
    if not (b.is_contiguous() or b.T.is_contiguous()):  # oneDNN has no fast code for other strides.
        b = b.contiguous()
    return torch.ops.mkldnn._linear_pointwise(a, b.T, None, "none", [], "")


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor) -> Tensor:
        # As torch's own does, it keeps no input of a frozen matrix.
        ctx.save_for_backward(a if ctx.needs_input_grad[1] else None, b if ctx.needs_input_grad[0] else None)
        return _onednn_product(a, b)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, Tensor | None]:
        a, b = ctx.saved_tensors
        da = None if b is None else product(dy, b.T)
        if a is None:
            return da, None
        # oneDNN copies a left operand that is transposed, so that should be the narrower one.
        return da, product(a.T, dy) if a.shape[1] < dy.shape[1] else product(dy.T, a).T


def as_matrices(x: Tensor) -> Tensor:
    """`[stack, rows, columns]`. A vector is one row, and a convolution's kernel has a row for each output."""
    if x.ndim == 3:
        return x
    return x.flatten(1)[None] if x.ndim >= 2 else x.reshape(1, 1, -1)


def widened(x: Tensor) -> Tensor:
    """`x` in float32 or wider: in half precision, the square of a gradient can underflow."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def norms(x: Tensor) -> Tensor:
    """The Frobenius norm of each matrix, `[stack, 1, 1]`. It is safe to divide by."""
    return torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True).clamp(min=torch.finfo(x.dtype).tiny ** 0.5)


# Newton-Schulz steps, which Muon and ATLAS take.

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
