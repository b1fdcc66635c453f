"""How a model is trained through a sequence of tasks: plain fine-tuning, and ways to forget less."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor, nn
from torch.optim import Optimizer

from fastweights.common.checks import Amount, Size, check
from fastweights.lab.samples.probes import Samples
from fastweights.ops.losses import cross_entropies
from fastweights.optim import Dreams


@dataclass(frozen=True)
class Stage:
    """One task of a sequence, as a method meets it. The model and its optimizer last through all of them.

    Attributes:
        number: the task's place, from 0.
        rows: the samples in a batch.
        rng: seeded by the trial's seed and `number`.
        draw: gives that many of the task's training samples, as arrays of inputs and targets.
        predict: from a model and samples to the logits `[targets, choices]`, and the targets.
        train: takes the task's steps. It is given the loss, as a function of the step.
    """

    model: nn.Module
    optimizer: Optimizer
    number: int
    is_last: bool
    rows: int
    rng: Generator
    draw: Callable[[int], Samples]
    predict: Callable[[nn.Module, Samples], tuple[Tensor, Tensor]]
    train: Callable[[Callable[[int], Tensor]], None]

    def loss(self, samples: Samples) -> Tensor:
        return cross_entropies(*self.predict(self.model, samples)).mean()


class Method:
    """Plain fine-tuning. A subclass's keyword arguments are its settings, and a tuple of them is searched."""

    def learn(self, stage: Stage) -> None:
        stage.train(lambda step: self.loss(stage, step))

    def loss(self, stage: Stage, step: int) -> Tensor:
        return stage.loss(stage.draw(stage.rows))


@dataclass
class Replay(Method):
    """Keeps `keep` samples of each task. A later batch is as large, with `ratio` of those to a new one."""

    keep: int = 128
    ratio: Any = (0.25, 1, 4)
    _kept: list[Samples] = field(init=False, default_factory=list)

    def __post_init__(self) -> None:
        check(Size, keep=self.keep)
        check(Amount, ratio=self.ratio)

    def learn(self, stage: Stage) -> None:
        super().learn(stage)
        self._kept = [joined([*self._kept, stage.draw(self.keep)])]

    def loss(self, stage: Stage, step: int) -> Tensor:
        if not self._kept:
            return super().loss(stage, step)
        ((inputs, targets),) = self._kept
        old = stage.rng.integers(len(inputs), size=stage.rng.binomial(stage.rows, 1 - 1 / (1 + self.ratio)))
        return stage.loss(joined([stage.draw(stage.rows - len(old)), (inputs[old], targets[old])]))


@dataclass
class EWC(Method):
    """Elastic weight consolidation, which adds strength / 2 · Σ F (θ − θ*)² to the loss.

    θ* are the weights after the last task. F is the diagonal of the Fisher information of one target, summed
    over the tasks so far. Each task's is estimated from `samples` rows.
    """

    strength: Any = (100, 1000, 10_000)
    samples: int = 128
    _fisher: Tensor | float = field(init=False, default=0.0)
    _anchor: Tensor | None = field(init=False, default=None)

    def __post_init__(self) -> None:
        check(Amount, strength=self.strength)
        check(Size, samples=self.samples)

    def learn(self, stage: Stage) -> None:
        super().learn(stage)
        if not stage.is_last:
            self._fisher = self._fisher + fisher(stage, stage.draw(self.samples))
            self._anchor = _flat(stage.model.parameters()).detach()

    def loss(self, stage: Stage, step: int) -> Tensor:
        loss = super().loss(stage, step)
        if self._anchor is None:
            return loss
        moved = _flat(stage.model.parameters()) - self._anchor
        return loss + self.strength / 2 * torch.dot(self._fisher * moved, moved)


@dataclass
class Dreaming(Method):
    """Adds `strength` times the loss of `optim.Dreams`, from the model as the last task left it."""

    strength: Any = (0.3, 1, 3)
    _dreams: Dreams | None = field(init=False, default=None)

    def __post_init__(self) -> None:
        check(Amount, strength=self.strength)

    def learn(self, stage: Stage) -> None:
        if stage.number:
            length, seed = stage.draw(1)[0].shape[1], int(stage.rng.integers(2**32))
            self._dreams = Dreams(stage.model, length=length, rows=max(1, stage.rows // 4), seed=seed)
        super().learn(stage)

    def loss(self, stage: Stage, step: int) -> Tensor:
        loss = super().loss(stage, step)
        return loss if self._dreams is None else loss + self.strength * self._dreams.loss(stage.model, step)


def fisher(stage: Stage, samples: Samples) -> Tensor:
    """`[parameters]`: the mean over targets of (∇ log p)², for a target that is drawn from the model itself.

    Such targets' gradients are independent with mean 0, so those of a row can be summed before squaring.
    """
    parameters, count = list(stage.model.parameters()), 0
    total = torch.zeros_like(_flat(parameters))
    for inputs, targets in zip(*samples, strict=True):
        logits, _ = stage.predict(stage.model, (inputs[None], targets[None]))
        # The Gumbel trick. Unlike `multinomial`, it lets a model that has diverged go on to be scored so.
        drawn = (logits - torch.empty_like(logits).exponential_().log()).argmax(1)
        loss = cross_entropies(logits, drawn).sum()
        total += _flat(torch.autograd.grad(loss, parameters, materialize_grads=True)).square_()
        count += len(drawn)
    return total / count


def joined(parts: list[Samples]) -> Samples:
    inputs, targets = zip(*parts, strict=True)
    return np.concatenate(inputs), np.concatenate(targets)


def _flat(tensors: Any) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors])


JOINT = "joint"  # It trains as `Method` does, but on one task that holds them all.
METHODS = {"fine-tune": Method, "replay": Replay, "ewc": EWC, "dreams": Dreaming, JOINT: Method}
