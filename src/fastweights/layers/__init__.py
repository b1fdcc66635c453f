"""Sequence layers with explicit state. They need torch alone."""

from fastweights.layers._attention import PersistentMemory, WindowAttention
from fastweights.layers._continuum import ContinuumMemory
from fastweights.layers._learner import writes_disabled
from fastweights.layers._level import Level
from fastweights.layers._memory import NeuralMemory
from fastweights.layers._memory_layer import MemoryTrace
from fastweights.layers._self_modifying import SelfModifyingMemory

__all__ = [
    "ContinuumMemory",
    "Level",
    "MemoryTrace",
    "NeuralMemory",
    "PersistentMemory",
    "SelfModifyingMemory",
    "WindowAttention",
    "writes_disabled",
]
