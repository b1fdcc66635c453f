"""The memory token by token, as the equations state it. Every other backend is held to this one.

It takes any structure, any objective and any rule.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from fastweights.ops import network, stepping
from fastweights.ops.chunked import blockwise
from fastweights.ops.network import Call, Scanned, Update
from fastweights.ops.rules import BlockRule, FastWeight, StepGates, step_gates
from fastweights.ops.state import MemoryState, where_rows
from fastweights.ops.stepping import error_and_loss


@stepping.in_state_precision
def scan(call: Call) -> Scanned:
    tokens, state, update, mask, reset, _ = call
    reads, surprises = [], []
    for t in range(tokens.q.shape[1]):
        if reset is not None:
            state = where_rows(reset[:, t], stepping.fresh(state, update), state)
        q, k, v, *gates = (x[:, t : t + 1] for x in call.inputs)
        if isinstance(update.rule, BlockRule):
            read, surprise = stepping.read((q, k, v), state.weights, update)
            written = blockwise.write(k, v, gates, state, update)
        else:
            values, written, surprise = write(k, v, gates, state, update)
            read = stepping.apply(q.transpose(1, 2), values, update).transpose(1, 2)
        state = written if mask is None else where_rows(mask[:, t], written, state)
        reads.append(read)
        surprises.append(surprise)
    return torch.cat(reads, 1), state, torch.cat(surprises, 1)


def write(
    k: Tensor, v: Tensor, gates: Sequence[Tensor], state: MemoryState, update: Update
) -> tuple[list[Tensor], MemoryState, Tensor]:
    """Writes one pair, `[batch, 1, heads, dim]`. `gates` are θ, log η, log β and the rule's own.

    Returns the parameters that the token reads, the state after it, and its surprise.
    """
    token = step_gates(update.rule, state.position.view(-1, 1, 1, 1), [g.mT[..., None] for g in gates])
    before = stepping.unpack(state, update)

    gradients, loss = _gradients(k.transpose(1, 2), v.transpose(1, 2), before, token, update)
    weights = stepping.step(before, gradients, token, update)

    position = (state.position + 1) % update.chunk_size
    after = stepping.end_chunks(position == 0, weights, update)
    state = stepping.pack(after, before, replace(state, position=position), update)
    return [w.value for w in weights], state, loss.mT


def _gradients(
    k: Tensor, v: Tensor, weights: Sequence[FastWeight], gates: StepGates, update: Update
) -> tuple[dict[int, Tensor], Tensor]:
    """Each fast parameter's gradient for one pair, `[batch, heads, 1, dim]`, and the loss."""
    if update.structure is not None:
        pairs = zip(weights, update.structure.fast, strict=True)
        at = [update.rule.gradient_at(w, gates) if fast else w.value for w, fast in pairs]
        return stepping.gradients(k, v, at, partial(update.rule.error, gates=gates), update)

    # Under "delta", only the last layer's output comes from the current weights.
    last = update.rule.gradient_at(weights[-1], gates)
    below = tuple([w.anchor if update.is_delta else update.rule.gradient_at(w, gates) for w in weights])
    inputs, preactivations = network.layer_inputs(k, below)
    h = inputs[-1]
    prediction = h @ last if len(inputs) == 1 else k + h @ last
    error, loss = error_and_loss(update.objective, prediction, v)
    error = update.rule.error(error, gates)
    if update.is_delta:
        error = error / network.delta_scale(h)
    errors = *network.hidden_errors(error * update.hidden_rate, preactivations, below), error
    return {i: x.mT * errors[i] for i, x in enumerate(inputs)}, loss
