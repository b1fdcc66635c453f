"""The pass from chunk to chunk: each finds its errors, and gives the next its starting state."""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastweights.ops import network
from fastweights.ops.chunked.products import (
    Layer,
    add_outer_products,
    add_product,
    outer_products_backward,
    product_backward,
    silu_derivatives,
    through_silu,
)
from fastweights.ops.chunked.tables import Coefficients, Tables
from fastweights.ops.layout import Blocks
from fastweights.ops.network import End, Start, Update, delta_scale
from fastweights.ops.state import Weights, where_rows


class Hidden(NamedTuple):
    """Between two layers. Each is `[n, t, dim]`."""

    z: Tensor  # the lower one's output, before SiLU
    back: Tensor  # the upper one's error, carried back to its input


class Solution(NamedTuple):
    """How "delta" found the last layer's errors."""

    gram: Tensor  # x_t·x_j
    inverse: Tensor
    xD: Tensor | None
    xS: Tensor | None


class Written(NamedTuple):
    layers: list[Layer]
    hidden: list[Hidden]
    first_anchor: Weights  # Every later chunk's anchor is its W.
    solutions: list[Solution | None]


def write(
    k: Tensor, v: Tensor, tables: Tables, start: Start, chunks: Blocks, update: Update
) -> tuple[Written, End]:
    """Writes `k` and `v`, `[chunks, n, t, dim]`. It overwrites `v` with the errors."""
    count, n, _, _ = k.shape
    layers = [_empty_layer(W, k) for W in start.weights]
    layers[0] = layers[0]._replace(x=k)
    layers[-1] = layers[-1]._replace(
        delta=torch.sub(k, v, out=v) if _error_holds_key(layers, update) else v.neg_()
    )
    hidden = [Hidden(torch.empty_like(layer.x), torch.empty_like(layer.x)) for layer in layers[1:]]
    restarts, (last_chunk, memories) = _restarts(chunks, n), _last_chunks(chunks, n)
    for layer, W, S in zip(layers, start.weights, start.momentum, strict=True):
        layer.W[0], layer.S[0] = W, S
    first_anchor = start.anchor
    if restarts[0] is not None:
        first_anchor = where_rows(restarts[0], start.initial, first_anchor)
    end = End(*(tuple(w.new_empty(w.shape) for w in start.weights) for _ in End._fields))

    solutions, each_layer = [], _each_chunk(layers, count)
    steps = zip(each_layer, _each_chunk(hidden, count), _each_chunk([tables], count), restarts, strict=True)
    for c, (now, between, (table,), restart) in enumerate(steps):
        for layer, initial in zip(now, start.initial, strict=True):
            if restart is not None:
                torch.where(restart[:, None, None], initial, layer.W, out=layer.W)
                layer.S.masked_fill_(restart[:, None, None], 0)
            torch.sub(layer.W, initial if update.decay_to == "initial" else 0, out=layer.D)
        anchor = tuple(layer.W for layer in now) if c else first_anchor
        solutions.append(find_errors(now, between, anchor, table.before, update))
        _advance(now, table, _next_states(each_layer, c, end))

    for layer, first, last in zip(layers, first_anchor, end.anchor, strict=True):
        torch.where((last_chunk == 0)[:, None, None], first, layer.W[last_chunk, memories], out=last)
    return Written(layers, hidden, first_anchor, solutions), end


def write_backward(
    written: Written,
    grads: list[Layer],
    tables: Tables,
    dtables: Tables,
    dend: End,
    chunks: Blocks,
    update: Update,
) -> tuple[Tensor, Tensor, Start]:
    """Adds to `grads`, which hold the reads' part. Returns dk, dv and the starting state's gradients."""
    layers, hidden, first_anchor, solutions = written
    count, n, _, _ = layers[0].x.shape
    restarts, (last_chunk, memories) = _restarts(chunks, n), _last_chunks(chunks, n)
    ends_in_first = (last_chunk == 0)[:, None, None]
    dfirst_anchor = tuple(dlast * ends_in_first for dlast in dend.anchor)
    for d, dlast in zip(grads, dend.anchor, strict=True):
        d.W[last_chunk, memories] += dlast * ~ends_in_first
    dinitial = tuple(map(torch.zeros_like, dfirst_anchor))
    slopes = []
    for (z, back), layer in zip(hidden, layers[1:], strict=True):
        first, second = silu_derivatives(z, layer.x)
        slopes.append(Hidden(first, second.mul_(back)))

    each_grad = _each_chunk(grads, count)
    parts = (_each_chunk(group, count) for group in (layers, slopes, [tables, dtables]))
    steps = list(enumerate(zip(each_grad, *parts, solutions, restarts, strict=True)))
    for c, (dnow, now, slope, (table, dtable), solution, restart) in reversed(steps):
        _advance_backward(now, dnow, table, dtable, _next_states(each_grad, c, dend))
        anchor = tuple(layer.W for layer in now) if c else first_anchor
        danchor = tuple(d.W for d in dnow) if c else dfirst_anchor
        solved = None if solution is None else (solution, table.before, dtable.before)
        find_errors_backward(now, dnow, slope, anchor, danchor, solved, update)
        for d in dnow:
            d.W.add_(d.D)
        if restart is not None:
            for d, dW, total in zip(dnow, danchor, dinitial, strict=True):
                total.addcmul_(d.W if c else d.W + dW, restart[:, None, None])
                for gradient in (d.W, d.S, dW):
                    gradient.masked_fill_(restart[:, None, None], 0)

    for layer, d, dW, dS, total in zip(layers, grads, dend.weights, dend.momentum, dinitial, strict=True):
        dtables.last.decay.add_(_times_next(layer.D, d.W, dW))
        dtables.last.carry.add_(_times_next(layer.S, d.W, dW))
        dtables.momentum.add_(_times_next(layer.S, d.S, dS))
        if update.decay_to == "initial":
            total.sub_(d.D.sum(0))
    dW_0, dS_0 = tuple(d.W[0].clone() for d in grads), tuple(d.S[0].clone() for d in grads)
    dk = grads[0].x.add_(grads[-1].delta) if _error_holds_key(layers, update) else grads[0].x
    return dk, grads[-1].delta.neg_(), Start(dW_0, dS_0, dfirst_anchor, dinitial)


def _error_holds_key(layers: list[Layer], update: Update) -> bool:
    """A deep memory adds its input to its output, and the squared error's gradient keeps that term."""
    return len(layers) > 1 and update.objective == "squared_error"


def surprise(written: Written, tables: Tables, update: Update) -> Tensor:
    """Each pair's loss `[chunks, n, t]`, at the weights where the rule took its error."""
    last = written.layers[-1]
    error = last.delta
    scale = network.delta_scale(last.x).squeeze(-1) if update.is_delta else error.new_ones(())
    if update.objective == "squared_error":
        return network.surprise(error) * scale.square()
    # The error is −v, which says nothing of M(k).
    if not update.is_delta:
        prediction = last.x @ torch.cat([written.first_anchor[-1][None], last.W[1:]])
    else:
        decay, carry, writes = tables.before
        prediction = last.x @ last.W + (decay * last.x) @ last.D + (carry * last.x) @ last.S
        prediction += (last.x @ last.x.mT * writes) @ error
    if len(written.layers) > 1:
        prediction += written.layers[0].x
    return torch.linalg.vecdot(prediction, error) * scale


def _advance(layers: list[Layer], table: Tables, ends: Iterable[tuple[Tensor, Tensor]]) -> None:
    """Puts each layer's W and S at the chunk's end in `ends`."""
    last = table.last
    for layer, (W, S) in zip(layers, ends, strict=True):
        torch.addcmul(layer.W, layer.D, last.decay, out=W).addcmul_(layer.S, last.carry)
        torch.mul(layer.S, table.momentum, out=S)
        add_outer_products(W, layer.x, last.writes.mT, layer.delta)
        add_outer_products(S, layer.x, table.momentum_writes.mT, layer.delta)


def _advance_backward(
    layers: list[Layer], grads: list[Layer], table: Tables, dtable: Tables, dends: Iterable[Sequence[Tensor]]
) -> None:
    """The coefficients of D and S get their gradients later, in all chunks at once."""
    last = table.last
    coefficients = last.writes.mT, table.momentum_writes.mT
    dcoefficients = dtable.last.writes.mT, dtable.momentum_writes.mT
    for layer, d, (dW, dS) in zip(layers, grads, dends, strict=True):
        d.W.add_(dW)
        d.D.addcmul_(dW, last.decay)
        d.S.addcmul_(dW, last.carry).addcmul_(dS, table.momentum)
        for coefficient, dcoefficient, dtotal in zip(coefficients, dcoefficients, (dW, dS), strict=True):
            dcoefficient.add_(
                outer_products_backward(layer.x, coefficient, layer.delta, dtotal, dx=d.x, dy=d.delta)
            )


def _times_next(matrices: Tensor, gradients: Tensor, last: Tensor) -> Tensor:
    """The sum of each chunk's matrix ∘ the next chunk's gradient, `[chunks, n, 1, 1]`."""
    pairs = (matrices[:-1], gradients[1:]), (matrices[-1:], last[None])
    return torch.cat([a.flatten(2)[:, :, None] @ b.flatten(2)[:, :, None].mT for a, b in pairs])


def _empty_layer(W: Tensor, k: Tensor) -> Layer:
    matrices = (W.new_empty(len(k), *W.shape) for _ in range(3))
    return Layer(*matrices, *(W.new_empty(*k.shape[:3], size) for size in W.shape[1:]))


def _each_chunk(group: Sequence[Any], count: int) -> list[list[Any]]:
    """From named tuples of `[chunks, ...]` tensors, the same tuples for each chunk, as views."""
    split = [[member._make(views) for views in zip(*member, strict=True)] for member in group]
    return [[member[c] for member in split] for c in range(count)]


def _next_states(each_chunk: list[list[Layer]], c: int, end: End) -> Iterable[tuple[Tensor, Tensor]]:
    if c + 1 == len(each_chunk):
        return zip(end.weights, end.momentum, strict=True)
    return ((layer.W, layer.S) for layer in each_chunk[c + 1])


def _restarts(chunks: Blocks, n: int) -> list[Tensor | None]:
    """For each chunk, the memories `[n]` that start a document with it; None where none does."""
    batch, count, _ = chunks.filled.shape
    if chunks.restarts is None:
        return [None] * count
    each = chunks.restarts.repeat_interleave(n // batch, 0).unbind(1)
    return [rows if some else None for rows, some in zip(each, chunks.restarts.any(0).tolist(), strict=True)]


def _last_chunks(chunks: Blocks, n: int) -> tuple[Tensor, Tensor]:
    """The index, into `[chunks, n]`, of each memory's last chunk."""
    return chunks.last.repeat_interleave(n // len(chunks.last)), torch.arange(n, device=chunks.last.device)


# Inside one chunk: the error δ at each layer's output, for all its tokens at once.


def find_errors(
    layers: list[Layer], hidden: list[Hidden], anchor: Weights, before: Coefficients, update: Update
) -> Solution | None:
    """Fills `hidden`, and each layer's input `x` and error `delta`, in place.

    On entry, the first layer's `x` holds the keys. The last layer's `delta` holds the part of the error that
    no weight affects: −v, or k − v in a residual memory. Adding the layer's output to it gives M(k) − v.
    """
    for (below, layer), (z, _), W in zip(pairwise(layers), hidden, anchor, strict=False):
        torch.ops.aten.silu.out(torch.bmm(below.x, W, out=z), out=layer.x)

    last, solution = layers[-1], None
    if update.objective == "dot_product":
        if update.is_delta:
            last.delta.div_(delta_scale(last.x))
    elif not update.is_delta:
        last.delta.baddbmm_(last.x, anchor[-1])
    else:
        solution = _solve(last, before)

    for i, (z, back) in reversed(list(enumerate(hidden))):
        rate = update.hidden_rate if layers[i + 1] is last else 1
        back.baddbmm_(layers[i + 1].delta, anchor[i + 1].mT, beta=0, alpha=rate)
        through_silu(back, z, out=layers[i].delta)
    return solution


def find_errors_backward(
    layers: list[Layer],
    grads: list[Layer],
    slopes: list[tuple[Tensor, Tensor]],
    anchor: Weights,
    danchor: Weights,
    solved: tuple[Solution, Coefficients, Coefficients] | None,
    update: Update,
) -> None:
    """The backward pass of `find_errors`. It adds to `grads` and `danchor`.

    Afterwards, the last layer's `grads.delta` is the gradient of what its `delta` held on entry.
    `slopes` has SiLU′(z) and SiLU″(z) ∘ back for each `Hidden`, and is overwritten.
    """
    last, dlast = layers[-1], grads[-1]
    for i, (slope, bend) in enumerate(slopes):
        rate = update.hidden_rate if layers[i + 1] is last else 1
        bend.mul_(grads[i].delta)
        dback = grads[i].delta.mul_(slope)
        grads[i + 1].delta.baddbmm_(dback, anchor[i + 1], alpha=rate)
        danchor[i + 1].baddbmm_(dback.mT, layers[i + 1].delta, alpha=rate)

    if update.objective == "dot_product":
        if update.is_delta:
            scale = delta_scale(last.x)
            dscale = -torch.linalg.vecdot(dlast.delta.div_(scale), last.delta)[..., None]
            dlast.x.addcmul_(last.x, dscale * (scale > 1), value=2)
    elif solved is None:
        dlast.x.baddbmm_(dlast.delta, anchor[-1].mT)
        danchor[-1].baddbmm_(last.x.mT, dlast.delta)
    else:
        _solve_backward(last, dlast, *solved)

    for i, (slope, bend) in reversed(list(enumerate(slopes))):
        dz = bend.addcmul_(grads[i + 1].x, slope)
        grads[i].x.baddbmm_(dz, anchor[i].mT)
        danchor[i].baddbmm_(layers[i].x.mT, dz)


def _solve(last: Layer, before: Coefficients) -> Solution:
    """e_t depends on the writes before t, which makes a triangular system:

    max(1, ‖x_t‖²) e_t − Σ_{j<t} writes[t−1,j] (x_t·x_j) e_j = x_t (W_{t−1} less those writes) − target_t
    """
    x = last.x
    miss = torch.baddbmm(last.delta, x, last.W)
    products = add_product(miss, x, before.decay, last.D), add_product(miss, x, before.carry, last.S)
    gram = torch.bmm(x, x.mT)
    minus_system = gram * before.writes
    torch.clamp(_diagonal(gram), min=1, out=_diagonal(minus_system)).neg_()
    # A solve is slow beside a product, so one serves the backward pass too.
    inverse = torch.zeros_like(gram)
    _diagonal(inverse).fill_(-1)
    torch.linalg.solve_triangular(minus_system, inverse, upper=False, out=inverse)
    torch.bmm(inverse, miss, out=last.delta)
    return Solution(gram, inverse, *products)


def _solve_backward(
    last: Layer, d: Layer, solution: Solution, before: Coefficients, dbefore: Coefficients
) -> None:
    x, dmiss = last.x, torch.bmm(solution.inverse.mT, d.delta)
    d.delta.copy_(dmiss)
    d.x.baddbmm_(dmiss, last.W.mT)
    d.W.baddbmm_(x.mT, dmiss)
    dbefore.decay.add_(product_backward(x, before.decay, last.D, solution.xD, dmiss, dx=d.x, dM=d.D))
    dbefore.carry.add_(product_backward(x, before.carry, last.S, solution.xS, dmiss, dx=d.x, dM=d.S))
    dsystem = torch.bmm(dmiss, last.delta.mT)
    dbefore.writes.addcmul_(dsystem, solution.gram)
    dgram = dsystem * before.writes
    _diagonal(dgram).addcmul_(_diagonal(dsystem), _diagonal(solution.gram) > 1, value=-1)
    d.x.baddbmm_(dgram + dgram.mT, x)


def _diagonal(matrices: Tensor) -> Tensor:
    return matrices.diagonal(dim1=-2, dim2=-1)
