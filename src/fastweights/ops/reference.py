"""The memory token by token, as the equations state it. Every other backend is held to this one.

It is also the general path: it takes any structure and any objective.
"""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from fastweights.ops import network
from fastweights.ops.layout import zero_padding
from fastweights.ops.network import Tokens, Update
from fastweights.ops.state import MemoryState, Weights, where_rows


def scan(
    tokens: Tokens, state: MemoryState, update: Update, mask: Tensor | None, reset: Tensor | None
) -> tuple[Tensor, MemoryState, Tensor]:
    """Reads `[batch, time, heads, dim]`, the last state, and surprise `[batch, time, heads]`."""
    exact = Tokens(*(zero_padding(x, mask).to(state.weights[0].dtype) for x in tokens))
    with torch.autocast(tokens.q.device.type, enabled=False):
        y, state, surprise = _each_token(exact, state, update, mask, reset)
    return zero_padding(y, mask).to(tokens.q.dtype), state, zero_padding(surprise, mask)


def _each_token(
    tokens: Tokens, state: MemoryState, update: Update, mask: Tensor | None, reset: Tensor | None
) -> tuple[Tensor, MemoryState, Tensor]:
    reads, surprises = [], []
    for t in range(tokens.q.shape[1]):
        if reset is not None:
            state = choose_rows(reset[:, t], MemoryState.initial(state.initial_weights), state)
        q, k, v = (x[:, t, :, None, :] for x in tokens.vectors)
        lr, log_momentum, log_retention = (gate[:, t, :, None, None] for gate in tokens.gates)

        written, surprise = write(k, v, lr, log_momentum.exp(), log_retention.exp(), state, update)
        state = written if mask is None else choose_rows(mask[:, t], written, state)

        reads.append((update.structure or network.forward)(q, state.weights).squeeze(2))
        surprises.append(surprise)
    return torch.stack(reads, 1), state, torch.stack(surprises, 1)


def write(
    k: Tensor, v: Tensor, theta: Tensor, eta: Tensor, beta: Tensor, state: MemoryState, update: Update
) -> tuple[MemoryState, Tensor]:
    """Writes one pair, `[batch, heads, 1, dim]`, with gates `[batch, heads, 1, 1]`."""
    find_steps = _steps if update.structure is None else _steps_by_autograd
    steps, loss = find_steps(k, v, theta, state, update)

    weights, momentum = [], []
    for step, W, S, R in zip(steps, state.weights, state.momentum, state.initial_weights, strict=True):
        S = eta * S - step
        decayed = torch.lerp(R, W, beta) if update.decay_to == "initial" else beta * W
        weights.append(decayed + S)
        momentum.append(S)

    position = (state.position + 1) % update.chunk_size
    anchor = where_rows(position == 0, tuple(weights), state.anchor)
    state = MemoryState(tuple(weights), tuple(momentum), anchor, state.initial_weights, position)
    return state, loss.squeeze(2)


def _steps(k: Tensor, v: Tensor, theta: Tensor, state: MemoryState, update: Update) -> tuple[Weights, Tensor]:
    """θg for each layer, and the loss."""
    inputs, preactivations = network.layer_inputs(k, state.anchor)
    h, last = inputs[-1], (state.anchor if update.rule == "minibatch" else state.weights)[-1]
    prediction = h @ last if len(inputs) == 1 else k + h @ last
    error, loss = network.error_and_loss(update.objective, prediction, v)
    if update.rule == "delta":
        error = error / network.delta_scale(h)
    errors = *network.hidden_errors(error * update.hidden_rate, preactivations, state.anchor), error
    return tuple(x.mT * (theta * delta) for x, delta in zip(inputs, errors, strict=True)), loss


def _steps_by_autograd(
    k: Tensor, v: Tensor, theta: Tensor, state: MemoryState, update: Update
) -> tuple[Weights, Tensor]:
    """The same for any structure. It has no known last layer, so "delta" takes all of g at W_{t−1}."""
    assert update.structure is not None
    at = state.anchor if update.rule == "minibatch" else state.weights
    prediction, pull_back = torch.func.vjp(partial(update.structure, k), at)[:2]
    error, loss = network.error_and_loss(update.objective, prediction, v)
    return pull_back(theta * error)[0], loss


def choose_rows(rows: Tensor, chosen: MemoryState, others: MemoryState) -> MemoryState:
    """`chosen` in the rows flagged by `rows` `[batch]`, and `others` in the rest."""
    return replace(
        others,
        weights=where_rows(rows, chosen.weights, others.weights),
        momentum=where_rows(rows, chosen.momentum, others.momentum),
        anchor=where_rows(rows, chosen.anchor, others.anchor),
        position=torch.where(rows, chosen.position, others.position),
    )
