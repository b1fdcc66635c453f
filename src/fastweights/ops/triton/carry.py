"""What one chunk hands to the next: a layer's D and S in float32, or their gradients."""

from typing import NamedTuple

import triton
import triton.language as tl

from fastweights.ops.triton.reads import ReadBuffers
from fastweights.ops.triton.tables import Coefficients, Ending
from fastweights.ops.triton.tiles import Data, Layer, Layout, dot, load_rows, matrix


class Edge(NamedTuple):
    """A layer before or after the whole call, or its gradients: float32 `[memories, IN, OUT]`."""

    D: Data
    S: Data
    anchor: Data  # the anchor − R
    initial: Data  # the initial weights − R; None after the call


class Carried(NamedTuple):
    """The gradients of D and S at each chunk's end, `[memories, chunks, IN, OUT]`."""

    dD: Data
    dS: Data


@triton.jit
def load_edge(edge: Edge, layer: Layer, PARTS: tl.constexpr) -> Data:
    return tl.load(own(edge.D, layer, PARTS)), tl.load(own(edge.S, layer, PARTS))


@triton.jit
def store_edge(edge: Edge, layer: Layer, D: Data, S: Data, PARTS: tl.constexpr) -> None:
    tl.store(own(edge.D, layer, PARTS), D)
    tl.store(own(edge.S, layer, PARTS), S)


@triton.jit
def copy_edge(source: Edge, target: Edge, layer: Layer) -> None:
    D, S = load_edge(source, layer, 1)
    store_edge(target, layer, D, S, 1)


@triton.jit
def own(matrices: Data, layer: Layer, PARTS: tl.constexpr) -> Data:
    """Pointers to this program's part of `[memories, IN, OUT]`."""
    return matrix(matrices, tl.program_id(0).to(tl.int64), layer.IN, layer.OUT, PARTS)


@triton.jit
def events(layout: Layout, at: Data) -> Data:
    """Whether the chunk starts a document, takes its anchor from the given state, and is its row's last."""
    row, chunk = at // layout.chunks // layout.heads, at % layout.chunks
    restarts = tl.load(layout.places.restarts + row * layout.chunks + chunk) != 0
    return restarts, (chunk == 0) & (restarts == 0), chunk == tl.load(layout.places.last + row)


@triton.jit
def first_state(start: Edge, layer: Layer, PARTS: tl.constexpr) -> Data:
    """D and S at the start of a document."""
    D = tl.load(own(start.initial, layer, PARTS))
    return D, tl.zeros_like(D)


@triton.jit
def record(
    layout: Layout, at: Data, layer: Layer, start: Edge, end: Edge, D: Data, S: Data, PARTS: tl.constexpr
) -> None:
    """Stores the D and S that the chunk starts from, for the other kernels; and the call's last anchor."""
    tl.store(matrix(layer.D, at, layer.IN, layer.OUT, PARTS), D)
    tl.store(matrix(layer.S, at, layer.IN, layer.OUT, PARTS), S)
    _, resumes, is_last = events(layout, at)
    if is_last:
        anchor = tl.where(resumes, tl.load(own(start.anchor, layer, PARTS)), D)
        tl.store(own(end.anchor, layer, PARTS), anchor)


@triton.jit
def open_chunk_backward(
    layout: Layout,
    at: Data,
    layer: Layer,
    dstart: Edge,
    dend: Edge,
    dD: Data,
    dS: Data,
    danchor: Data,
    PARTS: tl.constexpr,
) -> Data:
    """Sends the anchor's gradient to where the anchor came from. `dstart.initial` must start as zeros."""
    restarts, resumes, is_last = events(layout, at)
    if is_last:
        danchor += tl.load(own(dend.anchor, layer, PARTS))
    if resumes:
        tl.store(own(dstart.anchor, layer, PARTS), danchor)
    else:
        dD += danchor
    if restarts:
        total = own(dstart.initial, layer, PARTS)
        tl.store(total, tl.load(total) + dD)
        tl.debug_barrier()  # Another thread may load it next, or still be loading the dS that is dropped.
        dD, dS = tl.zeros_like(dD), tl.zeros_like(dS)
    return dD, dS


@triton.jit
def stored_anchor(layout: Layout, at: Data, layer: Layer, start: Edge) -> Data:
    """The chunk's anchor, less R."""
    if events(layout, at)[1]:
        anchor = tl.load(matrix(start.anchor, at // layout.chunks, layer.IN, layer.OUT))
        anchor = anchor.to(layer.D.dtype.element_ty)
    else:
        anchor = tl.load(matrix(layer.D, at, layer.IN, layer.OUT))
    return anchor


@triton.jit
def advance(D: Data, S: Data, x: Data, delta: Data, last: Ending) -> Data:
    """D and S at the chunk's end."""
    D = dot(x.T, delta * last.writes, last.retention * D + last.carry * S)
    return D, dot(x.T, delta * last.momentum_writes, last.momentum * S)


@triton.jit
def error_gradient(
    at: Data,
    rows: Data,
    layer: Layer,
    reading: ReadBuffers,
    carried: Carried,
    dD: Data,
    dS: Data,
    x: Data,
    last: Ending,
    PARTS: tl.constexpr,
) -> Data:
    """δ's gradient, from the reads and from the chunk's end. It stores dD and dS for the other kernels."""
    tl.store(matrix(carried.dD, at, layer.IN, layer.OUT, PARTS), dD)
    tl.store(matrix(carried.dS, at, layer.IN, layer.OUT, PARTS), dS)
    ddelta = load_rows(reading.ddelta, rows, layer.OUT, PARTS).to(tl.float32)
    return ddelta + last.writes * dot(x, dD) + last.momentum_writes * dot(x, dS)


@triton.jit
def retreat(
    rows: Data,
    layer: Layer,
    reading: ReadBuffers,
    dD: Data,
    dS: Data,
    after: Coefficients,
    last: Ending,
    PARTS: tl.constexpr,
) -> Data:
    """The gradients of D and S at the chunk's start, from its end and from its reads."""
    h, dy = load_rows(reading.h, rows, layer.IN), load_rows(reading.dy, rows, layer.OUT, PARTS)
    return add_read(last.retention * dD, last.carry * dD + last.momentum * dS, h, dy, after)


@triton.jit
def add_read(dD: Data, dS: Data, h: Data, dy: Data, coefficients: Coefficients) -> Data:
    dy = dy.to(tl.float32)
    return dot(h.T, coefficients.retention * dy, dD), dot(h.T, coefficients.carry * dy, dS)
