"""The memory's network M, and the terms of its loss that every backend shares. Rows are vectors."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastweights.ops._state import Weights

Rule = Literal["minibatch", "delta"]
DecayTo = Literal["initial", "zero"]


@dataclass(frozen=True)
class Update:
    """The options of a scan that decide its result."""

    rule: Rule
    decay_to: DecayTo
    chunk_size: int

    @property
    def hidden_rate(self) -> float:
        """Hidden layers' rate, as a share of θ. They step from the anchor, so "delta" shares out one step."""
        return 1 / self.chunk_size if self.rule == "delta" else 1.0


class Tokens(NamedTuple):
    """A scan's inputs: `[batch, time, heads, dim]` vectors and `[batch, time, heads]` gates."""

    q: Tensor
    k: Tensor
    v: Tensor
    lr: Tensor
    log_momentum: Tensor
    log_retention: Tensor


class Start(NamedTuple):
    """A state as a backend gets it: each matrix is `[batch × heads, in, out]`."""

    weights: Weights
    momentum: Weights
    anchor: Weights
    initial: Weights


class End(NamedTuple):
    """The same after the last token. The anchor is that of the token's chunk, even if it is now full."""

    weights: Weights
    momentum: Weights
    anchor: Weights


def forward(x: Tensor, weights: Weights) -> Tensor:
    """M(x): xW at depth 1, and x + MLP(x) above it."""
    inputs, _ = layer_inputs(x, weights)
    y = inputs[-1] @ weights[-1]
    return y if len(weights) == 1 else x + y


def layer_inputs(x: Tensor, weights: Weights) -> tuple[list[Tensor], list[Tensor]]:
    """Every layer's input, and every hidden layer's output before SiLU."""
    inputs, preactivations = [x], []
    for w in weights[:-1]:
        preactivations.append(inputs[-1] @ w)
        inputs.append(F.silu(preactivations[-1]))
    return inputs, preactivations


def last_layer_target(k: Tensor, v: Tensor, depth: int) -> Tensor:
    """What the last layer must give for M(k) to be v."""
    return v if depth == 1 else v - k


def delta_scale(h: Tensor) -> Tensor:
    """max(1, ‖h‖²), `[..., 1]`: dividing by it stops a delta step from overshooting."""
    return F.threshold(torch.linalg.vecdot(h, h)[..., None], 1.0, 1.0)


def surprise(miss: Tensor) -> Tensor:
    """The loss ½‖M(k) − v‖², from M(k) − v. It is a report, so it has no gradient."""
    return miss.detach().square().sum(-1) / 2
