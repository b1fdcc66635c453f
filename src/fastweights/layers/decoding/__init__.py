"""A decoded token on a CPU, without torch's dispatcher.

Decoding streams every weight through the processor's cache, which evicts torch's own code. Each operation
then costs many times its arithmetic. So a layer first offers its token to a function here, which runs it on
the kernels in `ops.cpu`, or returns None if they do not fit. The layers' own code is the reference.

    rows                the small operations, behind `layers.functional`
    attention           `WindowAttention`
    memory              `NeuralMemory` and `SelfModifyingMemory`
    continuum           `ContinuumMemory`

This file says when a kernel may stand in.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as all_modules

from fastweights.ops import fusing
from fastweights.ops.arrays import array
from fastweights.ops.backends import Backend

__all__ = ["array", "can_fuse", "is_ordinary", "is_plain", "is_sharded", "parameters", "parts"]

_TYPES = torch.float32, torch.float64


def can_fuse(backend: Backend, x: Tensor, *others: Tensor) -> bool:
    """Whether `x` is one token, and the kernels can take it and `others`. They have no backward pass."""
    if torch.is_grad_enabled() or torch.compiler.is_compiling() or x.shape[1] != 1:
        return False
    dtype = x.dtype
    for other in others:
        if other.dtype is not dtype:
            return False
    return dtype in _TYPES and not torch.is_autocast_enabled("cpu") and fusing.may_fuse(backend, x, *others)


def is_ordinary(mask: Tensor | None, reset: Tensor | None) -> bool:
    """Whether every row's token is real, and starts no document."""
    return (mask is None or bool(mask.all())) and (reset is None or not reset.any())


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
