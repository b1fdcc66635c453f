"""The small operations that layers and models are written in. Each picks its own kernel, if one fits.

A function that is given a module computes what calling that module would, so hooks, adapters, quantisation
and offloading apply. A `backend` other than "auto" or "cpu" rules the kernels out.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastweights.layers.convolution import CausalConvolution
from fastweights.layers.decoding import array, can_fuse, is_plain, rows
from fastweights.layers.norm import EPSILON, RMSNorm
from fastweights.ops import fusing
from fastweights.ops.backends import Backend
from fastweights.ops.matrices import product, suits_onednn

# 2 MB of float32, and enough tokens for a matrix product to be efficient.
_HIDDEN_IN_CACHE, _FEWEST_TOKENS = 2**19, 512
_FEWEST_NUMBERS = 2**15  # Below this, PyTorch is done before a kernel is set up.


class FollowsBackend(nn.Module):
    """A module without a `backend` of its own. A model gives it its `memory_backend`, for these functions."""

    _backend: Backend = "auto"


def project(linear: Any, x: Tensor, backend: Backend) -> Tensor:
    """`linear(x)`, for `x` `[batch, time, ...]`."""
    if can_fuse(backend, x):
        return torch.from_numpy(rows.project(linear, array(x)))
    if backend == "reference" or not (_is_unwatched(linear, nn.Linear) and suits_onednn(x, linear.weight.T)):
        return linear(x)
    y = product(x, linear.weight.T)
    return y if linear.bias is None else y + linear.bias


def normed(norm: Any, x: Tensor, backend: Backend) -> Tensor:
    """`norm(x)`, for `x` `[batch, time, ...]`."""
    if can_fuse(backend, x):
        return torch.from_numpy(rows.normed(norm, array(x)))
    fits = _is_unwatched(norm, RMSNorm) and (norm.weight.shape, norm.weight.dtype) == (x.shape[-1:], x.dtype)
    if fits and _has_many_rows(backend, x, norm.weight):
        return fusing.kernels("pointwise").RMSNorm.apply(x, norm.weight, EPSILON)
    return norm(x)


def convolved(
    convolution: CausalConvolution,
    x: Tensor,
    history: Tensor | None,
    mask: Tensor | None,
    reset: Tensor | None,
    backend: Backend,
    heads: int,
) -> tuple[Tensor, Tensor]:
    """`convolution.activated`, as `[batch, time, heads, size]` with heads of unit length, and the history."""
    one_token = mask is None and reset is None and can_fuse(backend, x)
    if one_token and (found := rows.convolve(convolution, x, history, heads)):
        return found
    y, history = convolution.activated(x, history, mask, reset, backend, (1, heads))
    return y.squeeze(2), history


def swiglu_network(norm: nn.Module, up: nn.Linear, down: nn.Module, x: Tensor, backend: Backend) -> Tensor:
    """`down(SiLU(a) b)`, where a and b are the halves of `up(norm(x))`. `x` is `[batch, time, dim]`."""
    if can_fuse(backend, x):
        hidden = rows.swiglu(rows.project(up, rows.normed(norm, array(x))))
        return torch.from_numpy(rows.project(down, hidden))

    def network(x: Tensor) -> Tensor:
        return project(down, _swiglu(project(up, normed(norm, x, backend), backend), backend), backend)

    if not _goes_in_slices(norm, up, down, x):
        return network(x)
    tokens = max(_HIDDEN_IN_CACHE // up.out_features, _FEWEST_TOKENS)
    return torch.cat([network(piece) for piece in x.flatten(0, 1)[None].split(tokens, 1)], 1).view(x.shape)


def _swiglu(x: Tensor, backend: Backend) -> Tensor:
    if _has_many_rows(backend, x, vectors=2):
        return fusing.kernels("pointwise").SwiGLU.apply(x)
    gate, value = x.chunk(2, -1)
    return F.silu(gate) * value


def _has_many_rows(backend: Backend, x: Tensor, *others: Tensor, vectors: int = 1) -> bool:
    """Whether `ops.cpu.pointwise` takes `x`, whose rows must divide into groups of this many `vectors`."""
    return (
        x.dtype == torch.float32
        and fusing.may_fuse(backend, x, *others)
        and x.numel() >= _FEWEST_NUMBERS
        and x.shape[-1] % (vectors * fusing.kernels("vectors").LANES) == 0
    )


def _is_unwatched(module: nn.Module, kind: type[nn.Module]) -> bool:
    """Whether nothing would notice if `module` were not called, on the way forward or back."""
    return not torch.compiler.is_compiling() and is_plain(module, kind) and not fusing.has_hooks(module)


def _goes_in_slices(norm: nn.Module, up: nn.Module, down: nn.Module, x: Tensor) -> bool:
    """Whether to take a few tokens at a time, so that the hidden layer stays in a CPU's cache.

    Autograd keeps all of that layer anyway, and a hook or an adapter should see one call.
    """
    if not x.is_cpu or torch.is_grad_enabled() or torch.compiler.is_compiling() or torch.jit.is_tracing():
        return False
    plain = is_plain(norm, RMSNorm) and is_plain(up, nn.Linear) and is_plain(down, nn.Linear)
    return plain and x.shape[0] * x.shape[1] > _FEWEST_TOKENS
