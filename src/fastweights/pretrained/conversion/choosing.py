"""Which heads need a memory or kept pairs, and how many.

Every head's output is moved part of the way from the window's to full attention's. The gradient of the
model's divergence from the base then says what each head's missing part is worth to the predictions. One
backward pass ranks all heads, and also shows which directions of a head's output the later blocks listen to.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from fastweights.layers.head_memory import HeadInputs
from fastweights.pretrained.adapter.attention import Seen
from fastweights.pretrained.conversion.blocks import Blocks

# How far each head is moved toward full attention, roughly where a trained memory brings it.
_PART_OF_THE_WAY = 0.3
# Each key size, in head sizes, with what it adds to the one before for each row that it costs.
_KEY_SIZES = {1: 20.0, 4: 4.0, 16: 1.0}
# The same for the number of kept pairs, in windows.
_CAPACITIES = {4: 1.0, 8: 0.4}
# With kept pairs: their part of the budget, the memories' part, and how much of a head's worth they leave.
_PAIRS_PART, _ROWS_PART, _LEFT_BY_PAIRS = 0.72, 0.4, 0.3


class Needs(NamedTuple):
    """What the heads lose to the window. Those of several samples may be added."""

    worth: Tensor  # `[blocks, heads]`: how much nearer the base's predictions each head's lost part brings us
    metric: Tensor  # `[blocks, heads, size, size]`: Σ gᵀg, over the gradients g of the head's output


class _Blend(nn.Module):
    """Stands in for a block's memories, and knows the answer."""

    def __init__(self, full: Tensor, device: torch.device) -> None:
        super().__init__()
        self.full, self.metric = full, torch.zeros(())
        self.part = nn.Parameter(torch.full((full.shape[2], 1), _PART_OF_THE_WAY, device=device))

    def forward(self, x: HeadInputs, *_: object) -> tuple[Tensor, tuple[()], None]:
        output = x.output + self.part * (self.full.to(x.output.device) - x.output)
        if output.requires_grad:
            output.register_hook(self._record)
        return output.to(x.output.dtype), (), None

    def _record(self, gradient: Tensor) -> None:
        self.metric = torch.einsum("bthi,bthj->hij", gradient, gradient).cpu()


def measure_needs(blocks: Blocks, ids: Tensor, window: int) -> Needs:
    """On one sample, `[time]`. Its worths' sizes add up to 1, so that each sample counts alike."""
    blends: dict[int, _Blend] = {}

    def observe(seen: Seen) -> None:
        blends[seen.block] = _Blend(seen.x.output.cpu(), blocks.device)

    target = first = blocks.embed(ids)
    for number in range(len(blocks)):
        target = blocks.run_base(number, target, observe)
    blocks.pull_toward(blocks.run_from(0, first, window, blends), target, window)
    worth = -torch.stack([blend.part.grad[:, 0].cpu() for blend in blends.values()])  # type: ignore[index]
    total = worth.abs().sum().clamp(min=1e-30)
    return Needs(worth / total, torch.stack([blend.metric for blend in blends.values()]) / total)


def choose_sizes(
    worth: Tensor, window: int, shape: tuple[int, int, int], may_grow: bool, keeps_pairs: bool
) -> tuple[dict[int, list[int]], dict[int, list[int]]]:
    """By block: each query head's key size, and the pairs that each key head keeps.

    Together they take about the bytes of a window in 16 bits, where a pair costs as much as a memory's row.
    Unless a key `may_grow`, it has the head's size.
    """
    _, key_heads, size = shape
    # A head whose worth is negative holds others back, and needs its memory as much as they do.
    worth, rows = worth.abs().unflatten(1, (key_heads, -1)), window * key_heads * len(worth)
    capacities = {}
    if keeps_pairs:
        sizes = {factor * window: gain for factor, gain in _CAPACITIES.items()}
        capacities, rows = _shared_out(worth.sum(2), sizes, _PAIRS_PART * rows), round(_ROWS_PART * rows)
    for block, own in capacities.items():
        worth[block, torch.tensor(own) > 0] *= _LEFT_BY_PAIRS
    sizes = {factor * size: gain for factor, gain in _KEY_SIZES.items() if may_grow or factor == 1}
    return _shared_out(worth.flatten(1), sizes, rows), capacities


def _shared_out(worth: Tensor, sizes: dict[int, float], budget: float) -> dict[int, list[int]]:
    """Spends `budget` on `sizes`, best value first. Gives the heads' sizes of each block that gets any."""
    offers = [
        (-value * gain, block, head, size)
        for block, values in enumerate(worth.tolist())
        for head, value in enumerate(values)
        for size, gain in sizes.items()
        if value
    ]
    chosen: dict[int, list[int]] = {}
    for _, block, head, size in sorted(offers):
        own = chosen.get(block, [0] * worth.shape[1])
        if (cost := size - own[head]) > budget and chosen:
            break
        own[head], chosen[block], budget = size, own, budget - cost
    return chosen
