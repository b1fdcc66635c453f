"""What a memory layer returns beside its output: its state, and a trace of what it did."""

from dataclasses import dataclass

from torch import Tensor

from fastweights.ops.state import MemoryState, State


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
