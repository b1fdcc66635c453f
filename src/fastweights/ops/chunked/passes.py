"""The chunked form of the built-in parts. No token's own weights are ever built.

It has three stages: the gates' tables, the writes, and the reads. Only the writes go a chunk at a
time. Each stage's backward pass stands below it, and adds to gradients that are laid out like the
values. With autograd in their place, a layer takes a fifth longer and a quarter more memory.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastweights.ops.chunked import writes
from fastweights.ops.chunked.tables import (
    Layer,
    Tables,
    Unrolled,
    add_start,
    start_backward,
    through_silu,
    unroll,
    unroll_backward,
)
from fastweights.ops.layout import Blocks, each_memory
from fastweights.ops.network import End, Start, Tokens, Update
from fastweights.ops.state import map_tensors

# Without the instructions, products in bfloat16 take six times as long as in float32.
_CPU_HAS_BF16 = torch.cpu.get_capabilities().get("avx512_bf16", False)


class Reading(NamedTuple):
    """One layer's part in the reads, with chunks and memories in one dimension."""

    layer: Layer
    z: Tensor | None  # the output of the layer below
    h: Tensor  # this layer's input
    scores: Tensor  # h_t·x_j


class Saved(NamedTuple):
    tables: Tables
    unrolled: Unrolled
    written: writes.Written
    readings: list[Reading]


def forward(
    tokens: Tokens, start: Start, chunks: Blocks, update: Update
) -> tuple[Tensor, Tensor, End, Saved]:
    """Reads `[batch, time, heads, dim]`, surprise `[batch, time, heads]`, and what `backward` needs."""
    heads, dtype = tokens.q.shape[2], start.weights[0].dtype
    k, v, lr, log_momentum, log_retention = (chunks.split_heads(x, dtype) for x in tokens[1:])
    tables, unrolled = unroll(lr, log_momentum, log_retention, each_memory(chunks.filled, heads))
    written, end = writes.write(k, v, tables, start, chunks, update)
    if not update.reads:
        y, surprise = k.new_zeros(tokens.v.shape), k.new_zeros(tokens.lr.shape)
        return y, surprise, end, Saved(tables, unrolled, written, [])

    # Rounding in a read goes no further than that read, so bfloat16 will do. Writes add up.
    half = tokens.q.dtype == torch.bfloat16 and (_CPU_HAS_BF16 or tokens.q.device.type != "cpu")
    q = chunks.split_heads(tokens.q, torch.bfloat16 if half else dtype)
    surprise = writes.surprise(written, tables, update)
    y, readings = _read(q, written.layers, tables)
    return chunks.join_heads(y), chunks.join_heads(surprise), end, Saved(tables, unrolled, written, readings)


def backward(saved: Saved, dy: Tensor, dend: End, chunks: Blocks, update: Update) -> tuple[Tokens, Start]:
    """The gradients of the tokens and of the starting state."""
    tables, unrolled, written, readings = saved
    dtables = Tables(*map(torch.zeros_like, tables))
    if update.reads:
        dq, grads = _read_backward(readings, tables, dtables, chunks.split_heads(dy, readings[0].h.dtype))
    else:
        grads = [Layer(*map(torch.zeros_like, layer)) for layer in written.layers]
        dq = torch.zeros_like(grads[0].x)
    dk, dv, dstart = writes.write_backward(written, grads, tables, dtables, dend, chunks, update)
    dgates = (d.squeeze(-1) for d in unroll_backward(unrolled, dtables))
    return Tokens(*map(chunks.join_heads, (dq, dk, dv, *dgates))), dstart


def _read(q: Tensor, layers: list[Layer], tables: Tables) -> tuple[Tensor, list[Reading]]:
    """M(q_t) with W_t, in all chunks at once: the starting weights, plus the writes weighed as in attention.

    `[chunks, n, t, in]` to `[chunks, n, t, out]`, all in q's type.
    """
    at, readings = _flat(tables.after, q.dtype), []
    h, z = q.flatten(0, 1), None
    for layer in _flat(tuple(layers), q.dtype):
        h = h if z is None else F.silu(z)
        scores = torch.bmm(h, layer.x.mT)
        readings.append(Reading(layer, z, h, scores))
        z = y = add_start(torch.bmm(scores * at.writes, layer.delta), h, layer, at)
    y = y.unflatten(0, q.shape[:2])
    return y if len(layers) == 1 else y.add_(q), readings


def _read_backward(
    readings: list[Reading], tables: Tables, dtables: Tables, dread: Tensor
) -> tuple[Tensor, list[Layer]]:
    """Returns dq, and starts each layer's gradients."""
    dtype, chunks = tables.writes.dtype, dread.shape[:2]
    at, dat = _flat(tables.after, dread.dtype), _flat(dtables.after, dtype)
    dy, grads = dread.flatten(0, 1), list[Layer]()
    for layer, z, h, scores in reversed(readings):
        ddelta = torch.bmm((scores * at.writes).mT, dy)
        dweighted = torch.bmm(dy, layer.delta.mT)
        dat.writes.addcmul_(dweighted, scores)
        dscores = dweighted.mul_(at.writes)
        dh, dx = torch.bmm(dscores, layer.x), torch.bmm(dscores.mT, h)
        d = Layer._make([*map(torch.zeros_like, layer[:3]), dx, ddelta])
        start_backward(dy, h, layer, at, dh, d, dat)
        grads.insert(0, map_tensors(lambda x: x.to(dtype).unflatten(0, chunks), d))
        dy = dh if z is None else through_silu(dh, z, out=dh)
    dq = dy.unflatten(0, chunks)
    return dq if len(readings) == 1 else dq.add_(dread), grads


def _flat(tensors: tuple[Any, ...], dtype: torch.dtype) -> Any:
    return map_tensors(lambda x: x.flatten(0, 1).to(dtype), tensors)
