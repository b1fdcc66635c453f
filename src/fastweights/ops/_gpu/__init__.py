"""Whether a call may run on the Triton kernels. Unlike the kernels, this imports without Triton."""

from fastweights.ops._gpu._fit import misfit
from fastweights.ops._gpu._trust import auto_takes

__all__ = ["auto_takes", "misfit"]
