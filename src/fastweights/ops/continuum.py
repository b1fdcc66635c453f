"""One level of a continuum memory, equations 70–72 of Nested Learning: its state, and its reference scan.

A level is an MLP. Its output for one token predicts the next token's target. It adds up the gradients of that
error, and takes one step on the sum each time that its period ends. `chunked/continuum.py` is the fast form.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from fastweights.ops import network
from fastweights.ops.layout import note_position, noted_position, zero_padding
from fastweights.ops.matrices import plus_product, product
from fastweights.ops.state import State, Weights, state_dtype, where_rows

# The largest change to a matrix in one period, as a root mean square over its columns' lengths.
MAX_CHANGE = 0.1


class Waiting(NamedTuple):
    """A decoded token that a level has read, and has yet to learn. Tensors are `[batch, 1, ...]`."""

    x: Tensor
    target: Tensor
    lr: Tensor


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
    # The tensors above do not count these tokens yet. A row whose period ended among them has learned
    # them up to there, and has a rate of zero for those.
    _waiting: tuple[Waiting, ...] = ()

    @staticmethod
    def _starting_at(weights: Weights) -> "LevelState":
        start = tuple(w.to(state_dtype(w.dtype)) for w in weights)
        batch, dim, _ = start[0].shape
        # A zero input has no gradient, so a document's first token writes nothing.
        previous, position = start[0].new_zeros(batch, dim), start[0].new_zeros(batch, dtype=torch.long)
        pending = tuple(w.new_zeros(()).expand_as(w) for w in start)
        return LevelState(start, pending, start, start, previous, position)

    def _with_waiting(self, token: Waiting) -> "LevelState":
        tensors = self.weights, self._pending, self._restart, self._initial, self._previous, self._position
        return LevelState(*tensors, (*self._waiting, token))

    def _settled(self) -> Self:
        """The same state, in its tensors alone."""
        if not self._waiting:
            return self
        # The tokens were read without gradient, whatever the mode is now.
        with torch.no_grad(), torch.autocast(self._previous.device.type, enabled=False):
            x, target, lr = (torch.cat(part, 1) for part in zip(*self._waiting, strict=True))
            previous = torch.cat([self._previous[:, None], x[:, :-1]], 1)
            pending = add_steps(self._pending, self.weights, previous, target, lr)
        last, position = self._waiting[-1].x[:, 0], self._position + len(self._waiting)
        if (start := noted_position(self._position)) is not None:
            note_position(position, start + len(self._waiting))
        return type(self)(self.weights, pending, self._restart, self._initial, last, position)

    def _map(self, function: Callable[[Tensor], Tensor]) -> Self:
        """Whatever copies, moves or stores a state sees the same tensors, however its tokens arrived."""
        return State._map(self._settled(), function)


class Schedule(NamedTuple):
    period: int
    cycle: int  # the next slower level's period, if this one is nested in it; otherwise `period`
    write: bool
    retention: Tensor  # the share of its change that a level keeps for one more period
    transfer: Tensor | None  # the share of a cycle's change that a nested level starts the next one with
    gated: bool = False  # whether a period that taught nothing also forgets nothing
    traced: bool = False  # whether a scan's outputs are `with_surprise`


def read(x: Tensor, weights: Weights) -> Tensor:
    multiply = torch.bmm if x.shape[1] == 1 else product  # A decoded token has no time for views.
    return multiply(F.silu(multiply(x, weights[0])), weights[1])


def with_surprise(y: Tensor, previous: Tensor, target: Tensor, weights: Weights) -> Tensor:
    """A period's outputs, with each token's loss as a last channel, so that scans need not know of it."""
    predictions = torch.cat([read(previous[:, None], weights), y[:, :-1]], 1)
    return torch.cat([y, network.surprise(predictions - target)[..., None]], -1)


def add_steps(pending: Weights, weights: Weights, previous: Tensor, target: Tensor, lr: Tensor) -> Weights:
    """`pending` plus the gradients of `lr` ½‖MLP(previous) − target‖², for tokens `[batch, time, ...]`."""
    up, down = weights
    z = product(previous, up)
    hidden, gate = F.silu(z), torch.sigmoid(z)
    error = lr * (product(hidden, down) - target)
    delta = product(error, down.mT) * (gate + hidden * (1 - gate))
    return plus_product(pending[0], previous.mT, delta), plus_product(pending[1], hidden.mT, error)


def step(
    weights: Weights, pending: Weights, initial: Weights, retention: Tensor, limit: float = MAX_CHANGE
) -> Weights:
    """Equation 71, with decay. The step is capped, so the weights stay bounded at any learned rate."""
    moved = []
    for W, total, R in zip(weights, pending, initial, strict=True):
        size = torch.linalg.vecdot(total.flatten(1), total.flatten(1))[:, None, None]
        scale = torch.rsqrt(1 + size / (limit**2 * W.shape[-1]))
        moved.append(torch.addcmul(torch.lerp(R, W, retention.to(W.dtype)), total, -scale))
    return tuple(moved)


def was_taught(pending: Weights) -> Tensor:
    """`[batch]`: whether any token of the period had a gradient."""
    total = pending[-1].detach()
    return (total.amax((1, 2)) != 0) | (total.amin((1, 2)) != 0)  # `any` takes four times as long.


def next_restart(restart: Weights, weights: Weights, transfer: Tensor) -> Weights:
    """Equation 72 to first order: the starting weights move toward where the cycle ended."""
    return tuple(torch.lerp(a, b, transfer.to(a.dtype)) for a, b in zip(restart, weights, strict=True))


# The reference, token by token.


def reference_scan(
    x: Tensor,
    target: Tensor,
    lr: Tensor,
    state: LevelState,
    schedule: Schedule,
    mask: Tensor | None,
    reset: Tensor | None,
) -> tuple[Tensor, LevelState]:
    """Outputs and the last state. `x` and `target` are `[batch, time, dim]`, and `lr` `[batch, time, 1]`."""
    state, outputs = state._settled(), []
    for t in range(x.shape[1]):
        if reset is not None:
            state = where_rows(reset[:, t], LevelState._starting_at(state._initial), state)
        y = read(x[:, t, None], state.weights)
        if schedule.traced:
            y = with_surprise(y, state._previous, target[:, t, None], state.weights)
        outputs.append(y)
        written = _write(x[:, t], target[:, t, None], lr[:, t, None], state, schedule)
        state = written if mask is None else where_rows(mask[:, t], written, state)
    return zero_padding(torch.cat(outputs, 1), mask), state


def _write(x: Tensor, target: Tensor, lr: Tensor, state: LevelState, schedule: Schedule) -> LevelState:
    previous, position = state._previous[:, None], (state._position + 1) % schedule.cycle
    state = replace(state, _previous=x, _position=position)
    if not schedule.write:
        return state

    state = replace(state, _pending=add_steps(state._pending, state.weights, previous, target, lr))
    weights = step(state.weights, state._pending, state._initial, schedule.retention)
    moved = replace(state, weights=weights, _pending=tuple(map(torch.zeros_like, weights)))
    steps = position % schedule.period == 0
    state = where_rows(steps & was_taught(state._pending) if schedule.gated else steps, moved, state)
    if schedule.transfer is not None:
        restart = next_restart(state._restart, state.weights, schedule.transfer)
        state = where_rows(position == 0, replace(state, weights=restart, _restart=restart), state)
    return state
