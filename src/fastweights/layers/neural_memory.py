"""The neural long-term memory of Titans, as a layer.

    x ─ projection, convolution, SiLU, unit length ─ q, k, v ─┐
    x ─ `Gates` ─ θ, η, β ────────────────────────────────────┴ `ops.memory_scan` ─ norm, output gate ─ y

`MemoryLayer` is everything around the scan, which Hope's memory shares. `NeuralMemory` adds the gates and the
scan.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastweights.common.checks import Count, Positive, Size, check
from fastweights.layers.base import FastWeightLayer, Level, check_input, check_state, head_size_of
from fastweights.layers.convolution import CausalConvolution
from fastweights.layers.decoding.memory import Stepped, neural_step, recall
from fastweights.layers.functional import normed, project
from fastweights.layers.gates import Gates, GateValues
from fastweights.layers.memory_state import MemoryTrace, NeuralMemoryState
from fastweights.layers.norm import RMSNorm
from fastweights.layers.structure import draw_mlp, mlp_weights, near_empty
from fastweights.ops import MemoryState, memory_read, workload
from fastweights.ops.backends import Backend, refusal
from fastweights.ops.layout import checked_flags, join_time, span_size, split_time, token_ages, zero_padding
from fastweights.ops.network import Objective, Tokens, Update
from fastweights.ops.rules import BlockRule, DecayTo, Rule, RuleName, as_rule, check_rule
from fastweights.ops.scan import read_only, run_scan
from fastweights.ops.state import Weights
from fastweights.ops.structure import ModuleStructure

# The reads, the state after them, the gates, and each token's surprise.
Scanned = tuple[Tensor, NeuralMemoryState, GateValues, Tensor]


class MemoryLayer(FastWeightLayer):
    """What surrounds a memory: queries, keys and values before it, and a norm, a gate and a projection after.

    A subclass gives the memory itself: its `initial_weights`, its `gates` and `_write_and_read`.
    """

    backend: Backend

    def __init__(
        self,
        dim: int,
        heads: int,
        head_size: int,
        chunk_size: int,
        convolution_size: int,
        initial_weights: nn.ParameterList,
        gates: nn.Module,
    ) -> None:
        super().__init__()
        self.dim, self.heads, self.head_size, self.chunk_size = dim, heads, head_size, chunk_size
        width = heads * head_size
        self.initial_weights = initial_weights
        self.qkv = nn.Linear(dim, 3 * width, bias=False)
        self.convolution = CausalConvolution(3 * width, convolution_size)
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
        mask: Tensor | None = None,
        reset: Tensor | None = None,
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
        check_input(x, self.dim)
        for name, given in (("keys", keys), ("values", values)):
            if given is not None and given.shape != x.shape:
                raise ValueError(
                    f"{name} must have the input's shape {list(x.shape)}, got {list(given.shape)}"
                )
        keys, values = (given if given is None else given.to(x.dtype) for given in (keys, values))
        mask, reset = checked_flags(x, mask, reset)
        if state is None:
            state = self._initial_state(len(x), prefix)
        check_state(state, self._description, len(x))

        if x.shape[1] == 1 and keys is values is None and (stepped := self._step(x, state, mask, reset)):
            y, state, fields = stepped
            return (y, state, MemoryTrace(*map(torch.from_numpy, fields))) if return_trace else (y, state)
        outputs, traces = [], []
        with workload.one_call():
            for real, first, *parts in split_time(
                span_size(x, self.chunk_size), mask, reset, x, keys, values
            ):
                piece = zero_padding(parts[0], real)
                pair = [part if part is None else zero_padding(part, real) for part in parts[1:]]
                read, state, trace = self._scan(
                    piece, state, real, first, *pair, write=self.writes, trace=return_trace
                )
                gate = F.silu(project(self.output_gate, piece, self.backend))
                read = normed(self.norm, read, self.backend).flatten(2).to(piece.dtype)
                outputs.append(project(self.output, read * gate, self.backend))
                if trace is not None:
                    traces.append(trace)
        y = join_time(outputs)
        return (y, state, join_traces(traces)) if return_trace else (y, state)

    def _step(
        self, x: Tensor, state: NeuralMemoryState, mask: Tensor | None, reset: Tensor | None
    ) -> Stepped | None:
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
        keys: Tensor | None = None,
        values: Tensor | None = None,
        *,
        write: bool,
        trace: bool,
    ) -> tuple[Tensor, NeuralMemoryState, MemoryTrace | None]:
        qkv = project(self.qkv, x, self.backend)
        if keys is not None or values is not None:
            # The whole module projects each, so that its hooks, adapters and quantisation apply.
            each = (
                qkv if part is None else project(self.qkv, part, self.backend)
                for part in (None, keys, values)
            )
            qkv = torch.cat([projected.chunk(3, -1)[i] for i, projected in enumerate(each)], -1)
        # Values are unit length too: the bounds on the gates hold only for bounded targets.
        qkv, history = self.convolution.activated(
            qkv, state._qkv_history, mask, reset, self.backend, (3, self.heads)
        )
        state = replace(state, _qkv_history=history)
        read, state, gates, surprise = self._write_and_read(x, qkv, state, mask, reset, write)
        report = gates.trace(surprise)._map(lambda field: zero_padding(field, mask)) if trace else None
        return read, state, report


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
            module maps `[..., size]` to the same shape. See docs/rules.md for which ones run fast.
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

    def __init__(
        self,
        dim: int,
        heads: int = 4,
        depth: int = 2,
        expansion: int = 2,
        chunk_size: int = 64,
        *,
        head_size: int | None = None,
        structure: Callable[[int], nn.Module] | None = None,
        objective: Objective = "squared_error",
        rule: RuleName | Rule = "delta",
        decay_to: DecayTo = "initial",
        momentum: bool = True,
        decay: bool = True,
        rate: float = 1.0,
        starts_empty: bool = False,
        convolution_size: int = 4,
        writes: bool = True,
        backend: Backend = "auto",
    ) -> None:
        head_size = head_size_of(dim, heads) if head_size is None else head_size
        check(Size, dim=dim, heads=heads, head_size=head_size)
        check(Size, depth=depth, expansion=expansion, chunk_size=chunk_size)
        check(Count, convolution_size=convolution_size)
        check(Positive, rate=rate)
        check(DecayTo, decay_to=decay_to)
        check(Backend, backend=backend)
        check(Objective, objective=objective)
        rule = as_rule(rule)
        if isinstance(objective, nn.Module) and objective.state_dict():
            raise ValueError(
                "the objective must have no parameters or buffers, as nothing would train or save them"
            )

        module = None if structure is None else ModuleStructure(structure, head_size)
        if module is None:
            weights, shape = mlp_weights(heads, head_size, depth, expansion), f"{depth=}, {expansion=}"
        else:
            weights = nn.ParameterList([torch.empty(heads, 1, sum(module.counts))])
            shape = f"structure={module.name} of {sum(module.counts)}"
        if heads * head_size != dim:
            shape = f"{head_size=}, {shape}"
        update = Update(rule, decay_to, chunk_size, objective, module)
        if starts_empty:
            # Its hidden layer is far from unit length, which only "delta" makes up for.
            if module is not None or min(depth, expansion) < 2 or not update.is_delta:
                raise ValueError(
                    'only the built-in network under the rule "delta", with a depth and an expansion of 2 or '
                    "more, can start empty; set starts_empty, or a model's memory_starts_empty, to False"
                )
            shape = f"{shape}, {starts_empty=}"
        if not update.has_built_in_rule:
            check_rule(rule, (head_size, head_size))
        if not update.is_built_in and (reason := refusal(backend, update, len(weights))):
            raise ValueError(f'the {backend} backend {reason}; use backend="auto"')
        momentum, decay = momentum and rule.uses_momentum, decay and rule.uses_decay
        gates = Gates(
            dim,
            heads,
            context=2 * convolution_size,
            max_lr=rate * rule.max_lr(chunk_size),
            momentum=momentum,
            decay=decay,
            extra=rule.extra_gates,
        )
        super().__init__(dim, heads, head_size, chunk_size, convolution_size, weights, gates)
        self.place_gates = (
            nn.Parameter(torch.empty(len(rule.place_gates), chunk_size)) if rule.place_gates else None
        )
        self._update = update
        self.starts_empty, self.backend, self.writes = starts_empty, backend, writes
        # What a checkpoint's weights do not reveal about a memory from parts.
        self._parts = {
            "structure": module and module.name,
            "objective": _name(objective),
            "rule": rule.name,
            "decay_to": decay_to,
            "rate": rate,
            "chunk_size": chunk_size,
            **({"starts_empty": True} if starts_empty else {}),
        }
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

    def _step(
        self, x: Tensor, state: NeuralMemoryState, mask: Tensor | None, reset: Tensor | None
    ) -> Stepped | None:
        return neural_step(self, x, state, mask, reset)

    def _write_and_read(
        self,
        x: Tensor,
        qkv: Tensor,
        state: NeuralMemoryState,
        mask: Tensor | None,
        reset: Tensor | None,
        write: bool,
    ) -> Scanned:
        gates, history = self.gates(x, state._gate_history, mask, reset, self.backend)
        gates = gates if write else gates.closed()
        read, memory, surprise = gated_scan(
            qkv.unbind(2),
            gates,
            state.memory,
            self._update,
            mask,
            reset,
            self.backend,
            self.place_gates,
            write,
        )
        return read, replace(state, memory=memory, _gate_history=history), gates, surprise


def gated_scan(
    qkv: Sequence[Tensor],
    gates: GateValues,
    memory: MemoryState,
    update: Update,
    mask: Tensor | None,
    reset: Tensor | None,
    backend: Backend,
    place_gates: Tensor | None,
    write: bool,
) -> tuple[Tensor, MemoryState, Tensor]:
    """`ops.memory_scan` under a layer's gates: the reads, the state after them, and the surprise.

    `place_gates` is `[gates, chunk_size]`. Unless they `write`, `gates` must be closed.
    """
    q, k, v = qkv
    tokens, extra = Tokens.of(q, k, v, gates.lr, gates.log_momentum, gates.log_retention), gates.extra
    if not (write or update.has_built_in_rule):
        return read_only(tokens, memory, update, mask, reset)
    if place_gates is not None:
        place = token_ages(memory.position, q.shape[1], mask, reset)[0] % update.chunk_size
        extra += place_gates[:, place, None].expand(-1, -1, -1, q.shape[2]).unbind()
    return run_scan(tokens, memory, update, mask, reset, backend, *extra)


def memory_levels(update: Update, parameters: int, has_momentum: bool) -> list[Level]:
    """The levels of a memory whose rows each hold this many `parameters`."""
    weights = Level(
        name="weights",
        parameters=parameters,
        compresses="keys → values",
        objective=_name(update.objective).replace("_", " "),
        period=update.chunk_size if isinstance(update.rule, BlockRule) else 1,
        unit="token",
    )
    momentum = replace(weights, name="momentum", compresses="the memory's gradients", objective="dot product")
    return [momentum, weights] if has_momentum else [weights]


def _name(objective: Objective) -> str:
    return (
        objective if isinstance(objective, str) else getattr(objective, "__name__", type(objective).__name__)
    )
