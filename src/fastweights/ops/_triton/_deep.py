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

from fastweights.ops._triton import _carry as carry
from fastweights.ops._triton._carry import Edge
from fastweights.ops._triton._solve import find_miss, invert
from fastweights.ops._triton._tables import Ending, Shares, load_ending, load_shares
from fastweights.ops._triton._tiles import (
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
    matrix,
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
    shares: Shares,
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
        miss = find_miss(x, R, D, S, load_shares(shares, at, 1), target)  # from x before it is rounded

        tl.debug_barrier()
        x = load_rows(upper.x, rows, upper.IN)
        inverse = invert(x, load_shares(shares, at, 1))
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
