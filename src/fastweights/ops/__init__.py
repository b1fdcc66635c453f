"""The memory as a function: tensors and state in, tensors and state out."""

from fastweights.ops._scan import memory_read, memory_scan
from fastweights.ops._state import MemoryState

__all__ = ["MemoryState", "memory_read", "memory_scan"]
