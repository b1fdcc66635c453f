"""What the blocks of Titans and Hope share."""

from typing import Any, Literal, NamedTuple

from torch import Tensor, nn
from transformers import GradientCheckpointingLayer

from fastweights.layers.functional import swiglu_network
from fastweights.layers.norm import RMSNorm
from fastweights.ops.backends import Backend

Traced = bool | Literal["levels"]
# The output `[batch, time, dim]`, the state after it, and a trace. That is None unless the call is traced.
Mixed = tuple[Tensor, Any, Any]


class Call(NamedTuple):
    """What holds for every block of one forward pass. `mask` and `reset` are as in `NeuralMemory`."""

    mask: Tensor | None
    reset: Tensor | None
    traced: Traced
    backend: Backend


def remember(memory: nn.Module, x: Tensor, state: Any, prefix: Tensor | None, call: Call) -> Mixed:
    """Writes `x` to a memory layer, and reads it."""
    result = memory(x, state, call.mask, call.reset, prefix=prefix, return_trace=bool(call.traced))
    return result if call.traced else (result[0], result[1], None)


class Block(GradientCheckpointingLayer):
    """Maps `(x, state, embeddings, call)` to `Mixed`. Its first state is None."""

    has_trace: bool  # whether it has a memory that gives a `MemoryTrace`

    def add_feed_forward(self, dim: int, hidden_size: int) -> None:
        self.feed_forward_norm = RMSNorm(dim)
        self.up = nn.Linear(dim, 2 * hidden_size, bias=False)
        self.down = nn.Linear(hidden_size, dim, bias=False)

    def feed_forward(self, x: Tensor, backend: Backend) -> Tensor:
        return swiglu_network(self.feed_forward_norm, self.up, self.down, x, backend)
