"""M(q_t) with W_t, in all chunks at once."""

from typing import NamedTuple

import triton
import triton.language as tl

from fastweights.ops._triton._tables import Shares, load_shares, store_shares
from fastweights.ops._triton._tiles import (
    Data,
    Layer,
    Layout,
    Places,
    dot,
    fine_dot,
    kernel,
    load_rows,
    load_weights,
    program,
    row_dots,
    rows_of,
    silu,
    store_rows,
    weight_pointers,
)


class Reading(NamedTuple):
    """One layer's part in the backward pass of the reads."""

    h: Data  # its input
    dy: Data  # the gradient of its output
    dx: Data
    ddelta: Data


@kernel
def read(
    places: Places,
    chunks: int,
    heads: int,
    layers: Data,
    after: Shares,
    q: Data,
    z: Data,
    y: Data,
    surprise: Data,
) -> None:
    """At depth 2, `z` gets the first layer's output."""
    layout = Layout(places, chunks, heads)
    at = program(0)
    rows, shares = rows_of(layout, at), load_shares(after, at)
    query = load_rows(q, rows, layers[0].IN)
    output, x, error = _read_layer(layers[0], layout, at, rows, shares, query)
    if len(layers) == 2:
        store_rows(z, rows, output)
        output, x, error = _read_layer(layers[1], layout, at, rows, shares, silu(output)[0].to(query.dtype))
        output += query.to(tl.float32)
    store_rows(y, rows, output)
    scale = tl.maximum(row_dots(x, x), 1.0)
    store_rows(surprise, rows, row_dots(error, error) * scale * scale / 2)


@triton.jit
def _read_layer(layer: Layer, layout: Layout, at: Data, rows: Data, shares: Shares, h: Data) -> Data:
    R, D, S = load_weights(layer, layout, at)
    x, delta = load_rows(layer.x, rows, layer.IN), load_rows(layer.delta, rows, layer.OUT)
    y = dot(h, R, shares.retention * dot(h, D) + shares.carry * dot(h, S))
    return dot(dot(h, x.T) * shares.writes, delta, y), x, delta


@kernel
def read_backward(
    places: Places,
    chunks: int,
    heads: int,
    layers: Data,
    after: Shares,
    z: Data,
    readings: Data,
    dshares: Data,
    dq: Data,
) -> None:
    """Fills `readings`, whose first h comes as q, and whose last dy comes as the gradient of y."""
    layout = Layout(places, chunks, heads)
    at = program(0)
    rows = rows_of(layout, at)
    if len(layers) == 2:
        store_rows(readings[1].h, rows, silu(load_rows(z, rows, layers[1].IN).to(tl.float32))[0])
        tl.debug_barrier()
        dh = _layer_backward(layout, at, layers[1], readings[1], after, dshares[1])
        store_rows(readings[0].dy, rows, dh * silu(load_rows(z, rows, layers[1].IN).to(tl.float32))[1])
        tl.debug_barrier()
    dh = _layer_backward(layout, at, layers[0], readings[0], after, dshares[0])
    if len(layers) == 2:
        dh += load_rows(readings[1].dy, rows, layers[0].IN)
    store_rows(dq, rows, dh)


@triton.jit
def _layer_backward(
    layout: Layout, at: Data, layer: Layer, reading: Reading, after: Shares, dshares: Shares
) -> Data:
    """It loads all its inputs, as what one layer left in the registers would spill during the other."""
    rows, shares = rows_of(layout, at), load_shares(after, at)
    h, dy = load_rows(reading.h, rows, layer.IN), load_rows(reading.dy, rows, layer.OUT)
    x, delta = load_rows(layer.x, rows, layer.IN), load_rows(layer.delta, rows, layer.OUT)
    dh, dx, ddelta, d = read_gradients(weight_pointers(layer, layout, at), x, delta, shares, h, dy)
    store_rows(reading.dx, rows, dx)
    store_rows(reading.ddelta, rows, ddelta)
    store_shares(dshares, at, d)
    return dh


@triton.jit
def read_gradients(weights: Data, x: Data, delta: Data, shares: Shares, h: Data, dy: Data) -> Data:
    """The gradients of h, x, δ and the shares in y_t = h_t W_t. The compiler drops those that go unused."""
    # A tile waits in shared memory from its load to its product, and at 128 × 128 each takes 32 KB.
    R, D, S = weights
    through_D = dot(dy, tl.load(D).T)
    through_S = dot(dy, tl.load(S).T)
    dh = dot(dy, tl.load(R).T, shares.retention * through_D + shares.carry * through_S)
    dretention, dcarry = row_dots(through_D, h), row_dots(through_S, h)
    scores, dweighted = dot(h, x.T), fine_dot(dy, delta.T)
    dscores = (dweighted * shares.writes).to(h.dtype)
    ddelta = fine_dot((scores * shares.writes).T, dy)  # On a repeated key, the solve takes its differences.
    return dot(dscores, x, dh), dot(dscores.T, h), ddelta, Shares(dretention, dcarry, dweighted * scores)
