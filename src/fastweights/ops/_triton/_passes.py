"""The forward and backward passes, as sequences of kernels."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastweights.ops._gpu._fit import kernel_dtype
from fastweights.ops._layout import Blocks
from fastweights.ops._network import End, Start, Tokens, Update
from fastweights.ops._triton import _deep, _deep_backward, _gradients, _linear, _reads, _tables
from fastweights.ops._triton._carry import Carried, Edge
from fastweights.ops._triton._deep import Hidden
from fastweights.ops._triton._launch import Launcher, kernel_input
from fastweights.ops._triton._reads import Reading
from fastweights.ops._triton._tables import Ending, Gates, Shares
from fastweights.ops._triton._tiles import Layer

_CHUNKS_PER_SUM = 16


class Saved(NamedTuple):
    q: Tensor
    gates: Gates
    shares: Shares
    ending: Ending
    layers: list[tuple[Tensor, ...]]  # without their sizes, as autograd saves only tensors
    starts: tuple[Edge, ...]
    inverses: Tensor
    hidden: Hidden | None
    z: Tensor | None


def forward(
    tokens: Tokens, start: Start, chunks: Blocks, update: Update
) -> tuple[Tensor, Tensor, End, Saved]:
    dtype = kernel_dtype(tokens)
    q, k, v = (kernel_input(x, dtype) for x in tokens[:3])
    gates = Gates(*(kernel_input(gate, torch.float32) for gate in tokens[3:]))
    launch = Launcher(q, chunks)
    shares, ending, inverses = launch.shares(), launch.ending(), launch.slots(2)
    launch.each_chunk(_tables.unroll)(gates, shares, ending)

    tensors: list[tuple[Tensor, ...]] = []
    starts: tuple[Edge, ...] = ()
    for W, S, anchor, initial in zip(*start, strict=True):
        R = kernel_input(initial) if update.decay_to == "initial" else initial.new_zeros(initial.shape)
        _, *shape = R.shape
        x = launch.per_token(shape[0]) if tensors else k
        tensors.append((R, launch.per_chunk(*shape), launch.per_chunk(*shape), x, launch.per_token(shape[1])))
        starts += (Edge(*map(kernel_input, (W - R, S, anchor - R, initial - R))),)
    # Only the writes need R in float32.
    rounded = [(R.to(dtype), *rest) for R, *rest in tensors]
    layers = _with_sizes(tensors)
    ends = tuple(Edge._make([*map(torch.empty_like, edge[:3]), None]) for edge in starts)

    common, hidden, z = (shares, ending, inverses, v), None, None
    if len(layers) == 1:
        launch.each_chunk(_linear.invert_all)(*layers, shares, inverses)
        launch.each_memory(_linear.write, layers)(*layers, *starts, *ends, *common)
    else:
        z, *slopes = (torch.empty_like(layers[1].x) for _ in range(3))
        hidden = Hidden(*slopes)
        launch.each_memory(_deep.write, layers)(*layers, starts, ends, *common, hidden, update.hidden_rate)
    y, surprise = launch.result(v), launch.result(gates.lr)
    launch.each_chunk(_reads.read, layers)(_with_sizes(rounded), shares, q, z, y, surprise)

    last = []
    for layer, first, end, W, anchor in zip(layers, starts, ends, start.weights, start.anchor, strict=True):
        # R + (W − R) rounds, and a memory that wrote nothing must come back as it was.
        W = torch.where(end.D == first.D, W, layer.R + end.D)
        anchor = torch.where(end.anchor == first.anchor, anchor, layer.R + end.anchor)
        last.append((W, end.S, anchor))
    saved = Saved(q, gates, shares, ending, rounded, starts, inverses, hidden, z)
    return y, surprise, End(*zip(*last, strict=True)), saved


def backward(saved: Saved, dy: Tensor, dend: End, chunks: Blocks, update: Update) -> tuple[Tokens, Start]:
    q, gates, shares, ending, tensors, starts, inverses, hidden, z = saved
    launch, layers, dy = Launcher(q, chunks), _with_sizes(tensors), kernel_input(dy, q.dtype)
    dq, dk, dv = (launch.result(q) for _ in range(3))
    derror = torch.empty_like(dy, dtype=torch.float32)
    if z is None:
        readings: tuple[Reading, ...] = (Reading(q, dy, dk, derror),)
    else:
        h, dread, ddelta, dx = (torch.empty_like(z) for _ in range(4))
        readings = Reading(q, dread, dk, ddelta), Reading(h, dy, dx, derror)
    dreads = tuple(launch.shares() for _ in layers)
    launch.each_chunk(_reads.read_backward, layers)(layers, shares, z, readings, dreads, dq)

    carried = tuple(Carried(torch.empty_like(layer.D), torch.empty_like(layer.S)) for layer in layers)
    dstarts = tuple(Edge(*map(torch.zeros_like, edge)) for edge in starts)
    dends = tuple(Edge._make([*map(kernel_input, parts), None]) for parts in zip(*dend, strict=True))
    # On a repeated key, the rate's gradient is a small difference between the reads' part and this one.
    dmiss, dz = torch.empty_like(derror), None
    common = shares, ending, inverses, dmiss
    # Each product with a layer's R, as its input and the gradient of its output.
    uses = [[(reading.h, reading.dy)] for reading in readings]
    uses[-1].append((layers[-1].x, dmiss))
    if z is None:
        write_backward = launch.each_memory(_linear.write_backward, layers)
        write_backward(*layers, *readings, *carried, *dstarts, *dends, *common)
    else:
        dz, dback = torch.empty_like(z), torch.empty_like(z)
        launch.each_memory(_deep_backward.write_backward, layers)(
            *layers, readings, carried, starts, dstarts, dends, *common, hidden, update.hidden_rate, dz, dback
        )
        uses[0].append((layers[0].x, dz))
        uses[1].append((dback, layers[1].delta))

    dbefore, dendings = launch.shares(), tuple(launch.ending() for _ in layers)
    launch.each_chunk(_gradients.finish, layers)(
        layers[0], layers[-1], carried, starts[0], shares, ending, dmiss, dz, dbefore, dendings, dk, dv
    )
    dgates = Gates(*map(launch.result, gates))
    launch.each_chunk(_tables.unroll_backward)(gates, shares, dreads, dbefore, dendings, dgates)

    dfirst = []
    for d, dlast, pairs in zip(dstarts, dends, uses, strict=True):
        dinitial = d.initial
        if update.decay_to == "initial":  # R is added at the end, and taken away at the start.
            dinitial = _sum_outer_products(launch, pairs) + dlast.D + dlast.anchor - d.D - d.anchor
        dfirst.append((d.D, d.S, d.anchor, dinitial))
    return Tokens(dq, dk, dv, *dgates), Start(*zip(*dfirst, strict=True))


def _with_sizes(tensors: Sequence[tuple[Tensor, ...]]) -> tuple[Layer, ...]:
    return tuple(Layer._make([R, *rest, *map(tl.constexpr, R.shape[1:])]) for R, *rest in tensors)


def _sum_outer_products(launch: Launcher, pairs: list[tuple[Tensor, Tensor]]) -> Tensor:
    grid = launch.memories, triton.cdiv(launch.layout.chunks, _CHUNKS_PER_SUM)
    shape = [x.shape[-1] for x in pairs[0]]
    totals = launch.q.new_empty(*grid, *shape, dtype=torch.float32)
    launch.over(grid, _gradients.sum_outer_products, num_stages=1)(tuple(pairs), totals, *shape)
    return totals.sum(1)
