"""A piece's gradients. At the anchor, one pass finds them all.

Under a rule like "delta", each is taken at weights that the tokens before it have written. `unrolling` gives
those weights as a sum, so a layer's output for token t is

    y_t = (x_t times the piece's starting tensors) + Σ_{j<t} A[t,j] (x_t·x_j) δ_j

If the network is affine in its fast weights, every x is known and every δ is the error itself. The squared
error then makes this a triangular system. Otherwise δ_j is a nonlinear function of the δ before it, and
there is no closed form: the tokens go in turn, but on vectors alone. Below, n is batch × heads.
"""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fastweights.ops import network
from fastweights.ops.gradients import Gradients, backpropagate, error_and_loss
from fastweights.ops.network import Update
from fastweights.ops.rules import FastWeight, Rule, StepGates
from fastweights.ops.state import split_tensors
from fastweights.ops.structure import Constant, Structure, Tapped
from fastweights.ops.unrolling import VALUE, Coefficients, TokenWeights, terms_of


def gradients(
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
