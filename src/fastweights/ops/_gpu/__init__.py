"""Whether a call may run on the Triton kernels. Unlike the kernels, this imports without Triton.

`_fit` says which calls they can take, and `_trust` whether "auto" gives them those. That rests on a
`_verdict`, for which `_child` runs `_check` in a process of its own.
"""

from fastweights.ops._gpu._fit import misfit
from fastweights.ops._gpu._trust import auto_takes

__all__ = ["auto_takes", "misfit"]
