"""ATLAS (arXiv 2505.23735): Muon on the Omega loss, which covers a sliding window of tokens.

    M(x) = x + W₁ gelu(W₂ φ(x))                   φ has x's monomials up to degree 2, with learned scales
    S = η S + ∇ Σ_window θ_i ½‖M(k_i) − v_i‖²
    W = R + β (W − R) − λ NewtonSchulz(S)         λ is a gate

We found neither the paper's full text nor official code. These equations follow other people's summaries,
which disagree on signs; ours descend. The paper steps at every token, and we once a chunk, as Newton–Schulz
at every token would cost many times the rest of the model. docs/papers.md lists our other departures.
"""

from functools import partial
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastweights.layers import NeuralMemory
from fastweights.ops import BlockRule, FastWeight, StepGates, newton_schulz


class Polynomial(nn.Module):
    slow_weights = ("scales",)

    def __init__(self, size: int) -> None:
        super().__init__()
        self.scales = nn.Parameter(torch.tensor([1.0, 1.0, 0.5]))  # 1 / degree!
        self.up = nn.Linear(1 + size + size * (size + 1) // 2, size, bias=False)
        self.down = nn.Linear(size, size, bias=False)
        nn.init.normal_(self.up.weight, std=0.5)
        nn.init.normal_(self.down.weight, std=0.1 * size**-0.5)

    def forward(self, x: Tensor) -> Tensor:
        # Each monomial is an entry of the outer product of (s₀, s₁, s₂x) and (1, x), and keeps only those two
        # vectors for the backward pass.
        z, degrees = F.pad(x, (1, 0), value=1.0), torch.arange(x.shape[-1] + 2, device=x.device).clamp(max=2)
        scaled = F.pad(x, (2, 0), value=1.0) * self.scales.index_select(-1, degrees)
        i, j = torch.triu_indices(z.shape[-1], z.shape[-1], device=x.device)
        outer = (scaled[..., :, None] @ z[..., None, :]).flatten(-2)
        features = outer.index_select(-1, (i + (j > 0)) * z.shape[-1] + j)
        return x + self.down(F.gelu(self.up(features)))


class OmegaMuon(BlockRule):
    extra_gates: ClassVar = {"step_size": -1.0}

    def window(self, chunk_size: int) -> int:
        return 2 * chunk_size

    def step(self, w: FastWeight, gradient: Tensor, gates: StepGates) -> FastWeight:
        S = gates.momentum * w.momentum + gradient
        change = torch.sigmoid(gates.extra["step_size"]) * newton_schulz(S)
        return w.replace(value=w.decayed(gates.retention) - change, momentum=S)


atlas = partial(NeuralMemory, structure=Polynomial, rule=OmegaMuon())
