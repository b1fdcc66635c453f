"""The initial weights of a memory's built-in MLP."""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastweights.layers.base import without_autocast
from fastweights.ops.state import Weights, state_dtype

# The size of an empty memory's hidden units before SiLU. Smaller ones are nearly linear, and hold less.
_HIDDEN_SIZE = 1.25
# The share of its parameters that counts. At 1, the optimizer's noise would drown what the memory recalls.
_LEARNED_SHARE = 0.03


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


def near_empty(learned: Weights) -> Weights:
    """An MLP that cancels the residual path, so that M(x) = 0, plus a small share of the `learned` weights.

    SiLU(z) − SiLU(−z) = z, so a pair of opposed hidden units passes its input on. The MLP is fixed, so that
    weight decay leads back to it.
    """
    _, size, width = learned[0].shape
    pairs = width // 2
    units = torch.arange(pairs, device=learned[0].device)
    angles = (units[:size, None] * units % pairs).to(state_dtype(learned[0].dtype)) * (2 * math.pi / pairs)
    # Hartley's rows are orthonormal, and spread each channel over all units.
    spread = (angles.cos() + angles.sin()) * pairs**-0.5
    opposed = F.pad(torch.cat([spread, -spread], 1), (0, width % 2))
    with without_autocast(opposed.device):
        empty = opposed, *(opposed.T @ opposed for _ in learned[2:]), -opposed.T
    first, *middle, last = (w + _LEARNED_SHARE * p for w, p in zip(empty, learned, strict=True))
    scale = _HIDDEN_SIZE * pairs**0.5
    return first * scale, *middle, last / scale
