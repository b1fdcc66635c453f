"""The last layer's errors e in one chunk. Each depends on the writes before it:

max(1, ‖x_t‖²) e_t − Σ_{j<t} writes[t−1,j] (x_t·x_j) e_j = x_t (W_{t−1} less those writes) − target_t

The right side is called the miss.
"""

import triton
import triton.language as tl

from fastweights.ops.triton.reads import read_gradients
from fastweights.ops.triton.tables import Coefficients
from fastweights.ops.triton.tiles import SLOTS, Data, dot, fine_dot, row_dots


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
