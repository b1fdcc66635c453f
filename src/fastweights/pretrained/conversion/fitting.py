"""Training the memories: each block alone on the base's own activations, and then all on its predictions."""

import random
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fastweights.layers.head_memory import HeadInputs
from fastweights.ops.state import map_tensors
from fastweights.pretrained import sliding
from fastweights.pretrained.adapter.attention import HeadBranch, Seen
from fastweights.pretrained.conversion.blocks import Blocks

BLOCK_RATE, JOINT_RATE = 0.012, 0.003
# `HeadMemory.align` gets about this many queries from each of this many samples.
_ALIGNING_QUERIES, _ALIGNING_SAMPLES = 512, 24
# The share of the loss that weighs all directions of a head's output alike.
_EVEN_SHARE = 0.2


class Lessons(NamedTuple):
    """What one block's memories learn from, on the CPU."""

    inputs: list[HeadInputs]
    targets: list[Tensor]  # full attention's outputs
    far_pairs: list[tuple[Tensor, ...]]

    def add(self, seen: Seen, window: int) -> None:
        """Takes a sample that went through the base's own attention."""
        places = sliding.Places.of_first(*seen.q.shape[:2])
        near = sliding.attend(seen.q, seen.pairs, None, places, seen.rotate, window=window, scale=seen.scale)
        # Nothing is written or read until the first token has left.
        parts = seen.q, near.leaving, near.output, near.sink_share, seen.attended.output
        q, leaving, output, share, target = (x[:, window + 1 :].cpu().contiguous() for x in parts)
        self.inputs.append(HeadInputs(q, leaving, output, share, None, None))
        self.targets.append(target)
        if len(self.far_pairs) < _ALIGNING_SAMPLES:
            self.far_pairs.append(tuple(x.cpu() for x in seen.far_pairs(window, _ALIGNING_QUERIES)))


def fit_block(branch: HeadBranch, lessons: Lessons, metric: Tensor, steps: int, seed: int) -> None:
    """Trains `branch` to give full attention's outputs.

    A miss counts by `metric` `[heads, size, size]`, so mostly in the directions that the predictions feel.
    """
    branch.align([torch.cat(parts) for parts in zip(*lessons.far_pairs, strict=True)])
    device, size = next(branch.parameters()).device, metric.shape[-1]
    metric = metric / metric.diagonal(dim1=1, dim2=2).mean(1).clamp(min=1e-30)[:, None, None]
    metric = torch.lerp(metric, torch.eye(size), _EVEN_SHARE).to(device)
    optimizer = adam(branch.parameters())
    for step, index in zip(range(steps), shuffled(len(lessons.targets), seed), strict=False):
        x = HeadInputs(*map_tensors(lambda part: part.to(device), tuple(lessons.inputs[index])))
        lost = lessons.targets[index].to(device) - x.output
        for memory in branch:
            miss = memory(x, None)[0] - lost[:, :, memory.chosen]
            with torch.no_grad():  # Each head's loss is in units of its own values.
                own = metric[memory.chosen] / memory.value_scale.square().mean(1)[:, None, None]
                gradient = torch.einsum("bthi,hij->bthj", miss, own.to(miss.dtype) / miss.shape[1])
            miss.backward(gradient)
        take_step(optimizer, BLOCK_RATE, step, steps)


def pull_together(
    blocks: Blocks, branches: Mapping[int, HeadBranch], ids: Tensor, target: Tensor, window: int
) -> float:
    """The gradients, for the branches that take them, toward the base's predictions. Returns the divergence.

    `target` is the base's last hidden states for `ids`.
    """
    first = min(number for number, branch in branches.items() if next(branch.parameters()).requires_grad)
    hidden = blocks.embed(ids)
    with torch.no_grad():
        for number in range(first):
            hidden = blocks.run(number, hidden, window, branches.get(number))
    divergence = blocks.pull_toward(blocks.run_from(first, hidden, window, branches), target, window)
    # Texts differ several times over in what they lose to the window. This gives all gradients one length.
    nn.utils.clip_grad_norm_(nn.ModuleList(branches.values()).parameters(), 1e-3)
    return divergence


def adam(parameters: Iterable[nn.Parameter]) -> torch.optim.Optimizer:
    return torch.optim.Adam([p for p in parameters if p.requires_grad], betas=(0.8, 0.95), eps=1e-12)


def shuffled(count: int, seed: int) -> Iterator[int]:
    """`range(count)` again and again, each time in a new order."""
    rng = random.Random(seed)
    while True:
        yield from rng.sample(range(count), count)


def take_step(optimizer: torch.optim.Optimizer, rate: float, step: int, steps: int) -> None:
    """The rate rises for five steps, and falls to zero over the last half."""
    optimizer.param_groups[0]["lr"] = rate * min((step + 1) / 5, 1, 2 * (1 - step / steps))
    optimizer.step()
    optimizer.zero_grad()
