"""The initial weights of a memory's built-in MLP."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn


def mlp_weights(heads: int, size: int, depth: int, expansion: int) -> nn.ParameterList:
    """One undrawn `[heads, in, out]` parameter for each layer."""
    sizes = [size, *[size * expansion] * (depth - 1), size]
    return nn.ParameterList(torch.empty(heads, *shape) for shape in pairwise(sizes))


def draw_mlp(weights: Sequence[Tensor] | nn.ParameterList) -> Iterator[tuple[Tensor, Tensor]]:
    *hidden, last = weights
    for w in hidden:
        # SiLU halves small inputs, so this keeps a unit key near unit length in every layer.
        yield w, 2 * w.shape[-1] ** -0.5 * torch.randn_like(w)
    yield last, 0.1 * last.shape[-1] ** -0.5 * torch.randn_like(last)
