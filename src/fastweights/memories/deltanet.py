"""Gated DeltaNet (arXiv 2412.06464): a matrix that decays, and then corrects its error on the key.

    W̃ = β W        W = W̃ − θ kᵀ(k W̃ − v)

The paper calls our β α, and our θ β. docs/papers.md lists our departures from it. This file shows how a rule
brings a fast path of its own.
"""

from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from fastweights.layers import NeuralMemory
from fastweights.ops import FastWeight, MemoryState, Rule, StepGates, memory_scan

# e⁻¹⁶ is float32's rounding error, and dividing by it cannot overflow.
_LEAST_LOG_RETENTION = -16.0


class GatedDelta(Rule):
    uses_momentum = False

    def max_lr(self, chunk_size: int) -> float:
        return 1.0

    def gradient_at(self, w: FastWeight, gates: StepGates) -> Tensor:
        return w.decayed(gates.retention)

    def step(self, w: FastWeight, gradient: Tensor, gates: StepGates) -> FastWeight:
        return w.replace(value=w.decayed(gates.retention) - gates.lr * gradient)

    def backends(self, depth: int, objective: str, decay_to: str) -> tuple[str, ...]:
        fits = (depth, objective, decay_to) == (1, "squared_error", "zero")
        return ("chunked", "cpu", "triton") if fits else ()

    def scan(
        self, q: Tensor, k: Tensor, v: Tensor, state: MemoryState, **options: Any
    ) -> tuple[Tensor, MemoryState, Tensor]:
        """θ(βkW − v) = θβ(kW − v/β), so the kernels of "delta" serve, with that rate and that value.

        "delta" divides its error by max(1, ‖k‖²), which the rate undoes.
        """
        log_retention = options["log_retention"].clamp(min=_LEAST_LOG_RETENTION)
        retention, length = log_retention.exp(), k.square().sum(-1)
        lr = options["lr"] * retention * length.where(length > 1, 1)
        options |= {"lr": lr, "log_retention": log_retention, "log_momentum": None}
        value = v / retention[..., None]
        y, after, surprise = memory_scan(q, k, value, state, rule="delta", return_surprise=True, **options)
        # "delta" leaves its last step in the momentum, which this rule does not have.
        return y, replace(after, momentum=state.momentum), surprise * retention.detach().square()


gated_deltanet = partial(NeuralMemory, depth=1, rule=GatedDelta(), decay_to="zero")
