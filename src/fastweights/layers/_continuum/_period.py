"""One level of a continuum: its state, its gradient, and what happens when its period ends."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from fastweights.ops._state import State, Weights, state_dtype, where_rows

# The largest change to a matrix in one period, as a root mean square over its columns' lengths.
_MAX_CHANGE = 0.1


@dataclass(frozen=True, eq=False)
class LevelState(State):
    """One level of a continuum. Each tuple holds the MLP's two matrices, `[batch, in, out]`.

    Attributes:
        weights: as they stood at the end of the last period. Reads use these.
    """

    weights: Weights
    _pending: Weights  # the sum of the unfinished period's steps
    _restart: Weights  # where a nested level goes when the next slower one moves
    _initial: Weights
    _previous: Tensor  # [batch, dim]: the last input, which waits for its target
    _position: Tensor  # [batch]: tokens into the cycle

    @staticmethod
    def _starting_at(weights: Weights) -> "LevelState":
        start = tuple(w.to(state_dtype(w.dtype)) for w in weights)
        batch, dim, _ = start[0].shape
        # A zero input has no gradient, so a document's first token writes nothing.
        previous, position = start[0].new_zeros(batch, dim), start[0].new_zeros(batch, dtype=torch.long)
        return LevelState(start, tuple(map(torch.zeros_like, start)), start, start, previous, position)

    def _in_rows(self, rows: Tensor, others: "LevelState") -> "LevelState":
        """This state in `rows` `[batch]`, and `others` in the rest."""
        return LevelState(
            where_rows(rows, self.weights, others.weights),
            where_rows(rows, self._pending, others._pending),
            where_rows(rows, self._restart, others._restart),
            others._initial,
            *where_rows(rows, (self._previous, self._position), (others._previous, others._position)),
        )


class Schedule(NamedTuple):
    period: int
    cycle: int  # the next slower level's period, if this one is nested in it; otherwise `period`
    write: bool
    retention: Tensor  # the share of its change that a level keeps for one more period
    transfer: Tensor | None  # the share of a cycle's change that a nested level starts the next one with


def step(
    weights: Weights, pending: Weights, initial: Weights, retention: Tensor, limit: float = _MAX_CHANGE
) -> Weights:
    """Equation 71, with decay. The step is capped, so the weights stay bounded at any learned rate."""
    moved = []
    for W, total, R in zip(weights, pending, initial, strict=True):
        size = torch.linalg.vecdot(total.flatten(1), total.flatten(1))[:, None, None]
        scale = torch.rsqrt(1 + size / (limit**2 * W.shape[-1]))
        moved.append(torch.addcmul(torch.lerp(R, W, retention.to(W.dtype)), total, -scale))
    return tuple(moved)


def next_restart(restart: Weights, weights: Weights, transfer: Tensor) -> Weights:
    """Equation 72 to first order: the starting weights move toward where the cycle ended."""
    return tuple(torch.lerp(a, b, transfer.to(a.dtype)) for a, b in zip(restart, weights, strict=True))
