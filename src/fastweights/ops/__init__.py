"""The memory as a function: tensors and state in, tensors and state out."""

from fastweights.ops.scan import memory_read, memory_scan
from fastweights.ops.state import MemoryState

__all__ = ["MemoryState", "memory_read", "memory_scan"]
