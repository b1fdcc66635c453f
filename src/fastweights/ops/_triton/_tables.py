"""The gates of each chunk, unrolled. `_chunked/_tables.py` derives the tables and their gradients."""

from typing import NamedTuple

import triton
import triton.language as tl

from fastweights.ops._triton._tiles import (
    SLOTS,
    Data,
    Layout,
    fine_dot,
    load_rows,
    matrix,
    program,
    row_dots,
    rows_of,
    store_rows,
)


class Gates(NamedTuple):
    lr: Data
    log_momentum: Data
    log_retention: Data


class Shares(NamedTuple):
    """W_t = R + retention_t D + carry_t S + Σ_j writes[t,j] x_jᵀδ_j."""

    retention: Data  # [SLOTS, 1] in each chunk
    carry: Data
    writes: Data  # [SLOTS, SLOTS]


class Ending(NamedTuple):
    """The same for a chunk's last W, and for its last S = momentum S + Σ_j momentum_writes_j x_jᵀδ_j."""

    retention: Data  # one number in each chunk
    carry: Data
    momentum: Data
    writes: Data  # [SLOTS, 1]
    momentum_writes: Data


@triton.jit
def load_shares(shares: Shares, at: Data, LAG: tl.constexpr = 0) -> Shares:
    """Row t is that of W_{t − LAG}."""
    t = tl.arange(0, SLOTS)[:, None] - LAG
    rows, inside = at * SLOTS + t, (t >= 0) & (t < SLOTS)
    return Shares(
        tl.load(shares.retention + rows, inside, other=1.0 if LAG > 0 else 0.0),
        tl.load(shares.carry + rows, inside, other=0.0),
        tl.load(shares.writes + rows * SLOTS + tl.arange(0, SLOTS)[None, :], inside, other=0.0),
    )


@triton.jit
def store_shares(shares: Shares, at: Data, values: Shares) -> None:
    rows = at * SLOTS + tl.arange(0, SLOTS)[:, None]
    tl.store(shares.retention + rows, values.retention)
    tl.store(shares.carry + rows, values.carry)
    tl.store(matrix(shares.writes, at, SLOTS, SLOTS), values.writes)


@triton.jit
def load_ending(ending: Ending, at: Data) -> Ending:
    rows = at * SLOTS + tl.arange(0, SLOTS)[:, None]
    return Ending(
        tl.load(ending.retention + at),
        tl.load(ending.carry + at),
        tl.load(ending.momentum + at),
        tl.load(ending.writes + rows),
        tl.load(ending.momentum_writes + rows),
    )


@triton.jit
def store_ending(ending: Ending, at: Data, values: Ending) -> None:
    rows = at * SLOTS + tl.arange(0, SLOTS)[:, None]
    tl.store(ending.retention + at, values.retention)
    tl.store(ending.carry + at, values.carry)
    tl.store(ending.momentum + at, values.momentum)
    tl.store(ending.writes + rows, values.writes)
    tl.store(ending.momentum_writes + rows, values.momentum_writes)


@triton.jit(do_not_specialize=["layout"])
def unroll(layout: Layout, gates: Gates, shares: Shares, ending: Ending) -> None:
    at = program(0)
    A, _, E, b, c, m, rate = _unrolled(gates, rows_of(layout, at))
    store_shares(shares, at, Shares(b, c, A * rate.T))
    last = Ending(_last(b), _last(c), _last(m), _last_row(A) * rate, _last_row(E) * rate)
    store_ending(ending, at, last)


@triton.jit(do_not_specialize=["layout"])
def unroll_backward(
    layout: Layout, gates: Gates, dreads: Data, dmiss: Shares, dendings: Data, dgates: Gates
) -> None:
    """`dreads` and `dendings` have each layer's part of the gradient; `dmiss` is for W_{t−1}'s shares."""
    at = program(0)
    is_last = tl.arange(0, SLOTS)[:, None] == SLOTS - 1
    db, dc, dwrites = load_shares(dmiss, at, -1)
    dm, dmomentum_writes = 0.0, 0.0
    for i in tl.static_range(len(dreads)):
        dread, dlast = load_shares(dreads[i], at), load_ending(dendings[i], at)
        db += dread.retention + tl.where(is_last, dlast.retention, 0.0)
        dc += dread.carry + tl.where(is_last, dlast.carry, 0.0)
        dwrites += dread.writes + tl.where(is_last, dlast.writes.T, 0.0)
        dm += dlast.momentum
        dmomentum_writes += dlast.momentum_writes

    rows = rows_of(layout, at)
    A, B, E, b, c, m, rate = _unrolled(gates, rows)
    by_i = row_dots(fine_dot(B.T, dwrites * rate.T), E) + _column_sums(B * dc) * m
    by_t = row_dots(dwrites * A, rate.T) + dc * c + db * b
    into_weights, into_momentum = _column_sums(dwrites * A), dmomentum_writes * _last_row(E)
    by_j, last_momentum = into_weights * rate, into_momentum * rate
    to_the_end = _sum_to(last_momentum) - last_momentum + dm * _last(m)
    store_rows(dgates.lr, rows, -into_weights - into_momentum)
    store_rows(dgates.log_momentum, rows, _sum_from(by_i - by_j) + to_the_end)
    store_rows(dgates.log_retention, rows, _sum_from(by_t - by_i))


@triton.jit
def _unrolled(gates: Gates, rows: Data) -> Data:
    log_momentum = load_rows(gates.log_momentum, rows, 1)
    log_retention = load_rows(gates.log_retention, rows, 1)
    m, b = tl.exp(_sum_to(log_momentum)), tl.exp(_sum_to(log_retention))
    E = _running_products(log_momentum)
    B = tl.where(rows.T >= 0, _running_products(log_retention), 0.0)
    return fine_dot(B, E), B, E, b, row_dots(B, m.T), m, -load_rows(gates.lr, rows, 1)


@triton.jit
def _running_products(log_gate: Data) -> Data:
    t, j = tl.arange(0, SLOTS)[:, None], tl.arange(0, SLOTS)[None, :]
    return tl.where(t >= j, tl.exp(tl.cumsum(tl.where(t > j, log_gate, 0.0), 0)), 0.0)


@triton.jit
def _column_sums(table: Data) -> Data:
    return tl.sum(table, 0)[:, None]


@triton.jit
def _last_row(table: Data) -> Data:
    return _column_sums(tl.where(tl.arange(0, SLOTS)[:, None] == SLOTS - 1, table, 0.0))


@triton.jit
def _last(column: Data) -> Data:
    return tl.sum(_last_row(column))


@triton.jit
def _sum_to(column: Data) -> Data:
    """Σ_{s ≤ t}. Triton 3.6 cannot compile `tl.cumsum` of a column."""
    t, s = tl.arange(0, SLOTS)[:, None], tl.arange(0, SLOTS)[None, :]
    return tl.sum(tl.where(s <= t, column.T, 0.0), 1, keep_dims=True)


@triton.jit
def _sum_from(column: Data) -> Data:
    """Σ_{s ≥ t}."""
    t, s = tl.arange(0, SLOTS)[:, None], tl.arange(0, SLOTS)[None, :]
    return tl.sum(tl.where(s >= t, column.T, 0.0), 1, keep_dims=True)
