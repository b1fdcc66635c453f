"""The backward pass from chunk to chunk at depth 2. It carries its state and loops as `_deep.py` does."""

import triton
import triton.language as tl

from fastweights.ops._triton import _carry as carry
from fastweights.ops._triton._carry import Carried, Edge
from fastweights.ops._triton._deep import Hidden
from fastweights.ops._triton._reads import Reading
from fastweights.ops._triton._solve import system_writes
from fastweights.ops._triton._tables import Ending, Shares, load_ending, load_shares
from fastweights.ops._triton._tiles import (
    INTERPRETED,
    SLOTS,
    Data,
    Layer,
    Layout,
    Places,
    dot,
    kernel,
    load_rows,
    load_weights,
    matrix,
    outer_products,
    program,
    rows_of,
    store_rows,
)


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
    shares: Shares,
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
        dx = _input_gradient(layout, at, upper, carried[1], shares, ending, dmiss)
        dx += load_rows(readings[1].dx, rows, upper.IN)
        store_rows(dzs, rows, load_rows(dzs, rows, upper.IN) + dx * load_rows(hidden.slope, rows, upper.IN))

        tl.debug_barrier()
        dD, dS = _retreat(at, rows, lower, readings[0], dstarts[0], shares, ending)
        _open_backward(layout, at, lower, dstarts[0], dends[0], dD, dS, lower.x, dzs)
        dD, dS = _retreat(at, rows, upper, readings[1], dstarts[1], shares, ending)
        x, dmiss = load_rows(upper.x, rows, upper.IN), load_rows(dmisses, rows, upper.OUT)
        dD, dS = carry.add_read(dD, dS, x, dmiss, load_shares(shares, at, 1))
        _open_backward(layout, at, upper, dstarts[1], dends[1], dD, dS, dbacks, upper.delta)


@triton.jit
def _error_gradient(
    at: Data, rows: Data, layer: Layer, reading: Reading, carried: Carried, running: Edge, ending: Ending
) -> Data:
    dD, dS = carry.load_edge(running, layer, 1)
    x, last = load_rows(layer.x, rows, layer.IN), load_ending(ending, at)
    return carry.error_gradient(at, rows, layer, reading, carried, dD, dS, x, last, 1)


@triton.jit
def _input_gradient(
    layout: Layout, at: Data, layer: Layer, carried: Carried, shares: Shares, ending: Ending, dmiss: Data
) -> Data:
    """x's gradient, from the system and the chunk's end. Gates scale the operands, so one sum takes all."""
    rows, before = rows_of(layout, at), load_shares(shares, at, 1)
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
    at: Data, rows: Data, layer: Layer, reading: Reading, running: Edge, shares: Shares, ending: Ending
) -> Data:
    dD, dS = carry.load_edge(running, layer, 1)
    return carry.retreat(rows, layer, reading, dD, dS, load_shares(shares, at), load_ending(ending, at), 1)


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
