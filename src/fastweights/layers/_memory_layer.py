"""What surrounds a memory: queries, keys and values before it, and a norm, a gate and a projection after."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastweights.layers._convolution import CausalConvolution
from fastweights.layers._gates import GateValues
from fastweights.layers._inputs import check_input, check_state
from fastweights.layers._learner import Learner
from fastweights.layers._norm import RMSNorm
from fastweights.ops import MemoryState
from fastweights.ops._backends import Backend
from fastweights.ops._layout import checked_flags, join_time, span_size, split_time, zero_padding
from fastweights.ops._state import State, Weights


@dataclass(frozen=True, eq=False)
class NeuralMemoryState(State):
    """What a memory layer carries between calls: its `memory`, and the convolutions' last inputs."""

    memory: MemoryState
    _feeders: tuple[MemoryState, ...]  # the memories that make its keys, values and gates, if any
    _qkv_history: Tensor | None
    _gate_history: Tensor | None
    _owner: str

    def _rows(self) -> int:
        return len(self.memory.position)


@dataclass(frozen=True, eq=False)
class MemoryTrace(State):
    """What a memory did at each token. Every field is `[batch, time, heads]`, and zero at padding.

    Attributes:
        surprise: the memory's loss on the token's key and value, before writing them. No gradient.
        strength: the write's size, from 0 (no write, no decay) to 1. Training can penalise it.
        lr: θ, the strength times the largest stable rate.
        momentum: η.
        forgetting: α = 1 − β.
        strength_logit: what the strength is made from. The gate is closed below −2.94, where only this has
            a gradient, so a loss on it can keep a margin or open the gate again.
    """

    surprise: Tensor
    strength: Tensor
    lr: Tensor
    momentum: Tensor
    forgetting: Tensor
    strength_logit: Tensor


# The reads, the state after them, the gates, and each token's surprise.
Scanned = tuple[Tensor, NeuralMemoryState, GateValues, Tensor]


class MemoryLayer(Learner):
    """A subclass gives the memory: its `initial_weights`, its `gates` and `_write_and_read`."""

    backend: Backend

    def __init__(
        self,
        dim: int,
        heads: int,
        chunk_size: int,
        convolution_size: int,
        initial_weights: nn.ParameterList,
        gates: nn.Module,
    ) -> None:
        super().__init__()
        self.dim, self.heads, self.chunk_size = dim, heads, chunk_size
        self.initial_weights = initial_weights
        self.qkv = nn.Linear(dim, 3 * dim, bias=False)
        self.convolution = CausalConvolution(3 * dim, convolution_size)
        self.gates = gates
        self.norm = RMSNorm(dim // heads)
        self.output_gate = nn.Linear(dim, dim)
        self.output = nn.Linear(dim, dim, bias=False)

    def _draw_parameters(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Parameters, with values that make the untrained layer recall what last followed this context."""
        # The gate starts open. On an input with zero mean, a gate around zero would scramble every read.
        yield self.output_gate.bias, torch.ones_like(self.output_gate.bias)

        # A key is the query of one token earlier, and a value is the token itself. From random
        # values, training often settles on recalling which tokens it saw, but not their order.
        query, _, value = 0.5 * self.dim**-0.5 * torch.randn_like(self.qkv.weight).unflatten(0, (3, -1))
        yield self.qkv.weight, torch.cat([query, query, value])
        if (taps := self.convolution.weight) is not None:
            lags = torch.arange(self.dim, device=taps.device) % (len(taps) - 1)
            lags = torch.cat([lags, lags + 1, 0 * lags])
            yield taps, torch.arange(len(taps), device=taps.device)[:, None] == lags

    def forward(
        self,
        x: Tensor,
        state: NeuralMemoryState | None = None,
        mask: Tensor | None = None,
        reset: Tensor | None = None,
        *,
        prefix: Tensor | None = None,
        return_trace: bool = False,
    ) -> tuple[Any, ...]:
        """Writes each token to the memory, and reads it.

        Args:
            x: `[batch, time, dim]`.
            state: from an earlier call, to go on with its stream. It is not changed.
            mask: `[batch, time]`, True for real tokens. Padding is skipped, and its output is zero.
            reset: `[batch, time]`, True at the first token of a document.
            prefix: `[tokens, dim]`, persistent tokens that every document finds already written.
                It is used when `state` is None; a state remembers it.
            return_trace: also return a `MemoryTrace`.

        Returns:
            y `[batch, time, dim]`, and the state after the last token.
        """
        check_input(x, self.dim)
        mask, reset = checked_flags(x, mask, reset)
        if state is None:
            state = self._initial_state(len(x), prefix)
        check_state(state, self._description, len(x))

        if x.shape[1] == 1 and not return_trace and (stepped := self._step(x, state, mask, reset)):
            return stepped
        outputs, traces = [], []
        for piece, real, first in split_time(span_size(x, self.chunk_size), x, mask, reset):
            piece = zero_padding(piece, real)
            read, state, trace = self._scan(piece, state, real, first, write=self.writes, trace=return_trace)
            outputs.append(
                self.output(self.norm(read).flatten(2).to(piece.dtype) * F.silu(self.output_gate(piece)))
            )
            if trace is not None:
                traces.append(trace)
        y = join_time(outputs)
        return (y, state, join_traces(traces)) if return_trace else (y, state)

    def _step(
        self, x: Tensor, state: NeuralMemoryState, mask: Tensor | None, reset: Tensor | None
    ) -> tuple[Tensor, NeuralMemoryState] | None:
        """`forward` for one token by a faster way, if there is one."""
        return None

    def _first_weights(self) -> list[Weights]:
        """The memory's initial weights, then each feeder's. Each tensor is `[heads, in, out]`."""
        return [tuple(self.initial_weights)]

    def _write_and_read(
        self,
        x: Tensor,
        qkv: Tensor,
        state: NeuralMemoryState,
        mask: Tensor | None,
        reset: Tensor | None,
        write: bool,
    ) -> Scanned:
        """`qkv` is `[batch, time, 3, heads, head_dim]`, of unit length."""
        raise NotImplementedError

    def _initial_state(self, batch: int, prefix: Tensor | None) -> NeuralMemoryState:
        def starting_at(memories: "list[Weights]", rows: int) -> NeuralMemoryState:
            memory, *feeders = (MemoryState.initial([w.repeat(rows, 1, 1, 1) for w in m]) for m in memories)
            return NeuralMemoryState(memory, tuple(feeders), None, None, self._description)

        weights = self._first_weights()
        if prefix is not None:
            # The prefix is the same for every document and row, so it is written once. It holds no
            # input, so it is written even when writes are off.
            _, state, _ = self._scan(
                prefix[None], starting_at(weights, 1), None, None, write=True, trace=False
            )
            weights = [memory.weights for memory in (state.memory, *state._feeders)]
        return starting_at(weights, batch)

    def _scan(
        self,
        x: Tensor,
        state: NeuralMemoryState,
        mask: Tensor | None,
        reset: Tensor | None,
        *,
        write: bool,
        trace: bool,
    ) -> tuple[Tensor, NeuralMemoryState, MemoryTrace | None]:
        # Values are unit length too: the bounds on the gates hold only for bounded targets.
        qkv, history = self.convolution.activated(
            self.qkv(x), state._qkv_history, mask, reset, self.backend, (3, self.heads)
        )
        state = replace(state, _qkv_history=history)
        read, state, gates, surprise = self._write_and_read(x, qkv, state, mask, reset, write)
        if not trace:
            return read, state, None
        off = torch.zeros_like(gates.lr)
        momentum = off if gates.log_momentum is None else gates.log_momentum.exp()
        forgetting = off if gates.log_retention is None else -gates.log_retention.expm1()
        report = MemoryTrace(surprise, gates.strength, gates.lr, momentum, forgetting, gates.strength_logit)
        return read, state, report._map(lambda field: zero_padding(field, mask))


def join_traces(traces: list[MemoryTrace]) -> MemoryTrace:
    """Traces of consecutive pieces, as one."""
    return MemoryTrace(*(join_time(field) for field in zip(*(vars(t).values() for t in traces), strict=True)))
