"""The error δ at each layer's output, for all the tokens of one chunk."""

from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from fastweights.ops._chunked._blend import add_product, product_backward
from fastweights.ops._chunked._layer import Layer, through_silu
from fastweights.ops._chunked._tables import Shares
from fastweights.ops._network import Update, delta_scale
from fastweights.ops._state import Weights


class Hidden(NamedTuple):
    """Between two layers. Each is `[n, t, dim]`."""

    z: Tensor  # the lower one's output, before SiLU
    back: Tensor  # the upper one's error, carried back to its input


class Solution(NamedTuple):
    """How "delta" found the last layer's errors."""

    gram: Tensor  # x_t·x_j
    inverse: Tensor
    xD: Tensor | None
    xS: Tensor | None


def find_errors(
    layers: list[Layer], hidden: list[Hidden], anchor: Weights, before: Shares, update: Update
) -> Solution | None:
    """Fills `hidden`, and every x and δ. The first x comes as k, and the last δ as −target."""
    for (below, layer), (z, _), W in zip(pairwise(layers), hidden, anchor, strict=False):
        torch.ops.aten.silu.out(torch.bmm(below.x, W, out=z), out=layer.x)

    last, solution = layers[-1], None
    if update.objective == "dot_product":
        if update.rule == "delta":
            last.delta.div_(delta_scale(last.x))
    elif update.rule == "minibatch":
        last.delta.baddbmm_(last.x, anchor[-1])
    else:
        solution = _solve(last, before)

    for i, (z, back) in reversed(list(enumerate(hidden))):
        rate = update.hidden_rate if layers[i + 1] is last else 1
        back.baddbmm_(layers[i + 1].delta, anchor[i + 1].mT, beta=0, alpha=rate)
        through_silu(back, z, out=layers[i].delta)
    return solution


def find_errors_backward(
    layers: list[Layer],
    grads: list[Layer],
    slopes: list[tuple[Tensor, Tensor]],
    anchor: Weights,
    danchor: Weights,
    solved: tuple[Solution, Shares, Shares] | None,
    update: Update,
) -> None:
    """Adds to the gradients, and leaves that of −target in the last δ's.

    `slopes` has SiLU′(z) and SiLU″(z) ∘ back for each `Hidden`, and is used up.
    """
    last, dlast = layers[-1], grads[-1]
    for i, (slope, bend) in enumerate(slopes):
        rate = update.hidden_rate if layers[i + 1] is last else 1
        bend.mul_(grads[i].delta)
        dback = grads[i].delta.mul_(slope)
        grads[i + 1].delta.baddbmm_(dback, anchor[i + 1], alpha=rate)
        danchor[i + 1].baddbmm_(dback.mT, layers[i + 1].delta, alpha=rate)

    if update.objective == "dot_product":
        if update.rule == "delta":
            scale = delta_scale(last.x)
            dscale = -torch.linalg.vecdot(dlast.delta.div_(scale), last.delta)[..., None]
            dlast.x.addcmul_(last.x, dscale * (scale > 1), value=2)
    elif solved is None:
        dlast.x.baddbmm_(dlast.delta, anchor[-1].mT)
        danchor[-1].baddbmm_(last.x.mT, dlast.delta)
    else:
        _solve_backward(last, dlast, *solved)

    for i, (slope, bend) in reversed(list(enumerate(slopes))):
        dz = bend.addcmul_(grads[i + 1].x, slope)
        grads[i].x.baddbmm_(dz, anchor[i].mT)
        danchor[i].baddbmm_(layers[i].x.mT, dz)


def _solve(last: Layer, before: Shares) -> Solution:
    """e_t depends on the writes before t, which makes a triangular system:

    max(1, ‖x_t‖²) e_t − Σ_{j<t} writes[t−1,j] (x_t·x_j) e_j = x_t (W_{t−1} less those writes) − target_t
    """
    x = last.x
    miss = torch.baddbmm(last.delta, x, last.W)
    products = add_product(miss, x, before.decay, last.D), add_product(miss, x, before.carry, last.S)
    gram = torch.bmm(x, x.mT)
    minus_system = gram * before.writes
    torch.clamp(_diagonal(gram), min=1, out=_diagonal(minus_system)).neg_()
    # A solve is slow beside a product, so one serves the backward pass too.
    inverse = torch.zeros_like(gram)
    _diagonal(inverse).fill_(-1)
    torch.linalg.solve_triangular(minus_system, inverse, upper=False, out=inverse)
    torch.bmm(inverse, miss, out=last.delta)
    return Solution(gram, inverse, *products)


def _solve_backward(last: Layer, d: Layer, solution: Solution, before: Shares, dbefore: Shares) -> None:
    x, dmiss = last.x, torch.bmm(solution.inverse.mT, d.delta)
    d.delta.copy_(dmiss)
    d.x.baddbmm_(dmiss, last.W.mT)
    d.W.baddbmm_(x.mT, dmiss)
    dbefore.decay.add_(product_backward(x, before.decay, last.D, solution.xD, dmiss, dx=d.x, dM=d.D))
    dbefore.carry.add_(product_backward(x, before.carry, last.S, solution.xS, dmiss, dx=d.x, dM=d.S))
    dsystem = torch.bmm(dmiss, last.delta.mT)
    dbefore.writes.addcmul_(dsystem, solution.gram)
    dgram = dsystem * before.writes
    _diagonal(dgram).addcmul_(_diagonal(dsystem), _diagonal(solution.gram) > 1, value=-1)
    d.x.baddbmm_(dgram + dgram.mT, x)


def _diagonal(matrices: Tensor) -> Tensor:
    return matrices.diagonal(dim1=-2, dim2=-1)
