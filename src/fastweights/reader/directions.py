"""Which way a chunk moves a linear layer. `inputs` is `[time, in]`, and `errors` is `[time, out]`."""

import torch
from torch import Tensor

from fastweights.optim import DeltaMomentum
from fastweights.reader.stream import Tensors

# The ridge, in squared lengths of a token. A direction that fewer tokens than this share passes whole.
_RIDGE = 3.0
# Keeps a feature that is silent in this chunk from being scaled up without bound.
_FLOOR = 0.01
_TINY = 1e-30


def whitened(inputs: Tensor, errors: Tensor) -> Tensor:
    """(XᵀX + λI)⁻¹ XᵀE (EᵀE + μI)⁻¹, `[in, out]`, where X and E have each feature scaled to unit size.

    The plain gradient XᵀE is mostly what all tokens share, so a step that is safe for that is too small
    for what is new. Solving among the chunk's tokens is cheaper than among the features, and equal.
    """
    x, e = _balanced(inputs), _balanced(errors)
    return x.T @ _solve(x, _solve(e, e))


def delta_momentum(inputs: Tensor, errors: Tensor, slots: Tensors) -> tuple[Tensor, Tensors]:
    """`DeltaMomentum`'s preconditioned direction `[in, out]`, and its new state. `slots` is not changed."""
    weights = inputs.new_zeros(inputs.shape[1], errors.shape[1])
    weights.grad = inputs.T @ errors
    optimizer = DeltaMomentum([weights], lr=1.0, momentum=0.0, erasure=0.0, precondition=True)
    optimizer.state[weights] = {name: slot.clone() for name, slot in slots.items()}
    optimizer.step()
    return -weights, optimizer.state[weights]


def _balanced(rows: Tensor) -> Tensor:
    squares = rows.square().mean(0)
    return rows * (squares + _FLOOR * squares.mean() + _TINY).rsqrt()


def _solve(rows: Tensor, right: Tensor) -> Tensor:
    gram = rows @ rows.T
    gram.diagonal().add_(_RIDGE * gram.diagonal().mean() + _TINY**0.5)
    # Rows that are not finite give a result that is not, which the reader refuses.
    return torch.cholesky_solve(right, torch.linalg.cholesky_ex(gram).L)
