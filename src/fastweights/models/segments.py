"""MAC's segments. Each one's recall needs the writes of the one before, so they are read in turn.

With padding or packed documents, each row has its segments' edges at other tokens.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

from torch import Tensor

from fastweights.layers.attention import AttentionState
from fastweights.layers.memory_state import NeuralMemoryState
from fastweights.layers.neural_memory import join_traces
from fastweights.models.blocks import Call, Mixed
from fastweights.ops.layout import Blocks, at_first_token, known, zero_padding
from fastweights.ops.state import State, Weights, where_rows


@dataclass(frozen=True, eq=False)
class SegmentState(State):
    memory: NeuralMemoryState
    first_weights: Weights  # the memory as it stood before the unfinished segment
    attention: AttentionState | None  # that segment's keys and values
    query_history: Tensor | None
    position: Tensor  # [batch]: its tokens so far

    @classmethod
    def first(cls, memory: NeuralMemoryState) -> Self:
        # Copies, as a compiled step would compile again once these stopped being the initial weights.
        return cls(
            memory, tuple(map(Tensor.clone, memory.memory.weights)), None, None, memory.memory.position
        )


# Reads at most one segment of each row, or what remains of one. From `(x, queries, state, opens, call)`, it
# gives `y, (attention's state, the memory's state), trace`. `opens` is a `reset` at a segment's first token.
ReadSegment = Callable[[Tensor, Tensor, SegmentState, Tensor | None, Call], Mixed]


def by_segment(
    read: ReadSegment, size: int, x: Tensor, queries: Tensor, history: Tensor, state: SegmentState, call: Call
) -> Mixed:
    """`read` over all of `x` and its `queries`, in segments of `size`. `history` goes into the new state."""

    def advance(x: Tensor, queries: Tensor, state: SegmentState, call: Call) -> Mixed:
        state, opens = _opened(state, call)
        y, (attention, memory), trace = read(x, queries, state, at_first_token(opens, x.shape[1]), call)
        position = (state.position + (x.shape[1] if call.mask is None else call.mask.sum(1))) % size
        return y, SegmentState(memory, state.first_weights, attention, history, position), trace

    if x.shape[1] == 1:  # One token lies in one segment, so there is nothing to deal.
        y, state, trace = advance(x, queries, state, call)
        return zero_padding(y, call.mask), state, trace

    segments, outputs, traces = Blocks.deal(state.position, x.shape[1], size, call.mask, call.reset), [], []
    for filled, restarts, tokens, asking in segments.each(x, queries):
        part = Call(filled, at_first_token(restarts, tokens.shape[1]), call.traced, call.backend)
        y, state, trace = advance(tokens, asking, state, part)
        outputs.append(y)
        traces.append(trace)

    def to_tokens(slots: Tensor) -> Tensor:
        return segments.join(slots.unflatten(1, segments.filled.shape[1:]))

    return segments.gather(outputs), state, join_traces(traces)._map(to_tokens) if call.traced else None


def _opened(state: SegmentState, call: Call) -> tuple[SegmentState, Tensor | None]:
    """The state to read from, and the rows `[batch]` whose attention must forget the last segment."""
    memory, position = state.memory.memory, state.position
    if call.reset is None and known(position.all()):
        return state, None
    opens = position == 0 if call.mask is None else call.mask[:, 0] & (position == 0)
    weights = where_rows(opens, memory.weights, state.first_weights)
    if call.reset is not None:
        restarts = call.reset[:, 0]
        weights = where_rows(restarts, memory.initial_weights, weights)
        opens, position = opens | restarts, position * ~restarts
    if known(opens.all()):
        return replace(state, first_weights=weights, position=position, attention=None), None
    return replace(state, first_weights=weights, position=position), opens
