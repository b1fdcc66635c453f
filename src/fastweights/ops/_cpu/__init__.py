"""The fused CPU backend, for depths 1 and 2. Numba compiles it for the processor at hand, on first use."""

from fastweights.ops._cpu._passes import Pass

__all__ = ["Pass"]
