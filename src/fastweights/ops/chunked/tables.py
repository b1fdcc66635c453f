"""The gates of each chunk, unrolled into the coefficients of its matrix form.

With x_j a layer's input, δ_j the error at its output, W and S from the chunk's start, and D = W − R:

    W_t = W + (b_t − 1) D + c_t S − Σ_j A[t,j] θ_j x_jᵀδ_j
    S_t =                   m_t S − Σ_j E[t,j] θ_j x_jᵀδ_j

where E[t,j] = η_{j+1}…η_t, B[t,j] = β_{j+1}…β_t, m_t = η_1…η_t, b_t = β_1…β_t, A = B·E and c = B·m.
docs/architecture.md derives this.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Coefficients(NamedTuple):
    """For some tokens t, the coefficient of each term of W_t in the equation above."""

    decay: Tensor  # of D: b − 1, [..., t, 1]
    carry: Tensor  # of S: c, [..., t, 1]
    writes: Tensor  # of x_jᵀδ_j: −Aθ, [..., t, j]


class Tables(NamedTuple):
    """`Coefficients` with a row for each t from 0, and those of the last S. All start with `[chunks, n]`."""

    decay: Tensor
    carry: Tensor
    writes: Tensor
    momentum: Tensor  # m, [..., 1, 1]
    momentum_writes: Tensor  # −Eθ, [..., 1, j]

    @property
    def before(self) -> Coefficients:
        """Of W_{t−1}."""
        return self._rows(slice(-1))

    @property
    def after(self) -> Coefficients:
        """Of W_t."""
        return self._rows(slice(1, None))

    @property
    def last(self) -> Coefficients:
        return self._rows(slice(-1, None))

    def _rows(self, rows: slice) -> Coefficients:
        return Coefficients(self.decay[..., rows, :], self.carry[..., rows, :], self.writes[..., rows, :])


class Unrolled(NamedTuple):
    A: Tensor
    B: Tensor
    E: Tensor
    b: Tensor
    c: Tensor
    m: Tensor
    lr: Tensor


def unroll(
    lr: Tensor, log_momentum: Tensor, log_retention: Tensor, filled: Tensor
) -> tuple[Tables, Unrolled]:
    """From gates `[chunks, n, t, 1]`, which are zero in the slots not `filled` `[chunks, n, t]`."""
    log_retention = F.pad(log_retention, (0, 0, 1, 0))
    m, log_b = log_momentum.cumsum(-2).exp(), log_retention.cumsum(-2)
    E = _running_products(log_momentum, first_row=0)
    # An empty slot must not add the momentum to the weights once more.
    B = _running_products(log_retention, first_row=1).mul_(filled[..., None, :].to(E.dtype))
    A, c, rate = B @ E, B @ m, -lr.mT
    tables = Tables(log_b.expm1(), c, A * rate, m[..., -1:, :], E[..., -1:, :] * rate)
    return tables, Unrolled(A, B, E, log_b.exp(), c, m, lr)


def unroll_backward(unrolled: Unrolled, d: Tables) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of `lr`, `log_momentum` and `log_retention`."""
    # Every entry is a sum over paths: a write at j is carried as momentum up to i, and as weights
    # up to t. A log gate's gradient is the total of (gradient × value) over the paths that cross
    # it, which is those that end at or after it, less those that start there.
    A, B, E, b, c, m, lr = unrolled
    dE = B.mT @ (d.writes * -lr.mT)
    by_i = dE.mul_(E).sum(-1, keepdim=True) + (B.mT @ d.carry) * m
    whole = d.writes.mul_(A)
    by_t = (whole @ -lr + d.carry * c + d.decay * b)[..., 1:, :]
    into_weights, into_momentum = whole.sum(-2, keepdim=True).mT, (d.momentum_writes * E[..., -1:, :]).mT
    by_j, last_momentum = into_weights * -lr, into_momentum * -lr
    to_the_end = last_momentum.cumsum(-2) - last_momentum + d.momentum * m[..., -1:, :]
    return -into_weights - into_momentum, _sum_from(by_i - by_j) + to_the_end, _sum_from(by_t - by_i)


def _running_products(log_gate: Tensor, first_row: int) -> Tensor:
    """From log g `[..., t, 1]`, the table g_{j+1}…g_t, zero for j > t. Token 1 is in `first_row`."""
    rows = log_gate.shape[-2]
    lower = log_gate.new_ones(rows, rows - first_row).tril(-first_row)
    # Products far below rounding error become zero, as subnormal numbers are slow to multiply.
    floor = 2 * math.log(torch.finfo(log_gate.dtype).eps)
    # Each column sums its own terms: a difference of running sums loses them after a gate near zero.
    sums = (log_gate.clamp(min=2 * floor) * lower.tril(-first_row - 1)).cumsum_(-2)
    table = F.threshold(sums.clamp_min_(2 * floor).exp_(), math.exp(floor), 0.0, inplace=True)
    return table.mul_(lower)


def _sum_from(x: Tensor) -> Tensor:
    """Σ_{s ≥ t} x_s, for `[..., t, 1]`."""
    return x.flip(-2).cumsum(-2).flip(-2)


# The products that apply the tables, in the writes and the reads alike. Vectors are `[n, t, dim]`, and
# matrices `[n, in, out]`, for n memories and t tokens. On a CPU, a pass over memory costs as much as
# arithmetic. So these add in place.


class Layer(NamedTuple):
    """One layer of n memories, in every chunk; or the gradients of the same."""

    W: Tensor  # at the chunk's start, [chunks, n, in, out]
    D: Tensor  # W − R
    S: Tensor
    x: Tensor  # the layer's input for each key, [chunks, n, t, in]
    delta: Tensor  # the error at its output, [chunks, n, t, out]


def add_start(y: Tensor, h: Tensor, layer: Layer, at: Coefficients) -> Tensor:
    """Adds h_t (W + decay_t D + carry_t S) to `y`."""
    return y.baddbmm_(h, layer.W).baddbmm_(h * at.decay, layer.D).baddbmm_(h * at.carry, layer.S)


def start_backward(
    dy: Tensor, h: Tensor, layer: Layer, at: Coefficients, dh: Tensor, d: Layer, dat: Coefficients
) -> None:
    """Adds to `dh`, to the gradients of W, D and S in `d`, and to those of the coefficients in `dat`."""
    dh.baddbmm_(dy, layer.W.mT)
    d.W.baddbmm_(h.mT, dy)
    for M, dM, c, dc in (layer.D, d.D, at.decay, dat.decay), (layer.S, d.S, at.carry, dat.carry):
        dM.baddbmm_((h * c).mT, dy)
        scaling_backward(torch.bmm(dy, M.mT), h, c, dh, dc)


def scaling_backward(dscaled: Tensor, x: Tensor, c: Tensor, dx: Tensor, dc: Tensor) -> None:
    """Adds to `dx` and `dc`, from the gradient of x c, which it overwrites."""
    dx.addcmul_(dscaled, c)
    dc.add_(dscaled.mul_(x).sum(-1, keepdim=True))


def through_silu(dy: Tensor, z: Tensor, out: Tensor) -> Tensor:
    """dy ∘ SiLU′(z), in one pass."""
    return torch.ops.aten.silu_backward.grad_input(dy, z, grad_input=out)


def silu_derivatives(z: Tensor, silu: Tensor) -> tuple[Tensor, Tensor]:
    """SiLU′ = σ + (1 − σ) SiLU, and SiLU″ = (1 − σ)(2 SiLU′ − SiLU)."""
    sigmoid = torch.sigmoid(z)
    first = torch.lerp(silu, silu.new_ones(()), sigmoid)
    second = torch.lerp(silu, first, 2.0)
    return first, second.addcmul_(second, sigmoid, value=-1)
