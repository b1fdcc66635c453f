"""Self-modifying Titans, equations 86–93 of Nested Learning."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Literal

import torch
from torch import Tensor, nn

from fastweights.layers._convolution import CausalConvolution
from fastweights.layers._gates import FORGETTING_BIAS, STRENGTH_BIAS, GateValues
from fastweights.layers._inputs import check_heads
from fastweights.layers._level import Level
from fastweights.layers._memory_layer import MemoryLayer, NeuralMemoryState, Scanned
from fastweights.layers._self_modifying import _chunked, _fused, _reference
from fastweights.layers._self_modifying._terms import Inputs, Memories, Settings
from fastweights.layers._structure import draw_mlp, mlp_weights
from fastweights.ops._backends import Backend
from fastweights.ops._network import NamedObjective
from fastweights.ops._scan import check_choice, check_sizes
from fastweights.ops._state import Weights

# The logit of the share of η at which the key, value and gate memories first learn. At the full rate,
# keys drift away from the queries, which are fixed.
_SHARE_BIAS = -3.0
_Backend = Literal["auto", "chunked", "cpu", "reference"]


class SelfModifyingMemory(MemoryLayer):
    """A memory whose keys, values and gates come from memories too, each of which makes its own targets.

    It is called like `NeuralMemory`, on `[batch, time, dim]`.

    Args:
        dim, heads, depth, expansion, convolution_size, writes: as in `NeuralMemory`.
        chunk_size: tokens between changes to the values that the main memory makes for itself.
        projection_chunk_size: the same for keys, values and gates. None is `chunk_size`.
        objective: what delta gradient descent descends: "dot_product" (equation 92) or "squared_error"
            (93). Under the second, a repeated pair swings from chunk to chunk.
        backend: as in `ops.memory_scan`, but there is no "triton".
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
        convolution_size: int = 4,
        writes: bool = True,
        backend: _Backend = "auto",
    ) -> None:
        projection_chunk_size = chunk_size if projection_chunk_size is None else projection_chunk_size
        check_heads(dim, heads)
        check_sizes(expansion=expansion, chunk_size=chunk_size)
        check_self_modifying(depth, projection_chunk_size, objective)
        check_sizes(0, convolution_size=convolution_size)
        check_choice("backend", backend, _Backend)
        size = dim // heads
        weights, gates = mlp_weights(heads, size, depth, expansion), _GateContext(dim, 2 * convolution_size)
        super().__init__(dim, heads, chunk_size, convolution_size, weights, gates)
        self.key_value_weights = mlp_weights(2 * heads, size, depth=2, expansion=1)
        self.gate_weights = nn.Parameter(torch.empty(heads, size, 2))
        self.gate_bias = nn.Parameter(torch.empty(heads, 2))
        self.share_bias = nn.Parameter(torch.empty(3 * heads))
        self.projection_chunk_size, self.objective = projection_chunk_size, objective
        self.writes, self.backend = writes, backend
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
        shares = torch.sigmoid(self.share_bias).split([2 * self.heads, self.heads])
        sizes = self.chunk_size, self.projection_chunk_size
        settings = Settings(*sizes, self.objective, write, self.backend, self.gate_bias, *shares)
        memories = Memories(*(memory._wide_enough(x.dtype) for memory in (state.memory, *state._feeders)))
        if _fused.fits(inputs, memories, settings):
            scan = _fused.scan
        elif self.backend == "reference" or (self.backend == "auto" and x.shape[1] == 1):
            scan = _reference.scan
        else:
            scan = _chunked.scan
        read, memories, gates, surprise = scan(inputs, memories, settings, mask, reset)
        state = replace(state, memory=memories.main, _feeders=memories[1:], _gate_history=history)
        return read, state, gates, surprise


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
        return self.convolution.activated(self.features(x), history, mask, reset, backend)


def check_self_modifying(depth: int, projection_chunk_size: object, objective: object) -> None:
    # Without the residual path, a memory's own values would have nothing to do with its input.
    check_sizes(2, **{"a self-modifying memory's depth": depth})
    check_sizes(projection_chunk_size=projection_chunk_size)
    check_choice("a self-modifying memory's objective", objective, NamedObjective)
