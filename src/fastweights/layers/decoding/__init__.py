"""A decoded token on a CPU, without torch's dispatcher.

Decoding streams every weight through the processor's cache, which evicts torch's own code. Each operation
then costs many times its arithmetic. So a layer first offers its token to a function here, which runs it on
the kernels in `ops.cpu`, or returns None if they do not fit. The layers' own code is the reference.
This file says when a kernel may stand in, and hands tensors over.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules import module as all_modules

from fastweights.ops import fusing
from fastweights.ops.backends import Backend

Array = np.ndarray
TYPES = {np.dtype("float32"): torch.float32, np.dtype("float64"): torch.float64}
_FLOATS = tuple(TYPES.values())


def array(x: Tensor) -> Array:
    """A C-contiguous array of `x`. It shares x's memory if that is contiguous."""
    return x.contiguous().numpy()


def address(x: Any, dtype: torch.dtype, shape: tuple[int, ...]) -> int:
    """Where `x` is, or 0 unless it is an ordinary, C-contiguous CPU tensor of this type and shape.

    A token meets hundreds of tensors, and an address costs a fraction of an array. A kernel opens it with
    `array_at`, so the caller must hold `x` until then.
    """
    if type(x) not in fusing.ORDINARY or x.dtype is not dtype or x.shape != shape or not x.is_cpu:
        return 0
    try:
        return x.data_ptr() if x.is_contiguous() else 0
    except RuntimeError:  # It is sparse, for one.
        return 0


def can_fuse(backend: Backend, x: Tensor, *others: Tensor) -> bool:
    """Whether `x` is one token, and the kernels can take it and `others`. They have no backward pass."""
    if torch.is_grad_enabled() or torch.compiler.is_compiling() or x.shape[1] != 1:
        return False
    dtype = x.dtype
    for other in others:
        if other.dtype is not dtype:
            return False
    return dtype in _FLOATS and not torch.is_autocast_enabled("cpu") and fusing.may_fuse(backend, x, *others)


def is_plain(module: nn.Module, kind: type[nn.Module] | None = None) -> bool:
    """Whether calling `module` runs its class's `forward` and nothing else. That class must be `kind`."""
    return (kind is None or type(module) is kind) and not (
        module._forward_hooks
        or module._forward_pre_hooks
        or all_modules._global_forward_hooks
        or all_modules._global_forward_pre_hooks
        or "forward" in module.__dict__  # Accelerate's way of hooking
    )


def is_sharded(module: nn.Module) -> bool:
    """Whether FSDP manages `module`. It frees parameters by resizing them, which `array` would forbid."""
    return "_is_fsdp_managed_module" in module.__dict__


def parts(module: nn.Module) -> dict[str, Any]:
    """Its submodules by name. As attributes, each is found only after the usual lookup has raised."""
    return module._modules


def parameters(module: nn.Module, kind: type[nn.Module] | None = None) -> dict[str, Any]:
    """Its own parameters by name. There are none unless it `is_plain`, as a kernel would skip its call."""
    return module._parameters if is_plain(module, kind) else {}
