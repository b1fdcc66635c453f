"""The forward and backward passes, as sequences of kernels."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from fastweights.ops.layout import Blocks
from fastweights.ops.network import End, Start, Tokens, Update
from fastweights.ops.triton import reads, tables, writes
from fastweights.ops.triton.fit import chip_of, kernel_dtype
from fastweights.ops.triton.reads import ReadBuffers
from fastweights.ops.triton.tables import Coefficients, Ending, Gates
from fastweights.ops.triton.tiles import SLOTS, Layer, Layout, Places
from fastweights.ops.triton.writes import Carried, Edge, Hidden

_CHUNKS_PER_SUM = 16


class Saved(NamedTuple):
    q: Tensor
    gates: Gates
    coefficients: Coefficients
    ending: Ending
    layers: list[tuple[Tensor, ...]]  # without their sizes, as autograd saves only tensors
    starts: tuple[Edge, ...]
    inverses: Tensor
    hidden: Hidden | None
    z: Tensor | None


class Launcher:
    """One call's layout, with the buffers and launch grids that fit it."""

    def __init__(self, q: Tensor, chunks: Blocks) -> None:
        batch, time, heads, _ = q.shape
        _, count, width = chunks.filled.shape
        first = torch.arange(0, batch * time, time, device=q.device)[:, None]
        tokens = torch.where(chunks.filled, (chunks.token_of_slot + first).view(batch, count, width), -1)
        tokens = F.pad(tokens, (0, SLOTS.value - width), value=-1)
        restarts = chunks.filled.new_zeros(batch, count) if chunks.restarts is None else chunks.restarts
        self.layout = Layout(Places(*map(kernel_input, (tokens, restarts, chunks.last))), count, heads)
        self.q, self.memories, self.padded = q, batch * heads, chunks.mask is not None

    def per_token(self, size: int, dtype: torch.dtype | None = None) -> Tensor:
        return self.q.new_empty(*self.q.shape[:3], size, dtype=dtype)

    def per_chunk(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return self.q.new_empty(self.memories, self.layout.chunks, *shape, dtype=dtype)

    def result(self, like: Tensor) -> Tensor:
        """A buffer that the caller will see. Kernels never touch padding, so it starts at zero."""
        return torch.zeros_like(like) if self.padded else torch.empty_like(like)

    def slots(self, dimensions: int) -> Tensor:
        """A number, a column or a table for each chunk. A repeated key magnifies any rounding in these."""
        return self.per_chunk(*[SLOTS.value] * dimensions, dtype=torch.float32)

    def coefficients(self) -> Coefficients:
        return Coefficients(*map(self.slots, (1, 1, 2)))

    def ending(self) -> Ending:
        return Ending(*map(self.slots, (0, 0, 0, 1, 1)))

    def over(self, grid: tuple[int, ...], kernel: Any, **options: int) -> Callable[..., None]:
        return partial(launch_beside, self.q, kernel, grid, *self.layout, **options)

    def each_chunk(self, kernel: Any, layers: Sequence[Layer] = ()) -> Callable[..., None]:
        wide = any(layer.IN.value * layer.OUT.value > 64 * 64 for layer in layers)
        grid = (self.memories * self.layout.chunks,)
        return self.over(grid, kernel, num_warps=8 if wide else 4, num_stages=1)

    def each_memory(self, kernel: Any, layers: Sequence[Layer]) -> Callable[..., None]:
        if len(layers) == 2:
            return self.over((self.memories,), kernel, num_warps=8, num_stages=1)
        size = layers[0].IN.value
        columns, stages = _linear_plan(chip_of(self.q.device).capability, size, self.q.dtype)
        parts = size // columns
        return self.over((self.memories, parts), kernel, PARTS=parts, num_warps=4, num_stages=stages)


def forward(
    tokens: Tokens, start: Start, chunks: Blocks, update: Update
) -> tuple[Tensor, Tensor, End, Saved]:
    dtype = kernel_dtype(tokens)
    q, k, v = (kernel_input(x, dtype) for x in tokens.vectors)
    gates = Gates(*(kernel_input(gate, torch.float32) for gate in tokens.gates))
    launch = Launcher(q, chunks)
    coefficients, ending, inverses = launch.coefficients(), launch.ending(), launch.slots(2)
    launch.each_chunk(tables.unroll)(gates, coefficients, ending)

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

    common, hidden, z = (coefficients, ending, inverses, v), None, None
    if len(layers) == 1:
        launch.each_chunk(writes.invert_all)(*layers, coefficients, inverses)
        launch.each_memory(writes.write_linear, layers)(*layers, *starts, *ends, *common)
    else:
        z, *slopes = (torch.empty_like(layers[1].x) for _ in range(3))
        hidden = Hidden(*slopes)
        write = launch.each_memory(writes.write_deep, layers)
        write(*layers, starts, ends, *common, hidden, update.hidden_rate)
    y, surprise = launch.result(v), launch.result(gates.lr)
    launch.each_chunk(reads.read, layers)(_with_sizes(rounded), coefficients, q, z, y, surprise)

    last = []
    for layer, first, end, W, anchor in zip(layers, starts, ends, start.weights, start.anchor, strict=True):
        # R + (W − R) rounds, and a memory that wrote nothing must come back as it was.
        W = torch.where(end.D == first.D, W, layer.R + end.D)
        anchor = torch.where(end.anchor == first.anchor, anchor, layer.R + end.anchor)
        last.append((W, end.S, anchor))
    saved = Saved(q, gates, coefficients, ending, rounded, starts, inverses, hidden, z)
    return y, surprise, End(*zip(*last, strict=True)), saved


def backward(saved: Saved, dy: Tensor, dend: End, chunks: Blocks, update: Update) -> tuple[Tokens, Start]:
    q, gates, coefficients, ending, tensors, starts, inverses, hidden, z = saved
    launch, layers, dy = Launcher(q, chunks), _with_sizes(tensors), kernel_input(dy, q.dtype)
    dq, dk, dv = (launch.result(q) for _ in range(3))
    derror = torch.empty_like(dy, dtype=torch.float32)
    if z is None:
        readings: tuple[ReadBuffers, ...] = (ReadBuffers(q, dy, dk, derror),)
    else:
        h, dread, ddelta, dx = (torch.empty_like(z) for _ in range(4))
        readings = ReadBuffers(q, dread, dk, ddelta), ReadBuffers(h, dy, dx, derror)
    dreads = tuple(launch.coefficients() for _ in layers)
    launch.each_chunk(reads.read_backward, layers)(layers, coefficients, z, readings, dreads, dq)

    carried = tuple(Carried(torch.empty_like(layer.D), torch.empty_like(layer.S)) for layer in layers)
    dstarts = tuple(Edge(*map(torch.zeros_like, edge)) for edge in starts)
    dends = tuple(Edge._make([*map(kernel_input, parts), None]) for parts in zip(*dend, strict=True))
    # On a repeated key, the rate's gradient is a small difference between the reads' part and this one.
    dmiss, dz = torch.empty_like(derror), None
    common = coefficients, ending, inverses, dmiss
    # Each product with a layer's R, as its input and the gradient of its output.
    uses = [[(reading.h, reading.dy)] for reading in readings]
    uses[-1].append((layers[-1].x, dmiss))
    if z is None:
        write_backward = launch.each_memory(writes.write_linear_backward, layers)
        write_backward(*layers, *readings, *carried, *dstarts, *dends, *common)
    else:
        dz, dback = torch.empty_like(z), torch.empty_like(z)
        launch.each_memory(writes.write_deep_backward, layers)(
            *layers, readings, carried, starts, dstarts, dends, *common, hidden, update.hidden_rate, dz, dback
        )
        uses[0].append((layers[0].x, dz))
        uses[1].append((dback, layers[1].delta))

    dbefore, dendings = launch.coefficients(), tuple(launch.ending() for _ in layers)
    launch.each_chunk(writes.finish, layers)(
        layers[0], layers[-1], carried, starts[0], coefficients, ending, dmiss, dz, dbefore, dendings, dk, dv
    )
    dgates = Gates(*map(launch.result, gates))
    launch.each_chunk(tables.unroll_backward)(gates, coefficients, dreads, dbefore, dendings, dgates)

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
    launch.over(grid, writes.sum_outer_products, num_stages=1)(tuple(pairs), totals, *shape)
    return totals.sum(1)


def _linear_plan(capability: int | None, size: int, dtype: torch.dtype) -> tuple[int, int]:
    """The columns in each program at depth 1, and its stages. With two, it loads a chunk ahead."""
    if capability in range(100, 120):
        # Triton 3.7 cannot pipeline products in tensor memory that feed each other, as D's and S's do.
        # With 32 columns, the largest would take 608 of that memory's 512.
        return 16 if size == 128 and dtype == torch.float32 else 32, 1
    return 32, 2


def kernel_input(x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """`x`, contiguous and aligned. Triton would make another build for a view that starts off 16 bytes."""
    x = x.to(dtype or x.dtype).contiguous()
    return x.clone() if x.data_ptr() % 16 else x


def launch_beside(x: Tensor, kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
    """Runs the kernel on x's GPU. Triton would take the current one, wherever the tensors are."""
    with torch.cuda.device_of(x):
        kernel[grid](*arguments, **options)
