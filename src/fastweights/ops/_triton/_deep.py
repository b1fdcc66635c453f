"""The pass from chunk to chunk at depth 2. One program holds both layers of a memory."""

from typing import NamedTuple

import triton
import triton.language as tl

from fastweights.ops._triton import _carry as carry
from fastweights.ops._triton._solve import find_miss, invert, solve_gradients
from fastweights.ops._triton._tables import Ending, Shares, load_ending, load_shares
from fastweights.ops._triton._tiles import (
    SLOTS,
    Data,
    Layer,
    Layout,
    dot,
    fine_dot,
    load_rows,
    load_weights,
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


@triton.jit(do_not_specialize=["layout"])
def write(
    layout: Layout,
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
    D1, S1 = carry.load_edge(starts[0], lower, 1)
    D2, S2 = carry.load_edge(starts[1], upper, 1)
    for chunk in tl.range(layout.chunks, disable_licm=True):
        at = program(0) * layout.chunks + chunk
        rows, before = rows_of(layout, at), load_shares(shares, at, 1)
        k = load_rows(lower.x, rows, lower.IN)
        D1, S1, anchor1 = carry.open_chunk(layout, at, lower, starts[0], ends[0], D1, S1, 1)
        z = fine_dot(k, tl.load(carry.own(lower.R, lower, 1)) + anchor1)
        x, slope, bend = silu(z)
        store_rows(upper.x, rows, x)
        store_rows(hidden.slope, rows, slope)

        D2, S2, anchor2 = carry.open_chunk(layout, at, upper, starts[1], ends[1], D2, S2, 1)
        R2 = tl.load(carry.own(upper.R, upper, 1))
        target = load_rows(v, rows, upper.OUT).to(tl.float32) - k.to(tl.float32)
        miss = find_miss(x, R2, D2, S2, before, target)
        x = x.to(k.dtype)
        inverse = invert(x, before)
        tl.store(matrix(inverses, at, SLOTS, SLOTS), inverse)
        error = dot(inverse, miss)
        store_rows(upper.delta, rows, error)

        back = hidden_rate * dot(error.to(k.dtype), (R2 + anchor2).T)
        store_rows(hidden.bend, rows, bend * back)
        store_rows(lower.delta, rows, slope * back)
        last = load_ending(ending, at)
        D1, S1 = carry.advance(D1, S1, k, slope * back, last)
        D2, S2 = carry.advance(D2, S2, x, error, last)
    carry.store_edge(ends[0], lower, D1, S1, 1)
    carry.store_edge(ends[1], upper, D2, S2, 1)


@triton.jit(do_not_specialize=["layout"])
def write_backward(
    layout: Layout,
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
    dD1, dS1 = carry.load_edge(dends[0], lower, 1)
    dD2, dS2 = carry.load_edge(dends[1], upper, 1)
    for step in tl.range(layout.chunks, disable_licm=True):
        at = (program(0) + 1) * layout.chunks - 1 - step
        rows, last = rows_of(layout, at), load_ending(ending, at)
        k, x = load_rows(lower.x, rows, lower.IN), load_rows(upper.x, rows, upper.IN)
        slope = load_rows(hidden.slope, rows, upper.IN).to(tl.float32)
        ddelta = carry.error_gradient(at, rows, lower, readings[0], carried[0], dD1, dS1, k, last, 1)
        dback = (hidden_rate * ddelta * slope).to(k.dtype)
        store_rows(dbacks, rows, dback)
        dz = ddelta * load_rows(hidden.bend, rows, upper.IN).to(tl.float32)

        weights = load_weights(upper, layout, at)
        derror = carry.error_gradient(at, rows, upper, readings[1], carried[1], dD2, dS2, x, last, 1)
        derror = dot(dback, carry.stored_anchor(layout, at, upper, starts[1]), dot(dback, weights[0], derror))
        dmiss = dot(tl.load(matrix(inverses, at, SLOTS, SLOTS)).T, derror)
        store_rows(dmisses, rows, dmiss)
        dmiss = dmiss.to(k.dtype)

        error, before = load_rows(upper.delta, rows, upper.OUT), load_shares(shares, at, 1)
        dx = load_rows(readings[1].dx, rows, upper.IN).to(tl.float32)
        dx += (
            carry.input_gradient(dD2, dS2, error, last) + solve_gradients(weights, x, error, before, dmiss)[0]
        )
        dz = (dz + dx * slope).to(k.dtype)
        store_rows(dzs, rows, dz)

        after = load_shares(shares, at)
        dD1, dS1 = carry.retreat(rows, lower, readings[0], dD1, dS1, after, last, 1)
        dD1, dS1 = carry.open_chunk_backward(
            layout, at, lower, dstarts[0], dends[0], dD1, dS1, dot(k.T, dz), 1
        )
        dD2, dS2 = carry.retreat(rows, upper, readings[1], dD2, dS2, after, last, 1)
        dD2, dS2 = carry.add_read(dD2, dS2, x, dmiss, before)
        danchor = dot(dback.T, error)
        dD2, dS2 = carry.open_chunk_backward(layout, at, upper, dstarts[1], dends[1], dD2, dS2, danchor, 1)
    carry.store_edge(dstarts[0], lower, dD1, dS1, 1)
    carry.store_edge(dstarts[1], upper, dD2, dS2, 1)
