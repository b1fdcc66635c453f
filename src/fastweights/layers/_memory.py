"""The neural memory layer: it makes queries, keys, values and gates, and runs `ops.memory_scan` on them."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastweights.layers._convolution import CausalConvolution
from fastweights.layers._gates import Gates
from fastweights.layers._inputs import check_heads, check_input, check_state
from fastweights.layers._norm import RMSNorm, normalize
from fastweights.ops import MemoryState, memory_scan
from fastweights.ops._backends import Backend
from fastweights.ops._layout import checked_flags, join_time, span_size, split_time, zero_padding
from fastweights.ops._network import DecayTo, Rule
from fastweights.ops._scan import check_choice, check_sizes
from fastweights.ops._state import State


@dataclass(frozen=True, eq=False)
class NeuralMemoryState(State):
    """What `NeuralMemory` carries between calls: its `memory`, and the convolutions' last inputs."""

    memory: MemoryState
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
    """

    surprise: Tensor
    strength: Tensor
    lr: Tensor
    momentum: Tensor
    forgetting: Tensor


class NeuralMemory(nn.Module):
    """A long-term memory for any `[batch, time, dim]` input: a small network, trained as it reads.

    Args:
        dim: the size of the input and the output.
        heads: independent memories, each of size `dim / heads`.
        depth: layers in each memory; 1 is a matrix.
        expansion: the size of its hidden layers, in head sizes.
        chunk_size: tokens that share an anchor. It is part of the model.
        rule, decay_to, backend: as in `ops.memory_scan`.
        momentum, decay: False removes that gate.
        convolution_size: tokens that a query, key or value sees; gates see twice as many. 0 removes both.
        writes: False leaves the memory at its initial weights. See also `writes_disabled`.
    """

    def __init__(
        self,
        dim: int,
        heads: int = 4,
        depth: int = 2,
        expansion: int = 2,
        chunk_size: int = 64,
        *,
        rule: Rule = "delta",
        decay_to: DecayTo = "initial",
        momentum: bool = True,
        decay: bool = True,
        convolution_size: int = 4,
        writes: bool = True,
        backend: Backend = "auto",
    ) -> None:
        super().__init__()
        check_heads(dim, heads)
        check_sizes(depth=depth, expansion=expansion, chunk_size=chunk_size)
        check_sizes(0, convolution_size=convolution_size)
        check_choice("rule", rule, Rule)
        check_choice("decay_to", decay_to, DecayTo)
        check_choice("backend", backend, Backend)
        self.dim, self.heads, self.chunk_size = dim, heads, chunk_size
        self.rule, self.decay_to, self.backend, self.writes = rule, decay_to, backend, writes
        self._description = (
            f"{dim=}, {heads=}, {depth=}, {expansion=}, {chunk_size=}, {rule=}, {decay_to=}, "
            f"{momentum=}, {decay=}, {convolution_size=}"
        )

        head_dim = dim // heads
        sizes = [head_dim, *[head_dim * expansion] * (depth - 1), head_dim]
        self.initial_weights = nn.ParameterList(torch.empty(heads, *shape) for shape in pairwise(sizes))
        self.qkv = nn.Linear(dim, 3 * dim, bias=False)
        self.convolution = CausalConvolution(3 * dim, convolution_size)
        # Under "minibatch", a chunk of equal keys takes chunk_size steps from one anchor.
        max_lr = 1 / chunk_size if rule == "minibatch" else 1.0
        self.gates = Gates(
            dim, heads, context=2 * convolution_size, max_lr=max_lr, momentum=momentum, decay=decay
        )
        self.norm = RMSNorm(head_dim)
        self.output_gate = nn.Linear(dim, dim)
        self.output = nn.Linear(dim, dim, bias=False)
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draws the initial weights, projections and convolution. Other submodules reset themselves."""
        for parameter, value in self._draw_parameters():
            parameter.copy_(value)

    def _draw_parameters(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Parameters, with values that make the untrained layer recall what last followed this context."""
        *hidden, last = self.initial_weights
        for w in hidden:
            # SiLU halves small inputs, so this keeps a unit key near unit length in every layer.
            yield w, 2 * w.shape[-1] ** -0.5 * torch.randn_like(w)
        yield last, 0.1 * last.shape[-1] ** -0.5 * torch.randn_like(last)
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

    def extra_repr(self) -> str:
        return self._description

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

    def _initial_state(self, batch: int, prefix: Tensor | None) -> NeuralMemoryState:
        weights = tuple(w[None] for w in self.initial_weights)
        if prefix is not None:
            # The prefix is the same for every document and row, so it is written once. It holds no
            # input, so it is written even when writes are off.
            blank = NeuralMemoryState(MemoryState.initial(weights), None, None, self._description)
            weights = self._scan(prefix[None], blank, None, None, write=True, trace=False)[1].memory.weights
        memory = MemoryState.initial([w.repeat(batch, 1, 1, 1) for w in weights])
        return NeuralMemoryState(memory, None, None, self._description)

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
        qkv, qkv_history = self.convolution(self.qkv(x), state._qkv_history, mask, reset)
        # Values are unit length too: the bounds on the gates hold only for bounded targets.
        q, k, v = normalize(F.silu(qkv).unflatten(-1, (3, self.heads, -1))).to(qkv.dtype).unbind(2)
        gates, gate_history = self.gates(x, state._gate_history, mask, reset)
        if not write:
            gates = gates._replace(
                strength=0 * gates.strength, lr=0 * gates.lr, log_momentum=None, log_retention=None
            )
        read, memory, surprise = memory_scan(
            q,
            k,
            v,
            state.memory,
            lr=gates.lr,
            log_momentum=gates.log_momentum,
            log_retention=gates.log_retention,
            rule=self.rule,
            decay_to=self.decay_to,
            chunk_size=self.chunk_size,
            mask=mask,
            reset=reset,
            backend=self.backend,
            return_surprise=True,
        )
        state = NeuralMemoryState(memory, qkv_history, gate_history, self._description)
        if not trace:
            return read, state, None
        off = torch.zeros_like(gates.lr)
        momentum = off if gates.log_momentum is None else gates.log_momentum.exp()
        forgetting = off if gates.log_retention is None else -gates.log_retention.expm1()
        report = MemoryTrace(surprise, gates.strength, gates.lr, momentum, forgetting)
        return read, state, report._map(lambda field: zero_padding(field, mask))


def join_traces(traces: list[MemoryTrace]) -> MemoryTrace:
    """Traces of consecutive pieces, as one."""
    return MemoryTrace(*(join_time(field) for field in zip(*(vars(t).values() for t in traces), strict=True)))


@contextmanager
def writes_disabled(module: nn.Module) -> Iterator[None]:
    """Inside the block, no memory in `module` writes or decays. Reads go on."""
    memories = [(m, m.writes) for m in module.modules() if isinstance(m, NeuralMemory)]
    for memory, _ in memories:
        memory.writes = False
    try:
        yield
    finally:
        for memory, writes in memories:
            memory.writes = writes
