"""How a block joins attention and memory: MAG, MAL, LMM and the two controls.

A mixer maps `(x, state, mask, reset, prefix)` to `(y, state, trace)`. Its first state is None.
"""

from typing import Any

import torch
from torch import Tensor, nn

from fastweights.layers import MemoryTrace, NeuralMemory, WindowAttention
from fastweights.layers._norm import RMSNorm
from fastweights.models._config import TitansConfig

Mixed = tuple[Tensor, Any, MemoryTrace | None]


def make_memory(config: TitansConfig) -> NeuralMemory:
    return NeuralMemory(
        config.hidden_size,
        config.num_attention_heads,
        config.memory_depth,
        config.memory_expansion,
        config.chunk_size,
        rule=config.memory_rule,
        decay_to=config.memory_decay_to,
        momentum=config.memory_momentum,
        decay=config.memory_decay,
        convolution_size=config.convolution_size,
        writes=config.memory_writes,
    )


def make_attention(config: TitansConfig) -> WindowAttention:
    window_size = None if config.variant == "full" else config.window_size
    return WindowAttention(config.hidden_size, config.num_attention_heads, window_size)


class AttentionAlone(nn.Module):
    """The controls."""

    def __init__(self, config: TitansConfig) -> None:
        super().__init__()
        self.attention = make_attention(config)

    def forward(
        self, x: Tensor, state: Any, mask: Tensor | None, reset: Tensor | None, prefix: Tensor | None
    ) -> Mixed:
        y, state = self.attention(x, state, mask, reset, prefix=prefix)
        return y, state, None


class MemoryAlone(nn.Module):
    """LMM."""

    def __init__(self, config: TitansConfig) -> None:
        super().__init__()
        self.memory = make_memory(config)

    def forward(
        self, x: Tensor, state: Any, mask: Tensor | None, reset: Tensor | None, prefix: Tensor | None
    ) -> Mixed:
        return self.memory(x, state, mask, reset, prefix=prefix, return_trace=True)


class MemoryAsGate(nn.Module):
    """MAG, equations 26–28: the two side by side, each normalised, joined channel by channel by a gate."""

    def __init__(self, config: TitansConfig) -> None:
        super().__init__()
        self.attention, self.memory = make_attention(config), make_memory(config)
        # Normalising undoes small initial weights, so the scales start small in their place.
        self.attention_norm = RMSNorm(config.hidden_size, initial_scale=0.1)
        self.memory_norm = RMSNorm(config.hidden_size, initial_scale=0.1)
        self.gate = nn.Linear(config.hidden_size, config.hidden_size, bias=False)

    def forward(
        self, x: Tensor, state: Any, mask: Tensor | None, reset: Tensor | None, prefix: Tensor | None
    ) -> Mixed:
        attention_state, memory_state = state or (None, None)
        near, attention_state = self.attention(x, attention_state, mask, reset, prefix=prefix)
        far, memory_state, trace = self.memory(x, memory_state, mask, reset, prefix=prefix, return_trace=True)
        y = torch.lerp(self.attention_norm(near), self.memory_norm(far), torch.sigmoid(self.gate(x)))
        return y, (attention_state, memory_state), trace


class MemoryAsLayer(nn.Module):
    """MAL, equations 29–31: memory, then attention over its result, each on a residual path."""

    def __init__(self, config: TitansConfig) -> None:
        super().__init__()
        self.attention, self.memory = make_attention(config), make_memory(config)
        self.norm = RMSNorm(config.hidden_size)

    def forward(
        self, x: Tensor, state: Any, mask: Tensor | None, reset: Tensor | None, prefix: Tensor | None
    ) -> Mixed:
        attention_state, memory_state = state or (None, None)
        far, memory_state, trace = self.memory(x, memory_state, mask, reset, prefix=prefix, return_trace=True)
        near, attention_state = self.attention(
            self.norm(x + far), attention_state, mask, reset, prefix=prefix
        )
        return far + near, (attention_state, memory_state), trace
