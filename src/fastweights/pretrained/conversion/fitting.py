"""Training the memories: each block alone on the base's own activations, and then all on its predictions."""

import random
from collections.abc import Iterable, Iterator, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastweights.layers.head_memory import HeadInputs
from fastweights.ops.state import map_tensors
from fastweights.pretrained import sliding
from fastweights.pretrained.adapter.attention import FarAttention, HeadBranch, Seen
from fastweights.pretrained.conversion.blocks import Blocks

BLOCK_RATE, JOINT_RATE = 0.012, 0.003
_GATE_RATE, _GATE_STEPS, _GATE_BATCH = 0.004, 300, 2048
# `HeadMemory.align` and `fit_gates` get about this many queries from each of this many samples.
_ALIGNING_QUERIES, _ALIGNING_SAMPLES = 512, 24
# The share of the loss that weighs all directions of a head's output alike.
_EVEN_SHARE = 0.2


class Lessons:
    """What one block's branch learns from. The large parts wait on the CPU."""

    def __init__(self, window: int, keeps_pairs: bool = False) -> None:
        self.window, self.keeps_pairs = window, keeps_pairs
        self.scoring: sliding.Scoring  # the same for every sample
        self.inputs: list[HeadInputs] = []
        self.targets: list[Tensor] = []  # full attention's outputs
        self.far_pairs: list[tuple[Tensor, ...]] = []
        self.far_use: list[tuple[Tensor, ...]] = []

    def add(self, seen: Seen) -> None:
        """Takes a sample that went through the base's own attention."""
        q, window = seen.x.q, self.window
        self.scoring = seen.scoring._replace(window=window, own_window=None)
        places = sliding.Places(torch.zeros(1, dtype=torch.long), q.shape[1])
        near, state = sliding.attend(q, seen.pairs, None, places, self.scoring)
        # Nothing is written or read until the first token has left.
        q, leaving, output, share = (x[:, window + 1 :].cpu().contiguous() for x in near[:4])
        self.inputs.append(HeadInputs(q, leaving, output, share, state.sink.cpu()))
        self.targets.append(seen.x.output[:, window + 1 :].cpu().contiguous())
        if len(self.far_pairs) < _ALIGNING_SAMPLES:
            far = FarAttention(seen, window, _ALIGNING_QUERIES)
            self.far_pairs.append(tuple(x.cpu() for x in far.drawn_pairs()))
            if self.keeps_pairs:
                self.far_use.append(tuple(x.cpu() for x in far.use()))

    @torch.no_grad()
    def attend_to_kept(self, branch: HeadBranch) -> None:
        """Adds the kept pairs to the window's outputs, so that the memories learn only what is still lost."""
        # Without pairs, only the sink's share changes, and it can do so where it is.
        device = self.scoring.cos.device if branch.kept else "cpu"
        for index, x in enumerate(self.inputs):
            self.inputs[index] = _moved(branch.with_kept(_moved(x, device), self.scoring)[0], "cpu")


def _moved(x: HeadInputs, device: torch.device | str) -> HeadInputs:
    return map_tensors(lambda part: part.to(device), x)


def fit_gates(branch: HeadBranch, lessons: Lessons, worth: Tensor, seed: int) -> None:
    """Fits the gates of the branch's `KeptPairs`, by Poisson regression on the attention that pairs get.

    The attention is squared, as the memories can stand in for what is spread thin. A query head counts by its
    `worth` `[query heads]`.
    """
    if not branch.kept:
        return
    pairs, attention, even = (torch.cat(parts).float() for parts in zip(*lessons.far_use, strict=True))
    spread, generator = pairs.std(0).clamp(min=1e-6), torch.Generator().manual_seed(seed)
    pairs.sub_(pairs.mean(0)).div_(spread)
    for kept in branch.kept:
        use = (attention * worth.abs()).unflatten(1, (-1, kept.group)).sum(2)[:, kept.chosen.cpu()]
        use = F.normalize(use, p=1, dim=0, eps=1e-30) * even.sum()
        weight, bias = (torch.zeros(rows, use.shape[1], requires_grad=True) for rows in (len(spread), 1))
        optimizer = torch.optim.AdamW([weight, bias], weight_decay=0.3)
        for step in range(_GATE_STEPS):
            rows = torch.randint(len(pairs), (_GATE_BATCH,), generator=generator)
            logarithm = pairs[rows] @ weight + bias
            (even[rows, None] * logarithm.clamp(max=30).exp() - use[rows] * logarithm).mean().backward()
            nn.utils.clip_grad_norm_([weight, bias], 0.5)
            take_step(optimizer, _GATE_RATE, step, _GATE_STEPS)
        kept.gate.copy_(weight.detach() / spread[:, None])


def fit_block(branch: HeadBranch, lessons: Lessons, metric: Tensor, steps: int, seed: int) -> None:
    """Trains the memories of `branch` to give full attention's outputs.

    A miss counts by `metric` `[heads, size, size]`, so mostly in the directions that the predictions feel.
    """
    if not branch.memories:
        return
    branch.align([torch.cat(parts) for parts in zip(*lessons.far_pairs, strict=True)])
    device, size = next(branch.parameters()).device, metric.shape[-1]
    metric = metric / metric.diagonal(dim1=1, dim2=2).mean(1).clamp(min=1e-30)[:, None, None]
    metric = torch.lerp(metric, torch.eye(size), _EVEN_SHARE).to(device)
    optimizer = adam(branch.memories.parameters())
    for step, index in zip(range(steps), shuffled(len(lessons.targets), seed), strict=False):
        x = _moved(lessons.inputs[index], device)
        lost = lessons.targets[index].to(device) - x.output
        for memory in branch.memories:
            miss = memory(x, None)[0] - lost[:, :, memory.chosen]
            with torch.no_grad():  # Each head's loss is in units of its own values.
                own = metric[memory.chosen] / memory.value_scale.square().mean(1)[:, None, None]
                gradient = torch.einsum("bthi,hij->bthj", miss, own.to(miss.dtype) / miss.shape[1])
            miss.backward(gradient)
        take_step(optimizer, BLOCK_RATE, step, steps)


def pull_together(
    blocks: Blocks, branches: Mapping[int, HeadBranch], ids: Tensor, target: Tensor, window: int
) -> None:
    """Backpropagates the divergence from the base's predictions, into the branches that train.

    `target` is the base's last hidden states for `ids`.
    """
    first = min(number for number, branch in branches.items() if next(branch.parameters()).requires_grad)
    hidden = blocks.embed(ids)
    with torch.no_grad():
        for number in range(first):
            hidden = blocks.run(number, hidden, window, branches.get(number))
    blocks.pull_toward(blocks.run_from(first, hidden, window, branches), target, window)
    # Texts differ several times over in what they lose to the window. This gives all gradients one length.
    nn.utils.clip_grad_norm_(nn.ModuleList(branches.values()).parameters(), 1e-3)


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
