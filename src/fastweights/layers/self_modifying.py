"""Self-modifying Titans, equations 86–93 of Nested Learning.

Each head has a main memory, and memories that make its keys, values and gates. Each of them learns from a
target of its own making: its output for the token's value. The file has the layer, the terms of those
equations, and then three scans that give one result: token by token, chunk by chunk, and on the CPU kernels.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastweights.common.checks import Count, Positive, Size, Within, check
from fastweights.layers.base import Level, head_size_of
from fastweights.layers.convolution import CausalConvolution
from fastweights.layers.decoding.memory import Stepped, self_modifying_step
from fastweights.layers.functional import project
from fastweights.layers.gates import (
    DEAD_ZONE,
    FORGETTING_BIAS,
    GATE_BOUND,
    STRENGTH_BIAS,
    GateValues,
    write_strength,
)
from fastweights.layers.memory_state import NeuralMemoryState
from fastweights.layers.neural_memory import MemoryLayer, Scanned
from fastweights.layers.norm import EPSILON, normalize
from fastweights.layers.structure import draw_mlp, mlp_weights
from fastweights.ops import MemoryState, autograd, backends, fusing, memory_read
from fastweights.ops.backends import Backend
from fastweights.ops.layout import Blocks, zero_padding
from fastweights.ops.network import Call, End, NamedObjective, Start, Tokens, Update, flat
from fastweights.ops.reference import write
from fastweights.ops.rules import DELTA
from fastweights.ops.state import Weights, where_rows

# The key, value and gate memories learn at η σ(bias), and the bias starts here. At the full rate η, keys
# drift away from the queries, which are fixed.
_SHARE_BIAS = -3.0
_Backend = Literal["auto", "chunked", "cpu", "reference"]
# Without the residual path of a deep memory, its own values would have nothing to do with its input.
Depth = Annotated[int, Within(2)]


class SelfModifyingMemory(MemoryLayer):
    """A memory whose keys, values and gates come from memories too, each of which makes its own targets.

    It is called like `NeuralMemory`, on `[batch, time, dim]`.

    Args:
        dim, heads, depth, expansion, convolution_size, writes: as in `NeuralMemory`.
        chunk_size: tokens between changes to the values that the main memory makes for itself.
        projection_chunk_size: the same for keys, values and gates. None is `chunk_size`.
        objective: what delta gradient descent descends: "dot_product" (equation 92) or "squared_error"
            (93). Under the second, a repeated pair swings from chunk to chunk.
        rate: the main memory's largest η. At 2, a write can flip the sign of what is stored, which helps
            to track parity. Above 1, a memory that also forgets fast can diverge.
        backend: as in `ops.memory_scan`, but there is no "triton".

    Example:
        >>> layer = fw.layers.SelfModifyingMemory(dim=32, heads=2, chunk_size=8)
        >>> y, state = layer(torch.randn(1, 20, 32))
        >>> [level.name for level in layer.memory_levels()]
        ['main memory', 'key and value memories', 'gate memories']
    """

    def __init__(
        self,
        dim: int,
        heads: int = 4,
        depth: int = 2,
        expansion: int = 2,
        chunk_size: int = 64,
        *,
        projection_chunk_size: int | None = None,
        objective: NamedObjective = "dot_product",
        rate: float = 1.0,
        convolution_size: int = 4,
        writes: bool = True,
        backend: _Backend = "auto",
    ) -> None:
        projection_chunk_size = chunk_size if projection_chunk_size is None else projection_chunk_size
        size = head_size_of(dim, heads)
        check(Depth, depth=depth)
        check(Size, expansion=expansion, chunk_size=chunk_size, projection_chunk_size=projection_chunk_size)
        check(Count, convolution_size=convolution_size)
        check(Positive, rate=rate)
        check(NamedObjective, objective=objective)
        check(_Backend, backend=backend)
        weights, gates = mlp_weights(heads, size, depth, expansion), _GateContext(dim, 2 * convolution_size)
        super().__init__(dim, heads, size, chunk_size, convolution_size, weights, gates)
        self.key_value_weights = mlp_weights(2 * heads, size, depth=2, expansion=1)
        self.gate_weights = nn.Parameter(torch.empty(heads, size, 2))
        self.gate_bias = nn.Parameter(torch.empty(heads, 2))
        self.share_bias = nn.Parameter(torch.empty(3 * heads))
        self.projection_chunk_size, self.objective = projection_chunk_size, objective
        self.rate, self.writes, self.backend = rate, writes, backend
        self._description = (
            f"{dim=}, {heads=}, {depth=}, {expansion=}, {chunk_size=}, {projection_chunk_size=}, "
            f"{objective=}, {convolution_size=}"
        )
        self.reset_parameters()

    def memory_levels(self) -> list[Level]:
        """The main memory, and those that feed it. See `describe_levels`."""
        names = "main memory", "key and value memories", "gate memories"
        periods = 1, self.projection_chunk_size, self.projection_chunk_size
        return [
            Level(
                name=name,
                parameters=sum(w.numel() for w in weights),
                compresses="keys → values of its own making",
                objective=self.objective.replace("_", " "),
                period=period,
                unit="token",
            )
            for name, weights, period in zip(names, self._first_weights(), periods, strict=True)
            if self.writes
        ]

    def _draw_parameters(self) -> Iterator[tuple[Tensor, Tensor]]:
        yield from draw_mlp(self.initial_weights)
        yield from draw_mlp(self.key_value_weights)
        yield (
            self.gate_weights,
            0.5 * self.gate_weights.shape[1] ** -0.5 * torch.randn_like(self.gate_weights),
        )
        yield self.gate_bias, self.gate_bias.new_tensor([STRENGTH_BIAS, FORGETTING_BIAS])
        yield self.share_bias, torch.full_like(self.share_bias, _SHARE_BIAS)
        yield from super()._draw_parameters()

    def _first_weights(self) -> list[Weights]:
        return [tuple(self.initial_weights), tuple(self.key_value_weights), (self.gate_weights,)]

    def _step(
        self, x: Tensor, state: NeuralMemoryState, mask: Tensor | None, reset: Tensor | None
    ) -> Stepped | None:
        return self_modifying_step(self, x, state, mask, reset)

    def _write_and_read(
        self,
        x: Tensor,
        qkv: Tensor,
        state: NeuralMemoryState,
        mask: Tensor | None,
        reset: Tensor | None,
        write: bool,
    ) -> Scanned:
        context, history = self.gates(x, state._gate_history, mask, reset, self.backend)
        q, for_key, for_value = qkv.unbind(2)
        inputs = Inputs(q, for_key, for_value, context.unflatten(-1, (self.heads, -1)))
        if not x.numel():
            nothing = inputs.q[..., 0].detach()
            return inputs.q, state, GateValues(nothing, nothing, nothing, None, None), nothing
        key_value_share, gate_share = torch.sigmoid(self.share_bias).split([2 * self.heads, self.heads])
        sizes = self.chunk_size, self.projection_chunk_size
        options = ScanOptions(
            *sizes,
            self.objective,
            write,
            self.backend,
            self.gate_bias,
            key_value_share,
            gate_share,
            self.rate,
        )
        memories = Memories(*(memory._wide_enough(x.dtype) for memory in (state.memory, *state._feeders)))
        if _fused_fits(inputs, memories, options):
            scan = fused_scan
        elif self.backend == "reference" or (self.backend == "auto" and x.shape[1] == 1):
            scan = reference_scan
        else:
            scan = chunked_scan
        read, written, gates, surprise = scan(inputs, memories, options, mask, reset)
        # There is no momentum, so nothing reads S. It stays as it is, and a decoded token need not write it.
        main, *feeders = (
            replace(new, momentum=old.momentum) for new, old in zip(written, memories, strict=True)
        )
        state = replace(state, memory=main, _feeders=tuple(feeders), _gate_history=history)
        return read, state, gates._replace(lr=self.rate * gates.lr), surprise


class _GateContext(nn.Module):
    """What the gate memories read: features of the last `context` tokens."""

    def __init__(self, dim: int, context: int) -> None:
        super().__init__()
        self.features, self.convolution = nn.Linear(dim, dim), CausalConvolution(dim, context)

    def forward(
        self,
        x: Tensor,
        history: Tensor | None,
        mask: Tensor | None,
        reset: Tensor | None,
        backend: Backend = "auto",
    ) -> tuple[Tensor, Tensor]:
        return self.convolution.activated(project(self.features, x, backend), history, mask, reset, backend)


# The terms of the equations. Vectors are `[batch, time, heads, dim]`.


class Inputs(NamedTuple):
    q: Tensor
    for_key: Tensor  # what M_k reads
    for_value: Tensor  # what M_v reads
    context: Tensor  # what M_η and M_α read


class Memories(NamedTuple):
    main: MemoryState
    key_value: MemoryState  # M_k in the first half of the heads, and M_v in the second
    gates: MemoryState  # M_η and M_α, as the two columns of a matrix


class ScanOptions(NamedTuple):
    chunk_size: int
    projection_chunk_size: int
    objective: NamedObjective
    write: bool
    backend: Backend
    gate_bias: Tensor  # [heads, 2]
    key_value_share: Tensor  # of η, [2 × heads]
    gate_share: Tensor  # of η, [heads]
    rate: float = 1.0  # the main memory's share


class Write(NamedTuple):
    """What one memory is given to learn."""

    k: Tensor
    value: Tensor
    lr: Tensor
    log_retention: Tensor


def read_projections(
    for_key: Tensor, for_value: Tensor, context: Tensor, memories: Memories, options: ScanOptions
) -> tuple[Tensor, Tensor, GateValues]:
    """Equation 86: keys, values and gates are read from memories."""
    k, v = normalize(_read_anchor(torch.cat([for_key, for_value], 2), memories.key_value)).chunk(2, 2)
    rate, forgetting = (_read_anchor(context, memories.gates) + options.gate_bias).unbind(-1)
    strength = write_strength(rate) * options.write
    return k, v, GateValues(rate, strength, strength, None, -strength * F.softplus(forgetting))


def projection_writes(
    k: Tensor, v: Tensor, gates: GateValues, memories: Memories, options: ScanOptions
) -> tuple[Write, Write]:
    """Equation 87 for the key and value memories, and for the gate memories."""
    assert gates.log_retention is not None
    keys, values, lr, log_retention = (torch.cat([x, x], 2) for x in (k, v, gates.lr, gates.log_retention))
    own = _target(keys, normalize(_read_anchor(values, memories.key_value)), memories.key_value, options)
    own_gates = GATE_BOUND * torch.tanh(_read_anchor(v, memories.gates) / GATE_BOUND)
    own_gates = _target(k, own_gates, memories.gates, options)
    return (
        Write(keys, own, lr * options.key_value_share, log_retention),
        Write(k, own_gates, gates.lr * options.gate_share, gates.log_retention),
    )


def main_value(k: Tensor, v: Tensor, main: MemoryState, options: ScanOptions) -> Tensor:
    """Equation 87 for the main memory. A value of unit length cannot feed its own growth."""
    return _target(k, normalize(_read_anchor(v, main)), main, options)


def _target(k: Tensor, own_value: Tensor, memory: MemoryState, options: ScanOptions) -> Tensor:
    """The value under which the rule "delta" is equation 92, for the dot product, or 93.

    With h the last layer's input, both equations hold the term −η hᵀh W, which "delta" has too. 92 adds
    η hᵀv̂, so it is "delta" as it stands. 93 adds η hᵀ(v̂ − hW), with W from the chunk's start.
    """
    if options.objective == "dot_product":
        return own_value
    residual = k if len(memory.anchor) > 1 else 0
    return own_value - (_read_anchor(k, memory) - residual)


def _read_anchor(x: Tensor, memory: MemoryState) -> Tensor:
    """M(x), as M stood at the end of the last chunk, in the state's precision."""
    return memory_read(x.to(memory.anchor[0].dtype), replace(memory, weights=memory.anchor))


# The reference, token by token. The faster scans are held to this.


def reference_scan(
    inputs: Inputs, memories: Memories, options: ScanOptions, mask: Tensor | None, reset: Tensor | None
) -> tuple[Tensor, Memories, GateValues, Tensor]:
    """The reads, the memories after them, the gates, and the main memory's surprise."""
    results = []
    for t in range(inputs.q.shape[1]):
        if reset is not None:
            fresh = Memories(*(MemoryState.initial(memory.initial_weights) for memory in memories))
            memories = where_rows(reset[:, t], fresh, memories)
        q, for_key, for_value, context = (x[:, t : t + 1] for x in inputs)

        k, v, gates = read_projections(for_key, for_value, context, memories, options)  # 86
        assert gates.log_retention is not None
        own = main_value(k, v, memories.main, options)  # 87
        for_main = Write(k, own, options.rate * gates.lr, gates.log_retention)
        for_key_value, for_gates = projection_writes(k, v, gates, memories, options)
        main, surprise = _write_token(for_main, memories.main, options.chunk_size)  # 90
        written = Memories(
            main,
            _write_token(for_key_value, memories.key_value, options.projection_chunk_size)[0],
            _write_token(for_gates, memories.gates, options.projection_chunk_size)[0],
        )

        memories = written if mask is None else where_rows(mask[:, t], written, memories)
        y = memory_read(q, memories.main)
        results.append((y, gates.strength_logit, gates.lr, gates.log_retention, surprise))
    y, logit, lr, log_retention, surprise = (
        zero_padding(torch.cat(x, 1), mask) for x in zip(*results, strict=True)
    )
    return y, memories, GateValues(logit, lr, lr, None, log_retention), surprise


def _write_token(pair: Write, memory: MemoryState, chunk_size: int) -> tuple[MemoryState, Tensor]:
    gates = pair.lr, torch.full_like(pair.lr, -torch.inf), pair.log_retention
    with torch.autocast(pair.k.device.type, enabled=False):
        return write(pair.k, pair.value, gates, memory, Update(DELTA, "initial", chunk_size))[1:]


# A chunk at a time: all that a chunk writes is known at its start. The key, value and gate memories do not
# depend on the main one, so they go through the whole input first.


def chunked_scan(
    inputs: Inputs, memories: Memories, options: ScanOptions, mask: Tensor | None, reset: Tensor | None
) -> tuple[Tensor, Memories, GateValues, Tensor]:
    """The reads, the memories after them, the gates, and the main memory's surprise."""
    time, size = inputs.q.shape[1], options.projection_chunk_size
    chunks = Blocks.deal(memories.gates.position, time, size, mask, reset)
    generated = []
    for real, restarts, for_key, for_value, context in chunks.each(*inputs[1:]):
        memories = Memories(memories.main, *(_restart(restarts, memory) for memory in memories[1:]))
        k, v, gates = read_projections(for_key, for_value, context, memories, options)
        writes = projection_writes(k, v, gates, memories, options)
        written = (_write_chunk(*pair, options, real) for pair in zip(writes, memories[1:], strict=True))
        memories = Memories(memories.main, *written)
        generated.append((k, v, gates.strength_logit, gates.lr, gates.log_retention))
    keys, values, logit, lr, log_retention = map(chunks.gather, zip(*generated, strict=True))

    main, results = memories.main, []
    chunks = Blocks.deal(main.position, time, options.chunk_size, mask, reset)
    for real, restarts, q, k, v, *their_gates in chunks.each(
        inputs.q, keys, values, options.rate * lr, log_retention
    ):
        main = _restart(restarts, main)
        write = Write(k, main_value(k, v, main, options), *their_gates)
        y, main, surprise = _scan_chunk(q, write, main, options, real)
        results.append((y, surprise))
    y, surprise = map(chunks.gather, zip(*results, strict=True))
    return y, memories._replace(main=main), GateValues(logit, lr, lr, None, log_retention), surprise


def _restart(rows: Tensor | None, memory: MemoryState) -> MemoryState:
    return memory if rows is None else where_rows(rows, MemoryState.initial(memory.initial_weights), memory)


def _write_chunk(write: Write, memory: MemoryState, options: ScanOptions, mask: Tensor | None) -> MemoryState:
    """`_scan_chunk` without its reads, which are a third of its work."""
    tokens = Tokens.of(write.k, write.k, write.value, write.lr, None, write.log_retention)
    update = Update(DELTA, "initial", options.projection_chunk_size, reads=False, one_chunk=True)
    return autograd.scan(
        "cpu" if options.backend == "cpu" else "chunked", Call(tokens, memory, update, mask)
    )[1]


def _scan_chunk(
    q: Tensor, write: Write, memory: MemoryState, options: ScanOptions, mask: Tensor | None
) -> tuple[Tensor, MemoryState, Tensor]:
    tokens = Tokens.of(q, write.k, write.value, write.lr, None, write.log_retention)
    update = Update(DELTA, "initial", options.chunk_size, one_chunk=True)
    return backends.scan(Call(tokens, memory, update, mask), options.backend)


# On the CPU kernels, a whole call is one launch.


def _fused_fits(inputs: Inputs, memories: Memories, options: ScanOptions) -> bool:
    """Whether `fused_scan` takes this call. Raises if the backend is "cpu", and no CPU kernel can."""
    tensors, depth = (*inputs, memories.main.weights[0], options.gate_bias), len(memories.main.weights)
    if options.backend == "cpu":
        reason = fusing.misfit(*tensors) if depth == 2 else f"has kernels for depth 2, not {depth}"
        if reason:
            raise ValueError(f'the cpu backend {reason}; use backend="auto" or "chunked"')
    same_type = len({memory.weights[0].dtype for memory in memories}) == 1
    return depth == 2 and same_type and fusing.may_fuse(options.backend, *tensors)


def fused_scan(
    inputs: Inputs, memories: Memories, options: ScanOptions, mask: Tensor | None, reset: Tensor | None
) -> tuple[Tensor, Memories, GateValues, Tensor]:
    """The reads, the memories after them, the gates, and the main memory's surprise."""
    kernel = fusing.kernels("self_modifying")
    shares = torch.cat(
        [torch.full_like(options.gate_share, options.rate), options.key_value_share, options.gate_share]
    )
    states = [w for m in memories for w in flat(Start.of(m))]
    y, surprise, both_positions, gates, *last = autograd.run_pass(
        kernel.Pass,
        [*inputs, options.gate_bias, shares.view(4, -1), *states],
        (memories.main.position, memories.gates.position),
        (options.chunk_size, options.projection_chunk_size),
        mask,
        reset,
        options.objective == "squared_error",
        kernel.Constants(float(options.write), DEAD_ZONE, GATE_BOUND, EPSILON),
    )
    # Each state gets a tensor of its own. A compiled step would compile again once they stopped sharing one.
    positions = [both_positions[i] for i in (0, 1, 1)]
    ends = kernel.split_states(last, len(End._fields))
    written = [
        MemoryState(*End.from_flat(end), memory.initial_weights, position)
        for memory, end, position in zip(memories, ends, positions, strict=True)
    ]
    logit, strength, log_retention = gates.unbind()
    values = GateValues(logit, strength, strength, None, log_retention)
    return y, Memories(*written), values, surprise.detach()
