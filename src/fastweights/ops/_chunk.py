"""One chunk in matrix products, with its backward pass by hand. No token's own weights are ever built.

A chunk has three stages: it finds its writes, reads with them, and advances the state. Each stage's
backward pass stands below it, and adds to gradients held in the same structures as the values.
Autograd would keep about twice the memory, and spend as long moving it as multiplying.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from fastweights.ops import _network as network
from fastweights.ops._blend import add_blend, add_outer_products, blend_backward, inner_product
from fastweights.ops._network import Update
from fastweights.ops._state import Weights
from fastweights.ops._tables import Tables

_UNSET: Any = None


@dataclass
class _Layer:
    """One layer of n memories during a chunk. Matrices are `[n, in, out]`, and vectors `[n, t, dim]`."""

    W: Tensor
    S: Tensor
    R: Tensor | None  # None is zero
    anchor: Tensor
    # Token j adds x_jᵀ step_j to the momentum: x is the layer's input for the key, and step is −θδ.
    x: Tensor = _UNSET
    step: Tensor = _UNSET
    h: Tensor = _UNSET  # the layer's input for the query
    scores: Tensor = _UNSET  # h_t·x_j
    # Above the first layer, x and h are SiLU(z) = z σ(z).
    x_sigmoid: Tensor = _UNSET
    h_sigmoid: Tensor = _UNSET
    x_step: Tensor = _UNSET  # the step, carried back to x
    # In the last layer: e, and under "delta" the matrices that give it.
    error: Tensor = _UNSET
    gram: Tensor = _UNSET
    system: Tensor = _UNSET

    @property
    def bases(self) -> tuple[Tensor, ...]:
        return (self.W, self.S) if self.R is None else (self.W, self.S, self.R)


def run_chunk(
    q: Tensor, k: Tensor, v: Tensor, table: Tables, update: Update, *, start: Sequence[Weights]
) -> tuple[Tensor, Tensor, Weights, Weights]:
    """Reads `[n, t, out]`, surprise `[n, t]`, and the last W and S. `start` is W, S, R and the anchor."""
    weights: list[Tensor | None] = []
    for W, S, R, anchor in zip(*start, strict=True):
        weights += [W, S, R if update.decay_to == "initial" else None, None if anchor is W else anchor]
    y, surprise, *end = _Chunk.apply(update, q, k, v, *table, *weights)
    return y, surprise, tuple(end[::2]), tuple(end[1::2])


class _Chunk(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, update: Update, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, ...]:
        table, weights = _split(rest, 4)
        layers = [_Layer(W, S, R, W if anchor is None else anchor) for W, S, R, anchor in weights]
        surprise = _find_writes(layers, k, v, table, update)
        y = _read(layers, q, table)
        end = [matrix for layer in layers for matrix in _advance(layer, table)]

        ctx.update, ctx.anchored_at_start = update, [anchor is None for *_, anchor in weights]
        ctx.save_for_backward(*table, *(x for layer in layers for x in vars(layer).values()))
        ctx.mark_non_differentiable(surprise)
        return y, surprise, *end

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor, _: Tensor, *dend: Tensor) -> tuple[Tensor | None, ...]:
        table, saved = _split(ctx.saved_tensors, len(fields(_Layer)))
        layers, dtable = [_Layer(*values) for values in saved], Tables(*map(torch.zeros_like, table))
        grads = []
        for layer, dW, dS, at_start in zip(layers, dend[::2], dend[1::2], ctx.anchored_at_start, strict=True):
            grads.append(_advance_backward(layer, table, dtable, dW, dS))
            if not at_start:
                grads[-1].anchor = torch.zeros_like(dW)
        dq = _read_backward(layers, grads, table, dtable, dy.contiguous())
        dk, dv = _find_writes_backward(layers, grads, table, dtable, ctx.update)
        dweights = (x for d in grads for x in (d.W, d.S, d.R, None if d.anchor is d.W else d.anchor))
        return None, dq, dk, dv, *dtable, *dweights


def _split(tensors: Sequence[Any], per_layer: int) -> tuple[Tables, list[Sequence[Any]]]:
    first = len(Tables._fields)
    return Tables(*tensors[:first]), [
        tensors[i : i + per_layer] for i in range(first, len(tensors), per_layer)
    ]


def _find_writes(layers: list[_Layer], k: Tensor, v: Tensor, table: Tables, update: Update) -> Tensor:
    """Sets every layer's x and step, and returns each token's surprise."""
    layers[0].x, last = k, layers[-1]
    for below, layer in pairwise(layers):
        layer.x, layer.x_sigmoid = _silu(torch.bmm(below.x, below.anchor))

    minus_target = -v if len(layers) == 1 else k - v
    if update.rule == "minibatch":
        miss = last.error = minus_target.baddbmm_(last.x, last.anchor)
    else:
        # e_t depends on the writes before t, which makes a triangular system:
        #   max(1, ‖x_t‖²) e_t + Σ_{j<t} A[t−1,j] θ_j (x_t·x_j) e_j = unwritten_t − target_t
        scale = network.delta_scale(last.x)
        last.gram = torch.bmm(last.x, last.x.mT)
        last.system = _writes_before(table).mul_(table.lr.mT).mul_(last.gram)
        _diagonal(last.system).copy_(scale)
        unwritten_miss = add_blend(minus_target, last.x, table.shares_before, last.bases)
        last.error = _solve(last.system, unwritten_miss, upper=False)
        miss = last.error * scale

    last.step = last.error * -table.lr
    for below, layer in reversed(list(pairwise(layers))):
        step = layer.step * update.hidden_rate if layer is last else layer.step
        layer.x_step = torch.bmm(step, layer.anchor.mT)
        below.step = _silu_slope(layer.x, layer.x_sigmoid).mul_(layer.x_step)
    return network.surprise(miss)


def _find_writes_backward(
    layers: list[_Layer], grads: list[_Layer], table: Tables, dtable: Tables, update: Update
) -> tuple[Tensor, Tensor]:
    """Returns dk and dv."""
    last, dlast = layers[-1], grads[-1]
    activations = []
    for layer, (dbelow, d) in zip(layers[1:], pairwise(grads), strict=True):
        slope, rate = _silu_slope(layer.x, layer.x_sigmoid), update.hidden_rate if layer is last else 1
        dx_step = dbelow.step * slope
        d.step.baddbmm_(dx_step, layer.anchor, alpha=rate)
        d.anchor.baddbmm_(dx_step.mT, layer.step, alpha=rate)
        # SiLU″ = (1 − σ)(2 SiLU′ − SiLU)
        dz = dx_step.mul_(2).addcmul_(dbelow.step, layer.x, value=-1).mul_(layer.x_step)
        activations.append((dz.addcmul_(dz, layer.x_sigmoid, value=-1), slope))

    dtable.lr.sub_((dlast.step * last.error).sum(-1, keepdim=True))
    dmiss = dlast.step.mul_(-table.lr)
    if update.rule == "minibatch":
        dlast.x.baddbmm_(dmiss, last.anchor.mT)
        dlast.anchor.baddbmm_(last.x.mT, dmiss)
    else:
        dmiss = _solve(last.system.mT, dmiss, upper=True)
        blend_backward(dlast.x, dtable.shares_before, last.x, table.shares_before, last.bases, dmiss)
        add_outer_products(dlast.bases, last.x, table.shares_before, dmiss)
        minus_dsystem = torch.bmm(dmiss, last.error.mT)
        dtable.writes[:, :-1].addcmul_((minus_dsystem * last.gram)[:, 1:], table.lr.mT, value=-1)
        minus_dgram = _writes_before(table).mul_(minus_dsystem)
        dtable.lr.sub_((minus_dgram * last.gram).sum(1, keepdim=True).mT)
        minus_dgram.mul_(table.lr.mT)
        _diagonal(minus_dgram).copy_(_diagonal(minus_dsystem) * (_diagonal(last.system) > 1))
        dlast.x.baddbmm_(minus_dgram + minus_dgram.mT, last.x, alpha=-1)

    for below, (dbelow, d), (dz, slope) in reversed(
        list(zip(layers, pairwise(grads), activations, strict=False))
    ):
        dz.addcmul_(d.x, slope)
        dbelow.x.baddbmm_(dz, below.anchor.mT)
        dbelow.anchor.baddbmm_(below.x.mT, dz)
    return grads[0].x if len(layers) == 1 else grads[0].x.add_(dmiss), dmiss.neg_()


def _read(layers: list[_Layer], q: Tensor, table: Tables) -> Tensor:
    """M(q_t) with W_t: each layer's starting weights, plus the chunk's writes weighed as in attention."""
    y = q
    for layer in layers:
        layer.h, layer.h_sigmoid = (y, _UNSET) if y is q else _silu(y)
        layer.scores = torch.bmm(layer.h, layer.x.mT)
        y = add_blend(torch.bmm(layer.scores * table.writes, layer.step), layer.h, table.shares, layer.bases)
    return y if len(layers) == 1 else y.add_(q)


def _read_backward(
    layers: list[_Layer], grads: list[_Layer], table: Tables, dtable: Tables, dread: Tensor
) -> Tensor:
    """Returns dq."""
    dy = dread
    for layer, d in zip(reversed(layers), reversed(grads), strict=True):
        d.step.baddbmm_((layer.scores * table.writes).mT, dy)
        dweighted = torch.bmm(dy, layer.step.mT)
        dtable.writes.addcmul_(dweighted, layer.scores)
        dscores = dweighted.mul_(table.writes)
        d.x.baddbmm_(dscores.mT, layer.h)
        dh = torch.bmm(dscores, layer.x)
        blend_backward(dh, dtable.shares, layer.h, table.shares, layer.bases, dy)
        add_outer_products(d.bases, layer.h, table.shares, dy)
        dy = dh if layer.h_sigmoid is None else dh.mul_(_silu_slope(layer.h, layer.h_sigmoid))
    return dy if len(layers) == 1 else dy.add_(dread)


def _advance(layer: _Layer, table: Tables) -> tuple[Tensor, Tensor]:
    """The layer's W and S at the chunk's end."""
    b, c = table.shares[:2, :, -1:]
    decayed = layer.W * b if layer.R is None else torch.lerp(layer.R, layer.W, b)
    end = decayed.addcmul_(layer.S, c), layer.S * table.last_momentum
    add_outer_products(end, layer.x, table.last_writes, layer.step)
    return end


def _advance_backward(layer: _Layer, table: Tables, dtable: Tables, dW: Tensor, dS: Tensor) -> _Layer:
    """Starts the layer's gradients, from those of its last W and S."""
    for dshare, basis in zip(dtable.shares[:, :, -1:], layer.bases, strict=True):
        dshare.add_(inner_product(dW, basis))
    dtable.last_momentum.add_(inner_product(dS, layer.S))
    dW_0, dS_0, *dR = (dW * share for share in table.shares[:, :, -1:])
    d = _Layer(dW_0, dS_0.addcmul_(dS, table.last_momentum), dR[0] if dR else None, anchor=dW_0)
    d.x = torch.zeros_like(layer.x)
    blend_backward(d.x, dtable.last_writes, layer.x, table.last_writes, (dW, dS), layer.step)
    d.step = add_blend(torch.zeros_like(layer.step), layer.x, table.last_writes, (dW, dS))
    return d


def _silu(z: Tensor) -> tuple[Tensor, Tensor]:
    """SiLU(z), in z's place, and σ(z). The two give every derivative without another exponential."""
    sigmoid = torch.sigmoid(z)
    return z.mul_(sigmoid), sigmoid


def _silu_slope(silu: Tensor, sigmoid: Tensor) -> Tensor:
    return (sigmoid + silu).addcmul_(sigmoid, silu, value=-1)


def _writes_before(table: Tables) -> Tensor:
    """A[t−1, j]."""
    return F.pad(table.writes, (0, 0, 1, -1))


def _diagonal(matrices: Tensor) -> Tensor:
    return matrices.diagonal(dim1=1, dim2=2)[..., None]


def _solve(system: Tensor, right_side: Tensor, upper: bool) -> Tensor:
    """Solves in the right side's place. A new result would be column-major, which slows all that follows."""
    return torch.linalg.solve_triangular(system, right_side, upper=upper, out=right_side)
