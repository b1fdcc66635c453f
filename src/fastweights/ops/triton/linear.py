"""The pass from chunk to chunk at depth 1.

The system does not depend on the state, so all chunks invert it beforehand. Value columns are
independent, so `PARTS` programs share a memory.
"""

import triton.language as tl

from fastweights.ops.triton import carry
from fastweights.ops.triton.carry import Carried, Edge
from fastweights.ops.triton.reads import ReadBuffers
from fastweights.ops.triton.solve import find_miss, invert
from fastweights.ops.triton.tables import Coefficients, Ending, load_coefficients, load_ending
from fastweights.ops.triton.tiles import (
    SLOTS,
    Data,
    Layer,
    Layout,
    Places,
    dot,
    kernel,
    load_rows,
    matrix,
    program,
    rows_of,
    store_rows,
)


@kernel
def invert_all(
    places: Places, chunks: int, heads: int, layer: Layer, coefficients: Coefficients, inverses: Data
) -> None:
    layout = Layout(places, chunks, heads)
    at = program(0)
    k = load_rows(layer.x, rows_of(layout, at), layer.IN)
    tl.store(matrix(inverses, at, SLOTS, SLOTS), invert(k, load_coefficients(coefficients, at, 1)))


@kernel
def write(
    places: Places,
    chunks: int,
    heads: int,
    layer: Layer,
    start: Edge,
    end: Edge,
    coefficients: Coefficients,
    ending: Ending,
    inverses: Data,
    v: Data,
    PARTS: tl.constexpr,
) -> None:
    layout = Layout(places, chunks, heads)
    R = tl.load(carry.own(layer.R, layer, PARTS))
    D, S = carry.load_edge(start, layer, PARTS)
    for chunk in range(layout.chunks):
        at = program(0) * layout.chunks + chunk
        rows = rows_of(layout, at)
        if carry.events(layout, at)[0]:
            D, S = carry.first_state(start, layer, PARTS)
        carry.record(layout, at, layer, start, end, D, S, PARTS)
        k, value = load_rows(layer.x, rows, layer.IN), load_rows(v, rows, layer.OUT, PARTS)
        miss = find_miss(k, R, D, S, load_coefficients(coefficients, at, 1), value.to(tl.float32))
        error = dot(tl.load(matrix(inverses, at, SLOTS, SLOTS)), miss)
        store_rows(layer.delta, rows, error, PARTS)
        D, S = carry.advance(D, S, k, error, load_ending(ending, at))
    carry.store_edge(end, layer, D, S, PARTS)


@kernel
def write_backward(
    places: Places,
    chunks: int,
    heads: int,
    layer: Layer,
    reading: ReadBuffers,
    carried: Carried,
    dstart: Edge,
    dend: Edge,
    coefficients: Coefficients,
    ending: Ending,
    inverses: Data,
    dmisses: Data,
    PARTS: tl.constexpr,
) -> None:
    layout = Layout(places, chunks, heads)
    dD, dS = carry.load_edge(dend, layer, PARTS)
    for step in range(layout.chunks):
        at = (program(0) + 1) * layout.chunks - 1 - step
        rows, last = rows_of(layout, at), load_ending(ending, at)
        k = load_rows(layer.x, rows, layer.IN)
        derror = carry.error_gradient(at, rows, layer, reading, carried, dD, dS, k, last, PARTS)
        dmiss = dot(tl.load(matrix(inverses, at, SLOTS, SLOTS)).T, derror)
        store_rows(dmisses, rows, dmiss, PARTS)
        dD, dS = carry.retreat(rows, layer, reading, dD, dS, load_coefficients(coefficients, at), last, PARTS)
        dD, dS = carry.add_read(dD, dS, k, dmiss, load_coefficients(coefficients, at, 1))
        dD, dS = carry.open_chunk_backward(layout, at, layer, dstart, dend, dD, dS, tl.zeros_like(dD), PARTS)
    carry.store_edge(dstart, layer, dD, dS, PARTS)
