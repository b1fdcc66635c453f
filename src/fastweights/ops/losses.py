"""The cross-entropy of many tokens, in a third of the memory that PyTorch's takes beside the logits."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastweights.ops.fusing import is_recorded, wrapper_misfit
from fastweights.ops.matrices import widened

_LOGITS_IN_CACHE = 2**17


def next_token_loss(
    logits: Tensor,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **_: Any,
) -> Tensor:
    """A transformers model's `loss_function`: `[batch, time, vocab_size]` and `[batch, time]` to the mean."""
    if shift_labels is None:
        shift_labels = F.pad(labels[..., 1:], (0, 1), value=ignore_index)
    targets = shift_labels.flatten().to(logits.device)
    count = (targets != ignore_index).sum() if num_items_in_batch is None else num_items_in_batch
    total = cross_entropies(logits.reshape(-1, vocab_size), targets, ignore_index).sum()
    return total / (count.to(total.device) if isinstance(count, Tensor) else count)


def cross_entropies(logits: Tensor, targets: Tensor, ignore_index: int = -100) -> Tensor:
    """`F.cross_entropy` without reduction, in float32 or wider: `[tokens, vocabulary]` to `[tokens]`.

    PyTorch's makes three more tensors of the logits' size, and on a CPU their fresh pages cost more than the
    arithmetic. This takes a few rows at a time, and makes only the gradient.
    """
    if torch.compiler.is_compiling() or not logits.is_cpu or torch.jit.is_tracing() or wrapper_misfit(logits):
        return _losses(logits, targets, ignore_index)
    if len(logits) <= _rows(logits) or targets.shape != logits.shape[:1]:
        return _losses(logits, targets, ignore_index)
    return _InSlices.apply(logits, targets, ignore_index)


def _losses(logits: Tensor, targets: Tensor, ignore_index: int) -> Tensor:
    return F.cross_entropy(widened(logits), targets, reduction="none", ignore_index=ignore_index)


def _rows(logits: Tensor) -> int:
    return torch.get_num_threads() * max(1, _LOGITS_IN_CACHE // logits.shape[1])


class _InSlices(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor, ignore_index: int) -> Tensor:
        ctx.save_for_backward(logits, targets)
        ctx.ignore_index, rows = ignore_index, _rows(logits)
        pairs = zip(logits.split(rows), targets.split(rows), strict=True)
        return torch.cat([_losses(*pair, ignore_index) for pair in pairs])

    @staticmethod
    def backward(ctx: Any, dlosses: Tensor) -> tuple[Tensor, None, None]:
        """The softmax, less 1 at the target."""
        logits, targets = ctx.saved_tensors
        if is_recorded(logits, dlosses):  # for a second derivative
            losses = _losses(logits, targets, ctx.ignore_index)
            return torch.autograd.grad(losses, logits, dlosses, create_graph=True)[0], None, None
        counted = (targets != ctx.ignore_index)[:, None]
        dlogits, columns = torch.empty_like(logits), (targets[:, None] * counted, dlosses[:, None] * counted)
        slices = (each.split(_rows(logits)) for each in (logits, dlogits, *columns))
        for x, dx, target, weight in zip(*slices, strict=True):
            dx.copy_(x.softmax(1, dlosses.dtype).mul_(weight).scatter_add_(1, target, -weight))
        return dlogits, None, None
