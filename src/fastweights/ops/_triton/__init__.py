"""The Triton backend, for rule "delta" at depths 1 and 2.

It has the chunked backend's three stages: tables, writes and reads. Only the writes go a chunk at a
time, and they do no more than the next chunk needs. No kernel uses atomics, so results repeat.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import triton.language as tl
from torch import Tensor

from fastweights.ops._layout import Blocks
from fastweights.ops._network import End, Start, Tokens, Update
from fastweights.ops._triton import _deep, _gradients, _linear, _reads, _tables
from fastweights.ops._triton._carry import Carried, Edge
from fastweights.ops._triton._deep import Hidden
from fastweights.ops._triton._reads import Reading
from fastweights.ops._triton._tables import Ending, Gates, Shares
from fastweights.ops._triton._tiles import SLOTS, Layer, Layout

_SLOTS = SLOTS.value


class Saved(NamedTuple):
    q: Tensor
    gates: Gates
    shares: Shares
    ending: Ending
    layers: tuple[tuple[Tensor, ...], ...]
    starts: tuple[Edge, ...]
    inverses: Tensor
    hidden: Hidden | None
    z: Tensor | None


def forward(
    tokens: Tokens, start: Start, chunks: Blocks, update: Update
) -> tuple[Tensor, Tensor, End, Saved]:
    dtype = torch.bfloat16 if all(x.dtype == torch.bfloat16 for x in tokens[:3]) else torch.float32
    q, k, v = (x.to(dtype).contiguous() for x in tokens[:3])
    gates = Gates(*(gate.float().contiguous() for gate in tokens[3:]))
    call = _Call(q, chunks)
    shares, ending = call.shares(dtype), call.ending()
    call.each_chunk(_tables.unroll)(gates, shares, ending)

    tensors, starts, ends = [], [], []
    for W, S, anchor, initial in zip(*start, strict=True):
        R = initial.contiguous() if update.decay_to == "initial" else initial.new_zeros(initial.shape)
        x = call.vectors(W.shape[1]) if tensors else k
        tensors.append((R, call.per_chunk(W.shape[1:]), call.per_chunk(W.shape[1:]), x, call.vectors(W.shape[2])))
        starts.append(Edge(*(w.contiguous() for w in (W - R, S, anchor - R, initial - R))))
        ends.append(Edge(*(torch.empty_like(R) for _ in range(3)), None))
    layers, inverses = _layers(tensors), call.per_chunk((_SLOTS, _SLOTS))

    hidden = z = None
    if len(layers) == 1:
        call.each_chunk(_linear.invert_all)(*layers, shares, inverses)
        call.each_memory(_linear.write, layers)(*layers, *starts, *ends, shares, ending, inverses, v)
    else:
        z, *slopes = (torch.empty_like(layers[1].x) for _ in range(3))
        hidden = Hidden(*slopes)
        call.each_memory(_deep.write, layers)(
            layers, tuple(starts), tuple(ends), shares, ending, inverses, v, hidden, update.hidden_rate
        )
    y, surprise = call.result(v), call.result(gates.lr)
    call.each_chunk(_reads.read, layers)(layers, shares, q, z, y, surprise)

    last = []
    for layer, first, end, W, anchor in zip(layers, starts, ends, start.weights, start.anchor, strict=True):
        W = torch.where(end.D == first.D, W, layer.R + end.D)
        anchor = torch.where(end.anchor == first.anchor, anchor, layer.R + end.anchor)
        last.append((W, end.S, anchor))
    saved = Saved(q, gates, shares, ending, tuple(tensors), tuple(starts), inverses, hidden, z)
    return y, surprise, End(*zip(*last, strict=True)), saved


def backward(saved: Saved, dy: Tensor, dend: End, chunks: Blocks, update: Update) -> tuple[Tokens, Start]:
    q, gates, shares, ending, tensors, starts, inverses, hidden, z = saved
    call, layers, dy = _Call(q, chunks), _layers(tensors), dy.to(q.dtype).contiguous()
    dq, dk, dv = (call.result(q) for _ in range(3))
    if z is None:
        readings: tuple[Reading, ...] = (Reading(q, dy, dk, torch.empty_like(dy)),)
    else:
        h, dz, ddelta, dx = (torch.empty_like(z) for _ in range(4))
        readings = Reading(q, dz, dk, ddelta), Reading(h, dy, dx, torch.empty_like(dy))
    dreads = tuple(call.shares(torch.float32) for _ in layers)
    call.each_chunk(_reads.read_backward, layers)(layers, shares, z, readings, dreads, dq)

    carried = tuple(Carried(torch.empty_like(layer.D), torch.empty_like(layer.S)) for layer in layers)
    dstarts = tuple(Edge(*edge.D.new_zeros(4, *edge.D.shape)) for edge in starts)
    dends = tuple(Edge(*parts, None) for parts in zip(*dend, strict=True))
    dmiss, dz = torch.empty_like(dy), None
    pairs = [[(reading.h, reading.dy)] for reading in readings]
    pairs[-1].append((layers[-1].x, dmiss))
    if z is None:
        call.each_memory(_linear.write_backward, layers)(
            *layers, *readings, *carried, *dstarts, *dends, shares, ending, inverses, dmiss
        )
    else:
        dz, dback = torch.empty_like(z), torch.empty_like(z)
        call.each_memory(_deep.write_backward, layers)(
            layers, readings, carried, starts, dstarts, dends, shares, ending, inverses, hidden,
            update.hidden_rate, dmiss, dz, dback,
        )
        pairs[0].append((layers[0].x, dz))
        pairs[1].append((dback, layers[1].delta))

    dbefore, dendings = call.shares(torch.float32), tuple(call.ending() for _ in layers)
    call.each_chunk(_gradients.finish, layers)(
        layers, carried, starts[0], shares, ending, dmiss, dz, dbefore, dendings, dk, dv
    )
    dgates = Gates(*map(call.result, gates))
    call.each_chunk(_tables.unroll_backward)(gates, dreads, dbefore, dendings, dgates)

    dfirst = []
    for layer, d, dlast, uses in zip(layers, dstarts, dends, pairs, strict=True):
        dinitial = d.initial
        if update.decay_to == "initial":
            totals = d.D.new_empty(call.memories, -(-call.layout.count // 16), *d.D.shape[1:])
            _gradients.sum_outer_products[totals.shape[:2]](call.layout, tuple(uses), totals, *d.D.shape[1:])
            dinitial = totals.sum(1) + dlast.D + dlast.anchor - d.D - d.anchor
        dfirst.append((d.D, d.S, d.anchor, dinitial))
    return Tokens(dq, dk, dv, *dgates), Start(*zip(*dfirst, strict=True))


def _layers(tensors: Any) -> tuple[Layer, ...]:
    return tuple(Layer(R, *rest, *map(tl.constexpr, R.shape[1:])) for R, *rest in tensors)


class _Call:
    """One call's layout, with the buffers and launch grids that fit it."""

    def __init__(self, q: Tensor, chunks: Blocks) -> None:
        batch, time, heads, _ = q.shape
        _, count, width = chunks.filled.shape
        first = torch.arange(0, batch * time, time, device=q.device)[:, None]
        tokens = torch.where(chunks.filled, (chunks.token_of_slot + first).view(batch, count, width), -1)
        restarts = chunks.filled.new_zeros(batch, count) if chunks.restarts is None else chunks.restarts
        tokens = F.pad(tokens, (0, _SLOTS - width), value=-1)
        self.layout = Layout(tokens, restarts.contiguous(), chunks.last.contiguous(), count, heads)
        self.q, self.memories, self.padded = q, batch * heads, chunks.mask is not None

    def vectors(self, size: int) -> Tensor:
        return self.q.new_empty(*self.q.shape[:3], size)

    def result(self, like: Tensor) -> Tensor:
        """Kernels never touch padding."""
        return torch.zeros_like(like) if self.padded else torch.empty_like(like)

    def per_chunk(self, shape: tuple[int, ...], dtype: torch.dtype | None = None) -> Tensor:
        return self.q.new_empty(self.memories, self.layout.count, *shape, dtype=dtype)

    def shares(self, dtype: torch.dtype) -> Shares:
        columns = (self.per_chunk((_SLOTS,), torch.float32) for _ in range(2))
        return Shares(*columns, self.per_chunk((_SLOTS, _SLOTS), dtype))

    def ending(self) -> Ending:
        return Ending(*(self.per_chunk(shape, torch.float32) for shape in [()] * 3 + [(_SLOTS,)] * 2))

    def each_chunk(self, kernel: Any, layers: Any = ()) -> Callable[..., None]:
        wide = any(layer.IN.value * layer.OUT.value > 64 * 64 for layer in layers)
        return partial(kernel[self.memories * self.layout.count,], self.layout, num_warps=8 if wide else 4, num_stages=1)

    def each_memory(self, kernel: Any, layers: Any) -> Callable[..., None]:
        if len(layers) == 1:
            grid = self.memories, layers[0].OUT.value // _linear.COLUMNS.value
            return partial(kernel[grid], self.layout, num_warps=4, num_stages=2)
        return partial(kernel[self.memories,], self.layout, num_warps=8, num_stages=1)
