"""A decoded token's small operations on a CPU, without torch's dispatcher.

Decoding streams every weight through the processor's cache, which evicts torch's own code. Each operation
then costs many times its arithmetic. The functions here take and return NumPy arrays, and run small kernels
instead. A function that is given a module uses a kernel only if the module is a plain one. Otherwise it calls
the module, so hooks, adapters, quantisation and offloading apply.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules import module as all_modules

from fastweights.layers.norm import EPSILON, RMSNorm
from fastweights.ops import fusing
from fastweights.ops.backends import Backend
from fastweights.ops.fusing import kernels

Array = np.ndarray

_TYPES = {np.dtype("float32"): torch.float32, np.dtype("float64"): torch.float64}
_NO_BIAS = {dtype: np.empty(0, kind) for kind, dtype in _TYPES.items()}
# With more rows, or with more weights and several threads, torch's matrix product is the faster.
_MOST_ROWS, _MOST_WEIGHTS = 4, 2**17


class Decoder(nn.Module):
    """A module that may have a path of its own for a decoded token on a CPU."""

    _backend: Backend = "auto"  # A model passes on its own, which may rule out the kernels.

    def _fuses(self, x: Tensor, *others: Tensor) -> bool:
        return can_fuse(self._backend, x, *others) and not is_sharded(self)

    def _normed(self, norm: nn.Module, x: Tensor) -> Tensor:
        """`norm(x)`, by the kernel if it fits."""
        return torch.from_numpy(normed(norm, array(x))) if self._fuses(x) else norm(x)


def can_fuse(backend: Backend, x: Tensor, *others: Tensor) -> bool:
    """Whether `x` is one token, and the kernels can take it and `others`. They have no backward pass."""
    if torch.compiler.is_compiling() or torch.is_grad_enabled() or x.shape[1] != 1:
        return False
    if backend not in ("auto", "cpu") or torch.is_autocast_enabled("cpu") or torch.jit.is_tracing():
        return False
    dtype = x.dtype
    for other in others:
        if other.dtype != dtype:
            return False
    return dtype in (torch.float32, torch.float64) and fusing.may_fuse(backend, x, *others)


def is_sharded(module: nn.Module) -> bool:
    """Whether FSDP manages `module`. It frees parameters by resizing them, which `array` would forbid."""
    return "_is_fsdp_managed_module" in module.__dict__


def parts(module: nn.Module) -> dict[str, Any]:
    """Its submodules by name. As attributes, each is found only after the usual lookup has raised."""
    return module._modules


def array(x: Tensor) -> Array:
    """A C-contiguous array of `x`. It shares x's memory if that is contiguous."""
    return x.contiguous().numpy()


def project(linear: nn.Module, x: Array) -> Array:
    """`linear(x)`."""
    width = x.shape[-1]
    if x.size <= _MOST_ROWS * width and is_plain(linear, nn.Linear):
        dtype = _TYPES[x.dtype]
        weight, bias = _parameter(linear, "weight", dtype), _parameter(linear, "bias", dtype)
        if (
            weight is not None
            and bias is not None
            and weight.shape[1:] == (width,)
            and bias.shape in ((0,), weight.shape[:1])
            and (weight.size <= _MOST_WEIGHTS or torch.get_num_threads() == 1)
        ):
            count = len(weight)
            y = np.empty((*x.shape[:-1], count), x.dtype)
            _kernel("project", dtype)(count, 0, y.reshape(-1, count), x.reshape(-1, width), weight, bias)
            return y
    return _call(linear, x)


def normed(norm: nn.Module, x: Array) -> Array:
    """`norm(x)`."""
    dtype = _TYPES[x.dtype]
    weight = _parameter(norm, "weight", dtype) if is_plain(norm, RMSNorm) else None
    if weight is None or weight.shape != x.shape[-1:]:
        return _call(norm, x)
    rows = x.reshape(-1, len(weight))
    y = np.empty(rows.shape, x.dtype)
    _kernel("rms_norm", dtype)(len(y), 0, y, rows, weight, EPSILON)
    return y.reshape(x.shape)


def swiglu(x: Array) -> Array:
    """SiLU of the first half of the last dimension, times the second."""
    rows = x.reshape(-1, x.shape[-1])
    y = np.empty((len(rows), rows.shape[1] // 2), x.dtype)
    _kernel("swiglu", _TYPES[x.dtype])(len(y), 0, y, rows)
    return y.reshape(*x.shape[:-1], y.shape[1])


def blend(start: Array, end: Array, logit: Array) -> Array:
    """`lerp(start, end, sigmoid(logit))`."""
    if not start.shape == end.shape == logit.shape:  # A hook may return anything that broadcasts.
        start, end, logit = (np.array(x, order="C") for x in np.broadcast_arrays(start, end, logit))
    shape = -1, start.shape[-1]
    y = np.empty(start.shape, start.dtype).reshape(shape)
    _kernel("blend", _TYPES[y.dtype])(
        len(y), 0, y, start.reshape(shape), end.reshape(shape), logit.reshape(shape)
    )
    return y.reshape(start.shape)


def is_plain(module: nn.Module, kind: type[nn.Module]) -> bool:
    """Whether calling `module` would run `kind.forward` and nothing else."""
    return type(module) is kind and not (
        module._forward_hooks
        or module._forward_pre_hooks
        or all_modules._global_forward_hooks
        or all_modules._global_forward_pre_hooks
        or "forward" in module.__dict__  # Accelerate's way of hooking
    )


def _parameter(module: nn.Module, name: str, dtype: torch.dtype) -> Array | None:
    """Its memory, or None unless that is laid out as the kernels need. A bias that is off is empty."""
    if name not in module._parameters:
        return None
    if (x := module._parameters[name]) is None:
        return _NO_BIAS[dtype]
    plain = type(x) is nn.Parameter and x.is_cpu and x.layout is torch.strided and x.is_contiguous()
    return x.numpy() if plain and x.dtype is dtype else None


def _call(module: nn.Module, x: Array) -> Array:
    return array(module(torch.from_numpy(x)).to(_TYPES[x.dtype]))


@cache
def _kernel(name: str, dtype: torch.dtype) -> Callable[..., None]:
    """`launch` for a kernel of `ops.cpu.rows`. Callers give a `work` of 0, to stay on one thread."""
    return partial(kernels("launch").launch, getattr(kernels("rows"), name), dtype)
