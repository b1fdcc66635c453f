"""The terms of equations 86–93 that both backends share. Vectors are `[batch, time, heads, dim]`."""

from dataclasses import replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastweights.layers._gates import GateValues, write_strength
from fastweights.layers._norm import normalize
from fastweights.ops import MemoryState, memory_read
from fastweights.ops._backends import Backend
from fastweights.ops._network import NamedObjective

# A gate memory's own values are held below this.
GATE_BOUND = 4.0


class Inputs(NamedTuple):
    q: Tensor
    for_key: Tensor  # what M_k reads
    for_value: Tensor  # what M_v reads
    context: Tensor  # what M_η and M_α read


class Memories(NamedTuple):
    main: MemoryState
    key_value: MemoryState  # M_k in the first half of the heads, and M_v in the second
    gates: MemoryState  # M_η and M_α, as the two columns of a matrix


class Settings(NamedTuple):
    chunk_size: int
    projection_chunk_size: int
    objective: NamedObjective
    write: bool
    backend: Backend
    gate_bias: Tensor  # [heads, 2]
    key_value_share: Tensor  # of η, [2 × heads]
    gate_share: Tensor  # of η, [heads]


class Write(NamedTuple):
    """What one memory is given to learn."""

    k: Tensor
    value: Tensor
    lr: Tensor
    log_retention: Tensor


def generate(
    for_key: Tensor, for_value: Tensor, context: Tensor, memories: Memories, settings: Settings
) -> tuple[Tensor, Tensor, GateValues]:
    """Equation 86: keys, values and gates are read from memories."""
    k, v = normalize(_read_anchor(torch.cat([for_key, for_value], 2), memories.key_value)).chunk(2, 2)
    rate, forgetting = (_read_anchor(context, memories.gates) + settings.gate_bias).unbind(-1)
    strength = write_strength(rate) * settings.write
    return k, v, GateValues(rate, strength, strength, None, -strength * F.softplus(forgetting))


def projection_writes(
    k: Tensor, v: Tensor, gates: GateValues, memories: Memories, settings: Settings
) -> tuple[Write, Write]:
    """Equation 87 for the key and value memories, and for the gate memories."""
    assert gates.log_retention is not None
    keys, values, lr, log_retention = (torch.cat([x, x], 2) for x in (k, v, gates.lr, gates.log_retention))
    own = _target(keys, normalize(_read_anchor(values, memories.key_value)), memories.key_value, settings)
    own_gates = GATE_BOUND * torch.tanh(_read_anchor(v, memories.gates) / GATE_BOUND)
    own_gates = _target(k, own_gates, memories.gates, settings)
    return (
        Write(keys, own, lr * settings.key_value_share, log_retention),
        Write(k, own_gates, gates.lr * settings.gate_share, gates.log_retention),
    )


def main_value(k: Tensor, v: Tensor, main: MemoryState, settings: Settings) -> Tensor:
    """Equation 87 for the main memory. A value of unit length cannot feed its own growth."""
    return _target(k, normalize(_read_anchor(v, main)), main, settings)


def _target(k: Tensor, own_value: Tensor, memory: MemoryState, settings: Settings) -> Tensor:
    """The value under which the rule "delta" is equation 92, for the dot product, or 93.

    With h the last layer's input, both equations hold the term −η hᵀh W, which "delta" has too. 92 adds
    η hᵀv̂, so it is "delta" as it stands. 93 adds η hᵀ(v̂ − hW), with W from the chunk's start.
    """
    if settings.objective == "dot_product":
        return own_value
    residual = k if len(memory.anchor) > 1 else 0
    return own_value - (_read_anchor(k, memory) - residual)


def _read_anchor(x: Tensor, memory: MemoryState) -> Tensor:
    """M(x), as M stood at the end of the last chunk, in the state's precision."""
    return memory_read(x.to(memory.anchor[0].dtype), replace(memory, weights=memory.anchor))
