"""Whether `backend="auto"` takes the kernels."""

import torch

from fastweights.ops._gpu._fit import misfit
from fastweights.ops._network import Tokens, Update
from fastweights.ops._state import MemoryState

# Set this once `benchmarks/gpu.py` has passed on a GPU. Until then, only `backend="triton"` runs a kernel.
_KERNELS_PROVEN = False


def auto_takes(tokens: Tokens, state: MemoryState, update: Update) -> bool:
    return _KERNELS_PROVEN and _is_hopper(tokens.q.device) and not misfit(tokens, state, update)


def _is_hopper(device: torch.device) -> bool:
    """The kernels are sized for its shared memory."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 9
