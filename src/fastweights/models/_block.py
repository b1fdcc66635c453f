"""One block: a mixer and a feed-forward network, each on a residual path."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from transformers import GradientCheckpointingLayer

from fastweights.layers import PersistentMemory
from fastweights.layers._norm import RMSNorm
from fastweights.models._config import TitansConfig
from fastweights.models._mac import MemoryAsContext
from fastweights.models._mixers import AttentionAlone, MemoryAlone, MemoryAsGate, MemoryAsLayer, Mixed

_MIXERS = {
    "mac": MemoryAsContext,
    "mag": MemoryAsGate,
    "mal": MemoryAsLayer,
    "lmm": MemoryAlone,
    "window": AttentionAlone,
    "full": AttentionAlone,
}


class TitansBlock(GradientCheckpointingLayer):
    def __init__(self, config: TitansConfig) -> None:
        super().__init__()
        dim, tokens = config.hidden_size, config.persistent_tokens
        inner = config.intermediate_size or 3 * dim
        self.persistent = PersistentMemory(dim, tokens) if tokens else None
        self.mixer_norm = RMSNorm(dim)
        self.mixer = _MIXERS[config.variant](config)
        self.feed_forward_norm = RMSNorm(dim)
        self.up = nn.Linear(dim, 2 * inner, bias=False)
        self.down = nn.Linear(inner, dim, bias=False)

    def forward(self, x: Tensor, state: Any, mask: Tensor | None, reset: Tensor | None) -> Mixed:
        prefix = None if self.persistent is None else self.persistent()
        mixed, state, trace = self.mixer(self.mixer_norm(x), state, mask, reset, prefix)
        x = x + mixed
        gate, value = self.up(self.feed_forward_norm(x)).chunk(2, -1)
        return x + self.down(F.silu(gate) * value), state, trace
