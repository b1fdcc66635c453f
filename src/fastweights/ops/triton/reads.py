"""M(q_t) with W_t, in all chunks at once."""

from typing import NamedTuple

import triton
import triton.language as tl

from fastweights.ops.triton.tables import Coefficients, load_coefficients, store_coefficients
from fastweights.ops.triton.tiles import (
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


class ReadBuffers(NamedTuple):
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
    after: Coefficients,
    q: Data,
    z: Data,
    y: Data,
    surprise: Data,
) -> None:
    """At depth 2, `z` gets the first layer's output."""
    layout = Layout(places, chunks, heads)
    at = program(0)
    rows, coefficients = rows_of(layout, at), load_coefficients(after, at)
    query = load_rows(q, rows, layers[0].IN)
    output, x, error = _read_layer(layers[0], layout, at, rows, coefficients, query)
    if len(layers) == 2:
        store_rows(z, rows, output)
        output, x, error = _read_layer(
            layers[1], layout, at, rows, coefficients, silu(output)[0].to(query.dtype)
        )
        output += query.to(tl.float32)
    store_rows(y, rows, output)
    scale = tl.maximum(row_dots(x, x), 1.0)
    store_rows(surprise, rows, row_dots(error, error) * scale * scale / 2)


@triton.jit
def _read_layer(
    layer: Layer, layout: Layout, at: Data, rows: Data, coefficients: Coefficients, h: Data
) -> Data:
    R, D, S = load_weights(layer, layout, at)
    x, delta = load_rows(layer.x, rows, layer.IN), load_rows(layer.delta, rows, layer.OUT)
    y = dot(h, R, coefficients.retention * dot(h, D) + coefficients.carry * dot(h, S))
    return dot(dot(h, x.T) * coefficients.writes, delta, y), x, delta


@kernel
def read_backward(
    places: Places,
    chunks: int,
    heads: int,
    layers: Data,
    after: Coefficients,
    z: Data,
    readings: Data,
    dcoefficients: Data,
    dq: Data,
) -> None:
    """Fills `readings`. On entry, the first layer's `h` is q, and the last layer's `dy` is y's gradient."""
    layout = Layout(places, chunks, heads)
    at = program(0)
    rows = rows_of(layout, at)
    if len(layers) == 2:
        store_rows(readings[1].h, rows, silu(load_rows(z, rows, layers[1].IN).to(tl.float32))[0])
        tl.debug_barrier()
        dh = _layer_backward(layout, at, layers[1], readings[1], after, dcoefficients[1])
        store_rows(readings[0].dy, rows, dh * silu(load_rows(z, rows, layers[1].IN).to(tl.float32))[1])
        tl.debug_barrier()
    dh = _layer_backward(layout, at, layers[0], readings[0], after, dcoefficients[0])
    if len(layers) == 2:
        dh += load_rows(readings[1].dy, rows, layers[0].IN)
    store_rows(dq, rows, dh)


@triton.jit
def _layer_backward(
    layout: Layout,
    at: Data,
    layer: Layer,
    reading: ReadBuffers,
    after: Coefficients,
    dcoefficients: Coefficients,
) -> Data:
    """It loads all its inputs, as what one layer left in the registers would spill during the other."""
    rows, coefficients = rows_of(layout, at), load_coefficients(after, at)
    h, dy = load_rows(reading.h, rows, layer.IN), load_rows(reading.dy, rows, layer.OUT)
    x, delta = load_rows(layer.x, rows, layer.IN), load_rows(layer.delta, rows, layer.OUT)
    dh, dx, ddelta, d = read_gradients(weight_pointers(layer, layout, at), x, delta, coefficients, h, dy)
    store_rows(reading.dx, rows, dx)
    store_rows(reading.ddelta, rows, ddelta)
    store_coefficients(dcoefficients, at, d)
    return dh


@triton.jit
def read_gradients(
    weights: Data, x: Data, delta: Data, coefficients: Coefficients, h: Data, dy: Data
) -> Data:
    """The gradients of h, x, δ and the coefficients in y_t = h_t W_t. The compiler drops unused ones."""
    # A tile waits in shared memory from its load to its product, and at 128 × 128 each takes 32 KB.
    R, D, S = weights
    through_D = dot(dy, tl.load(D).T)
    through_S = dot(dy, tl.load(S).T)
    dh = dot(dy, tl.load(R).T, coefficients.retention * through_D + coefficients.carry * through_S)
    dretention, dcarry = row_dots(through_D, h), row_dots(through_S, h)
    scores, dweighted = dot(h, x.T), fine_dot(dy, delta.T)
    dscores = (dweighted * coefficients.writes).to(h.dtype)
    # On a repeated key, the solve takes differences of this, so it needs the fine product.
    ddelta = fine_dot((scores * coefficients.writes).T, dy)
    return (
        dot(dscores, x, dh),
        dot(dscores.T, h),
        ddelta,
        Coefficients(dretention, dcarry, dweighted * scores),
    )
