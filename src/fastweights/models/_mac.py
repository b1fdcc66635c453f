"""MAC, the one variant that must run a segment at a time."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from fastweights.layers import MemoryTrace, NeuralMemory, WindowAttention
from fastweights.layers._attention import AttentionState
from fastweights.layers._convolution import CausalConvolution
from fastweights.layers._decoding import Decoder, array, blend, is_plain, kernels, normed, project
from fastweights.layers._memory_layer import NeuralMemoryState, join_traces
from fastweights.layers._norm import EPSILON, RMSNorm
from fastweights.models._block import Mixed, remember
from fastweights.models._titans_config import TitansConfig
from fastweights.ops._layout import Blocks, at_first_token, known, zero_padding
from fastweights.ops._state import State, Weights, where_rows


@dataclass(frozen=True, eq=False)
class SegmentState(State):
    memory: NeuralMemoryState
    first_weights: Weights  # the memory as it stood before the unfinished segment
    attention: AttentionState | None  # that segment's keys and values
    query_history: Tensor | None
    position: Tensor  # [batch]: its tokens so far


class MemoryAsContext(Decoder):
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
        self,
        x: Tensor,
        state: Any,
        mask: Tensor | None,
        reset: Tensor | None,
        prefix: Tensor | None,
        traced: bool,
    ) -> Mixed:
        if state is None:
            memory = self.memory._initial_state(len(x), prefix)
            state = SegmentState(memory, memory.memory.weights, None, None, memory.memory.position)
        elif mask is None and reset is None and self._can_fuse(x, state):
            return self._fused_step(x, state, prefix, traced)
        queries, history = self.query_convolution.activated(
            self.query(x), state.query_history, mask, reset, self.memory.backend, (1, self.heads)
        )
        queries = queries.squeeze(2)
        if x.shape[1] == 1:  # One token lies in one segment, so there is nothing to deal.
            restarts = None if reset is None else reset[:, 0]
            y, state, trace = self._segment(x, queries, mask, restarts, state, history, prefix, traced)
            return zero_padding(y, mask), state, trace

        segments = Blocks.deal(state.position, x.shape[1], self.segment_size, mask, reset)
        outputs, traces = [], []
        for filled, restarts, tokens, asking in segments.each(x, queries):
            y, state, trace = self._segment(tokens, asking, filled, restarts, state, history, prefix, traced)
            outputs.append(y)
            if trace is not None:
                traces.append(trace)

        def to_tokens(slots: Tensor) -> Tensor:
            return segments.join(slots.unflatten(1, segments.filled.shape[1:]))

        return segments.gather(outputs), state, join_traces(traces)._map(to_tokens) if traced else None

    def _can_fuse(self, x: Tensor, state: SegmentState) -> bool:
        """A token that opens a segment takes the general path, as does a memory that the kernel lacks."""
        convolution, history, weights = self.query_convolution, state.query_history, state.first_weights
        taps = convolution.weight
        return (
            taps is not None
            and history is not None
            and self._fuses(x, taps, history, *weights)
            and is_plain(convolution, CausalConvolution)
            and self.memory._update.structure is None
            and all(state.position.tolist())
            and kernels("_recall").fits(x.shape, taps.shape, history.shape, [w.shape for w in weights])
        )

    def _fused_step(self, x: Tensor, state: Any, prefix: Tensor | None, traced: bool) -> Mixed:
        """`_segment` for a real token on a CPU."""
        token, taps = array(x), self.query_convolution.weight
        assert taps is not None
        recalled, history = kernels("_recall").run(
            project(self.query, token),
            array(taps),
            array(state.query_history),
            [array(w) for w in state.first_weights],
            EPSILON,
        )
        context = torch.from_numpy(normed(self.recall_norm, recalled))
        y, attention = self.attention(x, state.attention, None, None, prefix=prefix, context=context)
        near = array(y.to(x.dtype))  # A hook may have changed the type, and the kernels take one.
        written = normed(self.write_norm, token + near)
        read, memory, trace = remember(
            self.memory, torch.from_numpy(written), state.memory, None, None, None, traced
        )
        output = torch.from_numpy(blend(near, array(read.to(x.dtype)), project(self.gate, written)))
        position = torch.from_numpy((array(state.position) + 1) % self.segment_size)
        return output, SegmentState(memory, state.first_weights, attention, history, position), trace

    def _segment(
        self,
        x: Tensor,
        queries: Tensor,
        mask: Tensor | None,
        restarts: Tensor | None,
        state: SegmentState,
        query_history: Tensor,
        prefix: Tensor | None,
        traced: bool,
    ) -> tuple[Tensor, SegmentState, MemoryTrace | None]:
        """Reads at most one segment of each row, or what remains of one. Padding comes last in `mask`."""
        time, memory = x.shape[1], state.memory.memory
        first_weights, earlier, position = state.first_weights, state.attention, state.position
        opens = None  # the rows that begin a segment, if any may
        if restarts is not None or not known(position.all()):
            opens = position == 0 if mask is None else mask[:, 0] & (position == 0)
            first_weights = where_rows(opens, memory.weights, first_weights)
            if restarts is not None:
                opens = opens | restarts
                first_weights = where_rows(restarts, memory.initial_weights, first_weights)
                position = position * ~restarts
            if known(opens.all()):
                earlier = opens = None

        recalled = self.memory._read(queries, replace(memory, weights=first_weights)).flatten(2)
        context = self.recall_norm(recalled).to(x.dtype)
        y, attention = self.attention(
            x, earlier, mask, at_first_token(opens, time), prefix=prefix, context=context
        )
        written = self.write_norm(x + y)
        read, memory_state, trace = remember(
            self.memory, written, state.memory, mask, at_first_token(restarts, time), None, traced
        )
        output = torch.lerp(y, read, torch.sigmoid(self.gate(written)))

        position = (position + (time if mask is None else mask.sum(1))) % self.segment_size
        return output, SegmentState(memory_state, first_weights, attention, query_history, position), trace
