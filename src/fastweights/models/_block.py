"""What the blocks of all models have in common."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from transformers import GradientCheckpointingLayer

from fastweights.layers import MemoryTrace
from fastweights.layers._norm import RMSNorm

Mixed = tuple[Tensor, Any, MemoryTrace | None]


class Block(GradientCheckpointingLayer):
    """Maps `(x, state, mask, reset, embeddings)` to `(x, state, trace)`. Its first state is None."""

    def add_feed_forward(self, dim: int, hidden_size: int) -> None:
        self.feed_forward_norm = RMSNorm(dim)
        self.up = nn.Linear(dim, 2 * hidden_size, bias=False)
        self.down = nn.Linear(hidden_size, dim, bias=False)

    def feed_forward(self, x: Tensor) -> Tensor:
        gate, value = self.up(self.feed_forward_norm(x)).chunk(2, -1)
        return self.down(F.silu(gate) * value)
