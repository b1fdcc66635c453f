"""The pass from chunk to chunk: each finds its errors, and gives the next its starting state."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastweights.ops import network
from fastweights.ops.chunked.tables import (
    Coefficients,
    Layer,
    Tables,
    add_start,
    scaling_backward,
    silu_derivatives,
    start_backward,
    through_silu,
)
from fastweights.ops.layout import Blocks, each_memory
from fastweights.ops.network import End, Start, Update, delta_scale
from fastweights.ops.state import Weights, map_tensors, split_tensors, where_rows


class Hidden(NamedTuple):
    """Between two layers. Each is `[n, t, dim]`."""

    z: Tensor  # the lower one's output, before SiLU
    back: Tensor  # the upper one's error, carried back to its input


class Solution(NamedTuple):
    """How "delta" found the last layer's errors."""

    gram: Tensor  # x_t·x_j
    inverse: Tensor


class Written(NamedTuple):
    layers: list[Layer]
    hidden: list[Hidden]
    first_anchor: Weights  # Every later chunk's anchor is its W.
    solutions: list[Solution | None]


def write(
    k: Tensor, v: Tensor, tables: Tables, start: Start, chunks: Blocks, update: Update
) -> tuple[Written, End]:
    """Writes `k` and `v`, `[chunks, n, t, dim]`. It overwrites `v` with the errors."""
    layers = [_empty_layer(W, k) for W in start.weights]
    layers[0] = layers[0]._replace(x=k)
    unaffected = torch.sub(k, v, out=v) if _error_holds_key(layers, update) else v.neg_()
    layers[-1] = layers[-1]._replace(delta=unaffected)
    hidden = [Hidden(torch.empty_like(layer.x), torch.empty_like(layer.x)) for layer in layers[1:]]
    restarts, last_chunk, memories = _events(chunks, k.shape[1])
    for layer, W, S in zip(layers, start.weights, start.momentum, strict=True):
        layer.W[0], layer.S[0] = W, S
    first_anchor = (
        start.anchor if restarts[0] is None else where_rows(restarts[0], start.initial, start.anchor)
    )
    end = map_tensors(lambda w: w.new_empty(w.shape), End(*start[:3]))

    solutions, each_layer = [], _each_chunk(layers)
    steps = zip(each_layer, _following(each_layer, end), _each_chunk((hidden, tables)), restarts, strict=True)
    for c, (now, after, (between, table), restart) in enumerate(steps):
        for layer, initial in zip(now, start.initial, strict=True):
            if restart is not None:
                torch.where(restart[:, None, None], initial, layer.W, out=layer.W)
                layer.S.masked_fill_(restart[:, None, None], 0)
            torch.sub(layer.W, initial if update.decay_to == "initial" else 0, out=layer.D)
        anchor = tuple(layer.W for layer in now) if c else first_anchor
        solutions.append(_find_errors(now, between, anchor, table.before, update))
        _advance(now, after, table)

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
    restarts, last_chunk, memories = _events(chunks, layers[0].x.shape[1])
    ends_in_first = (last_chunk == 0)[:, None, None]
    dfirst_anchor = tuple(dlast * ends_in_first for dlast in dend.anchor)
    for d, dlast in zip(grads, dend.anchor, strict=True):
        d.W[last_chunk, memories] += dlast * ~ends_in_first
    dinitial = tuple(map(torch.zeros_like, dfirst_anchor))
    slopes = []
    for (z, back), layer in zip(hidden, layers[1:], strict=True):
        first, second = silu_derivatives(z, layer.x)
        slopes.append(Hidden(first, second.mul_(back)))

    each_grad, others = _each_chunk(grads), _each_chunk((layers, slopes, tables, dtables))
    steps = enumerate(zip(each_grad, _following(each_grad, dend), others, solutions, restarts, strict=True))
    for c, (dnow, dafter, (now, slope, table, dtable), solution, restart) in reversed(list(steps)):
        _advance_backward(now, dnow, dafter, table, dtable)
        anchor = tuple(layer.W for layer in now) if c else first_anchor
        danchor = tuple(d.W for d in dnow) if c else dfirst_anchor
        solved = None if solution is None else (solution, table.before, dtable.before)
        _find_errors_backward(now, dnow, slope, anchor, danchor, solved, update)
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


def _advance(layers: Sequence[Layer], following: Sequence[Layer], table: Tables) -> None:
    """Puts each layer's W and S at the chunk's end in `following`."""
    last = table.last
    for layer, after in zip(layers, following, strict=True):
        torch.addcmul(layer.W, layer.D, last.decay, out=after.W).addcmul_(layer.S, last.carry)
        torch.mul(layer.S, table.momentum, out=after.S)
        after.W.baddbmm_((layer.x * last.writes.mT).mT, layer.delta)
        after.S.baddbmm_((layer.x * table.momentum_writes.mT).mT, layer.delta)


def _advance_backward(
    layers: Sequence[Layer], grads: Sequence[Layer], following: Sequence[Layer], table: Tables, dtable: Tables
) -> None:
    """The coefficients of D and S get their gradients later, in all chunks at once."""
    last = table.last
    rows = (last.writes.mT, dtable.last.writes.mT), (table.momentum_writes.mT, dtable.momentum_writes.mT)
    for layer, d, dafter in zip(layers, grads, following, strict=True):
        d.W.add_(dafter.W)
        d.D.addcmul_(dafter.W, last.decay)
        d.S.addcmul_(dafter.W, last.carry).addcmul_(dafter.S, table.momentum)
        for (row, drow), dtotal in zip(rows, (dafter.W, dafter.S), strict=True):
            d.delta.baddbmm_(layer.x * row, dtotal)
            scaling_backward(torch.bmm(layer.delta, dtotal.mT), layer.x, row, d.x, drow)


def _times_next(matrices: Tensor, gradients: Tensor, last: Tensor) -> Tensor:
    """The sum of each chunk's matrix ∘ the next chunk's gradient, `[chunks, n, 1, 1]`."""
    pairs = (matrices[:-1], gradients[1:]), (matrices[-1:], last[None])
    return torch.cat([a.flatten(2)[:, :, None] @ b.flatten(2)[:, :, None].mT for a, b in pairs])


def _empty_layer(W: Tensor, k: Tensor) -> Layer:
    matrices = (W.new_empty(len(k), *W.shape) for _ in range(3))
    return Layer(*matrices, *(W.new_empty(*k.shape[:3], size) for size in W.shape[1:]))


def _each_chunk(tensors: Sequence[Any]) -> list[Any]:
    return list(split_tensors(Tensor.unbind, tensors))


def _following(each_chunk: list[list[Layer]], end: End) -> list[list[Layer]]:
    """For each chunk, the layers that hold the W and S of its end."""
    last = zip(each_chunk[-1], end.weights, end.momentum, strict=True)
    return [*each_chunk[1:], [layer._replace(W=W, S=S) for layer, W, S in last]]


def _events(chunks: Blocks, n: int) -> tuple[list[Tensor | None], Tensor, Tensor]:
    """Each chunk's memories that start a document, if any do; then each memory's last chunk and number."""
    batch, count, _ = chunks.filled.shape
    restarts: list[Tensor | None] = [None] * count
    if chunks.restarts is not None:
        each = zip(each_memory(chunks.restarts, n // batch), chunks.restarts.any(0).tolist(), strict=True)
        restarts = [memories if some else None for memories, some in each]
    return restarts, chunks.last.repeat_interleave(n // batch), torch.arange(n, device=chunks.last.device)


# Inside one chunk: the error δ at each layer's output, for all its tokens at once.


def _find_errors(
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


def _find_errors_backward(
    layers: list[Layer],
    grads: list[Layer],
    slopes: list[tuple[Tensor, Tensor]],
    anchor: Weights,
    danchor: Weights,
    solved: tuple[Solution, Coefficients, Coefficients] | None,
    update: Update,
) -> None:
    """The backward pass of `_find_errors`. It adds to `grads` and `danchor`.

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
    miss = add_start(last.delta.clone(), x, last, before)
    gram = torch.bmm(x, x.mT)
    minus_system = gram * before.writes
    torch.clamp(_diagonal(gram), min=1, out=_diagonal(minus_system)).neg_()
    # A solve is slow beside a product, so one serves the backward pass too.
    inverse = torch.zeros_like(gram)
    _diagonal(inverse).fill_(-1)
    torch.linalg.solve_triangular(minus_system, inverse, upper=False, out=inverse)
    torch.bmm(inverse, miss, out=last.delta)
    return Solution(gram, inverse)


def _solve_backward(
    last: Layer, d: Layer, solution: Solution, before: Coefficients, dbefore: Coefficients
) -> None:
    x, dmiss = last.x, torch.bmm(solution.inverse.mT, d.delta)
    d.delta.copy_(dmiss)
    start_backward(dmiss, x, last, before, d.x, d, dbefore)
    dsystem = torch.bmm(dmiss, last.delta.mT)
    dbefore.writes.addcmul_(dsystem, solution.gram)
    dgram = dsystem * before.writes
    _diagonal(dgram).addcmul_(_diagonal(dsystem), _diagonal(solution.gram) > 1, value=-1)
    d.x.baddbmm_(dgram + dgram.mT, x)


def _diagonal(matrices: Tensor) -> Tensor:
    return matrices.diagonal(dim1=-2, dim2=-1)
