"""A causal depthwise convolution that streams."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from fastweights.layers.base import Flags
from fastweights.layers.norm import EPSILON, normalize
from fastweights.ops import fusing
from fastweights.ops.backends import Backend
from fastweights.ops.layout import Lookback, zero_padding
from fastweights.ops.state import state_dtype


class CausalConvolution(nn.Module):
    """Mixes each channel with its last `size − 1` values. A size of 1 or less passes the input through."""

    def __init__(self, channels: int, size: int) -> None:
        super().__init__()
        self.channels, self.reach = channels, max(size - 1, 0)
        self.weight: Any = nn.Parameter(torch.empty(size, channels)) if self.reach else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        if self.weight is not None:
            nn.init.normal_(self.weight, std=len(self.weight) ** -0.5)

    def forward(self, x: Tensor, history: Tensor | None, mask: Flags, reset: Flags) -> tuple[Tensor, Tensor]:
        """`x` `[batch, time, channels]` and `history` `[batch, size − 1, channels]` give the same two."""
        batch, time, _ = x.shape
        history = self._empty_history(x) if history is None else history
        if self.weight is None:
            return x, history
        if time == 1 and mask is None and reset is None:  # A decoded token needs no bookkeeping.
            stream = torch.cat([history.to(x.dtype), x], 1)
            y = (stream * self.weight.flip(0).to(x.dtype)).sum(1, keepdim=True)
            return y, stream[:, 1:].to(history.dtype)
        # History is zero before its document's start, so all of it is safe to look at.
        lookback = Lookback(torch.full((batch,), self.reach, device=x.device), time, mask, reset)
        stream = torch.cat([history.to(x.dtype), lookback.compact(x)], 1)
        y = _Taps.apply(stream, self.weight.to(x.dtype), None if reset is None else lookback.ages)
        return lookback.restore(y), lookback.tail(stream, self.reach).to(history.dtype)

    def activated(
        self,
        x: Tensor,
        history: Tensor | None,
        mask: Flags,
        reset: Flags,
        backend: Backend,
        heads: tuple[int, int] | None = None,
    ) -> tuple[Tensor, Tensor]:
        """SiLU of `forward`'s result, and the history.

        `heads` is (parts, heads in each). With it, the result is `[batch, time, parts, heads, size]`, and
        each head has unit length.
        """
        parts, groups = (heads[0], heads[0] * heads[1]) if heads else (1, 1)
        weight, size = self.weight, self.channels // groups
        history = self._empty_history(x) if history is None else history
        fits = history.shape == (len(x), self.reach, x.shape[2]) and x.shape[2] == self.channels
        fuses = weight is not None and fits and fusing.may_fuse(backend, x, history, weight)
        if fuses and not fusing.has_hooks(self) and size % fusing.kernels("vectors").LANES == 0:
            dtype = state_dtype(x.dtype)
            inputs = (each.to(dtype).unflatten(-1, (groups, size)) for each in (x, history, weight[None]))
            y, tail = fusing.kernels("convolution").convolve(
                *inputs, mask, reset, parts, EPSILON if heads else None
            )
            y = y.movedim(0, 2) if heads else y.view(x.shape)
            return y.to(x.dtype), tail.flatten(2).to(history.dtype)
        y, history = self(x, history, mask, reset)
        y = F.silu(y)
        return normalize(y.unflatten(-1, (*heads, size))).to(y.dtype) if heads else y, history

    def _empty_history(self, x: Tensor) -> Tensor:
        return x.new_zeros(len(x), self.reach, self.channels, dtype=state_dtype(x.dtype))


class _Taps(torch.autograd.Function):
    """Σ_lag stream[t − lag] · weight[lag], over the lags that `ages` allows.

    `conv1d` cannot stop at a document's start, and its backward pass is four times slower on a CPU.
    """

    @staticmethod
    def forward(ctx: Any, stream: Tensor, weight: Tensor, ages: Tensor | None) -> Tensor:
        ctx.save_for_backward(stream, weight, ages)
        now, *earlier = _lagged(stream, len(weight))
        y = now * weight[0]
        for lag, x in enumerate(earlier, 1):
            y.addcmul_(_within_document(x, ages, lag), weight[lag])
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor, None]:
        stream, weight, ages = ctx.saved_tensors
        size = len(weight)
        dstream, dweight, scratch = torch.zeros_like(stream), torch.empty_like(weight), torch.empty_like(dy)
        for lag, (x, dx) in enumerate(zip(_lagged(stream, size), _lagged(dstream, size), strict=True)):
            allowed = _within_document(dy, ages, lag)
            dx.addcmul_(allowed, weight[lag])
            dweight[lag] = torch.mul(allowed, x, out=scratch).sum((0, 1))
        return dstream, dweight, None


def _lagged(stream: Tensor, size: int) -> list[Tensor]:
    return [stream[:, size - 1 - lag : stream.shape[1] - lag] for lag in range(size)]


def _within_document(x: Tensor, ages: Tensor | None, lag: int) -> Tensor:
    return zero_padding(x, None if ages is None else ages >= lag)
