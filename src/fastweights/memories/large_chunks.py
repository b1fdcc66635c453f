"""LaCT (arXiv 2505.23884): a SwiGLU memory that takes one Muon step after each large chunk.

    M(x) = W₁(silu(W₀x) ∘ W₂x)        ℓ = −M(k)·v
    S = mean(η) S − Σ θ_i ∇ℓ_i        W = W + NewtonSchulz(S), with each row scaled to its initial length

The paper's chunks are 2,048 tokens. docs/papers.md lists our departures from it.
"""

from functools import partial

import torch.nn.functional as F
from torch import Tensor, nn

from fastweights.layers import NeuralMemory
from fastweights.ops import BlockRule, FastWeight, StepGates, newton_schulz


class SwiGLU(nn.Module):
    def __init__(self, size: int) -> None:
        super().__init__()
        self.gate, self.up, self.down = (nn.Linear(size, size, bias=False) for _ in range(3))
        for weight in self.parameters():
            nn.init.normal_(weight, std=size**-0.5)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(F.silu(self.gate(x)) * self.up(x))


class NormalizedMuon(BlockRule):
    uses_decay = False

    def step(self, w: FastWeight, gradient: Tensor, gates: StepGates) -> FastWeight:
        S = gates.momentum * w.momentum - gradient
        rows = F.normalize(w.value + newton_schulz(S), dim=-1)
        return w.replace(value=rows * w.initial.norm(dim=-1, keepdim=True), momentum=S)


lact = partial(NeuralMemory, structure=SwiGLU, objective="dot_product", rule=NormalizedMuon())
