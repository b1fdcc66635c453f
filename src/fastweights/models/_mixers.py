"""How a block joins attention and memory: MAG, MAL, LMM and the two controls.

A mixer maps `(x, state, mask, reset, prefix, traced)` to `(y, state, trace)`. Its first state is None, and
so is its trace unless `traced`.
"""

from typing import Any

import torch
from torch import Tensor, nn

from fastweights.layers import NeuralMemory, WindowAttention
from fastweights.layers._decoding import Decoder, array, blend, normed, parts, project
from fastweights.layers._norm import RMSNorm
from fastweights.models._block import Mixed, remember
from fastweights.models._titans_config import TitansConfig


class AttentionAlone(Decoder):
    """The controls."""

    def __init__(self, attention: WindowAttention) -> None:
        super().__init__()
        self.attention = attention

    def forward(
        self,
        x: Tensor,
        state: Any,
        mask: Tensor | None,
        reset: Tensor | None,
        prefix: Tensor | None,
        traced: bool,
    ) -> Mixed:
        y, state = self.attention(x, state, mask, reset, prefix=prefix)
        return y, state, None


class MemoryAlone(Decoder):
    """LMM."""

    def __init__(self, memory: NeuralMemory) -> None:
        super().__init__()
        self.memory = memory

    def forward(
        self,
        x: Tensor,
        state: Any,
        mask: Tensor | None,
        reset: Tensor | None,
        prefix: Tensor | None,
        traced: bool,
    ) -> Mixed:
        return remember(self.memory, x, state, mask, reset, prefix, traced)


class MemoryAsGate(Decoder):
    """MAG, equations 26–28: the two side by side, each normalised, joined channel by channel by a gate."""

    def __init__(self, config: TitansConfig, attention: WindowAttention, memory: NeuralMemory) -> None:
        super().__init__()
        self.attention, self.memory = attention, memory
        # Normalising undoes small initial weights, so the scales start small in their place.
        self.attention_norm = RMSNorm(config.hidden_size, initial_scale=0.1)
        self.memory_norm = RMSNorm(config.hidden_size, initial_scale=0.1)
        self.gate = nn.Linear(config.hidden_size, config.hidden_size, bias=False)

    def forward(
        self,
        x: Tensor,
        state: Any,
        mask: Tensor | None,
        reset: Tensor | None,
        prefix: Tensor | None,
        traced: bool,
    ) -> Mixed:
        attention_state, memory_state = state or (None, None)
        near, attention_state = self.attention(x, attention_state, mask, reset, prefix=prefix)
        far, memory_state, trace = remember(self.memory, x, memory_state, mask, reset, prefix, traced)
        if self._fuses(x, near, far):
            part = parts(self)
            both = normed(part["attention_norm"], array(near)), normed(part["memory_norm"], array(far))
            y = torch.from_numpy(blend(*both, project(part["gate"], array(x))))
        else:
            y = torch.lerp(self.attention_norm(near), self.memory_norm(far), torch.sigmoid(self.gate(x)))
        return y, (attention_state, memory_state), trace


class MemoryAsLayer(Decoder):
    """MAL, equations 29–31: memory, then attention over its result, each on a residual path."""

    def __init__(self, config: TitansConfig, attention: WindowAttention, memory: NeuralMemory) -> None:
        super().__init__()
        self.attention, self.memory = attention, memory
        self.norm = RMSNorm(config.hidden_size)

    def forward(
        self,
        x: Tensor,
        state: Any,
        mask: Tensor | None,
        reset: Tensor | None,
        prefix: Tensor | None,
        traced: bool,
    ) -> Mixed:
        attention_state, memory_state = state or (None, None)
        far, memory_state, trace = remember(self.memory, x, memory_state, mask, reset, prefix, traced)
        near, attention_state = self.attention(
            self._normed(self.norm, x + far), attention_state, mask, reset, prefix=prefix
        )
        return far + near, (attention_state, memory_state), trace
