"""A continuum level over many tokens, forward and backward. `ops/chunked/continuum.py` has the equations.

A period is many small operations, which PyTorch shares out badly among threads. Here a thread takes a whole
row, a piece at a time. Pairs hold the MLP's two matrices, U and D.
"""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from fastweights.ops.continuum import MAX_CHANGE, LevelState, Schedule
from fastweights.ops.cpu.elementwise import activate, add, clear, copy, dot, scale, silu, times_slope
from fastweights.ops.cpu.launch import Kernel, kept_buffers
from fastweights.ops.cpu.matrices import add_outer_products, add_product, multiply, transpose
from fastweights.ops.cpu.passes import Padding, copies
from fastweights.ops.cpu.plans import PIECE, Cut, Plan, cut_of, gather, make_plan, scatter
from fastweights.ops.cpu.vectors import LANES, Array, every, jit, load, round_up, store
from fastweights.ops.fusing import is_recorded


class Matrix(NamedTuple):
    W: Array  # [in, out]
    sums: Array  # the gradients that wait for the period's end
    initial: Array


class Level(NamedTuple):
    """One row's inputs, or their gradients. In a kernel's argument, each array starts with `[batch]`."""

    x: Array  # [time, 1, dim]
    target: Array
    lr: Array  # [time, 1]
    previous: Array  # [1, 1, dim]: the last x before the call
    matrices: tuple[Matrix, ...]


class Course(NamedTuple):
    plan: Plan
    longest_squares: tuple[float, float]  # of each matrix's step
    gated: bool
    retention: float


class Kept(NamedTuple):
    """What the forward pass keeps for the backward pass. If there will be none, the first two are empty."""

    weights: tuple[Array, ...]  # a pair of [batch, versions, in, out]: the weights as pieces met them
    products: tuple[Array, ...]  # [batch, time + pieces, width]: each piece's z, output and back
    versions: Array  # [batch, pieces]: which weights each piece met
    scales: Array  # [batch, pieces, 2]: of the step after each piece. Without a step, they are −1.


class Buffers(NamedTuple):
    """One thread's. Row 0 of the tokens is the one before the piece, so row t predicts the target t."""

    stream: Array
    z: Array
    hidden: Array
    output: Array
    miss: Array
    error: Array
    back: Array
    delta: Array
    doutput: Array
    dstream: Array
    dback: Array
    dz: Array
    flipped: tuple[Array, Array]  # the weights, transposed
    dflipped: tuple[Array, Array]  # the same for the gradient of the sums


def _make_buffers(new: Any, dim: int, hidden: int) -> Buffers:
    widths = dim, hidden, hidden, dim, dim, dim, hidden, hidden, dim, dim, hidden, hidden
    flipped = [(new(hidden, dim), new(dim, hidden)) for _ in range(2)]
    return Buffers._make([*(new(PIECE + LANES, width) for width in widths), *flipped])


def scan(
    x: Tensor,
    target: Tensor,
    lr: Tensor,
    state: LevelState,
    schedule: Schedule,
    mask: Tensor | None,
    reset: Tensor | None,
) -> tuple[Tensor, LevelState]:
    """As `chunked.continuum.scan`, for a level that writes and is not nested."""
    state = state._settled()
    tokens = x[:, :, None], target[:, :, None], lr, state._previous[:, None, None]
    matrices = *state.weights, *state._pending, *state._initial
    (batch, time, _), (_, dim, hidden), dtype = x.shape, matrices[0].shape, matrices[0].dtype
    shapes = [(batch, time, 1, dim)] * 2 + [(batch, time, 1), (batch, 1, 1, dim)]
    if [each.shape for each in (*tokens, *matrices)] != shapes + [
        (batch, dim, hidden),
        (batch, hidden, dim),
    ] * 3:
        raise ValueError("the level's state does not fit its input")  # The kernels check no index.

    plan, (position,) = make_plan([state._position], [schedule.period], time, mask, reset)
    squares = MAX_CHANGE**2 * hidden, MAX_CHANGE**2 * dim
    course = Course(plan, squares, schedule.gated, schedule.retention.item())
    vectors, matrix_padding = Padding(tokens, dtype), Padding(matrices, dtype, matrices=True)
    inputs = schedule.retention, *vectors.widen(tokens), *matrix_padding.widen(matrices)
    y, last, *ends = _Scan.apply(course, is_recorded(*inputs), *inputs)
    y, ends, last = (
        vectors.narrow([y])[0],
        matrix_padding.narrow(ends),
        last[:, 0, 0, :dim].to(tokens[3].dtype),
    )
    moved: dict[str, Any] = dict(weights=tuple(ends[:2]), _pending=tuple(ends[2:]), _previous=last)
    return y[:, :, 0], replace(state, _position=position, **moved)


class _Scan(torch.autograd.Function):
    """From the retention, four tensors of tokens and three pairs, to y, the last x and two pairs."""

    @staticmethod
    def forward(
        ctx: Any, course: Course, keep: bool, retention: Tensor, *inputs: Tensor
    ) -> tuple[Tensor, ...]:
        plan, tokens, ends, initial = course.plan, inputs[:4], copies(inputs[4:8]), inputs[8:]
        y, last, (batch, dim, hidden) = torch.zeros_like(tokens[0]), tokens[3].clone(), initial[0].shape
        count = 1 + int((plan.restarts + plan.closes).sum(1).max()) if keep else 0
        rows = y.shape[1] + int(plan.counts.max()) if keep else 0
        weights = tuple(y.new_empty(batch, count, *R.shape[1:]) for R in initial)
        products = tuple(y.new_empty(batch, rows, width) for width in (hidden, dim, hidden))
        kept = Kept(weights, products, np.zeros_like(plan.closes), np.full((*plan.closes.shape, 2), -1.0))
        _run(_forward, course, kept, _level(*tokens, *ends, *initial), y, last)
        ctx.save_for_backward(retention, *tokens, *initial, *weights, *products)
        ctx.course, ctx.steps = course, kept[2:]
        return y, last, *ends

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor, *dlast: Tensor) -> tuple[Tensor | None, ...]:
        retention, *saved = ctx.saved_tensors
        tokens, initial, kept = saved[:4], saved[4:6], Kept(tuple(saved[6:8]), tuple(saved[8:]), *ctx.steps)
        d = *map(torch.zeros_like, tokens[:3]), *copies(dlast), *map(torch.zeros_like, initial)
        dretention = np.zeros(len(dy))
        # The kernel takes the weights from `kept` and needs no sums, so anything of their shape stands in.
        _run(_backward, ctx.course, kept, _level(*tokens, *initial * 3), dy, _level(*d), dretention)
        return None, None, torch.full_like(retention, dretention.sum()), *d


def _level(*tensors: Tensor) -> Level:
    x, target, lr, previous, *pairs = tensors
    return Level(x, target, lr, previous, (Matrix(*pairs[0::2]), Matrix(*pairs[1::2])))


def _run(kernel: Kernel, course: Course, kept: Kept, level: Level, *others: Any) -> None:
    up = level.matrices[0].W
    work, scratch = 5 * level.x.shape[1] * up.numel(), kept_buffers(_make_buffers, up.dtype, *up.shape[1:])
    kernel.run_on_tensors(len(up), work, course, kept, level, *others, scratch=scratch)


@Kernel
def _forward(
    first: int, stop: int, b: Buffers, course: Course, kept: Kept, levels: Level, y: Array, last: Array
) -> None:
    """Takes rows `first` up to `stop` through their tokens. Their weights and sums change in place."""
    for row in range(first, stop):
        level = _one_row(levels, row)
        (up, down), version = level.matrices, _keep(b, kept, level, row, 0)
        for p in range(course.plan.counts[row]):
            cut = cut_of(course.plan, row, p)
            if cut.restarts:
                for matrix in level.matrices:
                    copy(matrix.W, matrix.initial)
                    clear(matrix.sums)
                version = _keep(b, kept, level, row, version + 1)
            kept.versions[row, p], size = version, len(cut.times)
            _read(b, course.plan, kept, level, row, cut, False)
            scatter(y[row], b.output[1:], cut.times, 0)
            copy(last[row], b.stream[size])
            add_outer_products(up.sums, b.stream, b.delta, size)
            add_outer_products(down.sums, b.hidden, b.error, size)
            if cut.closes and (not course.gated or down.sums.any()):
                for m, matrix in enumerate(level.matrices):
                    kept.scales[row, p, m] = _step(matrix, course.retention, course.longest_squares[m])
                version = _keep(b, kept, level, row, version + 1)


@Kernel
def _backward(
    first: int,
    stop: int,
    b: Buffers,
    course: Course,
    kept: Kept,
    levels: Level,
    dy: Array,
    dlevels: Level,
    dretention: Array,
) -> None:
    """Fills the tokens' gradients, and turns the last state's into the first one's, in place."""
    for row in range(first, stop):
        level, d, flipped_version = _one_row(levels, row), _one_row(dlevels, row), -1
        for p in range(course.plan.counts[row] - 1, -1, -1):
            cut, version = cut_of(course.plan, row, p), kept.versions[row, p]
            for m, dmatrix in enumerate(d.matrices):
                weights, factor = kept.weights[m][row, version:], kept.scales[row, p, m]
                if factor != -1:
                    dretention[row] += _step_backward(
                        weights, level.matrices[m].initial, dmatrix, factor, course, m
                    )
                if version != flipped_version:
                    transpose(b.flipped[m], weights[0], len(dmatrix.W))
                    transpose(b.dflipped[m], dmatrix.sums, len(dmatrix.W))
            flipped_version = version

            _read(b, course.plan, kept, level, row, cut, True)
            _piece_backward(b, level.lr, dy[row], d, kept.weights[1][row, version], cut.times)
            if cut.restarts:
                clear(d.previous)
                for dmatrix in d.matrices:
                    add(dmatrix.initial, dmatrix.W, 1.0)
                    clear(dmatrix.W)
                    clear(dmatrix.sums)


@jit
def _one_row(levels: Level, row: int) -> Level:
    x, target, lr, previous, (U, D) = levels
    pair = Matrix(U.W[row], U.sums[row], U.initial[row]), Matrix(D.W[row], D.sums[row], D.initial[row])
    return Level(x[row], target[row], lr[row], previous[row], pair)


@jit
def _keep(b: Buffers, kept: Kept, level: Level, row: int, version: int) -> int:
    """Takes note of new weights. Returns `version`."""
    transpose(b.flipped[1], level.matrices[1].W, len(level.matrices[1].W))
    for m in range(2 if kept.weights[0].size else 0):
        copy(kept.weights[m][row, version], level.matrices[m].W)
    return version


@jit
def _read(b: Buffers, plan: Plan, kept: Kept, level: Level, row: int, cut: Cut, again: bool) -> None:
    """Fills the buffers up to `delta`. `again` takes the three products from the first time."""
    size, rows, at = len(cut.times), round_up(len(cut.times) + 1), cut.first + cut.number
    copy(b.stream, level.x[plan.tokens[row, cut.first - 1]] if cut.number else level.previous[0])
    if cut.restarts:
        clear(b.stream[0])
    gather(b.stream[1:], level.x, cut.times, 0)
    clear(b.stream[size + 1 : rows])
    if again:
        for i, product in enumerate((b.z, b.output, b.back)):
            copy(product, kept.products[i][row, at : at + size + 1])
            clear(product[size + 1 : rows])
    else:
        multiply(b.z, b.stream, level.matrices[0].W, rows)
    activate(b.hidden, b.z[:rows])
    if not again:
        multiply(b.output, b.hidden, level.matrices[1].W, rows)

    for t, time in enumerate(cut.times):
        for j in range(0, b.miss.shape[1], LANES):
            miss = load(b.output, t, j) - load(level.target, time, 0, j)
            store(b.miss, t, j, miss)
            store(b.error, t, j, level.lr[time, 0] * miss)
    clear(b.error[size:rows])
    if not again:
        multiply(b.back, b.error, b.flipped[1], round_up(size))
    if not again and kept.products[0].size:
        for i, product in enumerate((b.z, b.output, b.back)):
            copy(kept.products[i][row, at:], product[: size + 1])
    times_slope(b.delta, b.back, b.z[:size])
    clear(b.delta[size:rows])


@jit
def _piece_backward(b: Buffers, lr: Array, dy: Array, d: Level, down: Array, times: Array) -> None:
    (dup, ddown), size = d.matrices, len(times)
    errors, rows, derror = round_up(size), round_up(size + 1), b.output
    multiply(b.dback, b.stream, dup.sums, errors)
    for at in every(b.z[:size]):
        (_, slope, bend), ddelta = silu(load(b.z, at)), load(b.dback, at)
        store(b.dback, at, ddelta * slope)
        store(b.back, at, ddelta * bend * load(b.back, at))  # from here on, a part of z's gradient
    clear(b.back[size:rows])
    multiply(derror, b.dback, down, errors)
    add_product(derror, b.hidden, ddown.sums, errors)

    clear(b.doutput[:rows])
    gather(b.doutput[1:], dy, times, 0)
    for t, time in enumerate(times):
        d.lr[time, 0] = dot(derror[t], b.miss[t])
        scale(d.target[time, 0], derror[t], -lr[time, 0])
        add(b.doutput[t], derror[t], lr[time, 0])
    add_outer_products(ddown.W, b.hidden, b.doutput, size + 1)
    add_outer_products(ddown.W, b.dback, b.error, size)

    multiply(b.dz, b.doutput, b.flipped[1], rows)
    add_product(b.dz, b.error, b.dflipped[1], errors)
    for at in every(b.z[: size + 1]):
        store(b.dz, at, load(b.dz, at) * silu(load(b.z, at))[1] + load(b.back, at))
    add_outer_products(dup.W, b.stream, b.dz, size + 1)
    multiply(b.dstream, b.dz, b.flipped[0], rows)
    add_product(b.dstream, b.delta, b.dflipped[0], errors)
    add(b.dstream[size:], d.previous[0], 1.0)
    scatter(d.x, b.dstream[1:], times, 0)
    copy(d.previous[0], b.dstream[:1])


@jit
def _step(matrix: Matrix, retention: float, longest_square: float) -> float:
    """Moves W, and clears its sums. Returns the factor that capped the step."""
    (W, sums, R), squares = matrix, 0.0
    for line in sums:  # The lines add up in float64.
        squares += dot(line, line)
    factor = 1 / math.sqrt(1 + squares / longest_square)
    for at in every(W):
        store(W, at, load(R, at) + retention * (load(W, at) - load(R, at)) - factor * load(sums, at))
    clear(sums)
    return factor


@jit
def _step_backward(weights: Array, R: Array, d: Matrix, factor: float, course: Course, m: int) -> float:
    """Returns the retention's gradient. The step is found again, from `weights[0]` and `weights[1]`."""
    retention, along, dretention = course.retention, 0.0, 0.0
    for i in range(len(R)):
        change = d.sums[i]
        copy(change, weights[0, i])
        add(change, R[i], -1.0)
        dretention += dot(d.W[i], change)
        for j in every(change):  # It turns into the step.
            store(change, j, load(R, i, j) + retention * load(change, j) - load(weights, 1, i, j))
        along += dot(d.W[i], change)
    # A longer sum gets a smaller factor, which takes back some of the gradient that lies along it.
    along *= factor / course.longest_squares[m]
    for at in every(R):
        dmoved = load(d.W, at)
        store(d.sums, at, along * load(d.sums, at) - factor * dmoved)
        store(d.initial, at, load(d.initial, at) + (1 - retention) * dmoved)
        store(d.W, at, retention * dmoved)
    return dretention
