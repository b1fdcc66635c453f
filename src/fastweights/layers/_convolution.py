"""A causal depthwise convolution that streams."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from fastweights.layers._history import Lookback
from fastweights.ops._layout import zero_padding
from fastweights.ops._state import state_dtype


class CausalConvolution(nn.Module):
    """Mixes each channel with its last `size − 1` values. A size of 1 or less passes the input through."""

    def __init__(self, channels: int, size: int) -> None:
        super().__init__()
        self.channels, self.reach = channels, max(size - 1, 0)
        self.weight = nn.Parameter(torch.empty(size, channels)) if self.reach else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        if self.weight is not None:
            nn.init.normal_(self.weight, std=len(self.weight) ** -0.5)

    def forward(
        self, x: Tensor, history: Tensor | None, mask: Tensor | None, reset: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """`x` `[batch, time, channels]` and `history` `[batch, size − 1, channels]` give the same two."""
        batch, time, _ = x.shape
        if history is None:
            history = x.new_zeros(batch, self.reach, self.channels, dtype=state_dtype(x.dtype))
        if self.weight is None:
            return x, history
        # History is zero before its document's start, so all of it is safe to look at.
        lookback = Lookback(torch.full((batch,), self.reach, device=x.device), time, mask, reset)
        stream = torch.cat([history.to(x.dtype), lookback.compact(x)], 1)
        y = _Taps.apply(stream, self.weight.to(x.dtype), None if reset is None else lookback.ages)
        return lookback.restore(y), lookback.tail(stream, self.reach).to(history.dtype)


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
