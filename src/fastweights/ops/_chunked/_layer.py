"""What the writes leave for the reads, and the derivatives of the activation between layers."""

from typing import NamedTuple

import torch
from torch import Tensor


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
