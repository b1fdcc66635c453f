"""The memory token by token, as the equations state it. Every other backend is held to this one."""

from dataclasses import replace

import torch
from torch import Tensor

from fastweights.ops import _network as network
from fastweights.ops._layout import zero_padding
from fastweights.ops._network import Tokens, Update
from fastweights.ops._state import MemoryState, where_rows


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
            state = _choose(reset[:, t], MemoryState.initial(state.initial_weights), state)
        q, k, v = (x[:, t, :, None, :] for x in tokens[:3])
        lr, log_momentum, log_retention = (gate[:, t, :, None, None] for gate in tokens[3:])

        written, surprise = write(k, v, lr, log_momentum.exp(), log_retention.exp(), state, update)
        state = written if mask is None else _choose(mask[:, t], written, state)

        reads.append(network.forward(q, state.weights).squeeze(2))
        surprises.append(surprise)
    return torch.stack(reads, 1), state, torch.stack(surprises, 1)


def write(
    k: Tensor, v: Tensor, theta: Tensor, eta: Tensor, beta: Tensor, state: MemoryState, update: Update
) -> tuple[MemoryState, Tensor]:
    """Writes one pair, `[batch, heads, 1, dim]`, with gates `[batch, heads, 1, 1]`."""
    inputs, preactivations = network.layer_inputs(k, state.anchor)
    h, target = inputs[-1], network.last_layer_target(k, v, len(inputs))
    if update.rule == "minibatch":
        miss = error = h @ state.anchor[-1] - target
    else:
        miss = h @ state.weights[-1] - target
        error = miss / network.delta_scale(h)

    # A layer's gradient is xᵀδ: its input, and the error at its output.
    errors, delta = [error], error * update.hidden_rate
    for z, W in zip(reversed(preactivations), reversed(state.anchor[1:]), strict=True):
        sigmoid = torch.sigmoid(z)
        delta = (delta @ W.mT) * sigmoid * (1 + z * (1 - sigmoid))
        errors.insert(0, delta)

    weights, momentum = [], []
    for x, delta, W, S, R in zip(
        inputs, errors, state.weights, state.momentum, state.initial_weights, strict=True
    ):
        S = eta * S - x.mT * (theta * delta)
        decayed = torch.lerp(R, W, beta) if update.decay_to == "initial" else beta * W
        weights.append(decayed + S)
        momentum.append(S)

    position = (state.position + 1) % update.chunk_size
    anchor = where_rows(position == 0, tuple(weights), state.anchor)
    state = MemoryState(tuple(weights), tuple(momentum), anchor, state.initial_weights, position)
    return state, network.surprise(miss).squeeze(2)


def _choose(rows: Tensor, chosen: MemoryState, others: MemoryState) -> MemoryState:
    return replace(
        others,
        weights=where_rows(rows, chosen.weights, others.weights),
        momentum=where_rows(rows, chosen.momentum, others.momentum),
        anchor=where_rows(rows, chosen.anchor, others.anchor),
        position=torch.where(rows, chosen.position, others.position),
    )
