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
