"""Sequence layers with explicit state. They need torch alone."""

from fastweights.layers._attention import PersistentMemory, WindowAttention
from fastweights.layers._memory import MemoryTrace, NeuralMemory, writes_disabled

__all__ = ["MemoryTrace", "NeuralMemory", "PersistentMemory", "WindowAttention", "writes_disabled"]
