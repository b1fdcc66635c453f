"""TTT-Linear and TTT-MLP (arXiv 2407.04620): plain gradient descent on a normalised, residual network.

    M(x) = x + LN(f(x))                          f is xW + b, or an MLP four times as wide
    W_t = W_0 − τ_t Σ_{i ≤ t} θ_i ∇ℓ_i(W_0)      within a chunk, which starts from W_0
    τ_t = max(0, 1/t + a learned number)         for the chunk's t-th token

The paper's chunks are 16 tokens. docs/papers.md lists our departures from it.
"""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastweights.layers import NeuralMemory
from fastweights.ops import FastWeight, Rule, StepGates


class NormedResidual(nn.Module):
    """x + LN(f(x)). The paper's vectors have entries near 1 and ours have length 1, hence the two factors."""

    slow_weights = ("norm.weight", "norm.bias")

    def __init__(self, f: nn.Module, size: int) -> None:
        super().__init__()
        self.f, self.norm, self.scale = f, nn.LayerNorm(size, eps=1e-6), size**0.5
        for layer in f.modules():
            if isinstance(layer, nn.Linear):
                nn.init.normal_(layer.weight, std=0.02)
                if layer.bias is not None:
                    nn.init.zeros_(layer.bias)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.norm(self.f(x * self.scale)) / self.scale


def linear(size: int) -> nn.Module:
    return NormedResidual(nn.Linear(size, size), size)


def mlp(size: int) -> nn.Module:
    return NormedResidual(
        nn.Sequential(nn.Linear(size, 4 * size), nn.GELU("tanh"), nn.Linear(4 * size, size)), size
    )


class TTT(Rule):
    """The momentum's place holds the chunk's sum of θ∇ℓ."""

    uses_momentum = uses_decay = False
    place_gates = ("offset",)

    def max_lr(self, chunk_size: int) -> float:
        return 1.0  # τ makes the sum a mean.

    def step(self, w: FastWeight, gradient: Tensor, gates: StepGates) -> FastWeight:
        total = w.momentum + gates.lr * gradient
        tau = F.relu(1 / (gates.place + 1) + gates.extra["offset"])
        return w.replace(value=w.anchor - tau * total, momentum=total)

    def end_chunk(self, w: FastWeight) -> FastWeight:
        return w.replace(momentum=torch.zeros_like(w.momentum))


ttt_linear = partial(NeuralMemory, structure=linear, rule=TTT())
ttt_mlp = partial(NeuralMemory, structure=mlp, rule=TTT(), rate=0.1)  # the paper's base rate for the MLP
