"""Sequence layers with explicit state. They need torch alone."""

from fastweights.layers.attention import PersistentMemory, WindowAttention
from fastweights.layers.base import Level, writes_disabled
from fastweights.layers.continuum import ContinuumMemory, ContinuumTrace
from fastweights.layers.error_memory import ErrorMemory
from fastweights.layers.least_squares import LeastSquaresMemory
from fastweights.layers.memory_state import MemoryTrace
from fastweights.layers.neural_memory import NeuralMemory
from fastweights.layers.self_modifying import SelfModifyingMemory

__all__ = [
    "ContinuumMemory",
    "ContinuumTrace",
    "ErrorMemory",
    "LeastSquaresMemory",
    "Level",
    "MemoryTrace",
    "NeuralMemory",
    "PersistentMemory",
    "SelfModifyingMemory",
    "WindowAttention",
    "writes_disabled",
]
