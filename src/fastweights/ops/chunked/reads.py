"""M(q_t) with W_t, in all chunks at once: the starting weights, plus the writes weighed as in attention."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastweights.ops.chunked.products import Layer, add_product, product_backward, through_silu
from fastweights.ops.chunked.tables import Coefficients, Tables


class LayerRead(NamedTuple):
    """One layer's part in the reads, with chunks and memories in one dimension."""

    layer: Layer
    z: Tensor | None  # the output of the layer below
    h: Tensor  # this layer's input
    scores: Tensor  # h_t·x_j
    hD: Tensor | None
    hS: Tensor | None


def read(q: Tensor, layers: list[Layer], tables: Tables) -> tuple[Tensor, list[LayerRead]]:
    """`[chunks, n, t, in]` to `[chunks, n, t, out]`, all in q's type."""
    coefficients, readings = Coefficients(*_flat(tables.after, q.dtype)), []
    h, z = q.flatten(0, 1), None
    for layer in (Layer(*_flat(layer, q.dtype)) for layer in layers):
        h = h if z is None else F.silu(z)
        scores = torch.bmm(h, layer.x.mT)
        y = torch.bmm(scores * coefficients.writes, layer.delta).baddbmm_(h, layer.W)
        products = (
            add_product(y, h, coefficients.decay, layer.D),
            add_product(y, h, coefficients.carry, layer.S),
        )
        readings.append(LayerRead(layer, z, h, scores, *products))
        z = y
    y = y.unflatten(0, q.shape[:2])
    return y if len(layers) == 1 else y.add_(q), readings


def read_backward(
    readings: list[LayerRead], tables: Tables, dtables: Tables, dread: Tensor
) -> tuple[Tensor, list[Layer]]:
    """Returns dq, and starts each layer's gradients."""
    dtype, chunks = tables.writes.dtype, dread.shape[:2]
    coefficients, dcoefficients = (
        Coefficients(*_flat(tables.after, dread.dtype)),
        Coefficients(*_flat(dtables.after, dtype)),
    )
    dy, grads = dread.flatten(0, 1), list[Layer]()
    for layer, z, h, scores, hD, hS in reversed(readings):
        ddelta = torch.bmm((scores * coefficients.writes).mT, dy)
        dweighted = torch.bmm(dy, layer.delta.mT)
        dcoefficients.writes.addcmul_(dweighted, scores)
        dscores = dweighted.mul_(coefficients.writes)
        dh = torch.bmm(dscores, layer.x).baddbmm_(dy, layer.W.mT)
        dD, dS = torch.zeros_like(layer.D), torch.zeros_like(layer.S)
        dcoefficients.decay.add_(product_backward(h, coefficients.decay, layer.D, hD, dy, dx=dh, dM=dD))
        dcoefficients.carry.add_(product_backward(h, coefficients.carry, layer.S, hS, dy, dx=dh, dM=dS))
        d = Layer(torch.bmm(h.mT, dy), dD, dS, torch.bmm(dscores.mT, h), ddelta)
        grads.insert(0, Layer(*(x.to(dtype).unflatten(0, chunks) for x in d)))
        dy = dh if z is None else through_silu(dh, z, out=dh)
    dq = dy.unflatten(0, chunks)
    return dq if len(readings) == 1 else dq.add_(dread), grads


def _flat(tensors: tuple[Tensor, ...], dtype: torch.dtype) -> list[Tensor]:
    return [x.flatten(0, 1).to(dtype) for x in tensors]
