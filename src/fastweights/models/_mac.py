"""MAC, the one variant that must run a segment at a time."""

from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastweights.layers import MemoryTrace, NeuralMemory, WindowAttention
from fastweights.layers._attention import AttentionState
from fastweights.layers._convolution import CausalConvolution
from fastweights.layers._memory_layer import NeuralMemoryState, join_traces
from fastweights.layers._norm import RMSNorm, normalize
from fastweights.models._block import Mixed
from fastweights.models._titans_config import TitansConfig
from fastweights.ops._layout import Blocks, at_first_token, known
from fastweights.ops._state import State, Weights, where_rows


@dataclass(frozen=True, eq=False)
class SegmentState(State):
    memory: NeuralMemoryState
    first_weights: Weights  # the memory as it stood before the unfinished segment
    attention: AttentionState | None  # that segment's keys and values
    query_history: Tensor | None
    position: Tensor  # [batch]: its tokens so far


class MemoryAsContext(nn.Module):
    """MAC, equations 21–25: recall from memory, attend over that and the segment, write the result back."""

    def __init__(self, config: TitansConfig, attention: WindowAttention, memory: NeuralMemory) -> None:
        super().__init__()
        dim, self.heads, self.segment_size = (
            config.hidden_size,
            config.num_attention_heads,
            config.window_size,
        )
        self.attention, self.memory = attention, memory
        self.query = nn.Linear(dim, dim, bias=False)
        self.query_convolution = CausalConvolution(dim, config.convolution_size)
        self.recall_norm, self.write_norm = RMSNorm(dim), RMSNorm(dim)
        self.gate = nn.Linear(dim, dim, bias=False)

    def forward(
        self, x: Tensor, state: Any, mask: Tensor | None, reset: Tensor | None, prefix: Tensor | None
    ) -> Mixed:
        if state is None:
            memory = self.memory._initial_state(len(x), prefix)
            state = SegmentState(memory, memory.memory.weights, None, None, memory.memory.position)
        queries, query_history = self.query_convolution(self.query(x), state.query_history, mask, reset)
        queries = normalize(F.silu(queries).unflatten(-1, (self.heads, -1)))

        segments = Blocks.deal(state.position, x.shape[1], self.segment_size, mask, reset)
        restarts = [None] * segments.filled.shape[1] if segments.restarts is None else segments.restarts.T
        pieces = (piece.unbind(1) for piece in (segments.split(x), segments.split(queries), segments.filled))
        outputs, traces = [], []
        for tokens, their_queries, filled, restart in zip(*pieces, restarts, strict=True):
            y, state, trace = self._segment(tokens, their_queries, filled, restart, state, prefix)
            outputs.append(y)
            traces.append(trace)

        def to_tokens(slots: Tensor) -> Tensor:
            return segments.join(slots.unflatten(1, segments.filled.shape[1:]))

        y, trace = to_tokens(torch.cat(outputs, 1)), join_traces(traces)._map(to_tokens)
        return y, replace(state, query_history=query_history), trace

    def _segment(
        self,
        x: Tensor,
        queries: Tensor,
        filled: Tensor,
        restarts: Tensor | None,
        state: SegmentState,
        prefix: Tensor | None,
    ) -> tuple[Tensor, SegmentState, MemoryTrace]:
        """Reads at most one segment of each row, or what remains of one."""
        memory = state.memory.memory
        opens = filled[:, 0] & (state.position == 0)
        first_weights = where_rows(opens, memory.weights, state.first_weights)
        if restarts is not None:
            opens = opens | restarts
            first_weights = where_rows(restarts, memory.initial_weights, first_weights)
        mask = None if known(filled.all()) else filled

        recalled = self.memory._read(queries, replace(memory, weights=first_weights)).flatten(2)
        earlier = None if known(opens.all()) else state.attention
        context = self.recall_norm(recalled).to(x.dtype)
        y, attention = self.attention(
            x, earlier, mask, at_first_token(opens, x.shape[1]), prefix=prefix, context=context
        )
        written = self.write_norm(x + y)
        read, memory_state, trace = self.memory(
            written, state.memory, mask, at_first_token(restarts, x.shape[1]), return_trace=True
        )
        output = torch.lerp(y, read, torch.sigmoid(self.gate(written)))

        position = (state.position * ~opens + filled.sum(1)) % self.segment_size
        return output, SegmentState(memory_state, first_weights, attention, None, position), trace
