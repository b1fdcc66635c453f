"""Handing tensors to a kernel in little time, for calls that do little else.

A decoded token meets hundreds of tensors. To make an array of each, and have Numba take it apart again, costs
several times as much as to pass its address.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

Array = np.ndarray

TYPES = {np.dtype("float32"): torch.float32, np.dtype("float64"): torch.float64}
_ORDINARY = Tensor, nn.Parameter


def array(x: Tensor) -> Array:
    """A C-contiguous array of `x`. It shares x's memory if that is contiguous."""
    return x.contiguous().numpy()


def address(x: Any, dtype: torch.dtype, shape: tuple[int, ...]) -> int:
    """Where `x` is, or 0 unless it is an ordinary, C-contiguous CPU tensor of this type and shape.

    A kernel opens it with `cpu.rows.matrix_at`. The caller must hold `x` until then.
    """
    if type(x) not in _ORDINARY or x.dtype is not dtype or x.shape != shape or not x.is_cpu:
        return 0
    try:
        return x.data_ptr() if x.is_contiguous() else 0
    except RuntimeError:  # It is sparse, for one.
        return 0
