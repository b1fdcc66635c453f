"""What every backend shares: a scan's inputs and options, the memory's network M, and the terms of its loss.

Vectors are rows, so a layer computes `x @ W`.
"""

from collections.abc import Callable, Sequence, Sized
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastweights.ops.rules import DecayTo, Delta, Minibatch, Rule
from fastweights.ops.state import MemoryState, Weights
from fastweights.ops.structure import MLP, Structure

NamedObjective = Literal["squared_error", "dot_product"]
# From M(k) and v, both `[..., dim]`, to each pair's loss `[...]`.
Objective = NamedObjective | Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Update:
    """The options of a scan that decide its result."""

    rule: Rule
    decay_to: DecayTo
    chunk_size: int
    objective: Objective = "squared_error"
    structure: Structure | None = None  # None is the built-in network
    reads: bool = True  # False lets a backend return zeros for the reads and the surprise
    one_chunk: bool = False  # promises that no row goes past the end of its unfinished chunk
    layered: bool = False  # lets `Structure.run` take the place of `apply`, which is slower

    @property
    def is_built_in(self) -> bool:
        """Whether every part is one that the kernels know."""
        return self.structure is None and not callable(self.objective) and self.has_built_in_rule

    @property
    def has_built_in_rule(self) -> bool:
        return type(self.rule) in (Delta, Minibatch)

    @property
    def is_delta(self) -> bool:
        """Whether the built-in network's last layer takes its error at its current weights."""
        return isinstance(self.rule, Delta)

    def network(self, weights: Sized) -> Structure:
        """The user's structure, or else the built-in network with a layer for each of `weights`."""
        return self.structure or MLP(len(weights))

    @property
    def hidden_rate(self) -> float:
        """The factor on θ in hidden layers.

        Their gradients are all taken at the anchor, so a chunk of equal keys would take `chunk_size` steps
        in one direction. "delta" scales them to add up to one.
        """
        return 1 / self.chunk_size if self.is_delta else 1.0


class Tokens(NamedTuple):
    """A scan's inputs: `[batch, time, heads, dim]` vectors and `[batch, time, heads]` gates."""

    q: Tensor
    k: Tensor
    v: Tensor
    lr: Tensor
    log_momentum: Tensor
    log_retention: Tensor

    @property
    def vectors(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.q, self.k, self.v

    @property
    def gates(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.lr, self.log_momentum, self.log_retention

    @staticmethod
    def of(
        q: Tensor, k: Tensor, v: Tensor, lr: Tensor, log_momentum: Tensor | None, log_retention: Tensor | None
    ) -> "Tokens":
        """None is no momentum, or no decay."""
        log_momentum = torch.full_like(lr, -torch.inf) if log_momentum is None else log_momentum
        log_retention = torch.zeros_like(lr) if log_retention is None else log_retention
        return Tokens(q, k, v, lr, log_momentum, log_retention)


class Call(NamedTuple):
    """What every backend's scan takes. It has `checked_flags`, and a state that is wide enough."""

    tokens: Tokens
    state: MemoryState
    update: Update
    mask: Tensor | None = None
    reset: Tensor | None = None
    extra: Sequence[Tensor] = ()  # the rule's own gates

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        """q, k, v and then every gate."""
        return *self.tokens, *self.extra

    def with_inputs(self, inputs: Sequence[Tensor]) -> "Call":
        count = len(Tokens._fields)
        return Call(Tokens(*inputs[:count]), self.state, self.update, self.mask, self.reset, inputs[count:])


# The reads `[batch, time, heads, dim]`, the last state, and the surprise `[batch, time, heads]`.
Scanned = tuple[Tensor, MemoryState, Tensor]
Scan = Callable[[Call], Scanned]


class Start(NamedTuple):
    """The matrices of the state that a scan starts from, or their gradients. Each field has one a layer."""

    weights: Weights
    momentum: Weights
    anchor: Weights
    initial: Weights

    @staticmethod
    def of(state: MemoryState) -> "Start":
        return Start(state.weights, state.momentum, state.anchor, state.initial_weights)

    @staticmethod
    def from_flat(tensors: Sequence[Tensor]) -> "Start":
        return Start(*_equal_groups(tensors, len(Start._fields)))


class End(NamedTuple):
    """The matrices that a scan changes, after its last token.

    Inside a backend, the anchor is that of the last token's chunk, even if that chunk is now full.
    """

    weights: Weights
    momentum: Weights
    anchor: Weights

    @staticmethod
    def from_flat(tensors: Sequence[Tensor]) -> "End":
        return End(*_equal_groups(tensors, len(End._fields)))


# Autograd functions and custom operations take only flat lists of tensors.


def flat(matrices: Start | End) -> list[Tensor]:
    return [w for group in matrices for w in group]


def flatten_inputs(tokens: Tokens, state: MemoryState) -> list[Tensor]:
    return [*tokens, *flat(Start.of(state))]


def unflatten_inputs(inputs: Sequence[Tensor]) -> tuple[Tokens, Start]:
    count = len(Tokens._fields)
    return Tokens(*inputs[:count]), Start.from_flat(inputs[count:])


def _equal_groups(tensors: Sequence[Tensor], count: int) -> list[Weights]:
    size = len(tensors) // count
    return [tuple(tensors[i : i + size]) for i in range(0, len(tensors), size)]


def layer_inputs(x: Tensor, weights: Weights) -> tuple[list[Tensor], list[Tensor]]:
    """Every layer's input, and every hidden layer's output before SiLU."""
    inputs, preactivations = [x], []
    for w in weights[:-1]:
        preactivations.append(inputs[-1] @ w)
        inputs.append(F.silu(preactivations[-1]))
    return inputs, preactivations


def hidden_errors(error: Tensor, preactivations: list[Tensor], weights: Weights) -> list[Tensor]:
    """The error δ at each hidden layer's output, from the last layer's. A gradient is then xᵀδ."""
    errors: list[Tensor] = []
    for z, W in zip(reversed(preactivations), reversed(weights[1:]), strict=True):
        sigmoid = torch.sigmoid(z)
        error = (error @ W.mT) * sigmoid * (1 + z * (1 - sigmoid))
        errors.insert(0, error)
    return errors


def delta_scale(h: Tensor) -> Tensor:
    """max(1, ‖h‖²), `[..., 1]`: dividing by it stops a delta step from overshooting."""
    return F.threshold(torch.linalg.vecdot(h, h)[..., None], 1.0, 1.0)


def surprise(miss: Tensor) -> Tensor:
    """The loss ½‖M(k) − v‖², from M(k) − v. It is a report, so it has no gradient."""
    return miss.detach().square().sum(-1) / 2
