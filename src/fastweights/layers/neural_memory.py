"""The neural long-term memory of Titans, as a layer.

    x ─ projection, convolution, SiLU, unit length ─ q, k, v ─┐
    x ─ `Gates` ─ θ, η, β ────────────────────────────────────┴ `ops.memory_scan` ─ norm, output gate ─ y

`MemoryLayer` is everything around the scan, which Hope's memory shares. `NeuralMemory` adds the gates and the
scan.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastweights.common.checks import Count, Positive, Size, check_arguments
from fastweights.layers.base import FastWeightLayer, Flags, Level, checked_call, head_size_of
from fastweights.layers.convolution import CausalConvolution
from fastweights.layers.decoding.memory import Stepped, neural_step, recall
from fastweights.layers.functional import normed, project
from fastweights.layers.gates import Gates, GateValues
from fastweights.layers.memory_state import MemoryTrace, NeuralMemoryState
from fastweights.layers.norm import RMSNorm
from fastweights.layers.structure import draw_mlp, mlp_weights, near_empty
from fastweights.ops import MemoryState, memory_read, workload
from fastweights.ops.backends import Backend, refusal
from fastweights.ops.layout import join_time, span_size, split_time, token_ages, zero_padding
from fastweights.ops.network import Objective, Tokens, Update
from fastweights.ops.rules import BlockRule, DecayTo, Rule, RuleName, as_rule, check_rule
from fastweights.ops.scan import read_only, run_scan
from fastweights.ops.state import Weights
from fastweights.ops.structure import ModuleStructure

# The reads, the state after them, the gates, and each token's surprise.
Scanned = tuple[Tensor, NeuralMemoryState, GateValues, Tensor]


class MemoryLayer(FastWeightLayer):
    """What surrounds a memory: queries, keys and values before it, and a norm, a gate and a projection after.

    A subclass gives the memory itself: its `initial_weights`, its `gates`, `_write_and_read` and `_step`.
    """

    backend: Backend
    chunk_size: int
    # `forward` for one token by a faster way. It gives None if that does not fit.
    _step: Callable[..., Stepped | None]

    def __init__(
        self, dim: int, heads: int, head_size: int, taps: int, weights: nn.ParameterList, gates: nn.Module
    ) -> None:
        super().__init__()
        self.dim, self.heads, self.head_size = dim, heads, head_size
        width = heads * head_size
        self.initial_weights = weights
        self.qkv = nn.Linear(dim, 3 * width, bias=False)
        self.convolution = CausalConvolution(3 * width, taps)
        self.gates = gates
        self.norm = RMSNorm(head_size)
        self.output_gate = nn.Linear(dim, width)
        self.output = nn.Linear(width, dim, bias=False)

    def _draw_parameters(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Parameters, with values that make the untrained layer recall what last followed this context."""
        # The gate starts open. On an input with zero mean, a gate around zero would scramble every read.
        yield self.output_gate.bias, torch.ones_like(self.output_gate.bias)

        # A key is the query of one token earlier, and a value is the token itself. From random
        # values, training often settles on recalling which tokens it saw, but not their order.
        query, _, value = 0.5 * self.dim**-0.5 * torch.randn_like(self.qkv.weight).unflatten(0, (3, -1))
        yield self.qkv.weight, torch.cat([query, query, value])
        if (taps := self.convolution.weight) is not None:
            lags = torch.arange(len(query), device=taps.device) % (len(taps) - 1)
            lags = torch.cat([lags, lags + 1, 0 * lags])
            yield taps, torch.arange(len(taps), device=taps.device)[:, None] == lags

    def forward(
        self,
        x: Tensor,
        state: NeuralMemoryState | None = None,
        mask: Flags = None,
        reset: Flags = None,
        *,
        keys: Tensor | None = None,
        values: Tensor | None = None,
        prefix: Tensor | None = None,
        return_trace: bool = False,
    ) -> tuple[Any, ...]:
        """Writes each token to the memory, and reads it.

        Args:
            x: `[batch, time, dim]`.
            state: from an earlier call, to go on with its stream. It is not changed.
            mask: `[batch, time]`, True for real tokens. Padding is skipped, and its output is zero.
            reset: `[batch, time]`, True at the first token of a document.
            keys, values: shaped like `x`, to be projected into keys or values in its place. `x` still
                makes the queries and the gates.
            prefix: `[tokens, dim]`, persistent tokens that every document finds already written.
                It is used when `state` is None; a state remembers it.
            return_trace: also return a `MemoryTrace`.

        Returns:
            y `[batch, time, dim]`, and the state after the last token.
        """
        mask, reset = checked_call(self, x, state, mask, reset)
        state = self._initial_state(len(x), prefix) if state is None else state
        sources = [x] if keys is values is None else _sources(x, keys, values)
        if x.shape[1] == len(sources) == 1 and (stepped := self._step(x, state, mask, reset)):
            y, state, fields = stepped
            return (y, state, MemoryTrace(*map(torch.from_numpy, fields))) if return_trace else (y, state)

        outputs, traces = [], []
        with workload.one_call():
            for real, first, *span in split_time(span_size(x, self.chunk_size), mask, reset, *sources):
                span = [zero_padding(source, real) for source in span]
                read, state, gates, surprise = self._scan(span, state, real, first, self.writes)
                gate = F.silu(project(self.output_gate, span[0], self.backend))
                read = normed(self.norm, read, self.backend).flatten(2).to(x.dtype)
                outputs.append(project(self.output, read * gate, self.backend))
                if return_trace:
                    traces.append(gates.trace(surprise)._map(partial(zero_padding, mask=real)))
        y = join_time(outputs)
        return (y, state, join_traces(traces)) if return_trace else (y, state)

    def _scan(
        self, sources: list[Tensor], state: NeuralMemoryState, mask: Flags, reset: Flags, write: bool
    ) -> Scanned:
        """`sources` is x alone, or what is projected into each of the queries, the keys and the values."""
        # The whole module projects each, so that its hooks, adapters and quantisation apply.
        projected = [project(self.qkv, source, self.backend) for source in sources]
        if len(projected) > 1:
            projected = [torch.cat([each.chunk(3, -1)[i] for i, each in enumerate(projected)], -1)]
        # Values are unit length too: the bounds on the gates hold only for bounded targets.
        qkv, qkv_history = self.convolution.activated(
            projected[0], state._qkv_history, mask, reset, self.backend, (3, self.heads)
        )
        gates, gate_history = self.gates(sources[0], state._gate_history, mask, reset, self.backend)
        state = replace(state, _qkv_history=qkv_history, _gate_history=gate_history)
        return self._write_and_read(qkv, gates, state, mask, reset, write)

    def _write_and_read(
        self, qkv: Tensor, gates: Any, state: NeuralMemoryState, mask: Flags, reset: Flags, write: bool
    ) -> Scanned:
        """`qkv` is `[batch, time, 3, heads, head_size]`, of unit length. `gates` is from that module."""
        raise NotImplementedError

    def _first_weights(self) -> list[Weights]:
        """The memory's initial weights, then each feeder's. Each tensor is `[heads, in, out]`."""
        raise NotImplementedError

    def _initial_state(self, batch: int, prefix: Tensor | None) -> NeuralMemoryState:
        def starting_at(memories: "list[Weights]", rows: int) -> NeuralMemoryState:
            memory, *feeders = (MemoryState.initial([w.repeat(rows, 1, 1, 1) for w in m]) for m in memories)
            return NeuralMemoryState(memory, tuple(feeders), None, None, self._description)

        weights = self._first_weights()
        if prefix is not None:
            # The prefix is the same for every document and row, so it is written once. It holds no
            # input, so it is written even when writes are off.
            state = self._scan([prefix[None]], starting_at(weights, 1), None, None, write=True)[1]
            weights = [memory.weights for memory in (state.memory, *state._feeders)]
        return starting_at(weights, batch)


def _sources(x: Tensor, keys: Tensor | None, values: Tensor | None) -> list[Tensor]:
    for name, given in (("keys", keys), ("values", values)):
        if given is not None and given.shape != x.shape:
            raise ValueError(f"{name} must have the input's shape {list(x.shape)}, got {list(given.shape)}")
    return [x, *(x if given is None else given.to(x.dtype) for given in (keys, values))]


def join_traces(traces: list[MemoryTrace]) -> MemoryTrace:
    """Traces of consecutive pieces, as one."""
    fields = zip(*(vars(trace).values() for trace in traces), strict=True)
    return type(traces[0])(*map(join_time, fields))


class NeuralMemory(MemoryLayer):
    """A long-term memory for any `[batch, time, dim]` input: a small network, trained as it reads.

    Args:
        dim: the size of the input and the output.
        heads: independent memories.
        head_size: the size of each one's keys and values. None is `dim / heads`.
        depth: layers in each memory; 1 is a matrix.
        expansion: the size of its hidden layers, in head sizes.
        chunk_size: tokens that share an anchor. It is part of the model.
        structure: makes a head's network from the head's size, in place of `depth` and `expansion`. The
            module maps `[..., size]` to the same shape. See docs/memory.md for which ones run fast.
        objective, rule, decay_to, backend: as in `ops.memory_scan`.
        rate: scales the bound on θ. 1 is stable for the built-in structures under the squared error.
        starts_empty: True starts a deep memory near M(x) = 0, in place of M(x) = x, and it then recalls far
            more pairs. `initial_weights` become small changes to that start. Models have it on by default.
        momentum, decay: False removes that gate. So does a rule that does not use it.
        convolution_size: tokens that a query, key or value sees; gates see twice as many. 0 removes both.
        writes: False leaves the memory at its initial weights. See also `writes_disabled`.

    Example:
        >>> layer = fw.NeuralMemory(dim=64, heads=2)
        >>> y, state = layer(torch.randn(1, 100, 64))
        >>> y, state = layer(torch.randn(1, 1, 64), state)  # the next token of the same stream
        >>> y.shape, state.memory.weights[0].shape
        (torch.Size([1, 1, 64]), torch.Size([1, 2, 32, 64]))
    """

    _step = neural_step

    def __init__(
        self,
        dim: Size,
        heads: Size = 4,
        depth: Size = 2,
        expansion: Size = 2,
        chunk_size: Size = 64,
        *,
        head_size: Size | None = None,
        structure: Callable[[int], nn.Module] | None = None,
        objective: Objective = "squared_error",
        rule: RuleName | Rule = "delta",
        decay_to: DecayTo = "initial",
        momentum: bool = True,
        decay: bool = True,
        rate: Positive = 1.0,
        starts_empty: bool = False,
        convolution_size: Count = 4,
        writes: bool = True,
        backend: Backend = "auto",
    ) -> None:
        rule = as_rule(rule)
        check_arguments(NeuralMemory.__init__, locals())
        head_size = head_size or head_size_of(dim, heads)
        module = None if structure is None else ModuleStructure(structure, head_size)
        update = Update(rule, decay_to, chunk_size, objective, module)
        _check_parts(update, backend, head_size, depth)
        # An empty memory's hidden layer is far from unit length, which only "delta" makes up for.
        if starts_empty and (module is not None or min(depth, expansion) < 2 or not update.is_delta):
            raise ValueError(
                'only the built-in network under the rule "delta", with a depth and an expansion of 2 or '
                "more, can start empty; set starts_empty, or a model's memory_starts_empty, to False"
            )

        if module is None:
            weights, shape = mlp_weights(heads, head_size, depth, expansion), f"{depth=}, {expansion=}"
        else:
            weights = nn.ParameterList([torch.empty(heads, 1, sum(module.counts))])
            shape = f"structure={module.name} of {sum(module.counts)}"
        momentum, decay = momentum and rule.uses_momentum, decay and rule.uses_decay
        max_lr = rate * rule.max_lr(chunk_size)
        gates = Gates(dim, heads, 2 * convolution_size, max_lr, momentum, decay, rule.extra_gates)
        super().__init__(dim, heads, head_size, convolution_size, weights, gates)
        places = len(rule.place_gates)
        self.place_gates = nn.Parameter(torch.empty(places, chunk_size)) if places else None
        self._update, self.chunk_size, self.starts_empty = update, chunk_size, starts_empty
        self.backend, self.writes = backend, writes

        # Checkpoints store `_parts`, which their weights do not reveal, and states store `_description`.
        names = {"structure": module and module.name, "objective": _name(objective), "rule": rule.name}
        self._parts = {**names, "decay_to": decay_to, "rate": rate, "chunk_size": chunk_size}
        if heads * head_size != dim:
            shape = f"{head_size=}, {shape}"
        if starts_empty:
            self._parts["starts_empty"], shape = True, f"{shape}, {starts_empty=}"
        self._description = (
            f"{dim=}, {heads=}, {shape}, {chunk_size=}, objective={_name(objective)}, rule={rule.name!r}, "
            f"{decay_to=}, {momentum=}, {decay=}, {convolution_size=}"
        )
        self.reset_parameters()

    def memory_levels(self) -> list[Level]:
        """The weights, and their momentum if there is one. See `describe_levels`."""
        size = sum(w.numel() for w in self.initial_weights)
        return memory_levels(self._update, size, self.gates.momentum is not None) if self.writes else []

    def _draw_parameters(self) -> Iterator[tuple[Tensor, Tensor]]:
        if isinstance(structure := self._update.structure, ModuleStructure):
            yield self.initial_weights[0], structure.draw(self.heads)
        else:
            yield from draw_mlp(self.initial_weights)
        if self.place_gates is not None:
            yield self.place_gates, torch.zeros_like(self.place_gates)
        yield from super()._draw_parameters()

    def _first_weights(self) -> list[Weights]:
        learned = tuple(self.initial_weights)
        return [near_empty(learned) if self.starts_empty else learned]

    def _read(self, q: Tensor, memory: MemoryState, weights: Weights) -> Tensor:
        """`ops.memory_read` with `weights` in place of the memory's own, for any structure."""
        if (structure := self._update.structure) is None:
            recalled = recall(q, weights, self.backend)
            return memory_read(q, replace(memory, weights=weights)) if recalled is None else recalled
        q = q.transpose(1, 2).to(weights[0].dtype)
        return structure.apply(q, structure.split(weights)).transpose(1, 2)

    def _write_and_read(
        self, qkv: Tensor, gates: Any, state: NeuralMemoryState, mask: Flags, reset: Flags, write: bool
    ) -> Scanned:
        gates = gates if write else gates.closed()
        tokens = gates.tokens(*qkv.unbind(2))
        read, memory, surprise = gated_scan(self, tokens, gates.extra, state.memory, mask, reset, write)
        return read, replace(state, memory=memory), gates, surprise


def _check_parts(update: Update, backend: Backend, head_size: int, depth: int) -> None:
    if isinstance(update.objective, nn.Module) and update.objective.state_dict():
        raise ValueError("the objective must have no parameters or buffers, as nothing would train them")
    if not update.has_built_in_rule:
        check_rule(update.rule, (head_size, head_size))
    if reason := refusal(backend, update, depth):
        raise ValueError(f'the {backend} backend {reason}; use backend="auto"')


def gated_scan(
    layer: Any, tokens: Tokens, extra: Any, state: MemoryState, mask: Flags, reset: Flags, write: bool
) -> tuple[Tensor, MemoryState, Tensor]:
    """`ops.memory_scan` under a layer's `_update` and `backend`: the reads, the last state and the surprise.

    The layer's `place_gates` join the rule's `extra` gates. Without `write`, the gates must be closed.
    """
    update, (_, time, heads) = layer._update, tokens.lr.shape
    if not (write or update.has_built_in_rule):
        return read_only(tokens, state, update, mask, reset)
    if layer.place_gates is not None:
        place = token_ages(state.position, time, mask, reset)[0] % update.chunk_size
        extra += layer.place_gates[:, place, None].expand(-1, -1, -1, heads).unbind()
    return run_scan(tokens, state, update, mask, reset, layer.backend, *extra)


def memory_levels(update: Update, parameters: int, has_momentum: bool) -> list[Level]:
    """The levels of a memory whose rows each hold this many `parameters`."""
    period = update.chunk_size if isinstance(update.rule, BlockRule) else 1
    momentum = Level("momentum", parameters, "the memory's gradients", "dot product", period)
    weights = Level("weights", parameters, "keys → values", _name(update.objective).replace("_", " "), period)
    return [momentum, weights] if has_momentum else [weights]


def _name(loss: Objective) -> str:
    return loss if isinstance(loss, str) else getattr(loss, "__name__", type(loss).__name__)
