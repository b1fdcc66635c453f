"""Self-modifying Titans, equations 86–93 of Nested Learning.

Each head has a main memory, and memories that make its keys, values and gates. Each of them learns from a
target of its own making: its output for the token's value. The file has the layer, the terms of those
equations, and then three scans that give one result: token by token, chunk by chunk, and on the CPU kernels.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastweights.common.checks import Count, Positive, Size, Within, check_arguments
from fastweights.layers.base import Flags, Level, head_size_of
from fastweights.layers.decoding.memory import self_modifying_step
from fastweights.layers.gates import (
    DEAD_ZONE,
    FORGETTING_BIAS,
    GATE_BOUND,
    STRENGTH_BIAS,
    GateFeatures,
    GateValues,
    write_strength,
)
from fastweights.layers.memory_state import NeuralMemoryState
from fastweights.layers.neural_memory import MemoryLayer, Scanned
from fastweights.layers.norm import EPSILON, normalize
from fastweights.layers.structure import draw_mlp, mlp_weights
from fastweights.ops import MemoryState, autograd, backends, fusing, memory_read
from fastweights.ops.layout import Blocks, zero_padding
from fastweights.ops.network import Call, End, NamedObjective, Start, Tokens, Update, flat
from fastweights.ops.reference import write
from fastweights.ops.rules import DELTA
from fastweights.ops.state import Weights, where_rows

# The key, value and gate memories learn at η σ(bias), and the bias starts here. At the full rate η, keys
# drift away from the queries, which are fixed.
_SHARE_BIAS = -3.0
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
    """

    _step = self_modifying_step

    def __init__(
        self,
        dim: Size,
        heads: Size = 4,
        depth: Depth = 2,
        expansion: Size = 2,
        chunk_size: Size = 64,
        *,
        projection_chunk_size: Size | None = None,
        objective: NamedObjective = "dot_product",
        rate: Positive = 1.0,
        convolution_size: Count = 4,
        writes: bool = True,
        backend: Literal["auto", "chunked", "cpu", "reference"] = "auto",
    ) -> None:
        check_arguments(SelfModifyingMemory.__init__, locals())
        size, projection_chunk_size = head_size_of(dim, heads), projection_chunk_size or chunk_size
        weights = mlp_weights(heads, size, depth, expansion)
        gates = GateFeatures(dim, dim, 2 * convolution_size)
        super().__init__(dim, heads, size, convolution_size, weights, gates)
        self.key_value_weights = mlp_weights(2 * heads, size, depth=2, expansion=1)
        self.gate_weights = nn.Parameter(torch.empty(heads, size, 2))
        self.gate_bias = nn.Parameter(torch.empty(heads, 2))
        self.share_bias = nn.Parameter(torch.empty(3 * heads))
        self.chunk_size, self.projection_chunk_size = chunk_size, projection_chunk_size
        self.objective, self.rate, self.writes, self.backend = objective, rate, writes, backend
        self._description = (
            f"{dim=}, {heads=}, {depth=}, {expansion=}, {chunk_size=}, {projection_chunk_size=}, "
            f"{objective=}, {convolution_size=}"
        )
        self.reset_parameters()

    def memory_levels(self) -> list[Level]:
        """The main memory, and those that feed it. See `describe_levels`."""
        names = "main memory", "key and value memories", "gate memories"
        periods = 1, self.projection_chunk_size, self.projection_chunk_size
        about = "keys → values of its own making", self.objective.replace("_", " ")
        sizes = [sum(w.numel() for w in weights) for weights in self._first_weights()]
        each = zip(names, sizes, periods, strict=True)
        return [Level(name, size, *about, period) for name, size, period in each] if self.writes else []

    def _draw_parameters(self) -> Iterator[tuple[Tensor, Tensor]]:
        yield from draw_mlp(self.initial_weights)
        yield from draw_mlp(self.key_value_weights)
        yield self.gate_weights, 0.5 * self.head_size**-0.5 * torch.randn_like(self.gate_weights)
        yield self.gate_bias, self.gate_bias.new_tensor([STRENGTH_BIAS, FORGETTING_BIAS])
        yield self.share_bias, torch.full_like(self.share_bias, _SHARE_BIAS)
        yield from super()._draw_parameters()

    def _first_weights(self) -> list[Weights]:
        return [tuple(self.initial_weights), tuple(self.key_value_weights), (self.gate_weights,)]

    def _write_and_read(
        self, qkv: Tensor, gates: Any, state: NeuralMemoryState, mask: Flags, reset: Flags, write: bool
    ) -> Scanned:
        q, for_key, for_value = qkv.unbind(2)
        if not q.numel():
            nothing = q[..., 0].detach()
            return q, state, GateValues(nothing, nothing, nothing, None, None), nothing
        inputs = Inputs(q, for_key, for_value, gates.unflatten(-1, (self.heads, -1)), mask, reset, write)
        memories = Memories(*(memory._wide_enough(q.dtype) for memory in (state.memory, *state._feeders)))
        by_token = self.backend == "reference" or (self.backend == "auto" and q.shape[1] == 1)
        in_torch = reference_scan if by_token else chunked_scan
        scan = fused_scan if _fused_fits(self, inputs, memories) else in_torch
        read, written, (logit, strength, log_retention), surprise = scan(self, inputs, memories)
        # There is no momentum, so nothing reads S. It stays as it is, and a decoded token need not write it.
        main, *feeders = (replace(a, momentum=b.momentum) for a, b in zip(written, memories, strict=True))
        values = GateValues(logit, strength, self.rate * strength, None, log_retention)
        return read, replace(state, memory=main, _feeders=tuple(feeders)), values, surprise


# The terms of the equations. Vectors are `[batch, time, heads, dim]`.


class Inputs(NamedTuple):
    q: Tensor
    for_key: Tensor  # what M_k reads
    for_value: Tensor  # what M_v reads
    context: Tensor  # what M_η and M_α read
    mask: Flags
    reset: Flags
    write: bool


class Memories(NamedTuple):
    main: MemoryState
    key_value: MemoryState  # M_k in the first half of the heads, and M_v in the second
    gates: MemoryState  # M_η and M_α, as the two columns of a matrix


# η's logit, η and log α, each `[batch, time, heads]`.
Gate = Sequence[Tensor]
# What each scan returns: the reads, the memories after them, the gates, and the main memory's surprise.
Result = tuple[Tensor, Memories, Gate, Tensor]


def read_projections(
    layer: SelfModifyingMemory, vectors: Sequence[Tensor], memories: Memories, write: bool
) -> tuple[Tensor, Tensor, Gate]:
    """Equation 86: keys, values and gates are read from memories, with the three `vectors` of `Inputs`."""
    for_key, for_value, context = vectors
    k, v = normalize(_read_anchor(torch.cat([for_key, for_value], 2), memories.key_value)).chunk(2, 2)
    logit, forgetting = (_read_anchor(context, memories.gates) + layer.gate_bias).unbind(-1)
    strength = write_strength(logit) * write
    return k, v, (logit, strength, -strength * F.softplus(forgetting))


def main_write(layer: Any, q: Tensor, k: Tensor, v: Tensor, gate: Gate, main: MemoryState) -> Tokens:
    """Equation 87 for the main memory. A value of unit length cannot feed its own growth."""
    target = _target(layer, k, normalize(_read_anchor(v, main)), main)
    return Tokens.of(q, k, target, layer.rate * gate[1], None, gate[2])


def feeder_writes(layer: Any, k: Tensor, v: Tensor, gate: Gate, memories: Memories) -> tuple[Tokens, Tokens]:
    """Equation 87 for the key and value memories, and for the gate memories."""
    (_, key_value, gates), (_, lr, log_retention) = memories, gate
    key_value_share, gate_share = torch.sigmoid(layer.share_bias).split([2 * layer.heads, layer.heads])
    keys, values, rates, log_retentions = (torch.cat([x, x], 2) for x in (k, v, lr, log_retention))
    own_values = _target(layer, keys, normalize(_read_anchor(values, key_value)), key_value)
    own_gates = _target(layer, k, GATE_BOUND * torch.tanh(_read_anchor(v, gates) / GATE_BOUND), gates)
    return (
        Tokens.of(keys, keys, own_values, rates * key_value_share, None, log_retentions),
        Tokens.of(k, k, own_gates, lr * gate_share, None, log_retention),
    )


def _target(layer: SelfModifyingMemory, k: Tensor, own_value: Tensor, memory: MemoryState) -> Tensor:
    """The value under which the rule "delta" is equation 92, for the dot product, or 93.

    With h the last layer's input, both equations hold the term −η hᵀh W, which "delta" has too. 92 adds
    η hᵀv̂, so it is "delta" as it stands. 93 adds η hᵀ(v̂ − hW), with W from the chunk's start.
    """
    if layer.objective == "dot_product":
        return own_value
    residual = k if len(memory.anchor) > 1 else 0
    return own_value - (_read_anchor(k, memory) - residual)


def _read_anchor(x: Tensor, memory: MemoryState) -> Tensor:
    """M(x), as M stood at the end of the last chunk, in the state's precision."""
    return memory_read(x.to(memory.anchor[0].dtype), replace(memory, weights=memory.anchor))


def _restart(rows: Tensor | None, memory: MemoryState) -> MemoryState:
    return memory if rows is None else where_rows(rows, MemoryState.initial(memory.initial_weights), memory)


def reference_scan(layer: SelfModifyingMemory, inputs: Inputs, memories: Memories) -> Result:
    """Token by token. The faster scans are held to this."""
    mask, reset, size, results = inputs.mask, inputs.reset, layer.projection_chunk_size, []
    for t in range(inputs.q.shape[1]):
        if reset is not None:
            memories = Memories(*(_restart(reset[:, t], memory) for memory in memories))
        q, *vectors = (x[:, t : t + 1] for x in inputs[:4])

        k, v, gate = read_projections(layer, vectors, memories, inputs.write)  # 86
        for_main = main_write(layer, q, k, v, gate, memories.main)  # 87
        for_key_value, for_gates = feeder_writes(layer, k, v, gate, memories)
        main, surprise = write_token(for_main, memories.main, layer.chunk_size)  # 90
        key_value = write_token(for_key_value, memories.key_value, size)[0]
        written = Memories(main, key_value, write_token(for_gates, memories.gates, size)[0])

        memories = written if mask is None else where_rows(mask[:, t], written, memories)
        results.append((memory_read(q, memories.main), surprise, *gate))
    y, surprise, *gates = (zero_padding(torch.cat(x, 1), mask) for x in zip(*results, strict=True))
    return y, memories, gates, surprise


def write_token(token: Tokens, memory: MemoryState, chunk_size: int) -> tuple[MemoryState, Tensor]:
    with torch.autocast(token.k.device.type, enabled=False):
        return write(token.k, token.v, token.gates, memory, Update(DELTA, "initial", chunk_size))[1:]


def chunked_scan(layer: SelfModifyingMemory, inputs: Inputs, memories: Memories) -> Result:
    """A chunk at a time, as all that a chunk writes is known at its start.

    The key, value and gate memories do not depend on the main one, so they go through the whole input first.
    """
    time, flags, main, generated = inputs.q.shape[1], (inputs.mask, inputs.reset), memories.main, []
    # Their writes need no reads, which are a third of a scan's work.
    update = Update(DELTA, "initial", layer.projection_chunk_size, reads=False, one_chunk=True)
    backend = "cpu" if layer.backend == "cpu" else "chunked"
    chunks = Blocks.deal(memories.gates.position, time, update.chunk_size, *flags)
    for real, restarts, *vectors in chunks.each(*inputs[1:4]):
        memories = Memories(main, *(_restart(restarts, memory) for memory in memories[1:]))
        k, v, gate = read_projections(layer, vectors, memories, inputs.write)
        writes = zip(feeder_writes(layer, k, v, gate, memories), memories[1:], strict=True)
        memories = Memories(main, *(autograd.scan(backend, Call(*pair, update, real))[1] for pair in writes))
        generated.append((k, v, *gate))
    keys, values, *gates = map(chunks.gather, zip(*generated, strict=True))

    update, results = Update(DELTA, "initial", layer.chunk_size, one_chunk=True), []
    chunks = Blocks.deal(main.position, time, update.chunk_size, *flags)
    for real, restarts, q, k, v, *gate in chunks.each(inputs.q, keys, values, *gates):
        main = _restart(restarts, main)
        call = Call(main_write(layer, q, k, v, gate, main), main, update, real)
        y, main, surprise = backends.scan(call, layer.backend)
        results.append((y, surprise))
    y, surprise = map(chunks.gather, zip(*results, strict=True))
    return y, memories._replace(main=main), gates, surprise


def _fused_fits(layer: SelfModifyingMemory, inputs: Inputs, memories: Memories) -> bool:
    """Whether `fused_scan` takes this call. Raises if the backend is "cpu", and no CPU kernel can."""
    tensors, depth = (*inputs[:4], memories.main.weights[0], layer.gate_bias), len(memories.main.weights)
    if layer.backend == "cpu":
        reason = fusing.misfit(*tensors) if depth == 2 else f"has kernels for depth 2, not {depth}"
        if reason:
            raise ValueError(f'the cpu backend {reason}; use backend="auto" or "chunked"')
    same_type = len({memory.weights[0].dtype for memory in memories}) == 1
    return depth == 2 and same_type and fusing.may_fuse(layer.backend, *tensors)


def fused_scan(layer: SelfModifyingMemory, inputs: Inputs, memories: Memories) -> Result:
    """On the CPU kernels, in one launch."""
    kernel, shares = fusing.kernels("self_modifying"), torch.sigmoid(layer.share_bias)
    shares = F.pad(shares, (layer.heads, 0), value=layer.rate).view(4, -1)  # The main memory's come first.
    y, surprise, both_positions, gates, *last = autograd.run_pass(
        kernel.Pass,
        [*inputs[:4], layer.gate_bias, shares, *(w for memory in memories for w in flat(Start.of(memory)))],
        (memories.main.position, memories.gates.position),
        (layer.chunk_size, layer.projection_chunk_size),
        inputs.mask,
        inputs.reset,
        layer.objective == "squared_error",
        kernel.Constants(float(inputs.write), DEAD_ZONE, GATE_BOUND, EPSILON),
    )
    # Each state gets a tensor of its own. A compiled step would compile again once they stopped sharing one.
    positions = [both_positions[i] for i in (0, 1, 1)]
    ends = zip(memories, kernel.split_states(last, len(End._fields)), positions, strict=True)
    written = (MemoryState(*End.from_flat(end), old.initial_weights, position) for old, end, position in ends)
    return y, Memories(*written), gates.unbind(), surprise.detach()
