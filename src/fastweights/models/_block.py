"""What the blocks of all models have in common."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import GradientCheckpointingLayer

from fastweights.layers import MemoryTrace
from fastweights.layers._decoding import Decoder, array, normed, parts, project, swiglu
from fastweights.layers._norm import RMSNorm

Mixed = tuple[Tensor, Any, MemoryTrace | None]


def remember(
    memory: nn.Module,
    x: Tensor,
    state: Any,
    mask: Tensor | None,
    reset: Tensor | None,
    prefix: Tensor | None,
    traced: bool,
) -> Mixed:
    """Calls a memory layer. Its trace costs operations, so it is None unless `traced`."""
    result = memory(x, state, mask, reset, prefix=prefix, return_trace=traced)
    return result if traced else (result[0], result[1], None)


class Block(GradientCheckpointingLayer, Decoder):
    """Maps `(x, state, mask, reset, embeddings, traced)` to `(x, state, trace)`.

    Its first state is None. So is its trace, unless it has a memory and is `traced`.
    """

    def add_feed_forward(self, dim: int, hidden_size: int) -> None:
        self.feed_forward_norm = RMSNorm(dim)
        self.up = nn.Linear(dim, 2 * hidden_size, bias=False)
        self.down = nn.Linear(hidden_size, dim, bias=False)

    def feed_forward(self, x: Tensor) -> Tensor:
        if self._fuses(x):
            part = parts(self)
            hidden = swiglu(project(part["up"], normed(part["feed_forward_norm"], array(x))))
            return torch.from_numpy(project(part["down"], hidden))
        gate, value = self.up(self.feed_forward_norm(x)).chunk(2, -1)
        return self.down(F.silu(gate) * value)
