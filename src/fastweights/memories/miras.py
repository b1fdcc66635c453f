"""Moneta, Yaad and Memora (MIRAS, arXiv 2504.13173, equations 24 to 32): other losses, and other retention.

All three have M(x) = x + LN(W₁ gelu(W₂x)), four times as wide, and take gradients at the anchor. Below, e is
M(k) − v, scaled as the paper's vectors are: by the root of its size. docs/papers.md lists our departures.
"""

from functools import partial
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastweights.layers import NeuralMemory
from fastweights.memories.ttt import NormedResidual
from fastweights.ops import FastWeight, Rule, StepGates


def mlp(size: int) -> nn.Module:
    up, down = nn.Linear(size, 4 * size, bias=False), nn.Linear(4 * size, size, bias=False)
    return NormedResidual(nn.Sequential(up, nn.GELU(), down), size)


class Accumulating(Rule):
    """Keeps a second matrix, which takes W's decay and steps. A subclass makes W from it at a chunk's end."""

    uses_momentum = False

    def start(self, initial: Tensor) -> tuple[Tensor, ...]:
        return (initial,)

    def step(self, w: FastWeight, gradient: Tensor, gates: StepGates) -> FastWeight:
        step = gates.lr * gradient
        kept = w.decayed(gates.retention, w.state[0]) - step
        return w.replace(value=w.decayed(gates.retention) - step, state=(kept,))


class Moneta(Accumulating):
    """The loss ‖e‖₃³, with A = βA − θg at each token, and W = A / ‖A‖₄² at each chunk's end.

    Within a chunk, W takes A's steps. ‖A‖ is in units of the initial weights' norm, so that A can start as
    those weights.
    """

    def error(self, error: Tensor, gates: StepGates) -> Tensor:
        scale = error.shape[-1] ** 0.5
        e = scale * error
        return 3 * torch.tanh(100 * e) * (e.square() + 1e-6) / scale  # 3 sign(e) |e|², smoothed

    def end_chunk(self, w: FastWeight) -> FastWeight:
        (A,) = w.state
        now, first = (
            (x.square().square().sum((-2, -1), keepdim=True) + 1e-12).sqrt() for x in (A, w.initial)
        )
        return w.replace(value=A * (first / now))


class Yaad(Rule):
    """A Huber loss: the squared error while e is within a gate δ, and δ‖e‖₁ beyond it. W = βW − θg.

    δ is compared with e's root mean square, not its norm, so that an outlier never steps further for it.
    """

    uses_momentum = False
    extra_gates: ClassVar = {"threshold": 2.5}  # δ starts above the usual error, as a sign has no gradient.

    def error(self, error: Tensor, gates: StepGates) -> Tensor:
        delta = F.softplus(gates.extra["threshold"])
        within = error.norm(dim=-1, keepdim=True) <= delta  # This norm is e's root mean square.
        return torch.where(within, error, delta * error.sign() / error.shape[-1] ** 0.5)

    def step(self, w: FastWeight, gradient: Tensor, gates: StepGates) -> FastWeight:
        return w.replace(value=w.decayed(gates.retention) - gates.lr * gradient)


class Memora(Accumulating):
    """The squared error, with L = βL − θg at each token, and W = softmax(L) at each chunk's end.

    L is log W up to a constant, so the logarithm is never taken. Within a chunk, W takes L's steps. Weights
    that are all positive make a poor network, so a row of n is centred: W = c (n softmax(L / c) − 1). That is
    L to first order, and L starts as the initial weights.
    """

    def __init__(self, c: float = 0.1) -> None:
        self.c = c

    def end_chunk(self, w: FastWeight) -> FastWeight:
        (L,) = w.state
        return w.replace(value=self.c * (L.shape[-1] * torch.softmax(L / self.c, -1) - 1))


# A larger A means a smaller W, whose gradients through LN are larger. At a high rate, that feeds on itself.
moneta = partial(NeuralMemory, structure=mlp, rule=Moneta(), rate=0.03)
yaad = partial(NeuralMemory, structure=mlp, rule=Yaad())
memora = partial(NeuralMemory, structure=mlp, rule=Memora())
