"""The pass from chunk to chunk at depth 2. One program runs both layers of a memory.

Their D and S would take half of a thread's registers. The assembler then spills, and runs the products one
at a time. So the state runs in the buffers where it will end, and other tiles are stored and loaded again
rather than held. Any thread may do either, so barriers keep each load after its store, and before the next.

The loop is a `while`. On sm_100, Triton 3.7 moves every product's tensor memory out of a `for`, and together
they need 1,120 of its 512 columns. The interpreter takes any `tl.condition` as true, so it gets a plain one.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fastweights.ops.triton import carry
from fastweights.ops.triton.carry import Carried, Edge
from fastweights.ops.triton.reads import ReadBuffers
from fastweights.ops.triton.solve import find_miss, invert, system_writes
from fastweights.ops.triton.tables import Coefficients, Ending, load_coefficients, load_ending
from fastweights.ops.triton.tiles import (
    INTERPRETED,
    SLOTS,
    Data,
    Layer,
    Layout,
    Places,
    dot,
    fine_dot,
    kernel,
    load_rows,
    load_weights,
    matrix,
    outer_products,
    program,
    rows_of,
    silu,
    store_rows,
)


class Hidden(NamedTuple):
    """Between the layers, with z the lower one's output and `back` the error carried back to it."""

    slope: Data  # SiLU′(z)
    bend: Data  # SiLU″(z) ∘ back


@kernel
def write(
    places: Places,
    chunks: int,
    heads: int,
    lower: Layer,
    upper: Layer,
    starts: Data,
    ends: Data,
    coefficients: Coefficients,
    ending: Ending,
    inverses: Data,
    v: Data,
    hidden: Hidden,
    hidden_rate: float,
) -> None:
    layout = Layout(places, chunks, heads)
    carry.copy_edge(starts[0], ends[0], lower)
    carry.copy_edge(starts[1], ends[1], upper)
    at, end = program(0) * chunks, (program(0) + 1) * chunks
    while at < end if INTERPRETED else tl.condition(at < end, disable_licm=True):
        tl.debug_barrier()
        if carry.events(layout, at)[0]:
            _restart(starts[0], ends[0], lower)
            _restart(starts[1], ends[1], upper)
            tl.debug_barrier()
        rows = rows_of(layout, at)
        k = load_rows(lower.x, rows, lower.IN)
        x, slope, bend = silu(fine_dot(k, _anchor(layout, at, lower, starts[0], ends[0])))
        store_rows(upper.x, rows, x)
        store_rows(hidden.slope, rows, slope)
        store_rows(hidden.bend, rows, bend)  # `back` is multiplied in below.

        R = tl.load(carry.own(upper.R, upper, 1))
        D, S = carry.load_edge(ends[1], upper, 1)
        target = load_rows(v, rows, upper.OUT).to(tl.float32) - k.to(tl.float32)
        miss = find_miss(
            x, R, D, S, load_coefficients(coefficients, at, 1), target
        )  # from x before it is rounded

        tl.debug_barrier()
        x = load_rows(upper.x, rows, upper.IN)
        inverse = invert(x, load_coefficients(coefficients, at, 1))
        tl.store(matrix(inverses, at, SLOTS, SLOTS), inverse)
        error = dot(inverse, miss)
        store_rows(upper.delta, rows, error)

        back = hidden_rate * dot(error.to(k.dtype), _anchor(layout, at, upper, starts[1], ends[1]).T)
        store_rows(hidden.bend, rows, load_rows(hidden.bend, rows, upper.IN) * back)
        delta = load_rows(hidden.slope, rows, upper.IN) * back
        store_rows(lower.delta, rows, delta)

        tl.debug_barrier()
        last = load_ending(ending, at)
        _advance(layout, at, upper, starts[1], ends[1], x, error, last)
        _advance(layout, at, lower, starts[0], ends[0], k, delta, last)
        at += 1


@triton.jit
def _restart(start: Edge, running: Edge, layer: Layer) -> None:
    D, S = carry.first_state(start, layer, 1)
    carry.store_edge(running, layer, D, S, 1)


@triton.jit
def _anchor(layout: Layout, at: Data, layer: Layer, start: Edge, running: Edge) -> Data:
    """The weights at which the chunk takes its hidden errors."""
    source = tl.where(carry.events(layout, at)[1], start.anchor, running.D)
    return tl.load(carry.own(layer.R, layer, 1)) + tl.load(carry.own(source, layer, 1))


@triton.jit
def _advance(
    layout: Layout, at: Data, layer: Layer, start: Edge, running: Edge, x: Data, delta: Data, last: Ending
) -> None:
    D, S = carry.load_edge(running, layer, 1)
    carry.record(layout, at, layer, start, running, D, S, 1)
    D, S = carry.advance(D, S, x, delta, last)
    carry.store_edge(running, layer, D, S, 1)


@kernel
def write_backward(
    places: Places,
    chunks: int,
    heads: int,
    lower: Layer,
    upper: Layer,
    readings: Data,
    carried: Data,
    starts: Data,
    dstarts: Data,
    dends: Data,
    coefficients: Coefficients,
    ending: Ending,
    inverses: Data,
    dmisses: Data,
    hidden: Hidden,
    hidden_rate: float,
    dzs: Data,
    dbacks: Data,
) -> None:
    layout = Layout(places, chunks, heads)
    carry.copy_edge(dends[0], dstarts[0], lower)
    carry.copy_edge(dends[1], dstarts[1], upper)
    at, first = (program(0) + 1) * chunks, program(0) * chunks
    while at > first if INTERPRETED else tl.condition(at > first, disable_licm=True):
        at -= 1
        tl.debug_barrier()
        rows = rows_of(layout, at)
        ddelta = _error_gradient(at, rows, lower, readings[0], carried[0], dstarts[0], ending)
        store_rows(dbacks, rows, hidden_rate * ddelta * load_rows(hidden.slope, rows, upper.IN))
        store_rows(dzs, rows, ddelta * load_rows(hidden.bend, rows, upper.IN))  # dx adds its part below.
        derror = _error_gradient(at, rows, upper, readings[1], carried[1], dstarts[1], ending)

        tl.debug_barrier()
        dback = load_rows(dbacks, rows, upper.IN)
        derror = dot(dback, tl.load(carry.own(upper.R, upper, 1)), derror)
        derror = dot(dback, carry.stored_anchor(layout, at, upper, starts[1]), derror)
        dmiss = dot(tl.load(matrix(inverses, at, SLOTS, SLOTS)).T, derror)
        store_rows(dmisses, rows, dmiss)
        dx = _input_gradient(layout, at, upper, carried[1], coefficients, ending, dmiss)
        dx += load_rows(readings[1].dx, rows, upper.IN)
        store_rows(dzs, rows, load_rows(dzs, rows, upper.IN) + dx * load_rows(hidden.slope, rows, upper.IN))

        tl.debug_barrier()
        dD, dS = _retreat(at, rows, lower, readings[0], dstarts[0], coefficients, ending)
        _open_backward(layout, at, lower, dstarts[0], dends[0], dD, dS, lower.x, dzs)
        dD, dS = _retreat(at, rows, upper, readings[1], dstarts[1], coefficients, ending)
        x, dmiss = load_rows(upper.x, rows, upper.IN), load_rows(dmisses, rows, upper.OUT)
        dD, dS = carry.add_read(dD, dS, x, dmiss, load_coefficients(coefficients, at, 1))
        _open_backward(layout, at, upper, dstarts[1], dends[1], dD, dS, dbacks, upper.delta)


@triton.jit
def _error_gradient(
    at: Data,
    rows: Data,
    layer: Layer,
    reading: ReadBuffers,
    carried: Carried,
    running: Edge,
    ending: Ending,
) -> Data:
    dD, dS = carry.load_edge(running, layer, 1)
    x, last = load_rows(layer.x, rows, layer.IN), load_ending(ending, at)
    return carry.error_gradient(at, rows, layer, reading, carried, dD, dS, x, last, 1)


@triton.jit
def _input_gradient(
    layout: Layout,
    at: Data,
    layer: Layer,
    carried: Carried,
    coefficients: Coefficients,
    ending: Ending,
    dmiss: Data,
) -> Data:
    """x's gradient, from the system and the chunk's end. Gates scale the operands, so one sum takes all."""
    rows, before = rows_of(layout, at), load_coefficients(coefficients, at, 1)
    x, error = load_rows(layer.x, rows, layer.IN), load_rows(layer.delta, rows, layer.OUT)
    dscores = (dot(dmiss, error.T) * system_writes(x, before)).to(x.dtype)
    dx = dot(dscores, x, dot(dscores.T, x))
    R, D, S = load_weights(layer, layout, at)
    dx = dot(dmiss, R.T, dot(before.retention * dmiss, D.T, dot(before.carry * dmiss, S.T, dx)))
    last = load_ending(ending, at)
    dx = dot(last.writes * error, tl.load(matrix(carried.dD, at, layer.IN, layer.OUT)).T, dx)
    return dot(last.momentum_writes * error, tl.load(matrix(carried.dS, at, layer.IN, layer.OUT)).T, dx)


@triton.jit
def _retreat(
    at: Data,
    rows: Data,
    layer: Layer,
    reading: ReadBuffers,
    running: Edge,
    coefficients: Coefficients,
    ending: Ending,
) -> Data:
    dD, dS = carry.load_edge(running, layer, 1)
    return carry.retreat(
        rows, layer, reading, dD, dS, load_coefficients(coefficients, at), load_ending(ending, at), 1
    )


@triton.jit
def _open_backward(
    layout: Layout, at: Data, layer: Layer, running: Edge, dend: Edge, dD: Data, dS: Data, h: Data, dy: Data
) -> None:
    """Adds the anchor's gradient hᵀdy, and hands dD and dS to the chunk before."""
    rows = rows_of(layout, at)
    restarts, resumes, is_last = carry.events(layout, at)
    # In all but a few chunks, the anchor is D and nothing else happens.
    plain = (restarts | resumes | is_last) == 0
    dD = outer_products(h, dy, tl.where(plain, rows, -1), layer.IN, layer.OUT, dD)
    carry.store_edge(running, layer, dD, dS, 1)
    if not plain:
        tl.debug_barrier()
        danchor = outer_products(h, dy, rows, layer.IN, layer.OUT)
        dD, dS = carry.load_edge(running, layer, 1)
        dD, dS = carry.open_chunk_backward(layout, at, layer, running, dend, dD, dS, danchor, 1)
        carry.store_edge(running, layer, dD, dS, 1)
