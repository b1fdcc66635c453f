"""How hard each token writes, how much momentum it keeps and how much it forgets."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastweights.layers.base import Flags
from fastweights.layers.convolution import CausalConvolution
from fastweights.layers.functional import project
from fastweights.layers.memory_state import MemoryTrace
from fastweights.ops.backends import Backend
from fastweights.ops.network import Tokens
from fastweights.ops.state import state_dtype

# Momentum η repeats a write 1 / (1 − η) times in all, so the rate is bounded by 1 − η. A later token may
# raise η, so the bound uses this ceiling. A ceiling of 0.9 diverges on some inputs.
MAX_MOMENTUM = 0.8
# The share of the sigmoid's range that maps to a strength of exactly zero.
DEAD_ZONE = 0.05
CLOSED_LOGIT = math.log(DEAD_ZONE / (1 - DEAD_ZONE))
# A self-modifying gate memory's own values are held below this.
GATE_BOUND = 4.0
FEATURES = 64
STRENGTH_BIAS, FORGETTING_BIAS = 0.0, -5.0


class GateValues(NamedTuple):
    """Each is `[batch, time, heads]`; None where the gate is switched off."""

    strength_logit: Tensor
    strength: Tensor
    lr: Tensor
    log_momentum: Tensor | None
    log_retention: Tensor | None
    extra: tuple[Tensor, ...] = ()  # a rule's own

    @staticmethod
    def of(
        logit: Tensor,
        strength: Tensor,
        max_lr: float,
        momentum: Tensor | None,
        forgetting: Tensor | None,
        extra: tuple[Tensor, ...] = (),
    ) -> "GateValues":
        """θ = s · max_lr, η = 0.8 σ(momentum) and log β = −s · softplus(forgetting), for the strength s."""
        log_momentum = None if momentum is None else F.logsigmoid(momentum) + math.log(MAX_MOMENTUM)
        log_retention = None if forgetting is None else -strength * F.softplus(forgetting)
        return GateValues(logit, strength, max_lr * strength, log_momentum, log_retention, extra)

    def closed(self) -> "GateValues":
        """Gates under which nothing is written, carried on or forgotten."""
        return GateValues(self.strength_logit, 0 * self.strength, 0 * self.lr, None, None, self.extra)

    def tokens(self, q: Tensor, k: Tensor, v: Tensor) -> Tokens:
        return Tokens.of(q, k, v, self.lr, self.log_momentum, self.log_retention)

    def trace(self, surprise: Tensor) -> MemoryTrace:
        off = torch.zeros_like(self.lr)
        momentum = off if self.log_momentum is None else self.log_momentum.exp()
        forgetting = off if self.log_retention is None else -self.log_retention.expm1()
        return MemoryTrace(surprise, self.strength, self.lr, momentum, forgetting, self.strength_logit)


def write_strength(logit: Tensor) -> Tensor:
    """max(0, σ(logit) − 0.05) / 0.95: from exactly 0 up to 1."""
    return F.relu(torch.sigmoid(logit) - DEAD_ZONE) / (1 - DEAD_ZONE)


class GateFeatures(nn.Module):
    """`size` features of the last `context` tokens, as a digit alone does not say if it is worth keeping."""

    def __init__(self, dim: int, size: int, context: int) -> None:
        super().__init__()
        self.features, self.convolution = nn.Linear(dim, size), CausalConvolution(size, context)

    def forward(
        self, x: Tensor, history: Tensor | None, mask: Flags, reset: Flags, backend: Backend = "auto"
    ) -> tuple[Any, Tensor]:
        """The features of `x` `[batch, time, dim]`, and the convolution's new history."""
        return self.convolution.activated(project(self.features, x, backend), history, mask, reset, backend)


class Gates(GateFeatures):
    """Gives `GateValues` in the features' place, bounded so that writes stay stable.

    The strength can be exactly zero. Such a token neither writes nor decays the memory, which is what lets a
    value outlast any amount of filler. `extra` names a rule's own gates, with their starting values.
    """

    def __init__(
        self,
        dim: int,
        heads: int,
        context: int,
        max_lr: float,
        momentum: bool,
        decay: bool,
        extra: Mapping[str, float] | None = None,
    ) -> None:
        super().__init__(dim, FEATURES, context)
        self.max_lr = max_lr * (1 - MAX_MOMENTUM if momentum else 1)
        self.strength = _Logit(heads, bias=STRENGTH_BIAS)
        self.momentum = _Logit(heads, bias=-2.0) if momentum else None
        self.forgetting = _Logit(heads, bias=FORGETTING_BIAS) if decay else None
        self.extra = nn.ModuleDict({name: _Logit(heads, x) for name, x in extra.items()}) if extra else None

    def forward(self, *inputs: Any) -> tuple[GateValues, Tensor]:
        features, history = super().forward(*inputs)
        logit = self.strength(features)
        momentum = None if self.momentum is None else self.momentum(features)
        forgetting = None if self.forgetting is None else self.forgetting(features)
        extra = () if self.extra is None else tuple([gate(features) for gate in self.extra.values()])
        return GateValues.of(logit, write_strength(logit), self.max_lr, momentum, forgetting, extra), history


class _Logit(nn.Module):
    """A linear map that starts near a chosen value, and whose result is never in half precision."""

    def __init__(self, heads: int, bias: float) -> None:
        super().__init__()
        self.initial_bias = bias
        self.weight = nn.Parameter(torch.empty(heads, FEATURES))
        self.bias = nn.Parameter(torch.empty(heads))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=0.5 * FEATURES**-0.5)
        nn.init.constant_(self.bias, self.initial_bias)

    def forward(self, features: Tensor) -> Tensor:
        return F.linear(features, self.weight).to(state_dtype(features.dtype)) + self.bias
