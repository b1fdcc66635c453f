"""Looking back a few tokens, across calls, over padding and never past a document's start."""

import torch
from torch import Tensor

from fastweights.ops._layout import take, token_ages, zero_padding


class Lookback:
    """One call's real tokens moved to the front of each row, so that a distance is a difference of indices.

    Attributes:
        ages: `[batch, time]`, how far back each moved token may look.
        end_age: `[batch]`, the same for the token that comes next.
    """

    def __init__(self, age: Tensor, time: int, mask: Tensor | None, reset: Tensor | None) -> None:
        self._order = None if mask is None else mask.argsort(dim=1, descending=True, stable=True)
        self._counts = None if mask is None else mask.sum(1, keepdim=True)
        ages, self.end_age = token_ages(age, time, mask, reset)
        self.ages = self.compact(ages)

    def compact(self, x: Tensor) -> Tensor:
        """`[batch, time, ...]`, with padding moved to the end."""
        return x if self._order is None else take(x, self._order)

    def restore(self, x: Tensor) -> Tensor:
        """The inverse of `compact`."""
        return x if self._order is None else take(x, self._order.argsort(1))

    def tail(self, stream: Tensor, keep: int) -> Tensor:
        """The last `keep` real tokens of `stream` (history, then this call), zero before the document."""
        if not stream.shape[1]:
            return stream.new_zeros(len(stream), keep, *stream.shape[2:])
        time = self.ages.shape[1]
        end = stream.shape[1] - time + (time if self._counts is None else self._counts)
        back = torch.arange(keep, 0, -1, device=stream.device).expand(len(stream), -1)
        return zero_padding(take(stream, (end - back).clamp(min=0)), back <= self.end_age[:, None])
