"""Cross-entropy over a large vocabulary.

`F.cross_entropy` and its backward pass make three tensors as large as the logits. On a CPU the system maps
and clears each one anew, which can take a third of a training step. A few rows at a time stay in the cache.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from fastweights.ops.fusing import wrapper_misfit
from fastweights.ops.matrices import widened

_BLOCK_NUMBERS = 2**18


def cross_entropies(logits: Tensor, targets: Tensor) -> Tensor:
    """The loss in nats `[tokens]` on each of `targets` `[tokens]`, from `logits` `[tokens, vocabulary]`."""
    if logits.is_cpu and logits.numel() > 4 * _BLOCK_NUMBERS and not wrapper_misfit(logits):
        return _InBlocks.apply(logits, targets)
    return _at_once(logits, targets)


def _at_once(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(widened(logits), targets, reduction="none")


def _blocks(logits: Tensor, *others: Tensor) -> zip:
    rows = max(torch.get_num_threads(), _BLOCK_NUMBERS // logits.shape[1])  # A thread takes whole rows.
    return zip(*(x.split(rows) for x in (logits, *others)), strict=True)


class _InBlocks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor) -> Tensor:
        ctx.save_for_backward(logits, targets)
        return torch.cat([_at_once(*block) for block in _blocks(logits, targets)])

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dlosses: Tensor) -> tuple[Tensor, None]:
        """∂loss / ∂logits = softmax(logits) − one_hot(target)."""
        all_logits, all_targets = ctx.saved_tensors
        gradient = torch.empty_like(all_logits)
        for logits, targets, scale, out in _blocks(all_logits, all_targets, dlosses, gradient):
            chances = widened(logits).softmax(1)
            chances[torch.arange(len(targets)), targets] -= 1
            torch.mul(chances, scale[:, None], out=out)
        return gradient, None
