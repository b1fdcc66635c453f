"""The fused CPU backend, for depths 1 and 2. Numba compiles it for the processor at hand, on first use."""

from fastweights.ops._cpu import _self_modifying as self_modifying
from fastweights.ops._cpu import _step as step
from fastweights.ops._cpu._convolution import convolve
from fastweights.ops._cpu._passes import Pass
from fastweights.ops._cpu._vectors import LANES

__all__ = ["LANES", "Pass", "convolve", "self_modifying", "step"]
