"""The memory as a function: tensors and state in, tensors and state out. And the rules that update it."""

from fastweights.ops.matrices import newton_schulz
from fastweights.ops.rules import BlockRule, Delta, FastWeight, Minibatch, Rule, StepGates
from fastweights.ops.scan import memory_read, memory_scan
from fastweights.ops.state import MemoryState

__all__ = [
    "BlockRule",
    "Delta",
    "FastWeight",
    "MemoryState",
    "Minibatch",
    "Rule",
    "StepGates",
    "memory_read",
    "memory_scan",
    "newton_schulz",
]
