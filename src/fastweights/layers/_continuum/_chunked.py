"""A continuum level a period at a time. Inside a period the weights stand still, so tokens go in parallel."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from fastweights.layers._continuum._period import LevelState, Schedule, next_restart, step
from fastweights.ops import _network as network
from fastweights.ops._layout import Blocks, known, take
from fastweights.ops._state import Weights, where_rows


def scan(
    x: Tensor,
    target: Tensor,
    lr: Tensor,
    state: LevelState,
    schedule: Schedule,
    mask: Tensor | None,
    reset: Tensor | None,
) -> tuple[Tensor, LevelState]:
    """Outputs and the last state. `x` and `target` are `[batch, time, dim]`, and `lr` `[batch, time, 1]`."""
    periods = Blocks.deal(state._position % schedule.period, x.shape[1], schedule.period, mask, reset)
    outputs = []
    for counts, (_, restarts, *tokens) in zip(
        periods.filled.sum(2).T, periods.each(x, target, lr), strict=True
    ):
        if restarts is not None:
            state = LevelState._starting_at(state._initial)._in_rows(restarts, state)
        y, state = _period(*tokens, counts=counts, state=state, schedule=schedule)
        outputs.append(y)
    return periods.gather(outputs), state


def _period(
    x: Tensor, target: Tensor, lr: Tensor, *, counts: Tensor, state: LevelState, schedule: Schedule
) -> tuple[Tensor, LevelState]:
    """At most one period of each row: its first `counts` `[batch]` slots are tokens, and the rest zeros."""
    # One pass serves both purposes, as the output that a token reads is the next token's prediction.
    stream = torch.cat([state._previous[:, None], x], 1)
    inputs, preactivations = network.layer_inputs(stream, state.weights)
    outputs = inputs[-1] @ state.weights[-1]
    position = (state._position + counts) % schedule.cycle
    state = replace(state, _previous=take(stream, counts[:, None])[:, 0], _position=position)
    if not schedule.write:
        return outputs[:, 1:], state

    # The last slot has no target yet. An error of zero there spares slicing the wide tensors.
    error = F.pad(lr * (outputs[:, :-1] - target), (0, 0, 0, 1))
    errors = *network.hidden_errors(error, preactivations, state.weights), error
    steps = zip(state._pending, inputs, errors, strict=True)
    pending = tuple(torch.baddbmm(total, h.mT, delta) for total, h, delta in steps)

    weights, restart = state.weights, state._restart
    due = (counts > 0) & (position % schedule.period == 0)
    if not known(~due.any()):
        weights = _where(due, step(weights, pending, state._initial, schedule.retention), weights)
        pending = _where(due, tuple(map(torch.zeros_like, pending)), pending)
    due = due & (position == 0)
    if schedule.transfer is not None and not known(~due.any()):
        restart = _where(due, next_restart(restart, weights, schedule.transfer), restart)
        weights = _where(due, restart, weights)
    return outputs[:, 1:], replace(state, weights=weights, _pending=pending, _restart=restart)


def _where(rows: Tensor, chosen: Weights, others: Weights) -> Weights:
    return chosen if known(rows.all()) else where_rows(rows, chosen, others)
