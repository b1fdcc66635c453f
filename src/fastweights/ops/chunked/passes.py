"""The chunked backend: matrix products in PyTorch. No token's own weights are ever built.

It has three stages: the gates' tables, the writes, and the reads. Only the writes go a chunk at a
time. Each stage's backward pass stands below it, and adds to gradients that are laid out like the
values. Autograd would keep about twice the memory, and spend as long moving it as multiplying.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from fastweights.ops.chunked import reads, writes
from fastweights.ops.chunked.products import Layer
from fastweights.ops.chunked.tables import Tables, Unrolled, unroll, unroll_backward
from fastweights.ops.layout import Blocks
from fastweights.ops.network import End, Start, Tokens, Update

# Without the instructions, products in bfloat16 take six times as long as in float32.
_CPU_HAS_BF16 = torch.cpu.get_capabilities().get("avx512_bf16", False)


class Saved(NamedTuple):
    tables: Tables
    unrolled: Unrolled
    written: writes.Written
    readings: list[reads.LayerRead]


def forward(
    tokens: Tokens, start: Start, chunks: Blocks, update: Update
) -> tuple[Tensor, Tensor, End, Saved]:
    """Reads `[batch, time, heads, dim]`, surprise `[batch, time, heads]`, and what `backward` needs."""
    heads, dtype = tokens.q.shape[2], start.weights[0].dtype
    k, v = (_to_chunks(x, chunks, dtype) for x in (tokens.k, tokens.v))
    lr, log_momentum, log_retention = (_to_chunks(gate[..., None], chunks, dtype) for gate in tokens.gates)
    filled = chunks.filled.transpose(0, 1).repeat_interleave(heads, 1)

    tables, unrolled = unroll(lr, log_momentum, log_retention, filled)
    written, end = writes.write(k, v, tables, start, chunks, update)
    if not update.reads:
        y, surprise = k.new_zeros(tokens.v.shape), k.new_zeros(tokens.lr.shape)
        return y, surprise, end, Saved(tables, unrolled, written, [])

    # Rounding in a read goes no further than that read, so bfloat16 will do. Writes add up.
    half = tokens.q.dtype == torch.bfloat16 and (_CPU_HAS_BF16 or tokens.q.device.type != "cpu")
    q = _to_chunks(tokens.q, chunks, torch.bfloat16 if half else dtype)
    surprise = writes.surprise(written, tables, update)
    y, readings = reads.read(q, written.layers, tables)
    saved = Saved(tables, unrolled, written, readings)
    return _to_tokens(y, chunks), _to_tokens(surprise, chunks), end, saved


def backward(saved: Saved, dy: Tensor, dend: End, chunks: Blocks, update: Update) -> tuple[Tokens, Start]:
    """The gradients of the tokens and of the starting state."""
    tables, unrolled, written, readings = saved
    dtables = Tables(*map(torch.zeros_like, tables))
    if update.reads:
        dy = _to_chunks(dy, chunks, readings[0].h.dtype)
        dq, grads = reads.read_backward(readings, tables, dtables, dy)
    else:
        grads = [Layer(*map(torch.zeros_like, layer)) for layer in written.layers]
        dq = torch.zeros_like(grads[0].x)
    dk, dv, dstart = writes.write_backward(written, grads, tables, dtables, dend, chunks, update)
    dgates = (d.squeeze(-1) for d in unroll_backward(unrolled, dtables))
    return Tokens(*(_to_tokens(d, chunks) for d in (dq, dk, dv, *dgates))), dstart


def _to_chunks(x: Tensor, chunks: Blocks, dtype: torch.dtype) -> Tensor:
    """`[batch, time, heads, dim]` to `[chunks, n, t, dim]`, where n is batch × heads."""
    x = chunks.split(x).permute(1, 0, 3, 2, 4)
    return x.to(dtype, memory_format=torch.contiguous_format, copy=True).flatten(1, 2)


def _to_tokens(x: Tensor, chunks: Blocks) -> Tensor:
    return chunks.join(x.unflatten(1, (len(chunks.filled), -1)).transpose(0, 1).transpose(2, 3))
