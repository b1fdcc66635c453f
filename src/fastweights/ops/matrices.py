"""Operations on stacks of matrices, for update rules and optimizers alike."""

import torch
from torch import Tensor

# Muon's polynomial. It gives up convergence for a steep slope at zero.
_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)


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


def newton_schulz(x: Tensor, steps: int = 5) -> Tensor:
    """`x` `[..., rows, columns]`, with each matrix's singular values brought close to 1. Zero stays zero.

    Example:
        >>> fw.ops.newton_schulz(torch.diag(torch.tensor([100.0, 10.0]))).diag().round().tolist()
        [1.0, 1.0]
    """
    y = widened(x.reshape(-1, *x.shape[-2:]))
    tall = y.shape[1] > y.shape[2]
    y = (y.mT if tall else y) / norms(y)
    a, b, c = _NEWTON_SCHULZ
    for _ in range(steps):
        gram = y @ y.mT
        y = torch.baddbmm(y, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), y, beta=a)
    return (y.mT if tall else y).reshape(x.shape).to(x.dtype)


def orthogonalized(x: Tensor, steps: int) -> Tensor:
    """`newton_schulz` for a parameter of any shape, taken `as_matrices`."""
    return newton_schulz(as_matrices(x), steps).reshape(x.shape)
