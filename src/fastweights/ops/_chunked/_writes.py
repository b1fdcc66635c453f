"""The pass from chunk to chunk: each finds its errors, and gives the next its starting state."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastweights.ops import _network as network
from fastweights.ops._chunked._blend import add_outer_products, outer_products_backward
from fastweights.ops._chunked._errors import Hidden, Solution, find_errors, find_errors_backward
from fastweights.ops._chunked._layer import Layer, silu_derivatives
from fastweights.ops._chunked._tables import Tables
from fastweights.ops._layout import Blocks
from fastweights.ops._network import End, Start, Update
from fastweights.ops._state import Weights, where_rows


class Written(NamedTuple):
    layers: list[Layer]
    hidden: list[Hidden]
    first_anchor: Weights  # Every later chunk's anchor is its W.
    solutions: list[Solution | None]


def write(
    k: Tensor, v: Tensor, tables: Tables, start: Start, chunks: Blocks, update: Update
) -> tuple[Written, End]:
    """Writes `k` and `v`, `[chunks, n, t, dim]`, and uses `v` up."""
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
    scale = network.delta_scale(last.x).squeeze(-1) if update.rule == "delta" else error.new_ones(())
    if update.objective == "squared_error":
        return network.surprise(error) * scale.square()
    # The error is −v, which says nothing of M(k).
    if update.rule == "minibatch":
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
    """The shares of D and S get their gradients later, in all chunks at once."""
    last = table.last
    shares = last.writes.mT, table.momentum_writes.mT
    dshares = dtable.last.writes.mT, dtable.momentum_writes.mT
    for layer, d, (dW, dS) in zip(layers, grads, dends, strict=True):
        d.W.add_(dW)
        d.D.addcmul_(dW, last.decay)
        d.S.addcmul_(dW, last.carry).addcmul_(dS, table.momentum)
        for share, dshare, dtotal in zip(shares, dshares, (dW, dS), strict=True):
            dshare.add_(outer_products_backward(layer.x, share, layer.delta, dtotal, dx=d.x, dy=d.delta))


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
