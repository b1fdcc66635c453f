"""A continuum level token by token. The chunked form is held to this."""

from dataclasses import replace

import torch
from torch import Tensor

from fastweights.layers._continuum._period import LevelState, Schedule, add_steps, next_restart, step
from fastweights.ops import _network as network
from fastweights.ops._layout import zero_padding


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
    state, outputs = state._settled(), []
    for t in range(x.shape[1]):
        if reset is not None:
            state = LevelState._starting_at(state._initial)._in_rows(reset[:, t], state)
        (_, h), _ = network.layer_inputs(x[:, t, None], state.weights)
        outputs.append(h @ state.weights[-1])
        written = _write(x[:, t], target[:, t, None], lr[:, t, None], state, schedule)
        state = written if mask is None else written._in_rows(mask[:, t], state)
    return zero_padding(torch.cat(outputs, 1), mask), state


def _write(x: Tensor, target: Tensor, lr: Tensor, state: LevelState, schedule: Schedule) -> LevelState:
    previous, position = state._previous[:, None], (state._position + 1) % schedule.cycle
    state = replace(state, _previous=x, _position=position)
    if not schedule.write:
        return state

    state = replace(state, _pending=add_steps(state._pending, state.weights, previous, target, lr))
    weights = step(state.weights, state._pending, state._initial, schedule.retention)
    moved = replace(state, weights=weights, _pending=tuple(map(torch.zeros_like, weights)))
    state = moved._in_rows(position % schedule.period == 0, state)
    if schedule.transfer is not None:
        restart = next_restart(state._restart, state.weights, schedule.transfer)
        state = replace(state, weights=restart, _restart=restart)._in_rows(position == 0, state)
    return state
