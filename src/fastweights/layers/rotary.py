"""Rotary positions. The first half of a head's channels rotate, and the rest are the same everywhere."""

from collections.abc import Callable
from functools import lru_cache, wraps
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from fastweights.ops.state import state_dtype

_BASE = 10_000.0

T = TypeVar("T")


class Turns(NamedTuple):
    """A rotation for each position, `[..., head_dim]`: the weights of a channel and of its partner."""

    cos: Tensor
    sin: Tensor

    def __call__(self, x: Tensor) -> Tensor:
        size = x.shape[-1]
        a, b, still = x.split_with_sizes([size // 4, size // 4, size - size // 4 * 2], -1)
        return torch.cat([b, a, still], -1).mul_(self.sin).addcmul_(x, self.cos)


def table(make: Callable[..., T]) -> Callable[..., T]:
    """Turns `make(dtype, device, *sizes)` into `f(like, *sizes)`, which makes each result once.

    A buffer would go into checkpoints or be left undrawn by loading, and be rounded by a change of type.
    """

    @lru_cache(maxsize=64)
    def kept(*key: Any) -> T:
        with torch.inference_mode(False):  # Training may come to use what inference made.
            return make(*key)

    @wraps(make)
    def get(like: Tensor, *sizes: int) -> T:
        # A tracer's tensors must not outlive its trace.
        traced = torch.compiler.is_compiling() or type(like) is not Tensor
        return (make if traced else kept)(like.dtype, like.device, *sizes)

    return get


@table
def frequencies(dtype: torch.dtype, device: torch.device, size: int) -> Tensor:
    """`[size]`. The sign gives the two channels of a pair their opposite sines."""
    pairs = size // 4
    each = _BASE ** -(torch.arange(pairs, device=device, dtype=state_dtype(dtype)) / pairs)
    return torch.cat([-each, each, each.new_zeros(size - 2 * pairs)])


@table
def still_channels(dtype: torch.dtype, device: torch.device, size: int) -> Tensor:
    """`[size]`: 1 where a channel does not rotate. Persistent keys have no position, so keep only these."""
    return (torch.arange(size, device=device) >= size // 4 * 2).to(dtype)


def turns(like: Tensor, positions: Tensor, size: int) -> Turns:
    """For heads of `size`, in the type of `like`. `positions` is `[..., 1]`."""
    angles = positions * frequencies(like, size)
    return Turns(angles.cos().to(like.dtype), angles.sin().to(like.dtype))


def rotate(x: Tensor, positions: Tensor) -> Tensor:
    """`x` `[batch, time, heads, dim]` at `positions`, `[time]` or `[batch, time]`."""
    return turns(x, positions.view(*positions.shape, 1, 1), x.shape[-1])(x)
