"""The writes: the only stage that goes a chunk at a time. Each depth has a kernel for each direction."""

from typing import NamedTuple

import triton
import triton.language as tl

from fastweights.ops.triton.reads import ReadBuffers, read_gradients
from fastweights.ops.triton.tables import (
    Coefficients,
    Ending,
    load_coefficients,
    load_ending,
    store_coefficients,
    store_ending,
)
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
    row_dots,
    rows_of,
    silu,
    store_rows,
    weight_pointers,
)

# The last layer's errors e in one chunk. Each depends on the writes before it:
#
# max(1, ‖x_t‖²) e_t − Σ_{j<t} writes[t−1,j] (x_t·x_j) e_j = x_t (W_{t−1} less those writes) − target_t
#
# The right side is called the miss.


@triton.jit
def invert(x: Data, before: Coefficients) -> Data:
    """The inverse of the system, built from diagonal blocks that double in size.

    Every partial result is a part of the inverse. A power series would take as many products, but on
    a repeated key its terms grow to 10¹⁷ before they cancel.
    """
    t, j = tl.arange(0, SLOTS)[:, None], tl.arange(0, SLOTS)[None, :]
    scale = 1 / tl.maximum(row_dots(x, x), 1.0)
    coupling = dot(x, x.T) * before.writes * scale
    inverse = tl.where(t == j, 1.0, tl.where(t ^ j == 1, coupling, 0.0))
    for level in range(1, 6):
        # Entries are of order one, so float16's three extra bits are free.
        corners, half = tl.where((t ^ j) >> level == 1, coupling, 0.0).to(tl.float16), inverse.to(tl.float16)
        inverse = tl.dot(tl.dot(half, corners).to(tl.float16), half, inverse)
    # One Newton step squares the rounding error, which a repeated key would magnify.
    residual = fine_dot(coupling, inverse, tl.where(t == j, 1.0, 0.0) - inverse)
    return dot(inverse, residual.to(tl.bfloat16), inverse) * scale.T


@triton.jit
def find_miss(x: Data, R: Data, D: Data, S: Data, before: Coefficients, target: Data) -> Data:
    """A good memory's miss is a small difference of large terms, so those take the fine product."""
    return fine_dot(x, R, before.retention * fine_dot(x, D) + before.carry * dot(x, S.to(x.dtype)) - target)


@triton.jit
def system_writes(x: Data, before: Coefficients) -> Data:
    """To its gradients, the system is a read of x with W_{t−1}, if this is the table of its writes."""
    t, j = tl.arange(0, SLOTS)[:, None], tl.arange(0, SLOTS)[None, :]
    return tl.where((t == j) & (row_dots(x, x) > 1), -1.0, before.writes)


@triton.jit
def solve_gradients(weights: Data, x: Data, error: Data, before: Coefficients, dmiss: Data) -> Data:
    """The gradients of x and of the coefficients."""
    coefficients = Coefficients(before.retention, before.carry, system_writes(x, before))
    as_query, as_key, _, dbefore = read_gradients(weights, x, error, coefficients, x, dmiss)
    return as_query + as_key, dbefore


# What one chunk hands to the next: a layer's D and S in float32, or their gradients.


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


# Depth 1. The system does not depend on the state, so all chunks invert it beforehand. Value columns are
# independent, so `PARTS` programs share a memory.


@kernel
def invert_all(
    places: Places, chunks: int, heads: int, layer: Layer, coefficients: Coefficients, inverses: Data
) -> None:
    layout = Layout(places, chunks, heads)
    at = program(0)
    k = load_rows(layer.x, rows_of(layout, at), layer.IN)
    tl.store(matrix(inverses, at, SLOTS, SLOTS), invert(k, load_coefficients(coefficients, at, 1)))


@kernel
def write_linear(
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
    R = tl.load(own(layer.R, layer, PARTS))
    D, S = load_edge(start, layer, PARTS)
    for chunk in range(layout.chunks):
        at = program(0) * layout.chunks + chunk
        rows = rows_of(layout, at)
        if events(layout, at)[0]:
            D, S = first_state(start, layer, PARTS)
        record(layout, at, layer, start, end, D, S, PARTS)
        k, value = load_rows(layer.x, rows, layer.IN), load_rows(v, rows, layer.OUT, PARTS)
        miss = find_miss(k, R, D, S, load_coefficients(coefficients, at, 1), value.to(tl.float32))
        error = dot(tl.load(matrix(inverses, at, SLOTS, SLOTS)), miss)
        store_rows(layer.delta, rows, error, PARTS)
        D, S = advance(D, S, k, error, load_ending(ending, at))
    store_edge(end, layer, D, S, PARTS)


@kernel
def write_linear_backward(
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
    dD, dS = load_edge(dend, layer, PARTS)
    for step in range(layout.chunks):
        at = (program(0) + 1) * layout.chunks - 1 - step
        rows, last = rows_of(layout, at), load_ending(ending, at)
        k = load_rows(layer.x, rows, layer.IN)
        derror = error_gradient(at, rows, layer, reading, carried, dD, dS, k, last, PARTS)
        dmiss = dot(tl.load(matrix(inverses, at, SLOTS, SLOTS)).T, derror)
        store_rows(dmisses, rows, dmiss, PARTS)
        dD, dS = retreat(rows, layer, reading, dD, dS, load_coefficients(coefficients, at), last, PARTS)
        dD, dS = add_read(dD, dS, k, dmiss, load_coefficients(coefficients, at, 1))
        dD, dS = open_chunk_backward(layout, at, layer, dstart, dend, dD, dS, tl.zeros_like(dD), PARTS)
    store_edge(dstart, layer, dD, dS, PARTS)


# Depth 2. One program runs both layers of a memory.
#
# Their D and S would take half of a thread's registers. The assembler then spills, and runs the products one
# at a time. So the state runs in the buffers where it will end, and other tiles are stored and loaded again
# rather than held. Any thread may do either, so barriers keep each load after its store, and before the next.
#
# The loop is a `while`. On sm_100, Triton 3.7 moves every product's tensor memory out of a `for`, which then
# needs 1,120 of its 512 columns. The interpreter takes any `tl.condition` as true, so it gets a plain one.


class Hidden(NamedTuple):
    """Between the layers, with z the lower one's output and `back` the error carried back to it."""

    slope: Data  # SiLU′(z)
    bend: Data  # SiLU″(z) ∘ back


@kernel
def write_deep(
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
    copy_edge(starts[0], ends[0], lower)
    copy_edge(starts[1], ends[1], upper)
    at, end = program(0) * chunks, (program(0) + 1) * chunks
    while at < end if INTERPRETED else tl.condition(at < end, disable_licm=True):
        tl.debug_barrier()
        if events(layout, at)[0]:
            _restart(starts[0], ends[0], lower)
            _restart(starts[1], ends[1], upper)
            tl.debug_barrier()
        rows = rows_of(layout, at)
        k = load_rows(lower.x, rows, lower.IN)
        x, slope, bend = silu(fine_dot(k, _anchor(layout, at, lower, starts[0], ends[0])))
        store_rows(upper.x, rows, x)
        store_rows(hidden.slope, rows, slope)
        store_rows(hidden.bend, rows, bend)  # `back` is multiplied in below.

        R = tl.load(own(upper.R, upper, 1))
        D, S = load_edge(ends[1], upper, 1)
        target = load_rows(v, rows, upper.OUT).to(tl.float32) - k.to(tl.float32)
        miss = find_miss(x, R, D, S, load_coefficients(coefficients, at, 1), target)  # x is not rounded yet.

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
    D, S = first_state(start, layer, 1)
    store_edge(running, layer, D, S, 1)


@triton.jit
def _anchor(layout: Layout, at: Data, layer: Layer, start: Edge, running: Edge) -> Data:
    """The weights at which the chunk takes its hidden errors."""
    source = tl.where(events(layout, at)[1], start.anchor, running.D)
    return tl.load(own(layer.R, layer, 1)) + tl.load(own(source, layer, 1))


@triton.jit
def _advance(
    layout: Layout, at: Data, layer: Layer, start: Edge, running: Edge, x: Data, delta: Data, last: Ending
) -> None:
    D, S = load_edge(running, layer, 1)
    record(layout, at, layer, start, running, D, S, 1)
    D, S = advance(D, S, x, delta, last)
    store_edge(running, layer, D, S, 1)


@kernel
def write_deep_backward(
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
    copy_edge(dends[0], dstarts[0], lower)
    copy_edge(dends[1], dstarts[1], upper)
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
        derror = dot(dback, tl.load(own(upper.R, upper, 1)), derror)
        derror = dot(dback, stored_anchor(layout, at, upper, starts[1]), derror)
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
        dD, dS = add_read(dD, dS, x, dmiss, load_coefficients(coefficients, at, 1))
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
    dD, dS = load_edge(running, layer, 1)
    x, last = load_rows(layer.x, rows, layer.IN), load_ending(ending, at)
    return error_gradient(at, rows, layer, reading, carried, dD, dS, x, last, 1)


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
    dD, dS = load_edge(running, layer, 1)
    return retreat(
        rows, layer, reading, dD, dS, load_coefficients(coefficients, at), load_ending(ending, at), 1
    )


@triton.jit
def _open_backward(
    layout: Layout, at: Data, layer: Layer, running: Edge, dend: Edge, dD: Data, dS: Data, h: Data, dy: Data
) -> None:
    """Adds the anchor's gradient hᵀdy, and hands dD and dS to the chunk before."""
    rows = rows_of(layout, at)
    restarts, resumes, is_last = events(layout, at)
    # In all but a few chunks, the anchor is D and nothing else happens.
    plain = (restarts | resumes | is_last) == 0
    dD = outer_products(h, dy, tl.where(plain, rows, -1), layer.IN, layer.OUT, dD)
    store_edge(running, layer, dD, dS, 1)
    if not plain:
        tl.debug_barrier()
        danchor = outer_products(h, dy, rows, layer.IN, layer.OUT)
        dD, dS = load_edge(running, layer, 1)
        dD, dS = open_chunk_backward(layout, at, layer, running, dend, dD, dS, danchor, 1)
        store_edge(running, layer, dD, dS, 1)


# The gradients of the writes that no earlier chunk needs. All chunks find them at once.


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
