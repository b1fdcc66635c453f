"""The gates of each chunk, unrolled into the coefficients of its matrix form.

With x_j a layer's input, δ_j the error at its output, and W_0 and S_0 from the chunk's start:

    W_t = b_t W_0 + c_t S_0 + (1 − b_t) R − Σ_j A[t,j] θ_j x_jᵀδ_j
    S_t =           m_t S_0               − Σ_j E[t,j] θ_j x_jᵀδ_j

where E[t,j] = η_{j+1}…η_t, B[t,j] = β_{j+1}…β_t, m_t = η_1…η_t, b_t = β_1…β_t, A = B·E and c = B·m.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastweights.ops._fused import RunningProducts
from fastweights.ops._network import DecayTo


class Tables(NamedTuple):
    """One chunk's coefficients, for n memories. `shares` weigh W_0, S_0 and R (unless R is zero)."""

    shares: Tensor  # of W_t, [2 or 3, n, t, 1]
    shares_before: Tensor  # of W_{t−1}
    writes: Tensor  # A, [n, t, j]
    lr: Tensor  # θ, [n, t, 1]
    last_retention: Tensor  # b at the chunk's end, [n, 1, 1]
    last_carry: Tensor  # c there
    last_momentum: Tensor  # m there
    last_writes: Tensor  # the last row of A, [n, j, 1]
    last_momentum_writes: Tensor  # the last row of E


def unroll(
    lr: Tensor, log_momentum: Tensor, log_retention: Tensor, filled: Tensor, decay_to: DecayTo
) -> list[Tables]:
    """The tables of each chunk, from gates `[chunks, n, t, 1]` that are zero in slots not `filled`."""
    E, B = RunningProducts.apply(log_momentum), RunningProducts.apply(log_retention)
    m, b = log_momentum.cumsum(-2).exp(), log_retention.cumsum(-2).exp()
    if not filled.all():
        # An empty slot must not add the momentum to the weights once more.
        B = B * filled.mT
    A, c = B @ E, B @ m

    def shares(b: Tensor, c: Tensor) -> Tensor:
        return torch.stack([b, c, 1 - b] if decay_to == "initial" else [b, c], 1)

    delay = (0, 0, 1, -1)
    before = shares(F.pad(b, delay, value=1.0), F.pad(c, delay))
    last = (table[..., -1:, :].mT for table in (b, c, m, A, E))
    return [Tables(*chunk) for chunk in zip(shares(b, c), before, A, lr, *last, strict=True)]
