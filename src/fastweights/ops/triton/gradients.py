"""The gradients of the writes that no earlier chunk needs. All chunks find them at once."""

import triton
import triton.language as tl

from fastweights.ops.triton.carry import Carried, Edge, stored_anchor
from fastweights.ops.triton.solve import solve_gradients
from fastweights.ops.triton.tables import (
    Coefficients,
    Ending,
    load_coefficients,
    load_ending,
    store_coefficients,
    store_ending,
)
from fastweights.ops.triton.tiles import (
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
    row_dots,
    rows_of,
    store_rows,
    weight_pointers,
)


@kernel
def finish(
    places: Places,
    chunks: int,
    heads: int,
    first: Layer,
    last: Layer,
    carried: Data,
    start: Edge,
    coefficients: Coefficients,
    ending: Ending,
    dmisses: Data,
    dzs: Data,
    dbefore: Coefficients,
    dendings: Data,
    dk: Data,
    dv: Data,
) -> None:
    """Adds to `dk`, which holds the reads' part. `start` is the first layer's, which may be the last."""
    layout = Layout(places, chunks, heads)
    at = program(0)
    rows = rows_of(layout, at)
    dmiss = load_rows(dmisses, rows, last.OUT)
    store_rows(dv, rows, -dmiss)
    x, error = load_rows(last.x, rows, last.IN), load_rows(last.delta, rows, last.OUT)
    dkey, d = solve_gradients(
        weight_pointers(last, layout, at), x, error, load_coefficients(coefficients, at, 1), dmiss
    )
    store_coefficients(dbefore, at, d)
    if len(carried) == 2:
        _ending_gradients(layout, at, last, carried[1], ending, dendings[1])
        dz, R = load_rows(dzs, rows, first.OUT), load_weights(first, layout, at)[0]
        dkey = dot(dz, stored_anchor(layout, at, first, start).T, dot(dz, R.T, dmiss))
    dkey += _ending_gradients(layout, at, first, carried[0], ending, dendings[0])
    store_rows(dk, rows, dkey + load_rows(dk, rows, first.IN).to(tl.float32))


@triton.jit
def _ending_gradients(
    layout: Layout, at: Data, layer: Layer, carried: Carried, ending: Ending, dending: Ending
) -> Data:
    """Stores the gradients of the `Ending`, and returns that of x."""
    rows = rows_of(layout, at)
    x, delta = load_rows(layer.x, rows, layer.IN), load_rows(layer.delta, rows, layer.OUT)
    dD = tl.load(matrix(carried.dD, at, layer.IN, layer.OUT))
    dS = tl.load(matrix(carried.dS, at, layer.IN, layer.OUT))
    _, D, S = load_weights(layer, layout, at)
    scalars = tl.sum(row_dots(D, dD)), tl.sum(row_dots(S, dD)), tl.sum(row_dots(S, dS))
    through_D, through_S = dot(delta, dD.T), dot(delta, dS.T)
    dwrites, dmomentum_writes = row_dots(through_D, x), row_dots(through_S, x)
    store_ending(dending, at, Ending(scalars[0], scalars[1], scalars[2], dwrites, dmomentum_writes))
    last = load_ending(ending, at)
    return last.writes * through_D + last.momentum_writes * through_S


@kernel
def sum_outer_products(
    places: Places, chunks: int, heads: int, pairs: Data, totals: Data, IN: tl.constexpr, OUT: tl.constexpr
) -> None:
    """Σ xᵀy over tokens and `pairs`. Programs on the second axis share out a memory's chunks."""
    layout = Layout(places, chunks, heads)
    total = tl.zeros([IN, OUT], tl.float32)
    chunk = tl.program_id(1)
    while chunk < chunks:  # In a `for`, each product would keep tensor memory of its own.
        rows = rows_of(layout, program(0) * layout.chunks + chunk)
        for i in tl.static_range(len(pairs)):
            total = outer_products(pairs[i][0], pairs[i][1], rows, IN, OUT, total)
        chunk += tl.num_programs(1)
    tl.store(matrix(totals, program(0) * tl.num_programs(1) + program(1), IN, OUT), total)
