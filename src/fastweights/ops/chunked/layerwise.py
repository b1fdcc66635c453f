"""The chunked form for users' parts: any objective, any linear rule, and a network of linear layers.

`_gradients` finds each token's gradient as an outer product xᵀδ. With `unrolling`'s coefficients, a query's
product with its own token's weights is then

    h_t W_t = a_t (h_t W_0) + b_t (h_t S_0) + … + Σ_j A[t,j] (h_t·x_j) δ_j

so no token's matrix is ever made. A bias or a scale is small, and is made for every token.

The tokens go in pieces that divide a chunk, so a large chunk costs no more than a small one. Only the writes
go a piece at a time; all reads run at once. Autograd differentiates all of it. Below, n is batch × heads.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fastweights.ops import network, stepping
from fastweights.ops.chunked.unrolling import VALUE, Coefficients, TokenWeights, advance, terms_of, unroll
from fastweights.ops.layout import Blocks, each_memory, known
from fastweights.ops.network import Call, Scanned, Update
from fastweights.ops.rules import FastWeight, Rule, StepGates, step_gates
from fastweights.ops.state import map_tensors, split_tensors
from fastweights.ops.stepping import FastWeights, Gradients, backpropagate, error_and_loss, filler
from fastweights.ops.structure import Constant, Structure, Tapped

_PIECE = 64


@stepping.in_state_precision
def scan(call: Call) -> Scanned:
    state, update, (batch, time, heads, _) = call.state, call.update, call.tokens.q.shape
    structure, size = update.network(state.weights), _piece_size(update)
    pieces = Blocks.deal(state.position % size, time, size, call.mask, call.reset)
    q, k, v, *inputs = map(pieces.split_heads, call.inputs)
    starts, ends, position = _positions(pieces, state.position, update.chunk_size)
    starts, ends, restarts, filled = map_tensors(
        lambda x: each_memory(x, heads), (starts, ends, pieces.restarts, pieces.filled[..., None])
    )
    if known(filled.all()):
        filled = None
    else:
        q, k, v = q.where(filled, filler(q)), k.where(filled, filler(k)), v.where(filled, -filler(v))
    place = starts[..., None, None] + torch.arange(q.shape[2], device=q.device)[:, None]
    before, gates = stepping.unpack(state, update), step_gates(update.rule, place, inputs)
    unrolled = unroll(update, len(before[0].state), gates, filled)

    weights, begun, found = map_tensors(lambda x: x.flatten(0, 1), before), [], []
    fresh = () if restarts is None else stepping.fresh_weights(weights, update)
    each = split_tensors(Tensor.unbind, (k, v, gates, unrolled.at, unrolled.end, restarts, ends))
    for keys, values, their_gates, at, end, restart, ends_chunk in each:
        if restart is not None and not known(~restart.any()):
            weights = stepping.choose(restart, fresh, weights)
        begun.append(weights)
        found.append(_gradients(keys, values, weights, at, their_gates, update))
        written = zip(weights, found[-1].writes(structure), structure.fast, strict=True)
        weights = tuple(advance(w, writes, end) if fast else w for w, writes, fast in written)
        weights = stepping.end_chunks(ends_chunk, weights, update)

    weights = map_tensors(lambda x: x.unflatten(0, (batch, heads)), weights)
    state = stepping.pack(weights, before, replace(state, position=position), update)
    y, surprise = _read(q, unrolled.values, begun, found, structure), torch.stack([g.loss for g in found])
    return pieces.join_heads(y), state, pieces.join_heads(surprise)


def _piece_size(update: Update) -> int:
    # Where `_gradients` runs a whole network for each token, each also copies all of the piece before it.
    in_turn = update.is_delta and update.structure is not None and not update.structure.affine
    best, chunk_size = _PIECE / 2 if in_turn else _PIECE, update.chunk_size
    divisors = (size for size in range(1, chunk_size + 1) if chunk_size % size == 0)
    return min(divisors, key=lambda size: abs(math.log(size / best)))


def _positions(pieces: Blocks, position: Tensor, chunk_size: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each piece's place in its chunk and whether it ends one, `[batch, pieces]`, and the last position."""
    starts, ends = [], []
    for i, count in enumerate(pieces.filled.sum(2).unbind(1)):
        starts.append(position if pieces.restarts is None else position * ~pieces.restarts[:, i])
        position = (starts[-1] + count) % chunk_size
        ends.append((position == 0) & (count > 0))
    return torch.stack(starts, 1), torch.stack(ends, 1), position


def _read(
    q: Tensor, at: Coefficients, begun: list[FastWeights], found: list[Gradients], structure: Structure
) -> Tensor:
    """M(q) for `[pieces, n, t, size]`, with the weights after each token's own write."""

    def join(tensors: Sequence[Any]) -> Any:
        return tensors[0] if len(tensors) == 1 or tensors[0] is None else torch.cat(list(tensors))

    (at,) = split_tensors(lambda x: [x.flatten(0, 1)], at)
    terms = [
        {term: join([terms_of(w)[term] for w in weights]) for term in (at.of_terms if fast else [VALUE])}
        for fast, *weights in zip(structure.fast, *begun, strict=True)
    ]
    inputs, errors, losses = zip(*found, strict=True)
    xs, deltas = ([join(use) for use in zip(*field, strict=True)] for field in (inputs, errors))
    writes = Gradients(xs, deltas, join(losses)).writes(structure)
    y = structure.run(q.flatten(0, 1), TokenWeights(terms, writes, at, structure.fast))
    return y.unflatten(0, q.shape[:2])


# A piece's gradients. At the anchor, one pass finds them all.
#
# Under a rule like "delta", each is taken at weights that the tokens before it have written. `unrolling`
# gives those weights as a sum, so a layer's output for token t is
#
#     y_t = (x_t times the piece's starting tensors) + Σ_{j<t} A[t,j] (x_t·x_j) δ_j
#
# If the network is affine in its fast weights, every x is known and every δ is the error itself. The squared
# error then makes this a triangular system. Otherwise δ_j is a nonlinear function of the δ before it, and
# there is no closed form: the tokens go in turn, but on vectors alone.


def _gradients(
    k: Tensor,
    v: Tensor,
    weights: Sequence[FastWeight],
    at: Coefficients | None,
    gates: StepGates,
    update: Update,
) -> Gradients:
    """For pairs `[n, t, size]`, in a piece that starts from `weights`. `at` is its `Unrolled.at`."""
    structure, anchors = update.network(weights), tuple(w.anchor for w in weights)
    if at is None:
        adjust = partial(update.rule.error, gates=gates)
        return backpropagate(k, v, Constant(anchors, k.shape[1]), anchors, adjust, update)
    start = TokenWeights([terms_of(w) for w in weights], [[]] * len(weights), at, structure.fast)
    if update.structure is None and update.is_delta:
        return _last_layer_only(k, v, anchors, start, gates, update)

    unwritten = Tapped(start, structure)
    prediction = structure.run(k, unwritten)
    if structure.affine:
        overlaps = sum(1 if x is None else x @ x.mT for x in unwritten.inputs)
        errors, loss = _errors(prediction, at.of_gradients * overlaps, v, gates, update)
        return Gradients(unwritten.inputs, [errors] * len(unwritten.uses), loss)

    running, losses = _Running(start, structure, unwritten), []
    like = [w.value for w in weights]
    for key, value, token in _each_token(k, v, gates):
        found = backpropagate(key, value, running, like, partial(update.rule.error, gates=token), update)
        running.add(found)
        losses.append(found.loss)
    return Gradients(running.inputs, running.errors, torch.cat(losses, 1))


def _last_layer_only(
    k: Tensor, v: Tensor, anchors: tuple[Tensor, ...], start: TokenWeights, gates: StepGates, update: Update
) -> Gradients:
    """Under "delta" the built-in network keeps its hidden layers at the anchor. It is affine in the last."""
    inputs, preactivations = network.layer_inputs(k, anchors)
    h, scale = inputs[-1], network.delta_scale(inputs[-1])
    prediction = start.product(h, len(anchors) - 1, False)
    prediction = prediction if len(anchors) == 1 else k + prediction
    errors, loss = _errors(prediction, start.at.of_gradients * (h @ h.mT) / scale.mT, v, gates, update)
    errors = errors / scale
    hidden = network.hidden_errors(errors * update.hidden_rate, preactivations, anchors)
    return Gradients(inputs, [*hidden, errors], loss)


def _errors(
    unwritten: Tensor, effects: Tensor, v: Tensor, gates: StepGates, update: Update
) -> tuple[Tensor, Tensor]:
    """Each token's error e and its loss, where M(k_t) = unwritten_t + Σ_{j<t} effects[t,j] e_j."""
    if update.objective == "dot_product":
        errors = update.rule.error(-v, gates)
        return errors, error_and_loss(update.objective, torch.baddbmm(unwritten, effects, errors), v)[1]
    if update.objective == "squared_error" and type(update.rule).error is Rule.error:
        errors = torch.linalg.solve_triangular(-effects, unwritten - v, upper=False, unitriangular=True)
        return errors, network.surprise(errors)

    errors, losses = v[:, :0], []
    for (first, value, token), row in zip(_each_token(unwritten, v, gates), _rows(effects), strict=True):
        error, loss = error_and_loss(update.objective, torch.baddbmm(first, row, errors), value)
        errors = torch.cat([errors, update.rule.error(error, token)], 1)
        losses.append(loss)
    return errors, torch.cat(losses, 1)


def _rows(table: Tensor) -> Sequence[Tensor]:
    """Each row t of `[n, t, j]`, as `[n, 1, j < t]`. Slices would each fill a whole table with a gradient."""
    size = table.shape[1]
    t, j = torch.tril_indices(size, size, -1, device=table.device)
    return table.flatten(1).index_select(1, t * size + j)[:, None].split(list(range(size)), 2)


def _each_token(*values: Any) -> Iterable[Any]:
    return split_tensors(lambda x: x.split(1, 1), values)


class _Running:
    """`Parameters` for one token after another. `add` moves on to the next.

    Attributes:
        inputs, errors: as in `Gradients`, for the tokens so far. An input that is fixed has all tokens.
    """

    def __init__(self, start: TokenWeights, structure: Structure, unwritten: Tapped) -> None:
        """`unwritten` has seen all the keys go through `start`."""
        self.start, self.uses, self.inputs = start, unwritten.uses, unwritten.inputs
        parameters, table = [use.parameter for use in self.uses], start.at.of_gradients
        self.of_terms = torch.cat(list(start.at.of_terms.values()), 2).split(1, 1)
        self.of_gradients = _rows(table)
        # With a fixed input, all but the last sum is done for the whole piece at once.
        self.known: dict[int, tuple[Sequence[Tensor], Sequence[Tensor]]] = {}
        self.terms: dict[int, Tensor] = {}
        for i, ((index, transposed), x, y) in enumerate(
            zip(self.uses, self.inputs, unwritten.outputs, strict=True)
        ):
            if structure.fixed[i] and parameters.count(index) == 1:
                self.known[i] = y.split(1, 1), self.of_gradients if x is None else _rows(table * (x @ x.mT))
            else:
                self.terms[i] = torch.cat([start.term(index, t, transposed) for t in start.at.of_terms], 2)

        # One tensor holds all that the tokens so far have left, so that a token adds to it once.
        self.sizes = [y.shape[-1] for y in unwritten.outputs]
        self.sizes += [terms.shape[1] for terms in self.terms.values()]
        self.token, self.next_use = 0, 0
        self._keep(table.new_empty(len(table), 0, sum(self.sizes)))

    def add(self, found: Gradients) -> None:
        token = torch.cat([*found.errors, *(found.inputs[i] for i in self.terms)], 2)
        self._keep(torch.cat([self.history, token], 1))
        self.token, self.next_use = self.token + 1, 0

    def _keep(self, history: Tensor) -> None:
        self.history, parts = history, history.split(self.sizes, 2)
        self.errors = parts[: len(self.uses)]
        for i, x in zip(self.terms, parts[len(self.uses) :], strict=True):
            self.inputs[i] = x

    def vector(self, index: int) -> Tensor:
        return self._next(None) if self.start.fast[index] else self.start.term(index, VALUE)

    def product(self, x: Tensor, index: int, transposed: bool) -> Tensor:
        return self._next(x) if self.start.fast[index] else self.start.product(x, index, transposed)

    def _next(self, x: Tensor | None) -> Tensor:
        i, t = self.next_use, self.token
        self.next_use += 1
        if x is None or i in self.known:
            outputs, effects = self.known[i]
            return torch.baddbmm(outputs[t], effects[t], self.errors[i])
        y = torch.bmm(self.of_terms[t], torch.bmm(x, self.terms[i]).view(len(x), -1, self.sizes[i]))
        for use, inputs, errors in zip(self.uses, self.inputs, self.errors, strict=True):
            if inputs is not None and use.parameter == self.uses[i].parameter:
                left, right = (inputs, errors) if use == self.uses[i] else (errors, inputs)
                y = torch.baddbmm(y, torch.bmm(x, left.mT) * self.of_gradients[t], right)
        return y
