"""The gates of each chunk, unrolled. `chunked/tables.py` derives the tables and their gradients."""

from typing import NamedTuple

import triton
import triton.language as tl

from fastweights.ops.triton.tiles import (
    SLOTS,
    Data,
    Layout,
    Places,
    fine_dot,
    kernel,
    load_rows,
    matrix,
    program,
    row_dots,
    rows_of,
    store_rows,
)

_LOG_ZERO = tl.constexpr(-200.0)  # its exponential is zero in float32


class Gates(NamedTuple):
    lr: Data
    log_momentum: Data
    log_retention: Data


class Coefficients(NamedTuple):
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
def load_coefficients(coefficients: Coefficients, at: Data, LAG: tl.constexpr = 0) -> Coefficients:
    """Row t is that of W_{t − LAG}."""
    t = tl.arange(0, SLOTS)[:, None] - LAG
    rows, inside = at * SLOTS + t, (t >= 0) & (t < SLOTS)
    return Coefficients(
        tl.load(coefficients.retention + rows, inside, other=1.0 if LAG > 0 else 0.0),
        tl.load(coefficients.carry + rows, inside, other=0.0),
        tl.load(coefficients.writes + rows * SLOTS + tl.arange(0, SLOTS)[None, :], inside, other=0.0),
    )


@triton.jit
def store_coefficients(coefficients: Coefficients, at: Data, values: Coefficients) -> None:
    rows = at * SLOTS + tl.arange(0, SLOTS)[:, None]
    tl.store(coefficients.retention + rows, values.retention)
    tl.store(coefficients.carry + rows, values.carry)
    tl.store(matrix(coefficients.writes, at, SLOTS, SLOTS), values.writes)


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


@kernel
def unroll(
    places: Places, chunks: int, heads: int, gates: Gates, coefficients: Coefficients, ending: Ending
) -> None:
    layout = Layout(places, chunks, heads)
    at = program(0)
    rows = rows_of(layout, at)
    log_m, log_b = _log_products(gates.log_momentum, rows), _log_products(gates.log_retention, rows)
    m, rate = _exp(log_m), -load_rows(gates.lr, rows, 1)
    B = tl.where(rows.T >= 0, _running_products(log_b), 0.0)
    table = fine_dot(B, _running_products(log_m)) * rate.T
    store_coefficients(coefficients, at, Coefficients(_exp(log_b), row_dots(B, m.T), table))

    tl.debug_barrier()  # Loading the last row back costs less than picking it out of a tile.
    last = (at + 1) * SLOTS - 1
    b, c = tl.load(coefficients.retention + last), tl.load(coefficients.carry + last)
    writes = tl.load(coefficients.writes + last * SLOTS + tl.arange(0, SLOTS)[:, None])
    store_ending(ending, at, Ending(b, c, _last(m), writes, _exp(_last(log_m) - log_m) * rate))


@kernel
def unroll_backward(
    places: Places,
    chunks: int,
    heads: int,
    gates: Gates,
    coefficients: Coefficients,
    dreads: Data,
    dmiss: Coefficients,
    dendings: Data,
    dgates: Gates,
) -> None:
    """`dreads` and `dendings` have each layer's part of the gradient; `dmiss` has that of W_{t−1}."""
    layout = Layout(places, chunks, heads)
    at = program(0)
    is_last = tl.arange(0, SLOTS)[:, None] == SLOTS - 1
    db, dc, dwrites = load_coefficients(dmiss, at, -1)
    dm, dmomentum_writes = 0.0, 0.0
    for i in tl.static_range(len(dreads)):
        dread, dlast = load_coefficients(dreads[i], at), load_ending(dendings[i], at)
        db += dread.retention + tl.where(is_last, dlast.retention, 0.0)
        dc += dread.carry + tl.where(is_last, dlast.carry, 0.0)
        dwrites += dread.writes + tl.where(is_last, dlast.writes.T, 0.0)
        dm += dlast.momentum
        dmomentum_writes += dlast.momentum_writes
    b, c, writes = load_coefficients(coefficients, at)
    by_t = row_dots(dwrites, writes) + dc * c + db * b

    rows = rows_of(layout, at)
    log_m, log_b = _log_products(gates.log_momentum, rows), _log_products(gates.log_retention, rows)
    m, rate = _exp(log_m), -load_rows(gates.lr, rows, 1)
    B_T = tl.where(rows >= 0, _running_products(log_b).T, 0.0)
    through_B = row_dots(B_T, dc.T)
    paths = fine_dot(B_T, dwrites) * _running_products(log_m)
    by_i = row_dots(paths, rate.T) + through_B * m
    into_weights = tl.sum(paths, 0)[:, None]
    into_momentum = dmomentum_writes * _exp(_last(log_m) - log_m)
    by_j, last_momentum = into_weights * rate, into_momentum * rate
    to_the_end = _sum_to(last_momentum).to(tl.float32) - last_momentum + dm * _last(m)
    store_rows(dgates.lr, rows, -into_weights - into_momentum)
    store_rows(dgates.log_momentum, rows, _sum_from(by_i - by_j) + to_the_end)
    store_rows(dgates.log_retention, rows, _sum_from(by_t - by_i))


@triton.jit
def _log_products(log_gates: Data, rows: Data) -> Data:
    """log g_1…g_t, in float64 and finite, so that differences survive a gate of zero."""
    log_gate = load_rows(log_gates, rows, 1)
    return _sum_to(tl.where(log_gate < _LOG_ZERO, _LOG_ZERO, log_gate))


@triton.jit
def _running_products(logs: Data) -> Data:
    """g_{j+1}…g_t, and zero for j > t."""
    t, j = tl.arange(0, SLOTS)[:, None], tl.arange(0, SLOTS)[None, :]
    high = logs.to(tl.float32)
    low = (logs - high).to(tl.float32)
    return tl.exp(tl.where(t >= j, (high - high.T) + (low - low.T), _LOG_ZERO))


@triton.jit
def _exp(logs: Data) -> Data:
    return tl.exp(logs.to(tl.float32))


@triton.jit
def _last(column: Data) -> Data:
    return tl.sum(tl.where(tl.arange(0, SLOTS)[:, None] == SLOTS - 1, column, 0.0))


@triton.jit
def _sum_to(column: Data) -> Data:
    """Σ_{s ≤ t}, in float64. Triton 3.6 cannot compile the cumulative sum of a one-column tile."""
    return tl.cumsum(tl.reshape(column, [SLOTS]).to(tl.float64), 0)[:, None]


@triton.jit
def _sum_from(column: Data) -> Data:
    """Σ_{s ≥ t}."""
    sums = _sum_to(column)
    return (_last(sums) - sums + column).to(tl.float32)
